import json

import pytest
from support.plain_models import (
    COMMIT,
    CONFIG,
    IMAGE,
    MODEL,
    describe_contents,
    make_checkpoint,
    make_gguf_model,
    make_plain_manifest,
)

from ttmodel.errors import Error
from ttmodel.manifest.reader import parse_manifest
from ttmodel.runtimes.base_runtime import make_base_runtime_template
from ttmodel.runtimes.shape import check_shape, extract_shape

BASE_REPO = "acme/Chat"
BASE_COMMIT = "b" * 40
REPO_DIRECTORY = "/hf/hub/models--acme--Chat"


def make_base_manifest(kind="vllm", revision=BASE_COMMIT, patterns=None, **container):
    document = {
        "schema_version": "5.1",
        "name": "base",
        "tt_metal_version": "",
        "arch": "cpu",
        "producer": {"tt_kernel_version": "0", "created_at": ""},
        "weights": {"repo_id": BASE_REPO, "revision": revision, "allow_patterns": patterns} if revision else None,
        "container": {"image": IMAGE, "kind": kind, "built": {"repo": "acme/base"}, "card": {}, **container},
        "extensions": {"version": 1, "image": {"size": 1}, "shm_size": "2g", "measurements": []},
    }
    return parse_manifest(json.dumps(document).encode(), "the package")


def apply_base_runtime(manifest, model=None):
    model = model or make_checkpoint()
    return make_plain_manifest(model, make_base_runtime_template(manifest, BASE_COMMIT, model))


@pytest.mark.parametrize(
    "changes",
    [
        {"_name_or_path": "x", "transformers_version": "5.1", "eos_token_id": 7, "dtype": "float16", "num_beams": 4},
        {"head_dim": 128, "use_cache": False, "generation_config": {"num_layers": 2}, "unsloth_fixed": True},
        {"intermediate_size": None},
    ],
)
def test_keys_that_affect_no_tensor_size_are_ignored(changes):
    model = make_checkpoint(**changes)
    assert check_shape(extract_shape(CONFIG), model, "acme/base") is None
    assert check_shape(extract_shape(model.config), make_checkpoint(), "acme/base") is None


@pytest.mark.parametrize(
    ("base", "tuned", "key"),
    [
        *(({}, {key: value * 2}, key) for key, value in CONFIG.items()),
        ({}, {"head_dim": 64}, "head_dim"),
        ({"head_dim": 64}, {}, "head_dim"),
        ({}, {"num_key_value_heads": None}, "num_key_value_heads"),
        ({"num_local_experts": 8}, {"num_local_experts": 4}, "num_local_experts"),
        ({"vision_config": {"depth": 2}}, {"vision_config": {"depth": 3}}, "vision_config.depth"),
        ({}, {"vocab_size": None, "text_config": {"vocab_size": 9}}, "text_config.vocab_size"),
        ({}, {"quantization_config": {"quant_method": "awq"}}, "quantization_config.quant_method"),
        ({"quantization_config": {"bits": 8}}, {"quantization_config": {"bits": 4}}, "quantization_config.bits"),
    ],
)
def test_differing_key_is_reported(base, tuned, key):
    with pytest.raises(Error) as exc_info:
        check_shape(extract_shape(CONFIG | base), make_checkpoint(**tuned), "acme/base")
    assert f"does not fit acme/base: `{key}`" in exc_info.value.cause


@pytest.mark.parametrize(("config", "model"), [({}, make_checkpoint()), (CONFIG, make_gguf_model())])
def test_without_a_config_nothing_can_be_compared(config, model):
    with pytest.raises(Error, match=r"no config\.json"):
        check_shape(extract_shape(config), model, "acme/base")


@pytest.mark.parametrize(
    ("original_value", "expected_value"),
    [
        (BASE_REPO, MODEL),
        (BASE_REPO.lower(), MODEL),
        (BASE_COMMIT, COMMIT),
        (f"{BASE_REPO}@{BASE_COMMIT}", f"{MODEL}@{COMMIT}"),
        (f"{BASE_REPO}@v1,acme/Other@v1", f"{MODEL}@{COMMIT},acme/Other@v1"),
        (f"{REPO_DIRECTORY}/snapshots/{BASE_COMMIT}/t.json", f"{REPO_DIRECTORY}-1B/snapshots/{COMMIT}/t.json"),
        (f'{{"model": "{BASE_REPO}"}}', f'{{"model": "{MODEL}"}}'),
        (f"--tokenizer={BASE_REPO}", f"--tokenizer={MODEL}"),
        *(
            (text, text)
            for text in (
                f"{BASE_REPO}-draft",
                f"{BASE_REPO}.1",
                f"not-{BASE_REPO}",
                f"{REPO_DIRECTORY}-draft",
                f"/opt/{BASE_REPO}",
            )
        ),
    ],
)
def test_references_to_the_weights_are_rewritten_everywhere(original_value, expected_value):
    settings = {
        "env": {"A": original_value},
        "args": [["--a", original_value]],
        "additional_config": {"tt": {"a": [original_value]}},
    }
    profiles = [{"name": "inherits"}, {"name": "overrides", **settings}]
    original = make_base_manifest(
        "http-server", "v1", serve=settings, serve_profiles=profiles, runtime={"command": ["x", original_value]}
    )
    manifest = apply_base_runtime(original)
    assert manifest.runtime["command"] == ["x", expected_value]
    assert original.runtime["command"] == ["x", original_value]
    for profile in manifest.profiles:
        assert (profile.env["A"], profile.args[1], profile.additional_config["tt"]["a"][0]) == (expected_value,) * 3


@pytest.mark.parametrize(
    ("original_value", "expected_value"),
    [
        (["--served-model-name", "a", "b", "--seed", 1], ["--served-model-name", MODEL, "--seed", "1"]),
        (["--served_model_name=a"], [f"--served_model_name={MODEL}"]),
        ([["--tokenizer-revision", "v1"]], ["--tokenizer-revision", COMMIT]),
        (
            ["--tokenizer", "acme/Other", "--tokenizer-revision", "v9"],
            ["--tokenizer", "acme/Other", "--tokenizer-revision", "v9"],
        ),
    ],
)
def test_the_served_name_is_the_models_id(original_value, expected_value):
    original = make_base_manifest(revision="v1", serve={"args": original_value, "env": {"SERVED_MODEL_NAME": "a"}})
    profile = apply_base_runtime(original).default_profile
    assert (list(profile.args), profile.env) == (expected_value, {"SERVED_MODEL_NAME": MODEL})


def test_base_runtime_excludes_the_results_and_the_card():
    template = make_base_runtime_template(
        make_base_manifest(runtime={"lock": "requirements.lock"}), None, make_checkpoint()
    )
    assert template.container == {"kind": "vllm", "runtime": {"lock": "requirements.lock"}}
    assert (template.arch, template.extensions) == ("cpu", {"shm_size": "2g"})


def test_models_gguf_replaces_the_one_in_the_image():
    original = make_base_manifest("llama-cpp", runtime={"program": "/app/llama-server", "model": "/models/base.gguf"})
    assert apply_base_runtime(original, make_gguf_model()).runtime == {"program": "/app/llama-server"}


@pytest.mark.parametrize(
    ("manifest", "model", "expected_message"),
    [
        (make_base_manifest("http-server", None, runtime={"command": ["x"]}), make_checkpoint(), "declares no weights"),
        (
            make_base_manifest("http-server", BASE_COMMIT, ["*.onnx"], runtime={"command": ["x"]}),
            make_checkpoint(),
            "reads other files",
        ),
        (make_base_manifest(), describe_contents(["m.gguf"]), "are GGUF"),
        (make_base_manifest("llama-cpp"), make_checkpoint(), "are not GGUF"),
    ],
)
def test_package_that_cannot_load_the_weights_is_rejected(manifest, model, expected_message):
    with pytest.raises(Error, match=expected_message):
        make_base_runtime_template(manifest, BASE_COMMIT, model)

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.plain_models import CONFIG, MODEL, describe_contents

from ttmodel.errors import Error
from ttmodel.manifest.quantisation import is_quantisation, parse_quantisation

SHARDS = [f"model-0000{number}-of-00002.safetensors" for number in (1, 2)]
BINS = [f"pytorch_model-0000{number}-of-00002.bin" for number in (1, 2)]
INDEX = "model.safetensors.index.json"
PARTS = [f"Q8_0/m-Q8_0-0000{number}-of-00002.gguf" for number in (1, 2)]
NAMES = ["Q4_K_M", "Q4_K_S", "Q6_K", "Q6_K_L", "F16", "BF16", "IQ4_XS", "UD-Q4_K_XL", "Q4_0", "Q4_0_4_4", "MXFP4_MOE"]


def make_index(names):
    return {"weight_map": {f"w{number}": name for number, name in enumerate(names)}}


def make_files(*names):
    return dict.fromkeys(names, b"{}")


def get_paths(model):
    return {file.path for file in model.files}


LAYOUTS = {
    "copies": (
        make_files(*SHARDS, "tokenizer.json", "tokenizer_config.json", "generation_config.json")
        | {INDEX: make_index(SHARDS)},
        "original/model.safetensors original/config.json metal/model.bin onnx/model.onnx onnx/config.json tf_model.h5 "
        "pytorch_model.bin pytorch_model.bin.index.json m-Q4_K_M.gguf README.md model.safetensors convert.py",
    ),
    "mistral with both": (
        make_files(*SHARDS, "tekken.json", "tokenizer.model", "tokenizer.model.v3") | {INDEX: make_index(SHARDS)},
        "consolidated.safetensors params.json",
    ),
    "mistral alone": (make_files("consolidated.safetensors", "params.json", "tekken.json"), "consolidated.00.pth"),
    "shards without an index": (make_files(*SHARDS), "consolidated.safetensors"),
    "an index of other names": (
        make_files("w/a.safetensors") | {INDEX: make_index(["w/a.safetensors"])},
        "w/b.safetensors model.safetensors",
    ),
    "another name": (make_files("gptq_model-4bit-128g.safetensors", "quantize_config.json"), "optimizer.safetensors"),
    "tokenizers": (
        make_files(
            "model.safetensors", "qwen.tiktoken", "merges.txt", "vocab.json", "spiece.model", "added_tokens.json"
        )
        | make_files("chat_template.jinja", "additional_chat_templates/tools.jinja", "preprocessor_config.json"),
        "requirements.txt data.json figures/a.png",
    ),
    "training": (
        make_files("model.safetensors"),
        "trainer_state.json training_args.bin training_config.json all_results.json optimizer.pt adapter_config.json "
        "adapter_model.safetensors checkpoint-500/model.safetensors checkpoint-500/config.json runs/events",
    ),
    "bin": (make_files("pytorch_model.bin"), "training_args.bin openvino_model.bin original/model.safetensors"),
    "bin shards": (
        make_files(*BINS) | {"pytorch_model.bin.index.json": make_index(BINS)},
        f"{INDEX} flax_model.msgpack",
    ),
    "sentence-transformers": (
        make_files("model.safetensors", "sentence_bert_config.json", "1_Pooling/config.json")
        | make_files("2_Dense/config.json", "2_Dense/model.safetensors")
        | {"modules.json": [{"path": ""}, {"path": "1_Pooling"}, {"path": "2_Dense"}, {"path": "3_Normalize"}]},
        "2_Dense/pytorch_model.bin openvino/openvino_model.bin",
    ),
}


@pytest.mark.parametrize(("expected_files", "other_files"), LAYOUTS.values(), ids=LAYOUTS)
def test_one_format_is_fetched(expected_files, other_files):
    expected_files = expected_files | {"config.json": CONFIG}
    model = describe_contents(make_files(*other_files.split()) | expected_files)
    assert get_paths(model) == set(expected_files)
    assert (model.is_gguf, model.remote_code, model.config) == (False, False, CONFIG)


def test_mistrals_layout_needs_no_config():
    model = describe_contents(["consolidated.safetensors", "params.json"])
    assert (len(model.files), model.config) == (2, {})


def test_a_config_is_read_as_transformers_reads_it():
    config = b'{"limit": [0, Infinity], "n_layer": 1, "n_layer": 2}'
    assert describe_contents({"config.json": config, "model.safetensors": 1}).config["n_layer"] == 2


@pytest.mark.parametrize("config_name", ["config", "tokenizer_config", "preprocessor_config", "processor_config"])
def test_auto_map_includes_the_remote_code(config_name):
    contents = make_files("config.json", "model.safetensors", "modeling.py", "kernels/fast.py", "table.json")
    contents[f"{config_name}.json"] = {"auto_map": {"AutoModel": "modeling.Model"}}
    model = describe_contents(contents | make_files("README.md"))
    assert model.remote_code
    assert get_paths(model) == set(contents)


@pytest.mark.parametrize(
    ("contents", "quantisation", "expected_message"),
    [
        (
            {"adapter_config.json": {"base_model_name_or_path": "acme/Base"}, "adapter_model.safetensors": 1},
            None,
            "is an adapter for acme/Base",
        ),
        (["adapter_config.json", "config.json", "last.safetensors"], None, "is an adapter"),
        ({"adapter_config.json": b"{", "adapter_model.bin": 1}, None, "is an adapter for its base model"),
        (["adapter_config.json", "m-LoRA-F16.gguf"], None, "is an adapter"),
        (["config.json", "onnx/model.onnx", "training_args.bin"], None, "has no weights"),
        (["mmproj-F16.gguf"], None, "has no weights"),
        ([], None, "has no weights"),
        (["model.safetensors"], None, "no config.json"),
        (["model_index.json", "unet/config.json", "unet/model.safetensors"], None, "diffusers"),
        (
            make_files("config.json", SHARDS[0]) | {INDEX: make_index(SHARDS)},
            None,
            f"missing from {MODEL}: {SHARDS[1]}",
        ),
        (["config.json", SHARDS[0]], None, "only 1 of the 2"),
        (["config.json", *SHARDS, "model-00001-of-00001.safetensors"], None, "several sets"),
        (["config.json", INDEX, *SHARDS], None, "no `weight_map`"),
        (make_files("config.json", *SHARDS) | {INDEX: 65_000_000}, None, "larger than 64"),
        ({"config.json": b"{", "model.safetensors": 1}, None, "config.json of .* is not valid JSON"),
        ({"config.json": [], "model.safetensors": 1}, None, "not a JSON object"),
        (["config.json", "model.safetensors"], "Q8_0", "has no GGUF"),
        (PARTS[:1], None, f"lacks 1 of the 2 parts.*{PARTS[1]}"),
        (["m-Q3_K_M.gguf", "m-Q2_K.gguf"], None, "none is a default. It has: Q2_K, Q3_K_M"),
        (["m-BF16.gguf", "mmproj-F16.gguf"], "F16", "no quantisation `F16`. It has: BF16\n"),
        (["m-Q6_K_L.gguf"], "Q6_K", "no quantisation"),
        (["a-Q4_K_M.gguf", "b-Q4_K_M.gguf"], None, "several files.*a-Q4_K_M.gguf, b-Q4_K_M.gguf"),
        (["a.gguf", "b.gguf"], None, "It has: a.gguf, b.gguf"),
    ],
)
def test_unservable_model_is_reported(contents, quantisation, expected_message):
    with pytest.raises(Error, match=expected_message):
        describe_contents(contents, quantisation)


@pytest.mark.parametrize(
    ("expected_files", "other_files", "requested", "name"),
    [
        (["m.q4_k_m.gguf"], ["m.Q8_0.gguf", "config.json", "pytorch_model.bin"], None, "Q4_K_M"),
        (PARTS, ["m-Q4_K_M.gguf", "config.json", "model.safetensors"], "q8_0", "Q8_0"),
        (["m-Q8_0.gguf", "mmproj-F16.gguf"], ["mmproj-BF16.gguf", "mmproj-F32.gguf"], None, "Q8_0"),
        (["m-Q8_0.gguf"], ["imatrix_unsloth.gguf", "m.imatrix.gguf", "MTP/mtp-m-Q8_0.gguf"], None, "Q8_0"),
        (["m-IQ4_XS-imatrix.gguf"], [], None, "IQ4_XS"),
        (["model.gguf"], ["README.md"], None, "GGUF"),
        (["Q5_K_M/model.gguf"], ["Q8_0/model.gguf"], "Q5_K_M", "Q5_K_M"),
        (["m-UD-Q4_K_XL.gguf"], ["m-Q4_K_M.gguf"], "Q4_K_XL", "UD-Q4_K_XL"),
        (["m-Q4_K_M.gguf"], ["m-UD-Q4_K_M.gguf"], None, "Q4_K_M"),
        (["m-bf16-Q4_K_M.gguf"], ["m-bf16.gguf"], None, "Q4_K_M"),
        (["m-q4_k_m.gguf"], [f"m-q4_k_m-0000{number}-of-00002.gguf" for number in (1, 2)], None, "Q4_K_M"),
        (["b-Q4_K_M.gguf"], ["a-Q4_K_M.gguf"], "B-q4_k_m.gguf", "b-Q4_K_M.gguf"),
    ],
)
def test_one_quantisation_is_fetched_and_its_name_selects_it_again(expected_files, other_files, requested, name):
    model = describe_contents([*other_files, *expected_files], requested)
    assert (get_paths(model), model.quantisation, model.is_gguf) == (set(expected_files), name, True)
    assert is_quantisation(name)
    assert describe_contents([*expected_files, *other_files], name) == model


@given(st.lists(st.sampled_from(NAMES), min_size=1, unique=True), st.sampled_from("-._"), st.booleans())
def test_names_match_whole_in_any_case(names, separator, lower):
    file_names = [f"Qwen3-8B{separator}{name.lower() if lower else name}.gguf" for name in names]
    model = describe_contents(file_names, names[0].swapcase())
    assert (get_paths(model), model.quantisation) == ({file_names[0]}, names[0])


@pytest.mark.parametrize("text", ["latest", "v1", "main", "8b", "", "q", "Q8_0 ", "qwen3", "sha256", "Q4_K_M-old"])
def test_tag_is_not_a_quantisation(text):
    assert not is_quantisation(text)


@pytest.mark.parametrize("name", [*NAMES, "TQ1_0", "IQ2_XXS", "IQ4_NL", "FP16", "F32", "Q4"])
def test_a_quantisation_is_known_alone_and_in_a_name(name):
    assert is_quantisation(name.lower())
    assert parse_quantisation(f"Q8_0/QwQ-32B.{name}-00001-of-00002.gguf") == name


@pytest.mark.parametrize(
    ("file_names", "requested", "expected"),
    [
        ("m-MXFP4 eagle3-m-BF16 eagle3-m-Q8_0", None, "m-MXFP4"),
        ("m-Q4_K_M m-Q8_0 m-dflash-Q8_0", "Q8_0", "m-Q8_0"),
        ("m-F16 m-Q8_0 dspark-m-Q4_K_M", None, "m-Q8_0"),
        ("m-Q8_0 m-Q4_K_M-MTP m-DFlash-Q4_K_M", None, "m-Q8_0"),
        ("m-MTP-Q4_K_M m-MTP-Q8_0 dflash-m-Q4_K_M", None, "m-MTP-Q4_K_M"),
        ("m-Q4_K_M m-MTP-Q4_K_M", "m-MTP-Q4_K_M.gguf", "m-MTP-Q4_K_M"),
        ("m-mtp-Q4_K_M m-mtp-Q8_0", None, "m-mtp-Q4_K_M"),
        ("smtp-m-Q4_K_M m-Q8_0", None, "smtp-m-Q4_K_M"),
        ("m-Q4_K m-Q8_0", None, "m-Q4_K"),
    ],
)
def test_a_draft_head_is_not_chosen_as_the_model(file_names, requested, expected):
    contents = [f"{name}.gguf" for name in file_names.split()]
    model = describe_contents(contents, requested)
    assert get_paths(model) == {f"{expected}.gguf"}
    assert describe_contents(contents, model.quantisation) == model


SIZED_MODELS = {"m-BF16.gguf": bytes(16), "m-Q6_K.gguf": bytes(6), "m-Q5_0.gguf": bytes(5), "m-IQ2_M.gguf": bytes(2)}


def test_the_last_default_is_the_smallest_model_of_at_least_four_bits():
    assert describe_contents(SIZED_MODELS).quantisation == "Q5_0"


@pytest.mark.parametrize("requested", ["Q8_0", "eagle3-m-Q8_0.gguf"])
def test_request_for_a_draft_head_is_rejected_and_suggests_the_default(requested):
    with pytest.raises(Error) as exc_info:
        describe_contents(SIZED_MODELS | {"eagle3-m-Q8_0.gguf": b"0"}, requested)
    assert exc_info.value.fix.endswith(":Q5_0`.")

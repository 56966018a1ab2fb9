from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st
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
from ttmodel.manifest.file import File
from ttmodel.manifest.model import PlainModelInfo
from ttmodel.manifest.reader import parse_manifest
from ttmodel.runtimes.plain import make_manifest, update_manifest_weights
from ttmodel.runtimes.shape import extract_shape
from ttmodel.runtimes.template import Template

TEMPLATE = Template("cpu", {"kind": "vllm", "serve": {"env": {"AT": f"/snapshots/{COMMIT}"}}}, {"shm_size": "1g"})
PLAIN = PlainModelInfo(MODEL, runtime="acme/base@v1", shape=extract_shape(CONFIG))


def make_model_with_files(paths):
    return replace(make_checkpoint(), files=tuple(File(path, "", 1) for path in paths))


def test_manifest_pins_the_model_and_records_its_origin():
    data = make_manifest(make_gguf_model(), TEMPLATE, IMAGE, PLAIN, {"unpacked_size": 5}, [{"repo_id": "acme/Draft"}])
    manifest = parse_manifest(data, "it")
    assert (manifest.repo, manifest.name, manifest.image.digest) == (MODEL, "chat-1b", IMAGE["digest"])
    assert [(weights.repo_id, weights.revision) for weights in manifest.all_weights] == [
        (MODEL, COMMIT),
        ("acme/Draft", None),
    ]
    assert manifest.extensions.plain == replace(PLAIN, quantisation="Q4_K_M")
    assert (manifest.extensions.unpacked_size, manifest.extensions.shm_bytes) == (5, 1 << 30)


@pytest.mark.parametrize(("model", "name"), [("a/_Tiny.v2", "tiny.v2"), ("a/_", "model")])
def test_any_id_gives_a_valid_name(model, name):
    assert make_plain_manifest(make_checkpoint(name=model), TEMPLATE).name == name


@given(st.lists(st.text("ab*?[]!-é", min_size=1, max_size=4), min_size=1, max_size=12, unique=True))
def test_the_patterns_match_exactly_the_files_in_any_order(paths):
    selected_paths = paths[::2]
    data = make_manifest(make_model_with_files(selected_paths), TEMPLATE, IMAGE, PLAIN)
    assert list(filter(parse_manifest(data, "it").weights.includes_path, paths)) == selected_paths
    assert make_manifest(make_model_with_files(selected_paths[::-1]), TEMPLATE, IMAGE, PLAIN) == data


def test_too_many_files_are_rejected_with_a_message():
    with pytest.raises(Error, match="20000 files"):
        make_plain_manifest(
            make_model_with_files(f"model-{index:05}-of-20000.safetensors" for index in range(20000)), TEMPLATE
        )


def test_new_weights_keep_the_image_and_the_profiles():
    data = make_manifest(make_checkpoint(), TEMPLATE, IMAGE, PLAIN)
    old = parse_manifest(data, "it")
    assert update_manifest_weights(old, make_checkpoint()) == data
    contents = {"config.json": {"auto_map": {"A": "a.A"}}, "a.py": 1, "pytorch_model.bin": 1}
    new = parse_manifest(update_manifest_weights(old, describe_contents(contents, commit="e" * 40)), "it")
    assert (new.image, new.extensions.plain) == (old.image, replace(PLAIN, remote_code=True))
    assert (new.weights.revision, set(new.weights.allow_patterns)) == ("e" * 40, set(contents))
    assert new.profiles == (replace(old.default_profile, env={"AT": "/snapshots/" + "e" * 40}),)
    assert update_manifest_weights(new, make_checkpoint()) == data

import re

import pytest
import yaml

from ttmodel.builder.recipe.model_info import ModelInfo, parse_model_info
from ttmodel.builder.recipe.reader import parse_recipe
from ttmodel.builder.recipe.template import TemplateOptions, check_hardware, check_kind, choose_kind, render_recipe
from ttmodel.errors import UsageError

COMMIT = "1" * 40
MODEL = ModelInfo("lab/_Tiny_1.5B.-v2_", COMMIT)
KINDS = ("vllm", "vllm-plugin", "vllm-fork", "llama-cpp", "tt-dit-server", "http-server")


def parse_text(text):
    return parse_recipe(text.encode(), "r.yaml")


def uncomment_examples(text):
    return re.sub(r"(?m)^( *)# (?=[a-z_]+:|  - |  command:)", r"\1", text)


@pytest.mark.parametrize(
    ("label", "arch", "mesh", "args"),
    [
        ("p150", "blackhole", "P150", ()),
        ("P100A", "blackhole", "P100", ()),
        ("p300cx2", "blackhole", "P300x2", ()),
        ("p300x4", "blackhole", "(1, 8)", ()),
        ("n300x4", "wormhole_b0", "T3K", ()),
        ("gaudi2x4", "gaudi2", None, ("--tensor-parallel-size", "4")),
        ("gpu", "cuda", None, ()),
        ("cpu", "cpu", None, ()),
    ],
)
def test_the_generated_recipe_is_valid_with_or_without_its_examples(label, arch, mesh, args):
    text = render_recipe(TemplateOptions("acme", label, choose_kind(MODEL, label), MODEL))
    manifest = parse_text(text).manifest
    assert (manifest.repo, manifest.weights.revision) == (f"acme/tiny-1.5b-v2-{label.lower()}", COMMIT)
    assert (manifest.arch, manifest.default_profile.mesh_device, manifest.default_profile.args) == (arch, mesh, args)
    assert parse_text(uncomment_examples(text)).manifest.default_profile.max_model_len == 8192


@pytest.mark.parametrize("label", ["p15", "e150", "p150x0", "p150\narch: cpu", ""])
def test_unknown_hardware_is_rejected(label):
    with pytest.raises(UsageError, match="p100, p150"):
        check_hardware(label)


@pytest.mark.parametrize("image", [None, "127.0.0.1:5000/acme/server:1.0"])
@pytest.mark.parametrize("label", ["p150", "gaudi2x4", "gpu", "cpu"])
@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_renders_a_valid_recipe_or_raises_with_a_fix(kind, label, image):
    try:
        check_kind(kind, label, bool(image))
    except UsageError as error:
        assert "--hardware" in error.fix
        assert kind != "http-server"
        return
    model = parse_model_info("lab/Embed", COMMIT, ["model.onnx"], b"---\npipeline_tag: feature-extraction\n---\n")
    text = render_recipe(TemplateOptions("acme", label, kind, model, image=image))
    for recipe in map(parse_text, (text, uncomment_examples(text))):
        assert recipe.manifest.kind == kind
        assert image in (None, recipe.base_image)


@pytest.mark.parametrize(
    ("files", "kind"),
    [
        ("model.safetensors onnx/model.onnx", "vllm"),
        ("pytorch_model-00001-of-00002.bin", "vllm"),
        ("config.json", "vllm"),
        ("chat.gguf", "llama-cpp"),
        ("chat.gguf model.safetensors", "vllm"),
        ("config.json onnx/model.onnx", "http-server"),
        ("config.json model.bin", "http-server"),
        ("voice.pth", "http-server"),
        ("model_index.json whole.safetensors unet/diffusion_pytorch_model.safetensors", "http-server"),
    ],
)
def test_the_weights_formats_determine_the_kind(files, kind):
    assert choose_kind(parse_model_info("lab/Model", COMMIT, files.split(), b""), "cpu") == kind


@pytest.mark.parametrize(
    ("front_matter", "expected"),
    [
        ("license: MIT\r\npipeline_tag: fill-mask", {"license": {"id": "mit"}, "pipeline_tag": "fill-mask"}),
        ("license: [apache-2.0]", {"license": {"id": "apache-2.0"}}),
        ("license: other\nlicense_name: lab-1\nlicense_link: LICENSE", {"license": {"id": "other", "name": "lab-1"}}),
        (
            "license: other\nlicense_name: lab\nlicense_link: https://example.org/a,b#c",
            {"license": {"id": "other", "name": "lab", "link": "https://example.org/a,b#c"}},
        ),
        ("license: other", {}),
        ("license: [mit, gpl]\npipeline_tag: {a: b}", {}),
        ('license: "mit}\\nverify: [x]"', {}),
        ("license: [", {}),
        ("- a list", {}),
    ],
)
def test_the_card_takes_only_a_well_formed_task_and_license(front_matter, expected):
    model = parse_model_info("lab/Model", COMMIT, [], f"---\n{front_matter}\n---\n# Model".encode())
    text = render_recipe(TemplateOptions("acme", "cpu", "vllm", model))
    assert parse_text(text).manifest.kind == "vllm"
    assert yaml.safe_load(text)["card"] == {"description": "lab/Model, served by vLLM.", **expected}

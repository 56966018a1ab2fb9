import time

import pytest

from ttmodel.builder.recipe.reader import parse_recipe
from ttmodel.utils import resources
from ttmodel.validation.diagnostics import DiagnosticsError

RECIPE = """\
schema: "5.1"
repo: acme/tiny
name: tiny
weights: lab/Tiny-1B
kind: http-server
arch: cpu
source:
  base_image: python:3.12-slim
  code: [server.py]
runtime:
  command: [python3, server.py, "{port}", "8"]
serve:
  hardware: cpu
  max_model_len: 2048
  env: {THREADS: "010", FAST: "true", VERSION: "3.10", LAND: "NO", DAY: "2026-01-02", WORD: grüß}
verify:
  - |
    import server
    assert server
"""


def parse_text(text):
    return parse_recipe(text if isinstance(text, bytes) else text.encode(), "r.yaml")


def get_error_message(text):
    with pytest.raises(DiagnosticsError) as exc_info:
        parse_text(text)
    assert exc_info.value.fix
    return str(exc_info.value)


def test_the_starter_has_a_pin_a_full_lock_and_two_profiles():
    directory = resources.get_resource_directory("packages") / "smollm2-135m-cpu"
    recipe = parse_text((directory / "tt-model.yaml").read_bytes())
    manifest = recipe.manifest
    assert len(manifest.weights.revision) == 40
    assert [profile.name for profile in manifest.profiles] == ["eager", "compiled"]
    assert manifest.default_profile.args == ("--enforce-eager",)
    pins = [line for line in (directory / recipe.lock).read_text().splitlines() if not line.startswith("#")]
    assert pins
    assert all("==" in pin and "/" not in pin for pin in pins)


@pytest.mark.parametrize(
    "content",
    [
        RECIPE.encode("utf-8-sig"),
        RECIPE.encode("utf-16"),
        RECIPE.replace("\n", "\r\n"),
        RECIPE.replace('"{port}"', "'{port}'").replace('"', ""),
        RECIPE.replace("2048", '"2048"'),
        RECIPE.replace("schema:", "schema_version:"),
        RECIPE + "card:\nserve_profiles:\n",
        RECIPE.replace("  hardware: cpu\n", "  <<: {hardware: cpu, max_model_len: 1}\n"),
        RECIPE.replace("weights: lab/Tiny-1B", "weights: {repo: lab/Tiny-1B, revision: }"),
    ],
    ids=["bom", "utf-16", "crlf", "unquoted", "quoted", "alias", "empty-keys", "merge-key", "weights-map"],
)
def test_encoding_and_syntax_variants_parse_to_the_same_recipe(content):
    assert parse_text(content) == parse_text(RECIPE)


def test_only_additional_config_and_counts_use_yaml_types():
    settings = "  args: [[--seed, 07], 1.50]\n  additional_config: {a: 1, b: [true, 0.5, null], c: '2', d: 1:30}\n"
    profile = parse_text(RECIPE.replace("serve:\n", "serve:\n" + settings)).manifest.default_profile
    assert profile.args == ("--seed", "07", "1.50")
    assert profile.additional_config == {"a": 1, "b": [True, 0.5, None], "c": "2", "d": "1:30"}
    assert profile.max_model_len == 2048


def test_every_unknown_key_is_reported_with_a_suggestion():
    message = get_error_message(RECIPE.replace("verify:", "verfy:").replace("hardware:", "hardwar:"))
    assert "verfy: is not a known key. Did you mean `verify`?" in message
    assert "serve.hardwar: is not a known key. Did you mean `hardware`?" in message


@pytest.mark.parametrize(
    ("old", "new", "expected_message"),
    [
        ("arch: cpu", "arch: cpu\nname: other", "r.yaml:7:1: the key `name` appears twice"),
        ("arch: cpu", "arch: [cpu", "r.yaml:7:7: not valid YAML"),
        ("arch: cpu", "arch: !!python/name:os.getcwd", "tag"),
        ("  hardware", "\thardware", "r.yaml:13:1: not valid YAML: this is a tab"),
        ("arch: cpu", "arch:\xa0cpu", "r.yaml:6:6: not valid YAML: this is a no-break space"),
        ("arch: cpu", "arch: cpu: x", "put text that contains `: ` in quotes"),
        ("2048", "2k", "serve.max_model_len: must be a whole number"),
        ("arch: cpu", "arch: &a [*a]", "contains itself"),
        ("arch: cpu", "arch: " + "[" * 600, "levels deep"),
        ("arch: cpu", 'arch: "\\ud800"', "half a character"),
        ("arch: cpu", "arch: c\x01pu", "r.yaml:6:1: this line contains a control character"),
        ('"{port}"', "{port}", "runtime.command[2]: must be text"),
        ('"5.1"', "6", 'schema: must be "5.1"'),
        ("name: tiny", "name: ../tiny", "name: must be"),
        ("name: tiny", "name: tiny-", "also names the image"),
        ("lab/Tiny-1B", "Tiny", "weights: must be a Hub id"),
        ("[server.py]", "[a/../../x]", "source.code[0]"),
        ("[server.py]", "[/etc]", "source.code[0]"),
        ("python:3.12-slim", '"debian\\nRUN id"', "source.base_image"),
        (
            "base_image: python:3.12-slim",
            "tt_metal: ../tt-metal",
            "source.tt_metal: is for Tenstorrent chips",
        ),
        ("arch: cpu", "arch: cpu\nextensions: {apt: [--purge]}", "extensions.apt[0]"),
        ("kind: http-server\n", "", "write `kind: vllm`"),
        ('"{port}"', '"{prot}"', "contains {prot}"),
        ("  hardware: cpu\n", "", "serve.hardware: is missing"),
        ('"010"', "\u201c010\u201d", "serve.env.THREADS: is in typographic quotes"),
        ('"8"', "\u2013workers", "runtime.command[3]: starts with a typographic dash"),
        ("kind: http-server\n", "kind: vllm\nserve_profiles: [{name: a, args: [--seed 7]}]\n", 'write [--seed, "7"]'),
        ("arch: cpu", "arch: cpu\n---", "r.yaml:7:1: not valid YAML: expected a single document"),
        ("hardware: cpu", "hardware: gpu", "serve.hardware: `gpu` is not cpu hardware"),
        ("hardware: cpu", "hardware: laptop", "must be a label"),
        ("arch: cpu", "arch: cpu\nserve_profiles: [{name: a}, {name: b}]", "default_profile: is missing"),
        ("arch: cpu", "arch: cpu\ndefault_profile: defualt", "Did you mean `default`?"),
    ],
    ids=lambda value: value[:24],
)
def test_an_invalid_recipe_reports_the_error(old, new, expected_message):
    assert expected_message in get_error_message(RECIPE.replace(old, new))


def test_a_mesh_must_match_the_chip_count_of_the_hardware():
    text = RECIPE.replace("arch: cpu", "arch: blackhole").replace("hardware: cpu", "hardware: p300x2")
    assert "serve.mesh_device: is missing" in get_error_message(text)
    assert "P150 has 1 chip, but p300x2 has 4" in get_error_message(
        text.replace("serve:", "serve:\n  mesh_device: P150")
    )
    assert parse_text(text.replace("serve:", "serve:\n  mesh_device: QB2")).manifest.default_profile.chips == 4


@pytest.mark.parametrize(
    ("data", "expected_message"),
    [
        (b"", "is empty"),
        (b"- a", "must be a map"),
        (f"```yaml\n{RECIPE}```", "r.yaml:1:1: not valid YAML: this is a Markdown code fence"),
        (RECIPE.encode("latin-1"), "r.yaml:15:1: this line is not valid UTF-8"),
    ],
    ids=["empty", "list", "fence", "latin-1"],
)
def test_a_file_that_is_not_a_recipe_is_rejected(data, expected_message):
    assert expected_message in get_error_message(data)


@pytest.mark.parametrize("template", ["[{}]", "{{<<: [{}]}}"])
def test_an_alias_bomb_is_rejected_quickly(template):
    levels = (f"a{level + 1}: &a{level + 1} {template.format(', '.join([f'*a{level}'] * 9))}\n" for level in range(12))
    start_time = time.process_time()
    assert "aliases" in get_error_message("a0: &a0 {x: y}\n" + "".join(levels))
    assert time.process_time() - start_time < 2

"""Recipes that build tt-metal, in each form that authors use."""

import copy
import json
import random

import pytest
import yaml
from jsonschema import Draft202012Validator

from ttmodel.builder.recipe.reader import parse_recipe
from ttmodel.builder.recipe.sources import Distribution, ExtraCode, GitSource, SideFileSource
from ttmodel.validation import schema
from ttmodel.validation.diagnostics import DiagnosticsError

PLUGIN = """\
repo: Acme/Tiny-TT
name: tiny3.6-p150
weights: {repo: Acme/Tiny-TT, allow_patterns: ["checkpoint/*"]}
auxiliary_weights: [lab/Drafter, {repo: lab/Vae, revision: v1}]
arch: blackhole
image: {registry: ghcr.io/acme}
source:
  tt_metal: {repo: https://example.org/tt-metal, ref: team/branch}
  code: [models/common, models/tiny/one.py]
  extra_code:
    - {root: ~/port, paths: [tiny/bundles, tiny/ext]}
    - {root: {repo: https://example.org/more, ref: __FILL_IN__}, paths: [config]}
  ubuntu: 24.04
  python: 3.10
runtime:
  vllm: {wheel: wheels/vllm-*.whl}
  plugin: {path: ../plugin, repo: https://example.org/plugin, note: any key goes here}
  extra_models_dir: tiny/bundles/models
  extension: tiny/ext
  wheels: [wheels/torch-2.11.0+cpu-py3-none-any.whl]
  lock: pins.txt
serve:
  block_size: 64
  max_num_seqs: 32
  additional_config: {tt: {trace_region_size: 1000, warm: true}}
  args: &common [--seed, 7]
  env: {MODE: off}
serve_profiles:
  - {name: small, hardware: p100a, mesh_device: P100}
  - name: large
    hardware: p300x4
    mesh_device: "(1, 8)"
    additional_config: {tt: {trace_region_size: 2000}}
    args: [*common, [--max-log-len, 32], --async-scheduling]
default_profile: large
verify: [import tiny]
card:
  status: retired keys still load
  license: {id: " other ", name: Tiny Terms 1.0, link: https://example.org/terms}
  base_model: [lab/Tiny]
extensions:
  side_files: [{path: /data/vocab, url: https://example.org/vocab}]
  persistent: [/data/state]
  driver: {min: 2.10, max: 2.11}
  guards: [{env: MODE, values: [on], reason: It hangs.}]
"""
SERVER = """\
repo: acme/tiny
name: tiny
weights: lab/Tiny
kind: {kind}
arch: blackhole
source: {{tt_metal: ../tt-metal, code: [models/common, tiny], ubuntu: "22.04", python: "3.12"}}
runtime: {runtime}
serve: {{hardware: p300x2, mesh_device: QB2, max_num_seqs: 1, block_size: 64}}
"""


def parse_text(text):
    return parse_recipe(text.encode(), "r.yaml")


def get_diagnostics(text):
    with pytest.raises(DiagnosticsError) as exc_info:
        parse_text(text)
    return exc_info.value.diagnostics


def test_every_form_of_a_plugin_recipe_is_read():
    recipe = parse_text(PLUGIN)
    assert recipe.tt_metal == GitSource("https://example.org/tt-metal", "team/branch")
    assert (recipe.ubuntu, recipe.python, recipe.lock) == ("24.04", "3.10", "pins.txt")
    assert recipe.extra_code == (
        ExtraCode("~/port", ("tiny/bundles", "tiny/ext")),
        ExtraCode(GitSource("https://example.org/more", "__FILL_IN__"), ("config",)),
    )
    assert (recipe.vllm, recipe.plugin) == (Distribution(wheel="wheels/vllm-*.whl"), Distribution(path="../plugin"))
    assert recipe.side_files == (SideFileSource("/data/vocab", url="https://example.org/vocab"),)
    manifest = recipe.manifest
    large_profile = recipe.manifest.default_profile
    assert (manifest.kind, manifest.image.registry) == ("vllm-plugin", "ghcr.io/acme/tiny3.6-p150")
    assert [ref.revision for ref in manifest.all_weights] == [None, None, "v1"]
    assert (large_profile.chips, large_profile.mesh, large_profile.env) == (8, (1, 8), {"MODE": "off"})
    assert large_profile.args == ("--seed", "7", "--max-log-len", "32", "--async-scheduling")
    assert large_profile.additional_config == {"tt": {"trace_region_size": 2000, "warm": True}}
    assert (manifest.extensions.min_driver_version, manifest.extensions.guards[0].values) == ("2.10", ("on",))


@pytest.mark.parametrize(
    ("kind", "runtime"),
    [
        ("vllm-plugin", "{vllm: {version: 0.26.0}, plugin: {repo: https://example.org/p, ref: main}}"),
        ("vllm-plugin", "{vllm: {path: ../vllm}, plugin: {version: '1.0'}, overrides: [numpy<2]}"),
        ("vllm-fork", "{vllm: {repo: https://example.org/vllm, ref: dev}, model_dir: tiny/tt}"),
        ("tt-dit-server", "{app: 'tiny.server:app', mesh_shape_env: SHAPE, packages: [a, a, b==1+cpu]}"),
        ("http-server", "{command: [python, tiny/serve.py, '--port={port}'], packages: ['c @ git+https://h/c#d=e']}"),
        ("http-server", """{command: [bash, -c, 'exec ${BIN} {host} {port} "$@"', tiny], ready_line: 'ready: '}"""),
    ],
)
def test_the_runtime_of_each_kind_is_preserved(kind, runtime):
    assert parse_text(SERVER.format(kind=kind, runtime=runtime)).runtime == yaml.safe_load(runtime)


@pytest.mark.parametrize(
    ("kind", "runtime", "field", "expected_message"),
    [
        ("vllm-plugin", "{vllm: {version: 0.26.0}}", "runtime.plugin", "is missing"),
        ("vllm-plugin", "{vllm: {verison: 1}, plugin: {path: p}}", "runtime.vllm", "Did you mean `version`?"),
        ("vllm-plugin", "{vllm: {version: 1, path: v}, plugin: {path: p}}", "runtime.vllm", "exactly one"),
        ("vllm-plugin", "{vllm: {path: v}, plugin: {repo: r}}", "runtime.plugin.ref", "is missing"),
        ("vllm-fork", "{vllm: {repo: r, ref: x}, model_dir: models/tiny}", "runtime.model_dir", "not be in the image"),
        ("vllm-fork", "{vllm: {repo: --upload-pack=x, ref: x}, model_dir: tiny}", "runtime.vllm.repo", "start with"),
        ("tt-dit-server", "{app: 'other.server:app'}", "runtime.app", "`other` would not be in the image"),
        ("tt-dit-server", "{app: tiny.server}", "runtime.app", "MODULE:ATTRIBUTE"),
        ("tt-dit-server", "{app: 'tiny:app', wheels: [w]}", "runtime.wheels", "is not for the kind"),
        ("http-server", "{command: [python, run.py, '{port}']}", "runtime.command[1]", "not be in the image"),
        ("http-server", "{comand: ['{port}']}", "runtime.comand", "Did you mean `command`?"),
        ("http-sever", "{command: ['{port}']}", "kind", "Did you mean `http-server`"),
    ],
)
def test_one_error_produces_one_diagnostic(kind, runtime, field, expected_message):
    (diagnostic,) = get_diagnostics(SERVER.format(kind=kind, runtime=runtime))
    assert diagnostic.field == field
    assert expected_message in diagnostic.message


def test_all_errors_are_reported_together_with_their_locations():
    text = PLUGIN
    for old, new in {
        "allow_patterns": "alow_patterns",
        "lab/Drafter": "Acme/tiny-tt",
        "python: 3.10": "python: three",
        "tiny/bundles/models": "elsewhere",
        "block_size: 64": "block_size: 0",
        "MODE: off": f"MODE: hf_{'x' * 34}",
        "P100": "P300",
        "verify:": "name: again\nverify:",
        "/data/state": "/data/vocab",
        "max: 2.11": "max: 2.9",
    }.items():
        text = text.replace(old, new)
    assert [(diagnostic.line, diagnostic.column, diagnostic.field) for diagnostic in get_diagnostics(text)] == [
        (3, 31, "weights.alow_patterns"),
        (4, 1, "auxiliary_weights"),
        (14, 11, "source.python"),
        (18, 21, "runtime.extra_models_dir"),
        (23, 15, "serve.block_size"),
        (27, 15, "serve.env.MODE"),
        (29, 49, "serve_profiles[0].mesh_device"),
        (36, 1, None),
        (43, 23, "extensions.side_files[0].path"),
        (45, 28, "extensions.driver.max"),
    ]


def iter_entries(value):
    """Yield (container, key) for each entry of `value`, recursively."""
    if not isinstance(value, list | dict):
        return
    keys = range(len(value)) if isinstance(value, list) else value
    for key in keys:
        yield value, key
        yield from iter_entries(value[key])


def test_a_mutated_recipe_parses_or_raises_diagnostics():
    rng = random.Random(5)
    valid_document = yaml.load(PLUGIN, yaml.BaseLoader)
    rejected_count = 0
    invalid_values = [
        None,
        "",
        "x",
        "a/b",
        7,
        [],
        [None],
        ["x"],
        [[]],
        [{}],
        {},
        {"x": None},
        {"repo": "a/b"},
        {"": ""},
    ]
    for _ in range(60):
        mutated_document = json.loads(json.dumps(valid_document))
        for _ in range(rng.randint(1, 6)):
            container, key = rng.choice(list(iter_entries(mutated_document)))
            container[key] = copy.deepcopy(rng.choice(invalid_values))
        try:
            parse_text(json.dumps(mutated_document))
        except DiagnosticsError as error:
            rejected_count += bool(error.diagnostics)
    assert 40 < rejected_count <= 60


def test_the_standalone_schema_validates_without_other_schemas():
    validator = Draft202012Validator(schema.build_standalone_schema("recipe"))
    document = yaml.safe_load(SERVER.format(kind="tt-dit-server", runtime="{app: 'tiny:app'}\nimage: {registry: hf}"))
    assert list(validator.iter_errors(document)) == []
    document["serve"]["env"] = {"1A": "x"}
    document["name"] = "Tiny"
    assert sorted(error.json_path for error in validator.iter_errors(document)) == ["$.name", "$.serve.env"]

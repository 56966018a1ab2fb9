import pytest
import yaml

from ttmodel.builder.recipe.reader import parse_recipe
from ttmodel.validation.diagnostics import DiagnosticsError

RECIPE = {
    "repo": "acme/own",
    "name": "own",
    "kind": "http-server",
    "arch": "cpu",
    "source": {"dockerfile": "Dockerfile"},
    "serve": {"hardware": "cpu"},
}


def parse_with_changes(**changes):
    return parse_recipe(yaml.safe_dump(RECIPE | changes).encode(), "tt-model.yaml")


def test_a_custom_server_needs_no_weights_or_command_and_keeps_example_types():
    body = {"port": "80", "n": 2, "stop": None, "stream": False, "input": ["\u201cquoted\u201d", "007"]}
    recipe = parse_with_changes(
        extensions={"port": 8123, "examples": [{"name": "a", "path": "/a", "body": body, "expect": 384}]}
    )
    (example,) = recipe.manifest.extensions.examples
    assert recipe.inherits_command
    assert recipe.manifest.weights is None
    assert (recipe.manifest.extensions.port, example.body, example.expect) == (8123, body, "384")


@pytest.mark.parametrize(
    ("changes", "field"),
    [
        ({"kind": "vllm"}, "weights"),
        ({"source": {"dockerfile": "Dockerfile", "base_image": "debian"}}, "source.dockerfile"),
        ({"source": {"dockerfile": ["a"]}}, "source.dockerfile"),
        ({"runtime": {"command": ["serve"]}}, "runtime.command"),
        ({"runtime": {"command": ["serve", "{port}", "{weights}"]}}, "runtime.command"),
        ({"runtime": {"command": ["serve"]}, "extensions": {"port": 0}}, "extensions.port"),
        ({"extensions": {"health": "//host/ready"}}, "extensions.health"),
        ({"extensions": {"examples": [{"name": "a"}]}}, "extensions.examples[0].path"),
        ({"extensions": {"examples": ["a"]}}, "extensions.examples[0]"),
        ({"extensions": {"examples": [{"name": "a", "path": "/"}] * 2}}, "extensions.examples[1].name"),
    ],
)
def test_one_error_produces_one_diagnostic(changes, field):
    with pytest.raises(DiagnosticsError) as exc_info:
        parse_with_changes(**changes)
    assert [diagnostic.field for diagnostic in exc_info.value.diagnostics] == [field]

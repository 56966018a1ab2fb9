import pytest
import yaml

from ttmodel.stacks.spec.reader import ModelSpec, StackSpec, parse_stack
from ttmodel.validation import schema
from ttmodel.validation.diagnostics import DiagnosticsError

MODELS = "models: {chat: {package: acme/tiny}}\n"
FULL = """\
name: lab
listen: 0.0.0.0:9000
api_keys: keys.txt
unhealthy_after: 2.5
models:
  org/chat:8b: &chat {package: acme/tiny@v1, profile: p150, replicas: "2"}
  3.10:
    <<: *chat
    args: [--seed, 007, --on, no]
    env: {A: 3.10, B: , C: ""}
"""


def parse_text(text, directory_name="lab"):
    return parse_stack(text.encode(), "tt-stack.yaml", directory_name)


def get_diagnostics(text):
    with pytest.raises(DiagnosticsError) as exc_info:
        parse_text(text)
    return exc_info.value.diagnostics


def test_defaults():
    assert parse_text(MODELS) == StackSpec(
        "lab", "127.0.0.1", 8000, None, 120, {"chat": ModelSpec("chat", "acme/tiny")}
    )


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_scalar_values_keep_their_source_text(encoding):
    stack = parse_stack(FULL.replace("\n", "\r\n").encode(encoding), "f", "other")
    second = ModelSpec(
        "3.10", "acme/tiny@v1", "p150", 2, ("--seed", "007", "--on", "no"), {"A": "3.10", "B": None, "C": ""}
    )
    models = {"org/chat:8b": ModelSpec("org/chat:8b", "acme/tiny@v1", "p150", 2), "3.10": second}
    assert stack == StackSpec("lab", "0.0.0.0", 9000, "keys.txt", 2.5, models)


def test_an_editor_accepts_numbers_in_arguments_and_variables():
    text = "models: {chat: {package: a/b, replicas: 2, args: [--seed, 7], env: {A: 3.10, B: , C: true}}}"
    assert schema.find_problems(yaml.safe_load(text), "stack") == []


@pytest.mark.parametrize(
    ("directory_name", "name"),
    [("my lab", "my-lab"), (".lab", "lab"), ("", "stack"), ("模型", "stack"), ("a" * 99, "a" * 63)],
)
def test_the_default_name_is_always_valid(directory_name, name):
    assert parse_text(MODELS, directory_name).name == parse_text(f"name: {name}\n{MODELS}").name == name


@pytest.mark.parametrize(
    ("listen", "address"),
    [
        ("localhost:1", "127.0.0.1"),
        ("127.0.0.9:1", "127.0.0.9"),
        ("[0:0::1]:1", "::1"),
        ("[::ffff:7f00:1]:1", "127.0.0.1"),
    ],
)
def test_loopback_needs_no_keys(listen, address):
    assert parse_text(f'listen: "{listen}"\n{MODELS}').address == address


@pytest.mark.parametrize("package", ["tiny", "oci://localhost:5000/a/b:v1", "./x", "../x y", "~/x", "/x", "build/x/"])
def test_a_package_is_a_reference_or_a_path(package):
    assert parse_text(f'models: {{m: {{package: "{package}"}}}}').models["m"].package == package


@pytest.mark.parametrize(
    ("line", "expected_message"),
    [
        *(
            (f"listen: '{text}'", "HOST:PORT")
            for text in ("8000", ":80", "host:80", "::1:80", "1.2.3:80", "localhost:0")
        ),
        ("listen: [::1]:8000", 'write "[::1]:8000"'),
        ("listen: '[::]:8000'", "Other machines can reach"),
        ("name: my lab", "at most 63 ASCII letters"),
        ("unhealthy_after: 0", "more than 0"),
        ("unhealthy_after: 2m", "must be a number"),
        ("unhealthy_after: .nan", "must be a number"),
        ("api_key:", "Did you mean `api_keys`?"),
        ("api_keys: [a, b]", "must be text"),
    ],
)
def test_invalid_setting_yields_one_diagnostic(line, expected_message):
    (diagnostic,) = get_diagnostics(f"{line}\n{MODELS}")
    assert diagnostic.line == 1
    assert expected_message in diagnostic.message


@pytest.mark.parametrize(
    ("models", "error_text", "expected_message"),
    [
        ("{}", "models", "must not be empty"),
        ("[a]", "models", "must be a map"),
        ("{chat: }", "chat", "is missing"),
        ("{chat: acme/tiny}", "acme", "{package: ORG/NAME}"),
        ("{my chat: {package: a/b}}", "my chat", "without spaces"),
        ('{"a\\u200bb": {package: a/b}}', '"a', "printable"),
        ("{m: {pakage: a/b}}", "pakage", "Did you mean `package`?"),
        ("{m: {package: a/b/c}}", "a/b/c", "a path that starts with ./"),
        ("{m: {package: 'a/b:v1'}}", "'a/b", "Did you mean `a/b@v1`?"),
        ("{m: {package: 'https://127.0.0.1/a/b/'}}", "'https", "not the page of a model"),
        ("{m: {package: a/b, image: 'No Image'}}", "'No", "not the name of an image"),
        ("{m: {package: a/b, replicas: 0}}", "0", "at least 1"),
        ("{m: {package: a/b, replicas: 257}}", "257", "at most 256"),
        ("{m: {package: a/b, replicas: 1.5}}", "1.5", "whole number"),
        ("{m: {package: a/b, args: --seed 7}}", "--seed", "one word in each entry"),
        ("{m: {package: a/b, args: [-x, {a: 1}]}}", "{a", "in quotes"),
        ("{m: {package: a/b, args: [-x, --port=1]}}", "--port", "`listen`"),
        ("{m: {package: a/b, args: [--api_ke, k]}}", "--api", "`api_keys`"),
        ("{m: {package: a/b, args: [--hf-token, k]}}", "--hf", "`HF_TOKEN:`"),
        ("{m: {package: a/b, env: [A=1]}}", "env", "{LOG: debug}"),
        ("{m: {package: a/b, env: {A=1}}}", "A=1", "environment variable"),
        ('{m: {package: a/b, env: {A: "\\0"}}}', '"', "NUL"),
        ("{m: {package: a/b, env: {HABANA_VISIBLE_MODULES: 1}}}", "HABANA", "`up` chooses"),
        ("{m: {package: a/b, env: {VLLM_API_KEY: ''}}}", "''", "HTTP header"),
    ],
)
def test_invalid_model_yields_one_diagnostic_at_its_column(models, error_text, expected_message):
    text = f"models: {models}"
    (diagnostic,) = get_diagnostics(text)
    assert diagnostic.column == text.index(error_text) + 1
    assert expected_message in diagnostic.message


def test_all_problems_are_reported_together():
    text = "name: -x\nlisten: x\nmodels:\n  a: {package: a/b, replcas: 2}\n  a: {}\n  b: {args: [--host]}\n"
    assert [diagnostic.line for diagnostic in get_diagnostics(text)] == [1, 2, 4, 5, 6, 6]

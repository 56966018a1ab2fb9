import pytest
from support import factories

from ttmodel.errors import Error, UsageError
from ttmodel.launch.overrides import Overrides, check_arguments, check_guards, split_env

GUARDS = [
    {"env": "NATIVE", "values": ["0", "f*"], "reason": "It faults."},
    {"flag": "--block-size", "values": ["16", "-1"], "reason": "It faults."},
    {"flag": "--enforce_eager", "reason": "It faults."},
]


def check_overrides(**overrides):
    manifest = factories.parse_document(factories.make_document() | {"extensions": {"version": 1, "guards": GUARDS}})
    return check_guards(manifest.extensions.guards, Overrides(**overrides))


def test_secrets_are_detected_by_name_format_or_inheritance_from_the_environment():
    plain = {"MAX_TOKENS": "5", "TOKENIZER": "a", "MONKEY": "b", "EMPTY": "", "PROXY": "http://proxy/a@b"}
    secret = {"HF_TOKEN": "c", "api_key": "d", "AWS_SECRET_ID": "e", "HTTPS_PROXY": "http://me:pw@proxy:1"}
    assert split_env(plain | secret | {"INHERITED": None}, {"INHERITED": "f"}) == (plain, secret | {"INHERITED": "f"})
    assert "pw" not in repr(Overrides(secrets=secret))


@pytest.mark.parametrize(
    ("env", "expected_message"),
    [
        ({"A B": "1"}, "not the name"),
        ({"UNSET": None}, "not set here"),
        ({"HABANA_VISIBLE_DEVICES": None}, "--device-id"),
        ({"NVIDIA_VISIBLE_DEVICES": "all"}, "--device-id"),
    ],
)
def test_invalid_or_reserved_variable_is_rejected(env, expected_message):
    with pytest.raises(UsageError, match=expected_message):
        split_env(env, {"HABANA_VISIBLE_DEVICES": "all"})


@pytest.mark.parametrize(
    "args", [["--port", "private"], ["--host=private"], ["-q", "--api_key", "private"], ["--hf-token=private"]]
)
def test_reserved_flags_are_rejected_without_echoing_their_values(args):
    with pytest.raises(UsageError, match="cannot be passed to") as exc_info:
        check_arguments(args)
    assert "private" not in str(exc_info.value)


@pytest.mark.parametrize(
    "overrides",
    [
        {"env": {"NATIVE": "0"}},
        {"secrets": {"NATIVE": "false"}},
        {"args": ("--block-size", "16")},
        {"args": ("--block-size", "-1")},
        {"args": ("--block-size=32", "--block_size=16")},
        {"args": ("--enforce-eager",)},
    ],
)
def test_guard_rejects_every_spelling_with_the_authors_reason(overrides):
    with pytest.raises(Error, match=r"It faults\.\n.*--force"):
        check_overrides(**overrides)


def test_guard_allows_other_values():
    assert check_overrides(env={"NATIVE": "1", "OTHER": "0"}, args=("--block-size", "160", "--seed", "16")) is None

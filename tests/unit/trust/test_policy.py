import pytest
from support.users import drop_privileges

from ttmodel.errors import Error, StorageError, UnsupportedFormatError, UsageError
from ttmodel.trust.keys import generate_key_pair
from ttmodel.trust.policy import POLICY_FILE, TrustRule, normalize_pattern, read_policy, write_policy


@pytest.fixture
def rule(tmp_path):
    key = generate_key_pair(tmp_path / "lab.key", tmp_path / "lab.pub", lambda: None)
    rule = TrustRule("acme/*", (key,), tmp_path / POLICY_FILE)
    write_policy(tmp_path, [rule])
    return rule


@pytest.mark.parametrize(
    ("pattern", "matching_id", "other_id"),
    [
        ("ACME/*", "Acme/Llama", "acme2/llama"),
        ("acme/llama-?b", "acme/llama-8B", "acme/llama-70b"),
        ("oci://Registry.lab:5000/*", "oci://registry.lab:5000/team/llama", "oci://registry.lab/team/llama"),
        ("oci://*", "oci://registry.lab/llama", "acme/llama"),
        ("oci://registry.lab:*", "oci://registry.lab:5000/llama", "acme/llama"),
        ("*/llama", "oci://registry.lab/acme/llama", "acme/llama2"),
    ],
)
def test_a_pattern_matches_ids_in_any_case(tmp_path, pattern, matching_id, other_id):
    rule = TrustRule(normalize_pattern(pattern), (), tmp_path)
    assert rule.matches(matching_id)
    assert not rule.matches(other_id)


@pytest.mark.parametrize(
    "pattern",
    [
        "",
        "acme",
        "acme/",
        "acme/*, lab/*",
        "acme/x@main",
        "hf.co/acme/*",
        "https://hf.co/*",
        "lab:5000/*",
        "oci://h/x:v1",
    ],
)
def test_pattern_that_can_match_nothing_is_rejected(pattern):
    with pytest.raises(UsageError, match="matches no package"):
        normalize_pattern(pattern)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_policy_is_read_in_any_text_encoding(rule, encoding):
    rule.file.write_bytes(rule.file.read_text().replace("\n", "\r\n").encode(encoding))
    assert read_policy(rule.file.parent) == [rule]


def test_non_numeric_format_is_not_treated_as_newer(rule):
    rule.file.write_text('{"format": "1", "patterns": {}}')
    with pytest.raises(UnsupportedFormatError, match="has format '1'") as exc_info:
        read_policy(rule.file.parent)
    assert "must be a number" in exc_info.value.fix


def test_corrupt_policy_is_never_treated_as_absent(rule):
    original = rule.file.read_bytes().rstrip()
    truncated = (original[:length] for length in range(len(original)))
    for corrupt_data in (
        *truncated,
        b"[]",
        b"{}",
        b'{"format": 1}',
        b'{"format": 2}',
        original.replace(b"MFkw", b"MFkx"),
    ):
        rule.file.write_bytes(corrupt_data)
        with pytest.raises(Error, match=POLICY_FILE):
            read_policy(rule.file.parent)
    rule.file.unlink()
    assert read_policy(rule.file.parent) == []
    rule.file.symlink_to("gone")
    with pytest.raises(StorageError, match="cannot be read"):
        read_policy(rule.file.parent)


def test_a_policy_under_an_inaccessible_parent_does_not_count_as_absent(tmp_path):
    parent = tmp_path / "config"
    write_policy(parent / "tt-model", [])
    parent.chmod(0)
    with drop_privileges(), pytest.raises(StorageError):
        read_policy(parent / "tt-model")
    parent.chmod(0o700)


def test_a_missing_directory_has_no_policy_unless_it_is_a_dangling_symlink(tmp_path):
    (tmp_path / "file").touch()
    assert read_policy(tmp_path / "missing") == read_policy(tmp_path / "file") == []
    (tmp_path / "link").symlink_to("missing")
    with pytest.raises(StorageError):
        read_policy(tmp_path / "link")

import pytest

from ttmodel.errors import Error
from ttmodel.stacks.spec.lockfile import LockEntry, parse_lock, render_lock

COMMIT = "1" * 40
WEIGHTS = "a" * 40
DIGEST = "sha256:" + "b" * 64
LOCK = {
    "tt-stack.yaml": {
        "oci://host/tiny:v1": LockEntry(DIGEST, {}),
        "acme/tiny": LockEntry(COMMIT, {"models--a--b": WEIGHTS}),
    },
    "other: #1.yaml": {"null": LockEntry(COMMIT, {})},
}
FORMAT_1 = f"""\
format: 1
stacks:
  'other: #1.yaml':
    'null':
      revision: '{COMMIT}'
      weights: {{}}
  tt-stack.yaml:
    acme/tiny:
      revision: '{COMMIT}'
      weights:
        models--a--b: {WEIGHTS}
    oci://host/tiny:v1:
      revision: {DIGEST}
      weights: {{}}
"""


def test_lock_is_sorted_text_and_accepts_windows_line_endings():
    assert render_lock(LOCK).decode().partition("\n")[2] == FORMAT_1
    assert parse_lock(render_lock(LOCK), "lock") == parse_lock(FORMAT_1.replace("\n", "\r\n").encode(), "lock") == LOCK


@pytest.mark.parametrize(
    ("old", "new", "expected_message"),
    [
        ("stacks:", "<<<<<<< HEAD\nstacks:", "lock:2:1: the lock has an unresolved merge conflict"),
        ("format: 1\nstacks:", "format: 3\nother:", "Upgrade tt-model"),
        ("format: 1", "format: one", "must be 1"),
        ("format: 1", "", "format: is missing"),
        (COMMIT, "main", "must be a commit or a digest"),
        (DIGEST, COMMIT, "must be a digest"),
        (WEIGHTS, "../main", "must be a commit"),
        ("acme/tiny:", f"acme/tiny@{WEIGHTS}:", "the package's name"),
        ("revision", "revison", "not a known key"),
        ("'null':", "'null':\n      id: acme/other", "must be the full id of null"),
        ("weights: {}", "weights: []", "must be a map"),
        (FORMAT_1, "", "empty"),
        (FORMAT_1, "[]", "must be a map"),
    ],
)
def test_corrupt_lock_is_rejected_with_its_cause(old, new, expected_message):
    with pytest.raises(Error) as exc_info:
        parse_lock(FORMAT_1.replace(old, new).encode(), "lock")
    assert expected_message in str(exc_info.value)

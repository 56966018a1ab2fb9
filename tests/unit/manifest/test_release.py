import json

import pytest

from ttmodel.errors import Error, UsageError
from ttmodel.manifest.release import check_notes, check_tag, make_release, parse_release

RELEASE = make_release("v1.1.0-rc_1", "2026-03-04T05:06:07.000+00:00", "Größe", b"{}")


def test_a_release_belongs_to_one_manifest():
    assert parse_release(RELEASE.text.encode(), b"{}", "It") == RELEASE
    assert parse_release(RELEASE.text.encode(), b"{ }", "It") is None


@pytest.mark.parametrize(
    ("edit", "expected_message"), [({"format": 2}, "Upgrade"), ({"date": "today"}, "date"), ({"notes": 1}, "notes")]
)
def test_an_invalid_file_is_explained(edit, expected_message):
    with pytest.raises(Error, match=expected_message):
        parse_release(json.dumps(json.loads(RELEASE.text) | edit).encode(), b"{}", "It")


@pytest.mark.parametrize(
    "tag",
    ["", "1..2", "1.", "a.lock", ".a", "-a", "1+b", "a/b", "a b", "é", "1\n", "x" * 129, "main", "latest", "a" * 40],
)
def test_a_tag_must_work_in_git_and_in_registries(tag):
    with pytest.raises(UsageError):
        check_tag(tag)


@pytest.mark.parametrize("notes", ["x" * 50_001, "\udcff"], ids=["long", "undecodable"])
def test_notes_must_be_short_text(notes):
    with pytest.raises(UsageError):
        check_notes(notes)

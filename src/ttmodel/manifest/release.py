"""The name, date and notes of a release. They are in a separate file, so that the manifest never changes."""

import json
import re
from dataclasses import dataclass, field

from ttmodel.errors import UsageError, check_format
from ttmodel.manifest.file import compute_digest
from ttmodel.manifest.model import is_commit
from ttmodel.utils.formatting import decode_text
from ttmodel.validation import schema
from ttmodel.validation.json_parser import parse_json

RELEASE_FILE = "tt-model-release.json"
FORMAT = 1
RESERVED_TAGS = ("main", "latest", "HEAD")
FIX = "Ask the package's author to push it again."


@dataclass(frozen=True)
class Release:
    """A named release of a package. The field names are keys of stored records."""

    tag: str
    date: str
    """In UTC and of fixed width, so dates can be compared as strings."""
    notes: str
    text: str = field(repr=False)
    """The file as it was published. Every copy preserves it."""


def make_release(tag: str, date: str, notes: str, manifest_bytes: bytes) -> Release:
    """Return a release of the manifest `manifest_bytes`."""
    document = {"format": FORMAT, "subject": compute_digest(manifest_bytes), "tag": tag, "date": date, "notes": notes}
    return Release(tag, date, notes, json.dumps(document, indent=2, ensure_ascii=False) + "\n")


def parse_release(data: bytes, manifest_bytes: bytes, source: str) -> Release | None:
    """Parse `RELEASE_FILE`. Returns None if it is for another manifest, as after a push by a tool that ignores it."""
    document = parse_json(data, source, FIX)
    check_format(document, FORMAT, source)
    schema.validate_document(document, "release", source, FIX)
    if document["subject"] != compute_digest(manifest_bytes):
        return None
    return Release(document["tag"], document["date"], document["notes"], decode_text(data))


def get_tag_sort_key(tag: str) -> str:
    """Return a key that compares the numbers in a tag by value, so that 1.10 sorts after 1.9."""
    return re.sub("[0-9]+", lambda number: number[0].zfill(20), tag)


def check_tag(tag: str) -> None:
    """Raise `UsageError` unless `tag` can name a release both in Git and in a registry."""
    if not re.search(schema.load_schema("release")["properties"]["tag"]["pattern"], tag):
        raise UsageError(
            f"The tag {tag!a} is not valid in both Git and registries",
            "Use up to 128 letters, digits, `_`, `.` and `-`, as in 1.1.0. "
            "A tag cannot start with `.` or `-`, contain `..`, or end with `.` or `.lock`.",
        )
    if tag in RESERVED_TAGS or is_commit(tag.lower()):
        meaning = "always means the newest version" if tag in RESERVED_TAGS else "would be read as a commit"
        raise UsageError(f"`{tag}` cannot be the tag of a release, because it {meaning}", "Use a tag such as 1.1.0.")


def check_notes(notes: str) -> None:
    """Raise `UsageError` if the release notes are too long or are not valid UTF-8."""
    limit = schema.load_schema("release")["properties"]["notes"]["maxLength"]
    if len(notes) > limit:
        raise UsageError(f"The notes are longer than {limit} characters", "Shorten them, or link to the full text.")
    if re.search("[\ud800-\udfff]", notes):  # Python represents an argument's undecodable bytes as surrogates.
        raise UsageError("The notes are not valid UTF-8", "Convert them to UTF-8.")

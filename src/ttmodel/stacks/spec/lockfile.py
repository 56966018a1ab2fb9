"""`tt-stack.lock`: the revision and the weights of each package, for every stack file in one directory."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

import yaml

from ttmodel.errors import InvalidFileError, UsageError, suppress_and_log
from ttmodel.manifest.model import is_commit, is_sha256_commit
from ttmodel.manifest.reference import parse_reference
from ttmodel.validation.diagnostics import Diagnostic, DiagnosticsError
from ttmodel.validation.schema import (
    FieldPath,
    Problem,
    ProblemCode,
    format_value,
    make_missing_problem,
    matches_definition,
)
from ttmodel.validation.yaml_parser import parse_yaml

LOCK_FILE = "tt-stack.lock"
FORMAT = 1
EXTENDED_HASHES_FORMAT = 2
"""Only a lock with a commit of 64 digits has this format."""
FIX = "Restore the lock from version control, or delete it so that `tt-model up` chooses the versions again."
_HEADER = "# Written by `tt-model up`. Keep it with the stack file, and change it with `tt-model up --update`.\n"


@dataclass(frozen=True)
class LockEntry:
    """The locked version of one package. The field names are keys of the lock file."""

    revision: str
    """The package's commit on the Hub, or its digest in a registry."""
    weights: Mapping[str, str]
    """The commit of each repo of weights, by its directory name in a Hugging Face cache."""
    image: str | None = None
    """For a plain model, the digest of its image."""
    runtime: str | None = None
    """For a plain model, the package and revision of its base runtime."""
    id: str | None = field(default=None, compare=False)
    """The package's full id, if the stack file has only its short name, which another machine cannot resolve."""


Lockfile = dict[str, dict[str, LockEntry]]
"""Maps the name of each stack file to its entries, by package as that file writes it."""


def is_revision(text: str | None) -> bool:
    """Return whether `text` is an immutable revision: a commit or a digest."""
    return is_commit(text) or re.fullmatch("sha256:[0-9a-f]{64}", text or "") is not None


def render_lock(lock: Mapping[str, Mapping[str, LockEntry]]) -> bytes:
    """Return the contents of the lock file, in the lowest format that can store `lock`."""
    stacks = {}
    lock_format = FORMAT
    for file_name, entries in lock.items():
        stacks[file_name] = {package: _encode_entry(entry) for package, entry in entries.items()}
        if any(map(_has_sha256_commit, entries.values())):
            lock_format = EXTENDED_HASHES_FORMAT
    return (_HEADER + yaml.safe_dump({"format": lock_format, "stacks": stacks}, sort_keys=True)).encode()


def _has_sha256_commit(entry: LockEntry) -> bool:
    runtime_revision = (entry.runtime or "").rpartition("@")[2]
    return any(map(is_sha256_commit, (entry.revision, runtime_revision, *entry.weights.values())))


def _encode_entry(entry: LockEntry) -> dict[str, object]:
    return {key: value for key, value in asdict(entry).items() if value is not None}


def parse_lock(data: bytes, source: str) -> Lockfile:
    """Parse a lock file. Raises an `Error` that names `source` and the first problem if it is invalid."""
    for line_number, line in enumerate(data.split(b"\n"), 1):
        if line.startswith((b"<<<<<<<", b"=======", b">>>>>>>")):
            conflict = Diagnostic(line_number, 1, None, "the lock has an unresolved merge conflict")
            raise DiagnosticsError(source, [conflict], f"Keep one side of each conflict. Otherwise: {FIX}")
    parsed = parse_yaml(data, source, FIX)
    document = parsed.value
    format_text = str(document.get("format")) if isinstance(document, dict) else ""
    if re.fullmatch("[0-9]{1,9}", format_text) and int(format_text) > EXTENDED_HASHES_FORMAT:
        raise InvalidFileError(
            f"{source} has format {format_text}; this tt-model reads {EXTENDED_HASHES_FORMAT}", "Upgrade tt-model."
        )
    diagnostics = [*parsed.duplicate_keys, *map(parsed.locate, _iter_problems(document))]
    if diagnostics:
        first = min(diagnostics, key=lambda diagnostic: diagnostic.line)
        raise DiagnosticsError(source, [first], FIX)
    return {
        file: {package: LockEntry(**entry) for package, entry in section.items()}
        for file, section in document["stacks"].items()
    }


def _iter_problems(document: Any) -> Iterator[Problem]:
    problems = _find_map_problems((), document, "format", "stacks")
    if not problems:
        problems = _find_map_problems(("stacks",), document["stacks"])
    if problems:
        yield from problems
        return
    if document["format"] not in (str(FORMAT), str(EXTENDED_HASHES_FORMAT)):
        yield Problem(
            ("format",), f"must be {FORMAT} or {EXTENDED_HASHES_FORMAT}, not {format_value(document['format'])}"
        )
    for file, section in document["stacks"].items():
        problems = _find_map_problems(("stacks", file), section)
        if problems:
            yield from problems
            continue
        for package, entry in section.items():
            yield from _iter_entry_problems(("stacks", file, package), package, entry)


def _iter_entry_problems(path: FieldPath, package: str, entry: Any) -> Iterator[Problem]:
    optional_keys = [key for key in ("image", "runtime", "id") if isinstance(entry, dict) and key in entry]
    problems = _find_map_problems(path, entry, "revision", "weights", *optional_keys)
    if not problems:
        problems = _find_map_problems((*path, "weights"), entry["weights"])
    if problems:
        yield from problems
        return
    reference_text = package.partition(" ")[0]
    if "image" in optional_keys and not matches_definition("digest", str(entry["image"])):
        yield Problem((*path, "image"), f"must be a digest like sha256:HEX, not {format_value(entry['image'])}")
    if "runtime" in optional_keys and not isinstance(entry["runtime"], str):
        yield Problem((*path, "runtime"), f"must be the name of a package, not {format_value(entry['runtime'])}")
    if "id" in optional_keys and not _is_full_id(reference_text, entry["id"]):
        yield Problem((*path, "id"), f"must be the full id of {package}, not {format_value(entry['id'])}")
    revision = str(entry["revision"])
    requirement = _find_unmet_requirement(reference_text, revision)
    if requirement:
        yield Problem((*path, "revision"), f"must be {requirement}, not {format_value(revision)}")
    for directory_name, commit in entry["weights"].items():
        if not is_commit(str(commit)):
            yield Problem(
                (*path, "weights", directory_name),
                f"must be a commit of 40 or 64 hex digits, not {format_value(commit)}",
            )


def _is_full_id(package: str, full_id: Any) -> bool:
    with suppress_and_log(UsageError):
        full_reference = parse_reference(str(full_id))
        return (
            not full_reference.is_short_name
            and full_reference.name == full_id
            and parse_reference(package).matches_id(full_reference.name)
        )
    return False


def _find_unmet_requirement(package: str, revision: str) -> str | None:
    """Return the requirement that `revision` of `package` violates, as a phrase that follows "must be", or None."""
    try:
        reference = parse_reference(package)
    except UsageError:
        return "under the name of a package"
    if reference.is_short_name:
        return None if is_revision(revision) else "a commit or a digest"
    if reference.is_registry and (is_commit(revision) or not is_revision(revision)):
        return "a digest like sha256:HEX"
    if not reference.is_registry and not is_commit(revision):
        return "a commit of 40 or 64 hex digits"
    is_pinned = is_revision(reference.revision) and is_commit(reference.revision) != reference.is_registry
    if is_pinned and reference.revision != revision:
        return "the one that the package's name has"
    return None


def _find_map_problems(path: FieldPath, value: Any, *keys: str) -> list[Problem]:
    """Return the problems of `value`, which must be a map. If there are `keys`, it must have exactly those."""
    if not isinstance(value, dict):
        return [Problem(path, f"must be a map, not {format_value(value)}")]
    if not keys:
        return []
    unknown_keys = [key for key in value if key not in keys]
    if unknown_keys:
        return [Problem((*path, key), "is not a known key", ProblemCode.UNKNOWN_KEY) for key in unknown_keys]
    return [make_missing_problem((*path, key)) for key in keys if key not in value]

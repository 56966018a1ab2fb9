"""The checksum list of an evidence directory, in the format that `sha256sum -c` reads."""

import hashlib
import re
from collections.abc import Mapping
from pathlib import Path

from ttmodel.errors import IntegrityError, suppress_and_log
from ttmodel.manifest.file import File
from ttmodel.utils.formatting import decode_text

CHECKSUMS_FILE = "checksums.sha256"
_CHECKSUM_LINE = re.compile(r"([0-9a-f]{64}) [ *](\w[\w.-]{0,199})")


def with_checksums(files: Mapping[str, bytes]) -> dict[str, bytes]:
    """Return `files` and their checksum list, by file name."""
    lines = (f"{hashlib.sha256(data).hexdigest()}  {name}\n" for name, data in sorted(files.items()))
    return {**files, CHECKSUMS_FILE: "".join(lines).encode()}


def read_checksum_list(directory: Path) -> list[File]:
    """Return the files in the checksum list of `directory`. The list has no sizes, so they are read from disk."""
    list_path = directory / CHECKSUMS_FILE
    lines = []
    with suppress_and_log(UnicodeError):
        lines = decode_text(list_path.read_bytes()).splitlines()
    matches = list(filter(None, map(_CHECKSUM_LINE.fullmatch, lines)))
    if not matches or len(matches) < len(lines):
        raise IntegrityError(
            f"{list_path} is not a list of this directory's checksums", "Restore it, or measure again."
        )
    files = []
    for match in matches:
        digest, name = match.groups()
        path = directory / name
        size = path.stat().st_size if path.exists() else 0
        files.append(File(name, f"sha256:{digest}", size))
    return files

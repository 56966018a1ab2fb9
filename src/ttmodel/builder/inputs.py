"""The digest of all inputs of the image's layers below the code layer."""

import hashlib
import json
import os
from collections.abc import Iterator
from pathlib import Path


def compute_inputs_sha256(context: Path, settings: object) -> str:
    """Hash the names, links, contents and executable bits in a build's context, and `settings` as JSON."""
    digest = hashlib.sha256(json.dumps(settings, sort_keys=True).encode())
    for entry in _iter_entries(context, ""):
        digest.update(json.dumps(entry).encode())
    return digest.hexdigest()


def _iter_entries(directory: Path, prefix: str) -> Iterator[tuple[str, str, str]]:
    with os.scandir(directory) as scanner:
        entries = sorted(scanner, key=lambda entry: entry.name)
    for entry in entries:
        name = prefix + entry.name
        path = Path(entry.path)
        if entry.is_symlink():
            yield name, "link", str(path.readlink())
        elif entry.is_dir():
            yield name, "folder", ""
            yield from _iter_entries(path, f"{name}/")
        else:
            digest = hashlib.sha256()
            with path.open("rb", 0) as file:
                while block := file.read(1 << 18):
                    digest.update(block)
            file_type = "program" if entry.stat().st_mode & 0o100 else "file"
            yield name, file_type, digest.hexdigest()

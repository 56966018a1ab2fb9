"""Computes the files that a push sends to the Hub or to a registry."""

import os
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from ttmodel.cards.card_release import update_release_section
from ttmodel.errors import InvalidFileError, StorageError
from ttmodel.manifest.file import File
from ttmodel.manifest.model import CARD_FILE, MANIFEST_FILE
from ttmodel.manifest.release import RELEASE_FILE, Release
from ttmodel.manifest.version import PackageVersion
from ttmodel.oci import artifact
from ttmodel.transfer.checksums import hash_file
from ttmodel.transfer.local import LocalSource

# No other entry of a staged directory is sent, because it may be the author's private notes or keys.
PUBLISHED_ENTRIES = ("requirements.lock", CARD_FILE, "code", "image")
BLOB_PATH_PATTERN = re.compile("image/blobs/sha256/([0-9a-f]{64})")


def add_file(source: LocalSource, path: str, content: Path | bytes) -> LocalSource:
    """Return a copy of `source` that has `content` at `path`."""
    return replace(source, contents={**source.contents, path: content})


def add_release(source: LocalSource, card: str, release: Release | None) -> LocalSource:
    """Return a copy of `source` with `card`, and with `release` both in the card and in its file."""
    source = add_file(source, CARD_FILE, update_release_section(card, release).encode())
    if release:
        source = add_file(source, RELEASE_FILE, release.text.encode())
    return source


def list_staged_files(manifest_path: Path, version: PackageVersion) -> dict[str, Path | bytes]:
    """Return the content of the publishable files beside `manifest_path`, by relative path."""
    directory = manifest_path.parent.resolve()
    contents: dict[str, Path | bytes] = {MANIFEST_FILE: version.manifest_bytes}
    for path in _iter_publishable_paths(directory, version):
        if path.is_symlink() and (path.is_dir() or not path.resolve().is_relative_to(directory)):
            raise InvalidFileError(
                f"{path} is a link to {path.resolve()}",
                "Replace the link with the files themselves. A push does not follow links out of the directory.",
            )
        # `rglob` and `is_file` ignore a permission error, so the files of such a directory would be omitted.
        if path.is_dir() and not os.access(path, os.R_OK | os.X_OK):
            raise StorageError(f"You cannot read {path}", "Nothing was pushed. Check its owner and mode.")
        if path.is_file():
            contents[path.relative_to(directory).as_posix()] = path
    return contents


def list_hub_files(version: PackageVersion, source: LocalSource) -> list[File]:
    """Return the files of `source` with their checksums.

    A blob is verified against its name, even if the image does not use it, as with an attestation.
    """
    blobs_by_path = {blob.path: blob for blob in version.blobs}
    files = []
    for path, content in source.contents.items():
        blob_match = BLOB_PATH_PATTERN.fullmatch(path)
        if blob_match and isinstance(content, Path):
            files.append(File.from_digest(f"sha256:{blob_match[1]}", content.stat().st_size))
        elif path in blobs_by_path:
            files.append(blobs_by_path[path])
        else:
            files.append(hash_file(path, content))
    return files


def prepare_registry_files(version: PackageVersion, source: LocalSource, archive_path: Path) -> dict[File, LocalSource]:
    """Return the blobs and the top-level files of `source`, and `code/` packed into the file `archive_path`."""
    files = list(version.blobs)
    files.extend(hash_file(path, content) for path, content in source.contents.items() if "/" not in path)
    code_files = {path: content for path, content in source.contents.items() if path.startswith("code/")}
    if code_files:
        local_paths = {path: content for path, content in code_files.items() if isinstance(content, Path)}
        artifact.pack_directory(local_paths, archive_path)
        source = add_file(source, "code", archive_path)
        files.append(replace(hash_file("code", archive_path), media_type=artifact.DIRECTORY_TYPE))
    return dict.fromkeys(files, source)


def _iter_publishable_paths(directory: Path, version: PackageVersion) -> Iterator[Path]:
    """Yield files and directories. The parents of evidence files are included, because they may be links too."""
    for name in PUBLISHED_ENTRIES:
        yield directory / name
        yield from (directory / name).rglob("*")
    for file in version.manifest.evidence:
        relative_path = Path(file.path)
        yield directory / relative_path
        for parent in relative_path.parents:
            yield directory / parent

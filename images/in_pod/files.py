"""Installs verified files on the volume, and removes them."""

from __future__ import annotations

import os
import shutil
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import NamedTuple

from downloads import RemoteFile, download_file, has_expected_content
from filesystem import acquire_lock, get_file_size, hash_to_filename, read_json, write_json

DIGEST_PATTERN = "(git-)?sha256:[0-9a-f]{64}|git-sha1:[0-9a-f]{40}"


class VolumeFile(NamedTuple):
    """A file that must exist at `path` on the volume."""

    path: Path
    remote: RemoteFile
    copy_path: Path
    """Where the user or the first release may have stored the same file."""


def get_blob_path(volume: Path, digest: str) -> Path:
    """Return the path for `digest`. Blobs are content-addressed, so no package can replace another's file."""
    return volume / "hub/blobs" / digest.replace(":", "-")


def install_files(files: list[VolumeFile], volume: Path) -> None:
    # A `with` statement would wait for the other downloads before an error is reported.
    executor = ThreadPoolExecutor(8)
    futures = [executor.submit(install_file, file, volume) for file in files]
    for future in as_completed(futures):
        future.result()


def install_file(file: VolumeFile, volume: Path) -> None:
    """Download `file` unless it is present. It is hashed once, and again whenever it was replaced or modified."""
    stem = get_state_stem(volume, file.path, file.remote.digest)
    stat_record = stem.with_suffix(".checked")
    with acquire_lock(stem.with_suffix(".lock")):
        if get_file_size(file.path) == file.remote.size and read_json(stat_record) == get_stat_key(file.path):
            return
        if not has_expected_content(file.path, file.remote):
            file.path.parent.mkdir(parents=True, exist_ok=True)
            if not try_install_from_copy(file, stem.with_suffix(".copy")):
                partial_path = stem.with_suffix(".part")
                download_file(file.remote, partial_path)
                partial_path.replace(file.path)
        write_json(stat_record, get_stat_key(file.path))


def try_install_from_copy(file: VolumeFile, temporary_path: Path) -> bool:
    """Install `file` from its `copy_path`, and return whether that has the expected content.

    The copy is kept, because other pods may use it. It is linked before it is hashed, because they may replace it.
    """
    if file.copy_path == file.path or get_file_size(file.copy_path) != file.remote.size:
        return False
    temporary_path.unlink(missing_ok=True)
    try:
        os.link(file.copy_path.resolve(), temporary_path)
    except OSError:
        shutil.copyfile(file.copy_path, temporary_path)
    is_valid = has_expected_content(temporary_path, file.remote)
    if is_valid:
        temporary_path.replace(file.path)
    temporary_path.unlink(missing_ok=True)
    return is_valid


def remove_blob(volume: Path, digest: str) -> None:
    path = get_blob_path(volume, digest)
    path.unlink(missing_ok=True)
    stem = get_state_stem(volume, path, digest)
    for suffix in (".checked", ".part", ".copy", ".lock"):
        stem.with_suffix(suffix).unlink(missing_ok=True)


def get_state_stem(volume: Path, path: Path, digest: str) -> Path:
    """Return the path, without a suffix, of the lock and the other state files of `path`."""
    return volume / "state" / hash_to_filename([str(path.relative_to(volume)), digest])


def get_stat_key(path: Path) -> list[int]:
    """Return values that change with `path`. `st_dev` is omitted: on a network file system it differs by node."""
    status = path.stat()
    return [status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns]

"""Locks, JSON files and removal on the shared volume."""

from __future__ import annotations

import fcntl
import hashlib
import json
import os
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any


@contextmanager
def acquire_lock(path: Path, mode: int = fcntl.LOCK_EX) -> Iterator[IO[str]]:
    # NFS grants a shared lock only on a file that is open for reading.
    with path.open("a+") as lock_file:
        fcntl.flock(lock_file, mode)
        yield lock_file


def try_acquire_lock(lock_file: IO[str]) -> bool:
    try:
        fcntl.flock(lock_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def read_json(path: Path) -> Any:
    """Return the content of `path`, or None if it is missing or corrupt."""
    with suppress(OSError, ValueError):
        return json.loads(path.read_text())
    return None


def write_json(path: Path, value: object) -> None:
    """Replace `path` atomically. The caller must hold a lock, because all pods use the same temporary file."""
    temporary_path = path.with_name(f"{path.name}.draft")
    with temporary_path.open("w") as file:
        json.dump(value, file)
        file.flush()
        os.fsync(file.fileno())
    temporary_path.replace(path)


def clear_directory(directory: Path, keep: Collection[Path] = ()) -> bool:
    """Remove the contents of `directory` except `keep`, and return whether it is now empty."""
    results = [remove_path(path, keep) for path in list(directory.iterdir())]
    return all(results)


def remove_path(path: Path, keep: Collection[Path] = ()) -> bool:
    """Remove `path` recursively, without following symlinks, and return whether it no longer exists.

    Mount points and working directories belong to root, and may remain.
    """
    if path in keep:
        return False
    is_directory = path.is_dir() and not path.is_symlink()
    if is_directory and not os.access(path, os.R_OK | os.W_OK | os.X_OK):
        with suppress(PermissionError):
            path.chmod(0o700)
    with suppress(PermissionError):
        if not is_directory:
            path.unlink(missing_ok=True)
        elif clear_directory(path, keep):
            path.rmdir()
    return not os.path.lexists(path)


def is_safe_relative_path(path: str) -> bool:
    """Return whether `path` is relative and cannot escape its base directory."""
    return "\0" not in path and {"", ".", ".."}.isdisjoint(path.split("/"))


def get_file_size(path: Path) -> int:
    """Return the size of `path`, or -1 if it is not a file."""
    return path.stat().st_size if path.is_file() else -1


def hash_to_filename(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]

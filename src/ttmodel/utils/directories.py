"""Creates and opens directories that other users or containers can also write."""

import os
import stat
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath

from ttmodel.errors import suppress_and_log

_creation_lock = threading.RLock()
"""Prevents a thread from copying the mode of a parent whose mode another thread has not set yet."""


def make_shared_directory(path: Path) -> None:
    """Create a directory that all who can write its parent can write, whatever the umask.

    Otherwise the first user of a shared cache would lock the others out of each repo.
    """
    with _creation_lock, suppress_and_log(FileExistsError):
        if path.is_dir():
            return
        make_shared_directory(path.parent)
        path.mkdir()
        parent_status = path.parent.stat()
        if parent_status.st_mode & stat.S_IWGRP and not parent_status.st_mode & stat.S_ISVTX:
            with suppress_and_log(OSError):  # The user may not be in that group, and some filesystems have no owners.
                os.chown(path, -1, parent_status.st_gid)
            with suppress_and_log(OSError):
                path.chmod(path.stat().st_mode | (parent_status.st_mode & 0o077) | stat.S_ISGID)


@contextmanager
def open_subdirectory(root: Path, relative_path: PurePosixPath) -> Iterator[int]:
    """Yield a descriptor of `root / relative_path`, without following a symlink.

    A missing component is created, and one that is a symlink or a file is replaced by a directory.
    """
    flags = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
    descriptor = os.open(root, flags)
    try:
        for name in relative_path.parts:
            if not is_subdirectory(descriptor, name):
                with suppress_and_log(FileNotFoundError, IsADirectoryError):
                    os.unlink(name, dir_fd=descriptor)
                with suppress_and_log(FileExistsError):
                    os.mkdir(name, dir_fd=descriptor)
            parent_descriptor = descriptor
            descriptor = os.open(name, flags, dir_fd=parent_descriptor)
            os.close(parent_descriptor)
        yield descriptor
    finally:
        os.close(descriptor)


def is_subdirectory(parent_descriptor: int, name: str) -> bool:
    """Return whether the entry `name` of an open directory is a directory, and not a symlink to one."""
    try:
        return stat.S_ISDIR(os.lstat(name, dir_fd=parent_descriptor).st_mode)
    except FileNotFoundError:
        return False

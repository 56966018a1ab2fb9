"""Converts failed file operations into errors that name the path and the fix."""

import errno
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from ttmodel.errors import DiskSpaceError, Error, StorageError

DISK_FULL_ERRNOS = (errno.ENOSPC, errno.EDQUOT)
RELOCATION_HINT = "XDG_CACHE_HOME moves tt-model's own files, and HF_HUB_CACHE the weights."


@contextmanager
def annotate_error_path(path: Path) -> Iterator[None]:
    """Make each `OSError` of the block name `path`. A failed write or an operation on a descriptor names no file."""
    try:
        yield
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error


def convert_os_error(error: OSError, default_path: Path | None = None) -> Error:
    """Return the `StorageError` for `error`. It names `default_path` if the disk is full and `error` has no path."""
    is_out_of_space = error.errno in (*DISK_FULL_ERRNOS, errno.EFBIG)
    path = error.filename2 or error.filename
    if not path and is_out_of_space:
        path = default_path
    cause = str(error.strerror or error)
    if path:
        cause += f": {path}"
    if is_out_of_space:
        return DiskSpaceError(cause, "Free some space, then run the command again to resume.")
    if error.errno == errno.EROFS:
        return StorageError(cause, f"Mount that disk for writing, or use another one. {RELOCATION_HINT}")
    if error.errno in (errno.EACCES, errno.EPERM):
        return StorageError(cause, f"Check its owner and mode. {RELOCATION_HINT}")
    return StorageError(cause, "Check the path and the disk that holds it, then run the command again.")


@contextmanager
def translate_os_errors(convert: Callable[[OSError], Error] = convert_os_error) -> Iterator[None]:
    """Raise `convert(error)` for each `OSError` of the block, except for a broken pipe."""
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        raise convert(error) from error

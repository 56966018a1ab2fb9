"""File operations that survive a kill, and never follow a symlink that someone else created."""

import os
import secrets
import shutil
import stat
from contextlib import ExitStack
from pathlib import Path

from ttmodel.errors import UsageError, suppress_and_log
from ttmodel.utils.locking import remove_unless_locked, try_lock_descriptor
from ttmodel.utils.os_errors import (
    DISK_FULL_ERRNOS,
    annotate_error_path,
)
from ttmodel.validation.json_parser import MAX_BYTES

TEMP_FILE_PREFIX = ".tt-model-"


def read_limited(path: Path) -> bytes:
    """Read at most `MAX_BYTES` + 1 bytes, which is enough for a parser to tell that the file is too large."""
    with path.open("rb") as file:
        return file.read(MAX_BYTES + 1)


def write_atomically(path: Path, data: bytes) -> None:
    """Replace the content of `path` in one step. The temporary file is locked, which shows that it is in use."""
    path.parent.mkdir(parents=True, exist_ok=True)
    remove_temp_files(path.parent)
    while True:
        temp_path = path.with_name(f"{TEMP_FILE_PREFIX}{secrets.token_hex(6)}.tmp")
        try:
            with annotate_error_path(path), ExitStack() as exit_stack:
                file = exit_stack.enter_context(temp_path.open("xb"))
                if not try_lock_descriptor(exit_stack, file.fileno(), temp_path):
                    continue  # Another process removed it as abandoned before it was locked.
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
                temp_path.replace(path)
                return
        finally:
            remove_tree(temp_path)


def overwrite_in_place(path: Path, data: bytes) -> None:
    """Replace a JSON file by a shorter one: atomically, or in place if the disk has no space for a temporary file."""
    try:
        write_atomically(path, data)
    except OSError as error:
        if error.errno not in DISK_FULL_ERRNOS:
            raise
        old_size = path.stat().st_size
        if len(data) > old_size:
            raise
        with annotate_error_path(path), path.open("r+b") as file:
            file.write(data.ljust(old_size))
            file.flush()
            os.fsync(file.fileno())
            file.truncate(len(data))


def remove_temp_files(directory: Path, prefix: str = TEMP_FILE_PREFIX) -> None:
    """Remove the temporary files that `write_atomically` left in `directory` when it was killed."""
    with suppress_and_log(OSError):
        for temp_path in directory.glob(f"{prefix}{'[0-9a-f]' * 12}.tmp"):
            remove_unless_locked(temp_path)


def compute_tree_size(path: Path) -> int:
    """Return the bytes in the files under `path`. Symlinks, and files that vanish meanwhile, count as 0."""
    total_size = 0
    pending_paths = [path]
    while pending_paths:
        current_path = pending_paths.pop()
        with suppress_and_log(OSError):
            status = current_path.lstat()
            if stat.S_ISDIR(status.st_mode):
                pending_paths += current_path.iterdir()
            elif stat.S_ISREG(status.st_mode):
                total_size += status.st_size
    return total_size


def remove_tree(path: Path) -> int:
    """Remove a file, symlink or directory if it exists, and return the freed bytes."""
    if not os.path.lexists(path):
        return 0  # A read-only filesystem rejects even the removal of a missing file.
    freed_bytes = compute_tree_size(path)
    if path.is_dir(follow_symlinks=False):
        try:
            shutil.rmtree(path)
        except PermissionError:
            _make_writable(path)
            shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
    return freed_bytes


def check_output_directory(path: Path) -> None:
    """Raise `UsageError` if `path` exists and is not a directory."""
    if path.exists() and not path.is_dir():
        raise UsageError(f"{path} is a file", "Set --out to a directory.")


def _make_writable(path: Path) -> None:
    """Make all directories under `path` writable. Compilers leave read-only ones in their caches."""
    for _, _, _, descriptor in os.fwalk(path):
        os.fchmod(descriptor, 0o700)

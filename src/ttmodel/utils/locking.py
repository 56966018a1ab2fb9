"""Locks between processes, on filelock. They are `flock` locks, so the kernel releases them when a process ends.

Three cases need more than filelock: asking whether another process has a lock, another user's read-only lock file,
and a filesystem that is full or does not support `flock`.
"""

import errno
import fcntl
import hashlib
import os
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

lazy import filelock

from ttmodel.errors import suppress_and_log
from ttmodel.utils.directories import make_shared_directory
from ttmodel.utils.os_errors import DISK_FULL_ERRNOS, annotate_error_path

LOCK_UNSUPPORTED_ERRNOS = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP)
LOCK_POLL_SECONDS = 0.05
_OPEN_FLAGS = os.O_NOFOLLOW | os.O_NONBLOCK


@contextmanager
def acquire_lock(path: Path, on_wait: Callable[[], None] = lambda: None) -> Iterator[None]:
    """Acquire the lock `path` for the block. If it is taken, call `on_wait` once and wait without a timeout."""
    lock = try_acquire_lock(path)
    if lock is None:
        on_wait()
        lock = try_acquire_lock(path)
    while lock is None:
        time.sleep(LOCK_POLL_SECONDS)
        lock = try_acquire_lock(path)
    with lock:
        yield


def try_acquire_lock(path: Path) -> ExitStack | None:
    """Acquire the lock `path`, or return None if it is taken. The caller keeps the result, and closes it to release.

    Every user who can write the parent directory can acquire the lock.
    """
    with annotate_error_path(path), ExitStack() as exit_stack:
        if _try_lock_path(exit_stack, path):
            return exit_stack.pop_all()
    return None


def is_locked(path: Path) -> bool:
    """Return whether a process has the lock `path`, without changing any file.

    The probe is a shared lock, which filelock lacks, so that two probes do not take each other for the owner.
    """
    with suppress_and_log(OSError), ExitStack() as exit_stack:
        descriptor = os.open(path, os.O_RDONLY | _OPEN_FLAGS)
        exit_stack.callback(os.close, descriptor)
        return not try_lock_descriptor(exit_stack, descriptor, path, shared=True)
    return False


def remove_unless_locked(path: Path) -> bool:
    """Remove a file that its process keeps locked while it runs. Return False if the file is still locked."""
    with suppress_and_log(OSError), ExitStack() as exit_stack:
        if not _try_lock_existing_file(exit_stack, path):
            return False
        path.unlink()
    return True


def try_lock_descriptor(exit_stack: ExitStack, descriptor: int, path: Path, *, shared: bool = False) -> bool:
    """Lock the open file `path` until both `descriptor` and `exit_stack` are closed. Return False if it is taken.

    It is also False if the previous owner has removed the file, because the next process would lock a new one.
    """
    try:
        if shared:
            fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
        elif not filelock.lock_descriptor(descriptor, blocking=False):
            return False
    except BlockingIOError:
        return False
    except OSError as error:
        if error.errno not in LOCK_UNSUPPORTED_ERRNOS:
            raise
        if not _try_bind_abstract_socket(exit_stack, path):
            return False
    with suppress_and_log(FileNotFoundError):
        return os.path.samestat(os.fstat(descriptor), path.lstat())
    return False


def _try_lock_path(exit_stack: ExitStack, path: Path) -> bool:
    try:
        make_shared_directory(path.parent)
        mode = 0o644 | (path.parent.stat().st_mode & 0o022)
        lock = filelock.FileLock(path, mode=mode, thread_local=False, fallback_to_soft=False, preserve_lock_file=True)
        lock.acquire(blocking=False)
    except filelock.Timeout:
        return False
    except OSError as error:
        if error.errno in DISK_FULL_ERRNOS:
            return _try_bind_abstract_socket(exit_stack, path)
        if error.errno not in LOCK_UNSUPPORTED_ERRNOS and not os.access(path, os.R_OK):
            raise
        # The file is another user's, or its filesystem has no locks or no modes.
        with suppress_and_log(FileNotFoundError):
            return _try_lock_existing_file(exit_stack, path)
        if error.errno in LOCK_UNSUPPORTED_ERRNOS:
            return _try_bind_abstract_socket(exit_stack, path)
        return False
    exit_stack.callback(lock.release)
    return True


def _try_lock_existing_file(exit_stack: ExitStack, path: Path) -> bool:
    """NFS locks only a file that is open for writing. Elsewhere, read access to another user's file is enough."""
    try:
        descriptor = os.open(path, os.O_RDWR | _OPEN_FLAGS)
    except PermissionError:
        if not os.access(path, os.R_OK):
            raise
        descriptor = os.open(path, os.O_RDONLY | _OPEN_FLAGS)
    exit_stack.callback(os.close, descriptor)
    return try_lock_descriptor(exit_stack, descriptor, path)


def _try_bind_abstract_socket(exit_stack: ExitStack, path: Path) -> bool:
    """Lock `path` on this machine only. Linux gives the name of an abstract socket to one process at a time."""
    name = hashlib.sha256(os.fsencode(path.resolve())).hexdigest()
    try:
        lock_socket = exit_stack.enter_context(socket.socket(socket.AF_UNIX))
        lock_socket.bind(f"\0tt-model-{name}")
    except OSError as error:
        if error.errno != errno.EADDRINUSE:
            raise
        return False
    return True

"""File systems that are full, read-only, or without lock support."""

import contextlib
import errno
import os
import subprocess

LOCK_UNSUPPORTED_ERRORS = ("ENOLCK", "ENOSYS", "EOPNOTSUPP")
"""The errors of flock on NFS without its lock service, on Lustre without `flock`, and under some FUSE drivers."""


def reject_locks(name, event, arguments):
    """Fail each flock with the errno `name`. This is an audit hook."""
    if event == "fcntl.flock":
        raise OSError(getattr(errno, name), os.strerror(getattr(errno, name)))


@contextlib.contextmanager
def mount_small_disk(directory):
    """Mount a 64 MiB tmpfs on `directory`. Yield False if the current user cannot mount."""
    mounted = not subprocess.run(["mount", "-t", "tmpfs", "-o", "size=64m", "tmpfs", directory], check=False).returncode
    try:
        yield mounted
    finally:
        if mounted:
            subprocess.run(["umount", "--lazy", directory], check=True)


def remount_disk(directory, options):
    subprocess.run(["mount", "-o", f"remount,{options}", directory], check=True)


def fill_disk(directory):
    """Leave 0 bytes free."""
    with contextlib.suppress(OSError), (directory / "filler").open("ab", 0) as file:
        while True:
            file.write(bytes(1 << 20))
    assert os.statvfs(directory).f_bavail == 0

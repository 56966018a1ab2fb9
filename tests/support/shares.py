"""A file system that lacks some operations, as exFAT and many network shares do."""

import errno
import json
import os
import sys
from pathlib import Path

VARIABLE = "TEST_SHARE"
LINKS = ("os.symlink", "os.link")
OWNERS = ("os.chmod", "os.chown")


def make_share(cli, directory, events, error):
    """Make the Python audit `events` of forked commands fail under `directory`.

    exFAT fails with EPERM in the kernel and with ENOSYS under FUSE, and SMB fails with EOPNOTSUPP.
    """
    cli.env[VARIABLE] = json.dumps([str(directory.resolve()), events, error])


def apply_share_restrictions():
    """Each command calls this as it starts."""
    if VARIABLE not in os.environ:
        return
    directory, events, error = json.loads(os.environ[VARIABLE])
    number = getattr(errno, error)

    def reject_operation(event, arguments):
        if event in events and _get_target_path(event, arguments).is_relative_to(directory):
            raise OSError(number, os.strerror(number))

    sys.addaudithook(reject_operation)


def _get_target_path(event, arguments):
    path, parent = arguments[1 if event in LINKS else 0], arguments[-1]
    if isinstance(path, int):
        return _get_descriptor_path(path)
    return Path(path) if parent == -1 else _get_descriptor_path(parent) / path


def _get_descriptor_path(descriptor):
    return Path(f"/proc/self/fd/{descriptor}").readlink()

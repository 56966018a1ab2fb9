"""Other Unix users on the test machine."""

import ctypes
import os
import stat
import sys
from contextlib import contextmanager
from pathlib import Path

from ttmodel.utils import resources

CLONE_NEWNS, MS_BIND, MS_REC, MS_PRIVATE = 0x20000, 0x1000, 0x4000, 0x40000
NOBODY_UID = 65534


def create_user(cli, uid, *groups):
    """Return the options of `start` and `run` for a user with an empty home, who may use the engine."""
    home = cli.directory / f"home-of-{uid}"
    home.mkdir(exist_ok=True)
    os.chown(home, uid, uid)
    engine_group = Path(cli.env["DOCKER_HOST"].removeprefix("unix://")).stat().st_gid
    return {"uid": uid, "groups": [engine_group, *groups], "env": {"HOME": home}}


def switch_user(uid, groups, *directories):
    """Make this process another user, who can reach Python, the checkout and `directories` wherever they are."""
    data = map(resources.get_resource_directory, ("schemas", "images", "packages"))
    program = (sys.prefix, sys.base_prefix, *sys.path, Path(resources.__file__).parent, *data)
    _make_reachable([Path(path).absolute() for path in (*program, *directories) if Path(path).is_dir()])
    os.setgroups(groups)
    os.setgid(uid)
    os.setuid(uid)


@contextmanager
def drop_privileges():
    """Subject this process to file modes in the block, which root ignores. The block may be unable to import."""
    if os.getuid() != 0:
        yield
        return
    os.setresuid(NOBODY_UID, NOBODY_UID, 0)
    try:
        yield
    finally:
        os.setresuid(0, 0, 0)


def _make_reachable(directories):
    """Cover each private parent, such as root's home, with a tmpfs that contains only `directories`.

    The mounts are in a new mount namespace, so nothing changes on disk or for other processes.
    """
    # The targets of symbolic links come first, because the links are of no use without them.
    directories = [*sorted({directory.resolve() for directory in directories}), *sorted(directories)]
    if not any(_is_private(parent) for directory in directories for parent in directory.parents):
        return
    _call_libc("unshare", CLONE_NEWNS)
    _mount_filesystem("none", "/", MS_REC | MS_PRIVATE)
    handles = [os.open(directory, os.O_PATH) for directory in directories]
    umask = os.umask(0o022)
    for directory, handle in zip(directories, handles, strict=True):
        for parent in reversed(directory.parents):
            if _is_private(parent):
                _mount_filesystem("tmpfs", parent, 0, b"mode=755")
        if not directory.exists():
            directory.mkdir(parents=True)
            _mount_filesystem(f"/proc/self/fd/{handle}", directory, MS_BIND | MS_REC)
        os.close(handle)
    os.umask(umask)


def _is_private(directory):
    return directory.exists() and not directory.stat().st_mode & stat.S_IXOTH


def _mount_filesystem(source, target, flags, options=None):
    _call_libc("mount", os.fsencode(source), os.fsencode(target), b"tmpfs", ctypes.c_ulong(flags), options)


def _call_libc(function, *arguments):
    if getattr(ctypes.CDLL(None, use_errno=True), function)(*arguments):
        raise OSError(ctypes.get_errno(), f"{function}: {os.strerror(ctypes.get_errno())}")

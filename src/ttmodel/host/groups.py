"""Finds the groups through which the caller reads files that are not world-readable."""

import os
import stat
import struct
from collections.abc import Iterable, Iterator
from pathlib import Path

from ttmodel.errors import suppress_and_log

_ACL_ATTRIBUTE = "system.posix_acl_access"
_ACL_GROUP_TAG = 8


def find_reading_groups(paths: Iterable[Path], skip_owned: bool = False) -> tuple[int, ...]:
    """Return the caller's secondary groups that own, or have an ACL entry on, a restricted entry under `paths`."""
    secondary_groups = set(os.getgroups()) - {os.getgid()}
    group_ids: set[int] = set()
    pending = list(paths)
    while pending and not secondary_groups <= group_ids:
        path = pending.pop()
        with suppress_and_log(OSError):
            status = path.lstat()
            is_directory = stat.S_ISDIR(status.st_mode)
            is_world_readable = status.st_mode & (stat.S_IXOTH if is_directory else stat.S_IROTH)
            if not is_world_readable and not (skip_owned and status.st_uid == os.getuid()):
                group_ids.update((status.st_gid, *_iter_acl_groups(path)))
            if is_directory:
                pending += path.iterdir()
    return tuple(sorted(group_ids & secondary_groups))


def _iter_acl_groups(path: Path) -> Iterator[int]:
    """Yield the groups in the ACL of `path`, which is a version and then entries of a tag, permissions and an id."""
    with suppress_and_log(OSError):
        if _ACL_ATTRIBUTE in os.listxattr(path):
            entries = struct.iter_unpack("<HHI", os.getxattr(path, _ACL_ATTRIBUTE)[4:])
            yield from (group for tag, permissions, group in entries if tag == _ACL_GROUP_TAG and permissions)

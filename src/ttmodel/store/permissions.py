"""Explains why the store or the weights cache cannot be written: the path, its owner and the variable that moves it."""

import errno
import os
import shlex
from pathlib import Path

from ttmodel.errors import DiskSpaceError, Error, StorageError, suppress_and_log
from ttmodel.utils.os_errors import DISK_FULL_ERRNOS, convert_os_error

MIN_FREE_BYTES = 1 << 20


class PermissionChecker:
    """Checks and explains write access under the roots of the `store` and of the `weights` cache."""

    def __init__(self, store: Path, weights: Path) -> None:
        self._roots = {"XDG_CACHE_HOME": store, "HF_HUB_CACHE": weights}

    def find_write_error(self, path: Path) -> Error | None:
        """Return why the user cannot create or write the directory `path`, or None."""
        if os.access(_find_nearest_existing(path), os.W_OK | os.X_OK):
            return None
        if _is_read_only(path):
            return self._create_read_only_error(path)
        return self._create_access_error(path)

    def check_writable(self, *directories: Path) -> None:
        """Raise `StorageError` for the first of `directories` that the user cannot create or write."""
        for directory in directories:
            error = self.find_write_error(directory)
            if error:
                raise error

    def convert_os_error(self, error: OSError) -> Error:
        """Return the `StorageError` for `error`, with the variable that moves its path if it concerns a root."""
        path = self._find_error_path(error)
        if not path or not any(_is_related(path, root) for root in self._roots.values()):
            return convert_os_error(error)
        if error.errno in DISK_FULL_ERRNOS:
            return DiskSpaceError(
                f"{error.strerror}: {path}",
                "Free some space, for example with `tt-model cache prune`, then run the command again to resume. "
                f"Or set {self._find_variable(path)} to a directory on a larger disk.",
            )
        if error.errno == errno.EROFS:
            return self._create_read_only_error(path)
        if error.errno == errno.EACCES:
            return self._create_access_error(path)
        return convert_os_error(error)

    def _find_error_path(self, error: OSError) -> Path | None:
        filename = error.filename2 or error.filename
        if not filename and error.errno in DISK_FULL_ERRNOS:
            return next(filter(_is_disk_full, self._roots.values()), None)
        if isinstance(filename, (str, Path)) and Path(filename).is_absolute():
            return Path(filename)
        return None

    def _find_variable(self, path: Path) -> str:
        """Return the variable of the innermost root that contains `path`, or else of a root under `path`."""
        depths = {variable: len(root.parts) for variable, root in self._roots.items() if path.is_relative_to(root)}
        if depths:
            return max(depths, key=lambda variable: depths[variable])
        return next((variable for variable, root in self._roots.items() if _is_related(path, root)), "XDG_CACHE_HOME")

    def _create_read_only_error(self, path: Path) -> Error:
        failed_variable = self._find_variable(path)
        variables = [name for name, root in self._roots.items() if name == failed_variable or _is_read_only(root)]
        return StorageError(
            f"{self._roots[failed_variable]} is on a read-only file system",
            f"Mount it for writing, or use a writable disk by setting {' and '.join(variables)}.",
        )

    def _create_access_error(self, path: Path) -> Error:
        alternative = f"or use a directory of your own by setting {self._find_variable(path)}."
        path = _find_nearest_existing(path)
        if not path.is_dir() and not os.access(path.parent, os.W_OK):
            path = path.parent
        owner = _get_owner(path)
        if owner == os.getuid():
            command = shlex.join(["chmod", "-R", "u+rwX", str(path)])
            return StorageError(f"You cannot write {path}", f"Run `{command}`, {alternative}")
        fix = "Ask its owner for access"
        root_owned_tree = _find_root_owned_tree(path)
        if root_owned_tree:
            command = shlex.join(["sudo", "chown", "-R", f"{os.getuid()}:{os.getgid()}", str(root_owned_tree)])
            fix = f"Run `{command}`"
        owner_name = "root" if owner == 0 else f"uid {owner}"
        return StorageError(f"You cannot write {path}, which belongs to {owner_name}", f"{fix}, {alternative}")


def _find_root_owned_tree(path: Path) -> Path | None:
    """Return the tree around `path` that root created in a directory of the user, as a command under sudo does."""
    for ancestor in (path, *path.parents):
        if _get_owner(ancestor) != 0:
            break
        if _get_owner(ancestor.parent) == os.getuid():
            return ancestor
    return None


def _is_related(path: Path, root: Path) -> bool:
    return path.is_relative_to(root) or root.is_relative_to(path)


def _find_nearest_existing(path: Path) -> Path:
    return next(ancestor for ancestor in (path, *path.parents) if _get_owner(ancestor) is not None)


def _get_owner(path: Path) -> int | None:
    with suppress_and_log(OSError):
        return path.stat().st_uid
    return None


def _is_read_only(path: Path) -> bool:
    return bool(os.statvfs(_find_nearest_existing(path)).f_flag & os.ST_RDONLY)


def _is_disk_full(path: Path) -> bool:
    status = os.statvfs(_find_nearest_existing(path))
    return status.f_bavail * status.f_frsize < MIN_FREE_BYTES

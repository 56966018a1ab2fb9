"""Temporary files, and their removal after a command is killed.

A command has the lock of a workspace for as long as it uses the files. The kernel releases the lock of a killed
process, so files whose lock is free are abandoned.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
lazy import secrets

from ttmodel.errors import Error, suppress_and_log
from ttmodel.events import Reporter
from ttmodel.store.layout import StoreLayout, hash_to_filename
from ttmodel.utils.filesystem import remove_temp_files, remove_tree
from ttmodel.utils.locking import acquire_lock, is_locked, remove_unless_locked, try_acquire_lock
from ttmodel.utils.resources import STARTERS

# These are hashed into the names of lock files, which other releases use too.
_IMPORT_LOCK_SUBJECT = "an archive is being read"
_STARTER_LOCK_SUBJECT = "starter"

_STARTER_BUILD_PATTERNS = (*STARTERS, ".*.work/context", ".*.work/new", ".*.work/previous")
"""The build's log and its compressed layers stay, for the user and for the next build."""


@dataclass(frozen=True)
class Workspace:
    """Temporary paths, and the lock of the command that uses them."""

    lock_path: Path
    list_paths: Callable[[], list[Path]]
    """Returns the paths that exist now."""
    remove_path: Callable[[Path], int] = remove_tree
    """Removes one path, and returns the number of bytes freed."""

    @contextmanager
    def acquire(self, on_wait: Callable[[], None] = lambda: None, *, is_lock_optional: bool = False) -> Iterator[bool]:
        """Lock the workspace for the block, and clear it afterwards. Yields whether the lock was acquired.

        With `is_lock_optional`, the block also runs if the lock file cannot be created.
        """
        with ExitStack() as exit_stack:
            has_lock = False
            ignored_errors = (OSError, Error) if is_lock_optional else ()
            with suppress_and_log(*ignored_errors):
                exit_stack.enter_context(acquire_lock(self.lock_path, on_wait))
                has_lock = True
            try:
                yield has_lock
            finally:
                self.clear()

    def clear(self) -> int:
        """Remove the paths, and return the number of bytes freed. The caller has the lock."""
        return sum(map(self.remove_path, self.list_paths()))

    def clear_if_abandoned(self) -> int:
        """Remove the paths unless a command has the lock, and return the number of bytes freed."""
        if not self.list_paths():
            return 0
        lock = try_acquire_lock(self.lock_path)
        if not lock:
            return 0
        with lock:
            return self.clear()

    def list_abandoned(self) -> list[Path]:
        """Return the paths that `clear_if_abandoned` would remove. This changes no file."""
        paths = self.list_paths()
        if paths and is_locked(self.lock_path):
            return []
        return paths


@dataclass(frozen=True)
class ImportDirectories:
    """Where an archive's files are until they are verified. Each is on the filesystem of its destination."""

    store: Path
    weights: Path


class TemporaryFiles:
    """Provides the workspaces in the store, and removes those of killed commands."""

    def __init__(self, *, layout: StoreLayout, get_weights_root: Callable[[], Path], reporter: Reporter) -> None:
        self._layout = layout
        self._get_weights_root = get_weights_root
        self._reporter = reporter

    @contextmanager
    def create_directory(self) -> Iterator[Path]:
        """Yield a new directory in the store for large files, and remove it afterwards."""
        for workspace in self._list_scratch_workspaces():
            workspace.clear_if_abandoned()
        self._remove_unused_scratch_locks()
        directory = self._layout.scratch / secrets.token_hex(8)
        with _create_scratch_workspace(directory).acquire():
            directory.mkdir()
            yield directory

    @contextmanager
    def open_import_directories(self) -> Iterator[ImportDirectories]:
        """Yield the directories for an archive's files, which do not exist yet. One command uses them at a time."""
        workspace = self._get_import_workspace()
        with workspace.acquire(lambda: self._reporter.info("Waiting for another load or import")):
            workspace.clear()
            yield self._get_import_directories()

    @contextmanager
    def open_starter_directory(self) -> Iterator[Path]:
        """Yield the output directory for the build of a starter. One command uses it at a time."""
        workspace = self._get_starter_workspace()
        with workspace.acquire(lambda: self._reporter.info("Waiting for another build of a starter")):
            yield self._layout.builds

    def list_import_paths(self) -> list[Path]:
        """Return the import directories that exist, whether or not a command is using them."""
        directories = self._get_import_directories()
        return list(filter(os.path.lexists, (directories.store, directories.weights)))

    def list_abandoned(self) -> list[Path]:
        """Return the paths whose size `remove_abandoned` would report."""
        workspaces = [self._get_import_workspace(), self._get_starter_workspace(), *self._list_scratch_workspaces()]
        return [*workspace.list_abandoned() for workspace in workspaces]

    def remove_abandoned(self) -> int:
        """Remove what killed commands left in the store, and return the number of bytes freed.

        Failures are ignored, because the calling command has another job.
        """
        with suppress_and_log(OSError):
            self._remove_partial_writes()
            for lease_path in self._layout.leases.glob("*"):
                remove_unless_locked(lease_path)
        freed_bytes = 0
        workspaces = [self._get_import_workspace(), *self._list_scratch_workspaces(), self._get_starter_workspace()]
        for workspace in workspaces:
            with suppress_and_log(Error, OSError):
                freed_bytes += workspace.clear_if_abandoned()
        with suppress_and_log(Error, OSError):
            self._remove_unused_scratch_locks()
        return freed_bytes

    def _remove_partial_writes(self) -> None:
        root = self._layout.root
        for directory in (root, *root.glob("*/"), *root.glob("pulled/*"), *self._layout.caches.glob("*")):
            remove_temp_files(directory, ".*")  # The first release's temporary files have only a dot as their prefix.

    def _get_import_directories(self) -> ImportDirectories:
        """The name in the weights cache identifies the store, because several stores may share that cache."""
        name = f".tt-model.incoming-{hash_to_filename(str(self._layout.root))[:12]}"
        return ImportDirectories(self._layout.incoming, self._get_weights_root() / name)

    def _get_import_workspace(self) -> Workspace:
        return Workspace(self._layout.get_lock_path(_IMPORT_LOCK_SUBJECT), self.list_import_paths, _remove_if_permitted)

    def _get_starter_workspace(self) -> Workspace:
        def list_paths() -> list[Path]:
            return [*self._layout.builds.glob(pattern) for pattern in _STARTER_BUILD_PATTERNS]

        return Workspace(self._layout.get_lock_path(_STARTER_LOCK_SUBJECT), list_paths)

    def _list_scratch_workspaces(self) -> list[Workspace]:
        return [_create_scratch_workspace(path) for path in self._layout.scratch.glob("*") if path.is_dir()]

    def _remove_unused_scratch_locks(self) -> None:
        for lock_path in self._layout.scratch.glob("*.lock"):
            remove_unless_locked(lock_path)


def _create_scratch_workspace(directory: Path) -> Workspace:
    """Its name is never used again, so its lock file is removed with it."""
    lock_path = directory.with_suffix(".lock")

    def remove_directory(path: Path) -> int:
        freed_bytes = remove_tree(path)
        remove_tree(lock_path)
        return freed_bytes

    return Workspace(lock_path, lambda: [directory] if directory.is_dir() else [], remove_directory)


def _remove_if_permitted(path: Path) -> int:
    with suppress_and_log(PermissionError):
        return remove_tree(path)
    return 0

"""The directories in which a package is assembled before it replaces the previously staged package."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from ttmodel.builder.recipe.partial_manifest import LOCK_FILE
from ttmodel.errors import ConflictError
from ttmodel.manifest.model import CARD_FILE, EVIDENCE_DIRECTORY, MANIFEST_FILE
from ttmodel.utils.filesystem import remove_tree
from ttmodel.utils.locking import acquire_lock, try_acquire_lock

_PACKAGE_ENTRIES = {MANIFEST_FILE, CARD_FILE, LOCK_FILE, EVIDENCE_DIRECTORY, "code", "image", ".DS_Store"}


class Staging:
    """The work directory of a build, whose result replaces the directory `target`."""

    def __init__(self, target: Path) -> None:
        self.target = target
        # This is next to the target, so that a rename can move files between the two.
        self.work_directory = target.with_name(f".{target.name}.work")
        self.context = self.work_directory / "context"
        self.output_directory = self.work_directory / "new"
        self.checkouts = self.work_directory / "checkouts"
        self.layers = self.work_directory / "layers"
        self.log = self.work_directory / "build.log"
        self._backup_directory = self.work_directory / "previous"
        self._lock_path = self.work_directory / "lock"

    def check(self) -> None:
        """Raise `ConflictError` unless `target` is absent, is empty, or contains only a staged package."""
        target = self.target
        if not target.exists() and not target.is_symlink():
            return
        names = {path.name for path in target.iterdir()} if target.is_dir() else set()
        if target.is_symlink() or not target.is_dir() or (names and MANIFEST_FILE not in names):
            raise ConflictError(f"{target} exists and is not a staged package", "Move it, or choose another --out.")
        unexpected_names = sorted(names - _PACKAGE_ENTRIES)
        if unexpected_names:
            raise ConflictError(
                f"{target} contains {unexpected_names[0]}, which is not part of a staged package",
                "Move that file, or choose another --out.",
            )

    @contextmanager
    def open(self, on_wait: Callable[[], None]) -> Iterator[None]:
        """Lock the work directory. The block fills `new`, which replaces `target` only if the block succeeds."""
        with acquire_lock(self._lock_path, on_wait):
            self._clean_up()
            try:
                self.output_directory.mkdir()
                yield
                self.check()
                if self.target.exists():
                    self.target.rename(self._backup_directory)
                self.output_directory.rename(self.target)
            finally:
                self._clean_up()

    def clear_if_idle(self) -> None:
        """Remove the temporary files of a build that was killed, unless a build is running."""
        if not self._lock_path.exists():
            return
        lock = try_acquire_lock(self._lock_path)
        if lock:
            with lock:
                self._clean_up()

    def _clean_up(self) -> None:
        if self._backup_directory.exists() and not self.target.exists():  # A build stopped between the two renames.
            self._backup_directory.rename(self.target)
        for directory in (self.context, self.output_directory, self._backup_directory):
            remove_tree(directory)

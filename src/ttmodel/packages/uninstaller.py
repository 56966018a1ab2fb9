"""`rm`: uninstall packages, or only their previous versions."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import batched

from ttmodel.errors import ConflictError, Error
from ttmodel.packages.persistent_data import DataRemoval, PersistentDataManager
from ttmodel.packages.removal_plan import TEMPORARY_FILES_ITEM, FreedSpace
from ttmodel.utils.locking import try_acquire_lock
from ttmodel.utils.os_errors import DISK_FULL_ERRNOS
lazy from ttmodel.builder.build_tracker import BuildTracker
lazy from ttmodel.events import Reporter
lazy from ttmodel.manifest.version import PackageVersion
lazy from ttmodel.packages.gc import GarbageCollector
lazy from ttmodel.packages.removal_targets import StoppedServerRemover
lazy from ttmodel.storage import LocalStorage
lazy from ttmodel.store.index import IndexSnapshot
lazy from ttmodel.store.temporary import TemporaryFiles

BATCH_SIZE = 400
"""The lock of a package takes up to two file descriptors, and a process is often limited to 1,024."""


@dataclass(frozen=True)
class UninstallResult:
    """What `rm` has freed, and what it did with persistent data."""

    freed_space: FreedSpace = field(default_factory=Counter)
    persistent_data: Sequence[DataRemoval] = ()


class Uninstaller:
    """Removes versions from the index, and frees their files. It works on a full disk, and can be repeated."""

    def __init__(
        self,
        *,
        storage: LocalStorage,
        reporter: Reporter,
        garbage_collector: GarbageCollector,
        temporary_files: TemporaryFiles,
        persistent_data: PersistentDataManager,
        build_tracker: BuildTracker,
        server_remover: StoppedServerRemover,
    ) -> None:
        self._storage = storage
        self._reporter = reporter
        self._garbage_collector = garbage_collector
        self._temporary_files = temporary_files
        self._persistent_data = persistent_data
        self._build_tracker = build_tracker
        self._server_remover = server_remover

    def remove_packages(
        self, package_ids: Sequence[str], *, keep_cache: bool, include_weights: bool
    ) -> UninstallResult:
        """Uninstall `package_ids` with their stopped servers. `keep_cache` keeps compile caches and persistent data."""
        self._build_tracker.remove_abandoned()
        if not package_ids:
            return UninstallResult()
        layout = self._storage.layout
        servers = self._server_remover.list_removable(package_ids)
        manifest_directories = [layout.get_manifest_copy_path(package_id).parent for package_id in package_ids]
        self._storage.permissions.check_writable(layout.root, layout.versions, layout.blobs, *manifest_directories)
        self._server_remover.remove(servers)
        freed_space = self._prepare_store()
        data_removals = []
        for batch in batched(package_ids, BATCH_SIZE, strict=False):
            with self._lock_packages(batch):
                freed_space += self._drop_packages(
                    batch, include_caches=not keep_cache, include_weights=include_weights
                )
                data_removals += self._persistent_data.remove(batch, keep_data=keep_cache)
        return UninstallResult(freed_space, data_removals)

    def remove_previous_versions(
        self, package_ids: Sequence[str], *, keep_cache: bool, include_weights: bool
    ) -> UninstallResult:
        """Uninstall the previous versions of `package_ids`. No container is changed, so a server may be running."""
        if not package_ids:
            return UninstallResult()
        layout = self._storage.layout
        self._storage.permissions.check_writable(layout.root, layout.versions, layout.blobs)
        freed_space = self._prepare_store()
        for batch in batched(package_ids, BATCH_SIZE, strict=False):
            with self._lock_packages(batch):
                freed_space += self._drop_previous_versions(
                    batch, include_caches=not keep_cache, include_weights=include_weights
                )
        return UninstallResult(freed_space)

    def _prepare_store(self) -> FreedSpace:
        """Remove abandoned temporary files, move persistent data out of the caches, and return the freed space."""
        freed_space = Counter({TEMPORARY_FILES_ITEM: self._temporary_files.remove_abandoned()})
        self._persistent_data.migrate()
        return freed_space

    @contextmanager
    def _lock_packages(self, package_ids: Sequence[str]) -> Iterator[None]:
        """Acquire the locks of `package_ids` without waiting. A single package is named in the block's events."""
        with ExitStack() as exit_stack:
            for package_id in package_ids:
                lock = try_acquire_lock(self._storage.layout.get_lock_path(package_id.lower()))
                if not lock:
                    raise ConflictError(
                        f"{package_id} is being pulled or removed", "Wait for that command to end, or interrupt it."
                    )
                exit_stack.enter_context(lock)
            if len(package_ids) == 1:
                exit_stack.enter_context(self._reporter.scope(package_ids[0]))
            yield

    def _drop_packages(
        self, package_ids: Collection[str], *, include_caches: bool, include_weights: bool
    ) -> FreedSpace:
        """Change the index first unless the disk is full, and remove the records last, so that `rm` can be repeated."""
        index = self._storage.index
        collector = self._garbage_collector
        removed_ids = {package_id.lower() for package_id in package_ids}
        with index.lock():
            self._check_not_leased(removed_ids)
            snapshot = index.read_snapshot()
            dropped_versions = self._list_versions(snapshot, removed_ids)
            other_errors = [error for key, error in snapshot.errors.items() if key.lower() not in removed_ids]
            if other_errors:
                index.drop(package_ids, dropped_versions, allow_full_disk=True)
                self._warn_of_corrupt_record(other_errors[0])
                return Counter()
            partial_versions = index.recover_partial_versions(snapshot.errors.keys() - snapshot.installed.keys())
            dropped_versions += partial_versions
            roots = collector.find_roots(snapshot, removed_ids=removed_ids)
            is_index_written = _try_write(partial(index.drop, package_ids, dropped_versions))
            plan = collector.plan_versions(
                roots, dropped_versions, include_caches=include_caches, include_weights=include_weights
            )
            result = collector.execute(plan)
            if not is_index_written:
                index.drop(package_ids, result.kept_images, allow_full_disk=True)
            collector.remove_records(roots, plan, result)
        if partial_versions:
            self._suggest_prune()
        return result.freed_space

    def _drop_previous_versions(
        self, package_ids: Collection[str], *, include_caches: bool, include_weights: bool
    ) -> FreedSpace:
        """Take the steps of `_drop_packages`. The index names the dropped records until they are freed."""
        index = self._storage.index
        collector = self._garbage_collector
        begin_removal = partial(index.drop_previous, package_ids, finished=False)
        with index.lock():
            snapshot, previous_versions = index.preview_drop_previous(package_ids)
            if snapshot.errors:
                index.drop_previous(package_ids, finished=True)
                self._warn_of_corrupt_record(next(iter(snapshot.errors.values())))
                return Counter()
            dropped_versions = [version for version in previous_versions if version]
            roots = collector.find_roots(snapshot)
            is_index_written = _try_write(begin_removal)
            plan = collector.plan_versions(
                roots, dropped_versions, include_caches=include_caches, include_weights=include_weights
            )
            result = collector.execute(plan)
            if not is_index_written and not _try_write(begin_removal):
                index.drop_previous(package_ids, finished=True)  # No entry may name a record that is gone.
            kept_versions = collector.remove_records(roots, plan, result)
            index.drop_previous(package_ids, finished=True)
        for package_id in sorted({version.id for version in kept_versions}):
            with self._reporter.scope(package_id):
                self._reporter.info(
                    f"The previous version of {package_id} is still in use. "
                    "Afterwards, `tt-model cache prune` frees the rest"
                )
        if None in previous_versions:
            self._suggest_prune()
        return result.freed_space

    def _check_not_leased(self, removed_ids: Collection[str]) -> None:
        for version in self._storage.index.list_leased_versions():
            if version.id.lower() in removed_ids:
                raise ConflictError(
                    f"{version.id} is about to be served: a `tt-model serve` is waiting to start it",
                    "Interrupt that command first.",
                )

    def _list_versions(self, snapshot: IndexSnapshot, lowercase_ids: Collection[str]) -> list[PackageVersion]:
        """Return the installed, unfinished and recorded versions of the packages."""
        versions = [version for installed in snapshot.installed.values() for version in installed.versions]
        versions += snapshot.unfinished
        versions += [version for _, version in self._storage.index.iter_records()]
        return [version for version in versions if version.id.lower() in lowercase_ids]

    def _warn_of_corrupt_record(self, error: Error) -> None:
        advice = f"{error.cause}. {error.fix} Then run `tt-model cache prune`"
        self._reporter.warn(f"Nothing is freed, because it may still be in use. {advice}")

    def _suggest_prune(self) -> None:
        self._reporter.info("`tt-model cache prune` frees the files that the corrupt record named")


def _try_write(write: Callable[[], None]) -> bool:
    """Call `write`, and return False if it fails because the disk is full."""
    try:
        write()
    except OSError as error:
        if error.errno not in DISK_FULL_ERRNOS:
            raise
        return False
    return True

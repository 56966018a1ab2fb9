"""`cache prune`: free everything that is not in use, whichever package left it."""

from collections import Counter

from ttmodel.packages.file_sizes import FreedSizeCounter
from ttmodel.packages.removal_plan import TEMPORARY_FILES_ITEM, FreedSpace
lazy from ttmodel.builder.build_tracker import BuildTracker
lazy from ttmodel.packages.gc import GarbageCollector
lazy from ttmodel.packages.gc_roots import GcRoots
lazy from ttmodel.packages.persistent_data import PersistentDataManager
lazy from ttmodel.packages.protocols import ServerControl
lazy from ttmodel.storage import LocalStorage
lazy from ttmodel.store.temporary import TemporaryFiles


class StorePruner:
    """Collects the garbage of the whole store, and the leftovers of killed commands."""

    def __init__(
        self,
        *,
        storage: LocalStorage,
        garbage_collector: GarbageCollector,
        temporary_files: TemporaryFiles,
        persistent_data: PersistentDataManager,
        build_tracker: BuildTracker,
        server_control: ServerControl,
    ) -> None:
        self._storage = storage
        self._garbage_collector = garbage_collector
        self._temporary_files = temporary_files
        self._persistent_data = persistent_data
        self._build_tracker = build_tracker
        self._server_control = server_control

    def prune(self, *, include_weights: bool) -> FreedSpace:
        """Free everything that is not in use, and return the freed space. A corrupt record is an error."""
        layout = self._storage.layout
        collector = self._garbage_collector
        self._storage.permissions.check_writable(layout.root, layout.versions, layout.blobs)
        self._build_tracker.remove_abandoned()
        self._server_control.remove_abandoned_containers()
        try:
            self._persistent_data.migrate()
            with self._storage.index.lock():
                roots = self._find_roots()
                plan = collector.plan_all(roots, include_weights=include_weights)
                result = collector.execute(plan)
                collector.remove_records(roots, plan, result)
        finally:
            # Temporary files belong to no version, so neither a corrupt record nor an engine error keeps them.
            temporary_bytes = self._temporary_files.remove_abandoned()
        return result.freed_space + Counter({TEMPORARY_FILES_ITEM: temporary_bytes})

    def estimate(self, *, include_weights: bool) -> FreedSpace:
        """Return what `prune` would free. It acquires no lock, because that would create a file."""
        plan = self._garbage_collector.plan_all(self._find_roots(), include_weights=include_weights)
        freed_space = self._garbage_collector.estimate(plan)
        temporary_bytes = sum(map(FreedSizeCounter().count_freed_bytes, self._temporary_files.list_abandoned()))
        return freed_space + Counter({TEMPORARY_FILES_ITEM: temporary_bytes})

    def _find_roots(self) -> GcRoots:
        snapshot = self._storage.index.read_snapshot()
        if snapshot.errors:
            raise next(iter(snapshot.errors.values()))
        return self._garbage_collector.find_roots(snapshot)

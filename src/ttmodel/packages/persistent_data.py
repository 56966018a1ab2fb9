"""The data behind `extensions.persistent`, which belongs to a package. No other module deletes it."""

from collections.abc import Iterable
from dataclasses import dataclass

from ttmodel.errors import StorageError
from ttmodel.store.caches import CompileCache, iter_all_compile_caches
from ttmodel.store.persistent_data import PersistentData, get_persistent_data
from ttmodel.utils.filesystem import compute_tree_size
from ttmodel.utils.locking import acquire_lock
lazy from ttmodel.engine.servers import ServerRepository
lazy from ttmodel.events import Reporter
lazy from ttmodel.packages.data_migration import DataMigration, needs_migration, warn_of_migration_failure
lazy from ttmodel.storage import LocalStorage


@dataclass(frozen=True)
class DataRemoval:
    """What `rm` did with the persistent data of one package."""

    package: str
    path: str
    bytes: int
    deleted: bool


class PersistentDataManager:
    """Moves persistent data out of the compile caches of earlier releases, and deletes it with its package."""

    def __init__(self, *, storage: LocalStorage, servers: ServerRepository, reporter: Reporter) -> None:
        self._storage = storage
        self._servers = servers
        self._reporter = reporter

    def migrate(self, required_caches: Iterable[CompileCache] = ()) -> None:
        """Migrate the data of all packages. Call this before the index changes, or a cache is replaced or freed.

        A failure is a warning, and the data stays in its compile cache. For `required_caches`, it is an error.
        """
        layout = self._storage.layout
        caches = [cache for cache in iter_all_compile_caches(layout) if cache.legacy_data_root.is_dir()]
        if caches and any(map(needs_migration, caches)):
            try:
                with acquire_lock(layout.get_lock_path("persistent data migration")):
                    DataMigration(self._storage, self._reporter, self._servers.list_live_or_managed()).run(caches)
            except OSError as error:
                warn_of_migration_failure(self._reporter, error)
        for cache in required_caches:
            if cache.has_legacy_data():
                raise StorageError(
                    f"The persistent data in {cache.legacy_data_root} cannot be moved to {layout.persistent_data}",
                    "Stop the server that uses it, make both directories writable, and run the command again.",
                )

    def remove(self, package_ids: Iterable[str], *, keep_data: bool) -> list[DataRemoval]:
        """Delete the data of `package_ids`, unless `keep_data` is set or a running container mounts it.

        The result omits packages whose directories are empty.
        """
        removals = []
        for package_id in package_ids:
            data = get_persistent_data(self._storage.layout, package_id)
            if not data.root.exists():
                continue
            has_data = data.has_data()
            byte_count = sum(map(compute_tree_size, data.list_directories()))
            is_kept = (keep_data and has_data) or self._servers.is_mounted(data.root)
            if not is_kept:
                _delete_data(data)
            if has_data:
                removals.append(DataRemoval(package_id, str(data.root), byte_count, deleted=not is_kept))
        return removals


def _delete_data(data: PersistentData) -> None:
    try:
        data.delete()
    except PermissionError:
        raise StorageError(
            f"The persistent data of {data.package} in {data.root} contains another user's files",
            "Delete that directory with `sudo rm -r`.",
        ) from None

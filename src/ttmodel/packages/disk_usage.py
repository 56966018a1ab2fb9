"""`df`: the disk space of each package, by state and kind."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from ttmodel.engine import images
from ttmodel.errors import Error, suppress_and_log
from ttmodel.manifest.pins import PinnedWeights
from ttmodel.manifest.version import PackageVersion
from ttmodel.packages.file_sizes import UniqueSizeCounter
from ttmodel.packages.removal_plan import get_cache_creator
from ttmodel.store.caches import iter_all_compile_caches, list_compile_caches
from ttmodel.store.index import CorruptRecordError, IndexSnapshot
from ttmodel.store.persistent_data import list_persistent_data
from ttmodel.store.version_records import encode_version_record
from ttmodel.transfer.partial import get_partial_path
from ttmodel.utils.os_errors import convert_os_error
lazy from ttmodel.engine.client import ContainerEngine
lazy from ttmodel.engine.servers import ServerInstance, ServerRepository
lazy from ttmodel.events import Reporter
lazy from ttmodel.packages.gc import GarbageCollector
lazy from ttmodel.packages.gc_roots import GcRoots
lazy from ttmodel.storage import LocalStorage
lazy from ttmodel.store.temporary import TemporaryFiles

KINDS = ("images", "blobs", "caches", "weights", "data")
STATES = ("current", "previous", "unfinished", "in-use", "unused", "unknown", "other")


@dataclass(frozen=True)
class UsageItem:
    """The bytes of one kind that a package has in one state."""

    package: str | None
    kind: str
    current: bool
    bytes: int
    state: str
    """One of `STATES`. While a record is corrupt, `unknown` replaces `unused`."""


@dataclass(frozen=True)
class DiskUsage:
    """The result of `df`. A shared file counts once."""

    total_bytes: int
    items: list[UsageItem]
    images_counted: bool
    """False if the engine did not respond."""


@dataclass(frozen=True)
class _Owner:
    """A version with its state. A file that two owners share counts for the first."""

    state: str
    version: PackageVersion


class DiskUsageAnalyzer:
    """Measures the store, the weights and the images. It changes nothing."""

    def __init__(
        self,
        *,
        storage: LocalStorage,
        engine: ContainerEngine,
        servers: ServerRepository,
        reporter: Reporter,
        garbage_collector: GarbageCollector,
        temporary_files: TemporaryFiles,
    ) -> None:
        self._storage = storage
        self._engine = engine
        self._servers = servers
        self._reporter = reporter
        self._garbage_collector = garbage_collector
        self._temporary_files = temporary_files

    def measure(self) -> DiskUsage:
        """Return the disk usage. An unavailable engine or a corrupt record is only a warning."""
        snapshot = self._read_snapshot()
        instances = self._list_containers()
        roots = self._garbage_collector.find_roots(snapshot, instances=instances or [])
        unreachable_state = "unknown" if snapshot.errors else "unused"
        owners = self._list_owners(snapshot, roots, unreachable_state)
        image_sizes = None if instances is None else self._measure_images(owners)
        accumulator = _UsageAccumulator(self._storage, roots, unreachable_state)
        for owner, image_size in zip(owners, image_sizes or (), strict=False):
            accumulator.add_image(owner, image_size)
        for owner in owners:
            accumulator.add_version(owner)
        accumulator.add_orphans(self._temporary_files.list_abandoned())
        accumulator.add_other_files(self._temporary_files.list_import_paths())
        accumulator.add_persistent_data(owners)
        items = accumulator.list_items()
        return DiskUsage(sum(item.bytes for item in items), items, images_counted=image_sizes is not None)

    def _read_snapshot(self) -> IndexSnapshot:
        try:
            snapshot = self._storage.index.read_snapshot()
        except (Error, OSError) as error:
            failure = error if isinstance(error, Error) else convert_os_error(error)
            index_error = CorruptRecordError(failure.cause, failure.fix)
            snapshot = IndexSnapshot({}, [], {str(self._storage.layout.index): index_error})
        for record_error in snapshot.errors.values():
            self._reporter.warn(f"{record_error.cause}. {record_error.fix}")
        return snapshot

    def _list_containers(self) -> list[ServerInstance] | None:
        try:
            return self._servers.list_containers()
        except Error as error:
            self._warn_of_engine_error(error)
            return None

    def _measure_images(self, owners: Sequence[_Owner]) -> list[int] | None:
        image_names = [(owner.version.tag, owner.version.engine_ids) for owner in owners]
        current_count = sum(owner.state == "current" for owner in owners)
        try:
            return images.measure_images(self._engine, image_names, current_count)
        except Error as error:
            self._warn_of_engine_error(error)
            return None

    def _warn_of_engine_error(self, error: Error) -> None:
        self._reporter.warn(f"The engine's images are not counted. {error.cause}. {error.fix}")

    def _list_owners(self, snapshot: IndexSnapshot, roots: GcRoots, unreachable_state: str) -> list[_Owner]:
        """Return all versions. Previous ones follow the other roots, so they count only what their removal frees."""
        index = self._storage.index
        packages = snapshot.installed.values()
        partial_versions = index.recover_partial_versions(snapshot.errors.keys() - snapshot.installed.keys())
        owners = [_Owner("current", package.current) for package in packages]
        owners += [_Owner("current", version) for version in partial_versions]
        owners += [_Owner("unfinished", version) for version in snapshot.unfinished]
        previous_owners = [_Owner("previous", package.previous) for package in packages if package.previous]
        indexed_records = {encode_version_record(owner.version) for owner in (*owners, *previous_owners)}
        root_records = set(map(encode_version_record, roots.versions))
        unreachable_owners = []
        with suppress_and_log(Error, OSError):
            for _, version in index.iter_records():
                record = encode_version_record(version)
                if record in indexed_records:
                    continue
                if record in root_records or roots.has_server(version) or roots.find_image_user(version):
                    owners.append(_Owner("in-use", version))
                else:
                    unreachable_owners.append(_Owner(unreachable_state, version))
        return [*owners, *previous_owners, *unreachable_owners]


class _UsageAccumulator:
    """Adds up the bytes of each package, state and kind. A file counts for the first call that reaches it."""

    def __init__(self, storage: LocalStorage, roots: GcRoots, unreachable_state: str) -> None:
        self._storage = storage
        self._roots = roots
        self._unreachable_state = unreachable_state
        self._size_counter = UniqueSizeCounter()
        self._byte_counts: Counter[tuple[str | None, str, str]] = Counter()

    def add_image(self, owner: _Owner, byte_count: int) -> None:
        self._byte_counts[owner.version.id, owner.state, "images"] += byte_count

    def add_version(self, owner: _Owner) -> None:
        layout = self._storage.layout
        version = owner.version
        blob_paths = [layout.get_blob_path(blob) for blob in version.blobs]
        self._add_paths(version.id, owner.state, "blobs", [*blob_paths, *map(get_partial_path, blob_paths)])
        cache_directories = [cache.directory for cache in list_compile_caches(layout, version)]
        self._add_paths(version.id, owner.state, "caches", [*cache_directories, *layout.list_view_directories(version)])
        weights_paths = []
        for pin, file in version.weights_files.values():
            weights_paths += self._storage.weights.list_partials(pin, file)
        # Of an unreachable version's weights, only those that tt-model downloaded count, in `add_orphans`.
        if owner.state != self._unreachable_state:
            weights_paths += self._iter_weights_paths(version)
        self._add_paths(version.id, owner.state, "weights", weights_paths)

    def add_orphans(self, temporary_paths: Iterable[Path]) -> None:
        """Add the blobs, caches and downloaded weights that belong to no version."""
        layout = self._storage.layout
        weights_cache = self._storage.weights
        downloads = self._storage.downloads
        self._add_orphan_paths(None, "blobs", [*layout.blobs.glob("*"), *temporary_paths])
        with suppress_and_log(OSError):
            for cache in iter_all_compile_caches(layout):
                self._add_orphan_paths(get_cache_creator(cache), "caches", [cache.directory])
        self._add_orphan_paths(None, "caches", layout.views.glob("*"))
        for pin, file in downloads:
            with suppress_and_log(OSError):
                path = weights_cache.get_content_path(pin, file)
                if self._size_counter.is_new(path) and downloads.has_blob(pin, file, path):
                    container = self._roots.find_weights_user(weights_cache.root / pin.cache_directory_name)
                    state = "in-use" if container else self._unreachable_state
                    self._add_paths(None, state, "weights", [path])

    def add_other_files(self, import_paths: Iterable[Path]) -> None:
        """Add builds, running imports, and the compile caches of tt-model-manager that no version has adopted."""
        layout = self._storage.layout
        self._add_paths(None, "other", "blobs", [layout.builds, *import_paths])
        with suppress_and_log(OSError):
            self._add_paths(None, "other", "caches", [path.parent for path in layout.root.glob("[!_]*/cache/")])

    def add_persistent_data(self, owners: Sequence[_Owner]) -> None:
        """Add the data of each package as `current`, or as `other` if the package is not installed."""
        installed_ids = {owner.version.id.lower(): owner.version.id for owner in owners if owner.state == "current"}
        for data in list_persistent_data(self._storage.layout):
            installed_id = installed_ids.get(data.package.lower())
            state = "current" if installed_id else "other"
            self._add_paths(installed_id or data.package, state, "data", data.list_directories())

    def list_items(self) -> list[UsageItem]:
        """Return the sorted items. An installed version is listed even if all its bytes count for others."""
        items = [
            UsageItem(package=package_id, kind=kind, current=state == "current", bytes=byte_count, state=state)
            for (package_id, state, kind), byte_count in self._byte_counts.items()
            if byte_count or state in ("current", "previous")
        ]
        return sorted(items, key=_get_sort_key)

    def _add_paths(self, package_id: str | None, state: str, kind: str, paths: Iterable[Path]) -> None:
        self._byte_counts[package_id, state, kind] += self._size_counter.count_new_bytes(paths)

    def _add_orphan_paths(self, package_id: str | None, kind: str, paths: Iterable[Path]) -> None:
        for path in filter(self._size_counter.is_new, paths):
            state = "in-use" if self._roots.is_path_in_use(path) else self._unreachable_state
            self._add_paths(package_id, state, kind, [path])

    def _iter_weights_paths(self, version: PackageVersion) -> Iterator[Path]:
        """Yield the paths of the weights. A version from tt-model-manager has no listing, and perhaps no commit."""
        weights_cache = self._storage.weights
        for reference, pin in version.pins_by_ref.items():
            if pin.files is not None:
                for file in pin.files:
                    yield weights_cache.get_snapshot_path(pin) / file.path
                    yield weights_cache.get_blob_path(pin, file)
                continue
            commit = pin.commit or weights_cache.read_local_commit(pin, reference.revision)
            if commit:
                local_pin = PinnedWeights(pin.repo_id, pin.repo_type, commit)
                with suppress_and_log(OSError):
                    for path in weights_cache.list_snapshot_files(local_pin):
                        yield weights_cache.get_snapshot_path(local_pin) / path


def _get_sort_key(item: UsageItem) -> tuple[bool, str, int, int]:
    return item.package is None, (item.package or "").lower(), STATES.index(item.state), KINDS.index(item.kind)

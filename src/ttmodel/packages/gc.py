"""Frees what no installed package, unfinished pull, waiting `serve` or container of any user uses."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from ttmodel.manifest.version import PackageVersion
from ttmodel.packages.removal_plan import FreedSpace, RemovalItem, RemovalPlan, RemovalPlanBuilder
from ttmodel.store.version_records import encode_version_record
from ttmodel.utils.formatting import shorten_digest
from ttmodel.utils.locking import is_locked
lazy from ttmodel.engine.client import ContainerEngine
lazy from ttmodel.engine.servers import ServerInstance, ServerRepository
lazy from ttmodel.events import Reporter
lazy from ttmodel.manifest.pins import PinnedWeights
lazy from ttmodel.packages.gc_roots import GcRoots
lazy from ttmodel.packages.removers import DryRunRemover, FileRemover, Remover
lazy from ttmodel.storage import LocalStorage
lazy from ttmodel.store.index import IndexSnapshot


@dataclass(frozen=True)
class CollectionResult:
    """The outcome of executing a `RemovalPlan`."""

    freed_space: FreedSpace
    kept_images: list[PackageVersion]
    """The dropped versions whose images have to stay for now."""


class GarbageCollector:
    """Finds the roots, plans the removal of what they do not reach, and executes or estimates that plan.

    To free anything, hold the index's lock from `find_roots` until `remove_records`.
    """

    def __init__(
        self, *, storage: LocalStorage, engine: ContainerEngine, servers: ServerRepository, reporter: Reporter
    ) -> None:
        self._storage = storage
        self._engine = engine
        self._servers = servers
        self._reporter = reporter

    def find_roots(
        self,
        snapshot: IndexSnapshot,
        *,
        removed_ids: Collection[str] = (),
        instances: Sequence[ServerInstance] | None = None,
    ) -> GcRoots:
        """Return what is in use, without the packages whose lowercase ids are `removed_ids`. This changes no file.

        The engine's containers are listed unless `instances` provides them.
        """
        # Leases are read first, because a command creates its container before it releases its lease.
        leased_versions = self._storage.index.list_leased_versions(is_locked)
        if instances is None:
            instances = self._servers.list_containers()
        return GcRoots(self._storage, snapshot, instances, leased_versions, removed_ids)

    def plan_versions(
        self, roots: GcRoots, dropped_versions: Sequence[PackageVersion], *, include_caches: bool, include_weights: bool
    ) -> RemovalPlan:
        """Return the parts of `dropped_versions` that `roots` does not reach."""
        builder = RemovalPlanBuilder(dropped_versions, roots, storage=self._storage, reporter=self._reporter)
        builder.add_dropped_versions(include_caches=include_caches)
        if include_weights:
            entries_by_file = {}
            for version in dropped_versions:
                entries_by_file.update(version.weights_files)
            builder.add_weights(list(entries_by_file.values()))
        return builder.plan

    def plan_all(self, roots: GcRoots, *, include_weights: bool) -> RemovalPlan:
        """Return everything that `roots` does not reach, whichever package left it."""
        recorded_versions = [version for _, version in self._storage.index.iter_records()]
        builder = RemovalPlanBuilder(recorded_versions, roots, storage=self._storage, reporter=self._reporter)
        builder.add_dropped_versions(include_caches=True)
        builder.add_orphans()
        if include_weights:
            builder.add_weights(list(self._storage.downloads))
        return builder.plan

    def execute(self, plan: RemovalPlan) -> CollectionResult:
        """Delete the images and files of `plan`. The records of its versions stay until `remove_records`."""
        weights_cache = self._storage.weights
        remover = FileRemover(engine=self._engine, weights_cache=weights_cache, reporter=self._reporter)
        result = self._apply_plan(plan, remover)
        for pin in plan.weights:
            weights_cache.remove_empty_directories(pin)
        for pin, file in plan.download_records:
            if not weights_cache.get_content_path(pin, file).exists():
                self._storage.downloads.remove(pin, file)
        return result

    def estimate(self, plan: RemovalPlan) -> FreedSpace:
        """Return what `execute` would free. It takes the same steps, and changes nothing."""
        remover = DryRunRemover(engine=self._engine, weights_cache=self._storage.weights)
        return self._apply_plan(plan, remover).freed_space

    def remove_records(self, roots: GcRoots, plan: RemovalPlan, result: CollectionResult) -> list[PackageVersion]:
        """Remove the records of the versions that were freed, and return the dropped versions that stay on record."""
        versions_by_record = {encode_version_record(version): version for version in plan.dropped_versions}
        freed_records = {record for record, version in versions_by_record.items() if not roots.has_server(version)}
        freed_records -= set(map(encode_version_record, (*roots.versions, *result.kept_images)))
        for path, version in self._storage.index.iter_records():
            if encode_version_record(version) in freed_records:
                path.unlink()
        return [version for record, version in versions_by_record.items() if record not in freed_records]

    def release_versions(self, dropped_versions: Sequence[PackageVersion]) -> None:
        """Free the versions that an install has dropped from the index, except their weights.

        Nothing is freed while a record is corrupt, because it may refer to the same files.
        """
        if not dropped_versions:
            return
        with self._storage.index.lock():
            snapshot = self._storage.index.read_snapshot()
            if snapshot.errors:
                return
            roots = self.find_roots(snapshot)
            plan = self.plan_versions(roots, dropped_versions, include_caches=True, include_weights=False)
            self.remove_records(roots, plan, self.execute(plan))

    def _apply_plan(self, plan: RemovalPlan, remover: Remover) -> CollectionResult:
        freed_space: FreedSpace = Counter()
        kept_images = list(plan.kept_images)
        freed_bytes_by_image: dict[tuple[str, tuple[str, ...]], int | None] = {}
        for version in plan.images:
            image_key = (version.tag, version.engine_ids)
            if image_key not in freed_bytes_by_image:
                freed_bytes_by_image[image_key] = remover.remove_image(version)
                freed_space[RemovalItem("images", version.id, version.tag)] += freed_bytes_by_image[image_key] or 0
            if freed_bytes_by_image[image_key] is None:
                kept_images.append(version)
        for path, item in plan.paths.items():
            remove = remover.remove_cache if item.kind == "caches" else remover.remove_path
            try:
                freed_space[item] += remove(path)
            except PermissionError:
                self._reporter.warn(f"{path} contains another user's files. Remove it with `sudo rm -r`")
        for pin, file in plan.partial_downloads.values():
            freed_space[_create_weights_item(pin)] += remover.remove_partial_download(pin, file)
        for path, pin in self._storage.weights.list_removable_paths(plan.weights).items():
            freed_space[_create_weights_item(pin)] += remover.remove_path(path)
        # The unary plus drops the items that free no bytes.
        return CollectionResult(+freed_space, kept_images)


def _create_weights_item(pin: PinnedWeights) -> RemovalItem:
    return RemovalItem("weights", None, f"{pin.repo_id}@{shorten_digest(str(pin.commit))}")

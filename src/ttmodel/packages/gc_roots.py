"""The reachability analysis that `rm`, `cache prune`, their dry runs and `df` share."""

from collections.abc import Collection, Sequence
from pathlib import Path

from ttmodel.store.caches import list_compile_caches
from ttmodel.store.pending_updates import PendingUpdateStore
from ttmodel.transfer.partial import get_partial_path
lazy from ttmodel.engine.servers import ServerInstance
lazy from ttmodel.manifest.version import PackageVersion
lazy from ttmodel.storage import LocalStorage
lazy from ttmodel.store.index import IndexSnapshot
lazy from ttmodel.store.layout import StoreLayout


class GcRoots:
    """What must not be freed: installed versions, unfinished pulls, leases, and what any user's container uses.

    A stopped container counts, because its owner can start it again. The result stays valid while the index is locked.
    """

    def __init__(
        self,
        storage: LocalStorage,
        snapshot: IndexSnapshot,
        instances: Sequence[ServerInstance],
        leased_versions: Sequence[PackageVersion],
        removed_ids: Collection[str] = (),
    ) -> None:
        """`instances` are all containers. `removed_ids` are the lowercase ids of the packages being removed."""
        self._user_servers = [instance for instance in instances if instance.is_user_server]
        unfinished_versions = [version for version in snapshot.unfinished if version.id.lower() not in removed_ids]
        self.versions: list[PackageVersion] = []
        """The versions whose files and images must stay."""
        for package_id, installed in snapshot.installed.items():
            if package_id.lower() not in removed_ids:
                self.versions += installed.versions
        self.versions += [*unfinished_versions, *leased_versions, *self._list_stack_versions(storage)]
        self.versions += self._list_pending_versions(storage)
        self._version_paths = _collect_store_paths(storage.layout, self.versions, unfinished_versions)

        self._instances_by_image = {_strip_algorithm(instance.container.image): instance for instance in instances}
        self._mounted_paths: set[Path] = set()
        self._other_instances_by_mount: dict[Path, ServerInstance] = {}
        for instance in instances:
            # A server mounts the whole repo of its weights, but it sees only the files of its version.
            runs_root_version = instance.has_spec and any(map(instance.runs_version, self.versions))
            for mount in instance.container.mounts:
                self._mounted_paths.update((mount, *mount.parents))
                if not runs_root_version:
                    self._other_instances_by_mount[mount] = instance
        self._other_instances_by_ancestor = {
            path: instance
            for mount, instance in self._other_instances_by_mount.items()
            for path in (mount, *mount.parents)
        }

    def is_path_in_use(self, path: Path) -> bool:
        """Return whether `path` in the store belongs to one of `versions`, or a container mounts a part of it."""
        return path in self._version_paths or path in self._mounted_paths or path.resolve() in self._mounted_paths

    def find_image_user(self, version: PackageVersion) -> ServerInstance | None:
        """Return a container that was created from the image of `version`."""
        for image_id in map(_strip_algorithm, version.engine_ids):
            if image_id in self._instances_by_image:
                return self._instances_by_image[image_id]
        return None

    def find_weights_user(self, repo_directory: Path) -> ServerInstance | None:
        """Return a container that mounts a part of `repo_directory`, its whole weights cache, or that cache's home.

        A server of one of `versions` does not count, because its files are kept anyway.
        """
        for path in (repo_directory, repo_directory.resolve(), (repo_directory / "blobs").resolve()):
            if path in self._other_instances_by_ancestor:
                return self._other_instances_by_ancestor[path]
        for parent in repo_directory.parents[:2]:
            for path in (parent, parent.resolve()):
                if path in self._other_instances_by_mount:
                    return self._other_instances_by_mount[path]
        return None

    def has_server(self, version: PackageVersion) -> bool:
        """Return whether the user has a server of `version`. `serve` needs the version's record to recognize it."""
        return any(server.runs_version(version) for server in self._user_servers)

    def _list_pending_versions(self, storage: LocalStorage) -> list[PackageVersion]:
        """Return the versions that `restart` has started, and that are installed once their servers are ready."""
        replaced_ids = {server.replaced_id for server in self._user_servers}
        updates = PendingUpdateStore(storage.layout).list_updates()
        record_names = {update.version_record for update in updates if update.replaced_id in replaced_ids}
        if not record_names:
            return []
        return [version for path, version in storage.index.iter_records() if path.name in record_names]

    def _list_stack_versions(self, storage: LocalStorage) -> list[PackageVersion]:
        """Return the versions of stack replicas. They need not be installed, and a gateway may restart them."""
        replicas = [server for server in self._user_servers if server.stack_name is not None]
        if not replicas:
            return []
        return [
            version
            for _, version in storage.index.iter_records()
            if any(replica.runs_version(version) for replica in replicas)
        ]


def _collect_store_paths(
    layout: StoreLayout, versions: Sequence[PackageVersion], unfinished_versions: Sequence[PackageVersion]
) -> set[Path]:
    paths: set[Path] = set()
    for version in versions:
        paths.update(map(layout.get_blob_path, version.blobs))
        paths.update(cache.directory for cache in list_compile_caches(layout, version))
        paths.update(layout.list_view_directories(version))
    for version in unfinished_versions:
        paths.update(get_partial_path(layout.get_blob_path(blob)) for blob in version.blobs)
    return paths


def _strip_algorithm(image_id: str) -> str:
    return image_id.removeprefix("sha256:")

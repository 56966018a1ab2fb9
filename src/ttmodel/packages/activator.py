"""Changes which version of a package is the current one."""

from dataclasses import replace

from ttmodel.engine import images
from ttmodel.errors import Error, IntegrityError, NotInstalledError, suppress_and_log
from ttmodel.events import Reporter, StepEvent
from ttmodel.packages.local_package import LocalPackage
from ttmodel.store.index import InstalledPackage
from ttmodel.transfer.checksums import matches_file
lazy from ttmodel.engine.client import ContainerEngine
lazy from ttmodel.manifest.version import PackageVersion
lazy from ttmodel.packages.gc import GarbageCollector
lazy from ttmodel.packages.lookup import PackageLookup
lazy from ttmodel.packages.mounts import MountManager
lazy from ttmodel.packages.resolver import Resolver
lazy from ttmodel.packages.targets import NameTarget
lazy from ttmodel.storage import LocalStorage


class VersionActivator:
    """Records downloaded versions in the index. The caller holds the package's lock."""

    def __init__(
        self,
        *,
        storage: LocalStorage,
        engine: ContainerEngine,
        reporter: Reporter,
        resolver: Resolver,
        lookup: PackageLookup,
        mounts: MountManager,
        garbage_collector: GarbageCollector,
    ) -> None:
        self._storage = storage
        self._engine = engine
        self._reporter = reporter
        self._resolver = resolver
        self._lookup = lookup
        self._mounts = mounts
        self._garbage_collector = garbage_collector

    def commit(
        self, package: LocalPackage, installed_version: PackageVersion | None, *, activate: bool
    ) -> LocalPackage:
        """Record `package`, and free the versions that this drops from the index.

        `installed_version` is the record that `package` completes, if it is not a new version. Without `activate`, the
        index changes only if that record is the current version.
        """
        index = self._storage.index
        version = package.version
        image_id = package.image_id
        if version.plain:  # The engine may have had its image only under the user's name for it.
            images.set_tag(self._engine, image_id, version.tag)
        installed = index.get_if_valid(version.id)
        current = installed.current if installed else None
        if current and current.upstream_cache and _is_same_build(current, version):
            version = replace(version, upstream_cache=True)
        updates_current = current is not None and current == installed_version
        if not activate and not updates_current:
            index.save_without_activating(version)
            return LocalPackage(version, image_id)
        self._mounts.prepare_all(version)
        if installed_version:
            dropped_versions = index.update_current(installed_version, version, image_id)
        else:
            dropped_versions = index.install(version, image_id)
            if version.manifest_path and current and current.revision and current.content != version.content:
                self._reporter.info(f"This build replaces the pulled {version.id}. `tt-model rollback` restores it")
        with suppress_and_log(Error, OSError):  # The pull has succeeded, and `cache prune` removes what this leaves.
            self._garbage_collector.release_versions(dropped_versions)
        return LocalPackage(version, image_id)

    def restore_previous(self, package_id: str) -> InstalledPackage:
        """Swap the current and the previous version, and return both in their new roles."""
        index = self._storage.index
        installed = self._lookup.get_installed(NameTarget.from_id(package_id))
        if not installed.previous:
            corruption_error = index.read_snapshot().errors.get(package_id)
            if corruption_error:
                raise corruption_error
            raise NotInstalledError(
                f"{package_id} has no previous version on this machine",
                f"`tt-model pull {package_id}@REVISION` fetches any version.",
            )
        version = self._resolver.resolve_installed(installed.previous).version
        image_id = images.find_image_id(self._engine, version.tag, version.engine_ids)
        if not image_id:
            image_id = self._reload_image(version)
        self._mounts.prepare_all(version)
        index.swap_versions(replace(installed, previous=version), image_id)
        return InstalledPackage(current=version, previous=installed.current)

    def _reload_image(self, version: PackageVersion) -> str:
        layout = self._storage.layout
        if not version.image or not all(matches_file(layout.get_blob_path(blob), blob) for blob in version.blobs):
            raise IntegrityError(
                f"The image of the previous version of {version.id} is corrupt or gone from this machine",
                f"Fetch it with `tt-model pull {version.id}@{version.revision or 'REVISION'}`.",
            )
        label = f"Image {version.tag}"
        self._reporter.emit(StepEvent("image", "start", label, "loading"))
        image_id = images.load_image(self._engine, version.image, layout.get_blob_path, version.tag)
        self._reporter.emit(StepEvent("image", "done", label, "from the local store"))
        return image_id


def _is_same_build(old_version: PackageVersion, new_version: PackageVersion) -> bool:
    """Return whether both versions have the same image and weights, and so can use the same compile cache."""
    digest = old_version.manifest.image.digest
    if not digest or digest != new_version.manifest.image.digest:
        return False
    return old_version.view_name == new_version.view_name

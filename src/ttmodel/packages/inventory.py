"""`list` and `cache list`: what is on this machine."""

from dataclasses import dataclass

from ttmodel.packages.local_files import LocalFiles
from ttmodel.packages.results import PackageSummary
from ttmodel.utils.filesystem import compute_tree_size
lazy from ttmodel.manifest.version import PackageVersion
lazy from ttmodel.storage import LocalStorage
lazy from ttmodel.store.caches import iter_all_compile_caches, list_compile_caches


@dataclass(frozen=True)
class CacheSummary:
    """A compile cache that is warm, or that a server has used."""

    key: str
    package: str | None
    mesh: str | None
    warm: bool
    in_use: bool
    """Whether it belongs to a current or previous version."""
    bytes: int
    last_used: float | None
    path: str


class PackageInventory:
    """Lists the contents of the store. It needs no engine and no network."""

    def __init__(self, *, storage: LocalStorage) -> None:
        self._storage = storage

    def list_packages(self) -> list[PackageSummary]:
        """Return the installed packages, and then those whose first pull is unfinished."""
        index = self._storage.index
        snapshot = index.read_snapshot()
        unfinished_by_id = {version.id.lower(): version for version in snapshot.unfinished}
        summaries = []
        for package_id in index.list_ids():
            installed = snapshot.installed.get(package_id)
            unfinished = unfinished_by_id.pop(package_id.lower(), None)
            if installed:
                summaries.append(
                    self._summarize_version(installed.current, "installed", installed.previous, unfinished)
                )
            else:
                summaries.append(PackageSummary(package_id, "damaged"))
        for version in unfinished_by_id.values():
            summaries.append(self._summarize_version(version, "partial", None, version))
        return summaries

    def list_caches(self) -> list[CacheSummary]:
        """Return the compile caches, without those that a pull has only created."""
        layout = self._storage.layout
        installed_caches = set()
        for installed in self._storage.index.list_installed():
            for version in installed.versions:
                installed_caches |= list_compile_caches(layout, version)
        summaries = []
        for cache in iter_all_compile_caches(layout):
            metadata = cache.metadata
            if not cache.is_warm and not metadata.get("last_used"):
                continue
            summary = CacheSummary(
                key=cache.directory.name,
                package=metadata.get("package"),
                mesh=metadata.get("key", {}).get("mesh"),
                warm=cache.is_warm,
                in_use=cache in installed_caches,
                bytes=compute_tree_size(cache.directory),
                last_used=metadata.get("last_used"),
                path=str(cache.directory),
            )
            summaries.append(summary)
        return summaries

    def _summarize_version(
        self, version: PackageVersion, state: str, previous: PackageVersion | None, unfinished: PackageVersion | None
    ) -> PackageSummary:
        return PackageSummary(
            id=version.id,
            state=state,
            revision=version.revision,
            pin=version.pin,
            arch=version.manifest.arch,
            profiles=tuple(profile.name for profile in version.manifest.profiles),
            image_bytes=sum(blob.size for blob in version.blobs) if version.image else None,
            weights_bytes=sum(pin.size for pin in version.weights) or None,
            weights=LocalFiles(self._storage, version).get_weights_state(),
            previous_revision=previous.revision if previous else None,
            unfinished_pull=self._measure_progress(unfinished) if unfinished else None,
        )

    def _measure_progress(self, version: PackageVersion) -> dict[str, int]:
        files = [*version.blobs, *version.weights_files]
        total_bytes = sum(file.size for file in files)
        missing_bytes = LocalFiles(self._storage, version).count_missing_bytes(files)
        return {"done": total_bytes - missing_bytes, "total": total_bytes}

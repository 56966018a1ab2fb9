"""Reads archives, for `load` and `cache import`. Nothing is installed until the whole archive has been verified."""

from contextlib import ExitStack
from dataclasses import dataclass

from ttmodel.compile_cache.archives import CacheImport, CacheImporter, CacheImportResult
from ttmodel.errors import UsageError
from ttmodel.host.disk import SpaceRequirement
from ttmodel.packages.archives import get_archived_version
from ttmodel.packages.local_package import InstallOptions
from ttmodel.packages.results import PullResult
from ttmodel.remotes.archive import ArchiveLocation, ArchiveSource, open_archive_source
from ttmodel.utils.formatting import format_list
lazy from ttmodel.engine import images
lazy from ttmodel.engine.client import ContainerEngine
lazy from ttmodel.events import Reporter
lazy from ttmodel.host.inspector import HostInspector
lazy from ttmodel.launch.scheduling import find_incompatibility
lazy from ttmodel.manifest.version import PackageVersion
lazy from ttmodel.packages.installer import Installer
lazy from ttmodel.packages.puller import create_pull_result
lazy from ttmodel.packages.resolver import Resolver
lazy from ttmodel.publishing.archive_extraction import ArchiveExtractor
lazy from ttmodel.remotes.access import RemoteAccess
lazy from ttmodel.storage import LocalStorage
lazy from ttmodel.store.temporary import ImportDirectories, TemporaryFiles


@dataclass(frozen=True)
class LoadResult:
    """The package and the compile caches that a load has installed."""

    package: PullResult
    caches: list[CacheImportResult]


class LoadPreflight:
    """Checks that this machine can use the package in an archive, before its files are read."""

    def __init__(self, *, engine: ContainerEngine, host: HostInspector, reporter: Reporter) -> None:
        self._engine = engine
        self._host = host
        self._reporter = reporter

    def check_host(self, version: PackageVersion) -> None:
        """Raise if the engine is unavailable, and warn if no profile of `version` can run on this host."""
        self._engine.connect()
        incompatibility = find_incompatibility(version.manifest, self._host.info)
        if incompatibility:
            self._reporter.warn(f"{incompatibility}. Loading anyway")

    def estimate_engine_space(self, version: PackageVersion) -> SpaceRequirement:
        """Return the space for the new layers, which the engine keeps while it unpacks them.

        If the unpacked size is unknown, the compressed size is used as its minimum.
        """
        image = version.require_image()
        known_layer_count = images.count_known_layers(self._engine, image)
        compressed_size = sum(layer.size for layer in image.layers[known_layer_count:])
        unpacked_size = compressed_size
        if known_layer_count == 0:
            unpacked_size = version.manifest.extensions.unpacked_size or compressed_size
        return SpaceRequirement("the engine's copy", self._engine.info.data_root, compressed_size + unpacked_size)


class ArchiveLoader:
    """Installs the package or the compile caches in an archive."""

    def __init__(
        self,
        *,
        resolver: Resolver,
        preflight: LoadPreflight,
        extractor: ArchiveExtractor,
        installer: Installer,
        cache_importer: CacheImporter,
        temporary_files: TemporaryFiles,
        storage: LocalStorage,
        remotes: RemoteAccess,
        reporter: Reporter,
    ) -> None:
        self._resolver = resolver
        self._preflight = preflight
        self._extractor = extractor
        self._installer = installer
        self._cache_importer = cache_importer
        self._temporary_files = temporary_files
        self._storage = storage
        self._remotes = remotes
        self._reporter = reporter

    def load_package(self, location: ArchiveLocation, *, with_cache: bool = False) -> LoadResult:
        """Install the package in the archive at `location`, without using the network."""
        with (
            open_archive_source(location) as archive,
            self._temporary_files.open_import_directories() as directories,
            self._reporter.scope(get_archived_version(archive).id),
            self._remotes.disable_network(),
        ):
            package, files = self._resolver.resolve_archive(archive)
            version = package.version
            self._preflight.check_host(version)
            cache_imports = self._plan_cache_imports(archive, version, with_cache=with_cache)
            self._extractor.extract_package(
                archive,
                version,
                files,
                directories,
                cache_imports=cache_imports,
                engine_requirement=self._preflight.estimate_engine_space(version),
            )
            previous = self._storage.index.get_if_valid(version.id)
            has_weights = archive.contents.with_weights
            options = InstallOptions(weights=has_weights, report_warnings=False)
            version = self._installer.install(package, options).version
            self._report_missing_weights(version, were_expected=has_weights)
            caches = self._apply_cache_imports(cache_imports, directories)
        previous_version = previous.current if previous else None
        return LoadResult(create_pull_result(self._storage, version, previous_version), caches)

    def import_caches(self, location: ArchiveLocation, *, force: bool = False) -> list[CacheImportResult]:
        """Install the compile caches in the archive at `location`. With `force`, they also replace warm caches."""
        with (
            open_archive_source(location) as archive,
            self._temporary_files.open_import_directories() as directories,
            ExitStack() as exit_stack,
        ):
            if archive.version:
                raise UsageError(
                    f"{archive.label} contains a whole package", "Read it with `tt-model load --with-cache`."
                )
            installed_versions = [*package.versions for package in self._storage.index.list_installed()]
            cache_imports = [
                self._cache_importer.plan(cache, installed_versions, archive.contents.signatures, force=force)
                for cache in archive.contents.caches
            ]
            if cache_imports:
                exit_stack.enter_context(self._reporter.scope(cache_imports[0].version.id))
            self._extractor.extract_caches(archive, directories, cache_imports)
            return self._apply_cache_imports(cache_imports, directories)

    def _plan_cache_imports(
        self, archive: ArchiveSource, version: PackageVersion, *, with_cache: bool
    ) -> list[CacheImport]:
        caches = archive.contents.caches
        if not with_cache:
            if caches:
                self._reporter.info("The archive's compile caches are skipped. Use --with-cache to import them")
            return []
        if not caches:
            self._reporter.warn("The archive contains no compile cache")
        return [self._cache_importer.plan(cache, [version], version.signatures, force=False) for cache in caches]

    def _apply_cache_imports(
        self, cache_imports: list[CacheImport], directories: ImportDirectories
    ) -> list[CacheImportResult]:
        return [self._cache_importer.apply(cache_import, directories.store) for cache_import in cache_imports]

    def _report_missing_weights(self, version: PackageVersion, *, were_expected: bool) -> None:
        repo_ids = [pin.repo_id for pin in version.all_pins if not self._storage.weights.is_complete(pin)]
        if not repo_ids:
            return
        message = (
            f"The archive does not hold the weights {format_list(repo_ids)}. "
            f"`tt-model pull {version.id} --with-weights` fetches them"
        )
        if were_expected:
            self._reporter.warn(message)
        else:
            self._reporter.info(message)

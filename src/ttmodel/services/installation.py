"""Constructs the services that install and remove packages and compile caches."""

from abc import abstractmethod
from functools import cached_property

from ttmodel.services.resolution import ResolutionServices
lazy from ttmodel.compile_cache.archives import CacheExporter, CacheImporter
lazy from ttmodel.compile_cache.candidates import PublishedCacheFinder
lazy from ttmodel.compile_cache.manager import CompileCacheManager
lazy from ttmodel.compile_cache.published import PublishedCacheFetcher
lazy from ttmodel.compile_cache.usage import CacheUsageTracker
lazy from ttmodel.diagnostics.verification import TargetVerifier
lazy from ttmodel.engine.servers import ServerRepository
lazy from ttmodel.packages.activator import VersionActivator
lazy from ttmodel.packages.disk_usage import DiskUsageAnalyzer
lazy from ttmodel.packages.downloader import PackageDownloader
lazy from ttmodel.packages.gc import GarbageCollector
lazy from ttmodel.packages.hashing import FileHasher
lazy from ttmodel.packages.image_planner import ImagePlanner
lazy from ttmodel.packages.installer import Installer
lazy from ttmodel.packages.integrity import ArchiveVerifier, InstallVerifier
lazy from ttmodel.packages.inventory import PackageInventory
lazy from ttmodel.packages.mounts import MountManager
lazy from ttmodel.packages.persistent_data import PersistentDataManager
lazy from ttmodel.packages.planner import InstallPlanner
lazy from ttmodel.packages.pruner import StorePruner
lazy from ttmodel.packages.pull_preview import PullPreviewer
lazy from ttmodel.packages.puller import PackagePuller, PackageRestorer, PullReporter
lazy from ttmodel.packages.removal_targets import RemovalSelector, StoppedServerRemover
lazy from ttmodel.packages.uninstaller import Uninstaller
lazy from ttmodel.packages.updates import PackageUpdater, UpdateChecker, UpdateScanner
lazy from ttmodel.packages.weights_planner import WeightsPlanner
lazy from ttmodel.servers.hints import HintFormatter
lazy from ttmodel.servers.manager import ServerManager


class InstallationServices(ResolutionServices):
    """The services that install and remove packages and compile caches."""

    @cached_property
    def file_hasher(self) -> FileHasher:
        return FileHasher(storage=self.storage, reporter=self.reporter)

    @cached_property
    def persistent_data_manager(self) -> PersistentDataManager:
        return PersistentDataManager(storage=self.storage, servers=self.server_repository, reporter=self.reporter)

    @cached_property
    def mount_manager(self) -> MountManager:
        return MountManager(storage=self.storage, persistent_data=self.persistent_data_manager)

    @cached_property
    def garbage_collector(self) -> GarbageCollector:
        return GarbageCollector(
            storage=self.storage, engine=self.engine, servers=self.server_repository, reporter=self.reporter
        )

    @cached_property
    def install_planner(self) -> InstallPlanner:
        image_planner = ImagePlanner(
            storage=self.storage,
            engine=self.engine,
            remotes=self.remotes,
            metadata_resolver=self.metadata_resolver,
            source_factory=self.source_factory,
            image_importer=self.engine_image_importer,
        )
        weights_planner = WeightsPlanner(storage=self.storage, remotes=self.remotes, source_factory=self.source_factory)
        return InstallPlanner(
            storage=self.storage,
            host=self.host,
            resolver=self.resolver,
            weights_resolver=self.weights_resolver,
            image_planner=image_planner,
            weights_planner=weights_planner,
        )

    @cached_property
    def package_downloader(self) -> PackageDownloader:
        return PackageDownloader(
            settings=self.settings,
            storage=self.storage,
            engine=self.engine,
            reporter=self.reporter,
            image_importer=self.engine_image_importer,
        )

    @cached_property
    def installer(self) -> Installer:
        activator = VersionActivator(
            storage=self.storage,
            engine=self.engine,
            reporter=self.reporter,
            resolver=self.resolver,
            lookup=self.package_lookup,
            mounts=self.mount_manager,
            garbage_collector=self.garbage_collector,
        )
        return Installer(
            storage=self.storage,
            reporter=self.reporter,
            temporary_files=self.temporary_files,
            metadata_resolver=self.metadata_resolver,
            planner=self.install_planner,
            hasher=self.file_hasher,
            downloader=self.package_downloader,
            activator=activator,
        )

    @cached_property
    def package_puller(self) -> PackagePuller:
        pull_reporter = PullReporter(
            storage=self.storage,
            host=self.host,
            reporter=self.reporter,
            runtime_selector=self.runtime_selector,
            metadata_resolver=self.metadata_resolver,
        )
        return PackagePuller(
            storage=self.storage,
            engine=self.engine,
            reporter=self.reporter,
            resolver=self.resolver,
            installer=self.installer,
            mounts=self.mount_manager,
            cache_prefetcher=self.published_cache_fetcher,
            pull_reporter=pull_reporter,
        )

    @cached_property
    def pull_previewer(self) -> PullPreviewer:
        return PullPreviewer(
            storage=self.storage,
            host=self.host,
            reporter=self.reporter,
            resolver=self.resolver,
            metadata_resolver=self.metadata_resolver,
            planner=self.install_planner,
        )

    @cached_property
    def package_restorer(self) -> PackageRestorer:
        return PackageRestorer(
            storage=self.storage,
            reporter=self.reporter,
            lookup=self.package_lookup,
            installer=self.installer,
            servers=self.server_repository,
            hints=self.hints,
        )

    @cached_property
    def package_inventory(self) -> PackageInventory:
        return PackageInventory(storage=self.storage)

    @cached_property
    def update_scanner(self) -> UpdateScanner:
        return UpdateScanner(storage=self.storage, reporter=self.reporter, locator=self.package_locator)

    @cached_property
    def update_checker(self) -> UpdateChecker:
        return UpdateChecker(
            storage=self.storage,
            reporter=self.reporter,
            scanner=self.update_scanner,
            resolver=self.resolver,
            metadata_resolver=self.metadata_resolver,
            weights_resolver=self.weights_resolver,
        )

    @cached_property
    def package_updater(self) -> PackageUpdater:
        return PackageUpdater(
            storage=self.storage,
            engine=self.engine,
            scanner=self.update_scanner,
            resolver=self.resolver,
            puller=self.package_puller,
            previewer=self.pull_previewer,
        )

    @cached_property
    def target_verifier(self) -> TargetVerifier:
        install_verifier = InstallVerifier(
            storage=self.storage,
            engine=self.engine,
            reporter=self.reporter,
            resolver=self.resolver,
            weights_resolver=self.weights_resolver,
            hasher=self.file_hasher,
            installer=self.installer,
        )
        archive_verifier = ArchiveVerifier(
            reporter=self.reporter, resolver=self.resolver, trust_policy=self.trust_policy
        )
        return TargetVerifier(
            lookup=self.package_lookup,
            locator=self.package_locator,
            resolver=self.resolver,
            metadata_resolver=self.metadata_resolver,
            hasher=self.file_hasher,
            install_verifier=install_verifier,
            archive_verifier=archive_verifier,
        )

    @cached_property
    def removal_selector(self) -> RemovalSelector:
        return RemovalSelector(storage=self.storage, lookup=self.package_lookup)

    @cached_property
    def uninstaller(self) -> Uninstaller:
        server_remover = StoppedServerRemover(
            storage=self.storage, servers=self.server_repository, hints=self.hints, server_control=self.server_manager
        )
        return Uninstaller(
            storage=self.storage,
            reporter=self.reporter,
            garbage_collector=self.garbage_collector,
            temporary_files=self.temporary_files,
            persistent_data=self.persistent_data_manager,
            build_tracker=self.build_tracker,
            server_remover=server_remover,
        )

    @cached_property
    def store_pruner(self) -> StorePruner:
        return StorePruner(
            storage=self.storage,
            garbage_collector=self.garbage_collector,
            temporary_files=self.temporary_files,
            persistent_data=self.persistent_data_manager,
            build_tracker=self.build_tracker,
            server_control=self.server_manager,
        )

    @cached_property
    def disk_usage_analyzer(self) -> DiskUsageAnalyzer:
        return DiskUsageAnalyzer(
            storage=self.storage,
            engine=self.engine,
            servers=self.server_repository,
            reporter=self.reporter,
            garbage_collector=self.garbage_collector,
            temporary_files=self.temporary_files,
        )

    @cached_property
    def published_cache_finder(self) -> PublishedCacheFinder:
        return PublishedCacheFinder(
            remotes=self.remotes, source_factory=self.source_factory, trust_policy=self.trust_policy
        )

    @cached_property
    def cache_usage_tracker(self) -> CacheUsageTracker:
        # The lambda defers the construction of the server manager, which depends on this service.
        return CacheUsageTracker(
            storage=self.storage,
            servers=self.server_repository,
            update_cache_state=lambda server: self.server_manager.update_cache_state(server),
        )

    @cached_property
    def published_cache_fetcher(self) -> PublishedCacheFetcher:
        return PublishedCacheFetcher(
            storage=self.storage,
            host=self.host,
            reporter=self.reporter,
            temporary_files=self.temporary_files,
            finder=self.published_cache_finder,
            usage=self.cache_usage_tracker,
        )

    @cached_property
    def compile_cache_manager(self) -> CompileCacheManager:
        return CompileCacheManager(
            storage=self.storage,
            remotes=self.remotes,
            reporter=self.reporter,
            finder=self.published_cache_finder,
            fetcher=self.published_cache_fetcher,
            usage=self.cache_usage_tracker,
            persistent_data=self.persistent_data_manager,
        )

    @cached_property
    def cache_exporter(self) -> CacheExporter:
        return CacheExporter(
            storage=self.storage,
            reporter=self.reporter,
            finder=self.published_cache_finder,
            usage=self.cache_usage_tracker,
        )

    @cached_property
    def cache_importer(self) -> CacheImporter:
        return CacheImporter(
            storage=self.storage,
            reporter=self.reporter,
            resolver=self.resolver,
            trust_policy=self.trust_policy,
            usage=self.cache_usage_tracker,
            persistent_data=self.persistent_data_manager,
        )

    @cached_property
    @abstractmethod
    def hints(self) -> HintFormatter:
        """Defined by `ServerQueryServices`, which depends on this class."""

    @cached_property
    @abstractmethod
    def server_manager(self) -> ServerManager:
        """Defined by `ServerLifecycleServices`, which depends on this class."""

    @cached_property
    @abstractmethod
    def server_repository(self) -> ServerRepository:
        """Defined by `ServerQueryServices`, which depends on this class."""

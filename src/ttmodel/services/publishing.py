"""Constructs the services that publish, evaluate and export packages."""

from functools import cached_property

from ttmodel.services.stacks import StackServices
lazy from ttmodel.evaluation.bench import BenchmarkRunner
lazy from ttmodel.evaluation.host_state import HostStateReader
lazy from ttmodel.evaluation.profiles import ProfileSelector
lazy from ttmodel.evaluation.provenance import ProvenanceCollector
lazy from ttmodel.evaluation.qualify import Qualifier
lazy from ttmodel.evaluation.recorder import ResultRecorder
lazy from ttmodel.evaluation.session import EvaluationSession
lazy from ttmodel.export.host import HostExporter
lazy from ttmodel.export.kubernetes import KubernetesExporter
lazy from ttmodel.export.pod_contents import PodContentsBuilder
lazy from ttmodel.export.pod_image import PodImageResolver
lazy from ttmodel.export.pod_planner import PodPlanner
lazy from ttmodel.export.stack_kubernetes import StackKubernetesExporter
lazy from ttmodel.export.stack_systemd import StackSystemdExporter
lazy from ttmodel.publishing.archive_extraction import ArchiveExtractor
lazy from ttmodel.publishing.archive_loader import ArchiveLoader, LoadPreflight
lazy from ttmodel.publishing.archive_writer import ArchiveWriter
lazy from ttmodel.publishing.attachment_collector import AttachmentCollector, CachePacker
lazy from ttmodel.publishing.catalog import Catalog
lazy from ttmodel.publishing.hub import HubPublisher
lazy from ttmodel.publishing.login import HubAuthenticator
lazy from ttmodel.publishing.package_readers import InstalledPackageReader, StagedPackageReader
lazy from ttmodel.publishing.push import PackagePusher, PushPreparer
lazy from ttmodel.publishing.registry import RegistryPublisher
lazy from ttmodel.publishing.signing import ChecksumResolver


class PublishingServices(StackServices):
    """The services that publish, evaluate and export packages."""

    @cached_property
    def hub_authenticator(self) -> HubAuthenticator:
        return HubAuthenticator(settings=self.settings, remotes=self.remotes, reporter=self.reporter)

    @cached_property
    def catalog(self) -> Catalog:
        return Catalog(remotes=self.remotes, reporter=self.reporter)

    @cached_property
    def package_pusher(self) -> PackagePusher:
        return PackagePusher(
            preparer=self._push_preparer,
            attachment_collector=self._attachment_collector,
            hub_publisher=self._hub_publisher,
            registry_publisher=self._registry_publisher,
            reporter=self.reporter,
        )

    @cached_property
    def archive_writer(self) -> ArchiveWriter:
        return ArchiveWriter(
            resolver=self.resolver,
            lookup=self.package_lookup,
            installer=self.installer,
            cache_exporter=self.cache_exporter,
            checksum_resolver=self._checksum_resolver,
            storage=self.storage,
            reporter=self.reporter,
        )

    @cached_property
    def archive_loader(self) -> ArchiveLoader:
        return ArchiveLoader(
            resolver=self.resolver,
            preflight=LoadPreflight(engine=self.engine, host=self.host, reporter=self.reporter),
            extractor=ArchiveExtractor(
                storage=self.storage,
                file_hasher=self.file_hasher,
                cache_importer=self.cache_importer,
                reporter=self.reporter,
            ),
            installer=self.installer,
            cache_importer=self.cache_importer,
            temporary_files=self.temporary_files,
            storage=self.storage,
            remotes=self.remotes,
            reporter=self.reporter,
        )

    @cached_property
    def benchmark_runner(self) -> BenchmarkRunner:
        return BenchmarkRunner(
            create_session=self._create_evaluation_session,
            profile_selector=self.profile_selector,
            provenance=self._provenance_collector,
            recorder=self._result_recorder,
            network=self.network,
            settings=self.settings,
            reporter=self.reporter,
        )

    @cached_property
    def qualifier(self) -> Qualifier:
        return Qualifier(
            create_session=self._create_evaluation_session,
            profile_selector=self.profile_selector,
            provenance=self._provenance_collector,
            host_state_reader=HostStateReader(host=self.host, repository=self.server_repository),
            recorder=self._result_recorder,
            network=self.network,
            reporter=self.reporter,
        )

    @cached_property
    def profile_selector(self) -> ProfileSelector:
        return ProfileSelector(
            server_selector=self.server_selector,
            package_inspector=self.package_inspector,
            host=self.host,
            reporter=self.reporter,
        )

    @cached_property
    def host_exporter(self) -> HostExporter:
        return HostExporter(
            previewer=self.launch_previewer,
            locator=self.package_locator,
            engine=self.engine,
            storage=self.storage,
            settings=self.settings,
            reporter=self.reporter,
        )

    @cached_property
    def kubernetes_exporter(self) -> KubernetesExporter:
        return KubernetesExporter(
            resolver=self.resolver,
            image_resolver=self._pod_image_resolver,
            planner=self._pod_planner,
            settings=self.settings,
            reporter=self.reporter,
        )

    @cached_property
    def stack_kubernetes_exporter(self) -> StackKubernetesExporter:
        return StackKubernetesExporter(
            version_resolver=self.stack_version_resolver,
            resolver=self.resolver,
            image_resolver=self._pod_image_resolver,
            planner=self._pod_planner,
            storage=self.storage,
            settings=self.settings,
            reporter=self.reporter,
        )

    @cached_property
    def stack_systemd_exporter(self) -> StackSystemdExporter:
        return StackSystemdExporter(
            engine=self.engine, storage=self.storage, settings=self.settings, reporter=self.reporter
        )

    @cached_property
    def _push_preparer(self) -> PushPreparer:
        return PushPreparer(
            staged_reader=StagedPackageReader(
                locator=self.package_locator,
                metadata_resolver=self.metadata_resolver,
                source_factory=self.source_factory,
                reporter=self.reporter,
            ),
            installed_reader=InstalledPackageReader(
                lookup=self.package_lookup,
                resolver=self.resolver,
                installer=self.installer,
                storage=self.storage,
                reporter=self.reporter,
            ),
            staging_records=self.staging_records,
            checksum_resolver=self._checksum_resolver,
        )

    @cached_property
    def _attachment_collector(self) -> AttachmentCollector:
        return AttachmentCollector(
            cache_packer=CachePacker(
                cache_exporter=self.cache_exporter,
                temporary_files=self.temporary_files,
                host=self.host,
                reporter=self.reporter,
            ),
            cache_finder=self.published_cache_finder,
            source_factory=self.source_factory,
            remotes=self.remotes,
            reporter=self.reporter,
        )

    @cached_property
    def _hub_publisher(self) -> HubPublisher:
        return HubPublisher(
            remotes=self.remotes,
            catalog=self.catalog,
            metadata_resolver=self.metadata_resolver,
            registry_publisher=self._registry_publisher,
            reporter=self.reporter,
        )

    @cached_property
    def _registry_publisher(self) -> RegistryPublisher:
        return RegistryPublisher(
            remotes=self.remotes,
            metadata_resolver=self.metadata_resolver,
            source_factory=self.source_factory,
            reporter=self.reporter,
        )

    @cached_property
    def _checksum_resolver(self) -> ChecksumResolver:
        return ChecksumResolver(
            weights_resolver=self.weights_resolver, weights_hasher=self.weights_hasher, reporter=self.reporter
        )

    @cached_property
    def _provenance_collector(self) -> ProvenanceCollector:
        return ProvenanceCollector(host=self.host, engine=self.engine, storage=self.storage, settings=self.settings)

    @cached_property
    def _result_recorder(self) -> ResultRecorder:
        return ResultRecorder(resolver=self.resolver, installer=self.installer, reporter=self.reporter)

    @cached_property
    def _pod_image_resolver(self) -> PodImageResolver:
        return PodImageResolver(
            metadata_resolver=self.metadata_resolver, source_factory=self.source_factory, reporter=self.reporter
        )

    @cached_property
    def _pod_planner(self) -> PodPlanner:
        return PodPlanner(
            weights_resolver=self.weights_resolver,
            weights_hasher=self.weights_hasher,
            contents_builder=PodContentsBuilder(
                cache_finder=self.published_cache_finder,
                remotes=self.remotes,
                settings=self.settings,
                reporter=self.reporter,
            ),
            settings=self.settings,
            reporter=self.reporter,
        )

    def _create_evaluation_session(self) -> EvaluationSession:
        return EvaluationSession(
            operations=self.server_operations,
            manager=self.server_manager,
            selector=self.server_selector,
            repository=self.server_repository,
            hints=self.hints,
            lookup=self.package_lookup,
            engine=self.engine,
        )

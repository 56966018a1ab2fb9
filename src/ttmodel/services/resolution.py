"""Constructs the services that build and resolve packages."""

from functools import cached_property

from ttmodel.services.core import CoreServices
lazy from ttmodel.builder.base_images import BaseImageResolver
lazy from ttmodel.builder.build_tracker import BuildTracker
lazy from ttmodel.builder.image_assembly import ImageAssembler
lazy from ttmodel.builder.image_checks import ImageChecker
lazy from ttmodel.builder.job_inputs import InputCollector
lazy from ttmodel.builder.packager import Packager, PackageStager
lazy from ttmodel.builder.scaffold import RecipeScaffolder
lazy from ttmodel.builder.staging_records import StagingRecords
lazy from ttmodel.engine.builder import ImageBuilder
lazy from ttmodel.packages.base_runtime import BaseRuntimeResolver
lazy from ttmodel.packages.catalogue import CatalogueLoader
lazy from ttmodel.packages.finder import PackageFinder
lazy from ttmodel.packages.image_pins import ImagePinner
lazy from ttmodel.packages.image_runtime import ImageRuntimeResolver
lazy from ttmodel.packages.images import EngineImageImporter
lazy from ttmodel.packages.info import PackageInspector
lazy from ttmodel.packages.local_builds import LocalBuilder
lazy from ttmodel.packages.locator import PackageLocator
lazy from ttmodel.packages.lookup import PackageLookup
lazy from ttmodel.packages.metadata import MetadataResolver
lazy from ttmodel.packages.plain_models import PlainModelResolver
lazy from ttmodel.packages.plain_versions import PlainModelReader
lazy from ttmodel.packages.policy import TrustPolicy
lazy from ttmodel.packages.policy_editor import PolicyEditor
lazy from ttmodel.packages.resolver import Resolver
lazy from ttmodel.packages.runtime_selection import RuntimeSelector
lazy from ttmodel.packages.sources import SourceFactory
lazy from ttmodel.packages.tags import TagLister
lazy from ttmodel.packages.weights_checksums import WeightsHasher
lazy from ttmodel.packages.weights_metadata import WeightsResolver
lazy from ttmodel.store.temporary import TemporaryFiles


class ResolutionServices(CoreServices):
    """The services that build and resolve packages."""

    @cached_property
    def resolver(self) -> Resolver:
        return Resolver(
            reporter=self.reporter,
            remotes=self.remotes,
            locator=self.package_locator,
            policy=self.trust_policy,
            metadata=self.metadata_resolver,
            get_local_builder=self._create_provider(lambda: self._local_builder),
        )

    @cached_property
    def package_lookup(self) -> PackageLookup:
        return PackageLookup(storage=self.storage, reporter=self.reporter, staging_records=self.staging_records)

    @cached_property
    def package_locator(self) -> PackageLocator:
        return PackageLocator(
            storage=self.storage,
            remotes=self.remotes,
            lookup=self.package_lookup,
            finder=self._package_finder,
            plain_models=self._plain_model_resolver,
            runtime_selector=self.runtime_selector,
        )

    @cached_property
    def package_inspector(self) -> PackageInspector:
        return PackageInspector(
            storage=self.storage,
            host=self.host,
            lookup=self.package_lookup,
            locator=self.package_locator,
            metadata=self.metadata_resolver,
            weights_resolver=self.weights_resolver,
            policy=self.trust_policy,
        )

    @cached_property
    def tag_lister(self) -> TagLister:
        return TagLister(reporter=self.reporter, storage=self.storage, remotes=self.remotes, lookup=self.package_lookup)

    @cached_property
    def trust_policy(self) -> TrustPolicy:
        return TrustPolicy(
            settings=self.settings,
            reporter=self.reporter,
            storage=self.storage,
            remotes=self.remotes,
            metadata=self.metadata_resolver,
        )

    @cached_property
    def policy_editor(self) -> PolicyEditor:
        return PolicyEditor(
            settings=self.settings, reporter=self.reporter, storage=self.storage, policy=self.trust_policy
        )

    @cached_property
    def metadata_resolver(self) -> MetadataResolver:
        return MetadataResolver(
            reporter=self.reporter,
            storage=self.storage,
            source_factory=self.source_factory,
            weights_resolver=self.weights_resolver,
        )

    @cached_property
    def weights_resolver(self) -> WeightsResolver:
        return WeightsResolver(storage=self.storage, remotes=self.remotes)

    @cached_property
    def weights_hasher(self) -> WeightsHasher:
        return WeightsHasher(reporter=self.reporter, storage=self.storage, source_factory=self.source_factory)

    @cached_property
    def source_factory(self) -> SourceFactory:
        return SourceFactory(storage=self.storage, remotes=self.remotes)

    @cached_property
    def runtime_selector(self) -> RuntimeSelector:
        return RuntimeSelector(settings=self.settings, reporter=self.reporter, host=self.host, engine=self.engine)

    @cached_property
    def engine_image_importer(self) -> EngineImageImporter:
        return EngineImageImporter(
            reporter=self.reporter, storage=self.storage, engine=self.engine, temporary_files=self.temporary_files
        )

    @cached_property
    def temporary_files(self) -> TemporaryFiles:
        return TemporaryFiles(
            layout=self.storage.layout, get_weights_root=lambda: self.storage.weights.root, reporter=self.reporter
        )

    @cached_property
    def build_tracker(self) -> BuildTracker:
        return BuildTracker(layout=self.storage.layout, engine=self.engine)

    @cached_property
    def staging_records(self) -> StagingRecords:
        return StagingRecords(layout=self.storage.layout)

    @cached_property
    def recipe_scaffolder(self) -> RecipeScaffolder:
        return RecipeScaffolder(reporter=self.reporter, remotes=self.remotes, engine=self.engine)

    @cached_property
    def packager(self) -> Packager:
        image_builder = ImageBuilder(self.engine)
        base_image_resolver = BaseImageResolver(
            settings=self.settings, reporter=self.reporter, engine=self.engine, image_builder=image_builder
        )
        input_collector = InputCollector(
            settings=self.settings,
            reporter=self.reporter,
            remotes=self.remotes,
            base_image_resolver=base_image_resolver,
        )
        assembler = ImageAssembler(
            settings=self.settings, reporter=self.reporter, engine=self.engine, image_builder=image_builder
        )
        checker = ImageChecker(reporter=self.reporter, image_builder=image_builder)
        stager = PackageStager(
            reporter=self.reporter,
            layout=self.storage.layout,
            engine=self.engine,
            input_collector=input_collector,
            assembler=assembler,
            checker=checker,
        )
        return Packager(
            reporter=self.reporter,
            engine=self.engine,
            image_builder=image_builder,
            build_tracker=self.build_tracker,
            staging_records=self.staging_records,
            input_collector=input_collector,
            stager=stager,
        )

    @cached_property
    def _package_finder(self) -> PackageFinder:
        return PackageFinder(
            storage=self.storage, remotes=self.remotes, lookup=self.package_lookup, source_factory=self.source_factory
        )

    @cached_property
    def _local_builder(self) -> LocalBuilder:
        return LocalBuilder(
            storage=self.storage,
            remotes=self.remotes,
            lookup=self.package_lookup,
            finder=self._package_finder,
            temporary_files=self.temporary_files,
            build_tracker=self.build_tracker,
            get_packager=self._create_provider(lambda: self.packager),
        )

    @cached_property
    def _plain_model_resolver(self) -> PlainModelResolver:
        model_reader = PlainModelReader(reporter=self.reporter, storage=self.storage, remotes=self.remotes)
        image_pinner = ImagePinner(reporter=self.reporter, engine=self.engine, source_factory=self.source_factory)
        catalogue_loader = CatalogueLoader(
            settings=self.settings, reporter=self.reporter, storage=self.storage, remotes=self.remotes
        )
        image_runtimes = ImageRuntimeResolver(
            settings=self.settings,
            remotes=self.remotes,
            host=self.host,
            model_reader=model_reader,
            image_pinner=image_pinner,
            catalogue_loader=catalogue_loader,
            runtime_selector=self.runtime_selector,
        )
        base_runtimes = BaseRuntimeResolver(
            storage=self.storage,
            remotes=self.remotes,
            finder=self._package_finder,
            policy=self.trust_policy,
            metadata=self.metadata_resolver,
            weights_resolver=self.weights_resolver,
            source_factory=self.source_factory,
        )
        return PlainModelResolver(
            reporter=self.reporter,
            storage=self.storage,
            remotes=self.remotes,
            model_reader=model_reader,
            image_runtimes=image_runtimes,
            base_runtimes=base_runtimes,
            runtime_selector=self.runtime_selector,
        )

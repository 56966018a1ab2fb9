"""Executes the copies of an `InstallPlan`. It does not change which version is installed."""

from ttmodel.errors import Error
from ttmodel.events import Reporter, StepEvent
from ttmodel.packages.weights_planner import format_inferred_weights_warning
from ttmodel.transfer.checksums import matches_file
from ttmodel.transfer.local import LocalSource
from ttmodel.utils.os_errors import translate_os_errors
lazy from ttmodel.engine.client import ContainerEngine
lazy from ttmodel.manifest.version import PackageVersion
lazy from ttmodel.packages.destinations import PackageDestination, WeightsDestination
lazy from ttmodel.packages.images import EngineImageImporter
lazy from ttmodel.packages.planner import InstallPlan
lazy from ttmodel.settings import Settings
lazy from ttmodel.storage import LocalStorage
lazy from ttmodel.transfer.copy import copy_files
lazy from ttmodel.weights.xet import XetDownloader


class PackageDownloader:
    """Copies files into the store, the weights cache and the engine. The caller holds the package's lock."""

    def __init__(
        self,
        *,
        settings: Settings,
        storage: LocalStorage,
        engine: ContainerEngine,
        reporter: Reporter,
        image_importer: EngineImageImporter,
    ) -> None:
        self._settings = settings
        self._storage = storage
        self._engine = engine
        self._reporter = reporter
        self._image_importer = image_importer

    def download(self, plan: InstallPlan, *, use_xet: bool) -> str:
        """Fetch the blobs and declared weights of `plan`, load the image, and return its id in the engine."""
        version = plan.package.version
        sources = {version.manifest_file: LocalSource({}), **plan.sources}
        return copy_files(
            sources, self.create_destination(version, plan.image_id, use_xet=use_xet), self._reporter.emit
        )

    def download_inferred_weights(self, plan: InstallPlan, *, use_xet: bool) -> None:
        """Fetch the inferred weights of `plan`. Each repo is a separate copy, whose failure is only a warning."""
        version = plan.package.version
        for pin, sources in plan.inferred_sources.items():
            try:
                with translate_os_errors():
                    copy_files(sources, self._create_weights_destination(version, use_xet=use_xet), self._reporter.emit)
            except Error as error:
                self._reporter.emit(StepEvent("weights", "fail", f"Weights {pin.repo_id}"))
                self._reporter.warn(format_inferred_weights_warning(version, pin, error))

    def copy_image_from_engine(self, plan: InstallPlan) -> InstallPlan:
        """Store the blobs of a plain model's image that only the engine has, and return `plan` with that image."""
        if not plan.image_id:
            return plan
        return plan.with_version(self._image_importer.copy_to_store(plan.package.version, plan.image_id))

    def discard_corrupt_blobs(self, version: PackageVersion) -> bool:
        """Hash the stored blobs of `version`, remove the corrupt ones, and return whether any is corrupt or missing."""
        layout = self._storage.layout
        corrupt_blobs = [blob for blob in version.blobs if not matches_file(layout.get_blob_path(blob), blob)]
        for blob in corrupt_blobs:
            layout.get_blob_path(blob).unlink(missing_ok=True)
        return bool(corrupt_blobs)

    def create_destination(
        self, version: PackageVersion, image_id: str | None, *, use_xet: bool = False
    ) -> PackageDestination:
        """Return this machine as the destination of one copy of `version`."""
        return PackageDestination(
            version,
            image_id,
            storage=self._storage,
            engine=self._engine,
            reporter=self._reporter,
            weights_destination=self._create_weights_destination(version, use_xet=use_xet),
        )

    def _create_weights_destination(self, version: PackageVersion, *, use_xet: bool) -> WeightsDestination:
        xet = XetDownloader(self._settings, use_xet)
        return WeightsDestination(version, storage=self._storage, reporter=self._reporter, xet=xet)

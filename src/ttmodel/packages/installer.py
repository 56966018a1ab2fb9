"""Installs a version: makes a plan, acquires the package's lock, copies what is missing, and changes the index last."""

import threading
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager

from ttmodel.engine.client import EngineApiError
from ttmodel.packages.local_files import LocalFiles
from ttmodel.packages.local_package import InstallOptions, LocalPackage
from ttmodel.utils.locking import acquire_lock
lazy from ttmodel.events import Reporter
lazy from ttmodel.manifest.file import File
lazy from ttmodel.oci.archive import CorruptBlobError
lazy from ttmodel.packages.activator import VersionActivator
lazy from ttmodel.packages.candidates import ResolvedPackage
lazy from ttmodel.packages.downloader import PackageDownloader
lazy from ttmodel.packages.hashing import FileHasher
lazy from ttmodel.packages.metadata import MetadataResolver
lazy from ttmodel.packages.planner import InstallPlan, InstallPlanner
lazy from ttmodel.storage import LocalStorage
lazy from ttmodel.store.index import InstalledPackage
lazy from ttmodel.store.temporary import TemporaryFiles


class Installer:
    """Brings a resolved package onto this machine, and decides when it becomes the current version."""

    def __init__(
        self,
        *,
        storage: LocalStorage,
        reporter: Reporter,
        temporary_files: TemporaryFiles,
        metadata_resolver: MetadataResolver,
        planner: InstallPlanner,
        hasher: FileHasher,
        downloader: PackageDownloader,
        activator: VersionActivator,
    ) -> None:
        self._storage = storage
        self._reporter = reporter
        self._temporary_files = temporary_files
        self._metadata_resolver = metadata_resolver
        self._planner = planner
        self._hasher = hasher
        self._downloader = downloader
        self._activator = activator

    def plan(self, package: ResolvedPackage, options: InstallOptions) -> InstallPlan:
        """Return what `install` would fetch, and the errors that would stop it. This changes nothing."""
        with self._reporter.scope(package.version.id):
            return self._planner.plan(package, options)

    def install(self, package: ResolvedPackage, options: InstallOptions) -> LocalPackage:
        """Fetch what is missing, and make `package` the current version.

        The index changes last, so the version that was installed can still be served if this is interrupted.
        """
        with self._reporter.scope(package.version.id):
            plan = self._prepare_plan(package, options)
            return self._execute_plan(plan, options, activate=True)

    @contextmanager
    def fetch(self, package: ResolvedPackage, options: InstallOptions) -> Iterator[LocalPackage]:
        """Fetch what is missing, and leave the current version as it is.

        A lease protects the files from `rm` and `cache prune` until the block ends. Call `activate` inside the block.
        """
        with ExitStack() as lease:
            with self._reporter.scope(package.version.id):
                plan = self._prepare_plan(package, options)
                lease.enter_context(self._storage.index.acquire_lease(plan.package.version))
                local_package = self._execute_plan(plan, options, activate=False)
            yield local_package

    def activate(self, package: LocalPackage) -> None:
        """Make a fetched version the current one, unless it already is."""
        version = package.version
        with self._lock_package(version.id):
            installed = self._storage.index.get_if_valid(version.id)
            if not installed or installed.current != version:
                self._activator.commit(package, None, activate=True)

    def rollback(self, package_id: str) -> InstalledPackage:
        """Make the previous version current without a network, and return the package's new entry.

        The two versions are swapped, so a second rollback undoes the first.
        """
        with self._reporter.scope(package_id):
            self._temporary_files.remove_abandoned()
            with self._lock_package(package_id, lambda: self._reporter.info(f"Waiting for a pull of {package_id}")):
                return self._activator.restore_previous(package_id)

    def _prepare_plan(self, package: ResolvedPackage, options: InstallOptions) -> InstallPlan:
        """Return a plan without errors, after discarding the corrupt weights that it can replace."""
        self._temporary_files.remove_abandoned()
        plan = self._create_valid_plan(self._metadata_resolver.add_details(package), options)
        if options.weights:
            plan = self._discard_corrupt_weights(plan, options)
        elif plan.package.version.policy_enforced and not options.require_all_blobs:
            # Under a trust policy, the server sees only the files that have been hashed.
            self._hasher.find_corrupt_weights(plan.package.version)
        if options.report_warnings:
            for warning in plan.warnings:
                self._reporter.warn(warning)
        return plan

    def _discard_corrupt_weights(self, plan: InstallPlan, options: InstallOptions) -> InstallPlan:
        version = plan.package.version
        corrupt_files = self._hasher.find_corrupt_weights(version)
        if not corrupt_files:
            return plan
        for file in corrupt_files:
            self._reporter.warn(f"{version.get_file_label(file)} in the cache does not match its checksum")
        # This raises if declared weights cannot be fetched now, and the corrupt files then stay.
        self._create_valid_plan(plan.package, options, corrupt_files)
        local_files = LocalFiles(self._storage, version)
        for file in corrupt_files:
            local_files.discard(file)
        return self._create_valid_plan(plan.package, options)

    def _create_valid_plan(
        self, package: ResolvedPackage, options: InstallOptions, corrupt_files: Collection[File] = ()
    ) -> InstallPlan:
        plan = self._planner.plan(package, options, corrupt_files)
        plan.raise_first_error()
        return plan

    def _execute_plan(self, plan: InstallPlan, options: InstallOptions, *, activate: bool) -> LocalPackage:
        version = plan.package.version
        needs_engine_copy = options.require_all_blobs and bool(version.plain) and not version.image
        if plan.image_id and not needs_engine_copy and self._is_up_to_date(plan, options):
            return LocalPackage(version, plan.image_id)
        has_waited = threading.Event()

        def on_wait() -> None:
            has_waited.set()
            self._reporter.info(f"Waiting for another pull of {version.id}")

        with self._lock_package(version.id, on_wait):
            self._storage.index.start_pull(version)
            if has_waited.is_set() or self._has_lost_blobs(plan):
                plan = self._create_valid_plan(plan.package, options)
            if needs_engine_copy:
                plan = self._downloader.copy_image_from_engine(plan)
            self._downloader.download_inferred_weights(plan, use_xet=options.xet)
            try:
                return self._download_and_commit(plan, options, activate=activate)
            except EngineApiError, CorruptBlobError:
                if not self._downloader.discard_corrupt_blobs(plan.package.version):
                    raise
                self._reporter.warn("A stored blob of the image was corrupt; fetching it again")
                plan = self._create_valid_plan(plan.package, options)
                return self._download_and_commit(plan, options, activate=activate)

    def _download_and_commit(self, plan: InstallPlan, options: InstallOptions, *, activate: bool) -> LocalPackage:
        image_id = self._downloader.download(plan, use_xet=options.xet)
        local_package = LocalPackage(plan.package.version, image_id)
        return self._activator.commit(local_package, plan.package.installed_version, activate=activate)

    def _is_up_to_date(self, plan: InstallPlan, options: InstallOptions) -> bool:
        """Return whether `plan` has nothing to fetch and nothing to record."""
        version = plan.package.version
        if plan.sources or plan.inferred_sources or version != plan.package.installed_version:
            return False
        # A pull that was killed just after it changed the index still has to be cleaned up.
        return not (options.require_all_blobs and self._storage.index.needs_repair(version))

    def _has_lost_blobs(self, plan: InstallPlan) -> bool:
        """Return whether a prune has removed blobs that `plan` relies on, which it may until the pull is recorded."""
        if plan.image_id:
            return False
        stored_blobs = [blob for blob in plan.package.version.blobs if blob not in plan.sources]
        return not all(self._storage.layout.get_blob_path(blob).exists() for blob in stored_blobs)

    def _lock_package(
        self, package_id: str, on_wait: Callable[[], None] = lambda: None
    ) -> AbstractContextManager[None]:
        return acquire_lock(self._storage.layout.get_lock_path(package_id.lower()), on_wait)

"""`pull` and `rollback` of one package."""

from ttmodel.launch.changes import list_changes
from ttmodel.launch.scheduling import find_incompatibility
from ttmodel.packages.local_files import LocalFiles
from ttmodel.packages.local_package import InstallOptions
from ttmodel.packages.results import PullResult
from ttmodel.packages.runtime_options import DEFAULT_RUNTIME_OPTIONS, RuntimeOptions
from ttmodel.utils.formatting import format_list, format_size
lazy from ttmodel.engine.client import ContainerEngine
lazy from ttmodel.engine.servers import ServerRepository
lazy from ttmodel.events import Reporter
lazy from ttmodel.host.inspector import HostInspector
lazy from ttmodel.manifest.version import PackageVersion
lazy from ttmodel.packages.candidates import ResolvedPackage
lazy from ttmodel.packages.installer import Installer
lazy from ttmodel.packages.lookup import PackageLookup
lazy from ttmodel.packages.metadata import MetadataResolver
lazy from ttmodel.packages.mounts import MountManager
lazy from ttmodel.packages.protocols import CachePrefetcher, CommandHints
lazy from ttmodel.packages.resolver import Resolver
lazy from ttmodel.packages.runtime_selection import RuntimeSelector
lazy from ttmodel.packages.targets import Target
lazy from ttmodel.storage import LocalStorage


class PullReporter:
    """Compares a pulled version with this host, and with the version that it replaces."""

    def __init__(
        self,
        *,
        storage: LocalStorage,
        host: HostInspector,
        reporter: Reporter,
        runtime_selector: RuntimeSelector,
        metadata_resolver: MetadataResolver,
    ) -> None:
        self._storage = storage
        self._host = host
        self._reporter = reporter
        self._runtime_selector = runtime_selector
        self._metadata_resolver = metadata_resolver

    def warn_of_hardware(self, version: PackageVersion) -> None:
        """Warn if this host cannot serve `version`, or gets a CPU image only because a device node is missing."""
        incompatibility = find_incompatibility(version.manifest, self._host.info)
        if incompatibility:
            self._reporter.warn(f"{incompatibility}. Pulling anyway")
            return
        error = self._runtime_selector.find_missing_node_error(version)
        if error:
            fix = "Run `tt-model doctor`, and pull again when the device is there"
            self._reporter.warn(f"{error.cause}, so this is the image for the CPU. {fix}")

    def summarize_pull(
        self, version: PackageVersion, previous_version: PackageVersion | None, *, with_weights: bool
    ) -> PullResult:
        """Return the result of a pull that replaced `previous_version`, and warn of weights that it left out."""
        if previous_version:
            if not with_weights:
                warn_of_omitted_weights(self._storage, self._reporter, previous_version, version)
            previous_version, version = self._metadata_resolver.add_source_digests_for_comparison(
                previous_version, version
            )
        return create_pull_result(self._storage, version, previous_version)


class PackagePuller:
    """Installs or updates a package, together with its published compile caches."""

    def __init__(
        self,
        *,
        storage: LocalStorage,
        engine: ContainerEngine,
        reporter: Reporter,
        resolver: Resolver,
        installer: Installer,
        mounts: MountManager,
        cache_prefetcher: CachePrefetcher,
        pull_reporter: PullReporter,
    ) -> None:
        self._storage = storage
        self._engine = engine
        self._reporter = reporter
        self._resolver = resolver
        self._installer = installer
        self._mounts = mounts
        self._cache_prefetcher = cache_prefetcher
        self._pull_reporter = pull_reporter

    def pull(
        self,
        target: Target | None,
        *,
        with_weights: bool = False,
        xet: bool = False,
        runtime: RuntimeOptions = DEFAULT_RUNTIME_OPTIONS,
    ) -> PullResult:
        """Install the newest version of `target`. A starter is built first."""
        self._engine.connect()
        with self._resolver.prepare(target, refresh=True, runtime=runtime) as package:
            return self.pull_resolved(package, with_weights=with_weights, xet=xet)

    def pull_resolved(self, package: ResolvedPackage, *, with_weights: bool, xet: bool) -> PullResult:
        """Install `package`. With `with_weights`, also fetch the published compile caches that fit this host."""
        with self._reporter.scope(package.version.id):
            installed = self._storage.index.get_if_valid(package.version.id)
            previous_version = installed.current if installed else None
            self._pull_reporter.warn_of_hardware(package.version)
            version = self._installer.install(package, InstallOptions(weights=with_weights, xet=xet)).version
            if with_weights and self._cache_prefetcher.fetch_for_host(version, package.origin):
                self._mounts.prepare_all(version)
            return self._pull_reporter.summarize_pull(version, previous_version, with_weights=with_weights)


class PackageRestorer:
    """Restores the previous version of a package."""

    def __init__(
        self,
        *,
        storage: LocalStorage,
        reporter: Reporter,
        lookup: PackageLookup,
        installer: Installer,
        servers: ServerRepository,
        hints: CommandHints,
    ) -> None:
        self._storage = storage
        self._reporter = reporter
        self._lookup = lookup
        self._installer = installer
        self._servers = servers
        self._hints = hints

    def rollback(self, target: Target | None) -> PullResult:
        """Roll `target` back, and tell the user how to replace its running servers, which are not affected."""
        package_id = self._lookup.get_installed(target).current.id
        installed = self._installer.rollback(package_id)
        with self._reporter.scope(package_id):
            for server in self._servers.list_user_servers(package_id=package_id):
                if server.is_active:
                    command = self._hints.format_update_command(server)
                    self._reporter.info(f"A running server is not affected. Replace it with `{command}`")
        return create_pull_result(self._storage, installed.current, installed.previous)


def create_pull_result(
    storage: LocalStorage, version: PackageVersion, previous_version: PackageVersion | None
) -> PullResult:
    """Return the result of making `version` current in place of `previous_version`."""
    changes = list_changes(previous_version, version) if previous_version else []
    is_same_revision = previous_version is not None and previous_version.revision == version.revision
    return PullResult(
        id=version.id,
        revision=version.revision,
        pin=version.pin,
        image=version.tag,
        weights=LocalFiles(storage, version).get_weights_state(),
        changes=changes,
        profiles=tuple(profile.name for profile in version.manifest.profiles),
        release_tag=version.release.tag if version.release else None,
        is_new=previous_version is None,
        is_unchanged=is_same_revision and not changes,
    )


def warn_of_omitted_weights(
    storage: LocalStorage, reporter: Reporter, old_version: PackageVersion, new_version: PackageVersion
) -> None:
    """Warn if an update without weights ends this machine's ability to serve the package offline."""
    if LocalFiles(storage, old_version).get_weights_state() != "present":
        return
    old_inferred_commits = {(pin.cache_directory_name, pin.commit) for pin in old_version.inferred_weights}
    new_inferred_pins = [
        pin
        for pin in new_version.inferred_weights
        if (pin.cache_directory_name, pin.commit) not in old_inferred_commits
    ]
    pins = [*new_version.weights, *new_inferred_pins]
    unlisted_pins = [pin for pin in pins if pin.files is None and storage.weights.find_missing_without_listing(pin)]
    local_files = LocalFiles(storage, new_version)
    missing_bytes = {pin: local_files.count_missing_bytes(map(pin.to_package_file, pin.files or ())) for pin in pins}
    omitted_pins = [pin for pin in pins if missing_bytes[pin] or pin in unlisted_pins]
    if not omitted_pins:
        return
    missing_size = format_size(sum(missing_bytes.values()))
    total_size = format_size(sum(pin.size for pin in omitted_pins))
    if unlisted_pins:
        amount = "size unknown"
    elif missing_size == total_size:
        amount = total_size
    else:
        amount = f"{missing_size} of {total_size}"
    reporter.warn(
        "This pull replaces a version whose weights are on this machine, and leaves out the new weights "
        f"{format_list(pin.repo_id for pin in omitted_pins)} ({amount}). "
        "Pull with --with-weights to fetch them now, or the next `serve` will need the Hub"
    )

"""Puts the files of a server in place before its container is created."""

from contextlib import ExitStack

from ttmodel.compile_cache.manager import CompileCacheManager
from ttmodel.errors import TrustPolicyError
from ttmodel.events import Reporter
from ttmodel.host.inspector import HostInspector
from ttmodel.launch.host_info import HostInfo
from ttmodel.launch.spec import ServerSpec
from ttmodel.launch.vendors import check_driver
from ttmodel.manifest.version import PackageVersion
from ttmodel.packages.candidates import ResolvedPackage
from ttmodel.packages.hashing import FileHasher
from ttmodel.packages.installer import Installer
from ttmodel.packages.local_package import InstallOptions, LocalPackage
from ttmodel.packages.mounts import MountManager
from ttmodel.packages.resolver import Resolver
from ttmodel.servers.launcher import warn_if_open
from ttmodel.servers.start_request import StartRequest
from ttmodel.settings import Settings


def check_driver_version(host_info: HostInfo, version: PackageVersion, spec: ServerSpec) -> None:
    """Raise an error if the host's driver is outside the range that `version` supports, unless `spec.force` is set."""
    if not spec.force:
        check_driver(host_info, version.manifest.arch, version.manifest.extensions)


class ServerPreparer:
    """Fetches a server's image and weights, and prepares its compile cache and mounts."""

    def __init__(
        self,
        *,
        resolver: Resolver,
        installer: Installer,
        hasher: FileHasher,
        compile_caches: CompileCacheManager,
        mounts: MountManager,
        host: HostInspector,
        settings: Settings,
        reporter: Reporter,
    ) -> None:
        self._resolver = resolver
        self._installer = installer
        self._hasher = hasher
        self._compile_caches = compile_caches
        self._mounts = mounts
        self._host = host
        self._settings = settings
        self._reporter = reporter

    def fetch(self, package: ResolvedPackage, spec: ServerSpec, leases: ExitStack | None = None) -> LocalPackage:
        """Fetch what the server of `package` lacks, and install the version.

        With `leases`, the version is not installed, and its files are kept until `leases` closes.
        """
        self._hasher.discard_corrupt_side_files(package.version)
        options = InstallOptions(weights=spec.weights, require_all_blobs=False)
        if leases is None:
            return self._installer.install(package, options)
        return leases.enter_context(self._installer.fetch(package, options))

    def fetch_again(self, version: PackageVersion, spec: ServerSpec, leases: ExitStack) -> LocalPackage:
        """Apply the current trust policy to a `version` that was fetched before, and fetch what it lacks by now."""
        return self.fetch(self._resolver.resolve_installed(version), spec, leases)

    def prepare(self, request: StartRequest) -> None:
        """Do everything that can fail without a container, so that no server is stopped for a start that must fail."""
        version = request.version
        spec = request.spec
        if request.options.reuse_cache:
            self._compile_caches.reuse_previous(version, request.profile)
        stack_name = spec.stack.name if spec.stack else None
        cache = self._compile_caches.prepare(
            version, request.profile, allow_published=spec.published_cache, stack_name=stack_name
        )
        self._mounts.prepare(version, request.profile)
        self._compile_caches.warn_if_space_is_low(version, cache)
        warn_if_open(self._reporter, self._settings, spec, version)

    def prepare_after_wait(self, request: StartRequest) -> str:
        """Check the host and the files again, and return the id of the image.

        During a wait no container uses the image or the weights, so another user's `rm` may have removed them.
        """
        version = request.version
        self._host.refresh()
        check_driver_version(self._host.info, version, request.spec)
        with ExitStack() as leases:
            package = self.fetch_again(version, request.spec, leases)
        if package.version.policy_enforced != version.policy_enforced:
            cause = f"The trust policy for {version.id} has changed in the meantime"
            raise TrustPolicyError(cause, "Run the command again.")
        self._mounts.prepare(version, request.profile)
        return package.image_id

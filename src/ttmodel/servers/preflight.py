"""The checks that `serve` and `restart` make before they download or stop anything."""

from ttmodel.engine.servers import ServerInstance
from ttmodel.host.inspector import HostInspector
from ttmodel.launch.scheduling import choose_profile
from ttmodel.launch.spec import ServerSpec, StartOptions
from ttmodel.manifest.profiles import Profile
from ttmodel.manifest.version import PackageVersion
from ttmodel.servers.allocator import DeviceAllocator, ResourceRequest
from ttmodel.servers.preparation import check_driver_version
from ttmodel.servers.specs import check_spec, check_spec_against_manifest, get_startup_timeout
from ttmodel.settings import Settings
lazy from ttmodel.packages.runtime_selection import RuntimeSelector


class PreflightChecker:
    """Checks a server's settings against its package and this host. It changes nothing."""

    def __init__(
        self, *, allocator: DeviceAllocator, runtime_selector: RuntimeSelector, host: HostInspector, settings: Settings
    ) -> None:
        self._allocator = allocator
        self._runtime_selector = runtime_selector
        self._host = host
        self._settings = settings

    def check_options(self, spec: ServerSpec, options: StartOptions) -> None:
        """Run the checks that do not depend on the package."""
        check_spec(spec, self._settings)
        get_startup_timeout(options.timeout, self._settings)

    def check_settings(self, version: PackageVersion, spec: ServerSpec) -> None:
        """Check that the server of `version` accepts the key, the arguments and the variables of `spec`."""
        check_spec_against_manifest(spec, version.manifest, self._settings)

    def check_cpu_fallback(self, version: PackageVersion, spec: ServerSpec, image: str | None) -> None:
        """Raise an error if a plain model would run on the CPU only because this host's accelerator is unusable."""
        self._runtime_selector.check_cpu_fallback(version, spec.profile, image)

    def choose_profile(self, version: PackageVersion, spec: ServerSpec) -> tuple[Profile, str | None]:
        """Return the profile to serve, with the reason if it is not the requested or the default one."""
        return choose_profile(version.manifest, self._host.info, spec.profile, spec.device_ids)

    def check_resources(
        self,
        version: PackageVersion,
        profile: Profile,
        spec: ServerSpec,
        options: StartOptions,
        old_server: ServerInstance | None = None,
    ) -> None:
        """Check the driver, and that the devices and the port are free or are those of `old_server`."""
        check_driver_version(self._host.info, version, spec)
        self._allocator.check_available(ResourceRequest.from_spec(version, profile, spec, old_server), options)

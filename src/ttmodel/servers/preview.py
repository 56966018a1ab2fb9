"""`serve --print`: creates the launch that `serve` would run. It fetches only metadata, and changes nothing."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from ttmodel.engine.client import ContainerEngine, EngineConnectionError
from ttmodel.engine.servers import ServerInstance, ServerRepository, collect_ports, filter_reserving
from ttmodel.errors import DeviceBusyError, Error, suppress_and_log
from ttmodel.events import Reporter
from ttmodel.host.inspector import HostInspector
from ttmodel.host.ports import find_free_port
from ttmodel.launch.host_info import DeviceNode
from ttmodel.launch.launch import Launch
from ttmodel.launch.scheduling import choose_nodes, choose_profile
from ttmodel.launch.spec import ServerSpec
from ttmodel.launch.vendors import EngineCapabilities, make_placeholder_nodes
from ttmodel.manifest.profiles import Profile
from ttmodel.manifest.version import PackageVersion
from ttmodel.packages.resolver import Resolver
from ttmodel.packages.runtime_options import DEFAULT_RUNTIME_OPTIONS, RuntimeOptions
from ttmodel.packages.runtime_selection import RuntimeSelector
from ttmodel.packages.targets import Target
from ttmodel.servers.history import ServerHistory
from ttmodel.servers.launcher import LaunchFactory, warn_if_open
from ttmodel.servers.occupancy import OccupancyInspector
from ttmodel.servers.specs import check_spec, check_spec_against_manifest, get_listen_address
from ttmodel.servers.start_request import get_container_name
from ttmodel.settings import Settings


@dataclass(frozen=True)
class LaunchPreview:
    """A launch, and the name of the engine's command-line program that runs it."""

    launch: Launch
    program: str


@dataclass(frozen=True)
class PlacementPreview:
    """Where a server would run."""

    profile: Profile
    nodes: tuple[DeviceNode, ...]
    port: int
    runtime: EngineCapabilities


class PlacementPreviewer:
    """Chooses a profile, devices and a port as `serve` would, but only warns of what would make `serve` fail."""

    def __init__(
        self,
        *,
        engine: ContainerEngine,
        repository: ServerRepository,
        occupancy: OccupancyInspector,
        host: HostInspector,
        reporter: Reporter,
    ) -> None:
        self._engine = engine
        self._repository = repository
        self._occupancy = occupancy
        self._host = host
        self._reporter = reporter

    def preview(self, version: PackageVersion, spec: ServerSpec) -> PlacementPreview:
        """Return the placement of a server. It works without an engine, and on a host without the hardware."""
        runtime, instances = self._observe_engine()
        profile = self._choose_profile(version, spec)
        is_compatible = profile is not None
        if profile is None:
            profile = version.manifest.get_profile(spec.profile)
        # The printed command replaces any server with the same name, so it uses that server's devices and port.
        container_name = get_container_name(version, profile, spec)
        existing = next((instance for instance in instances if instance.name == container_name), None)
        device_ids = spec.device_ids
        if not device_ids and existing and existing.is_active:
            device_ids = existing.get_device_ids(self._host.info)
        arch = version.manifest.arch
        if is_compatible:
            others = filter_reserving(instance for instance in instances if instance is not existing)
            nodes = self._choose_nodes(arch, profile, others, device_ids)
        else:
            nodes = make_placeholder_nodes(self._host.info, arch, device_ids or range(profile.chips))
        port = spec.port
        if not port and existing:
            port = min(existing.reserved_ports, default=None)
        if not port:
            port = find_free_port(get_listen_address(spec), collect_ports(instances))
        return PlacementPreview(profile, nodes, port, runtime)

    def _observe_engine(self) -> tuple[EngineCapabilities, list[ServerInstance]]:
        with suppress_and_log(EngineConnectionError):
            return self._engine.runtime, self._repository.list_live_or_managed()
        return EngineCapabilities(), []

    def _choose_profile(self, version: PackageVersion, spec: ServerSpec) -> Profile | None:
        try:
            profile, reason = choose_profile(version.manifest, self._host.info, spec.profile, spec.device_ids)
        except Error as error:
            self._reporter.warn(f"{error.cause}. This command is for a host that has the required hardware")
            return None
        if reason:
            self._reporter.info(reason)
        return profile

    def _choose_nodes(
        self, arch: str, profile: Profile, others: Sequence[ServerInstance], device_ids: Sequence[int] | None
    ) -> tuple[DeviceNode, ...]:
        host_info = self._host.info
        device_users = self._occupancy.list_device_users(host_info, arch, others)
        try:
            return choose_nodes(host_info, arch, profile.chips, device_users, device_ids)
        except DeviceBusyError as error:
            self._reporter.warn(f"{error.cause}: {'; '.join(error.evidence)}")
            return choose_nodes(host_info, arch, profile.chips, (), device_ids)


class LaunchPreviewer:
    """Takes a target to a launch, for `serve --print` and the exports for this host."""

    def __init__(
        self,
        *,
        resolver: Resolver,
        runtime_selector: RuntimeSelector,
        history: ServerHistory,
        placement_previewer: PlacementPreviewer,
        launch_factory: LaunchFactory,
        settings: Settings,
        reporter: Reporter,
    ) -> None:
        self._resolver = resolver
        self._runtime_selector = runtime_selector
        self._history = history
        self._placement_previewer = placement_previewer
        self._launch_factory = launch_factory
        self._settings = settings
        self._reporter = reporter

    def preview(
        self,
        target: Target | None,
        spec: ServerSpec,
        *,
        refresh: bool = False,
        runtime: RuntimeOptions = DEFAULT_RUNTIME_OPTIONS,
        remember: bool = False,
    ) -> LaunchPreview:
        """Return the launch of the server of `target`. With `remember`, it inherits from an exited server."""
        check_spec(spec, self._settings)
        package = self._resolver.resolve(target, refresh=refresh, runtime=replace(runtime, profile=spec.profile))
        with self._reporter.scope(package.version.id):
            if remember:
                with suppress_and_log(EngineConnectionError):
                    spec = self._history.inherit_settings(package.version, spec)
            check_spec_against_manifest(spec, package.version.manifest, self._settings)
            self._runtime_selector.warn_of_cpu_fallback(package.version, spec.profile, runtime.image)
            version = self._resolver.resolve_launch_metadata(package).version
            installed_version = package.installed_version
            if installed_version and installed_version.policy_enforced != version.policy_enforced:
                fix = f"Run `tt-model pull {version.id} --with-weights` to create them, and then run this again"
                self._reporter.warn(f"The trust policy has changed, and with it the server's directories. {fix}")
            warn_if_open(self._reporter, self._settings, spec, version)
            placement = self._placement_previewer.preview(version, spec)
            launch = self._launch_factory.create_launch(
                version,
                placement.profile,
                spec,
                image=version.tag,
                runtime=placement.runtime,
                nodes=placement.nodes,
                port=placement.port,
            )
        return LaunchPreview(launch, placement.runtime.name)

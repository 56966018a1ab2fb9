"""`restart`: replaces a server and keeps its settings. If the new one fails, the old one is started again."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace

from ttmodel.engine.servers import ServerInstance, ServerRepository
from ttmodel.errors import ConflictError, Error, ServerStateError, suppress_and_log
from ttmodel.events import Reporter
from ttmodel.host.inspector import HostInspector
from ttmodel.launch.changes import list_changes
from ttmodel.launch.spec import ServerSpec, StartOptions
from ttmodel.manifest.model import Manifest
from ttmodel.manifest.profiles import Profile
from ttmodel.manifest.version import PackageVersion
from ttmodel.packages.local_package import LocalPackage
from ttmodel.packages.lookup import PackageLookup
from ttmodel.packages.resolver import Resolver
from ttmodel.packages.runtime_options import RuntimeOptions
from ttmodel.packages.targets import Target
from ttmodel.servers.hints import HintFormatter
from ttmodel.servers.history import ServerHistory
from ttmodel.servers.manager import ServerManager
from ttmodel.servers.preflight import PreflightChecker
from ttmodel.servers.preparation import ServerPreparer
from ttmodel.servers.selection import ServerSelector
from ttmodel.servers.start_request import StartRequest, get_container_name
from ttmodel.servers.updates import UpdateActivator
from ttmodel.servers.versions import ServerVersions, get_spec_for_manifest
from ttmodel.storage import LocalStorage
from ttmodel.store.server_locks import get_restart_lock_path
from ttmodel.utils.locking import try_acquire_lock


class RestartPlanner:
    """Selects the server to restart, and derives its new settings. It changes nothing."""

    def __init__(
        self,
        *,
        repository: ServerRepository,
        selector: ServerSelector,
        lookup: PackageLookup,
        preflight: PreflightChecker,
        versions: ServerVersions,
        hints: HintFormatter,
        host: HostInspector,
    ) -> None:
        self._repository = repository
        self._selector = selector
        self._lookup = lookup
        self._preflight = preflight
        self._versions = versions
        self._hints = hints
        self._host = host

    def select_server(self, target: Target | None, changes: ServerSpec, options: StartOptions) -> ServerInstance:
        """Check `changes`, and return the one server that they and `target` refer to.

        The profile of `changes` is the new one, unless it tells several servers apart.
        """
        self._preflight.check_options(changes, options)
        target = self._lookup.get_recipe_package(target)
        servers = self._selector.select(target, None, changes.name)
        if not servers:
            description = f" of {target}" if target else ""
            if changes.name:
                description += f" named {changes.name}"
            fix = "Start one with `tt-model serve`, or see `tt-model ps`."
            raise ServerStateError(f"You have no server{description} to restart", fix)
        if all(server.stack_name for server in servers):
            servers[0].check_not_in_stack()
        servers = [server for server in servers if not server.stack_name]
        servers = _prefer_servers(servers, lambda server: server.instance_name == changes.name)
        servers = _prefer_servers(servers, lambda server: server.profile == changes.profile)
        server = self._hints.require_single_server(servers, "restart")
        if not server.has_spec:
            stop_command = self._hints.format_stop_command(server)
            raise ServerStateError(
                "An earlier program started this server, and did not record its settings",
                f"Run `{stop_command}`, and serve it again with its options. After that, `restart` works.",
            )
        return server

    def get_default_target(self, server: ServerInstance) -> Target:
        """Return the target that a restart of `server` resolves if the user has named none."""
        return self._lookup.get_update_target(server.package_id)

    def merge_settings(
        self, old_server: ServerInstance, manifest: Manifest, changes: ServerSpec, *, clear_args: bool
    ) -> ServerSpec:
        """Return the settings of `old_server` with `changes`. A profile of another size does not keep its devices."""
        old_spec = get_spec_for_manifest(old_server, manifest, self._host.info)
        if changes.profile and old_spec.device_ids:
            chip_counts = {profile.name: profile.chips for profile in manifest.profiles}
            if manifest.get_profile(changes.profile).chips != chip_counts.get(str(old_spec.profile)):
                old_spec = replace(old_spec, device_ids=None)
        return old_spec.merge(changes, clear_args=clear_args)

    def check_replacement(
        self, old_server: ServerInstance, version: PackageVersion, spec: ServerSpec, options: StartOptions
    ) -> Profile:
        """Check that a server with `spec` can replace `old_server`, and return its profile."""
        self._preflight.check_settings(version, spec)
        profile, _ = self._preflight.choose_profile(version, spec)
        other_server = self._repository.find(get_container_name(version, profile, spec))
        if other_server and other_server.is_user_server and other_server.is_active and other_server.id != old_server.id:
            raise ConflictError(
                f"A server with the profile {profile.name} is already running",
                f"Stop it with `{self._hints.format_stop_command(other_server)}`, or choose another profile.",
            )
        self._preflight.check_resources(version, profile, spec, options, old_server)
        return profile

    def list_version_changes(self, old_server: ServerInstance, version: PackageVersion) -> list[str]:
        """Return how `version` differs from the one that `old_server` runs, if that is still on record."""
        with suppress_and_log(Error):
            return list_changes(self._versions.get_version(old_server), version)
        return []


class ServerRestarter:
    """Takes a server to new settings or a new version."""

    def __init__(
        self,
        *,
        planner: RestartPlanner,
        resolver: Resolver,
        history: ServerHistory,
        preparer: ServerPreparer,
        manager: ServerManager,
        updates: UpdateActivator,
        storage: LocalStorage,
        reporter: Reporter,
    ) -> None:
        self._planner = planner
        self._resolver = resolver
        self._history = history
        self._preparer = preparer
        self._manager = manager
        self._updates = updates
        self._storage = storage
        self._reporter = reporter

    def restart(
        self,
        target: Target | None,
        changes: ServerSpec,
        options: StartOptions,
        runtime: RuntimeOptions,
        *,
        clear_args: bool = False,
        on_start: Callable[[ServerInstance], None] | None = None,
    ) -> ServerInstance:
        """Replace the server of `target` with one that has `changes`, and return the new one.

        The old server runs until the files of the new one are here. A new version is installed only once its server
        has been ready, which after `options.detach` or an interrupt is left to a later command. `on_start` receives
        each container that this call starts, even if its startup then fails or is interrupted.
        """
        old_server = self._planner.select_server(target, changes, options)
        self._manager.remove_abandoned_containers()
        self._updates.activate_ready_updates()
        with self._reporter.scope(old_server.package_id), self._lock_server(old_server), ExitStack() as leases:
            failed_servers, old_server = self._history.list_failed_replacements(old_server)
            for failed_server in failed_servers:
                self._manager.discard_replacement(failed_server, old_server)
            target = target or self._planner.get_default_target(old_server)
            package = leases.enter_context(
                self._resolver.prepare_for_serving(
                    target, profile=changes.profile, refresh=options.refresh, runtime=runtime
                )
            )
            spec = self._planner.merge_settings(old_server, package.version.manifest, changes, clear_args=clear_args)
            profile = self._planner.check_replacement(old_server, package.version, spec, options)
            local_package = self._preparer.fetch(package, spec, leases)
            for change in self._planner.list_version_changes(old_server, local_package.version):
                self._reporter.info(f"Changed {change}")
            request = StartRequest(local_package.version, local_package.image_id, profile, spec, options)
            if package.version != package.installed_version:
                return self._replace_and_activate(old_server, request, on_start)
            self._updates.cancel(old_server)
            return self._manager.replace(old_server, request, on_start=on_start)

    @contextmanager
    def _lock_server(self, server: ServerInstance) -> Iterator[None]:
        lock = try_acquire_lock(get_restart_lock_path(self._storage.layout, server.package_id, server.instance_name))
        if not lock:
            cause = f"A server of {server.package_id} is already being restarted"
            raise ConflictError(cause, "Wait for that command to end.")
        with lock:
            yield

    def _replace_and_activate(
        self, old_server: ServerInstance, request: StartRequest, on_start: Callable[[ServerInstance], None] | None
    ) -> ServerInstance:
        self._updates.defer(old_server, request.version)
        try:
            new_server = self._manager.replace(old_server, request, on_start=on_start)
        except Error:
            self._updates.cancel(old_server)
            raise
        if request.options.detach:
            self._reporter.info("The new version is installed once a command such as `tt-model ps` sees it ready")
        else:
            self._updates.activate(LocalPackage(request.version, request.image_id), old_server)
        return new_server


def _prefer_servers(servers: list[ServerInstance], is_match: Callable[[ServerInstance], bool]) -> list[ServerInstance]:
    """Return the `servers` that match, or all of them if none does."""
    matches = list(filter(is_match, servers))
    return matches or servers

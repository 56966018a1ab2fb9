"""`serve`: pulls a package if necessary, starts its server, and waits until the server is ready."""

from collections.abc import Callable
from dataclasses import dataclass

from ttmodel.engine.servers import ServerInstance
from ttmodel.events import Reporter
from ttmodel.launch.spec import ServerSpec, StartOptions
from ttmodel.manifest.profiles import Profile
from ttmodel.manifest.version import PackageVersion
from ttmodel.packages.candidates import ResolvedPackage
from ttmodel.packages.resolver import Resolver
from ttmodel.packages.runtime_options import DEFAULT_RUNTIME_OPTIONS, RuntimeOptions
from ttmodel.packages.targets import Target
from ttmodel.servers.history import ServerHistory
from ttmodel.servers.manager import DEFAULT_START_OPTIONS, ServerManager
from ttmodel.servers.preflight import PreflightChecker
from ttmodel.servers.preparation import ServerPreparer
from ttmodel.servers.reuse import RunningServerMatcher, ServerReuser
from ttmodel.servers.start_request import StartRequest, StartResult
from ttmodel.servers.updates import UpdateActivator


@dataclass(frozen=True)
class _ServerPlan:
    spec: ServerSpec
    """The requested settings, with those that are inherited from an exited server."""
    profile: Profile
    running_server: ServerInstance | None


class ServerOperations:
    """Takes a target to a ready server."""

    def __init__(
        self,
        *,
        resolver: Resolver,
        preflight: PreflightChecker,
        history: ServerHistory,
        matcher: RunningServerMatcher,
        reuser: ServerReuser,
        preparer: ServerPreparer,
        manager: ServerManager,
        updates: UpdateActivator,
        reporter: Reporter,
    ) -> None:
        self._resolver = resolver
        self._preflight = preflight
        self._history = history
        self._matcher = matcher
        self._reuser = reuser
        self._preparer = preparer
        self._manager = manager
        self._updates = updates
        self._reporter = reporter

    def serve(
        self,
        target: Target | None,
        spec: ServerSpec,
        options: StartOptions = DEFAULT_START_OPTIONS,
        runtime: RuntimeOptions = DEFAULT_RUNTIME_OPTIONS,
        *,
        on_start: Callable[[ServerInstance], None] | None = None,
    ) -> StartResult:
        """Install `target` if necessary, and return its server once that is ready, unless `options.detach` is set.

        A running server with the requested settings is reused. `on_start` receives each container that this call
        starts, even if its startup then fails.
        """
        self._preflight.check_options(spec, options)
        self._updates.activate_ready_updates()
        with (
            self._resolver.prepare_for_serving(
                target, profile=spec.profile, refresh=options.refresh, runtime=runtime
            ) as package,
            self._reporter.scope(package.version.id),
        ):
            plan = self._plan_server(package, spec, options, runtime)
            if plan.running_server and package.installed_version:
                return self._reuse_server(plan.running_server, package.version, plan.spec, options)
            local_package = self._preparer.fetch(package, plan.spec)
        version = local_package.version
        server = plan.running_server
        if not server:
            request = StartRequest(version, local_package.image_id, plan.profile, plan.spec, options)
            result = self._manager.start(request, on_start=on_start)
            if result.is_new:
                return result
            server = result.server
        return self._reuse_server(server, version, plan.spec, options)

    def _plan_server(
        self, package: ResolvedPackage, requested_spec: ServerSpec, options: StartOptions, runtime: RuntimeOptions
    ) -> _ServerPlan:
        """Make every check that can precede the download."""
        version = package.version
        self._matcher.wait_for_restart(version, requested_spec, options.timeout)
        spec = self._history.inherit_settings(version, requested_spec)
        self._preflight.check_settings(version, spec)
        self._manager.remove_abandoned_containers()
        running_server = self._matcher.find_server(version, spec.name, requested_spec.profile)
        if version.manifest.extensions.plain and not running_server:
            self._preflight.check_cpu_fallback(version, spec, runtime.image)
        profile, reason = self._preflight.choose_profile(version, spec)
        if not running_server:
            if reason:
                self._reporter.info(reason)
            self._preflight.check_resources(version, profile, spec, options)
        return _ServerPlan(spec, profile, running_server)

    def _reuse_server(
        self, server: ServerInstance, version: PackageVersion, spec: ServerSpec, options: StartOptions
    ) -> StartResult:
        with self._reporter.scope(version.id):
            self._reuser.reuse(server, version, spec, options)
        return StartResult(server, is_new=False)

"""The one service that starts, replaces, resumes and stops servers, for `serve`, `restart`, `up` and the supervisor.

It sequences its parts, which nothing else may use: `starter`, `waiter`, `finalizer` and `stopper`.
"""

import threading
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass, replace

from ttmodel.engine.client import PortBindingError
from ttmodel.engine.servers import ServerInstance, ServerRepository
from ttmodel.errors import ConflictError, Error, ServerStateError, StartupError, suppress_and_log
from ttmodel.events import Reporter
from ttmodel.launch.spec import StartOptions
from ttmodel.launch.workload import GRACE_SECONDS
from ttmodel.servers.finalizer import StartupFinalizer
from ttmodel.servers.records import find_compile_cache, get_server_records
from ttmodel.servers.start_request import Reservation, StartRequest, StartResult
from ttmodel.servers.stopper import ServerStopper, StopResult
from ttmodel.servers.traffic import TrafficControl
from ttmodel.storage import LocalStorage
from ttmodel.store.caches import get_compile_cache
from ttmodel.store.server_records import ServerRecordStore
lazy from ttmodel.servers.cache_trials import CacheTrialTracker, PublishedCacheError
lazy from ttmodel.servers.recovery import RecoveryPlanner
lazy from ttmodel.servers.starter import ServerStarter
lazy from ttmodel.servers.startup import StartupFailedError
lazy from ttmodel.servers.waiter import StartupWaiter

DEFAULT_START_OPTIONS: StartOptions = StartOptions()
_SERVE_FIX = "Start it with `tt-model serve`."


@dataclass(frozen=True)
class _RollbackMessages:
    """The wording of a rollback, which differs between a standalone server and a replica."""

    noun: str
    warning: str
    resumed: str
    not_resumed: str


_SERVER_MESSAGES = _RollbackMessages(
    noun="server",
    warning="The new server failed, so the old version and settings are being restored",
    resumed="The old server is running again.",
    not_resumed="The old server had exited, and is left as it was.",
)
_REPLICA_MESSAGES = _RollbackMessages(
    noun="replica",
    warning="The startup failed, so the old replica is being restored",
    resumed="The old replica is serving again.",
    not_resumed="",  # The supervisor starts it again.
)


@dataclass
class _Startup:
    """The inputs and the progress of one call that starts a server."""

    request: StartRequest
    reservation: Reservation | None = None
    traffic: TrafficControl | None = None
    old_server: ServerInstance | None = None
    """The standalone server that `replace` has stopped. Its container is kept until the new one is ready."""
    on_start: Callable[[ServerInstance], None] | None = None
    is_prepared: bool = False
    container_id: str | None = None
    """The container that the current attempt has started."""
    superseded_server: ServerInstance | None = None
    """The stopped server whose restart policy that attempt has disabled."""


class ServerManager:
    """Starts, replaces, resumes and stops servers. It is thread-safe.

    The collaborators that only starting needs come from `get_` functions, so that `ps` and `stop` do not import them.
    """

    def __init__(
        self,
        *,
        repository: ServerRepository,
        stopper: ServerStopper,
        finalizer: StartupFinalizer,
        get_starter: Callable[[], ServerStarter],
        get_waiter: Callable[[], StartupWaiter],
        get_cache_trials: Callable[[], CacheTrialTracker],
        get_recovery_planner: Callable[[], RecoveryPlanner],
        storage: LocalStorage,
        reporter: Reporter,
    ) -> None:
        self._repository = repository
        self._stopper = stopper
        self._finalizer = finalizer
        self._get_starter = get_starter
        self._get_waiter = get_waiter
        self._get_cache_trials = get_cache_trials
        self._get_recovery_planner = get_recovery_planner
        self._storage = storage
        self._reporter = reporter

    def start(
        self,
        request: StartRequest,
        *,
        reservation: Reservation | None = None,
        traffic: TrafficControl | None = None,
        on_start: Callable[[ServerInstance], None] | None = None,
    ) -> StartResult:
        """Start a server and wait until it is ready. If one with its name is running, return that without waiting.

        A startup that fails from a published compile cache is retried once from cold. The container of a failed server
        is kept for its log, but that of a replica is removed. `on_start` receives each container that this call starts.
        """
        startup = _Startup(request, reservation, traffic, on_start=on_start)
        with self._reporter.scope(request.version.id):
            try:
                result = self._run_startup(startup)
            except Error:
                self._clean_up_failure(startup)
                raise
            if traffic:
                traffic.route(result.server.name)
                traffic.wait_until_routed(result.server.name)
        return result

    def replace(
        self,
        old_server: ServerInstance,
        request: StartRequest,
        *,
        reservation: Reservation | None = None,
        traffic: TrafficControl | None = None,
        in_place: bool = True,
        on_start: Callable[[ServerInstance], None] | None = None,
    ) -> ServerInstance:
        """Replace `old_server` with a new server, and return that once it is ready.

        The old container is removed last. If the new server fails, the old one is started again exactly as it was, and
        the `fix` of the error says how that ended. Without `reservation`, the devices and ports of both servers are
        reserved meanwhile. A replica that is not replaced `in_place` serves until the new one does.
        """
        with self._reporter.scope(request.version.id), ExitStack() as exit_stack:
            if traffic and not in_place:
                new_server = self.start(request, reservation=reservation, traffic=traffic, on_start=on_start).server
                self.remove_replica(old_server, traffic)
                return new_server
            self._get_starter().prepare(request)
            startup = _Startup(request, reservation, traffic, on_start=on_start, is_prepared=True)
            if not traffic:
                old_server = self._require_server(old_server)
                startup.old_server = old_server
            if not reservation:
                startup.reservation = exit_stack.enter_context(self._get_starter().reserve(request, old_server))
            new_server = self._replace_in_place(old_server, startup)
            if traffic:
                traffic.route(new_server.name)
                self._remove_stopped_replica(old_server, traffic)
                traffic.wait_until_routed(new_server.name)
            return new_server

    def resume(self, server: ServerInstance, *, cancel_event: threading.Event | None = None) -> ServerInstance:
        """Start the stopped `server` again with its version and settings, and do not wait until it is ready.

        It gets a new container if its own was removed, has lost its port, predates the trust policy, or has failed
        from a published compile cache. In that last case the new one starts cold.
        """
        planner = self._get_recovery_planner()
        stopped_server = self._repository.find(server.id)
        # An earlier call may have renamed the container, and then failed to start its replacement.
        if stopped_server and stopped_server.name == server.name and planner.can_reuse_container(stopped_server):
            with suppress_and_log(PortBindingError):
                return self._stopper.undo_stop(stopped_server)
        old_server = stopped_server or server
        with ExitStack() as leases:
            request = planner.create_request(old_server, leases)
            starter = self._get_starter()
            starter.prepare(request)
            return starter.start(request, replaced_server=old_server, cancel_event=cancel_event).server

    def complete_startup(self, server: ServerInstance, traffic: TrafficControl) -> None:
        """Wait for a replica that an interrupted `up` has started, and route it. A replica that fails is removed."""
        log_hint = self._format_saved_log_hint(server.name)
        waiter = self._get_waiter()
        try:
            with self._storage.translate_os_errors():
                try:
                    waiter.wait_until_ready(server, DEFAULT_START_OPTIONS, log_hint=log_hint)
                except StartupFailedError as error:
                    cache = find_compile_cache(self._storage.layout, server)
                    if not (error.server and cache and cache.is_unverified):
                        raise
                    self._warn_of_cold_retry(error)
                    waiter.wait_until_ready(self.resume(server), DEFAULT_START_OPTIONS, log_hint=log_hint)
        except Error:
            self._discard_replica(server.name, traffic)
            raise
        traffic.route(server.name)

    def wait_until_ready(self, server: ServerInstance, options: StartOptions = DEFAULT_START_OPTIONS) -> None:
        """Wait until the running `server` is ready, and finalize its startup.

        Raises `StartupError`. A server that cannot become ready is stopped, but one that times out keeps running.
        """
        self._get_waiter().wait_until_ready(server, options)

    def attach(self, server: ServerInstance, options: StartOptions) -> None:
        """Report a `server` that another command has started, and wait for it unless `options.detach` is set."""
        self._get_waiter().attach(server, options)

    def finalize_startup(self, server: ServerInstance) -> None:
        """Record that `server` is ready, remove the servers that it replaces, and install its pending update.

        Any command that sees a ready server calls this, because the one that started it may not have waited.
        """
        self._finalizer.finalize(server)

    def finalize_if_ready(self, server: ServerInstance) -> bool:
        """Return whether `server` is ready, and finalize its startup if it is."""
        return self._finalizer.finalize_if_ready(server)

    def update_cache_state(self, server: ServerInstance) -> None:
        """Mark the compile cache of `server` as warm if it is ready, or was ready before it exited."""
        self._finalizer.update_cache_state(server)

    def stop(self, server: ServerInstance, *, grace_seconds: int = GRACE_SECONDS, remove: bool) -> StopResult:
        """Stop `server`, and reset its boards if it had to be killed. `remove` also forgets its log and settings."""
        result = self._stopper.stop(server, grace_seconds)
        if remove:
            self._stopper.remove(server)
        return result

    def stop_servers(
        self, servers: Sequence[ServerInstance], *, grace_seconds: int = GRACE_SECONDS
    ) -> list[StopResult]:
        """Stop `servers` concurrently, and remove them."""
        self.remove_abandoned_containers()
        return self._stopper.stop_and_remove_all(servers, grace_seconds)

    def discard_replacement(self, failed_server: ServerInstance, old_server: ServerInstance) -> None:
        """Remove a server that has failed to replace `old_server`. Its log becomes the previous log of that one."""
        self._stopper.discard(failed_server.id, old_server.canonical_name)

    def remove_replica(self, server: ServerInstance, traffic: TrafficControl) -> None:
        """Let the requests of the replica `server` finish, and then stop and remove it."""
        self._stop_replica(server, traffic)
        self._remove_stopped_replica(server, traffic)

    def remove_abandoned_containers(self) -> None:
        """Remove the reservation and reset containers of the user's commands that were killed."""
        self._stopper.remove_abandoned()

    # Starting

    def _run_startup(self, startup: _Startup) -> StartResult:
        try:
            return self._attempt_startup(startup)
        except PublishedCacheError as error:
            self._clean_up_failure(startup)
            self._warn_of_cold_retry(error)
        startup.is_prepared = False
        return self._attempt_startup(startup)

    def _attempt_startup(self, startup: _Startup) -> StartResult:
        request = startup.request
        cache = get_compile_cache(self._storage.layout, request.version, request.profile)
        cache_trials = self._get_cache_trials()
        with self._storage.translate_os_errors(), ExitStack() as lease:
            lease.enter_context(self._lease_version(startup))
            if not startup.is_prepared:
                self._get_starter().prepare(request)
            with cache_trials.track_startup(cache) as trial:
                server, cache_state = self._start_container(startup)
                lease.close()
                if cache_state is None and not startup.traffic:
                    return StartResult(server, is_new=False)
                try:
                    log_hint = self._get_log_hint(startup)
                    self._get_waiter().attach(server, request.options, log_hint=log_hint, cache_state=cache_state)
                except StartupError as error:
                    failure = error
                else:
                    return StartResult(server, is_new=cache_state is not None)
            if not cache_trials.record_failure(cache, trial, server):
                raise failure
        fix = f"It started from a published compile cache, so the next attempt starts cold. {failure.fix}"
        raise PublishedCacheError(failure.cause, fix, failure.evidence) from failure

    def _lease_version(self, startup: _Startup) -> AbstractContextManager[None]:
        """Keep the version's files until a container uses them. A caller with a reservation has leased them."""
        if startup.reservation:
            return nullcontext()
        return self._storage.index.acquire_lease(startup.request.version)

    def _start_container(self, startup: _Startup) -> tuple[ServerInstance, str | None]:
        """Return the running server, and the state of its compile cache if this call has started it."""
        old_server = startup.old_server
        if old_server:
            self._require_server(old_server)
        if startup.traffic:
            startup.traffic.register(startup.request.container_name)
        started = self._get_starter().start(
            startup.request, reservation=startup.reservation, replaced_server=old_server
        )
        if started.cache_state is None:
            if old_server:
                cause = "Another command has started the server in the meantime"
                raise ConflictError(cause, "Run this again to change that server.")
            return started.server, None
        if old_server:
            self._check_not_stopped(old_server, started.server)
        startup.container_id = started.server.id
        startup.superseded_server = started.replaced_server
        if startup.on_start:
            startup.on_start(started.server)
        return started.server, started.cache_state

    def _require_server(self, server: ServerInstance) -> ServerInstance:
        """Return a new snapshot of `server`, or raise `ServerStateError` if a `stop` has removed it."""
        current_server = self._repository.find(server.id)
        if not current_server:
            raise _create_stopped_error(server)
        return current_server

    def _check_not_stopped(self, old_server: ServerInstance, new_server: ServerInstance) -> None:
        """A `stop` that has removed `old_server` while `new_server` was being created must not be undone."""
        if self._repository.find(old_server.id):
            return
        if get_server_records(self._storage.layout, new_server).read_readiness(new_server.id):
            return  # Another command has finalized the startup, and so removed the old server.
        self.stop(new_server, remove=True)
        raise _create_stopped_error(old_server)

    def _get_log_hint(self, startup: _Startup) -> str | None:
        if startup.traffic:
            return self._format_saved_log_hint(startup.request.container_name)
        if startup.old_server:
            return self._get_waiter().format_previous_log_hint(startup.old_server)
        return None

    def _format_saved_log_hint(self, container_name: str) -> str:
        records = ServerRecordStore.from_container_name(self._storage.layout, container_name)
        return f"The full log is in {records.previous_log}"

    def _warn_of_cold_retry(self, error: Error) -> None:
        reason = "It started from the published compile cache, so it is tried again from cold"
        self._reporter.warn(f"{error.cause}. {reason}")

    def _clean_up_failure(self, startup: _Startup) -> None:
        """Undo what the latest attempt of `startup` has left. It may be called again."""
        if startup.traffic:
            self._discard_replica(startup.request.container_name, startup.traffic)
        elif startup.container_id and startup.old_server:
            self._stopper.discard(startup.container_id, startup.old_server.canonical_name)
        elif startup.container_id:
            self._stopper.release_failed_server(startup.container_id, startup.superseded_server)
        startup.container_id = None

    # Replacing and rolling back

    def _replace_in_place(self, old_server: ServerInstance, startup: _Startup) -> ServerInstance:
        was_active = old_server.is_active
        if startup.traffic:
            was_active = self._stop_replica(old_server, startup.traffic)
            # The supervisor may have recreated the replica since the caller listed it.
            old_server = self._repository.find(old_server.name) or old_server
            if startup.reservation:
                # A stopped replica still reserves its devices, which its replacement must be allowed to use.
                container_ids = startup.reservation.container_ids | {old_server.id}
                startup.reservation = replace(startup.reservation, container_ids=container_ids)
        try:
            if not startup.traffic:
                self._stopper.stop(old_server)
                self._stopper.save_log(old_server, startup.request.container_name)
            return self._run_startup(startup).server
        except KeyboardInterrupt:
            if not self._is_replacement_running(old_server, startup):
                self._roll_back_without_waiting(old_server, startup)
            raise
        except (Error, OSError) as failure:
            error = failure if isinstance(failure, Error) else self._storage.permissions.convert_os_error(failure)
            try:
                outcome = self._roll_back(old_server, startup, was_active=was_active)
            except KeyboardInterrupt:
                self._roll_back_without_waiting(old_server, startup)
                raise
            raise _prepend_to_fix(error, outcome + self._get_installed_version_hint(startup)) from None

    def _roll_back(self, old_server: ServerInstance, startup: _Startup, *, was_active: bool) -> str:
        """Discard the new server, start `old_server` again if it was running, and return a sentence on the outcome."""
        traffic = startup.traffic
        messages = _REPLICA_MESSAGES if traffic else _SERVER_MESSAGES
        try:
            try:
                self._clean_up_failure(startup)
                if not self._repository.find(old_server.id):
                    return f"The old {messages.noun} is gone."
                self._stopper.restore_container(old_server)
                if not was_active:
                    return messages.not_resumed
                resumed_server = self._stopper.undo_stop(old_server)
                self._reporter.warn(messages.warning)
            finally:
                if traffic:
                    traffic.route(old_server.name)
            if traffic:
                traffic.wait_until_routed(old_server.name)
            else:
                # --timeout is for the new server. It must not make the rollback fail too.
                self.wait_until_ready(resumed_server, StartOptions(follow=startup.request.options.follow))
        except Error as error:
            return f"The old {messages.noun} did not start either. {error.cause}."
        return messages.resumed

    def _is_replacement_running(self, old_server: ServerInstance, startup: _Startup) -> bool:
        """After an interrupt, a new server that is running continues to start, as after --detach."""
        with suppress_and_log(Error):
            server = self._repository.find(startup.request.container_name)
            return server is not None and server.is_active and server.replaced_id == old_server.id
        return False

    def _roll_back_without_waiting(self, old_server: ServerInstance, startup: _Startup) -> None:
        """Roll back after an interrupt, which may have come at any point of the replacement or of its rollback."""
        with suppress_and_log(Error):
            self._clean_up_failure(startup)
            current_server = self._repository.find(old_server.id)
            if not current_server:
                return
            if current_server.container.started == old_server.container.started:
                self._stopper.stop(current_server)  # The interrupted request to stop it may still be under way.
                self._stopper.restore_container(old_server)
                if old_server.is_active:
                    self._stopper.undo_stop(old_server)
            if old_server.is_active:
                self._reporter.info("The old server is starting again")

    def _get_installed_version_hint(self, startup: _Startup) -> str:
        """Return a sentence, after a space, if `pull` has installed the version that a restart has failed with."""
        version = startup.request.version
        if not startup.old_server or startup.old_server.runs_version(version):
            return ""
        with suppress_and_log(Error, OSError):
            installed = self._storage.index.get_if_valid(version.id)
            if installed and installed.current.content == version.content:
                return " The version that failed is the installed one, which `tt-model rollback` undoes."
        return ""

    # Replicas

    def _stop_replica(self, server: ServerInstance, traffic: TrafficControl) -> bool:
        """Let the replica's requests finish, and stop it. Returns whether it was running."""
        with traffic.drain(server.name):
            current_server = self._repository.find(server.name)
            if not current_server:
                return False
            self._stopper.stop(current_server)
        return current_server.is_active

    def _remove_stopped_replica(self, server: ServerInstance, traffic: TrafficControl) -> None:
        traffic.unregister(server.name)
        current_server = self._repository.find(server.name)
        if current_server:
            self._stopper.remove(current_server)

    def _discard_replica(self, container_name: str, traffic: TrafficControl) -> None:
        traffic.unregister(container_name)
        self._stopper.discard(container_name, container_name)


def _create_stopped_error(server: ServerInstance) -> ServerStateError:
    return ServerStateError(f"The server of {server.package_id} was stopped in the meantime", _SERVE_FIX)


def _prepend_to_fix(error: Error, text: str) -> Error:
    """Return `error` itself, so that it keeps its class and its traceback."""
    error.fix = f"{text} {error.fix}".strip()
    error.args = (error.cause, error.fix, error.evidence)
    return error

"""Watches one replica from a thread of the gateway, and restarts it when it has exited or stopped responding."""

import logging
import threading
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Protocol

from ttmodel.engine.servers import ServerInstance, ServerRepository
from ttmodel.errors import Error, StartupError, suppress_and_log
from ttmodel.gateway.routes import Replica
from ttmodel.host import processes
from ttmodel.servers.manager import ServerManager
from ttmodel.servers.readiness import ReadinessChecker, create_server_client
from ttmodel.stacks.recovery import ReplicaRecovery
from ttmodel.store.stacks import ReplicaStatus
from ttmodel.transfer.network import Network
from ttmodel.utils.formatting import format_duration

LIVENESS_POLL_SECONDS = 0.1
STARTUP_POLL_SECONDS = 0.25
PROBE_INTERVAL_SECONDS = 1.0
INSPECTION_INTERVAL_SECONDS = 10
"""The container of a ready replica is inspected this often, provided that its process is visible on the host."""
STABLE_SECONDS = 10
"""A replica that has been ready for this long is not in a crash loop."""
MAX_BACKOFF_SECONDS = 300
_MAX_BACKOFF_EXPONENT = 16
_CRASH_LOOP_FAILURE_COUNT = 3

logger = logging.getLogger(__name__)


class SupervisionPolicy(Protocol):
    """The decisions that depend on the state of the whole stack. Each `name` is the name of a container."""

    @property
    def unhealthy_after(self) -> float:
        """The number of seconds for which a replica may fail its health check before it is restarted."""

    def is_supervised(self, name: str) -> bool:
        """Return whether this gateway may stop and restart the replica."""

    def lock_replica(self, name: str) -> AbstractContextManager[bool]:
        """Exclude `up` and `down` from the replica, and yield whether it is still supervised."""

    def count_restart(self, name: str) -> None:
        """Record a restart of the replica in the metrics."""


@dataclass
class RestartBackoff:
    """Exponential backoff between the restarts of one replica."""

    failure_count: int = 0
    next_attempt_time: float = 0.0

    def record_failure(self, now: float) -> int:
        """Schedule the next attempt from the monotonic time `now`, and return the delay in seconds."""
        delay = 0
        if self.failure_count > 0:
            delay = min(2 ** min(self.failure_count - 1, _MAX_BACKOFF_EXPONENT), MAX_BACKOFF_SECONDS)
        self.failure_count += 1
        self.next_attempt_time = now + delay
        return delay

    def reset(self) -> None:
        """Allow an immediate attempt."""
        self.failure_count = 0
        self.next_attempt_time = 0.0


@dataclass
class _ContainerRun:
    """One run of the replica's container, from a start to its exit. Times are monotonic."""

    server: ServerInstance
    was_ready: bool
    had_exited: bool = False
    """Whether it had already exited when it was first seen. That does not count as a failed startup."""
    inspection_time: float = field(default_factory=time.monotonic)
    last_response_time: float = field(default_factory=time.monotonic)
    ready_time: float | None = None
    model_names: tuple[str, ...] = ()
    failure: str | None = None
    is_exit_recorded: bool = False
    needs_stop: bool = True

    def __post_init__(self) -> None:
        pid = self.server.container.pid
        self.is_process_visible = self.server.is_active and processes.is_in_container(pid, self.server.id)
        # The engine keeps the port until the container's process has exited, and /proc is faster than the engine.
        self.is_running: Callable[[], bool] = lambda: self.server.is_active
        if self.is_process_visible:
            self.is_running = partial(processes.is_running, pid)

    def matches_server(self, server: ServerInstance) -> bool:
        return self.server.id == server.id and self.server.container.started == server.container.started


class ReplicaSupervisor:
    """Polls one replica in a thread, and publishes its `route` and `status` for the gateway."""

    def __init__(
        self,
        name: str,
        status: ReplicaStatus,
        policy: SupervisionPolicy,
        *,
        servers: ServerRepository,
        readiness: ReadinessChecker,
        manager: ServerManager,
        recovery: ReplicaRecovery,
        network: Network,
    ) -> None:
        self.status = status
        self.route: Replica | None = None
        self.has_polled = False
        self._name = name
        self._policy = policy
        self._servers = servers
        self._readiness = readiness
        self._manager = manager
        self._recovery = recovery
        self._network = network
        self._run: _ContainerRun | None = None
        self._backoff = RestartBackoff()
        self._stop_event = threading.Event()
        self._last_problem = ""

    def start(self) -> None:
        """Start the thread that polls the replica."""
        threading.Thread(target=self._run_loop, daemon=True).start()

    def stop(self) -> None:
        """End the supervision. The replica keeps running."""
        self._stop_event.set()

    def reset_backoff(self) -> None:
        """Allow an immediate restart. A new `up` does not wait, because its user may have fixed the cause."""
        self._backoff.reset()

    @property
    def _display_name(self) -> str:
        return self._run.server.display_name if self._run else self._name

    def _run_loop(self) -> None:
        while not self._stop_event.is_set():
            try:
                self._poll_container()
                self._last_problem = ""
            except Exception as error:
                # While the engine does not respond, the replica keeps its route for as long as its process runs.
                self._log_problem_once(error)
                self._stop_event.wait(PROBE_INTERVAL_SECONDS)
            self.has_polled = True
            self._wait_for_next_poll()

    def _log_problem_once(self, error: Exception) -> None:
        problem = error.cause if isinstance(error, Error) else repr(error)
        if problem != self._last_problem:
            self._last_problem = problem
            logger.warning("%s cannot be checked: %s.", self._display_name, problem)
            if not isinstance(error, Error | OSError):
                # This is a separate record, because formatting a traceback can fail once the installation has moved.
                logger.warning("This is a bug in tt-model.", exc_info=error)

    def _wait_for_next_poll(self) -> None:
        route = self.route
        if not route or not route.ready:
            self._stop_event.wait(STARTUP_POLL_SECONDS)
            return
        deadline = time.monotonic() + PROBE_INTERVAL_SECONDS
        while not self._stop_event.wait(LIVENESS_POLL_SECONDS):
            if not route.is_running() or time.monotonic() >= deadline:
                return

    def _poll_container(self) -> None:
        if self._run and self._can_skip_inspection(self._run):
            self._check_health(self._run, self._run.server)
            return
        server = self._servers.find(self._name)
        if server and server.container.started:
            run = self._track_run(server)
            if server.is_active:
                self._check_health(run, server)
                return
        if self._run:
            self._publish_route(self._run, ready=False)
            self.has_polled = True
            if self._policy.is_supervised(self._name):
                self._restart(self._run, server)

    def _can_skip_inspection(self, run: _ContainerRun) -> bool:
        """A ready replica whose process still runs has not been restarted, so the engine has nothing new to report."""
        is_ready = self.route is not None and self.route.ready
        is_recent = time.monotonic() - run.inspection_time < INSPECTION_INTERVAL_SECONDS
        return is_ready and is_recent and run.is_process_visible and run.is_running()

    def _track_run(self, server: ServerInstance) -> _ContainerRun:
        if not self._run or not self._run.matches_server(server):
            self._run = _ContainerRun(server, self._readiness.was_ready(server), had_exited=not server.is_active)
            self._publish_route(self._run, ready=False)
        elif server.is_active:
            self._run.server = server
        self._run.inspection_time = time.monotonic()
        return self._run

    def _check_health(self, run: _ContainerRun, server: ServerInstance) -> None:
        is_ready = self._manager.finalize_if_ready(server)
        if not is_ready and run.ready_time:  # A busy server may miss one health check.
            is_ready = self._manager.finalize_if_ready(server)
        if is_ready:
            self._record_response(run, server)
            return
        self._publish_route(run, ready=False)
        self.has_polled = True
        if not self._policy.is_supervised(self._name):
            return
        idle_seconds = time.monotonic() - run.last_response_time
        if not run.was_ready:
            self._wait_for_startup(run, server)
        elif idle_seconds > self._policy.unhealthy_after:
            run.failure = f"it did not respond to its health check for {format_duration(idle_seconds)}"
        if run.failure:
            self._stop_failed_run(run)

    def _wait_for_startup(self, run: _ContainerRun, server: ServerInstance) -> None:
        try:
            self._manager.wait_until_ready(server)
        except StartupError as error:
            run.failure = error.cause
        else:
            self._record_response(run, server)

    def _stop_failed_run(self, run: _ContainerRun) -> None:
        with self._policy.lock_replica(self._name) as is_supervised:
            server = self._servers.find(run.server.id) if is_supervised else None
            if server and server.is_active:
                self._recovery.stop(server)
                run.needs_stop = False

    def _record_response(self, run: _ContainerRun, server: ServerInstance) -> None:
        if not run.ready_time:
            logger.info("%s is ready.", self._display_name)
        if not run.model_names:
            with suppress_and_log(Error):
                run.model_names = tuple(create_server_client(self._network, server).list_models())
        run.was_ready = True
        run.failure = None
        run.last_response_time = time.monotonic()
        if not run.ready_time:
            run.ready_time = run.last_response_time
        model_names = run.model_names or self.status.model_names
        self.status = replace(self.status, was_ready=True, model_names=model_names, looping=False)
        self._publish_route(run, ready=True)

    def _publish_route(self, run: _ContainerRun, *, ready: bool) -> None:
        endpoint = run.server.require_endpoint()
        self.route = Replica(self._name, endpoint, ready, self.status.model_names, run.server.api_key, run.is_running)

    def _restart(self, run: _ContainerRun, server: ServerInstance | None) -> None:
        """Start the replica again once its backoff has passed. `server` is None if its container was removed."""
        if self._recovery.check_replacements(run.server, self._policy.is_supervised):
            self._stop_event.wait(PROBE_INTERVAL_SECONDS)
            return
        if not run.is_exit_recorded:
            self._record_exit(run, server)
        with self._policy.lock_replica(self._name) as is_supervised:
            if not is_supervised:
                return
            if server and run.needs_stop:
                self._recovery.stop(server)
                run.needs_stop = False
            if time.monotonic() < self._backoff.next_attempt_time:
                return
            previous_server = server if server and server.container.started else run.server
            try:
                resumed_server = self._recovery.resume(previous_server, self._stop_event)
            except Error as error:
                self._record_failure(error.cause, is_startup_failure=True)
                return
        self._run = _ContainerRun(resumed_server, was_ready=False)
        self.status = replace(self.status, restarts=self.status.restarts + 1)
        self._policy.count_restart(self._name)

    def _record_exit(self, run: _ContainerRun, server: ServerInstance | None) -> None:
        run.is_exit_recorded = True
        reason = run.failure or self._recovery.get_exit_reason(server)
        if run.ready_time and time.monotonic() - run.ready_time > STABLE_SECONDS:
            self._backoff.reset()
        self._record_failure(reason, is_startup_failure=not run.was_ready and not run.had_exited)

    def _record_failure(self, reason: str, *, is_startup_failure: bool) -> None:
        delay = self._backoff.record_failure(time.monotonic())
        self.status = replace(
            self.status,
            failed_boots=self.status.failed_boots + int(is_startup_failure),
            looping=is_startup_failure or self._backoff.failure_count >= _CRASH_LOOP_FAILURE_COUNT,
            reason=reason,
        )
        schedule = f"in {format_duration(delay)}" if delay else "now"
        logger.warning("%s is down: %s. It is started again %s.", self._display_name, reason, schedule)

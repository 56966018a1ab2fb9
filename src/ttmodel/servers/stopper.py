"""Stops, restores and removes the existing containers of servers. This is a part of `ServerManager`."""

import time
from collections.abc import Collection, Sequence
from contextlib import closing
from dataclasses import dataclass

from ttmodel.engine import containers
from ttmodel.engine.client import ContainerEngine
from ttmodel.engine.containers import SIGKILL_EXIT_CODE, SIGTERM_EXIT_CODE
from ttmodel.engine.logs import LogStream
from ttmodel.engine.servers import ServerInstance, ServerRepository, exclude_replaced
from ttmodel.errors import Error, suppress_and_log
from ttmodel.events import Reporter, StepEvent
from ttmodel.launch.vllm import FORCED_KILL_PATTERN
from ttmodel.launch.workload import GRACE_SECONDS
from ttmodel.servers.device_reset import DeviceResetter
from ttmodel.servers.finalizer import StartupFinalizer
from ttmodel.servers.logs import LogReader
from ttmodel.servers.readiness import ReadinessChecker
from ttmodel.servers.records import get_server_records
from ttmodel.storage import LocalStorage
from ttmodel.store.server_locks import lock_devices
from ttmodel.store.server_records import ServerRecordStore
from ttmodel.utils.concurrency import map_concurrently
from ttmodel.utils.formatting import format_duration

FATAL_GRACE_SECONDS = 30
"""The time that a server that has failed gets to close its devices."""
MAX_SEARCHED_LINES = 1000
MAX_SEARCHED_LINE_LENGTH = 1000


@dataclass(frozen=True)
class StopResult:
    """A server that was stopped."""

    package: str
    container: str
    killed: bool
    """Whether the process that had its devices ended without closing them."""
    reset: tuple[int, ...]
    """The ids of the devices that were reset."""


def select_standalone_servers(servers: Sequence[ServerInstance], reporter: Reporter) -> list[ServerInstance]:
    """Return the `servers` outside stacks, and report the others. Raises `ServerStateError` if all are in stacks."""
    standalone_servers = [server for server in servers if not server.stack_name]
    if not standalone_servers:
        for server in servers:
            server.check_not_in_stack()
    for stack_name in sorted({server.stack_name for server in servers if server.stack_name}):
        reporter.info(f"The servers of the stack {stack_name} keep running. `tt-model down {stack_name}` stops them")
    return standalone_servers


class ServerStopper:
    """Gives a server time to close its devices, and resets them if it had to be killed."""

    def __init__(
        self,
        *,
        engine: ContainerEngine,
        repository: ServerRepository,
        readiness: ReadinessChecker,
        finalizer: StartupFinalizer,
        resetter: DeviceResetter,
        log_reader: LogReader,
        storage: LocalStorage,
        reporter: Reporter,
    ) -> None:
        self._engine = engine
        self._repository = repository
        self._readiness = readiness
        self._finalizer = finalizer
        self._resetter = resetter
        self._log_reader = log_reader
        self._storage = storage
        self._reporter = reporter

    def stop(self, server: ServerInstance, grace_seconds: int = GRACE_SECONDS) -> StopResult:
        """Stop the container of `server` and keep it, with its log."""
        is_killed = self._stop_container(server, grace_seconds, step_key="stop")
        return self._reset_if_killed(server, is_killed=is_killed)

    def stop_and_remove_all(self, servers: Sequence[ServerInstance], grace_seconds: int) -> list[StopResult]:
        """Stop and remove `servers`. All are stopped before any device is reset, because two may share a board."""

        def stop_container(server: ServerInstance) -> bool:
            step_key = f"stop {server.name}" if len(servers) > 1 else "stop"
            return self._stop_container(server, grace_seconds, step_key=step_key)

        results = []
        for server, is_killed in zip(servers, map_concurrently(stop_container, servers), strict=True):
            results.append(self._reset_if_killed(server, is_killed=is_killed))
            self.remove(server)
        return results

    def undo_stop(self, server: ServerInstance) -> ServerInstance:
        """Start the stopped container of `server` exactly as it was, unless something else has taken its devices."""
        with lock_devices(self._storage.layout):
            self._resetter.check_devices_idle(server)
            containers.start_container(self._engine, server.id)
        return self._repository.find(server.id) or server

    def restore_container(self, server: ServerInstance) -> None:
        """Give a replaced container the name and the restart policy that the snapshot `server` had."""
        with suppress_and_log(Error):  # The engine rejects this if the container has not been renamed.
            containers.rename_container(self._engine, server.id, server.canonical_name)
        if server.container.has_restart_policy:
            containers.set_restart_policy(self._engine, server.id, enabled=True)

    def release_failed_server(self, container_id: str, replaced_server: ServerInstance | None) -> None:
        """Move the restart policy from a server that has exited during its first startup back to `replaced_server`.

        A server that has never worked must not keep its chips, or be restarted after a reboot.
        """
        server = self._repository.find(container_id)
        if server and server.is_active:
            return
        if server and server.container.has_restart_policy:
            containers.set_restart_policy(self._engine, server.id, enabled=False)
        if replaced_server and replaced_server.container.has_restart_policy:
            containers.set_restart_policy(self._engine, replaced_server.id, enabled=True)

    def remove_abandoned(self) -> None:
        """Remove the reservation and reset containers of the user's commands that were killed."""
        self._resetter.remove_abandoned()

    def remove(self, server: ServerInstance) -> None:
        """Remove the stopped `server` with everything that remembers its settings."""
        for instance in (*reversed(self._repository.list_predecessors(server)), server):
            containers.remove_container(self._engine, instance.id)
            with suppress_and_log(Error, OSError):
                get_server_records(self._storage.layout, instance).remove()

    def save_log(self, server: ServerInstance, container_name: str) -> None:
        """Save the log of `server` as the previous log of the server named `container_name`."""
        self._log_reader.save_log(server, ServerRecordStore.from_container_name(self._storage.layout, container_name))

    def discard(self, id_or_name: str, log_name: str) -> None:
        """Stop and remove a container that has failed, and save its log under the container name `log_name`.

        The server that it replaces is kept, unless it is a replica, whose stack has its settings.
        """
        server = self._repository.find(id_or_name)
        if not server:
            return
        self.stop(server, FATAL_GRACE_SECONDS)
        self.save_log(server, log_name)
        predecessors = self._repository.list_predecessors(server) if server.stack_name else []
        for instance in (*reversed(predecessors), server):
            containers.remove_container(self._engine, instance.id)

    def stop_failed_startup(self, server: ServerInstance, reason: str) -> None:
        """Stop `server`, whose startup cannot succeed, unless it was once ready and has a restart policy."""
        has_restart_policy = server.container.has_restart_policy
        if has_restart_policy and self._readiness.was_ever_ready(server):
            return
        if server.is_active:
            self._reporter.warn(f"The startup cannot succeed: {reason}")
            with suppress_and_log(Error):
                self.stop(server, FATAL_GRACE_SECONDS)
        elif has_restart_policy:
            with suppress_and_log(Error):
                containers.stop_container(self._engine, server.container, FATAL_GRACE_SECONDS)

    def find_stopped_server(
        self, container_name: str, instances: Sequence[ServerInstance], ignored_ids: Collection[str]
    ) -> ServerInstance | None:
        """Return the user's stopped server among `instances` that a new one named `container_name` supersedes.

        A failed restart with another profile leaves the server of that name behind its successor.
        """
        for server in exclude_replaced([instance for instance in instances if instance.is_user_server]):
            if server.is_active or server.id in ignored_ids:
                continue
            lineage = (server, *self._repository.list_predecessors(server))
            if any(instance.canonical_name == container_name for instance in lineage):
                return server
        return None

    def supersede(self, server: ServerInstance, replaced_server: ServerInstance | None) -> ServerInstance | None:
        """Keep or remove the stopped `server`, and return the server that the new one replaces.

        That is `replaced_server` if there is one. Otherwise `server` is kept if it was ever ready, or if it alone has
        the API key, so that a failed start loses neither.
        """
        server.check_not_in_stack()
        predecessors = self._repository.list_predecessors(server)
        has_only_key = server.access_secrets and not any(predecessor.access_secrets for predecessor in predecessors)
        is_kept = not replaced_server and (has_only_key or self._readiness.was_ever_ready(server))
        self.stop(server)
        if server.container.started:
            self.save_log(server, server.canonical_name)
        if is_kept:
            return server
        predecessor = next(iter(self._repository.list_predecessors(server)), None)
        containers.remove_container(self._engine, server.id)
        return replaced_server or predecessor

    def _stop_container(self, server: ServerInstance, grace_seconds: int, *, step_key: str) -> bool:
        """Return whether the process that had the devices ended without closing them."""
        self._finalizer.finalize_before_stop(server)
        if not server.is_active:
            if server.container.has_restart_policy:
                containers.stop_container(self._engine, server.container, grace_seconds)
            return server.container.exit_code == SIGKILL_EXIT_CODE or self._has_logged_kill(server, server.log_start)
        label = f"Stop {server.display_name}"
        with self._reporter.scope(server.package_id):
            detail = f"it has {format_duration(grace_seconds)} to close its devices"
            self._reporter.emit(StepEvent(step_key, "start", label, detail))
            stop_time = time.time()
            containers.stop_container(self._engine, server.container, grace_seconds)
            kill_reason = self._get_kill_reason(server, stop_time)
            self._reporter.emit(StepEvent(step_key, "done", label, kill_reason))
        return bool(kill_reason)

    def _get_kill_reason(self, server: ServerInstance, stop_time: float) -> str:
        """Return why `server`, which was running until `stop_time`, did not close its devices, or an empty string."""
        stopped_server = self._repository.find(server.id) or server
        exit_code = stopped_server.container.exit_code
        if exit_code == SIGKILL_EXIT_CODE:
            return "it had to be killed"
        if self._has_logged_kill(server, stop_time - 1):
            return "vLLM's engine process had to be killed"
        if exit_code == SIGTERM_EXIT_CODE and not self._readiness.was_ready(server):
            return "it was still starting, and ended without closing its devices"
        return ""

    def _has_logged_kill(self, server: ServerInstance, since: float) -> bool:
        with (
            suppress_and_log(Error),
            closing(LogStream(self._engine, server.id, follow=False, since=since, tail=MAX_SEARCHED_LINES)) as log,
        ):
            return any(FORCED_KILL_PATTERN.search(line[:MAX_SEARCHED_LINE_LENGTH]) for line in log)
        return False

    def _reset_if_killed(self, server: ServerInstance, *, is_killed: bool) -> StopResult:
        device_ids: tuple[int, ...] = ()
        if is_killed:
            with self._reporter.scope(server.package_id):
                device_ids = self._resetter.reset_boards(server)
        return StopResult(server.package_id, server.name, is_killed, device_ids)

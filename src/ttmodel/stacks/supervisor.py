"""Applies a stack's state inside the gateway's process, and keeps the routes, the keys and the status current."""

import logging
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

from ttmodel.errors import Error, suppress_and_log
from ttmodel.gateway.app import Gateway
from ttmodel.gateway.routes import Replica
from ttmodel.host import liveness
from ttmodel.stacks.gateway_control import get_installation_id, wait_until
from ttmodel.stacks.replica_supervisor import ReplicaSupervisor, SupervisionPolicy
from ttmodel.store.stacks import GatewayStatus, ReplicaRole, ReplicaStatus, StackState, StackStateStore
from ttmodel.utils.locking import acquire_lock

POLL_INTERVAL_SECONDS = 0.05
KEYS_RELOAD_SECONDS = 1
FIRST_POLL_TIMEOUT_SECONDS = 10

type ReplicaSupervisorFactory = Callable[[str, ReplicaStatus, SupervisionPolicy], ReplicaSupervisor]

logger = logging.getLogger(__name__)


class StackSupervisor:
    """Runs a `ReplicaSupervisor` for each replica in the stack's state, and is their `SupervisionPolicy`."""

    def __init__(
        self,
        *,
        store: StackStateStore,
        state: StackState,
        gateway: Gateway,
        create_replica_supervisor: ReplicaSupervisorFactory,
    ) -> None:
        self._store = store
        self._state = state
        self._gateway = gateway
        self._create_replica_supervisor = create_replica_supervisor
        self._start_time = time.time()
        self._replica_supervisors: dict[str, ReplicaSupervisor] = {}
        self._routing_table: dict[str, list[Replica]] | None = None
        self._routed_names: set[str] = set()
        self._written_status: GatewayStatus | None = None
        self._state_file_id: tuple[int, int] | None = None
        self._keys_reload_time = 0.0
        self._is_active = False
        self._last_problem = ""

    def initialize_routes(self) -> None:
        """Fill the routes, without restarting any replica. Restart counts carry over from the previous gateway."""
        self._update_replica_supervisors(self._store.read_status())
        supervisors = self._replica_supervisors.values()
        wait_until(lambda: all(supervisor.has_polled for supervisor in supervisors), FIRST_POLL_TIMEOUT_SECONDS)
        self._update_keys()
        self._update_routes()

    def run(self, stop_event: threading.Event) -> None:
        """Supervise the stack until `stop_event` is set or the stack is no longer up."""
        self._is_active = True
        try:
            while not stop_event.is_set() and self._reload_state():
                self._update_replica_supervisors(GatewayStatus())
                self._update_keys()
                self._update_routes()
                self._write_status()
                time.sleep(POLL_INTERVAL_SECONDS)
        finally:
            self._is_active = False
            for supervisor in self._replica_supervisors.values():
                supervisor.stop()

    @property
    def unhealthy_after(self) -> float:
        """The number of seconds for which a replica may fail its health check before it is restarted."""
        return self._state.unhealthy_after

    def is_supervised(self, name: str) -> bool:
        """Return whether this gateway may stop and restart the replica `name`.

        The state is read again, because `up` and `down` write it before they acquire the replica's lock.
        """
        state: StackState | None = self._state
        with suppress_and_log(Error, OSError):
            state = self._store.read_state()
        if not self._is_active or state is None:
            return False
        supervisor = self._replica_supervisors.get(name)
        was_ready = supervisor is not None and supervisor.status.was_ready
        return _get_effective_role(state, name, was_ready=was_ready) == "serving"

    @contextmanager
    def lock_replica(self, name: str) -> Iterator[bool]:
        """Acquire the lock of the replica `name` if it is supervised, and yield whether it still is."""
        with ExitStack() as exit_stack:
            is_supervised = self.is_supervised(name)
            if is_supervised:
                exit_stack.enter_context(acquire_lock(self._store.get_replica_lock_path(name)))
            yield is_supervised and self.is_supervised(name)

    def count_restart(self, name: str) -> None:
        """Record a restart of the replica `name` in the metrics."""
        record = self._state.members.get(name)
        if record:
            self._gateway.metrics.count_restart(record.model)

    def _reload_state(self) -> bool:
        """Read the state file if it has changed, and return whether the stack is still up."""
        try:
            file_status = self._store.state_file.stat()
            file_id = (file_status.st_ino, file_status.st_mtime_ns)
            if file_id == self._state_file_id:
                return True
            state = self._store.read_state()
        except FileNotFoundError:
            return False
        except (Error, OSError) as error:
            self._log_problem_once(error)
            return True
        if not state:
            return False
        self._state_file_id = file_id
        # A state with another address is for the next gateway. If it has no keys, this gateway must not drop its own.
        if (state.address, state.port) == (self._state.address, self._state.port):
            self._apply_state(state)
        return True

    def _log_problem_once(self, error: Error | OSError) -> None:
        problem = error.cause if isinstance(error, Error) else str(error)
        if problem != self._last_problem:
            self._last_problem = problem
            logger.warning("%s. The gateway keeps its last state.", problem)

    def _apply_state(self, state: StackState) -> None:
        if state.command != self._state.command:
            for supervisor in self._replica_supervisors.values():
                supervisor.reset_backoff()
        self._state = state
        self._keys_reload_time = 0

    def _update_replica_supervisors(self, initial_status: GatewayStatus) -> None:
        names = self._state.members.keys()
        for name in self._replica_supervisors.keys() - names:
            self._replica_supervisors.pop(name).stop()
        for name in names - self._replica_supervisors.keys():
            supervisor = self._create_replica_supervisor(name, initial_status.get_replica_status(name), self)
            self._replica_supervisors[name] = supervisor
            supervisor.start()

    def _update_keys(self) -> None:
        if time.monotonic() < self._keys_reload_time:
            return
        self._keys_reload_time = time.monotonic() + KEYS_RELOAD_SECONDS
        state = self._state
        if state.key_digest:
            self._gateway.keys.load_digest(state.key_digest.hmac_sha256, state.key_digest.salt)
        else:
            self._gateway.keys.load(Path(state.keys) if state.keys else None)

    def _update_routes(self) -> None:
        state = self._state
        table: dict[str, list[Replica]] = {model_name: [] for model_name in state.models}
        for name, record in state.members.items():
            route = self._replica_supervisors[name].route
            if not route:
                continue
            if _get_effective_role(state, name, was_ready=False) != "leaving":
                table.setdefault(record.model, []).append(route)
            elif record.model in table:
                table[record.model].append(replace(route, ready=False))
        if table != self._routing_table:
            self._routing_table = table
            self._gateway.routes.update(table)
            self._routed_names = {route.name for routes in table.values() for route in routes if route.ready}

    def _write_status(self) -> None:
        state = self._state
        replica_statuses = {}
        for name, supervisor in self._replica_supervisors.items():
            replica_statuses[name] = replace(supervisor.status, ready=name in self._routed_names)
        draining_names = [
            name
            for name, record in state.members.items()
            if record.role == "leaving" and self._gateway.routes.count_in_flight(name)
        ]
        status = GatewayStatus(
            pid=os.getpid(),
            program=get_installation_id(),
            address=state.address,
            port=state.port,
            started=self._start_time,
            follows=(state.command, state.generation),
            members=replica_statuses,
            draining=tuple(draining_names),
        )
        if status != self._written_status:
            with suppress_and_log(OSError):
                self._store.write_status(status)
                self._written_status = status


def _get_effective_role(state: StackState, name: str, *, was_ready: bool) -> ReplicaRole | None:
    """After an interrupted `up`, a replica that it was draining serves again, and so does a new one that was ready."""
    record = state.members.get(name)
    if not record:
        return None
    can_serve = record.role == "leaving" or (record.role == "booting" and was_ready)
    if can_serve and not liveness.is_token_alive(state.command):
        return "serving"
    return record.role

"""Writes a stack's state during one `up`, and waits for the gateway to apply it."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import CancelledError
from dataclasses import replace

from ttmodel.stacks.gateway_control import GatewayController
from ttmodel.store.stacks import GatewayStatus, ReplicaRecord, StackState, StackStateStore

POLL_INTERVAL_SECONDS = 0.05


class StackStateWriter:
    """The state of one stack, shared by the threads of one `up`.

    Once `cancel_event` is set, every method raises `CancelledError`, so that no thread writes after `up` has ended.
    """

    def __init__(self, *, gateway: GatewayController, store: StackStateStore, state: StackState) -> None:
        self.store = store
        self.state = state
        self.cancel_event = threading.Event()
        self._gateway = gateway
        self._lock = threading.RLock()

    def commit(self, state: StackState) -> None:
        """Write `state` as the next generation, and wait until the gateway has applied it."""
        with self._lock:
            self._check_not_cancelled()
            self.state = replace(state, generation=self.state.generation + 1)
            self.store.write_state(self.state)
            self._gateway.wait_until_applied(self.store, self.state)

    def commit_previous(self, previous_state: StackState) -> None:
        """Write the state of a previous `up` again, without making it this writer's state."""
        StackStateWriter(gateway=self._gateway, store=self.store, state=previous_state).commit(previous_state)

    def set_replica(self, container_name: str, record: ReplicaRecord | None) -> None:
        """Commit the `record` of a replica, or remove the replica if `record` is None."""
        with self._lock:
            members = dict(self.state.members)
            members.pop(container_name, None)
            if record:
                members[container_name] = record
            self.commit(replace(self.state, members=members))

    def get_status(self) -> GatewayStatus:
        """Return the gateway's status. A gateway that has exited is started again first."""
        with self._lock:
            self._check_not_cancelled()
            return self._gateway.wait_until_applied(self.store, self.state)

    def wait_for_status(self, condition: Callable[[GatewayStatus], bool], timeout: float) -> GatewayStatus:
        """Return the first status that meets `condition`, or the last one after `timeout` seconds."""
        deadline = time.monotonic() + timeout
        while True:
            status = self.get_status()
            if condition(status) or time.monotonic() >= deadline:
                return status
            time.sleep(POLL_INTERVAL_SECONDS)

    def _check_not_cancelled(self) -> None:
        if self.cancel_event.is_set():
            raise CancelledError

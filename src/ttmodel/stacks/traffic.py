"""Moves a gateway's traffic between replicas, so that starting or stopping one loses no request."""

from collections.abc import Iterator
from contextlib import contextmanager

from ttmodel.errors import StartupError
from ttmodel.events import Reporter, StepEvent
from ttmodel.stacks.state import StackStateWriter
from ttmodel.store.stacks import GatewayStatus, ReplicaRecord
from ttmodel.utils.filesystem import remove_tree
from ttmodel.utils.formatting import format_duration
from ttmodel.utils.locking import acquire_lock

DRAIN_TIMEOUT_SECONDS = 300
_SILENT_DRAIN_SECONDS = 0.5
_SILENT_ROUTING_SECONDS = 1
"""Waits that end within these durations are not reported as steps."""


class GatewayTraffic:
    """The `TrafficControl` for the replicas of one model. Each `name` is the name of a container."""

    def __init__(
        self, *, writer: StackStateWriter, model_name: str, startup_timeout: float, reporter: Reporter
    ) -> None:
        self._writer = writer
        self._model_name = model_name
        self._startup_timeout = startup_timeout
        self._reporter = reporter

    def register(self, name: str) -> None:
        """Add a replica that is about to start. The gateway observes it, but does not restart it."""
        self._writer.set_replica(name, ReplicaRecord(self._model_name, "booting"))

    def route(self, name: str) -> None:
        """Let the gateway send requests to the replica, and restart it if it fails."""
        self._writer.set_replica(name, ReplicaRecord(self._model_name, "serving"))

    def unregister(self, name: str) -> None:
        """Remove the replica from the stack's state."""
        self._writer.set_replica(name, None)
        remove_tree(self._writer.store.get_replica_lock_path(name))

    @contextmanager
    def drain(self, name: str) -> Iterator[None]:
        """Wait for the replica's requests to finish. In the block, the gateway cannot be restarting the replica."""
        is_booting = self._writer.state.members[name].role == "booting"
        if is_booting and not self._writer.get_status().get_replica_status(name).was_ready:
            self._writer.set_replica(name, None)
        else:
            self._writer.set_replica(name, ReplicaRecord(self._model_name, "leaving"))
        self._wait_until_drained(name)
        with acquire_lock(self._writer.store.get_replica_lock_path(name)):
            yield

    def wait_until_routed(self, name: str) -> None:
        """Wait until the gateway routes to the replica. Raises `StartupError` on a failure or a timeout."""
        initial_failure_count = self._writer.get_status().get_replica_status(name).failed_boots

        def is_ready_or_failed(status: GatewayStatus) -> bool:
            replica_status = status.get_replica_status(name)
            return replica_status.ready or replica_status.failed_boots > initial_failure_count

        status = self._writer.wait_for_status(is_ready_or_failed, _SILENT_ROUTING_SECONDS)
        if not is_ready_or_failed(status):
            label = "Wait until it responds"
            self._reporter.emit(StepEvent("answer", "start", label))
            status = self._writer.wait_for_status(is_ready_or_failed, self._startup_timeout)
            self._reporter.emit(StepEvent("answer", "done" if status.get_replica_status(name).ready else "fail", label))
        if status.get_replica_status(name).ready:
            return
        if is_ready_or_failed(status):
            reason = status.get_replica_status(name).reason
        else:
            reason = f"it is not ready after {format_duration(self._startup_timeout)}"
        raise StartupError(
            f"A replica is down: {reason}",
            f"The gateway keeps trying to bring it back. See `tt-model logs {self._writer.store.name}`.",
        )

    def _wait_until_drained(self, name: str) -> None:
        def is_drained(status: GatewayStatus) -> bool:
            return name not in status.draining and not self._writer.store.has_previous_gateway

        if is_drained(self._writer.wait_for_status(is_drained, _SILENT_DRAIN_SECONDS)):
            return
        label = "Let the requests in flight finish"
        self._reporter.emit(StepEvent("drain", "start", label, f"they have {format_duration(DRAIN_TIMEOUT_SECONDS)}"))
        status = self._writer.wait_for_status(is_drained, DRAIN_TIMEOUT_SECONDS)
        self._reporter.emit(StepEvent("drain", "done", label, "" if is_drained(status) else "some are cut off"))

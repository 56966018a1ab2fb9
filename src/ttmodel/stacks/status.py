"""`ps`: lists servers and gateways, and says what keeps them from being healthy."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ttmodel.engine.servers import ServerInstance, ServerRepository, exclude_replaced
from ttmodel.errors import Error, ServerStateError, suppress_and_log
from ttmodel.host import ports
from ttmodel.servers.readiness import PROBE_TIMEOUT_SECONDS
from ttmodel.servers.status import ServerStatus, StatusReader, get_owner_name
from ttmodel.stacks.logs import GATEWAY_PROFILE
from ttmodel.stacks.options import UpOptions
from ttmodel.store.stacks import GatewayStatus, StackState, StackStateStore
from ttmodel.utils.concurrency import map_concurrently
from ttmodel.utils.formatting import format_count
lazy from ttmodel.inference.client import InferenceClient
lazy from ttmodel.servers.hints import HintFormatter
lazy from ttmodel.servers.manager import ServerManager
lazy from ttmodel.servers.reservations import ReservationManager
lazy from ttmodel.stacks.repository import StackRepository
lazy from ttmodel.transfer.network import Network


@dataclass(frozen=True)
class Problem:
    """A reason for `ps --check` to fail."""

    description: str
    fix: str


@dataclass(frozen=True)
class Overview:
    """The rows of `ps`, and the problems among them."""

    servers: list[ServerStatus]
    problems: list[Problem]

    def check(self) -> None:
        """Raise `ServerStateError` unless there are servers, all are ready, and no stack is missing a replica."""
        if not self.servers:
            raise ServerStateError("There are no servers", "Start one with `tt-model serve` or `tt-model up`.")
        if not self.problems:
            return
        fixes = dict.fromkeys(problem.fix for problem in self.problems)
        raise ServerStateError(
            f"The check found {format_count(len(self.problems), 'problem')}",
            " ".join(["`tt-model logs` shows a server's log.", *fixes]),
            [problem.description for problem in self.problems],
        )


class OverviewReader:
    """Combines the status of each server with what its stack's gateway knows about it."""

    def __init__(
        self,
        *,
        servers: ServerRepository,
        status_reader: StatusReader,
        manager: ServerManager,
        reservations: ReservationManager,
        stacks: StackRepository,
        hints: HintFormatter,
        network: Network,
    ) -> None:
        self._servers = servers
        self._status_reader = status_reader
        self._manager = manager
        self._reservations = reservations
        self._stacks = stacks
        self._hints = hints
        self._network = network

    def read_overview(self, *, all_users: bool = False) -> Overview:
        """Return the servers of the user or of `all_users`, followed by the gateways of the user's stacks.

        It also completes what exited commands have left: it removes their reservations, and finalizes the startup
        of a detached server that has become ready.
        """
        self._reservations.remove_abandoned()
        servers = exclude_replaced(self._servers.list_all_servers()) if all_users else self._servers.list_user_servers()
        rows = map_concurrently(self._get_status, servers)
        stores = self._stacks.list_stacks([server for server in servers if server.is_user_server])
        gateway_rows = []
        stack_problems = []
        for store in stores.values():
            gateway_status = store.read_status()
            rows = [_add_supervision_status(row, gateway_status) for row in rows]
            gateway_rows.append(self._get_gateway_row(store, gateway_status))
            stack_problems += _find_missing_replicas(store, rows)
        problems = [
            self._create_server_problem(server, row, stores)
            for server, row in zip(servers, rows, strict=True)
            if row.state != "ready"
        ]
        for store, row in zip(stores.values(), gateway_rows, strict=True):
            if row.state != "ready":
                description = _describe_state(f"The gateway of the stack {store.name}", row)
                problems.append(Problem(description, _format_repair_hint(store)))
        return Overview([*rows, *gateway_rows], [*problems, *stack_problems])

    def _get_status(self, server: ServerInstance) -> ServerStatus:
        status = self._status_reader.get_status(server)
        if status.state == "ready":
            self._manager.finalize_startup(server)
        return status

    def _get_gateway_row(self, store: StackStateStore, status: GatewayStatus) -> ServerStatus:
        endpoint = ports.get_base_url(status.address, status.port) if status.port else None
        state = self._get_gateway_state(store, endpoint)
        reason = None
        if state == "exited":
            reason = f"its process has ended; `{_format_up_command(store)}` starts it again"
        return ServerStatus(
            package=store.name,
            profile=GATEWAY_PROFILE,
            name=None,
            container="",
            state=state,
            endpoint=endpoint,
            model=None,
            devices=(),
            started_at=status.started or None,
            reason=reason,
            owner=get_owner_name(os.getuid()),
            stack=store.name,
            address=status.address if status.port else None,
        )

    def _get_gateway_state(self, store: StackStateStore, endpoint: str | None) -> str:
        with suppress_and_log(OSError):
            if store.has_gateway:
                is_healthy = (
                    endpoint and InferenceClient(self._network, endpoint, None, PROBE_TIMEOUT_SECONDS).is_healthy()
                )
                return "ready" if is_healthy else "unhealthy"
        return "exited"

    def _create_server_problem(
        self, server: ServerInstance, row: ServerStatus, stores: Mapping[str, StackStateStore]
    ) -> Problem:
        description = _describe_state(self._hints.format_selector(server), row)
        if not server.stack_name:
            return Problem(description, "`tt-model restart` replaces one.")
        if server.is_user_server and server.stack_name in stores:
            return Problem(description, _format_repair_hint(stores[server.stack_name]))
        return Problem(description, "`tt-model up` repairs a stack.")


def _add_supervision_status(row: ServerStatus, gateway_status: GatewayStatus) -> ServerStatus:
    """The engine does not count the restarts that a gateway makes."""
    replica_status = gateway_status.members.get(row.container)
    if not replica_status:
        return row
    if replica_status.looping and row.state in ("starting", "exited"):
        row = replace(row, state="crash-looping", reason=replica_status.reason)
    return replace(row, restarts=replica_status.restarts)


def _find_missing_replicas(store: StackStateStore, rows: Sequence[ServerStatus]) -> list[Problem]:
    try:
        state = store.read_state()
    except Error as error:
        return [Problem(error.cause, _format_repair_hint(store))]
    if not state:
        return []
    container_names = {row.container for row in rows}
    model_names = [record.model for name, record in state.members.items() if name in container_names]
    problems = []
    for model_name, expected_count in state.models.items():
        actual_count = model_names.count(model_name)
        if actual_count < expected_count:
            counts = f"{actual_count} of {format_count(expected_count, 'replica')}"
            description = f"The model {model_name} of the stack {store.name} has {counts}"
            problems.append(Problem(description, _format_repair_hint(store)))
    return problems


def _describe_state(subject: str, row: ServerStatus) -> str:
    if row.reason:
        return f"{subject}: {row.state} ({row.reason})"
    return f"{subject}: {row.state}"


def _format_repair_hint(store: StackStateStore) -> str:
    return f"`{_format_up_command(store)}` repairs the stack {store.name}."


def _format_up_command(store: StackStateStore) -> str:
    """Return the `up` command of a stack. It names the stack's file, unless the state cannot be read."""
    state: StackState | None = None
    with suppress_and_log(Error, OSError):
        state = store.read_state()
    return UpOptions(path=Path(state.file) if state else None).format_command()

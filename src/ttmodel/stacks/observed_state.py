"""Observes a stack's replicas and the rest of the host, plans the steps, and reserves the devices for them."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass

from ttmodel.engine.servers import ServerInstance, ServerRepository, collect_confirmed_nodes, filter_reserving
from ttmodel.events import Reporter
from ttmodel.host.inspector import HostInspector
from ttmodel.launch.host_info import DeviceNode
from ttmodel.servers.occupancy import OccupancyInspector
from ttmodel.servers.readiness import ReadinessChecker
from ttmodel.servers.reservations import ReservationManager
from ttmodel.servers.waiting import WaitTimer
from ttmodel.settings import Settings
from ttmodel.stacks.desired_state import DesiredModel
from ttmodel.stacks.spec.planner import ObservedReplica, PlanStep, plan_steps
from ttmodel.store.stacks import GatewayStatus, ReplicaRecord, ReplicaRole, StackStateStore
from ttmodel.utils.concurrency import map_concurrently

STARTING_ACTIONS = ("start", "replace")
"""The actions of the steps that start a new replica."""


@dataclass(frozen=True)
class ObservationScope:
    """The stack to observe, and the models to plan for."""

    store: StackStateStore
    models: Sequence[DesiredModel]
    records: Mapping[str, ReplicaRecord] | None
    """The replicas in the stack's state, or None if the state is missing or corrupt."""
    reservation_ids: frozenset[str] = frozenset()
    """The reservation containers that this command has created already."""
    ignores_other_models: bool = False
    """Whether the replicas of other models are left alone rather than removed."""


@dataclass(frozen=True)
class ObservedState:
    """The existing replicas of a stack, and the steps that turn them into the desired ones."""

    steps: list[PlanStep]
    replicas: dict[str, ServerInstance]
    """By container name."""
    records: dict[str, ReplicaRecord]
    """The initial role of each replica."""
    reusable_ids: set[str]
    """The containers whose devices the steps may use."""
    foreign_nodes: set[DeviceNode]
    """The devices of other containers, even if a replica has them too. They can never be reserved."""


class StackObserver:
    """Compares the running replicas of a stack with its desired models."""

    def __init__(
        self,
        *,
        servers: ServerRepository,
        occupancy: OccupancyInspector,
        readiness: ReadinessChecker,
        reservations: ReservationManager,
        host: HostInspector,
        settings: Settings,
        reporter: Reporter,
    ) -> None:
        self._servers = servers
        self._occupancy = occupancy
        self._readiness = readiness
        self._reservations = reservations
        self._host = host
        self._settings = settings
        self._reporter = reporter

    def observe(self, scope: ObservationScope) -> ObservedState:
        """Plan the steps for `scope` without reserving anything. Raises if the models do not fit on the host."""
        host_info = self._host.info
        instances = [
            instance for instance in self._servers.list_live_or_managed() if instance.id not in scope.reservation_ids
        ]
        replicas = [instance for instance in instances if _is_in_scope(instance, scope)]
        resets = [instance for instance in instances if instance.is_reset and instance.is_owned_by_user]
        reusable = [*replicas, *resets]
        reusable_ids = {instance.id for instance in reusable}
        others = filter_reserving([instance for instance in instances if instance.id not in reusable_ids])
        occupied_nodes = self._list_occupied_nodes(scope.models, others, reusable)
        status = scope.store.read_status()
        records = {replica.name: _get_initial_record(replica, scope.records, status) for replica in replicas}
        observed_replicas = self._observe_replicas(scope, replicas, records)
        requirements = [model.requirement for model in scope.models]
        return ObservedState(
            steps=plan_steps(host_info, requirements, observed_replicas, occupied_nodes),
            replicas={replica.name: replica for replica in replicas},
            records=records,
            reusable_ids=reusable_ids,
            foreign_nodes=collect_confirmed_nodes(others, host_info),
        )

    def observe_and_reserve(
        self, scope: ObservationScope, exit_stack: ExitStack
    ) -> tuple[ObservedState, frozenset[str]]:
        """Plan the steps, and reserve every device that they use or free until `exit_stack` closes.

        Also returns the ids of all reservation containers, including those of `scope`.
        """
        timer = WaitTimer(reporter=self._reporter)
        while True:
            observed = self.observe(scope)
            nodes = _collect_nodes_to_reserve(observed)
            if not nodes:
                return observed, scope.reservation_ids
            ignored_ids = scope.reservation_ids | observed.reusable_ids
            reservation_id = self._reservations.acquire(exit_stack, nodes, (), ignored_ids, timer=timer)
            if reservation_id:
                return observed, scope.reservation_ids | {reservation_id}
            timer.pause_after_conflict()

    def _list_occupied_nodes(
        self, models: Sequence[DesiredModel], others: Sequence[ServerInstance], reusable: Sequence[ServerInstance]
    ) -> list[tuple[DeviceNode, str]]:
        """Return each device that another container or process uses, with a description of its user."""
        host_info = self._host.info
        occupied_nodes = []
        for arch in dict.fromkeys(model.requirement.arch for model in models):
            nodes_by_id = {node.id: node for node in host_info.get_nodes(arch)}
            for user in self._occupancy.list_device_users(host_info, arch, others, reusable):
                if user.is_confirmed:
                    occupied_nodes.append((nodes_by_id[user.node], user.description))
        return occupied_nodes

    def _observe_replicas(
        self, scope: ObservationScope, replicas: Sequence[ServerInstance], records: Mapping[str, ReplicaRecord]
    ) -> list[ObservedReplica]:
        models_by_name = {model.name: model for model in scope.models}
        gateway_status = scope.store.read_status() if scope.store.has_gateway else None

        def observe_replica(replica: ServerInstance) -> ObservedReplica:
            record = records[replica.name]
            model = models_by_name.get(record.model)
            is_current = model is not None and model.matches_replica(replica, self._settings)
            is_booting = record.role == "booting"
            if gateway_status:
                is_responding = gateway_status.get_replica_status(replica.name).ready
            else:
                is_responding = self._readiness.is_responding(replica)
            return ObservedReplica(
                container=replica.name,
                model=record.model,
                nodes=replica.get_nodes(self._host.info),
                current=is_current,
                ready=replica.is_active and is_responding and not is_booting,
                leftover=is_booting and not (is_current and replica.is_active),
            )

        return map_concurrently(observe_replica, replicas)


def _is_in_scope(instance: ServerInstance, scope: ObservationScope) -> bool:
    if not instance.is_user_server or instance.stack_name != scope.store.name:
        return False
    return not scope.ignores_other_models or any(model.name == instance.stack_model for model in scope.models)


def _get_initial_record(
    replica: ServerInstance, records: Mapping[str, ReplicaRecord] | None, status: GatewayStatus
) -> ReplicaRecord:
    """A replica serves if a previous `up` completed its startup. Without `records`, every started one is assumed to."""
    if records is None:
        has_served = True
    elif replica.name in records:
        has_served = records[replica.name].role != "booting" or status.get_replica_status(replica.name).was_ready
    else:
        has_served = False
    role: ReplicaRole = "serving" if has_served and replica.container.started else "booting"
    return ReplicaRecord(replica.stack_model or "", role)


def _collect_nodes_to_reserve(observed: ObservedState) -> set[DeviceNode]:
    if not any(step.action in STARTING_ACTIONS for step in observed.steps):
        return set()
    nodes: set[DeviceNode] = set()
    for step in observed.steps:
        if step.action not in ("keep", "wait"):
            nodes |= step.affected_nodes
    return nodes - observed.foreign_nodes

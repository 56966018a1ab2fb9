"""Plans the steps that turn a stack's running replicas into those that its file specifies."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from ttmodel.errors import DeviceBusyError, Error, IncompatibleHostError
from ttmodel.launch.host_info import DeviceNode, DeviceUser, HostInfo
from ttmodel.launch.scheduling import choose_nodes
from ttmodel.utils.formatting import format_count, format_list


@dataclass(frozen=True)
class ModelRequirement:
    """The desired state of one model: `replicas` replicas with `chips` chips each."""

    model: str
    arch: str
    chips: int
    replicas: int


@dataclass(frozen=True)
class ObservedReplica:
    """A replica whose container exists."""

    container: str
    model: str
    nodes: tuple[DeviceNode, ...]
    current: bool
    """Whether it runs what the stack file specifies."""
    ready: bool = True
    leftover: bool = False
    """Whether an interrupted `up` left it in an unusable state."""


@dataclass(frozen=True)
class PlanStep:
    """One action on one replica. `old` is the existing replica, which only `start` does not have."""

    action: Literal["keep", "wait", "remove", "replace", "start"]
    model: str
    old: ObservedReplica | None = None
    nodes: tuple[DeviceNode, ...] = ()
    """The nodes of the new replica."""
    in_place: bool = False
    """The old replica stops before the new one starts."""
    after: tuple[int, ...] = ()
    """The indexes of the preceding steps that must succeed first. Other steps run concurrently."""

    @property
    def old_nodes(self) -> tuple[DeviceNode, ...]:
        return self.old.nodes if self.old else ()

    @property
    def affected_nodes(self) -> set[DeviceNode]:
        return {*self.nodes, *self.old_nodes}


def plan_steps(
    host_info: HostInfo,
    requirements: Sequence[ModelRequirement],
    replicas: Sequence[ObservedReplica],
    foreign_nodes: Sequence[tuple[DeviceNode, str]],
) -> list[PlanStep]:
    """Return the steps that make `replicas` satisfy `requirements`. Raises `Error` if the stack does not fit.

    `foreign_nodes` has the nodes that are in use outside the stack, each with a description of its user.
    """
    requirements_by_model = {requirement.model: requirement for requirement in requirements}
    steps = []
    for replica in replicas:
        if replica.leftover or replica.model not in requirements_by_model:
            steps.append(PlanStep("remove", replica.model, replica))
    for requirement in requirements:
        model_replicas = [
            replica for replica in replicas if replica.model == requirement.model and not replica.leftover
        ]
        steps += _iter_model_steps(requirement, model_replicas)
    changes = [step for step in steps if step.action in ("replace", "start")]
    removals = [step for step in steps if step.action == "remove" and step.old and not step.old.leftover]
    initial_steps = [step for step in steps if step not in changes and step not in removals]
    unavailable = {node for node, _ in foreign_nodes}
    removed_nodes = {*step.affected_nodes for step in removals}
    # A replica is removed last, so that it still serves if a startup fails, unless its chips improve the plan.
    if_removed_last = _schedule_changes(
        host_info, requirements_by_model, initial_steps, changes, unavailable | removed_nodes
    )
    if_removed_first = _schedule_changes(
        host_info, requirements_by_model, [*initial_steps, *removals], changes, unavailable
    )
    if if_removed_last is not None and not _has_less_downtime(if_removed_first, if_removed_last):
        ordered_steps = _add_dependencies([*initial_steps, *if_removed_last])
        all_indexes = tuple(range(len(ordered_steps)))
        return [*ordered_steps, *(replace(step, after=all_indexes) for step in removals)]
    if if_removed_first is None:
        raise _make_capacity_error(host_info, requirements, foreign_nodes)
    return _add_dependencies([*initial_steps, *removals, *if_removed_first])


def _has_less_downtime(steps: Sequence[PlanStep] | None, other_steps: Sequence[PlanStep]) -> bool:
    """Return whether `steps` is a plan that stops fewer replicas before their replacements start."""
    if steps is None:
        return False
    return sum(step.in_place for step in steps) < sum(step.in_place for step in other_steps)


def _schedule_changes(
    host_info: HostInfo,
    requirements: dict[str, ModelRequirement],
    initial_steps: Sequence[PlanStep],
    changes: Sequence[PlanStep],
    unavailable: set[DeviceNode],
) -> list[PlanStep] | None:
    """Return `changes` in order and with their nodes, or None if they do not fit.

    Replacements come first, so that they can use a spare chip one after another. That can fragment the free chips
    over several boards, so the fallback schedules the largest replica first.
    """

    def get_chips(step: PlanStep) -> int:
        return requirements[step.model].chips

    def get_added_chips(step: PlanStep) -> int:
        return get_chips(step) - sum(node.chips for node in step.old_nodes)

    def get_rolling_key(step: PlanStep) -> tuple[bool, int, int]:
        added_chips = get_added_chips(step) if step.old else 0
        return not step.old, added_chips, -get_chips(step)

    def get_packing_key(step: PlanStep) -> tuple[bool, int, bool]:
        return get_added_chips(step) >= 0, -get_chips(step), not step.old

    rolling_order = sorted(changes, key=get_rolling_key)
    steps = _assign_nodes(host_info, requirements, initial_steps, rolling_order, unavailable, prefer_spare=True)
    if steps is not None:
        return steps
    packing_order = sorted(changes, key=get_packing_key)
    return _assign_nodes(host_info, requirements, initial_steps, packing_order, unavailable, prefer_spare=False)


def _iter_model_steps(requirement: ModelRequirement, replicas: Sequence[ObservedReplica]) -> Iterator[PlanStep]:
    """Yield the steps of one model, without nodes. Outdated and unready replicas are the first to be removed."""
    ranked = sorted(replicas, key=lambda replica: (not replica.current, not replica.ready))
    retained = ranked[: requirement.replicas]
    for replica in retained:
        if replica.current:
            yield PlanStep("keep" if replica.ready else "wait", requirement.model, replica)
    for replica in ranked[requirement.replicas :]:
        yield PlanStep("remove", requirement.model, replica)
    for replica in reversed(retained):
        if not replica.current:
            yield PlanStep("replace", requirement.model, replica)
    for _ in range(requirement.replicas - len(retained)):
        yield PlanStep("start", requirement.model)


def _assign_nodes(
    host_info: HostInfo,
    requirements: dict[str, ModelRequirement],
    initial_steps: Sequence[PlanStep],
    changes: Sequence[PlanStep],
    unavailable: set[DeviceNode],
    *,
    prefer_spare: bool,
) -> list[PlanStep] | None:
    """Simulate `changes` in order, and assign each the nodes that are free by then. Returns None if one does not fit.

    With `prefer_spare`, a replacement reuses the nodes of its old replica only if there are no others.
    """
    # This is a list, because two replicas may be using the same node.
    used_nodes = [*step.old_nodes for step in (*initial_steps, *changes) if step.action != "remove"]
    affected_nodes = {*step.affected_nodes for step in initial_steps}
    assigned_steps = []
    for step in changes:
        exclusions = []
        if prefer_spare:
            # Nodes that no preceding step affects are best, because this step then depends on none.
            exclusions = [{*used_nodes, *affected_nodes}, set(used_nodes)]
        for node in step.old_nodes:
            used_nodes.remove(node)
        exclusions.append(set(used_nodes))
        nodes = _find_nodes(host_info, requirements[step.model], [unavailable | excluded for excluded in exclusions])
        if nodes is None:
            return None
        assigned_step = replace(step, nodes=nodes, in_place=not set(nodes).isdisjoint(step.old_nodes))
        assigned_steps.append(assigned_step)
        used_nodes += nodes
        affected_nodes |= assigned_step.affected_nodes
    return assigned_steps


def _find_nodes(
    host_info: HostInfo, requirement: ModelRequirement, exclusions: Sequence[set[DeviceNode]]
) -> tuple[DeviceNode, ...] | None:
    """Return the nodes for one replica outside the first set in `exclusions` that leaves enough, or None."""
    for excluded in exclusions:
        device_users = [DeviceUser(node.id, "") for node in excluded if node.arch == requirement.arch]
        try:
            return choose_nodes(host_info, requirement.arch, requirement.chips, device_users)
        except DeviceBusyError:
            continue
    return None


def _add_dependencies(steps: Sequence[PlanStep]) -> list[PlanStep]:
    """Return `steps` with `after` set."""
    ordered_steps = []
    for step_index, step in enumerate(steps):
        dependencies = [index for index, previous in enumerate(steps[:step_index]) if _must_follow(step, previous)]
        ordered_steps.append(replace(step, after=tuple(dependencies)))
    return ordered_steps


def _must_follow(step: PlanStep, previous: PlanStep) -> bool:
    """Return whether `step` depends on `previous`.

    A model replaces one replica at a time. Only its additional replicas start concurrently.
    """
    if step.affected_nodes & previous.affected_nodes:
        return True
    actions = {step.action, previous.action}
    can_run_concurrently = actions in ({"keep"}, {"remove"}) or actions <= {"wait", "start"}
    return step.model == previous.model and not can_run_concurrently


def _make_capacity_error(
    host_info: HostInfo, requirements: Sequence[ModelRequirement], foreign_nodes: Sequence[tuple[DeviceNode, str]]
) -> Error:
    evidence = [
        f"{requirement.model}: {requirement.replicas} with {format_count(requirement.chips, 'chip')} each"
        for requirement in requirements
        if requirement.chips
    ]
    node_ids_by_user: dict[str, list[int]] = {}
    for node, user in foreign_nodes:
        node_ids_by_user.setdefault(user, []).append(node.id)
    evidence += [f"device {format_list(node_ids)}: held by {user}" for user, node_ids in node_ids_by_user.items()]
    required_chips: Counter[str] = Counter()
    for requirement in requirements:
        required_chips[requirement.arch] += requirement.chips * requirement.replicas
    unavailable = {node for node, _ in foreign_nodes}
    for arch, required_count in required_chips.items():
        free_count = sum(node.chips for node in set(host_info.get_nodes(arch)) - unavailable)
        if required_count <= free_count:
            continue
        if foreign_nodes:
            capacity = f"only {free_count} of {host_info.count_chips(arch)} are free"
            fix = "Use fewer replicas or smaller profiles, or wait until the chips are free."
        else:
            capacity = f"this host has {free_count}"
            fix = "Use fewer replicas or smaller profiles."
        error_type = DeviceBusyError if required_count <= host_info.count_chips(arch) else IncompatibleHostError
        return error_type(f"The stack needs {format_count(required_count, 'chip')}, but {capacity}", fix, evidence)
    return DeviceBusyError(
        "The stack's chips cannot be placed on whole boards beside the servers that stay",
        "Use fewer replicas or other profiles, or run `tt-model down` first so that all of them are placed anew.",
        evidence,
    )

import random
from pathlib import Path

import pytest

from ttmodel.errors import DeviceBusyError, Error
from ttmodel.launch.host_info import DeviceNode, HostInfo
from ttmodel.stacks.spec.planner import ModelRequirement, ObservedReplica, plan_steps


def make_host(count, per_board=1):
    return HostInfo(
        nodes=tuple(
            DeviceNode(index, "blackhole", Path(f"/{index}"), board=f"b{index // per_board}") for index in range(count)
        )
    )


def make_requirement(model, chips=1, replicas=1):
    return ModelRequirement(model, "blackhole", chips, replicas)


def make_replica(host, model, *ids, current=False, **fields):
    return ObservedReplica(f"{model}{ids}", model, tuple(host.nodes[index] for index in ids), current, **fields)


def summarize_steps(steps):
    return [(step.action, step.model, [node.id for node in step.nodes], step.in_place, step.after) for step in steps]


def test_new_replicas_start_concurrently_and_the_largest_is_placed_first():
    steps = plan_steps(
        make_host(4, per_board=2), [make_requirement("small", replicas=2), make_requirement("big", chips=2)], [], []
    )
    assert summarize_steps(steps) == [
        ("start", "big", [0, 1], False, ()),
        ("start", "small", [2], False, ()),
        ("start", "small", [3], False, ()),
    ]


def test_replacements_use_the_spare_chip_sequentially_before_a_new_model():
    host = make_host(3)
    steps = plan_steps(
        host,
        [make_requirement("new"), make_requirement("a"), make_requirement("b")],
        [make_replica(host, "a", 0), make_replica(host, "b", 1)],
        [],
    )
    assert summarize_steps(steps) == [
        ("replace", "a", [2], False, ()),
        ("replace", "b", [0], False, (0,)),
        ("start", "new", [1], False, (1,)),
    ]


def test_without_a_spare_chip_replicas_are_replaced_in_place_unready_first():
    host = make_host(3)
    running = [make_replica(host, "a", 0), make_replica(host, "a", 1, ready=False)]
    steps = plan_steps(host, [make_requirement("a", replicas=2)], running, [(host.nodes[2], "another user")])
    assert summarize_steps(steps) == [("replace", "a", [1], True, ()), ("replace", "a", [0], True, (0,))]


def test_a_model_shrinks_before_another_grows_into_its_chips():
    host = make_host(3)
    steps = plan_steps(
        host,
        [make_requirement("a", 2), make_requirement("b")],
        [make_replica(host, "a", 0), make_replica(host, "b", 1, 2)],
        [],
    )
    assert summarize_steps(steps) == [("replace", "b", [1], True, ()), ("replace", "a", [0, 2], True, (0,))]


def test_old_replica_stays_until_its_replacement_from_an_interrupted_up_is_ready():
    host = make_host(2)
    steps = plan_steps(
        host,
        [make_requirement("a")],
        [make_replica(host, "a", 0), make_replica(host, "a", 1, current=True, ready=False)],
        [],
    )
    assert summarize_steps(steps) == [("wait", "a", [], False, ()), ("remove", "a", [], False, (0,))]


def test_a_model_is_removed_last_unless_its_chips_are_needed():
    for chips, order in ((2, ["start", "remove"]), (1, ["remove", "start"])):
        host = make_host(chips)
        steps = plan_steps(host, [make_requirement("new")], [make_replica(host, "old", 0)], [])
        assert [step.action for step in steps] == order
        assert steps[1].after == (0,)


def test_the_larger_model_gets_the_spare_board_first():
    host = make_host(6, per_board=2)
    running = [make_replica(host, "a", 0), make_replica(host, "b", 1, current=True), make_replica(host, "big", 2, 3)]
    assert not any(
        step.in_place
        for step in plan_steps(
            host, [make_requirement("a"), make_requirement("b"), make_requirement("big", 2)], running, []
        )
    )


def test_stack_that_does_not_fit_reports_the_device_users():
    host = make_host(2)
    with pytest.raises(DeviceBusyError, match="needs 2 chips, but only 1 of 2 are free") as exc_info:
        plan_steps(host, [make_requirement("a", replicas=2)], [], [(host.nodes[1], "another user")])
    assert "device 1: held by another user" in exc_info.value.evidence


def test_any_allowed_order_shares_no_chip_and_reaches_the_desired_state():
    rng = random.Random(12)
    for _ in range(500):
        host = make_host(8)
        running = []
        free = list(range(8))
        for model in "abc":
            chips = rng.choice([1, 2])
            current = rng.random() < 0.3
            for _ in range(min(rng.randrange(3), len(free) // chips)):
                running.append(make_replica(host, model, *(free.pop() for _ in range(chips)), current=current))
        current_chip_counts = {
            old_replica.model: len(old_replica.nodes) for old_replica in running if old_replica.current
        }
        requirements = [
            make_requirement(name, current_chip_counts.get(name) or rng.choice([1, 2]), rng.randint(1, 2))
            for name in rng.sample("abcd", 3)
        ]
        if sum(requirement.chips * requirement.replicas for requirement in requirements) > 8:
            with pytest.raises(Error):
                plan_steps(host, requirements, running, [])
            continue
        steps = plan_steps(host, requirements, running, [])
        live = {old_replica: old_replica.nodes for old_replica in running}
        completed = set()
        while True:
            allowed = [
                index for index, step in enumerate(steps) if index not in completed and completed.issuperset(step.after)
            ]
            if not allowed:
                break
            position = rng.choice(allowed)
            completed.add(position)
            step = steps[position]
            others = [nodes for live_replica, nodes in live.items() if not (step.in_place and live_replica == step.old)]
            assert not set(step.nodes) & {node for nodes in others for node in nodes}
            if step.action in ("remove", "replace"):
                del live[step.old]
            if step.nodes:
                live[ObservedReplica(str(position), step.model, step.nodes, True)] = step.nodes
        assert all(live_replica.current for live_replica in live)
        assert sorted((live_replica.model, len(live_replica.nodes)) for live_replica in live) == sorted(
            (requirement.model, requirement.chips) for requirement in requirements for _ in range(requirement.replicas)
        )

import itertools
import random
from pathlib import Path

import pytest
from support import factories
from support.hosts import make_hardware_edit

from ttmodel.errors import DeviceBusyError, Error, UsageError
from ttmodel.launch.host_info import DeviceNode, DeviceUser, HostInfo
from ttmodel.launch.scheduling import choose_nodes, choose_profile

ARCH = "blackhole"


def make_host(serials, chips=1):
    """Return a host with a node for each letter of `serials`. Nodes with equal letters share a board."""
    nodes = (
        DeviceNode(index, ARCH, Path(f"/dev/tenstorrent/{index}"), chips=chips, board=serial)
        for index, serial in enumerate(serials)
    )
    return HostInfo(nodes=tuple(nodes))


def make_manifest(*hardware):
    document = factories.make_document()
    make_hardware_edit(ARCH, *hardware)(document)
    return factories.parse_document(document)


def choose_node_ids(host, chips, busy_ids=(), device_ids=None):
    device_users = [DeviceUser(node, f"holder {node}") for node in busy_ids]
    return [node.id for node in choose_nodes(host, ARCH, chips, device_users, device_ids)]


@pytest.mark.parametrize(
    ("profiles", "serials", "device_ids", "expected_name", "expected_reason"),
    [
        (("p150", "p150x4"), "abcd", None, "p150", None),
        (("p150x4", "p150", "p150x2"), "aa", None, "p150x2", "needs 4 chips, but this host has 2"),
        (("p300x2", "p150"), "abcd", None, "p300x2", None),
        (("p150x4", "p150", "p150x2"), "abcd", [3], "p150", "--device-id names 1"),
        (("p150", "p150x2"), "abcd", [2, 3], "p150x2", "--device-id names 2"),
    ],
)
def test_default_profile_is_chosen_if_it_fits_else_the_largest_fitting(
    profiles, serials, device_ids, expected_name, expected_reason
):
    profile, reason = choose_profile(make_manifest(*profiles), make_host(serials), None, device_ids)
    assert profile.name == expected_name
    if expected_reason:
        assert expected_reason in reason
    else:
        assert reason is None


@pytest.mark.parametrize(
    ("host", "requested_profile", "expected_message"),
    [
        (make_host("ab"), "p150x4", "`--profile p150x2` fits"),
        (make_host("a"), None, "No profile fits"),
        (HostInfo(), None, "built for blackhole, but this host has no accelerator"),
        (HostInfo(on_bus=(ARCH,)), None, "load the Tenstorrent kernel driver"),
    ],
)
def test_profile_that_does_not_fit_is_rejected_with_a_fix(host, requested_profile, expected_message):
    with pytest.raises(Error) as exc_info:
        choose_profile(make_manifest("p150x4", "p150x2"), host, requested_profile)
    assert expected_message in str(exc_info.value)


def test_multi_chip_profiles_use_whole_boards_and_single_chips_avoid_splitting_them():
    assert choose_node_ids(make_host("abab"), 2) == [0, 2]
    assert choose_node_ids(make_host("abab"), 2, busy_ids=[2]) == [1, 3]
    assert choose_node_ids(make_host("aabb"), 1, busy_ids=[3]) == [2]
    assert choose_node_ids(make_host("aab"), 1) == [2]
    with pytest.raises(DeviceBusyError, match="not on whole boards"):
        choose_node_ids(make_host("aabb"), 2, busy_ids=[0, 3])


def test_a_node_of_two_chips_serves_one_or_two():
    assert [choose_node_ids(make_host("abcd", chips=2), count) for count in (1, 2, 8)] == [[0], [0], [0, 1, 2, 3]]
    assert choose_node_ids(make_host("ab", chips=2), 1, device_ids=[1]) == [1]


def test_explicit_devices_must_exist_match_the_chip_count_and_be_free():
    host = make_host("aabb")
    assert choose_node_ids(host, 2, device_ids=[2, 1]) == [1, 2]
    with pytest.raises(Error, match="no blackhole device 7"):
        choose_node_ids(host, 1, device_ids=[7])
    for device_ids in ([0], [0, 1, 2]):
        with pytest.raises(UsageError, match="the profile needs 2"):
            choose_node_ids(host, 2, device_ids=device_ids)
    with pytest.raises(DeviceBusyError) as exc_info:
        choose_node_ids(host, 1, busy_ids=[0, 1], device_ids=[1])
    assert exc_info.value.evidence == ("device 1: held by holder 1",)
    with pytest.raises(UsageError, match="runs on the CPU"):
        choose_node_ids(host, 0, device_ids=[0])


def test_valid_placement_is_chosen_whenever_one_exists():
    rng = random.Random(4)
    for _ in range(1500):
        serials = [letter for letter in "abcde"[: rng.randint(1, 5)] for _ in range(rng.randint(1, 2))]
        rng.shuffle(serials)
        host = make_host(serials)
        chips = rng.randint(1, 6)
        busy_ids = {node.id for node in host.nodes if rng.random() < 0.25}
        boards = [{index for index, serial in enumerate(serials) if serial == letter} for letter in set(serials)]
        units = boards if chips > 1 else [{node.id} for node in host.nodes]
        unions = (
            set().union(*combination) for count in range(1, 7) for combination in itertools.combinations(units, count)
        )
        possible = [union for union in unions if len(union) == chips]
        free = [union for union in possible if not union & busy_ids]
        if free:
            assert set(choose_node_ids(host, chips, busy_ids)) in free, (serials, chips, busy_ids)
        else:
            with pytest.raises(Error) as exc_info:
                choose_node_ids(host, chips, busy_ids)
            assert isinstance(exc_info.value, DeviceBusyError) == bool(possible), (serials, chips, busy_ids)

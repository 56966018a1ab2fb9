import shutil

import pytest
from support.hosts import record_host

from ttmodel.host.machine import read_host_info

SYSFS_ATTRIBUTE_PATH = "/sys/class/tenstorrent/tenstorrent!{}/{}"


def list_node_ids(nodes):
    return [node.id for node in nodes]


@pytest.mark.parametrize(
    ("name", "arch", "node_count", "chip_count"),
    [
        ("p100", "blackhole", 1, 1),
        ("p150", "blackhole", 1, 1),
        ("p300", "blackhole", 2, 2),
        ("n150", "wormhole_b0", 1, 1),
        ("n300", "wormhole_b0", 1, 2),
        ("quietbox2", "blackhole", 4, 4),
        ("t3k", "wormhole_b0", 4, 8),
        ("galaxy", "wormhole_b0", 32, 32),
        ("galaxy-blackhole", "blackhole", 32, 32),
        ("gaudi2", "gaudi2", 8, 8),
        ("gaudi3", "gaudi3", 8, 8),
        ("nvidia", "cuda", 1, 1),
    ],
)
def test_each_machine_is_detected_with_and_without_its_driver(tmp_path, name, arch, node_count, chip_count):
    machine = read_host_info(record_host(tmp_path / "with", name).root)
    assert (list_node_ids(machine.nodes), machine.count_chips(arch), len(machine.drivers)) == (
        list(range(node_count)),
        chip_count,
        1,
    )
    driverless_machine = read_host_info(record_host(tmp_path / "without", name, driver=False).root)
    assert (driverless_machine.nodes, driverless_machine.on_bus, driverless_machine.drivers) == ((), (arch,), {})


def test_a_plain_host_and_a_missing_root_have_no_accelerator(tmp_path):
    for root in (record_host(tmp_path / "cpu", "cpu").root, tmp_path / "absent"):
        assert (read_host_info(root).nodes, read_host_info(root).on_bus) == ((), ())


def test_other_devices_of_a_vendor_and_other_vendors_accelerators_do_not_count(tmp_path):
    host = record_host(tmp_path, "cpu")
    for name, value in {"vendor": "0x10de", "device": "0x22b2", "class": "0x060400"}.items():
        host.write(f"/sys/bus/pci/devices/0000:07:00.0/{name}", value)
    host.create_node("/dev/accel/accel0", 0o666)
    host.write("/sys/class/accel/accel0/device/vendor", "0x8086")
    assert (read_host_info(tmp_path).nodes, read_host_info(tmp_path).on_bus) == ((), ())


def test_boards_are_paired_by_serial_and_not_by_number(tmp_path):
    machine = read_host_info(record_host(tmp_path, "quietbox2", interleaved=True).root)
    assert [list_node_ids(machine.get_board_nodes(node)) for node in machine.nodes] == [[0, 2], [1, 3]] * 2
    assert list_node_ids(machine.get_nodes_affected_by_reset(machine.nodes[1])) == [1, 3]


def test_a_galaxy_is_allocated_per_chip_and_reset_as_a_whole(tmp_path):
    machine = read_host_info(record_host(tmp_path, "galaxy").root)
    assert list_node_ids(machine.get_board_nodes(machine.nodes[5])) == [5]
    assert list_node_ids(machine.get_nodes_affected_by_reset(machine.nodes[5])) == list(range(32))


@pytest.mark.parametrize(("name", "board_count", "expected_ids"), [("quietbox2", 2, [0, 1, 2, 3]), ("p150", 4, [0])])
def test_without_a_serial_a_reset_affects_all_possible_board_siblings(tmp_path, name, board_count, expected_ids):
    record_host(tmp_path, name, board_count).get_path(SYSFS_ATTRIBUTE_PATH.format(0, "tt_serial")).unlink()
    machine = read_host_info(tmp_path)
    assert list_node_ids(machine.get_nodes_affected_by_reset(machine.nodes[0])) == expected_ids


def test_the_architecture_is_detected_when_telemetry_fails(tmp_path):
    host = record_host(tmp_path, "p150")
    for name in ("tt_card_type", "tt_serial", "tt_fw_bundle_ver"):
        host.get_path(SYSFS_ATTRIBUTE_PATH.format(0, name)).unlink()
        host.get_path(SYSFS_ATTRIBUTE_PATH.format(0, name)).mkdir()
    (node,) = read_host_info(tmp_path).nodes
    assert (node.arch, node.card, node.firmware) == ("blackhole", "", None)
    shutil.rmtree(host.get_path("/sys/class"))
    assert read_host_info(tmp_path).count_chips("blackhole") == 1


def test_hugepages_require_the_expected_page_size_and_mount_point(tmp_path):
    host = record_host(tmp_path, "p300")
    assert (read_host_info(tmp_path).hugepages_mounted, read_host_info(tmp_path).hugepages) == (True, 8)
    for mount_point, page_size in (("/dev/hugepages", "1024M"), ("/dev/hugepages-1G", "2M")):
        host.write("/proc/mounts", f"hugetlbfs {mount_point} hugetlbfs rw,pagesize={page_size} 0 0")
        assert not read_host_info(tmp_path).hugepages_mounted


def test_the_iommu_counts_only_if_it_translates_for_every_chip(tmp_path):
    host = record_host(tmp_path, "p300", iommu=True)
    assert read_host_info(tmp_path).iommu
    host.write("/sys/kernel/iommu_groups/1/type", "identity")
    assert not read_host_info(tmp_path).iommu


def test_gpus_are_selected_by_uuid_and_cdi_is_detected_from_its_spec(tmp_path):
    machine = read_host_info(record_host(tmp_path, "nvidia", 2, cdi=True).root)
    assert [node.selector[-3:] for node in machine.nodes] == ["000", "001"]
    assert machine.nvidia_cdi

import pytest
from support.hosts import record_host


def read_serials(host):
    return [file.read_text() for file in sorted(host.root.glob("sys/class/tenstorrent/*/tt_serial"))]


@pytest.mark.parametrize(
    ("machine", "pattern", "count"),
    [
        ("p300", "dev/tenstorrent/[0-9]*", 2),
        ("t3k", "dev/tenstorrent/[0-9]*", 4),
        ("galaxy", "dev/tenstorrent/[0-9]*", 32),
        ("gaudi3", "dev/accel/accel[0-9]", 8),
        ("nvidia", "dev/nvidia[0-9]", 1),
        ("cpu", "dev/tenstorrent", 0),
    ],
)
def test_nodes(tmp_path, machine, pattern, count):
    record_host(tmp_path, machine, iommu=True, cdi=machine == "nvidia")
    assert [node.is_char_device() for node in tmp_path.glob(pattern)] == [True] * count
    assert all(path.resolve(strict=True).is_relative_to(tmp_path) for path in tmp_path.glob("sys/**/*"))


def test_interleaved_boards(tmp_path):
    a, b, c, d = read_serials(record_host(tmp_path, "quietbox2", interleaved=True))
    assert a == c != b == d


def test_without_a_driver_only_pci_devices_exist(tmp_path):
    host = record_host(tmp_path, "p150", driver=False, hugepages=False)
    assert host.get_path("/sys/bus/pci/devices/0000:01:00.0/vendor").read_text() == "0x1e52\n"
    assert [path.name for path in host.get_path("/dev").iterdir()] == ["shm"]


def test_device_user_is_recorded_and_released(tmp_path):
    host = record_host(tmp_path, "p150", 2)
    pids = host.get_path("/proc/driver/tenstorrent/1/pids")
    host.record_device_user(1, pid=77, name="train")
    assert (pids.read_text(), host.get_path("/proc/77/comm").read_text()) == ("77\n", "train\n")
    host.release(1)
    assert (pids.read_text(), list(host.get_path("/proc/77/fd").iterdir())) == ("", [])

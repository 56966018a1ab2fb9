import pytest
from support.hosts import record_host

from ttmodel.host.machine import read_host_info
from ttmodel.host.processes import list_device_processes


def list_processes(host):
    return list_device_processes(host.root, read_host_info(host.root).nodes)


@pytest.mark.parametrize("driver", ["2.10.0", "2.4.0"])
def test_a_device_process_is_listed_with_or_without_the_driver_pid_list(tmp_path, driver):
    host = record_host(tmp_path, "p150", 2, driver_version=driver)
    host.record_device_user(1, pid=77, name="pytest", uid=123456)
    assert [(process.node, str(process)) for process in list_processes(host)] == [
        (1, "process 77 (pytest, uid 123456)")
    ]
    host.release(1)
    assert list_processes(host) == []


@pytest.mark.parametrize(
    ("command", "is_listed"),
    [
        ("tt-smi", False),
        ("/usr/bin/python3 /home/a/.local/bin/tt-smi", False),
        ("python3 -u -m tt_smi", False),
        ("tt-telemetry", False),
        ("python3 train.py tt-smi", True),
        ("/opt/python/bin/runner tt-smi", True),
        ("tt-smith", True),
        ("", True),
    ],
)
def test_monitoring_tools_are_not_listed(tmp_path, command, is_listed):
    host = record_host(tmp_path, "p150")
    host.record_device_user(0, pid=77)
    host.get_path("/proc/77/cmdline").write_text(command.replace(" ", "\0"))
    assert bool(list_processes(host)) == is_listed


def test_a_process_that_cannot_be_inspected_is_still_listed(tmp_path):
    host = record_host(tmp_path, "p150")
    host.write("/proc/driver/tenstorrent/0/pids", "0\n99\n99")
    assert list(map(str, list_processes(host))) == ["a process outside this PID namespace", "process 99 (unknown)"]


@pytest.mark.parametrize(
    ("name", "device_path", "expected_nodes"),
    [("gaudi2", "accel/accel1", [1]), ("gaudi2", "accel/accel_controlD1", []), ("nvidia", "nvidia0", [0])],
)
def test_processes_of_other_vendors_are_detected_by_file_descriptor(tmp_path, name, device_path, expected_nodes):
    host = record_host(tmp_path, name)
    host.get_path("/proc/5/fd").mkdir(parents=True)
    host.get_path("/proc/5/fd/3").symlink_to(f"/dev/{device_path}")
    assert [process.node for process in list_processes(host)] == expected_nodes

"""The numbering of NVIDIA GPUs, and their names in CDI specs."""

import json

import pytest
import yaml
from support.hosts import format_gpu_uuid, record_host

from ttmodel.errors import Error
from ttmodel.host.machine import read_host_info
from ttmodel.launch.scheduling import choose_nodes
from ttmodel.launch.vendors import DEVICE_ACCESS_BUILDERS, EngineCapabilities, find_host_errors

UUID = format_gpu_uuid(0)


def list_gpus(host):
    return [(node.id, node.path.name) for node in read_host_info(host.root).nodes]


def make_spec(minors_by_name, kind="nvidia.com/gpu"):
    devices = [
        {"name": name, "containerEdits": {"deviceNodes": [{"path": f"/dev/nvidia{minor}"} for minor in minors]}}
        for name, minors in minors_by_name.items()
    ]
    return {"cdiVersion": "0.5.0", "kind": kind, "devices": devices}


def get_cdi_devices(host):
    machine = read_host_info(host.root)
    return DEVICE_ACCESS_BUILDERS["nvidia"](machine, machine.nodes[:1], EngineCapabilities(cdi=True)).cdi_devices


def test_gpus_are_numbered_in_pci_order(tmp_path):
    host = record_host(tmp_path, "nvidia", 3, minors=[2, 0, 1])
    assert list_gpus(host) == [(0, "nvidia2"), (1, "nvidia0"), (2, "nvidia1")]


def test_a_gpu_without_a_node_keeps_its_index_and_cannot_be_selected(tmp_path):
    host = record_host(tmp_path, "nvidia", 3, minors=[2, 0, 1])
    host.get_path("/dev/nvidia0").unlink()
    assert list_gpus(host) == [(0, "nvidia2"), (2, "nvidia1")]
    with pytest.raises(Error, match=r"GPU 1 at 0000:02:00\.0 has no device node /dev/nvidia0"):
        choose_nodes(read_host_info(host.root), "cuda", 1, (), [1])


def test_an_excluded_gpu_has_no_index(tmp_path):
    host = record_host(tmp_path, "nvidia", 2)
    information = host.get_path("/proc/driver/nvidia/gpus/0000:01:00.0/information")
    information.write_text(information.read_text().replace("Excluded: \t No", "Excluded: \t Yes"))
    assert list_gpus(host) == [(0, "nvidia1")]


@pytest.mark.parametrize(
    ("minors_by_name", "expected"),
    [
        ({"all": [0, 1], "0": [1], "1": [0]}, "0"),
        ({"0": [0], "1": [1]}, "1"),
        ({"all": [1], "left": [1]}, "left"),
        ({"0": [1], UUID: [1]}, UUID),
        ({UUID: [0], "gpu0": [1]}, "gpu0"),
        ({"0": []}, "0"),
    ],
)
def test_a_cdi_name_is_matched_by_its_device_node(tmp_path, minors_by_name, expected):
    host = record_host(tmp_path, "nvidia", 2, minors=[1, 0])
    host.write("/etc/cdi/nvidia.yaml", yaml.safe_dump(make_spec(minors_by_name)))
    assert get_cdi_devices(host) == (f"nvidia.com/gpu={expected}",)


def test_a_json_spec_in_var_run_overrides_etc_and_other_files_are_skipped(tmp_path):
    host = record_host(tmp_path, "nvidia", 2, cdi=True)
    host.write("/var/run/cdi/nvidia.json", json.dumps(make_spec({"0": [1], "1": [0]}), indent="\t"))
    host.write("/var/run/cdi/other.yaml", yaml.safe_dump(make_spec({UUID: [0]}, "management.nvidia.com/gpu")))
    host.write("/var/run/cdi/invalid.yaml", "kind: [")
    assert get_cdi_devices(host) == ("nvidia.com/gpu=1",)


def test_a_gpu_that_has_only_mig_devices_is_not_in_the_spec(tmp_path):
    host = record_host(tmp_path, "nvidia")
    host.write("/etc/cdi/nvidia.yaml", yaml.safe_dump(make_spec({"0:0": [0], "MIG-1": [0]})))
    machine = read_host_info(host.root)
    [error] = find_host_errors(machine, "cuda", machine.nodes, EngineCapabilities("podman", cdi=True), None)
    assert "has no device for GPU 0 (/dev/nvidia0)" in error.cause
    assert get_cdi_devices(host) == ()

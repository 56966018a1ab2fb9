from dataclasses import replace
from pathlib import Path

import pytest
import yaml
from support import factories
from support.hosts import make_hardware_edit

from ttmodel.export.formats import compose
from ttmodel.export.formats.shell import EngineCli
from ttmodel.launch.host_info import HostInfo
from ttmodel.launch.launch import Mount, Placement, make_launch
from ttmodel.launch.vendors import EngineCapabilities, make_placeholder_nodes


def render_service(arch="cpu", hardware="cpu", machine=None, mounts=(), client=None, **overrides):
    document = factories.make_document("vllm")
    machine = machine or HostInfo()
    make_hardware_edit(arch, hardware)(document)
    nodes = () if arch == "cpu" else make_placeholder_nodes(machine, arch, [1, 3])
    if machine.nvidia_cdi:
        nodes = tuple(replace(node, cdi_names=(str(node.id),)) for node in nodes)
    placement = Placement("image", machine, EngineCapabilities(cdi=True), nodes, 1000, 100, "::1", 9, mounts)
    launch = make_launch(factories.build_workload(document, **overrides), placement)
    return yaml.safe_load(compose.render_compose_file(launch, client or EngineCli()))["services"]["server"]


def test_special_characters_are_escaped_in_every_value():
    service = render_service(
        args=(factories.SPECIAL_CHARACTER_TEXT,), env={"NOTE": "$a"}, mounts=[Mount(Path("/$b"), "/m")]
    )
    assert service["command"][-1] == factories.SPECIAL_CHARACTER_TEXT.replace("$", "$$")
    assert (service["environment"]["NOTE"], service["volumes"][0]["source"]) == ("$$a", "/$$b")


def test_a_secret_is_required_from_its_source_variable():
    client = EngineCli(secret_sources={"VLLM_API_KEY": "TT_MODEL_API_KEY"})
    service = render_service(client=client, secrets={"VLLM_API_KEY": "sesame", "my.key": "sesame"})
    assert "sesame" not in str(service)
    assert service["environment"]["VLLM_API_KEY"].startswith("${TT_MODEL_API_KEY:?")
    assert service["environment"]["my.key"] is None


GPUS = {"driver": "nvidia", "device_ids": ["1", "3"], "capabilities": ["gpu"]}


@pytest.mark.parametrize(
    ("arch", "hardware", "machine", "expected"),
    [
        ("cpu", "cpu", None, {"shm_size": 1 << 30, "ports": ["[::1]:9:9"]}),
        ("gaudi2", "gaudi2x2", None, {"runtime": "habana", "cap_add": ["SYS_NICE"], "ipc": "host"}),
        ("cuda", "gpux2", None, {"deploy": {"resources": {"reservations": {"devices": [GPUS]}}}}),
        ("cuda", "gpux2", HostInfo(nvidia_cdi=True), {"devices": ["nvidia.com/gpu=1", "nvidia.com/gpu=3"]}),
    ],
)
def test_each_vendor_gets_its_device_settings(arch, hardware, machine, expected):
    service = render_service(arch, hardware, machine)
    assert {key: service[key] for key in expected} == expected


def test_selinux_relabels_only_managed_directories():
    service = render_service(
        machine=HostInfo(selinux=True), mounts=[Mount(Path("/a"), "/a", is_managed=True), Mount(Path("/b"), "/b")]
    )
    assert [volume["bind"].get("selinux") for volume in service["volumes"]] == ["z", None]

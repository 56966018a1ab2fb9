"""Which devices a container uses. No real container runs, since a privileged one would occupy every test's chips."""

from dataclasses import replace
from pathlib import Path

import pytest
from support.manifests import LABEL

from ttmodel.engine.containers import Container
from ttmodel.engine.servers import ServerInstance
from ttmodel.launch.host_info import HostInfo
from ttmodel.launch.vendors import make_placeholder_nodes

DEFAULT_CONTAINER = Container(
    "id", "name", "image", "running", 0, 0, 0, False, 0, "", {}, (), (), (), (), False, False, {}
)
NODE = Path("/dev/tenstorrent/1")


@pytest.mark.parametrize(
    ("arch", "fields", "expected_ids"),
    [
        ("blackhole", {"shares_ipc": True, "mounts": (Path("/dev/shm"), Path("/home"))}, []),
        ("blackhole", {"labels": {f"{LABEL}.devices": "1,10"}}, [1]),
        ("blackhole", {"labels": {f"{LABEL}.devices": "1", f"{LABEL}.host-root": "/elsewhere"}}, []),
        ("blackhole", {"devices": (NODE,)}, [1]),
        ("blackhole", {"privileged": True}, []),
        ("blackhole", {"privileged": True, "shares_ipc": True}, [0, 1]),
        ("blackhole", {"devices": (NODE.parent,), "shares_ipc": True}, [0, 1]),
        ("blackhole", {"mounts": (Path("/dev"),), "shares_ipc": True}, [0, 1]),
        ("gaudi2", {"env": {"HABANA_VISIBLE_DEVICES": "all"}}, [0, 1]),
        ("gaudi2", {"env": {"HABANA_VISIBLE_DEVICES": "1"}}, [1]),
        ("gaudi2", {"labels": {f"{LABEL}.devices": "1"}}, []),
        ("cuda", {"gpus": ("all",)}, [0, 1]),
        ("cuda", {"gpus": ("0",), "labels": {f"{LABEL}.nvidia-devices": "1"}}, [1]),
    ],
)
def test_container_fields_determine_the_used_devices(arch, fields, expected_ids):
    nodes = make_placeholder_nodes(HostInfo(), arch, [0, 1])
    assert [
        node.id for node in nodes if ServerInstance(replace(DEFAULT_CONTAINER, **fields)).uses_node(HostInfo(), node)
    ] == expected_ids

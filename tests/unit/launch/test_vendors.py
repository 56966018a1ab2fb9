from dataclasses import replace
from pathlib import Path

import pytest
from support import factories
from support.hosts import make_hardware_edit

from ttmodel.errors import Error
from ttmodel.export.formats.shell import iter_run_options
from ttmodel.launch.host_info import HostInfo
from ttmodel.launch.launch import Mount, Placement, make_launch, make_reset_launch
from ttmodel.launch.vendors import EngineCapabilities, check_driver, find_host_errors, make_placeholder_nodes

READY_HOST = HostInfo(hugepages_mounted=True, hugepages=4)
DOCKER = EngineCapabilities()
PODMAN = EngineCapabilities("podman", cdi=True)
ROOTLESS_DOCKER = replace(DOCKER, rootless=True)
ROOTLESS_PODMAN = replace(PODMAN, rootless=True)
HARDWARE = {"blackhole": "p150x2", "gaudi2": "gaudi2x2", "cuda": "gpux2", "cpu": "cpu"}
ACCESS_FLAGS = ("--device", "--gpus", "--runtime", "--cap-add", "--ipc", "--shm-size", "--mount", "--group-add")


def make_nodes(arch, group=None):
    if arch == "cpu":
        return ()
    return tuple(replace(node, group=group) for node in make_placeholder_nodes(READY_HOST, arch, [1, 3]))


def make_test_launch(arch, host=READY_HOST, engine=DOCKER, group=None, mounts=(), device_nodes=None, **serve):
    document = factories.make_document("vllm-plugin" if arch == "blackhole" else "vllm", **serve)
    make_hardware_edit(arch, HARDWARE[arch])(document)
    placement = Placement(
        "image", host, engine, device_nodes or make_nodes(arch, group), 1000, 100, port=1, mounts=mounts
    )
    return make_launch(factories.build_workload(document), placement)


def get_access_options(container_launch):
    return [" ".join(option) for option in iter_run_options(container_launch) if option[0] in ACCESS_FLAGS]


def test_tenstorrent_gets_nodes_host_ipc_and_hugepages_unless_iommu_is_enabled():
    base = [*(f"--device /dev/tenstorrent/{node_id}:/dev/tenstorrent/{node_id}" for node_id in (1, 3)), "--ipc host"]
    assert get_access_options(make_test_launch("blackhole")) == [
        *base,
        "--mount type=bind,src=/dev/hugepages-1G,dst=/dev/hugepages-1G",
    ]
    assert get_access_options(make_test_launch("blackhole", HostInfo(iommu=True))) == base


def test_gaudi_gets_its_runtime_and_a_manifest_cannot_extend_device_access():
    launch = make_test_launch("gaudi2", env={"HABANA_VISIBLE_DEVICES": "all", "HABANA_VISIBLE_MODULES": "0,1,2"})
    assert get_access_options(launch) == ["--runtime habana", "--cap-add SYS_NICE", "--ipc host"]
    assert {name: value for name, value in launch.env.items() if "VISIBLE" in name} == {"HABANA_VISIBLE_DEVICES": "1,3"}


@pytest.mark.parametrize(
    ("spec", "engine", "cdi"),
    [
        (False, EngineCapabilities(cdi=True), False),
        (True, DOCKER, False),
        (True, EngineCapabilities(cdi=True), True),
        (True, PODMAN, True),
    ],
)
def test_nvidia_uses_cdi_if_host_and_engine_support_it(spec, engine, cdi):
    devices = ["--device nvidia.com/gpu=1", "--device nvidia.com/gpu=3"] if cdi else ['--gpus "device=1,3"']
    gpus = tuple(replace(gpu, cdi_names=(str(gpu.id),) if spec else ()) for gpu in make_nodes("cuda"))
    assert get_access_options(make_test_launch("cuda", HostInfo(nvidia_cdi=spec), engine, device_nodes=gpus)) == [
        *devices,
        "--ipc host",
    ]


def test_the_cpu_gets_only_shared_memory():
    assert get_access_options(make_test_launch("cpu")) == ["--shm-size 1024m"]


@pytest.mark.parametrize(
    ("engine", "group", "user", "groups"),
    [
        (DOCKER, None, "1000:100", ()),
        (DOCKER, 44, "1000:100", ("44",)),
        (ROOTLESS_DOCKER, None, "0:0", ()),
        (ROOTLESS_PODMAN, 44, "0:0", ("keep-groups",)),
    ],
)
def test_the_caller_and_the_devices_group_are_mapped_for_each_engine(engine, group, user, groups):
    launch = make_test_launch("blackhole", engine=engine, group=group)
    assert (launch.user, launch.groups) == (user, groups)


def test_selinux_relabels_only_managed_directories_with_the_shared_label():
    mounts = (Mount(Path("/managed"), "/cache", is_managed=True), Mount(Path("/external"), "/hf-cache", read_only=True))
    options = list(iter_run_options(make_test_launch("cpu", HostInfo(selinux=True), mounts=mounts)))
    assert [option[-1] for option in options if option[0] in ("--volume", "--mount", "--security-opt")] == [
        "label=disable",
        "/managed:/cache:z",
        "type=bind,src=/external,dst=/hf-cache,readonly",
    ]


def test_reset_container_gets_only_its_nodes():
    reset = make_reset_launch("reset", Placement("image", READY_HOST, DOCKER, make_nodes("blackhole"), 1000, 100))
    assert (reset.entrypoint, list(reset.device_access.devices)) == (
        "tt-smi",
        ["/dev/tenstorrent/1", "/dev/tenstorrent/3"],
    )


@pytest.mark.parametrize(
    ("arch", "host", "engine", "group", "groups", "expected_message"),
    [
        ("blackhole", READY_HOST, DOCKER, None, [], None),
        ("blackhole", HostInfo(iommu=True), DOCKER, None, [], None),
        ("blackhole", HostInfo(), DOCKER, None, [], "No hugetlbfs"),
        ("blackhole", replace(READY_HOST, hugepages=1), DOCKER, None, [], "has 1 hugepages of 1 GiB, but needs 2"),
        ("blackhole", READY_HOST, DOCKER, 44, [1], "you are not in it"),
        ("blackhole", READY_HOST, DOCKER, 44, None, None),
        ("blackhole", READY_HOST, ROOTLESS_DOCKER, 44, [44], "rootless Docker drops your groups"),
        ("blackhole", READY_HOST, ROOTLESS_PODMAN, 44, [44], None),
        ("gaudi2", HostInfo(), DOCKER, None, [], "no `habana` runtime"),
        ("gaudi2", HostInfo(), EngineCapabilities(runtimes=("habana",)), None, [], None),
        ("cuda", HostInfo(), PODMAN, None, [], "no CDI spec"),
    ],
)
def test_host_errors_are_detected_before_startup(arch, host, engine, group, groups, expected_message):
    errors = find_host_errors(host, arch, make_nodes(arch, group), engine, groups)
    assert [expected_message in error.cause for error in errors] == ([True] if expected_message else [])


@pytest.mark.parametrize(
    ("version", "expected_message"),
    [("2.4.9", "2.5 or later"), ("2.5", None), ("2.10.3-rc1", None), ("2.11.0", "2.10 or earlier"), ("dev", None)],
)
def test_driver_range_compares_numerically_and_bounds_match_by_prefix(version, expected_message):
    document = factories.make_document() | {"extensions": {"version": 1, "driver": {"min": "2.5", "max": "2.10"}}}
    arguments = HostInfo(drivers={"tenstorrent": version}), "blackhole", factories.parse_document(document).extensions
    if expected_message:
        with pytest.raises(Error, match=expected_message):
            check_driver(*arguments)
    else:
        assert check_driver(*arguments) is None

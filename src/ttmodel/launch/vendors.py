"""What each vendor's devices require from a container, a host and a cluster."""

import json
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ttmodel.errors import Error, IncompatibleHostError, UsageError
from ttmodel.launch.host_info import DeviceNode, HostInfo
from ttmodel.manifest.hardware import BOARDS, VENDORS
from ttmodel.manifest.model import Extensions
from ttmodel.manifest.profiles import Profile
from ttmodel.utils.formatting import format_list

HUGEPAGES_DIRECTORY = "/dev/hugepages-1G"
NODE_PATHS = {"tenstorrent": "dev/tenstorrent/{}", "gaudi": "dev/accel/accel{}", "nvidia": "dev/nvidia{}"}
GAUDI_ENV = {"OMPI_MCA_btl_vader_single_copy_mechanism": "none"}
GAUDI_CAPABILITIES = ("SYS_NICE",)
DRA_DRIVER = "tenstorrent.com"
BOARDS_OF_MESH = {"T3K": ["n300"], "QB2": ["p300"]}
# Revisions of the DRA driver spell a Galaxy in two ways.
GALAXY_BOARDS = {"wormhole_b0": ["galaxy-wormhole", "wh-galaxy"], "blackhole": ["galaxy-blackhole", "bh-galaxy"]}
GALAXY_CHIPS = 32
GALAXY_TRAY_CHIPS = 8
BOARD_ARCHS = {
    **{board: arch for board, (arch, _) in BOARDS.items()},
    **{board: arch for arch, boards in GALAXY_BOARDS.items() for board in boards},
}
CDI_KIND = "nvidia.com/gpu"
GENERATE_CDI_SPEC = "`sudo nvidia-ctk cdi generate --output=/etc/cdi/nvidia.yaml`"
CREATE_GPU_NODES = "Run `sudo nvidia-smi`, which creates the device nodes. nvidia-persistenced does that at each boot."


@dataclass(frozen=True)
class EngineCapabilities:
    """The properties of the container engine that affect a launch."""

    name: str = "docker"
    rootless: bool = False
    runtimes: tuple[str, ...] = ()
    cdi: bool = False
    remaps_users: bool = False
    log_driver: str = "json-file"
    has_init: bool = True


@dataclass(frozen=True)
class DeviceAccess:
    """The container settings that grant access to a set of devices."""

    devices: Mapping[str, Path] = frozendict()
    """Container path to host path."""
    mounts: Mapping[str, Path] = frozendict()
    env: Mapping[str, str] = frozendict()
    host_ipc: bool = False
    runtime: str | None = None
    capabilities: tuple[str, ...] = ()
    gpus: tuple[str, ...] = ()
    cdi_devices: tuple[str, ...] = ()


def _build_tenstorrent_access(
    host_info: HostInfo, nodes: Sequence[DeviceNode], runtime: EngineCapabilities
) -> DeviceAccess:
    """Grant individual nodes, because UMD locks every chip that it sees. Its locks in /dev/shm need host IPC."""
    needs_hugepages = host_info.hugepages_mounted or not host_info.iommu
    return DeviceAccess(
        devices={f"/dev/tenstorrent/{node.id}": node.path for node in nodes},
        mounts={HUGEPAGES_DIRECTORY: host_info.root / HUGEPAGES_DIRECTORY[1:]} if needs_hugepages else {},
        host_ipc=True,
    )


def _build_gaudi_access(host_info: HostInfo, nodes: Sequence[DeviceNode], runtime: EngineCapabilities) -> DeviceAccess:
    env = {"HABANA_VISIBLE_DEVICES": ",".join(str(node.id) for node in nodes), **GAUDI_ENV}
    return DeviceAccess(env=env, host_ipc=True, runtime="habana", capabilities=GAUDI_CAPABILITIES)


def _build_nvidia_access(host_info: HostInfo, nodes: Sequence[DeviceNode], runtime: EngineCapabilities) -> DeviceAccess:
    selectors = tuple(node.selector or str(node.id) for node in nodes)
    if runtime.name == "podman" or (runtime.cdi and all(node.cdi_names for node in nodes)):
        names = (next(iter(node.cdi_names), selector) for node, selector in zip(nodes, selectors, strict=True))
        return DeviceAccess(host_ipc=True, cdi_devices=tuple(f"{CDI_KIND}={name}" for name in names))
    return DeviceAccess(host_ipc=True, gpus=selectors)


DEVICE_ACCESS_BUILDERS: dict[str, Callable[[HostInfo, Sequence[DeviceNode], EngineCapabilities], DeviceAccess]] = {
    "tenstorrent": _build_tenstorrent_access,
    "gaudi": _build_gaudi_access,
    "nvidia": _build_nvidia_access,
    "cpu": lambda *_: DeviceAccess(),
}


@dataclass(frozen=True)
class DeviceOverrides:
    """Overrides for a cluster that differs from the vendor's documentation."""

    board: str | None = None
    resource: str | None = None
    hugepages_gib: int | None = None


@dataclass(frozen=True)
class Hugepages:
    """A request for `gib` GiB of hugepages of the page size `size`, mounted at `directory`."""

    size: str
    directory: str
    gib: int


@dataclass(frozen=True)
class ResourceRequirements:
    """What a pod requests from Kubernetes. Pods never share devices, so they do not need host IPC."""

    resources: Mapping[str, int] = frozendict()
    claim: Mapping[str, object] | None = None
    """The `devices` of a ResourceClaim."""
    hugepages: Hugepages | None = None
    env: Mapping[str, str] = frozendict()
    capabilities: tuple[str, ...] = ()


def _get_board_names(arch: str, profile: Profile) -> list[str]:
    """Return the DRA driver's names for the boards of `profile`, or none if any single-chip device will do."""
    label = (profile.hardware or profile.mesh_device or "").lower()
    # N150s cannot form a T3K mesh, so that label stands for the single-chip nodes of a Galaxy.
    is_galaxy_tray = profile.mesh_device == "T3K" and label.startswith("n150")
    if "galaxy" in label or profile.chips == GALAXY_CHIPS or is_galaxy_tray:
        return GALAXY_BOARDS.get(arch, [])
    if profile.mesh_device in BOARDS_OF_MESH:
        return BOARDS_OF_MESH[profile.mesh_device]
    match = re.match("[np][0-9]00|[np]150", label)
    return [match[0]] if match else []


def _build_tenstorrent_requirements(arch: str, profile: Profile, devices: DeviceOverrides) -> ResourceRequirements:
    """Return the requirements in device nodes. An N300 has one, and a P300 has two, which are claimed together."""
    boards = [devices.board] if devices.board else _get_board_names(arch, profile)
    node_count = math.ceil(profile.chips / 2) if boards == ["n300"] else profile.chips
    pages = Hugepages("1Gi", HUGEPAGES_DIRECTORY, profile.chips)
    if devices.resource:
        return ResourceRequirements({devices.resource: node_count}, hugepages=pages)
    attributes = f'device.attributes["{DRA_DRIVER}"]'
    if boards:
        expression = " || ".join(f"{attributes}.boardName == {json.dumps(board)}" for board in boards)
    else:
        expression = f'{attributes}.chipArch == "{arch}" && {attributes}.chipCount == 1'
    selectors = [{"cel": {"expression": expression}}]
    is_paired = boards == ["p300"] and node_count % 2 == 0
    groups = {f"board-{number}": 2 for number in range(node_count // 2)} if is_paired else {"chips": node_count}
    claim: dict[str, object] = {
        "requests": [
            {"name": name, "exactly": {"deviceClassName": DRA_DRIVER, "count": size, "selectors": selectors}}
            for name, size in groups.items()
        ]
    }
    # Arbitrary chips of a Galaxy are not connected to each other.
    is_within_tray = 1 < node_count <= GALAXY_TRAY_CHIPS and any(
        board in GALAXY_BOARDS.get(arch, ()) for board in boards
    )
    if is_paired or is_within_tray:
        claim["constraints"] = [{"requests": [name], "matchAttribute": f"{DRA_DRIVER}/trayID"} for name in groups]
    return ResourceRequirements(claim=claim, hugepages=pages)


REQUIREMENT_BUILDERS: dict[str, Callable[[str, Profile, DeviceOverrides], ResourceRequirements]] = {
    "tenstorrent": _build_tenstorrent_requirements,
    "gaudi": lambda _, profile, devices: ResourceRequirements(
        {devices.resource or "habana.ai/gaudi": profile.chips}, env=GAUDI_ENV, capabilities=GAUDI_CAPABILITIES
    ),
    "nvidia": lambda _, profile, devices: ResourceRequirements({devices.resource or "nvidia.com/gpu": profile.chips}),
    "cpu": lambda *_: ResourceRequirements(),
}


def get_resource_requirements(arch: str, profile: Profile, devices: DeviceOverrides) -> ResourceRequirements:
    """Return what a pod requests for `profile`. Raises `UsageError` if `devices` does not apply to the package."""
    if devices.board:
        _check_board(devices.board, arch)
    if devices.resource and not profile.chips:
        raise UsageError("--device-resource is given, but this package runs on the CPU", "Remove the option.")
    requirements = REQUIREMENT_BUILDERS[VENDORS[arch]](arch, profile, devices)
    if devices.hugepages_gib is None:
        return requirements
    if devices.hugepages_gib == 0:
        return replace(requirements, hugepages=None)
    hugepages = requirements.hugepages or Hugepages("2Mi", "/dev/hugepages", 0)
    return replace(requirements, hugepages=replace(hugepages, gib=devices.hugepages_gib))


def _check_board(board: str, arch: str) -> None:
    if VENDORS[arch] != "tenstorrent":
        raise UsageError(f"--board names a Tenstorrent board, but this package is for {arch}", "Remove --board.")
    board_arch = BOARD_ARCHS.get(board, arch)
    if board_arch != arch:
        choices = format_list(name for name, (candidate_arch, _) in BOARDS.items() if candidate_arch == arch)
        raise UsageError(f"{board} is a {board_arch} board, but this package is for {arch}", f"Use one of {choices}.")


def make_placeholder_nodes(host_info: HostInfo, arch: str, ids: Sequence[int]) -> tuple[DeviceNode, ...]:
    """Return nodes with `ids`, for printing a launch on a host that does not have the devices."""
    return tuple(DeviceNode(number, arch, host_info.root / NODE_PATHS[VENDORS[arch]].format(number)) for number in ids)


def find_host_errors(
    host_info: HostInfo,
    arch: str,
    nodes: Sequence[DeviceNode],
    runtime: EngineCapabilities,
    groups: Sequence[int] | None,
) -> Iterator[Error]:
    """Yield the errors that would make a startup on `nodes` fail. `groups` are the caller's, or None for root."""
    vendor = VENDORS[arch]
    if vendor == "tenstorrent":
        hugepages_error = find_hugepages_error(host_info, len(nodes))
        if hugepages_error:
            yield hugepages_error
    if vendor == "gaudi" and "habana" not in runtime.runtimes:
        yield IncompatibleHostError(
            "The engine has no `habana` runtime, through which containers get Gaudi devices",
            "Install habanalabs-container-runtime, add it to /etc/docker/daemon.json, and restart the engine.",
        )
    if vendor == "nvidia" and runtime.name == "podman" and not all(node.cdi_names for node in nodes):
        yield make_gpu_support_error(host_info, nodes, runtime)
    restricted_node = next((node for node in nodes if node.group is not None), None)
    if restricted_node and groups is not None and restricted_node.group not in groups:
        yield IncompatibleHostError(
            f"Only the group {restricted_node.group} may open {restricted_node.path}, and you are not in it",
            "Join that group and log in again, or set the nodes to mode 0666 in the driver's udev rule.",
        )
    elif restricted_node and runtime.rootless and runtime.name == "docker":
        yield IncompatibleHostError(
            f"Only the group {restricted_node.group} may open {restricted_node.path}, "
            "and rootless Docker drops your groups",
            "Set the nodes to mode 0666 in the driver's udev rule, or use Podman or a rootful engine.",
        )


def make_gpu_support_error(host_info: HostInfo, nodes: Sequence[DeviceNode], runtime: EngineCapabilities) -> Error:
    """Return the error for an engine that cannot give the NVIDIA GPUs `nodes` to a container."""
    unlisted = [f"{node.id} (/dev/{node.path.name})" for node in nodes if not node.cdi_names]
    if host_info.nvidia_cdi and runtime.cdi and unlisted:
        return IncompatibleHostError(
            f"The host's CDI spec for {CDI_KIND} has no device for GPU {format_list(unlisted)}",
            f"Generate it again with {GENERATE_CDI_SPEC}, or choose other GPUs with --device-id.",
        )
    if runtime.name == "podman":
        return IncompatibleHostError(
            "Podman reaches NVIDIA GPUs through CDI, and this host has no CDI spec for them",
            f"Install nvidia-container-toolkit, and run {GENERATE_CDI_SPEC}.",
        )
    return IncompatibleHostError(
        "The engine cannot give NVIDIA GPUs to containers",
        "Install nvidia-container-toolkit, and restart the engine. `pull` and `serve --print` work without it.",
    )


def make_missing_node_error(host_info: HostInfo, arch: str) -> Error:
    """Return the error for a host that has hardware of `arch`, but no device node for it."""
    if arch == "cuda" and host_info.wsl_gpu:
        return IncompatibleHostError(
            "This host is WSL 2, whose GPU (/dev/dxg) has no /dev/nvidiaN device node, so tt-model cannot use it",
            "Use a Linux host to serve on a GPU.",
        )
    cause = f"This host has {arch} hardware on its PCI bus, but no device node for it"
    if arch == "cuda" and "nvidia" in host_info.drivers:
        return IncompatibleHostError(cause, CREATE_GPU_NODES)
    return IncompatibleHostError(cause, f"Install or load the {VENDORS[arch].title()} kernel driver.")


def make_missing_gpu_error(gpu: DeviceNode) -> Error:
    """Return the error for one of the host's `gpus_without_node`."""
    return IncompatibleHostError(
        f"GPU {gpu.id} at {gpu.pci_address} has no device node /dev/{gpu.path.name}", CREATE_GPU_NODES
    )


def find_hugepages_error(host_info: HostInfo, node_count: int) -> Error | None:
    """Return the error for too few hugepages, or None. Without an IOMMU, each node needs one 1 GiB page."""
    fix = "Run tt-system-tools' hugepages-setup.sh and mount /dev/hugepages-1G, or turn the IOMMU on."
    if host_info.iommu:
        return None
    if not host_info.hugepages_mounted:
        return IncompatibleHostError(
            f"No hugetlbfs with 1 GiB hugepages is mounted at {HUGEPAGES_DIRECTORY}, and the IOMMU is off", fix
        )
    if host_info.hugepages < node_count:
        return IncompatibleHostError(
            f"This host has {host_info.hugepages} hugepages of 1 GiB, but needs {node_count} (one per chip)", fix
        )
    return None


def check_driver(host_info: HostInfo, arch: str, extensions: Extensions) -> None:
    """Raise `Error` if the host's driver version is known and is outside the range in `extensions`.

    A bound includes all versions that begin with it: `max: 1.24` allows 1.24.1.
    """
    vendor = VENDORS[arch]
    version = host_info.drivers.get(vendor)
    actual = _parse_version(version or "")
    if not actual:
        return
    minimum = _parse_version(extensions.min_driver_version or "")
    maximum = _parse_version(extensions.max_driver_version or "")
    zero_padded = actual + [0] * 9
    if zero_padded[: len(minimum)] < minimum:
        expected = f"{extensions.min_driver_version} or later"
    elif actual[: len(maximum)] > maximum:
        expected = f"{extensions.max_driver_version} or earlier"
    else:
        return
    raise IncompatibleHostError(
        f"The package needs the {vendor.title()} driver {expected}, but this host has {version}",
        "Install a matching driver, or add --force to try anyway.",
    )


def _parse_version(version: str) -> list[int]:
    match = re.match(r"\d+(\.\d+)*", version)
    return [int(part) for part in match[0].split(".")] if match else []

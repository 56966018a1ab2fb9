"""Finds accelerators in files and through NVML. Opening a Tenstorrent device would change its power state."""

import re
import stat
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from ttmodel.errors import suppress_and_log
from ttmodel.host import cdi, nvml
from ttmodel.host.device_memory import get_chip_memory
from ttmodel.launch.host_info import DeviceNode, HostInfo
from ttmodel.manifest.hardware import parse_hardware

PCI_ARCHS = {
    ("0x1e52", "0xb140"): "blackhole",
    ("0x1e52", "0x401e"): "wormhole_b0",
    ("0x1e52", "0xfaca"): "grayskull",
    ("0x1da3", "0x1000"): "gaudi",
    ("0x1da3", "0x1020"): "gaudi2",
    ("0x1da3", "0x1060"): "gaudi3",
    ("0x1da3", "0x1063"): "gaudi3",
}
NVIDIA = "0x10de"
DISPLAY_CLASS = "0x03"
GALAXIES = {"galaxy-wormhole": "wormhole_b0", "galaxy-blackhole": "blackhole"}
HUGEPAGES_MOUNT = re.compile(r"^\S+ /dev/hugepages-1G hugetlbfs \S*pagesize=(1024M|1G)", re.MULTILINE)

INSTRUCTION_SETS = re.compile(
    r"s?sse|pni|avx|amx|fma|f16c|bmi|abm|adx|popcnt|movbe|v?aes|v?pclmul|sha|gfni|asimd|sve|sme(?:2|[a-z0-9]{3,})|"
    r"bf16|i8mm|fphp|atomics|crc32"
)
"""The flags that a compiler may use, on x86 and on Arm. The others change with the kernel and its settings."""


def read_host_file(path: Path) -> str:
    """Return the stripped text of `path`. It is empty if reading fails, as it does for telemetry during a reset."""
    with suppress_and_log(OSError):
        if path.is_file():  # Most of these files are optional, so a missing one is not worth logging.
            return path.read_text(errors="replace").strip()
    return ""


def read_host_info(root: Path) -> HostInfo:
    """Return the accelerators, drivers and memory of the host whose /dev, /proc and /sys are under `root`."""
    on_bus = tuple(dict.fromkeys(filter(None, map(_read_pci_arch, (root / "sys/bus/pci/devices").glob("*")))))
    tenstorrent_nodes = list(_iter_tenstorrent_nodes(root, on_bus))
    iommu_types = (
        read_host_file(_get_tenstorrent_sysfs_path(root, node.id) / "device/iommu_group/type")
        for node in tenstorrent_nodes
    )
    drivers = {
        "tenstorrent": read_host_file(root / "sys/module/tenstorrent/version"),
        "gaudi": read_host_file(root / "sys/module/habanalabs/version"),
        "nvidia": read_host_file(root / "sys/module/nvidia/version")
        or _extract_group(r"\s(\d+\.\d+[.\d]*)\s", read_host_file(root / "proc/driver/nvidia/version")),
    }
    gpus = _find_gpus(root)
    cdi_devices = cdi.read_cdi_devices(root) if gpus else {}
    usable_gpus = [replace(gpu, cdi_names=cdi.find_cdi_names(gpu, cdi_devices)) for gpu in gpus if gpu.path.exists()]
    nodes = (*tenstorrent_nodes, *_iter_gaudi_nodes(root), *usable_gpus)
    hugepage_count_text = read_host_file(root / "sys/kernel/mm/hugepages/hugepages-1048576kB/nr_hugepages")
    ram_kib = _extract_group(r"MemTotal:\s*(\d+) kB", read_host_file(root / "proc/meminfo"))
    return HostInfo(
        root=root,
        nodes=tuple(
            replace(node, chip_memory=node.chip_memory or get_chip_memory(node.arch, node.card)) for node in nodes
        ),
        drivers={vendor: version for vendor, version in drivers.items() if version},
        on_bus=on_bus,
        hugepages_mounted=bool(HUGEPAGES_MOUNT.search(read_host_file(root / "proc/mounts"))),
        hugepages=int(_extract_group(r"(\d+)", hugepage_count_text) or 0),
        iommu=bool(tenstorrent_nodes) and all(iommu_type.startswith("DMA") for iommu_type in iommu_types),
        selinux=read_host_file(root / "sys/fs/selinux/enforce") == "1",
        nvidia_cdi=bool(cdi_devices),
        ram=int(ram_kib or 0) * 1024 or None,
        features=_read_cpu_features(root),
        gpus_without_node=tuple(gpu for gpu in gpus if not gpu.path.exists()),
        wsl_gpu=(root / "dev/dxg").exists(),
    )


def _read_cpu_features(root: Path) -> tuple[str, ...]:
    """Return the instruction sets of the first processor only, because the kernel is slow to describe hundreds."""
    with suppress_and_log(OSError), (root / "proc/cpuinfo").open(errors="replace") as lines:
        flags = next((line.partition(":")[2] for line in lines if line.startswith(("flags", "Features"))), "")
        return tuple(sorted(set(filter(INSTRUCTION_SETS.match, flags.split()))))
    return ()


def _iter_tenstorrent_nodes(root: Path, on_bus: tuple[str, ...]) -> Iterator[DeviceNode]:
    for number, path in _list_numbered_nodes(root / "dev/tenstorrent", ""):
        sysfs_directory = _get_tenstorrent_sysfs_path(root, number)
        card = read_host_file(sysfs_directory / "tt_card_type")
        hardware = parse_hardware(card)
        card_arch = hardware.arch if hardware else GALAXIES.get(card)
        bus_arch = next((arch for arch in on_bus if arch in GALAXIES.values()), "unknown")
        yield DeviceNode(
            id=number,
            arch=_read_pci_arch(sysfs_directory / "device") or card_arch or bus_arch,
            path=path,
            card=card,
            chips=2 if card.startswith("n300") else 1,
            board=read_host_file(sysfs_directory / "tt_serial").lstrip("0"),
            firmware=read_host_file(sysfs_directory / "tt_fw_bundle_ver") or None,
            group=_get_required_group(path),
        )


def _iter_gaudi_nodes(root: Path) -> Iterator[DeviceNode]:
    """Yield the Gaudi devices. Other vendors use /dev/accel too."""
    for number, path in _list_numbered_nodes(root / "dev/accel", "accel"):
        device = root / f"sys/class/accel/accel{number}/device"
        card = read_host_file(device / "device_type").lower()
        arch = _extract_group("^(gaudi[23]?)", _read_pci_arch(device) or card)
        if arch:
            yield DeviceNode(number, arch, path, card, group=_get_required_group(path))


def _find_gpus(root: Path) -> list[DeviceNode]:
    """Return the NVIDIA GPUs with the indexes of nvidia-smi, including those whose device node does not exist."""
    # NVML comes first, because initializing it creates missing nodes and makes the driver read the UUIDs.
    statuses = nvml.query_gpus() if (root / "proc/driver/nvidia/gpus").is_dir() else {}
    gpus = [replace(gpu, id=index) for index, gpu in enumerate(_read_gpus(root))]
    nvml_gpus = [gpu for gpu in gpus if gpu.selector in statuses]
    if nvml_gpus and all(gpu in nvml_gpus for gpu in gpus if gpu.path.exists()):
        # In a container, the driver's files may list further GPUs, which nvidia-smi does not count.
        gpus = sorted((replace(gpu, id=statuses[gpu.selector].index) for gpu in nvml_gpus), key=lambda gpu: gpu.id)
    memory_by_uuid = {uuid: status.memory_bytes for uuid, status in statuses.items()}
    return [replace(gpu, chip_memory=memory_by_uuid.get(gpu.selector)) for gpu in gpus]


def _read_gpus(root: Path) -> Iterator[DeviceNode]:
    """Yield the GPUs that the driver lists in PCI order, then the nodes that it does not describe. All ids are 0."""
    undescribed = dict(_list_numbered_nodes(root / "dev", "nvidia"))
    directories = (root / "proc/driver/nvidia/gpus").glob("*")
    # A PCI domain has four or more hexadecimal digits.
    for directory in sorted(directories, key=lambda directory: (len(directory.name), directory.name)):
        text = read_host_file(directory / "information")
        minor = _extract_group(r"Device Minor:\s*(\d+)", text)
        if not minor:
            continue
        undescribed.pop(int(minor), None)
        if _extract_group(r"GPU (?:Excluded|Blacklisted):\s*(\w+)", text) == "Yes":
            continue
        path = root / f"dev/nvidia{minor}"
        yield DeviceNode(
            id=0,
            arch="cuda",
            path=path,
            card=_extract_group(r"Model:\s*(.+)", text),
            selector=_extract_group(r"GPU UUID:\s*(GPU-[0-9a-f-]+)\s", text),
            group=_get_required_group(path) if path.exists() else None,
            minor=int(minor),
            pci_address=directory.name,
        )
    for number, path in undescribed.items():
        yield DeviceNode(0, "cuda", path, group=_get_required_group(path), minor=number)


def _read_pci_arch(device: Path) -> str | None:
    """Return the architecture of a PCI accelerator, or None. NVIDIA also makes bridges and sound devices."""
    vendor = read_host_file(device / "vendor")
    if vendor == NVIDIA:
        return "cuda" if read_host_file(device / "class").startswith(DISPLAY_CLASS) else None
    return PCI_ARCHS.get((vendor, read_host_file(device / "device"))) if vendor in ("0x1e52", "0x1da3") else None


def _get_tenstorrent_sysfs_path(root: Path, number: int) -> Path:
    return root / f"sys/class/tenstorrent/tenstorrent!{number}"


def _list_numbered_nodes(directory: Path, prefix: str) -> list[tuple[int, Path]]:
    suffixes = ((path.name.removeprefix(prefix), path) for path in directory.glob(f"{prefix}[0-9]*"))
    return sorted((int(suffix), path) for suffix, path in suffixes if suffix.isdecimal() and path.exists())


def _get_required_group(path: Path) -> int | None:
    status = path.stat()
    return None if status.st_mode & stat.S_IWOTH else status.st_gid


def _extract_group(pattern: str, text: str) -> str:
    match = re.search(pattern, text)
    return match[1] if match else ""

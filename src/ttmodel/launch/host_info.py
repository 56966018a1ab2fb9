"""A host's accelerators, as `host/` observed them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from ttmodel.manifest.published_cache import HardwareInfo

SINGLE_NODE_CARDS = ("p100", "p150", "n150", "n300")


@dataclass(frozen=True)
class DeviceNode:
    """A device node, which is the smallest unit that a container can be given."""

    id: int
    """The number that users see and pass to --device-id. For an NVIDIA GPU it is the index of nvidia-smi."""
    arch: str
    path: Path
    card: str = ""
    chips: int = 1
    """An N300's second chip has no separate node."""
    board: str = ""
    """All the nodes of one board have the same value."""
    firmware: str | None = None
    selector: str = ""
    """The name of this device for the vendor's container runtime."""
    group: int | None = None
    """The group that may open the node, or None if everyone may open it."""
    chip_memory: int | None = None
    """The memory of each chip in bytes, if the driver reports it or the card is known."""
    minor: int | None = None
    """The N of an NVIDIA GPU's /dev/nvidiaN, which may differ from its `id`."""
    pci_address: str = ""
    cdi_names: tuple[str, ...] = ()
    """The names that select exactly this device in the host's CDI specs, with the preferred one first."""

    @property
    def number(self) -> int:
        """The number in the node's path. Labels store it, because it is the same for every user and release."""
        return self.id if self.minor is None else self.minor


@dataclass(frozen=True)
class DeviceUser:
    """A container or a process that is using a node."""

    node: int
    description: str
    release_command: str = ""
    """The command that frees the node, if the container belongs to the caller."""
    is_confirmed: bool = True
    """False for a reservation whose container has not started, and which may still be withdrawn."""


@dataclass(frozen=True)
class HostInfo:
    """The accelerators, drivers and memory of a host."""

    root: Path = Path("/")
    nodes: tuple[DeviceNode, ...] = ()
    drivers: Mapping[str, str] = frozendict()
    """The driver version for each vendor."""
    on_bus: tuple[str, ...] = ()
    """The architectures on the PCI bus, which are visible even when no driver is loaded."""
    hugepages_mounted: bool = False
    hugepages: int = 0
    iommu: bool = False
    selinux: bool = False
    nvidia_cdi: bool = False
    ram: int | None = None
    """The host's memory in bytes, if it is known."""
    features: tuple[str, ...] = ()
    """The processor's instruction sets."""
    gpus_without_node: tuple[DeviceNode, ...] = ()
    """The GPUs that NVIDIA's driver lists, and whose device node does not exist. They keep their index."""
    wsl_gpu: bool = False
    """Whether the host is WSL 2 with a GPU, which has /dev/dxg and no /dev/nvidiaN."""

    @property
    def archs_without_node(self) -> list[str]:
        """The architectures of which the host has hardware, but no device node."""
        archs = [*self.on_bus, *(gpu.arch for gpu in self.gpus_without_node)]
        if self.wsl_gpu:
            archs.append("cuda")
        return [arch for arch in dict.fromkeys(archs) if not self.get_nodes(arch)]

    def get_gpu_ids(self, minors: Sequence[int]) -> tuple[int, ...]:
        """Return the ids of the NVIDIA GPUs with these minors. The minor of an unknown GPU is returned unchanged."""
        ids = {gpu.number: gpu.id for gpu in (*self.get_nodes("cuda"), *self.gpus_without_node)}
        return tuple(sorted(ids.get(minor, minor) for minor in minors))

    def get_hardware_info(self, nodes: Sequence[DeviceNode]) -> HardwareInfo:
        """Return the hardware properties that code compiled on `nodes` depends on."""
        cards = {node.card for node in nodes if node.card}
        firmware_versions = {node.firmware for node in nodes if node.firmware}
        return HardwareInfo(self.features, tuple(sorted(cards)), tuple(sorted(firmware_versions)))

    def get_nodes(self, arch: str) -> list[DeviceNode]:
        """Return the nodes of the architecture `arch`."""
        return [node for node in self.nodes if node.arch == arch]

    def count_chips(self, arch: str) -> int:
        """Return the number of chips of the architecture `arch`."""
        return sum(node.chips for node in self.get_nodes(arch))

    def get_memory_bytes(self, arch: str, chips: int) -> int | None:
        """Return the total memory of the largest `chips` chips, or the RAM if `chips` is 0. None means unknown."""
        if not chips:
            return self.ram
        sizes = [node.chip_memory or 0 for node in self.get_nodes(arch) for _ in range(node.chips)]
        if chips > len(sizes) or not all(sizes):
            return None
        return sum(sorted(sizes)[-chips:])

    def get_board_nodes(self, node: DeviceNode) -> list[DeviceNode]:
        """Return the nodes that are allocated together with `node`, including it.

        A Galaxy's nodes may share a serial number, but are allocated separately.
        """
        board_nodes = [other for other in self.get_nodes(node.arch) if node.board and other.board == node.board]
        return board_nodes if len(board_nodes) == 2 else [node]

    def get_nodes_affected_by_reset(self, node: DeviceNode) -> list[DeviceNode]:
        """Return the nodes that are, or may be, on the same board as `node`, including it."""
        return [other for other in self.get_nodes(node.arch) if other == node or _can_share_board(node, other)]


def _can_share_board(node: DeviceNode, other: DeviceNode) -> bool:
    if node.card.startswith(SINGLE_NODE_CARDS) or other.card.startswith(SINGLE_NODE_CARDS):
        return False
    is_serial_unknown = not node.board or not other.board
    return node.card.startswith("galaxy") or node.board == other.board or is_serial_unknown

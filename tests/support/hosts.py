"""Recorded hosts: directories for TT_MODEL_HOST_ROOT, whose device nodes are equivalent to /dev/null."""

import os
import stat
from dataclasses import dataclass
from pathlib import Path

from support.manifests import make_profile
from ttmodel.manifest.hardware import parse_hardware

TENSTORRENT, HABANA, NVIDIA = "0x1e52", "0x1da3", "0x10de"
BLACKHOLE, WORMHOLE = "0xb140", "0x401e"
DRIVERS = {
    TENSTORRENT: ("tenstorrent", "2.10.0"),
    HABANA: ("habanalabs", "1.22.0"),
    NVIDIA: ("nvidia", "580.65.06"),
}


@dataclass(frozen=True)
class HostSpec:
    vendor: str
    device: str
    card: str
    boards: int = 1
    nodes_per_board: int = 1


HOST_SPECS = {
    "p100": HostSpec(TENSTORRENT, BLACKHOLE, "p100a"),
    "p150": HostSpec(TENSTORRENT, BLACKHOLE, "p150a"),
    "p300": HostSpec(TENSTORRENT, BLACKHOLE, "p300a", nodes_per_board=2),
    "n150": HostSpec(TENSTORRENT, WORMHOLE, "n150"),
    "n300": HostSpec(TENSTORRENT, WORMHOLE, "n300"),
    "quietbox2": HostSpec(TENSTORRENT, BLACKHOLE, "p300c", boards=2, nodes_per_board=2),
    "t3k": HostSpec(TENSTORRENT, WORMHOLE, "n300", boards=4),
    "galaxy": HostSpec(TENSTORRENT, WORMHOLE, "galaxy-wormhole", nodes_per_board=32),
    "galaxy-blackhole": HostSpec(TENSTORRENT, BLACKHOLE, "galaxy-blackhole", nodes_per_board=32),
    "gaudi2": HostSpec(HABANA, "0x1020", "GAUDI2", boards=8),
    "gaudi3": HostSpec(HABANA, "0x1060", "GAUDI3", boards=8),
    "nvidia": HostSpec(NVIDIA, "0x2330", "NVIDIA H100 80GB HBM3"),
    "cpu": HostSpec("", "", "", boards=0),
}


@dataclass(frozen=True)
class Host:
    """A recorded host. Paths are absolute within `root`."""

    root: Path

    def get_path(self, path):
        return self.root / path.lstrip("/")

    def write(self, path, text):
        self._prepare_path(path).write_text(f"{text}\n")

    def record_device_user(self, node, *, pid=4242, name="python3", uid=1000):
        """Record a plain process that has /dev/tenstorrent/<node> open."""
        ids = "\t".join([str(uid)] * 4)
        self.write(f"/proc/{pid}/comm", name[:15])
        self.write(f"/proc/{pid}/status", f"Name:\t{name[:15]}\nPid:\t{pid}\nUid:\t{ids}\nGid:\t{ids}")
        self.write(f"/proc/{pid}/cgroup", f"0::/user.slice/user-{uid}.slice")
        self.get_path(f"/proc/{pid}/cmdline").write_text(f"{name}\0")
        self._prepare_path(f"/proc/{pid}/fd/{node + 3}").symlink_to(f"/dev/tenstorrent/{node}")
        if (pids := self.get_path(f"/proc/driver/tenstorrent/{node}/pids")).exists():
            pids.write_text(f"{pids.read_text()}{pid}\n")

    def release(self, node):
        """Record that every process has closed the node."""
        for descriptor in self.root.glob("proc/*/fd/*"):
            if descriptor.readlink().name == str(node):
                descriptor.unlink()
        if (pids := self.get_path(f"/proc/driver/tenstorrent/{node}/pids")).exists():
            pids.write_text("")

    def set_device_group(self, gid):
        for node in self.get_path("/dev/tenstorrent").glob("[0-9]*"):
            os.chown(node, -1, gid, follow_symlinks=False)

    def link(self, path, target):
        """Create a relative link, as in sysfs, so that it stays under `root`."""
        self._prepare_path(path).symlink_to(os.path.relpath(target, Path(path).parent))

    def create_node(self, path, mode):
        """Create a device node. Without root, it is a link to /dev/null, and `mode` has no effect."""
        file = self._prepare_path(path)
        try:
            os.mknod(file, stat.S_IFCHR, os.makedev(1, 3))
        except PermissionError:
            file.symlink_to("/dev/null")
        else:
            file.chmod(mode)

    def _prepare_path(self, path):
        self.get_path(path).parent.mkdir(parents=True, exist_ok=True)
        return self.get_path(path)


def record_host(
    root,
    machine,
    boards=None,
    *,
    interleaved=False,
    iommu=False,
    hugepages=True,
    driver=True,
    driver_version=None,
    selinux=False,
    node_mode=0o666,
    cdi=False,
    minors=None,
):
    """Write one of MACHINES into the new directory `root`, with `boards` of its boards if given.

    `interleaved` numbers the nodes across boards, so that a QuietBox 2 pairs 0 with 2 and 1 with 3.
    Without a `driver`, only the PCI devices show. `selinux` is enforcing. `cdi` adds NVIDIA's CDI spec.
    `minors` has the device minor of each NVIDIA GPU in PCI order, which is the order of nvidia-smi.
    """
    host, spec = Host(root), HOST_SPECS[machine]
    boards = spec.boards if boards is None else boards
    count = boards * spec.nodes_per_board
    minors = minors or range(count)
    _write_common_files(host, pages=4 * count if hugepages and spec.vendor == TENSTORRENT else 0, selinux=selinux)
    _write_pci_device(host, "0000:00:00.0", "0x8086", "0x09a2", "0x060000")
    for index in range(count):
        address = f"0000:{index + 1:02x}:00.0"
        pci = _write_pci_device(
            host, address, spec.vendor, spec.device, "0x030200" if spec.vendor == NVIDIA else "0x120000"
        )
        if iommu:
            host.write(f"/sys/kernel/iommu_groups/{index}/type", "DMA-FQ")
            host.link(f"{pci}/iommu_group", f"/sys/kernel/iommu_groups/{index}")
        if not driver:
            continue
        module, version = DRIVERS[spec.vendor][0], driver_version or DRIVERS[spec.vendor][1]
        host.write(f"/sys/module/{module}/version", version)
        if spec.vendor == TENSTORRENT:
            board = index % boards if interleaved else index // spec.nodes_per_board
            _write_tenstorrent_device(host, spec, index, pci, node_mode, board, version)
        elif spec.vendor == HABANA:
            _write_gaudi_device(host, spec, index, pci, node_mode)
        else:
            _write_nvidia_device(host, spec, index, minors[index], address, node_mode, version)
    if cdi:
        _write_cdi_spec(host, minors)
    return host


def _write_common_files(host, pages, selinux):
    host.get_path("/dev/shm").mkdir(parents=True)
    mounts = ["/dev/sda1 / ext4 rw,relatime 0 0", "tmpfs /dev/shm tmpfs rw,nosuid,nodev 0 0"]
    if pages:
        host.get_path("/dev/hugepages-1G").mkdir()
        host.get_path("/dev/hugepages-1G").chmod(0o777)
        mounts.append("hugetlbfs /dev/hugepages-1G hugetlbfs rw,relatime,mode=777,pagesize=1024M 0 0")
    for name in ("nr_hugepages", "free_hugepages"):
        host.write(f"/sys/kernel/mm/hugepages/hugepages-1048576kB/{name}", pages)
    if selinux:
        host.write("/sys/fs/selinux/enforce", 1)
        mounts.append("selinuxfs /sys/fs/selinux selinuxfs rw,relatime 0 0")
    host.write("/proc/mounts", "\n".join(mounts))
    host.write("/proc/meminfo", "MemTotal:       268435456 kB\nMemAvailable:   201326592 kB")
    host.write("/proc/cpuinfo", "processor\t: 0\nmodel name\t: Recorded CPU\nflags\t\t: fpu avx2 avx512f")


def _write_pci_device(host, address, vendor, device, kind):
    directory = f"/sys/devices/pci0000:00/{address}"
    for name, value in {"vendor": vendor, "device": device, "class": kind}.items():
        host.write(f"{directory}/{name}", value)
    host.link(f"/sys/bus/pci/devices/{address}", directory)
    return directory


def _write_tenstorrent_device(host, spec, index, pci, mode, board, version):
    asic = f"{0xA51C0000ABCD0000 + index:016X}"
    host.create_node(f"/dev/tenstorrent/{index}", mode)
    directory = f"{pci}/tenstorrent/tenstorrent!{index}"
    host.write(f"{directory}/tt_card_type", spec.card)
    host.write(f"{directory}/tt_serial", f"{0x0000040B0A4D0000 + board:016X}")
    host.write(f"{directory}/tt_asic_id", asic)
    host.write(f"{directory}/tt_fw_bundle_ver", "19.4.0.0")
    host.link(f"{directory}/device", pci)
    host.link(f"/sys/class/tenstorrent/tenstorrent!{index}", directory)
    release = tuple(int(part) for part in version.split(".")[:2])
    if release >= (2, 5):
        host.get_path(f"/proc/driver/tenstorrent/{index}").mkdir(parents=True)
        host.get_path(f"/proc/driver/tenstorrent/{index}/pids").touch()
    if release >= (2, 6):
        arch = "blackhole" if spec.device == BLACKHOLE else "wormhole"
        host.link(f"/dev/tenstorrent/by-id/{arch}-{asic}", f"/dev/tenstorrent/{index}")


def _write_gaudi_device(host, spec, index, pci, mode):
    host.create_node(f"/dev/accel/accel{index}", mode)
    host.create_node(f"/dev/accel/accel_controlD{index}", mode)
    for name, value in {"device_type": spec.card, "pci_addr": Path(pci).name, "module_id": index}.items():
        host.write(f"{pci}/{name}", value)
    host.link(f"/sys/class/accel/accel{index}/device", pci)


def format_gpu_uuid(index):
    return f"GPU-00000000-0000-0000-0000-{index:012x}"


def _write_nvidia_device(host, spec, index, minor, address, mode, version):
    if index == 0:
        host.create_node("/dev/nvidiactl", mode)
        host.write("/proc/driver/nvidia/version", f"NVRM version: NVIDIA UNIX x86_64 Kernel Module  {version}")
    host.create_node(f"/dev/nvidia{minor}", mode)
    information = {
        "Model": spec.card,
        "GPU UUID": format_gpu_uuid(index),
        "Bus Location": address,
        "Device Minor": minor,
        "GPU Excluded": "No",
    }
    lines = [f"{name}: \t {value}" for name, value in information.items()]
    host.write(f"/proc/driver/nvidia/gpus/{address}/information", "\n".join(lines))


def _write_cdi_spec(host, minors):
    lines = ["cdiVersion: 0.5.0", "kind: nvidia.com/gpu", "devices:"]
    for name, device_minors in {**{index: [minor] for index, minor in enumerate(minors)}, "all": minors}.items():
        lines += [f'- name: "{name}"', "  containerEdits:", "    deviceNodes:"]
        lines += [f"    - path: /dev/nvidia{minor}" for minor in device_minors]
    host.write("/etc/cdi/nvidia.yaml", "\n".join(lines))


def make_hardware_edit(arch, *hardware, default=None):
    """Return an `edit` for `stage` that adds a profile for each hardware label. The first is the default."""

    def edit(manifest):
        tenstorrent = arch in ("blackhole", "wormhole_b0")
        meshes = {label: f"(1, {parse_hardware(label).chips})" if tenstorrent else None for label in hardware}
        profiles = [make_profile(label, hardware=label, mesh_device=mesh) for label, mesh in meshes.items()]
        manifest["arch"] = arch
        manifest["container"] |= {"serve_profiles": profiles, "default_profile": default or hardware[0]}

    return edit

"""Checks the accelerators: their drivers, firmware, permissions and reservations."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from ttmodel.diagnostics.report import CheckResult, DeviceReport
from ttmodel.engine.servers import ServerInstance
from ttmodel.errors import Error
from ttmodel.host.inspector import HostInspector
from ttmodel.launch.host_info import DeviceNode, HostInfo
from ttmodel.launch.scheduling import describe_accelerators
from ttmodel.launch.vendors import (
    EngineCapabilities,
    find_host_errors,
    find_hugepages_error,
    make_missing_gpu_error,
    make_missing_node_error,
)
from ttmodel.manifest.hardware import VENDORS
from ttmodel.servers.hints import HintFormatter
from ttmodel.servers.occupancy import OccupancyInspector, get_user_groups
from ttmodel.servers.reservations import ReservationManager
from ttmodel.utils.formatting import format_list


class DeviceChecker:
    """Checks and describes the host's devices."""

    def __init__(
        self,
        *,
        host: HostInspector,
        occupancy: OccupancyInspector,
        reservations: ReservationManager,
        hints: HintFormatter,
    ) -> None:
        self._host = host
        self._occupancy = occupancy
        self._reservations = reservations
        self._hints = hints

    def check_accelerators(self, runtime: EngineCapabilities | None) -> Iterator[CheckResult]:
        """Yield the checks of the devices and their drivers. `runtime` is None if the engine is unavailable."""
        host_info = self._host.info
        suffix = "" if host_info.nodes else "; packages for the CPU run here"
        yield CheckResult("devices", "ok", describe_accelerators(host_info) + suffix)
        yield from _check_missing_nodes(host_info)
        for arch in dict.fromkeys(node.arch for node in host_info.nodes if node.arch in VENDORS):
            vendor = VENDORS[arch]
            yield CheckResult("driver", "ok", f"{vendor} {host_info.drivers.get(vendor, 'of unknown version')}")
            if vendor == "tenstorrent":
                nodes = host_info.get_nodes(arch)
                yield _check_firmware(nodes)
                yield _check_hugepages(host_info, len(nodes))
            yield from self._check_access(arch, runtime)
        if host_info.selinux:
            detail = "enforcing; containers run unconfined, and only tt-model's directories are relabelled"
            yield CheckResult("selinux", "ok", detail)

    def check_reservations(self, instances: Sequence[ServerInstance]) -> Iterator[CheckResult]:
        """Yield a problem for each device that several of `instances` reserve.

        A replaced server stays, stopped, on the chips of its replacement, and a reset may run there. Neither counts.
        """
        host_info = self._host.info
        instances = [item for item in instances if (item.is_active or item.is_restart_pending) and not item.is_reset]
        for node in host_info.nodes:
            users = [instance for instance in instances if instance.uses_node(host_info, node)]
            if sum(not _is_replaced(user, users) for user in users) <= 1:
                continue
            detail = f"device {node.id} is booked by {' and by '.join(user.description for user in users)}"
            user_server = next((user for user in users if user.is_user_server), None)
            example = f", such as with `{self._hints.format_stop_command(user_server)}`" if user_server else ""
            yield CheckResult("reservations", "problem", detail, f"Stop all but one of them{example}.")

    def list_devices(self, instances: Sequence[ServerInstance]) -> list[DeviceReport]:
        """Return each device node, with the processes and the `instances` that use it."""
        host_info = self._host.info
        archs = {node.arch for node in host_info.nodes}
        users_by_arch = {arch: self._occupancy.list_device_users(host_info, arch, instances) for arch in archs}
        return [
            DeviceReport(
                id=node.id,
                arch=node.arch,
                card=node.card,
                chips=node.chips,
                board=node.board,
                firmware=node.firmware,
                holders=[user.description for user in users_by_arch[node.arch] if user.node == node.id],
                pci_address=node.pci_address or None,
                uuid=node.selector or None,
                memory_bytes=node.chip_memory,
            )
            for node in host_info.nodes
        ]

    def _check_access(self, arch: str, runtime: EngineCapabilities | None) -> list[CheckResult]:
        """Check that containers can open the devices. Without a `runtime`, only the host's problems are reported."""
        nodes = self._host.info.get_nodes(arch)
        # Hugepages have a separate check. A host with the IOMMU on needs none, so they are not reported twice.
        host_info = replace(self._host.info, iommu=True)
        capabilities = runtime or EngineCapabilities(runtimes=("habana",))
        errors = list(find_host_errors(host_info, arch, nodes, capabilities, get_user_groups()))
        if runtime:
            try:
                self._reservations.check_gpu_support(nodes)
            except Error as error:
                errors.append(error)
        if runtime and not errors:
            return [CheckResult("permissions", "ok", f"your containers can open the {arch} devices")]
        return [CheckResult.from_error("permissions", error) for error in errors]


def _is_replaced(instance: ServerInstance, others: Sequence[ServerInstance]) -> bool:
    return not instance.is_active and any(other.is_replacement_for(instance) for other in others)


def _check_missing_nodes(host_info: HostInfo) -> Iterator[CheckResult]:
    for arch in host_info.archs_without_node:
        error = make_missing_node_error(host_info, arch)
        yield CheckResult.from_error("driver", error, "warning" if host_info.nodes else "problem")
    if host_info.get_nodes("cuda"):
        for gpu in host_info.gpus_without_node:
            yield CheckResult.from_error("driver", make_missing_gpu_error(gpu), "warning")


def _check_firmware(nodes: Sequence[DeviceNode]) -> CheckResult:
    unreadable_ids = [node.id for node in nodes if not node.firmware]
    if unreadable_ids:
        fix = "Update the kernel driver if it is old. Otherwise, reset the boards with `tt-smi -r` when they are idle."
        return CheckResult("firmware", "warning", f"unreadable on device {format_list(unreadable_ids)}", fix)
    versions = sorted({str(node.firmware) for node in nodes})
    if len(versions) > 1:
        fix = "Flash one version onto all boards with tt-flash."
        return CheckResult("firmware", "warning", format_list(versions), fix)
    return CheckResult("firmware", "ok", versions[0])


def _check_hugepages(host_info: HostInfo, node_count: int) -> CheckResult:
    error = find_hugepages_error(host_info, node_count)
    if error:
        return CheckResult.from_error("hugepages", error)
    detail = "none are needed with the IOMMU on" if host_info.iommu else f"{host_info.hugepages} of 1 GiB"
    return CheckResult("hugepages", "ok", detail)

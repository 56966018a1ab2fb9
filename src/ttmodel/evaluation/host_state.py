"""Compares the host before and after a qualification, to detect what its server has changed."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any

from ttmodel.host import processes
from ttmodel.host.machine import read_host_info
lazy from ttmodel.engine.servers import ServerInstance, ServerRepository
lazy from ttmodel.host.inspector import HostInspector
lazy from ttmodel.servers.stopper import StopResult

SHORT_ID_LENGTH = 12


@dataclass(frozen=True)
class DeviceState:
    """One device at one time. The fields are stored in the evidence."""

    arch: str
    id: int
    number: int
    firmware: str | None
    processes: int
    """The number of processes that have it open. Those in other containers are not counted, as they may change."""


@dataclass(frozen=True)
class HostState:
    """The host at one time. The fields are stored in the evidence."""

    devices: tuple[DeviceState, ...]
    drivers: dict[str, str]
    hugepages: int
    servers: tuple[str, ...]
    """The short ids of the current user's running servers."""

    def to_json(self) -> dict[str, Any]:
        """Return the stored form. It only counts the servers, because a container's short id is also its hostname."""
        return asdict(self) | {"servers": len(self.servers)}


class HostStateReader:
    """Takes snapshots of the host."""

    def __init__(self, *, host: HostInspector, repository: ServerRepository) -> None:
        self._host = host
        self._repository = repository

    def read_state(self, container_id: str | None = None) -> HostState:
        """Return the current state. The processes of `container_id` are counted like those outside containers."""
        host_info = read_host_info(self._host.info.root)
        devices = []
        for node in host_info.nodes:
            device_processes = processes.list_device_processes(host_info.root, [node])
            process_count = sum(process.container in (None, container_id) for process in device_processes)
            devices.append(DeviceState(node.arch, node.id, node.number, node.firmware, process_count))
        active_servers = [server for server in self._repository.list_user_servers() if server.is_active]
        server_ids = tuple(server.id[:SHORT_ID_LENGTH] for server in active_servers)
        return HostState(tuple(devices), dict(host_info.drivers), host_info.hugepages, server_ids)


def iter_differences(
    before: HostState, after: HostState, server: ServerInstance, stop_result: StopResult | None
) -> Iterator[str]:
    """Describe what has changed. Other servers and their devices are ignored.

    `stop_result` is None if `server` was already running.
    """
    short_id = server.id[:SHORT_ID_LENGTH]
    was_running = short_id in before.servers
    is_running = short_id in after.servers
    if is_running and not was_running:
        yield "the server still runs"
    if was_running and not is_running:
        yield "the server ran before, and has ended"
    if stop_result and stop_result.killed and server.tenstorrent_device_numbers and not stop_result.reset:
        yield "the server had to be killed, and its devices were not reset"
    yield from _iter_device_differences(before, after, server, was_stopped=stop_result is not None)
    if before.drivers != after.drivers:
        yield "the loaded drivers have changed"
    if before.hugepages != after.hugepages:
        yield f"there are {after.hugepages} hugepages, not {before.hugepages}"


def _iter_device_differences(
    before: HostState, after: HostState, server: ServerInstance, *, was_stopped: bool
) -> Iterator[str]:
    current_devices = {(device.arch, device.id): device for device in after.devices}
    for previous in before.devices:
        current = current_devices.get((previous.arch, previous.id))
        if current is None:
            yield f"device {previous.id} has disappeared"
        elif previous.number not in server.device_numbers:
            continue
        elif was_stopped and current.processes > previous.processes:
            yield f"a process still holds device {previous.id}"
        elif current.firmware != previous.firmware:
            yield f"the firmware of device {previous.id} now reads as {current.firmware or 'unknown'}"

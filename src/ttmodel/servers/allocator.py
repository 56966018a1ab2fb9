"""Chooses the chips and the port of a server. It never stops or replaces one."""

import math
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace

from ttmodel.engine.client import ContainerEngine
from ttmodel.engine.servers import (
    ServerInstance,
    ServerRepository,
    collect_confirmed_nodes,
    collect_ports,
    filter_reserving,
)
from ttmodel.errors import DeviceBusyError, Error, PortInUseError, suppress_and_log
from ttmodel.events import Reporter
from ttmodel.host.inspector import HostInspector
from ttmodel.host.ports import find_free_port, is_port_free
from ttmodel.launch.host_info import DeviceNode
from ttmodel.launch.scheduling import choose_nodes
from ttmodel.launch.spec import ServerSpec, StartOptions
from ttmodel.launch.vendors import find_host_errors
from ttmodel.manifest.profiles import Profile
from ttmodel.manifest.version import PackageVersion
from ttmodel.servers.occupancy import OccupancyInspector, get_user_groups
from ttmodel.servers.reservations import ReservationManager
from ttmodel.servers.specs import get_listen_address
from ttmodel.servers.start_request import Reservation, get_container_name
from ttmodel.servers.waiting import ReservationConflictError, WaitTimer


@dataclass(frozen=True)
class ResourceRequest:
    """The chips and the port that one server needs."""

    container_name: str
    arch: str
    chip_count: int
    address: str
    device_ids: Sequence[int] | None
    port: int | None
    replaced_server: ServerInstance | None = None
    """The server that this one replaces. Its devices and port are preferred."""
    reservation_ids: frozenset[str] = frozenset()
    excluded_ports: frozenset[int] = frozenset()

    @classmethod
    def from_spec(
        cls, version: PackageVersion, profile: Profile, spec: ServerSpec, replaced_server: ServerInstance | None = None
    ) -> ResourceRequest:
        """Return what the server of `spec` needs."""
        return cls(
            container_name=get_container_name(version, profile, spec),
            arch=version.manifest.arch,
            chip_count=profile.chips,
            address=get_listen_address(spec),
            device_ids=spec.device_ids,
            port=spec.port,
            replaced_server=replaced_server,
        )

    def with_reservation(self, reservation: Reservation) -> ResourceRequest:
        """Return this request, restricted to the devices and the port of `reservation`."""
        return replace(
            self,
            device_ids=reservation.device_ids or self.device_ids,
            port=reservation.port or self.port,
            reservation_ids=reservation.container_ids,
            excluded_ports=reservation.excluded_ports,
        )

    @property
    def ignored_ids(self) -> frozenset[str]:
        """The containers whose devices and ports this server may use."""
        if self.replaced_server:
            return self.reservation_ids | {self.replaced_server.id}
        return self.reservation_ids


@dataclass(frozen=True)
class Allocation:
    """The devices and the port that were chosen for a server."""

    nodes: tuple[DeviceNode, ...]
    port: int


class DeviceAllocator:
    """Chooses devices and ports that no container or process of any user has. It is thread-safe."""

    def __init__(
        self,
        *,
        engine: ContainerEngine,
        repository: ServerRepository,
        occupancy: OccupancyInspector,
        reservations: ReservationManager,
        host: HostInspector,
        reporter: Reporter,
    ) -> None:
        self._engine = engine
        self._repository = repository
        self._occupancy = occupancy
        self._reservations = reservations
        self._host = host
        self._reporter = reporter
        self._port_lock = threading.Lock()
        self._allocated_ports: list[int] = []

    def check_host(self, arch: str, nodes: Sequence[DeviceNode]) -> None:
        """Raise the first reason why a container of this user cannot use `nodes`, such as a missing permission."""
        for error in find_host_errors(self._host.info, arch, nodes, self._engine.runtime, get_user_groups()):
            raise error

    def check_available(self, request: ResourceRequest, options: StartOptions) -> None:
        """Raise the error that starting would raise for a device or the port, so that it precedes any download.

        A server that has the container name already will be reused, so it is no conflict.
        """
        instances = self._repository.list_live_or_managed()
        reserved_names = [
            instance.canonical_name for instance in filter_reserving(instances) if instance.is_user_server
        ]
        if not request.replaced_server and request.container_name in reserved_names:
            return
        nodes = self._choose_nodes_on_idle_host(request)
        try:
            with suppress_and_log(ReservationConflictError), self.allocate(request, instances) as allocation:
                nodes = allocation.nodes
        except DeviceBusyError as error:
            if error.is_confirmed and not options.wait:
                raise
        self._reservations.check_gpu_support(nodes)

    @contextmanager
    def allocate(self, request: ResourceRequest, instances: Sequence[ServerInstance]) -> Iterator[Allocation]:
        """Choose devices and a port that `instances` leave free. Create the container that reserves them in the block.

        No other thread gets that port during the block, so the replicas of one `up` do not compete for the first free
        one. Raises `DeviceBusyError`, `PortInUseError` or `ReservationConflictError`.
        """
        ignored_ids = request.ignored_ids
        ignored_instances = [instance for instance in instances if instance.id in ignored_ids]
        other_instances = [instance for instance in instances if instance.id not in ignored_ids]
        nodes = self._choose_nodes(request, other_instances, ignored_instances)
        with self._port_lock:
            port = self._choose_port(request, other_instances, ignored_instances)
            self._allocated_ports.append(port)
        try:
            yield Allocation(nodes, port)
        finally:
            with self._port_lock:
                self._allocated_ports.remove(port)

    @contextmanager
    def reserve(self, request: ResourceRequest, options: StartOptions) -> Iterator[Reservation]:
        """Choose the devices and the port, and reserve them and those of the replaced server during the block."""
        busy_timeout = math.inf if options.wait else 0
        timer = WaitTimer(reporter=self._reporter, timeout=options.timeout, busy_timeout=busy_timeout)
        with ExitStack() as exit_stack:
            reservation = None
            while reservation is None:
                try:
                    reservation = self._acquire_reservation(exit_stack, request, timer)
                except ReservationConflictError:
                    timer.pause_after_conflict()
                except DeviceBusyError as error:
                    timer.pause_for_devices(error)
            timer.end_step()
            yield reservation

    def _acquire_reservation(self, exit_stack: ExitStack, request: ResourceRequest, timer: WaitTimer) -> Reservation:
        instances = self._repository.list_live_or_managed()
        with self.allocate(request, instances) as allocation:
            nodes = set(allocation.nodes)
            ports = {allocation.port}
            old_server = request.replaced_server
            if old_server and old_server.has_confirmed_reservation:
                # A device or port that another container has taken can never be reserved.
                others = [
                    instance
                    for instance in instances
                    if instance.id not in request.ignored_ids and instance.has_confirmed_reservation
                ]
                nodes |= set(old_server.get_nodes(self._host.info)) - collect_confirmed_nodes(others, self._host.info)
                ports |= old_server.reserved_ports - collect_ports(others)
            reservation_id = self._reservations.acquire(exit_stack, nodes, ports, request.ignored_ids, timer=timer)
        if not reservation_id:
            raise ReservationConflictError
        return Reservation(frozenset({reservation_id}), tuple(node.id for node in allocation.nodes), allocation.port)

    def _choose_nodes_on_idle_host(self, request: ResourceRequest) -> tuple[DeviceNode, ...]:
        return choose_nodes(self._host.info, request.arch, request.chip_count, (), request.device_ids)

    def _choose_nodes(
        self,
        request: ResourceRequest,
        other_instances: Sequence[ServerInstance],
        ignored_instances: Sequence[ServerInstance],
    ) -> tuple[DeviceNode, ...]:
        host_info = self._host.info
        self.check_host(request.arch, self._choose_nodes_on_idle_host(request))
        device_users = self._occupancy.list_device_users(
            host_info, request.arch, filter_reserving(other_instances), ignored_instances
        )
        nodes = choose_nodes(host_info, request.arch, request.chip_count, device_users, request.device_ids)
        if request.replaced_server and not request.device_ids:
            previous_ids = request.replaced_server.get_device_ids(host_info)
            with suppress_and_log(Error):
                return choose_nodes(host_info, request.arch, request.chip_count, device_users, previous_ids)
        return nodes

    def _choose_port(
        self,
        request: ResourceRequest,
        other_instances: Sequence[ServerInstance],
        ignored_instances: Sequence[ServerInstance],
    ) -> int:
        """A new port is never that of a stopped server, because `serve` would start that server on it again."""
        port = request.port
        if not port and request.replaced_server:
            port = min(request.replaced_server.reserved_ports, default=None)
        if port:
            port_user = _find_port_user(request, port, other_instances, ignored_instances)
            if port_user is None:
                return port
            if request.port:
                raise PortInUseError(f"Port {port} is in use by {port_user}", "Choose another one with --port.")
        used_ports = {
            *collect_ports([*other_instances, *ignored_instances]),
            *request.excluded_ports,
            *self._allocated_ports,
        }
        return find_free_port(request.address, used_ports)


def _find_port_user(
    request: ResourceRequest,
    port: int,
    other_instances: Sequence[ServerInstance],
    ignored_instances: Sequence[ServerInstance],
) -> str | None:
    """Return a description of what uses `port`, or None if the server can have it."""
    for instance in filter_reserving(other_instances):
        if port in instance.reserved_ports:
            if not instance.has_confirmed_reservation:
                raise ReservationConflictError
            return instance.description
    is_about_to_be_freed = any(instance.is_active and port in instance.reserved_ports for instance in ignored_instances)
    if port not in request.excluded_ports and (is_port_free(request.address, port) or is_about_to_be_freed):
        return None
    return "another program"

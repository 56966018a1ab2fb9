"""Creates and starts the containers of servers. This is a part of `ServerManager`.

Commands of any user may want the same chips and port at once. The created container is the reservation: it is started
only when a listing shows no conflicting container. Its liveness token keeps it valid however slow the engine is, and
ends with its command.
"""

import math
import threading
from collections.abc import Sequence
from concurrent.futures import CancelledError
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path

from ttmodel.engine import containers
from ttmodel.engine.client import ContainerEngine, NameInUseError, NoGpuSupportError, PortBindingError
from ttmodel.engine.servers import ServerInstance, ServerRepository
from ttmodel.errors import ConflictError, DeviceBusyError, Error, suppress_and_log
from ttmodel.events import Reporter, StepEvent
from ttmodel.host.inspector import HostInspector
from ttmodel.host.liveness import create_liveness_token
from ttmodel.launch import labels
from ttmodel.launch.launch import Launch
from ttmodel.launch.vendors import make_gpu_support_error
from ttmodel.servers.allocator import Allocation, DeviceAllocator, ResourceRequest
from ttmodel.servers.device_reset import RESET_TIMEOUT_SECONDS
from ttmodel.servers.finalizer import StartupFinalizer
from ttmodel.servers.launcher import LaunchFactory
from ttmodel.servers.preparation import ServerPreparer
from ttmodel.servers.reservations import confirm_reservation
from ttmodel.servers.start_request import Reservation, StartRequest
from ttmodel.servers.stopper import ServerStopper
from ttmodel.servers.waiting import ReservationConflictError, WaitTimer
from ttmodel.storage import LocalStorage
from ttmodel.store.caches import CompileCache, get_compile_cache, get_startup_durations
from ttmodel.utils.formatting import format_duration, format_list
from ttmodel.utils.locking import try_acquire_lock

RESERVED_BUSY_TIMEOUT_SECONDS = RESET_TIMEOUT_SECONDS + 20
"""Under a `Reservation`, only a reset or a process that is about to end can still use the devices."""


@dataclass(frozen=True)
class StartedContainer:
    """A running container of a server."""

    server: ServerInstance
    cache_state: str | None = None
    """`warm` or `cold`, or None if another command has started the container."""
    replaced_server: ServerInstance | None = None
    """The server that it replaces, as it was before its restart policy was disabled."""


class _CacheBusyError(Exception):
    """Another container is filling the cold compile cache."""

    def __init__(self, writer_name: str) -> None:
        super().__init__(writer_name)
        self.writer_name = writer_name


@dataclass
class _StartState:
    """What one start has learned in its attempts so far."""

    request: StartRequest
    resources: ResourceRequest
    cache: CompileCache
    timer: WaitTimer


class ServerStarter:
    """Reserves chips and a port by creating a container, and starts it. It is thread-safe."""

    def __init__(
        self,
        *,
        engine: ContainerEngine,
        repository: ServerRepository,
        allocator: DeviceAllocator,
        launch_factory: LaunchFactory,
        preparer: ServerPreparer,
        stopper: ServerStopper,
        finalizer: StartupFinalizer,
        host: HostInspector,
        storage: LocalStorage,
        reporter: Reporter,
    ) -> None:
        self._engine = engine
        self._repository = repository
        self._allocator = allocator
        self._launch_factory = launch_factory
        self._preparer = preparer
        self._stopper = stopper
        self._finalizer = finalizer
        self._host = host
        self._storage = storage
        self._reporter = reporter
        self._cold_cache_locks: dict[Path, threading.Lock] = {}

    def prepare(self, request: StartRequest) -> None:
        """Prepare the compile cache and the mounts of `request`. This must precede `start`."""
        self._preparer.prepare(request)

    def reserve(self, request: StartRequest, old_server: ServerInstance) -> AbstractContextManager[Reservation]:
        """Reserve the devices and the ports of `request` and of `old_server`, which it replaces, during the block."""
        resources = ResourceRequest.from_spec(request.version, request.profile, request.spec, old_server)
        return self._allocator.reserve(resources, request.options)

    def start(
        self,
        request: StartRequest,
        *,
        reservation: Reservation | None = None,
        replaced_server: ServerInstance | None = None,
        cancel_event: threading.Event | None = None,
    ) -> StartedContainer:
        """Start a container for `request`, unless one with its name is running, and do not wait until it is ready.

        The stopped `replaced_server` is kept under another name until the new one is ready.
        """
        resources = ResourceRequest.from_spec(request.version, request.profile, request.spec, replaced_server)
        busy_timeout: float = 0
        if reservation:
            resources = resources.with_reservation(reservation)
            busy_timeout = RESERVED_BUSY_TIMEOUT_SECONDS
            cancel_event = reservation.cancel_event
        if request.options.wait:
            busy_timeout = math.inf
        timer = WaitTimer(reporter=self._reporter, timeout=request.options.timeout, busy_timeout=busy_timeout)
        cache = get_compile_cache(self._storage.layout, request.version, request.profile)
        state = _StartState(request, resources, cache, timer)
        while True:
            if cancel_event and cancel_event.is_set():
                raise CancelledError
            started = self._try_start_or_pause(state)
            if started:
                return started

    def _try_start_or_pause(self, state: _StartState) -> StartedContainer | None:
        name_lock = try_acquire_lock(self._storage.layout.get_lock_path(state.request.container_name))
        if not name_lock:
            state.timer.pause("another command is starting the same server")
            return None
        try:
            with name_lock, self._lock_cache_if_cold(state.cache):
                return self._attempt_start(state)
        except ReservationConflictError:
            state.timer.pause_after_conflict()
        except DeviceBusyError as error:
            state.timer.pause_for_devices(error)
        except _CacheBusyError as error:
            state.timer.pause_for_cache(error.writer_name)
        return None

    def _lock_cache_if_cold(self, cache: CompileCache) -> AbstractContextManager[object]:
        """Without it, every replica of an `up` would create a container, and all but one would remove theirs again."""
        if cache.is_warm:
            return nullcontext()
        return self._cold_cache_locks.setdefault(cache.directory, threading.Lock())

    def _attempt_start(self, state: _StartState) -> StartedContainer | None:
        """Return None if `state` has changed, so that the next attempt can follow at once."""
        container_name = state.request.container_name
        instances = self._repository.list_live_or_managed()
        if any(instance.name == container_name and instance.is_active for instance in instances):
            running_server = self._repository.find(container_name)
            if not running_server:
                raise ReservationConflictError
            state.timer.end_step()
            return StartedContainer(running_server)
        stopped_server = self._stopper.find_stopped_server(container_name, instances, state.resources.ignored_ids)
        if stopped_server:
            self._supersede_server(state, stopped_server.id)
            return None
        with self._allocator.allocate(state.resources, instances) as allocation:
            cache_writer = self._find_cache_writer(state.cache, instances)
            if cache_writer:
                raise _CacheBusyError(cache_writer.name)
            if state.timer.end_step():
                state.request = replace(state.request, image_id=self._preparer.prepare_after_wait(state.request))
                return None
            container_id = self._create_and_start(state, allocation)
        return self._finish_start(state, container_id, allocation)

    def _supersede_server(self, state: _StartState, container_id: str) -> None:
        stopped_server = self._repository.find(container_id)
        if not stopped_server or stopped_server.is_active:
            raise ReservationConflictError
        replaced_server = self._stopper.supersede(stopped_server, state.resources.replaced_server)
        state.resources = replace(state.resources, replaced_server=replaced_server)
        if replaced_server is not stopped_server and self._repository.find(container_id):
            raise ReservationConflictError  # Another command is still removing it.

    def _find_cache_writer(self, cache: CompileCache, instances: Sequence[ServerInstance]) -> ServerInstance | None:
        """Return a server that is starting from the cold `cache`. Two would write the same files at once."""
        for instance in instances:
            if instance.cache_directory != cache.directory or cache.is_warm:
                continue
            if instance.is_start_pending:
                return instance
            if instance.is_active and not self._finalizer.finalize_if_ready(instance):
                return instance
        return None

    def _create_and_start(self, state: _StartState, allocation: Allocation) -> str:
        """Return the id of the started container, or raise `ReservationConflictError`."""
        ignored_ids = state.resources.ignored_ids
        host_info = self._host.info

        def is_conflicting(instance: ServerInstance) -> bool:
            if instance.id not in ignored_ids and instance.overlaps(host_info, allocation.nodes, [allocation.port]):
                return True
            return self._find_cache_writer(state.cache, [instance]) is not None

        with create_liveness_token() as token:
            container_id = self._create_container(state, self._create_launch(state, allocation, token))
            try:
                if not confirm_reservation(self._repository, container_id, is_conflicting, state.timer):
                    raise ReservationConflictError
                self._start_container(state, container_id, allocation)
            except BaseException:
                with suppress_and_log(Error):
                    containers.remove_container(self._engine, container_id, force=True)
                raise
        return container_id

    def _create_launch(self, state: _StartState, allocation: Allocation, token: str) -> Launch:
        request = state.request
        launch = self._launch_factory.create_launch(
            request.version,
            request.profile,
            request.spec,
            image=request.image_id,
            runtime=self._engine.runtime,
            nodes=allocation.nodes,
            port=allocation.port,
        )
        # Without --no-weights, every source exists by now.
        mounts = tuple(mount for mount in launch.mounts if not mount.read_only or mount.source.exists())
        container_labels = {**launch.labels, labels.CREATOR: token}
        if state.resources.replaced_server:
            container_labels[labels.REPLACES] = state.resources.replaced_server.id
        return replace(launch, mounts=mounts, labels=container_labels)

    def _create_container(self, state: _StartState, launch: Launch) -> str:
        if state.resources.replaced_server:
            old_server = self._repository.find(state.resources.replaced_server.id)
            if old_server and old_server.name == old_server.canonical_name:
                containers.rename_container(self._engine, old_server.id, f"{old_server.name}--{old_server.id[:6]}")
        try:
            return containers.create_container(self._engine, launch)
        except NameInUseError:
            existing = self._repository.find(launch.name)
            if existing and not existing.is_user_server:
                raise ConflictError(
                    f"The name {launch.name} belongs to a container that is not your server",
                    f"Rename it with `docker rename`, or remove it with `docker rm {launch.name}`.",
                ) from None
            raise ReservationConflictError from None

    def _start_container(self, state: _StartState, container_id: str, allocation: Allocation) -> None:
        try:
            containers.start_container(self._engine, container_id)
        except NoGpuSupportError as error:
            raise make_gpu_support_error(self._host.info, allocation.nodes, self._engine.runtime) from error
        except PortBindingError:
            excluded_ports = state.resources.excluded_ports | {allocation.port}
            state.resources = replace(state.resources, excluded_ports=excluded_ports)
            raise ReservationConflictError from None

    def _finish_start(self, state: _StartState, container_id: str, allocation: Allocation) -> StartedContainer:
        old_server = state.resources.replaced_server
        if old_server and old_server.container.has_restart_policy:
            containers.set_restart_policy(self._engine, old_server.id, enabled=False)
        if old_server and allocation.port not in old_server.reserved_ports and not state.resources.port:
            self._reporter.warn(f"The server's former port is in use, so it now has port {allocation.port}")
        server = self._repository.find(container_id)
        if not server:
            raise ReservationConflictError
        with suppress_and_log(OSError):  # The server runs, even if the disk has no space for this record.
            state.cache.mark_used(self._host.info.get_hardware_info(allocation.nodes))
        cache_state = "warm" if state.cache.is_warm_for(server.profile) else "cold"
        self._report_start(server, state.cache, cache_state)
        return StartedContainer(server, cache_state, old_server)

    def _report_start(self, server: ServerInstance, cache: CompileCache, cache_state: str) -> None:
        details = [f"profile {server.profile}"]
        device_ids = server.get_device_ids(self._host.info)
        if device_ids:
            details.append(f"devices {','.join(map(str, device_ids))}")
        if cache.is_warm and cache_state == "cold":
            details.append("compile cache warm only from other profiles")
        else:
            details.append(f"{cache_state} compile cache")
        detail = format_list(details)
        durations = get_startup_durations(self._storage.layout, server.package_id, server.profile)
        if durations.get(cache_state):
            detail += f"; the last {cache_state} startup here took {format_duration(durations[cache_state])}"
        self._reporter.emit(StepEvent("container", "done", f"Start {server.package_id}", detail))

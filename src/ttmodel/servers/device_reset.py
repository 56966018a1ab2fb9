"""Resets the boards of a server that was killed, in a container of its own."""

import os
import re
import time
from collections.abc import Sequence
from dataclasses import replace

from ttmodel.engine import containers
from ttmodel.engine.client import ContainerEngine
from ttmodel.engine.servers import RESET_MARKER, ServerInstance, ServerRepository
from ttmodel.errors import DeviceBusyError, EngineError, Error, suppress_and_log
from ttmodel.events import Reporter, StepEvent
from ttmodel.host.inspector import HostInspector
from ttmodel.host.liveness import create_liveness_token
from ttmodel.launch import labels
from ttmodel.launch.host_info import DeviceNode, DeviceUser
from ttmodel.launch.launch import Placement, make_reset_launch
from ttmodel.manifest.hardware import VENDORS
from ttmodel.servers.occupancy import OccupancyInspector
from ttmodel.servers.reservations import ReservationManager
from ttmodel.storage import LocalStorage
from ttmodel.store.server_locks import lock_devices
from ttmodel.utils.formatting import format_duration, format_list

RESET_TIMEOUT_SECONDS = 180
RESET_POLL_SECONDS = 0.1
MANUAL_RESET_FIX = "Run `tt-smi -r` on the devices when nobody is using them."
_RESET_NAME_PATTERN = RESET_MARKER + r"(\d{1,9})$"
"""A reset container is named after the killed server, the marker, and the id of the process that runs the reset."""


class DeviceResetter:
    """Runs `tt-smi` on Tenstorrent boards that nothing else uses."""

    def __init__(
        self,
        *,
        engine: ContainerEngine,
        repository: ServerRepository,
        occupancy: OccupancyInspector,
        reservations: ReservationManager,
        host: HostInspector,
        storage: LocalStorage,
        reporter: Reporter,
    ) -> None:
        self._engine = engine
        self._repository = repository
        self._occupancy = occupancy
        self._reservations = reservations
        self._host = host
        self._storage = storage
        self._reporter = reporter

    def reset_boards(self, killed_server: ServerInstance) -> tuple[int, ...]:
        """Reset the boards of `killed_server`, and return the ids of the devices that were reset.

        A reset affects a whole board, so a board is skipped if anyone else uses one of its chips. A failure only warns.
        """
        with lock_devices(self._storage.layout):
            nodes = self._select_idle_nodes(killed_server)
            if not nodes:
                return ()
            device_ids = tuple(node.id for node in nodes)
            label = f"Reset devices {format_list(device_ids)}"
            try:
                if not self._run_reset(killed_server, nodes, label):
                    return ()
            except Error as error:
                self._reporter.emit(StepEvent("reset", "fail", label))
                self._reporter.warn(f"{error.cause}. {MANUAL_RESET_FIX}")
                return ()
        self._reporter.emit(StepEvent("reset", "done", label))
        return device_ids

    def check_devices_idle(self, stopped_server: ServerInstance) -> None:
        """Raise `DeviceBusyError` if anything else uses a device of `stopped_server`. Call it under `lock_devices`."""
        nodes = stopped_server.get_nodes(self._host.info)
        if not nodes:
            return
        device_user = self._find_device_user(nodes, stopped_server.id)
        if device_user:
            cause = f"{device_user.description} holds device {device_user.node}"
            raise DeviceBusyError(cause, "Free the device, and try again.")

    def remove_abandoned(self) -> None:
        """Remove the reservation and reset containers of the user's killed commands. A running reset may finish."""
        self._reservations.remove_abandoned()
        for reset in self._repository.list_resets():
            match = re.search(_RESET_NAME_PATTERN, reset.name)
            if not (match and reset.is_managed and reset.is_owned_by_user):
                continue
            is_overdue = time.time() - reset.container.created > 2 * RESET_TIMEOUT_SECONDS
            if is_overdue or not (reset.is_active or _is_user_process(int(match[1]))):
                with suppress_and_log(Error):
                    containers.remove_container(self._engine, reset.id, force=is_overdue)

    def _select_idle_nodes(self, killed_server: ServerInstance) -> tuple[DeviceNode, ...]:
        host_info = self._host.info
        if not killed_server.is_on_host(host_info):
            return ()
        boards = dict.fromkeys(
            tuple(host_info.get_nodes_affected_by_reset(node))
            for node in host_info.nodes
            if VENDORS.get(node.arch) == "tenstorrent" and node.id in killed_server.tenstorrent_device_numbers
        )
        idle_nodes = {*board for board in boards if not self._warn_if_in_use(board, None)}
        return tuple(node for node in host_info.nodes if node in idle_nodes)

    def _run_reset(self, killed_server: ServerInstance, nodes: tuple[DeviceNode, ...], label: str) -> bool:
        """Return False if something took one of `nodes` before the reset's container reserved them."""
        image_id = killed_server.container.image
        placement = Placement(image_id, self._host.info, self._engine.runtime, nodes, os.getuid(), os.getgid())
        name = f"{killed_server.name}{RESET_MARKER}{os.getpid()}"
        launch = make_reset_launch(name, placement, killed_server.reset_program)
        with create_liveness_token() as token:
            launch = replace(launch, labels={**launch.labels, labels.CREATOR: token})
            container_id = containers.create_container(self._engine, launch)
            try:
                if self._warn_if_in_use(nodes, container_id):
                    return False
                self._reporter.emit(StepEvent("reset", "start", label))
                containers.start_container(self._engine, container_id)
                self._wait_for_exit(container_id)
            finally:
                with suppress_and_log(Error):
                    containers.remove_container(self._engine, container_id, force=True)
        return True

    def _wait_for_exit(self, container_id: str) -> None:
        deadline = time.monotonic() + RESET_TIMEOUT_SECONDS
        reset = self._repository.find(container_id)
        while reset and reset.is_active:
            if time.monotonic() > deadline:
                cause = f"The reset did not finish within {format_duration(RESET_TIMEOUT_SECONDS)}"
                raise EngineError(cause, MANUAL_RESET_FIX)
            time.sleep(RESET_POLL_SECONDS)
            reset = self._repository.find(container_id)
        if reset and reset.container.exit_code:
            raise EngineError(f"tt-smi failed with exit code {reset.container.exit_code}", MANUAL_RESET_FIX)

    def _warn_if_in_use(self, nodes: Sequence[DeviceNode], ignored_id: str | None) -> bool:
        device_user = self._find_device_user(nodes, ignored_id)
        if not device_user:
            return False
        device_list = format_list(node.id for node in nodes)
        reason = f"{device_user.description} holds device {device_user.node}"
        self._reporter.warn(f"Devices {device_list} are not reset, because {reason}. {MANUAL_RESET_FIX}")
        return True

    def _find_device_user(self, nodes: Sequence[DeviceNode], ignored_id: str | None) -> DeviceUser | None:
        occupants = [instance for instance in self._repository.list_occupants() if instance.id != ignored_id]
        device_ids = {node.id for node in nodes}
        for device_user in self._occupancy.list_device_users(self._host.info, nodes[0].arch, occupants):
            if device_user.node in device_ids:
                return device_user
        return None


def _is_user_process(pid: int) -> bool:
    """Signal 0 only checks that the process exists. It is denied if another user's process has `pid` by now."""
    with suppress_and_log(OSError):
        os.kill(pid, 0)
        return True
    return False

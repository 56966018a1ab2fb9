"""Keeps chips and ports reserved while a command replaces the servers on them.

A reservation container is never started. Every user's tt-model sees it, and ignores it once its command has ended.
"""

import os
import secrets
from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack
from dataclasses import replace

from ttmodel.engine import containers, empty_image
from ttmodel.engine.client import ContainerEngine, EngineApiError, EngineNotFoundError, NoGpuSupportError
from ttmodel.engine.servers import ServerInstance, ServerRepository
from ttmodel.errors import Error, suppress_and_log
from ttmodel.host.inspector import HostInspector
from ttmodel.host.liveness import create_liveness_token
from ttmodel.launch import labels
from ttmodel.launch.host_info import DeviceNode
from ttmodel.launch.launch import Launch, Placement, make_reservation_launch
from ttmodel.launch.vendors import DEVICE_ACCESS_BUILDERS, make_gpu_support_error
lazy from ttmodel.servers.waiting import WaitTimer

MAX_IMAGE_LOADS = 5


def confirm_reservation(
    repository: ServerRepository,
    container_id: str,
    is_conflicting: Callable[[ServerInstance], bool],
    timer: WaitTimer | None,
) -> bool:
    """Return whether the container that was just created may keep the devices and ports that it reserves.

    It loses to a conflicting container that is older or confirmed. If all are newer, `timer` waits for their removal,
    and without one it loses too. Each container is created before its own listing, so of two conflicting containers at
    least one sees the other.
    """
    while True:
        instances = repository.list_reserving()
        instance_ids = [instance.id for instance in instances]
        if container_id not in instance_ids:
            return False
        older_ids = instance_ids[: instance_ids.index(container_id)]
        conflicts = [instance for instance in instances if instance.id != container_id and is_conflicting(instance)]
        if not conflicts:
            return True
        if timer is None or any(other.has_confirmed_reservation or other.id in older_ids for other in conflicts):
            return False
        timer.pause_after_conflict()


class ReservationManager:
    """Creates and removes reservation containers."""

    def __init__(self, *, engine: ContainerEngine, repository: ServerRepository, host: HostInspector) -> None:
        self._engine = engine
        self._repository = repository
        self._host = host

    def acquire(
        self,
        exit_stack: ExitStack,
        nodes: Collection[DeviceNode],
        ports: Collection[int],
        ignored_ids: Collection[str],
        *,
        timer: WaitTimer | None = None,
    ) -> str | None:
        """Reserve `nodes` and `ports` until `exit_stack` closes, and return the id of the reservation container.

        Returns None if another command was first. It may overlap the containers in `ignored_ids`.
        """
        host_info = self._host.info

        def is_conflicting(instance: ServerInstance) -> bool:
            return instance.id not in ignored_ids and instance.overlaps(host_info, nodes, ports)

        with ExitStack() as cleanup:
            reservation_id = self._create_container(self._prepare_launch(cleanup, nodes, ports))
            if not confirm_reservation(self._repository, reservation_id, is_conflicting, timer):
                return None
            exit_stack.enter_context(cleanup.pop_all())
        return reservation_id

    def remove_abandoned(self) -> None:
        """Remove the reservation containers of the user's commands that were killed."""
        for reservation in self._repository.list_reservations():
            if (
                reservation.is_reservation
                and reservation.is_owned_by_user
                and not reservation.has_confirmed_reservation
            ):
                self._remove_container(reservation.id)

    def check_gpu_support(self, nodes: Sequence[DeviceNode]) -> None:
        """Raise an error if the engine would reject a container with the NVIDIA GPUs among `nodes`.

        Docker does not report whether it found the toolkit's hook, and its file system may not be ours. So without a
        CDI spec or an `nvidia` runtime, it is asked to start an empty container. Docker selects the device driver
        first, so any other failure, such as that of the missing program, shows that it has one.
        """
        gpus = [node for node in nodes if node.arch == "cuda"]
        if not gpus or "nvidia" in self._engine.runtime.runtimes:
            return
        device_access = DEVICE_ACCESS_BUILDERS["nvidia"](self._host.info, gpus, self._engine.runtime)
        if not device_access.gpus:
            return
        with ExitStack() as cleanup:
            launch = self._prepare_launch(cleanup, (), ())
            # Without this label, other commands would take the request for GPUs as a reservation.
            probe_labels = {**launch.labels, labels.get_devices_label("nvidia"): "none"}
            probe_id = self._create_container(replace(launch, device_access=device_access, labels=probe_labels))
            with suppress_and_log(EngineApiError):
                try:
                    containers.start_container(self._engine, probe_id)
                except NoGpuSupportError as error:
                    raise make_gpu_support_error(self._host.info, gpus, self._engine.runtime) from error

    def _prepare_launch(self, cleanup: ExitStack, nodes: Collection[DeviceNode], ports: Collection[int]) -> Launch:
        """Return the launch of a reservation container, which is removed when `cleanup` closes."""
        uid = os.getuid()
        placement = Placement(empty_image.TAG, self._host.info, self._engine.runtime, tuple(nodes), uid, os.getgid())
        name = f"tt-model-reservation--u{uid}--{secrets.token_hex(4)}"
        token = cleanup.enter_context(create_liveness_token())
        cleanup.callback(self._remove_container, name)
        return make_reservation_launch(name, token, ports, placement)

    def _create_container(self, launch: Launch) -> str:
        """Another command may remove the empty image between its load and the creation."""
        for _ in range(MAX_IMAGE_LOADS):
            with suppress_and_log(EngineNotFoundError):
                return containers.create_container(self._engine, launch)
            empty_image.load_empty_image(self._engine)
        return containers.create_container(self._engine, launch)

    def _remove_container(self, id_or_name: str) -> None:
        with suppress_and_log(Error):
            containers.remove_container(self._engine, id_or_name)
            empty_image.remove_if_unused(self._engine)

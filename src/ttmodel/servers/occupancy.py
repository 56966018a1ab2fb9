"""Finds the containers and processes that use the host's devices."""

import os
from collections.abc import Sequence

from ttmodel.engine.servers import ServerInstance
from ttmodel.host import processes
from ttmodel.launch.host_info import DeviceUser, HostInfo
from ttmodel.servers.hints import HintFormatter


class OccupancyInspector:
    """Describes who uses each device: the containers of all users, and ordinary processes."""

    def __init__(self, *, hints: HintFormatter) -> None:
        self._hints = hints

    def list_device_users(
        self, host_info: HostInfo, arch: str, others: Sequence[ServerInstance], stopping: Sequence[ServerInstance] = ()
    ) -> list[DeviceUser]:
        """Return the containers among `others`, and the processes, that use a device of `arch`.

        `stopping` has the containers that the caller will stop, whose processes do not count.
        """
        nodes = host_info.get_nodes(arch)
        device_users = []
        for instance in others:
            node_ids = [node.id for node in nodes if instance.uses_node(host_info, node)]
            device_users += self._create_device_users(instance, node_ids)
        attributed_ids = {device_user.node for device_user in device_users if device_user.is_confirmed}
        for instance in stopping:
            if instance.is_active:
                attributed_ids.update(node.id for node in nodes if instance.uses_node(host_info, node))
        instance_by_id = {instance.id: instance for instance in others}
        for process in processes.list_device_processes(host_info.root, nodes):
            if process.node in attributed_ids:
                continue
            description = str(process)
            if process.container and process.container in instance_by_id:
                description += f" in {instance_by_id[process.container].description}"
            device_users.append(DeviceUser(process.node, description))
        return device_users

    def _create_device_users(self, instance: ServerInstance, node_ids: Sequence[int]) -> list[DeviceUser]:
        if not node_ids:
            return []
        release_command = self._hints.format_stop_command(instance) if instance.is_user_server else ""
        is_confirmed = instance.has_confirmed_reservation
        return [DeviceUser(node_id, instance.description, release_command, is_confirmed) for node_id in node_ids]


def get_user_groups() -> list[int] | None:
    """Return the user's group ids, or None for root, who can open every device."""
    if os.getuid() == 0:
        return None
    return [os.getgid(), *os.getgroups()]

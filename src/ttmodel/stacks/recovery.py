"""The operations with which the gateway recovers a failed replica. `ServerManager` changes the containers."""

import threading
from collections.abc import Callable

from ttmodel.engine.servers import ServerInstance, ServerRepository
from ttmodel.host.inspector import HostInspector
from ttmodel.remotes.access import RemoteAccess
from ttmodel.servers.manager import ServerManager
from ttmodel.servers.status import StatusReader
from ttmodel.servers.stopper import FATAL_GRACE_SECONDS
from ttmodel.storage import LocalStorage


class ReplicaRecovery:
    """Stops and resumes the replicas of a stack. Each operation reads the host again, because the gateway runs long."""

    def __init__(
        self,
        *,
        manager: ServerManager,
        servers: ServerRepository,
        status_reader: StatusReader,
        host: HostInspector,
        storage: LocalStorage,
        remotes: RemoteAccess,
    ) -> None:
        self._manager = manager
        self._servers = servers
        self._status_reader = status_reader
        self._host = host
        self._storage = storage
        self._remotes = remotes

    def get_exit_reason(self, replica: ServerInstance | None) -> str:
        """Return why `replica` is not running. None stands for a container that no longer exists."""
        if replica is None:
            return "its container was removed"
        return self._status_reader.get_exit_reason(replica)

    def stop(self, replica: ServerInstance) -> None:
        """Stop `replica` if it still runs, and reset its boards whenever `tt-model stop` would."""
        self._host.refresh()
        self._manager.remove_abandoned_containers()
        self._manager.stop(replica, grace_seconds=FATAL_GRACE_SECONDS, remove=False)

    def resume(self, replica: ServerInstance, cancel_event: threading.Event) -> ServerInstance:
        """Start `replica` again, in a new container if necessary, without waiting until it is ready."""
        self._host.refresh()
        self._remotes.refresh()  # The Hub token may have changed since the gateway started.
        with self._storage.translate_os_errors():
            return self._manager.resume(replica, cancel_event=cancel_event)

    def check_replacements(self, replica: ServerInstance, is_supervised: Callable[[str], bool]) -> bool:
        """Return whether an interrupted `up` has started a working replacement on the devices of `replica`.

        A replacement that has failed is removed.
        """
        device_numbers = set(replica.device_numbers)
        if not device_numbers:
            return False
        for other in self._servers.list_user_servers(stack_name=replica.stack_name, cached=True):
            shares_devices = other.name != replica.name and not device_numbers.isdisjoint(other.device_numbers)
            if not shares_devices or not other.is_replacement_for(replica):
                continue
            if other.is_active or other.is_start_pending or is_supervised(other.name):
                return True
            self._host.refresh()
            self._manager.stop(self._servers.find(other.id) or other, remove=True)
        return False

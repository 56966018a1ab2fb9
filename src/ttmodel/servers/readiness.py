"""Determines whether a server is ready, or ever was."""

from contextlib import closing
from dataclasses import replace
from itertools import islice

from ttmodel.engine.client import ContainerEngine
from ttmodel.engine.logs import LogStream
from ttmodel.engine.servers import ServerInstance
from ttmodel.errors import Error, suppress_and_log
from ttmodel.inference.client import InferenceClient
from ttmodel.launch.readiness_probe import DEFAULT_HEALTH_PATH
from ttmodel.servers.records import get_server_records
from ttmodel.storage import LocalStorage
from ttmodel.transfer.network import Network

PROBE_TIMEOUT_SECONDS = 3


def create_server_client(
    network: Network, server: ServerInstance, timeout: float = PROBE_TIMEOUT_SECONDS
) -> InferenceClient:
    """Return a client of the API of `server`, which sends the key in the server's environment."""
    return InferenceClient(network, server.require_endpoint(), server.api_key, timeout)


class ReadinessChecker:
    """Probes servers and reads their logs. It changes nothing: `ServerManager.finalize_startup` records readiness."""

    def __init__(self, *, engine: ContainerEngine, network: Network, storage: LocalStorage) -> None:
        self._engine = engine
        self._network = network
        self._storage = storage

    def probe(self, server: ServerInstance) -> int | None:
        """Return the HTTP status of the server's health path, or None if it does not respond."""
        if server.state != "running" or not server.endpoint:
            return None
        client = create_server_client(self._network, server)
        path = server.readiness_probe.path
        requires_key = path != DEFAULT_HEALTH_PATH
        if requires_key and server.is_user_server:
            return client.get_status(path)
        status = replace(client, api_key=None).get_status(path)
        # Another user's key must not be sent, so that server can show only that it requires one.
        if status == 401 and requires_key and server.api_key:
            return 200
        return status

    def is_responding(self, server: ServerInstance) -> bool:
        """Return whether the server's health path responds like that of a working server."""
        return server.readiness_probe.is_responding_status(self.probe(server))

    def is_ready(self, server: ServerInstance) -> bool:
        """Return whether the server is ready now.

        Only a custom server may respond before it is ready. It needs its ready line too, or else a readiness record,
        because logs are rotated.
        """
        readiness_probe = server.readiness_probe
        status = self.probe(server)
        if not readiness_probe.is_responding_status(status):
            return False
        if readiness_probe.kind.is_custom and not readiness_probe.is_ready_status(status):
            return self.was_ready(server)
        return True

    def was_ready(self, server: ServerInstance) -> bool:
        """Return whether the container's latest run has been ready."""
        return self.is_recorded_ready(server) or self.count_ready_lines(server, server.log_start) > 0

    def was_ever_ready(self, server: ServerInstance) -> bool:
        """Return whether any run of the container has been ready."""
        record = get_server_records(self._storage.layout, server).read_readiness(server.id)
        return record is not None or self.count_ready_lines(server, 0) > 0

    def is_recorded_ready(self, server: ServerInstance) -> bool:
        """Return whether a command has recorded that the container's latest run was ready."""
        record = get_server_records(self._storage.layout, server).read_readiness(server.id)
        return record is not None and record.started == server.container.started

    def count_ready_lines(self, server: ServerInstance, since: float, limit: int = 1) -> int:
        """Count the ready lines that the server has logged since the Unix time `since`, up to `limit`."""
        ready_line = server.readiness_probe.ready_line
        if not ready_line:
            return 0
        with suppress_and_log(Error), closing(LogStream(self._engine, server.id, follow=False, since=since)) as log:
            matches = (line for line in log if ready_line in line)
            return sum(1 for _ in islice(matches, limit))
        return 0

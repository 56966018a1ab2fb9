"""The result of `Client.serve` and `Client.restart`."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Self

from ttmodel.engine.servers import ServerInstance, ServerRepository
from ttmodel.servers.manager import ServerManager
from ttmodel.servers.status import ServerStatus, StatusReader
from ttmodel.storage import LocalStorage


@dataclass(frozen=True)
class RunningServer(ServerStatus):
    """A running server, with the fields of `serve --json`.

    As a context manager, it stops the server when the block ends, but only if the `serve` that returned it started it.
    """

    endpoint: str

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: object) -> None:
        stop_server = vars(self).pop("_stop_server", None)
        if stop_server:
            stop_server()

    def __getstate__(self) -> dict[str, object]:
        """A copy describes the server, and does not stop it."""
        return {name: value for name, value in vars(self).items() if name != "_stop_server"}

    def _stop_on_exit(self, stop_server: Callable[[], None]) -> None:
        """`stop_server` is not a field, because the fields are the JSON."""
        vars(self)["_stop_server"] = stop_server


class RunningServerFactory:
    """Creates `RunningServer` values, and stops their servers when their blocks end."""

    def __init__(
        self,
        *,
        repository: ServerRepository,
        status_reader: StatusReader,
        manager: ServerManager,
        storage: LocalStorage,
    ) -> None:
        self._repository = repository
        self._status_reader = status_reader
        self._manager = manager
        self._storage = storage
        self._replacement_ids: dict[str, str] = {}

    def create(self, server: ServerInstance, *, stop_on_exit: bool) -> RunningServer:
        """Return the current status of `server`, and finalize its startup if it is ready."""
        status = self._status_reader.get_status(server)
        if status.state == "ready":
            self._manager.finalize_startup(server)
        fields = dict(vars(status))
        fields["endpoint"] = server.require_endpoint()
        running_server = RunningServer(**fields)
        if stop_on_exit:
            running_server._stop_on_exit(partial(self._stop_server, server))
        return running_server

    def record_restart(self, new_server: ServerInstance) -> None:
        """Let the block of the server that `new_server` has replaced stop `new_server` instead."""
        if new_server.replaced_id:
            self._replacement_ids[new_server.replaced_id] = new_server.id

    def _stop_server(self, server: ServerInstance) -> None:
        """Containers are matched by id, so a server that another command has started under that name keeps running."""
        container_ids = [server.id]
        while container_ids[-1] in self._replacement_ids:
            container_ids.append(self._replacement_ids[container_ids[-1]])
        with self._storage.translate_os_errors():
            servers = self._repository.list_user_servers(package_id=server.package_id)
            self._manager.stop_servers([candidate for candidate in servers if candidate.id in container_ids])

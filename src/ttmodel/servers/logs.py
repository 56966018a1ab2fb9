"""Reads what a server has printed, even after it has exited."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing

from ttmodel.engine.client import ContainerEngine
from ttmodel.engine.logs import LogStream
from ttmodel.engine.servers import ServerInstance
from ttmodel.errors import Error, ServerStateError, suppress_and_log
from ttmodel.servers.hints import HintFormatter
from ttmodel.servers.readiness import ReadinessChecker
from ttmodel.servers.records import get_server_records
from ttmodel.storage import LocalStorage
from ttmodel.store.server_records import ServerRecordStore

MAX_SAVED_LINES = 5000
MAX_SAVED_LINE_LENGTH = 2000


class LogReader:
    """Reads and saves the logs of servers, without their secrets."""

    def __init__(
        self, *, engine: ContainerEngine, storage: LocalStorage, readiness: ReadinessChecker, hints: HintFormatter
    ) -> None:
        self._engine = engine
        self._storage = storage
        self._readiness = readiness
        self._hints = hints

    def read_lines(
        self, candidates: Sequence[ServerInstance], *, follow: bool, tail: int | None, previous: bool = False
    ) -> Iterator[str]:
        """Yield the log of the active server among `candidates`, or else that of the newest one.

        With `previous`, yield the log of the run before, and prefer the newest stopped server.
        """
        active_servers = [server for server in candidates if server.is_active]
        stopped_servers = [server for server in candidates if not server.is_active]
        if stopped_servers and (previous or not active_servers):
            server = stopped_servers[-1]
        else:
            server = self._hints.require_single_server(active_servers, "logs --previous" if previous else "logs")
        if previous:
            lines = self._read_previous_lines(server)
            yield from lines if tail is None else deque(lines, tail)
            return
        with closing(LogStream(self._engine, server.id, follow=follow, tail=tail)) as log:
            yield from map(server.redact, log)

    def save_log(self, server: ServerInstance, records: ServerRecordStore) -> None:
        """Save the end of the log of `server` in `records`, for `logs --previous`. A failure is ignored."""
        with (
            suppress_and_log(Error, OSError),
            closing(LogStream(self._engine, server.id, follow=False, tail=MAX_SAVED_LINES)) as log,
        ):
            records.save_log(server.redact(line)[:MAX_SAVED_LINE_LENGTH] for line in log)

    def _read_previous_lines(self, server: ServerInstance) -> Iterator[str]:
        """Yield the log of the previous run, which is either in the same container or was saved from another."""
        container = server.container
        saved_path = get_server_records(self._storage.layout, server).previous_log
        save_time = saved_path.stat().st_mtime if saved_path.exists() else 0
        has_restarted = container.state == "restarting" or 0 < container.finished < container.started
        has_crashed = has_restarted or (not server.is_active and self._readiness.was_ready(server))
        if save_time and not (has_crashed and container.finished > save_time):
            with saved_path.open(encoding="utf-8", errors="replace", newline="\n") as file:
                yield from (line.removesuffix("\n") for line in file)
        elif container.finished:
            until = server.log_start if container.finished < container.started else 0
            with closing(LogStream(self._engine, server.id, follow=False, until=until)) as log:
                yield from map(server.redact, log)
        else:
            raise ServerStateError(
                f"The server of {server.package_id} has no previous log, because this is its first run",
                "Run the command without --previous.",
            )


def filter_replicas(replicas: Iterable[ServerInstance], profile: str | None, name: str | None) -> list[ServerInstance]:
    """Return the `replicas` that have `profile` and `name`, which is that of a replica or of its model."""
    named_replicas = [replica for replica in replicas if name in (None, replica.instance_name, replica.stack_model)]
    return [replica for replica in named_replicas if profile in (None, replica.profile)]


def create_no_log_error(target_text: str | None, profile: str | None, name: str | None) -> Error:
    """Return the error for arguments of `logs` that select no server."""
    criteria = {"of": target_text, "with the profile": profile, "named": name}
    qualifiers = "".join(f" {phrase} {value}" for phrase, value in criteria.items() if value)
    return ServerStateError(
        f"There is no server{qualifiers}, so there is no log",
        "`tt-model ps` lists your servers. `tt-model stop` also removes a server's log.",
    )

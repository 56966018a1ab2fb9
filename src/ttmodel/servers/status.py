"""Describes a server: its state, and why it is not running."""

from contextlib import closing
from dataclasses import dataclass

from ttmodel.engine.client import ContainerEngine
from ttmodel.engine.containers import SIGKILL_EXIT_CODE
from ttmodel.engine.logs import LogStream
from ttmodel.engine.servers import ServerInstance
from ttmodel.errors import Error, suppress_and_log
from ttmodel.host.inspector import HostInspector
from ttmodel.host.processes import get_user_name
from ttmodel.launch.startup_log import StartupLogParser
from ttmodel.servers.readiness import ReadinessChecker, create_server_client
from ttmodel.servers.records import get_server_records
from ttmodel.storage import LocalStorage
from ttmodel.transfer.network import Network

SHORT_RUN_SECONDS = 60
LOG_TAIL_LINES = 2000
LOG_TAIL_SECONDS = 30
MAX_CAUSE_LENGTH = 200


@dataclass(frozen=True)
class ServerStatus:
    """A server as `ps --json` and `serve --json` describe it."""

    package: str
    profile: str
    name: str | None
    container: str
    state: str
    """`ready`, `starting`, `unhealthy`, `crash-looping` or `exited`. Later releases may add states."""
    endpoint: str | None
    """The server's URL. Add `/v1` to get the base URL of the OpenAI-compatible API."""
    model: str | None
    devices: tuple[int, ...]
    started_at: float | None = None
    """When its latest run began, in Unix time."""
    restarts: int = 0
    revision: str | None = None
    reason: str | None = None
    """Why it last exited, while it is down or in a crash loop."""
    owner: str | None = None
    stack: str | None = None
    address: str | None = None
    """The IP address that it listens on. `0.0.0.0` and `::` mean every interface, while `endpoint` has loopback."""


class StatusReader:
    """Reads the status of servers. It changes nothing.

    Another user's server gets only a health check: its key is not used, and its log is not quoted.
    """

    def __init__(
        self,
        *,
        engine: ContainerEngine,
        network: Network,
        storage: LocalStorage,
        host: HostInspector,
        readiness: ReadinessChecker,
    ) -> None:
        self._engine = engine
        self._network = network
        self._storage = storage
        self._host = host
        self._readiness = readiness

    def get_status(self, server: ServerInstance) -> ServerStatus:
        """Return the status of `server`. If it is ready, the caller passes it to `ServerManager.finalize_startup`."""
        state = self._get_state(server)
        model = None
        if state == "ready" and server.is_user_server:
            with suppress_and_log(Error):
                model = next(iter(create_server_client(self._network, server).list_models()), None)
        return ServerStatus(
            package=server.package_id,
            profile=server.profile,
            name=server.instance_name,
            container=server.name,
            state=state,
            endpoint=server.endpoint,
            model=model,
            devices=server.get_device_ids(self._host.info),
            started_at=server.container.started or None,
            restarts=server.container.restarts,
            revision=server.revision,
            reason=self._get_reason(server, state),
            owner=None if server.owner is None else get_owner_name(server.owner),
            stack=server.stack_name,
            address=server.listen_address,
        )

    def get_exit_reason(self, server: ServerInstance) -> str:
        """Return a clause that says why the last run of `server` ended."""
        container = server.container
        if container.error:
            return f"the engine could not start it: {container.error}"
        if container.out_of_memory:
            return "the kernel killed it for lack of memory"
        if not container.started:
            return "it was never started"
        if container.exit_code == SIGKILL_EXIT_CODE:
            return f"it was killed (exit code {SIGKILL_EXIT_CODE})"
        cause = self._read_last_error(server) if container.exit_code else ""
        if cause:
            return f"exit code {container.exit_code}: {cause[:MAX_CAUSE_LENGTH]}"
        return f"exit code {container.exit_code}"

    def _get_reason(self, server: ServerInstance, state: str) -> str | None:
        if state == "exited" or server.state == "restarting":
            return self.get_exit_reason(server)
        if state == "crash-looping":  # The engine resets the exit code when it starts a container again.
            return self._read_last_error(server) or "its last startup failed"
        return None

    def _get_state(self, server: ServerInstance) -> str:
        readiness = self._readiness
        if readiness.is_ready(server):
            return "ready"
        if not server.is_active:
            return "starting" if server.is_start_pending else "exited"
        if server.state != "restarting" and readiness.was_ready(server):
            # A server logs its ready line just before it listens, so it may have become ready since the first probe.
            if not readiness.is_recorded_ready(server) and readiness.is_ready(server):
                return "ready"
            return "unhealthy"
        return "crash-looping" if self._is_crash_looping(server) else "starting"

    def _is_crash_looping(self, server: ServerInstance) -> bool:
        """Return whether a run ended before it was ready, or the runs are short. One crash is not a loop."""
        container = server.container
        was_short_run = container.state == "restarting" and container.finished - container.started < SHORT_RUN_SECONDS
        if was_short_run and container.restarts > 1:
            return True
        record = get_server_records(self._storage.layout, server).read_readiness(server.id)
        unrecorded_run_count = container.restarts
        since = 0.0
        if record:
            unrecorded_run_count -= record.restarts + 1
            since = record.at
        if unrecorded_run_count <= 0:
            return False
        if unrecorded_run_count == 1 and server.readiness_probe.health_path:
            return False  # A health path leaves no line in the log, so that run may have been ready.
        return self._readiness.count_ready_lines(server, since, unrecorded_run_count) < unrecorded_run_count

    def _read_last_error(self, server: ServerInstance) -> str:
        if not server.is_user_server:
            return ""
        since = server.container.finished - LOG_TAIL_SECONDS
        until = server.log_start
        if server.container.finished > server.container.started:
            since = max(since, server.log_start)
            until = 0
        parser = StartupLogParser((), None)
        with suppress_and_log(Error):
            log = LogStream(self._engine, server.id, follow=False, since=since, until=until, tail=LOG_TAIL_LINES)
            with closing(log):
                for line in log:
                    parser.feed(server.redact(line))
        return parser.diagnose().cause


def get_owner_name(uid: int) -> str:
    """Return the user name of `uid`, or the number if it has none."""
    return get_user_name(uid).removeprefix("uid ")

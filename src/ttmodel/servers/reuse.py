"""Lets `serve` report a server that is already running, instead of starting one."""

import time

from ttmodel.engine.servers import ServerInstance, ServerRepository
from ttmodel.errors import ServerStateError
from ttmodel.events import ContainerStartedEvent, Reporter
from ttmodel.host.inspector import HostInspector
from ttmodel.launch.spec import ServerSpec, StartOptions
from ttmodel.manifest.kinds import API_KEY_VARIABLE
from ttmodel.manifest.version import PackageVersion
from ttmodel.servers.hints import HintFormatter
from ttmodel.servers.manager import ServerManager
from ttmodel.servers.readiness import ReadinessChecker
from ttmodel.servers.specs import compute_fingerprints, get_listen_address, get_overrides
from ttmodel.servers.status import StatusReader
from ttmodel.servers.updates import UpdateActivator
from ttmodel.servers.waiting import WaitTimer
from ttmodel.settings import Settings
from ttmodel.storage import LocalStorage
from ttmodel.store.server_locks import get_restart_lock_path
from ttmodel.utils.formatting import format_list
from ttmodel.utils.locking import is_locked

LISTEN_DELAY_SECONDS = 2
"""A server logs its ready line just before it listens."""


class RunningServerMatcher:
    """Finds the running server that a `serve` refers to, and compares it with the request."""

    def __init__(
        self,
        *,
        repository: ServerRepository,
        updates: UpdateActivator,
        host: HostInspector,
        storage: LocalStorage,
        settings: Settings,
        reporter: Reporter,
    ) -> None:
        self._repository = repository
        self._updates = updates
        self._host = host
        self._storage = storage
        self._settings = settings
        self._reporter = reporter

    def find_server(self, version: PackageVersion, name: str | None, profile: str | None) -> ServerInstance | None:
        """Return the user's running server of the package with that `name`, and with `profile` if that is set."""
        profile_name = version.manifest.get_profile(profile).name if profile else None
        for server in self._repository.list_user_servers(package_id=version.id):
            if server.is_active and profile_name in (None, server.profile) and server.instance_name == (name or None):
                return server
        return None

    def wait_for_restart(self, version: PackageVersion, spec: ServerSpec, timeout: float | None) -> None:
        """Wait while a `restart` is between its old and its new container, where the server looks as if it crashed."""
        lock_path = get_restart_lock_path(self._storage.layout, version.id, spec.name)
        timer = None
        while is_locked(lock_path) and not self.find_server(version, spec.name, spec.profile):
            if timer is None:
                timer = WaitTimer(reporter=self._reporter, timeout=timeout)
                self._reporter.info(f"Waiting for a restart of {version.id}")
            timer.pause("it is being restarted")

    def list_differences(self, server: ServerInstance, version: PackageVersion, spec: ServerSpec) -> list[str]:
        """Return the names of the settings that `spec` requests and that `server` does not have."""
        differences = [
            option
            for option, fingerprint in compute_fingerprints(spec, self._settings).items()
            if server.fingerprints.get(option) != fingerprint
        ]
        if server.version_label and not server.runs_version(version) and not self._updates.is_pending(server, version):
            differences.append("another version of the package")
        if spec.host and get_listen_address(spec) != (server.listen_address or "0.0.0.0"):
            differences.append("--host")
        if spec.port and spec.port not in server.reserved_ports:
            differences.append("--port")
        if spec.device_ids and set(spec.device_ids) != set(server.get_device_ids(self._host.info)):
            differences.append("--device-id")
        return differences + self._list_different_secrets(server, spec)

    def _list_different_secrets(self, server: ServerInstance, spec: ServerSpec) -> list[str]:
        server_env = {**server.container.env, API_KEY_VARIABLE: server.api_key}
        if server.stack_name and self._settings.api_key:  # In a stack, the user's key is the gateway's.
            server_env[API_KEY_VARIABLE] = self._settings.api_key
        secrets = get_overrides(spec, self._settings).secrets
        return [name for name, value in secrets.items() if server_env.get(name) != value]


class ServerReuser:
    """Accepts a running server as the result of a `serve`."""

    def __init__(
        self,
        *,
        matcher: RunningServerMatcher,
        manager: ServerManager,
        status_reader: StatusReader,
        readiness: ReadinessChecker,
        hints: HintFormatter,
        reporter: Reporter,
    ) -> None:
        self._matcher = matcher
        self._manager = manager
        self._status_reader = status_reader
        self._readiness = readiness
        self._hints = hints
        self._reporter = reporter

    def reuse(self, server: ServerInstance, version: PackageVersion, spec: ServerSpec, options: StartOptions) -> None:
        """Report `server`, and wait for it if it is still starting.

        Raises `ServerStateError` if it has other settings than the requested ones, or no longer responds.
        """
        differences = self._matcher.list_differences(server, version, spec)
        if differences:
            raise ServerStateError(
                f"{version.id} is already running at {server.endpoint} with other settings: {format_list(differences)}",
                f"Replace it with `{self._hints.format_update_command(server)}` and your changes, "
                f"stop it with `{self._hints.format_stop_command(server)}`, or start a second one with --name.",
            )
        state = self._status_reader.get_status(server).state
        if state == "unhealthy" and not self._readiness.is_recorded_ready(server):
            time.sleep(LISTEN_DELAY_SECONDS)
            state = self._status_reader.get_status(server).state
        if state == "unhealthy":
            raise ServerStateError(
                f"{version.id} is running at {server.endpoint}, but it no longer responds",
                f"See `tt-model logs {self._hints.format_selector(server)}`, "
                f"and replace it with `{self._hints.format_update_command(server)}`.",
            )
        if state == "ready":
            self._manager.finalize_startup(server)
            self._reporter.info(f"{version.id} is already running")
            self._reporter.emit(ContainerStartedEvent(server.id, server.require_endpoint()))
        else:
            self._reporter.info(f"{version.id} is already starting")
            self._manager.attach(server, options)

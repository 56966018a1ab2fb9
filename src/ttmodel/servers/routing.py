"""Chooses the running server to which a request is sent."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ttmodel.engine.client import EngineConnectionError
from ttmodel.engine.servers import ServerInstance, ServerRepository
from ttmodel.errors import Error, ServerStateError, UsageError, suppress_and_log
from ttmodel.manifest.reference import Reference
from ttmodel.servers.clients import InferenceClients
from ttmodel.servers.hints import HintFormatter
from ttmodel.servers.readiness import ReadinessChecker
from ttmodel.servers.selection import filter_by_store
from ttmodel.servers.versions import ServerVersions
from ttmodel.settings import Settings
from ttmodel.storage import LocalStorage


@dataclass(frozen=True)
class ServerChoice:
    """The options that say which server gets a request."""

    base_url: str | None = None
    model: str | None = None
    name: str | None = None
    profile: str | None = None

    def get_url(self, settings: Settings, target_text: str | None = None) -> str | None:
        """Return `base_url` or TT_MODEL_BASE_URL, or None if an argument selects one of the user's servers."""
        if target_text:
            argument = target_text
        elif self.name:
            argument = "--name"
        elif self.profile:
            argument = "--profile"
        else:
            return self.base_url or settings.base_url
        if self.base_url:
            raise UsageError(f"--base-url and {argument} both choose the server", "Give only one of them.")
        return None


class RequestRouter:
    """Matches a `ServerChoice` against the user's running servers.

    `finalize_startup` is called for a ready server, because `serve --detach` does not wait to call it.
    """

    def __init__(
        self,
        *,
        repository: ServerRepository,
        storage: LocalStorage,
        versions: ServerVersions,
        readiness: ReadinessChecker,
        clients: InferenceClients,
        hints: HintFormatter,
        finalize_startup: Callable[[ServerInstance], None],
    ) -> None:
        self._repository = repository
        self._storage = storage
        self._versions = versions
        self._readiness = readiness
        self._clients = clients
        self._hints = hints
        self._finalize_startup = finalize_startup

    def list_running(self) -> list[ServerInstance]:
        """Return the active servers of the current home that publish a port."""
        try:
            servers = self._repository.list_user_servers()
        except EngineConnectionError as error:
            fix = f"{error.fix} To ask a server without the engine, use --base-url."
            raise EngineConnectionError(error.cause, fix) from error
        servers = filter_by_store(servers, self._storage.layout.root, self._versions.list_installed_ids() or ())
        return [server for server in servers if server.is_active and server.endpoint]

    def find_server(
        self, running: Sequence[ServerInstance], choice: ServerChoice, *, has_target: bool = False
    ) -> ServerInstance | None:
        """Return the one of `running` that `choice` means, or None if none has its name and profile.

        A profile or a target means the package's unnamed server, if it has one.
        """
        matches = [server for server in running if self._has_name_and_profile(server, choice)]
        if choice.model and not _are_interchangeable(matches):
            matches = self.filter_by_model(matches, choice.model)
            if not matches:
                cause = f"None of your running servers has the model {choice.model}"
                fix = "Choose one of these, or start it with `tt-model serve`."
                raise ServerStateError(cause, fix, self._describe_servers(running))
        if (choice.profile or has_target) and len({server.package_id for server in matches}) == 1:
            matches = [server for server in matches if not server.instance_name] or matches
        if not _are_interchangeable(matches):
            fix = "Choose one with --model, --name, --profile or --base-url."
            raise UsageError("Several servers are running", fix, self._describe_servers(matches))
        if len(matches) > 1:
            return next(filter(self._readiness.is_ready, matches), matches[0])
        return matches[0] if matches else None

    def get_server(self, running: Sequence[ServerInstance], choice: ServerChoice) -> ServerInstance:
        """Return the one of `running` that `choice` means. Raises `ServerStateError` if there is none."""
        if not running:
            raise self._create_no_server_error()
        server = self.find_server(running, choice)
        if server:
            return server
        criteria = {"the name": choice.name, "the profile": choice.profile}
        description = " and ".join(f"{phrase} {value}" for phrase, value in criteria.items() if value)
        fix = "Choose one of these. To send such a flag as a field of the request, put it after `--`."
        raise ServerStateError(f"None of your running servers has {description}", fix, self._describe_servers(running))

    def filter_by_model(self, running: Sequence[ServerInstance], model: str) -> list[ServerInstance]:
        """Return the servers whose stack model is `model`, or else that list it, or else whose package it names."""
        matches = [server for server in running if server.stack_model == model]
        if not matches:
            matches = [server for server in running if model in self._clients.list_models(server)]
        if not matches:
            matches = [server for server in running if Reference(model).matches_id(server.package_id)]
        return matches

    def confirm_ready(self, server: ServerInstance) -> bool:
        """Return whether `server` is ready, and finalize its startup if so. Raises if it has stopped responding."""
        if self._readiness.is_ready(server):
            self._finalize_startup(server)
            return True
        if self._readiness.is_recorded_ready(server):
            raise ServerStateError(
                f"The server of {server.package_id} was ready, and no longer responds",
                f"See `tt-model logs {self._hints.format_selector(server)}`, "
                f"and replace it with `{self._hints.format_update_command(server)}`.",
            )
        return False

    def require_ready(self, server: ServerInstance) -> None:
        """Raise `ServerStateError` unless `server` is ready."""
        if self.confirm_ready(server):
            return
        command = "tt-model up" if server.stack else f"tt-model serve {self._hints.format_selector(server)}"
        raise ServerStateError(f"The server of {server.package_id} is still starting", f"Wait for it with `{command}`.")

    def _create_no_server_error(self) -> Error:
        other_servers = [server for server in self._repository.list_reserving() if server.endpoint and server.profile]
        return ServerStateError(
            "You have no running server",
            "Start one with `tt-model serve`, or name another server with --base-url.",
            [f"{server.endpoint} belongs to {server.description}" for server in other_servers],
        )

    def _has_name_and_profile(self, server: ServerInstance, choice: ServerChoice) -> bool:
        """`choice.profile` is a profile's name or a hardware label."""
        if choice.name and choice.name not in (server.instance_name, server.stack_model):
            return False
        if not choice.profile or choice.profile == server.profile:
            return True
        installed = self._versions.find_installed(server.package_id)
        if installed:
            with suppress_and_log(Error):
                return installed.current.manifest.get_profile(choice.profile).name == server.profile
        return False

    def _describe_servers(self, servers: Sequence[ServerInstance]) -> list[str]:
        lines = []
        for server in servers:
            model_name = server.stack_model or next(iter(self._clients.list_models(server)), None)
            selector = self._hints.format_selector(server)
            if model_name:
                lines.append(f"--model {model_name} ({selector}, at {server.endpoint})")
            else:
                lines.append(f"--base-url {server.endpoint} ({selector}, with no model yet)")
        return lines


def _are_interchangeable(servers: Sequence[ServerInstance]) -> bool:
    """Return whether `servers` has at most one server, or only the replicas of one model of a stack."""
    return len({(server.stack_name, server.stack_model or server.id) for server in servers}) <= 1

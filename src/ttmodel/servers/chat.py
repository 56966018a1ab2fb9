"""Opens a conversation with a server, and first starts that server if necessary."""

from dataclasses import dataclass, replace

from ttmodel.engine.servers import ServerInstance, ServerRepository
from ttmodel.errors import Error, ServerStateError, suppress_and_log
from ttmodel.events import Reporter
from ttmodel.inference.conversation import Conversation
from ttmodel.launch.spec import ServerSpec, StartOptions
from ttmodel.packages.runtime_options import RuntimeOptions
from ttmodel.packages.targets import Target
from ttmodel.servers.clients import InferenceClients
from ttmodel.servers.hints import HintFormatter
from ttmodel.servers.manager import ServerManager
from ttmodel.servers.operations import ServerOperations
from ttmodel.servers.routing import RequestRouter, ServerChoice
from ttmodel.servers.selection import ServerSelector
from ttmodel.servers.start_request import StartResult
from ttmodel.servers.version_matching import VersionMatcher
from ttmodel.settings import Settings
from ttmodel.utils.formatting import shorten_digest


@dataclass(frozen=True)
class ChatSession:
    """A conversation, and what the user must know about its server."""

    conversation: Conversation
    stop_command: str | None
    """None for a server that was specified by its URL."""
    is_new_server: bool
    """Whether the server was started for this conversation."""


class ChatOpener:
    """Opens the conversation of `chat`."""

    def __init__(
        self,
        *,
        settings: Settings,
        repository: ServerRepository,
        provider: ChatServerProvider,
        clients: InferenceClients,
        hints: HintFormatter,
    ) -> None:
        self._settings = settings
        self._repository = repository
        self._provider = provider
        self._clients = clients
        self._hints = hints

    def open_session(
        self, target: Target | None, choice: ServerChoice, runtime: RuntimeOptions, system_message: str | None
    ) -> ChatSession:
        """Return a conversation with the server at the URL of `choice`, or else with a server of the user."""
        url = choice.get_url(self._settings, target.text if target else None)
        if url:
            client = self._clients.create_url_client(url)
            model = self._clients.resolve_model_name(client, None, choice.model)
            conversation = Conversation(replace(client, timeout=None), model, system_message)
            return ChatSession(conversation, stop_command=None, is_new_server=False)
        result = self._provider.ensure_server(target, choice, runtime)
        server = self._repository.find(result.server.id)
        if not server:
            cause = f"The server of {result.server.package_id} was stopped as soon as it was ready"
            raise ServerStateError(cause, "Run the command again.")
        client = self._clients.create_server_client(server)
        model = self._clients.resolve_model_name(client, server, choice.model)
        conversation = Conversation(replace(client, timeout=None), model, system_message)
        return ChatSession(conversation, self._hints.format_stop_command(server), result.is_new)


class ChatServerProvider:
    """Finds the running server that the arguments of `chat` mean, or starts one."""

    def __init__(
        self,
        *,
        router: RequestRouter,
        selector: ServerSelector,
        matcher: VersionMatcher,
        operations: ServerOperations,
        manager: ServerManager,
        hints: HintFormatter,
        reporter: Reporter,
    ) -> None:
        self._router = router
        self._selector = selector
        self._matcher = matcher
        self._operations = operations
        self._manager = manager
        self._hints = hints
        self._reporter = reporter

    def ensure_server(self, target: Target | None, choice: ServerChoice, runtime: RuntimeOptions) -> StartResult:
        """Return a ready server. A server that is still starting is waited for."""
        server = self._find_target_server(target, choice) if target else self._find_default_server(choice)
        if server and not self._router.confirm_ready(server):
            with self._reporter.scope(server.package_id):
                self._reporter.info(f"{server.package_id} is already starting")
                self._manager.attach(server, StartOptions())
        if server and self._matcher.has_runtime(server, target, runtime):
            return StartResult(server, is_new=False)
        # If a server is running, `serve` explains that it has another image or quantisation.
        target = target or self._matcher.find_installed_target(choice.model)
        spec = ServerSpec(profile=choice.profile, name=choice.name)
        return self._operations.serve(target, spec, StartOptions(), runtime)

    def _find_default_server(self, choice: ServerChoice) -> ServerInstance | None:
        running = self._router.list_running()
        installed_target = self._matcher.find_installed_target(choice.model)
        if installed_target and not self._router.filter_by_model(running, installed_target.text):
            return None
        return self._router.find_server(running, choice)

    def _find_target_server(self, target: Target, choice: ServerChoice) -> ServerInstance | None:
        servers = []
        with suppress_and_log(Error):  # `serve` fetches a target that is not installed, or explains why it cannot.
            servers = self._selector.select(target, None, None)
        running = [server for server in servers if server.is_active and server.endpoint]
        matches = self._matcher.filter_by_version(running, target)
        server = self._router.find_server(matches, choice, has_target=True)
        if not server and len(matches) < len(running):
            other_server = self._router.find_server(running, choice, has_target=True)
            if other_server:  # `serve` would fail too, but only after the download.
                raise self._create_version_error(other_server, target)
        return server

    def _create_version_error(self, server: ServerInstance, target: Target) -> Error:
        version = f"the revision {shorten_digest(server.revision)}" if server.revision else "another version"
        return ServerStateError(
            f"The server of {server.package_id} runs {version}, and not {target.text}",
            f"Chat with it as it is with `tt-model chat {self._hints.format_selector(server)}`, "
            f"stop it with `{self._hints.format_stop_command(server)}`, or start a second server with --name.",
        )

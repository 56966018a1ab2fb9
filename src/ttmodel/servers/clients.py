"""Creates the clients through which `chat` and `curl` send requests, and resolves model names."""

from dataclasses import replace

from ttmodel.engine.servers import ServerInstance
from ttmodel.errors import Error, InferenceError, suppress_and_log
from ttmodel.events import Reporter
from ttmodel.inference.client import InferenceClient
from ttmodel.manifest.reference import Reference
from ttmodel.servers.readiness import create_server_client
from ttmodel.settings import Settings
from ttmodel.transfer.network import Network
from ttmodel.utils.formatting import format_list

LOOKUP_TIMEOUT_SECONDS = 10


class InferenceClients:
    """Creates clients with the right API key, and asks servers which models they have."""

    def __init__(self, *, network: Network, settings: Settings, reporter: Reporter) -> None:
        self._network = network
        self._settings = settings
        self._reporter = reporter

    def create_url_client(self, url: str) -> InferenceClient:
        """Return a client of `url` that sends TT_MODEL_API_KEY."""
        return InferenceClient.from_url(self._network, url, self._settings.api_key, LOOKUP_TIMEOUT_SECONDS)

    def create_server_client(self, server: ServerInstance) -> InferenceClient:
        """Return a client of `server` that sends the server's key, or else TT_MODEL_API_KEY."""
        client = create_server_client(self._network, server, LOOKUP_TIMEOUT_SECONDS)
        return replace(client, api_key=client.api_key or self._settings.api_key)

    def list_models(self, server: ServerInstance) -> list[str]:
        """Return the model names that `server` lists. There are none if it does not respond."""
        if server.state == "running":
            with suppress_and_log(Error):
                return list(self.create_server_client(server).list_models())
        return []

    def resolve_model_name(self, client: InferenceClient, server: ServerInstance | None, requested: str | None) -> str:
        """Return the model name to send. `server` is None if `client` is that of a URL.

        A package's id or a stack's model becomes the name that the server lists. Any other name is sent unchanged.
        """
        if not server:
            return requested or _get_first_model(client)
        model_names = list(client.list_models())
        if not requested:
            return model_names[0] if model_names else server.package_id
        if not model_names or requested in model_names:
            return requested
        if requested == server.stack_model or Reference(requested).matches_id(server.package_id):
            return model_names[0]
        self._reporter.warn(f"The server lists {format_list(model_names)}, and not {requested}")
        return requested


def _get_first_model(client: InferenceClient) -> str:
    model_name = next(iter(client.list_models()), None)
    if not model_name:
        raise InferenceError(
            f"The server at {client.base_url} lists no model",
            "Check that it has an OpenAI-compatible API, and specify the model with --model.",
        )
    return model_name

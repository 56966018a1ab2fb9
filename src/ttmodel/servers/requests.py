"""Builds the one request that `curl` sends or prints."""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ttmodel.engine.client import EngineConnectionError
from ttmodel.engine.servers import ServerInstance
from ttmodel.errors import Error, UsageError, suppress_and_log
from ttmodel.events import Reporter
from ttmodel.host import ports
from ttmodel.inference.client import CHAT_PATH, InferenceClient, InferenceRequest, build_post_request
from ttmodel.inference.replies import Reply
from ttmodel.manifest.examples import Example
from ttmodel.servers.clients import InferenceClients
from ttmodel.servers.examples import ExampleFinder
from ttmodel.servers.routing import RequestRouter, ServerChoice
from ttmodel.settings import Settings
from ttmodel.storage import LocalStorage
lazy from ttmodel.store.stacks import StackStateStore

PLACEHOLDER_URL = f"http://localhost:{ports.FIRST_PORT}"
DEFAULT_PROMPT = "Say hello in one sentence."
MAX_TOKENS = 64
# The path is appended to the server's URL, so anything but a slash at its start could change the host or the port.
_PATH_PATTERN = re.compile(r"(?:/(?!/)|(?=[\w-]+(?:/|$)))([\w.~!$&'()*+,;=:@%/?-]*)", re.ASCII)


@dataclass(frozen=True)
class PreparedRequest:
    """A request, and the client that sends it."""

    client: InferenceClient
    call: InferenceRequest

    @property
    def url(self) -> str:
        return self.client.base_url + self.call.path

    @property
    def body(self) -> Any:
        return None if self.call.body is None else json.loads(self.call.body)

    @property
    def is_chat(self) -> bool:
        return self.call.path == CHAT_PATH

    def stream_bytes(self) -> Iterator[bytes]:
        """Send the request, and yield the response's body as it arrives."""
        return self.client.iter_chunks(self.call)

    def stream_lines(self) -> Iterator[str]:
        """Send the request, and yield the response's lines as they arrive."""
        return self.client.iter_lines(self.call)

    def stream_text(self) -> Iterator[str]:
        """Send the request, and yield the generated text. A response without any, such as a tool call, is JSON."""
        reply = Reply()
        reply.start(200, "", self.call.streamed)
        for line in self.stream_lines():
            reply.receive(f"{line}\n".encode(), 0)
            yield reply.text
            reply.text_chunks.clear()
        if self.call.streamed:
            return
        reply.finish(0)
        if reply.text:
            yield reply.text
        elif isinstance(reply.document, str):
            yield reply.document
        else:
            yield json.dumps(reply.document)


class RequestBuilder:
    """Builds requests for a URL or for one of the user's servers. Any other listener on a port may be a stranger's.

    With `print_only`, a server or a model that is not known becomes a placeholder, and the server need not be ready.
    """

    def __init__(
        self,
        *,
        settings: Settings,
        storage: LocalStorage,
        router: RequestRouter,
        clients: InferenceClients,
        examples: ExampleFinder,
        reporter: Reporter,
    ) -> None:
        self._settings = settings
        self._storage = storage
        self._router = router
        self._clients = clients
        self._examples = examples
        self._reporter = reporter

    def build_request(
        self, choice: ServerChoice, prompt: str | None, path: str | None, fields: Mapping[str, Any], *, print_only: bool
    ) -> PreparedRequest:
        """Return a request to `path`, or else a chat request, whose body has the model, `prompt` and `fields`."""
        route = _parse_route(path)
        url = choice.get_url(self._settings)
        server = None if url else self._find_server(choice, None, print_only=print_only)
        client = self._create_client(url, server)
        model = choice.model
        if url or (server and server.state == "running"):
            with suppress_and_log(Error) if print_only else suppress_and_log():
                model = self._clients.resolve_model_name(client, server, model)
        body: dict[str, Any] = {"model": model or "MODEL"}
        if prompt is not None or path is None:
            body["messages"] = [{"role": "user", "content": DEFAULT_PROMPT if prompt is None else prompt}]
            body["max_tokens"] = MAX_TOKENS
        return self._prepare(client, build_post_request(route, {**body, **fields}), server, print_only=print_only)

    def build_example_request(
        self, choice: ServerChoice, name: str, fields: Mapping[str, Any], *, print_only: bool
    ) -> PreparedRequest:
        """Return the author's example `name`, with `fields` added. For a URL, it comes from an installed package."""
        url = choice.get_url(self._settings)
        server = None if url else self._find_server(choice, name, print_only=print_only)
        if server:
            example = self._examples.get_server_example(server, name)
        else:
            example = self._examples.get_installed_example(name, choice.model)
        call = _create_example_call(example, fields)
        return self._prepare(self._create_client(url, server), call, server, print_only=print_only)

    def _find_server(
        self, choice: ServerChoice, example_name: str | None, *, print_only: bool
    ) -> ServerInstance | None:
        running = []
        with suppress_and_log(EngineConnectionError) if print_only else suppress_and_log():
            running = self._router.list_running()
        if print_only and not running:
            return None
        if example_name and choice == ServerChoice() and len(running) > 1:
            running = self._examples.filter_servers(running, example_name)
        server = self._router.get_server(running, choice)
        if not print_only:
            self._router.require_ready(server)
        return server

    def _create_client(self, url: str | None, server: ServerInstance | None) -> InferenceClient:
        if url:
            return self._clients.create_url_client(url)
        if not server:
            self._reporter.warn(f"No server of yours was found, so {PLACEHOLDER_URL} is only an example")
            return self._clients.create_url_client(PLACEHOLDER_URL)
        client = self._clients.create_server_client(server)
        if server.stack:  # In a stack, TT_MODEL_API_KEY is the gateway's key.
            return client
        return replace(client, api_key=self._settings.api_key or client.api_key)

    def _prepare(
        self, client: InferenceClient, call: InferenceRequest, server: ServerInstance | None, *, print_only: bool
    ) -> PreparedRequest:
        """A request that will be printed goes to the stack's gateway, because a replica's key is never printed."""
        request = PreparedRequest(replace(client, timeout=None), call)
        if not (print_only and server and call.path.startswith("/v1/") and isinstance(request.body, dict)):
            return request
        gateway_url = self._find_gateway_url(server) if server.api_key else None
        if not gateway_url:
            return request
        body = {**request.body, "model": server.stack_model}
        return PreparedRequest(replace(request.client, base_url=gateway_url), build_post_request(call.path, body))

    def _find_gateway_url(self, server: ServerInstance) -> str | None:
        """The stack's state is in the current home, or else in the home that started the replica."""
        if not server.stack:
            return None
        stores = list(StackStateStore.list_all(self._storage.layout))
        if server.stack.directory:
            stores.append(StackStateStore(Path(server.stack.directory)))
        store = next((store for store in stores if store.name == server.stack.name), None)
        state = store.read_state() if store else None
        return ports.get_base_url(state.address, state.port) if state else None


def _create_example_call(example: Example, fields: Mapping[str, Any]) -> InferenceRequest:
    if isinstance(example.body, dict):
        return build_post_request(example.path, {**example.body, **fields})
    if fields:
        cause = f"The example `{example.name}` has no fields that could be set"
        raise UsageError(cause, f"Remove --{next(iter(fields))}.")
    return InferenceRequest(example.path, None if example.body is None else json.dumps(example.body).encode())


def _parse_route(path: str | None) -> str:
    if path is None:
        return CHAT_PATH
    match = _PATH_PATTERN.fullmatch(path)
    if not match:
        raise UsageError(
            f"--path `{path}` is not the path of a route",
            "Write it like --path /v1/embeddings. To ask another host, use --base-url.",
        )
    return f"/{match[1]}"

"""Sends single requests to an OpenAI-compatible server. httpx2 is imported when the first one is sent."""

import json
import re
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from time import perf_counter
from typing import Any
from urllib.parse import urlsplit

lazy import httpx2

from ttmodel import __version__
from ttmodel.errors import InferenceError, UsageError, suppress_and_log
from ttmodel.inference.replies import Reply
from ttmodel.launch.overrides import validate_api_key
from ttmodel.transfer.network import Network
from ttmodel.utils.formatting import format_duration

CONNECT_TIMEOUT_SECONDS = 30
CHAT_PATH = "/v1/chat/completions"
STREAMING_FIELDS = {"stream": True, "stream_options": {"include_usage": True}}
_LOOPBACK_HOST = re.compile(r"localhost|127(\.\d+){3}|::1")
Messages = str | Sequence[Mapping[str, Any]]


@dataclass(frozen=True)
class InferenceRequest:
    """A request. Its body is encoded in advance, so that a long prompt does not delay other timed requests."""

    path: str
    body: bytes | None = field(default=None, repr=False)
    streamed: bool = False

    @property
    def method(self) -> str:
        return "GET" if self.body is None else "POST"


def build_post_request(path: str, body: Mapping[str, Any]) -> InferenceRequest:
    """Return a POST request to `path` with the JSON `body`."""
    return InferenceRequest(path, json.dumps(body, separators=(",", ":")).encode(), bool(body.get("stream")))


def build_chat_request(model: str, messages: Messages, fields: Mapping[str, Any]) -> InferenceRequest:
    """Return a chat request with the additional body `fields`. A string in `messages` is one user message."""
    if isinstance(messages, str):
        messages = [{"role": "user", "content": messages}]
    return build_post_request(CHAT_PATH, {"model": model, "messages": messages, **fields})


class NoResponseError(InferenceError):
    """The server sent no response, or the connection broke."""

    def __init__(self, base_url: str, reason: str | None) -> None:
        fix = "`tt-model ps` lists your servers, and `tt-model logs` shows why one has exited."
        super().__init__(f"No server responds at {base_url}: {reason}", fix)
        self.reason = str(reason)


class HttpStatusError(InferenceError):
    """The server responded with an error status."""

    def __init__(self, url: str, reply: Reply) -> None:
        cause = f"{url} responded with HTTP {reply.status}"
        fix = "Check the request, which --print shows."
        if url.endswith(CHAT_PATH) and reply.status in (404, 405, 501):
            fix += " If the server does not chat, use `tt-model curl` with --example or --path."
        super().__init__(cause, fix, [reply.document[:1000]])
        self.status = reply.status
        self.reason = str(reply.error)


@dataclass(frozen=True)
class InferenceClient:
    """An HTTP client for one OpenAI-compatible server."""

    network: Network
    base_url: str
    """The URL without `/v1`."""
    api_key: str | None = field(repr=False)
    timeout: float | None
    """The number of seconds for which the server may send nothing."""
    use_proxy: bool = False
    on_exchange: Callable[[InferenceRequest, Reply], None] | None = None

    @classmethod
    def from_url(cls, network: Network, url: str, api_key: str | None, timeout: float | None) -> InferenceClient:
        """Return a client for a `url` from the user, which may lack its scheme and may end in a route."""
        base_url = url.rstrip("/").removesuffix("/completions").removesuffix("/chat").removesuffix("/v1")
        if "://" not in base_url:
            base_url = f"http://{base_url}"
        with suppress_and_log(ValueError):
            parts = urlsplit(base_url)
            if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
                return cls(network, base_url, api_key, timeout, use_proxy=not _LOOPBACK_HOST.fullmatch(parts.hostname))
        raise UsageError(f"{base_url} is not a URL", "Give a --base-url such as http://localhost:20000.")

    @property
    def headers(self) -> dict[str, str]:
        headers = {
            "Content-Type": "application/json",
            "Accept-Encoding": "identity",
            "User-Agent": f"tt-model/{__version__}",
        }
        if validate_api_key(self.api_key):
            headers["Authorization"] = f"Bearer {self.api_key}"
        return headers

    def is_healthy(self) -> bool:
        """Return whether `/health` has any status but 503. A published port accepts connections much earlier."""
        return replace(self, api_key=None).get_status("/health") not in (None, 503)

    def get_status(self, path: str) -> int | None:
        """Return the status of a GET request for `path`, or None if the server does not respond."""
        return self.send(InferenceRequest(path), poll=True).status

    def list_models(self) -> dict[str, int | None]:
        """Return the served models, each with its context length if the server reports it."""
        reply = self.send(InferenceRequest("/v1/models"))
        self._check_access(reply)
        with suppress_and_log(LookupError, TypeError, AttributeError):
            context_lengths = {}
            for model in reply.document["data"]:
                length = model.get("max_model_len")
                is_valid = isinstance(length, int) and length > 0
                context_lengths[str(model["id"])] = length if is_valid else None
            return context_lengths
        return {}

    def send(self, call: InferenceRequest, poll: bool = False) -> Reply:
        """Send a request and read the whole reply. A failure is stored in the reply, and is not raised."""
        reply = Reply(events=[] if self.on_exchange else None, send_time=perf_counter())
        try:
            with self._open_response(call, poll=poll) as response:
                _read_response(response, reply, streamed=call.streamed)
        except NoResponseError as error:
            reply.fail(error.reason)
        if self.on_exchange:
            self.on_exchange(call, reply)
        return reply

    def iter_chunks(self, call: InferenceRequest) -> Generator[bytes]:
        """Send a request and yield the body of the reply as it arrives. A failure is raised."""
        with self._open_response(call) as response:
            self._check_status(call, response)
            yield from response.iter_bytes()

    def iter_lines(self, call: InferenceRequest) -> Iterator[str]:
        """Send a request and yield its reply by line. Only LF ends a line: JSON may contain other Unicode breaks."""
        pending = b""
        for data in self.iter_chunks(call):
            *lines, pending = (pending + data).split(b"\n")
            yield from (line.removesuffix(b"\r").decode(errors="replace") for line in lines)
        if pending:
            yield pending.decode(errors="replace")

    def stream_reply(self, call: InferenceRequest, reply: Reply) -> Generator[None]:
        """Send a request, read the response into `reply`, and yield after each chunk.

        Closing the generator disconnects. An error status or a broken connection is raised, whereas an error in the
        response body is stored in `reply`.
        """
        reply.send_time = perf_counter()
        with self._open_response(call) as response:
            self._check_status(call, response)
            content_type = response.headers.get("Content-Type", "")
            reply.start(response.status_code, content_type, not content_type.startswith("application/json"))
            for data in response.iter_bytes():
                if not reply.receive(data, perf_counter()) or reply.done or reply.error:
                    break
                yield
        reply.finish(perf_counter())
        yield

    def _check_status(self, call: InferenceRequest, response: httpx2.Response) -> None:
        if not response.is_success:
            reply = Reply()
            _read_response(response, reply, streamed=False)
            self._check_access(reply)
            raise HttpStatusError(self.base_url + call.path, reply)

    def _check_access(self, reply: Reply) -> None:
        if reply.status is None:
            raise NoResponseError(self.base_url, reply.error)
        if reply.status in (401, 403):
            raise InferenceError(
                f"{self.base_url} requires a valid API key", "Set TT_MODEL_API_KEY to the server's key."
            )

    @contextmanager
    def _open_response(self, call: InferenceRequest, *, poll: bool = False) -> Iterator[httpx2.Response]:
        # A server may close an idle connection just as it is reused, which would look like a failure of the server.
        headers = self.headers | {"Connection": "close"}
        timeout = httpx2.Timeout(
            self.timeout, connect=min(self.timeout or CONNECT_TIMEOUT_SECONDS, CONNECT_TIMEOUT_SECONDS)
        )
        url = self.base_url + call.path
        extensions = {"timeout": timeout.as_dict()}
        try:
            request = httpx2.Request(call.method, url, headers=headers, content=call.body, extensions=extensions)
            with closing(self.network.send(request, self.use_proxy, poll)) as response:
                yield response
        except (httpx2.RequestError, httpx2.InvalidURL, OSError, ValueError) as error:
            timed_out = isinstance(error, httpx2.ReadTimeout)
            reason = self.describe_failure(error, timed_out, connected=not isinstance(error, httpx2.ConnectError))
            raise NoResponseError(self.base_url, reason) from error

    def describe_failure(self, error: Exception, timed_out: bool, connected: bool) -> str:
        """Return a description of the transport `error` for a message."""
        if timed_out and self.timeout:
            return f"the server was silent for {format_duration(self.timeout)}"
        summary = "the connection broke" if connected else "cannot connect"
        detail = str(error) or type(error).__name__
        return f"{summary} ({detail})"


def _read_response(response: httpx2.Response, reply: Reply, *, streamed: bool) -> None:
    reply.start(response.status_code, response.headers.get("Content-Type", ""), streamed)
    for data in response.iter_bytes():
        if not reply.receive(data, perf_counter()):
            return
    reply.finish(perf_counter())

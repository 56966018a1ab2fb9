"""Sends a request to one replica, and determines after a failure whether the replica may have read it."""

import socket
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Literal, override

import aiohttp
from aiohttp import web

from ttmodel.gateway.routes import Replica

FORWARDED_HEADERS = ("Accept", "Content-Type", "User-Agent", "X-Request-Id", "traceparent", "tracestate")
_CHUNK_BYTES = 256 * 1024
_SMALL_BODY_BYTES = 32 * 1024
"""A body up to this size fits in the socket buffers, so a connected port proxy always reads all of it."""
_CONNECT_TIMEOUT_SECONDS = 5
_PROBE_TIMEOUT = aiohttp.ClientTimeout(total=1)
_PROMPT_CLOSE_SECONDS = 0.1
# uvicorn closes an idle connection after 5 s. aiohttp reuses one for this long, and closes it within twice that.
_KEEPALIVE_SECONDS = 1

_current_attempt: ContextVar[UpstreamAttempt] = ContextVar("current_attempt")


class RequestNotAcceptedError(Exception):
    """The replica certainly did not read the request, so it can be sent to another replica."""


class NoResponseError(Exception):
    """The replica may have read the request, so it must not be sent to another replica."""


class _DisconnectedError(NoResponseError):
    """The connection ended before the first byte of a response."""


@dataclass(frozen=True)
class Sessions:
    """The HTTP client sessions for requests to replicas."""

    pooled: aiohttp.ClientSession
    unpooled: aiohttp.ClientSession
    """It opens a new connection for each request."""


class _Socket(socket.socket):
    """Records whether the peer reset the connection. aiohttp reports a FIN that is followed by a RST as a close."""

    was_reset = False

    @override
    def close(self) -> None:
        try:
            self.getpeername()
        except OSError:
            self.was_reset = True
        super().close()


@asynccontextmanager
async def open_sessions() -> AsyncIterator[Sessions]:
    """Open the client sessions, and close them when the block ends."""
    async with (
        _create_session(keepalive_timeout=_KEEPALIVE_SECONDS) as pooled,
        _create_session(force_close=True) as unpooled,
    ):
        yield Sessions(pooled, unpooled)


def _create_session(**connector_options: Any) -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, socket_factory=_create_socket, **connector_options),
        timeout=aiohttp.ClientTimeout(total=None, sock_connect=_CONNECT_TIMEOUT_SECONDS),
        cookie_jar=aiohttp.DummyCookieJar(),
        skip_auto_headers=("Accept-Encoding", "Content-Type", "User-Agent"),
        auto_decompress=False,
        trust_env=False,
        read_bufsize=32 * 1024,
    )


def _create_socket(address_info: aiohttp.AddrInfoType) -> socket.socket:
    new_socket = _Socket(*address_info[:3])
    _current_attempt.get().new_socket = new_socket
    return new_socket


class UpstreamAttempt:
    """One request to one replica.

    The engine's port proxy accepts a connection even if the server is gone, and then closes it without reading. The
    kernel resets a connection that is closed with unread data, whereas the proxy of a server that crashed has read
    the request. That distinction fails for a large body, so the server is probed before a large body is sent.
    """

    def __init__(self, replica: Replica, request: web.BaseRequest, data: bytearray) -> None:
        self._replica = replica
        self._request = request
        self._data = data
        self.sent_at: float | None = None
        """When the last byte of the body was written."""
        self.new_socket: _Socket | None = None
        """It is None if the request used a pooled connection."""

    async def send(self, sessions: Sessions) -> aiohttp.ClientResponse:
        """Send the request, and return once the response headers arrive. No error quotes the request or response."""
        _current_attempt.set(self)
        has_small_body = len(self._data) <= _SMALL_BODY_BYTES
        if not has_small_body and await self._probe_server(sessions) != "listening":
            raise RequestNotAcceptedError("its server is not listening")
        try:
            return await self._post_request(sessions.pooled)
        except _DisconnectedError:
            if self.new_socket is None:
                if self._was_closed_promptly() and self._replica.is_running():
                    return await self._resend_request(sessions)
            elif has_small_body and await self._was_dropped_unread(self.new_socket, sessions):
                raise RequestNotAcceptedError("it closed the connection without reading") from None
            raise

    def _was_closed_promptly(self) -> bool:
        return self.sent_at is None or time.monotonic() - self.sent_at <= _PROMPT_CLOSE_SECONDS

    async def _resend_request(self, sessions: Sessions) -> aiohttp.ClientResponse:
        """Send the request to the same replica on a new connection, because the pooled one may have been stale.

        Healthy servers close connections unannounced: llama.cpp after each stream, and uvicorn after an exception.
        """
        try:
            return await self._post_request(sessions.unpooled)
        except RequestNotAcceptedError:
            raise NoResponseError("it closed the connection without a reply, and stopped listening") from None

    async def _was_dropped_unread(self, closed_socket: _Socket, sessions: Sessions) -> bool:
        """Return whether a small request certainly did not reach the server. Only a port proxy's reset proves that."""
        if self.sent_at is None:
            return True
        return closed_socket.was_reset and await self._probe_server(sessions) == "dropped"

    async def _probe_server(self, sessions: Sessions) -> Literal["listening", "refused", "dropped"]:
        """Return the outcome of a new connection. `dropped` means that a port proxy has no server behind it."""
        try:
            url = f"{self._replica.url}/health"
            async with sessions.unpooled.get(url, timeout=_PROBE_TIMEOUT, allow_redirects=False):
                return "listening"
        except aiohttp.ClientConnectorError as error:
            return "dropped" if isinstance(error.os_error, ConnectionResetError) else "refused"
        except TimeoutError, aiohttp.ClientResponseError:
            return "listening"
        except aiohttp.ClientError:
            return "dropped"

    async def _post_request(self, session: aiohttp.ClientSession) -> aiohttp.ClientResponse:
        url = self._replica.url + self._request.raw_path
        self.sent_at = None
        self.new_socket = None
        try:
            return await session.post(
                url, headers=self._build_headers(), data=self._iter_body_chunks(), allow_redirects=False
            )
        except aiohttp.ClientConnectorError as error:
            raise RequestNotAcceptedError(f"no connection could be made ({error.strerror})") from None
        except aiohttp.ConnectionTimeoutError:
            raise RequestNotAcceptedError(f"no connection could be made within {_CONNECT_TIMEOUT_SECONDS} s") from None
        except aiohttp.ServerDisconnectedError as error:
            if isinstance(error.message, str):  # Otherwise it contains the beginning of a response.
                raise _DisconnectedError("it closed the connection without a reply") from None
            raise NoResponseError("it closed the connection without a complete reply") from None
        except aiohttp.ClientConnectionError:
            raise _DisconnectedError("it reset the connection") from None
        except aiohttp.ClientError:
            raise NoResponseError("its reply was not valid HTTP") from None

    def _build_headers(self) -> dict[str, str]:
        request_headers = self._request.headers
        headers = {}
        for name in FORWARDED_HEADERS:
            value = request_headers.get(name)
            if value and value.isprintable():
                headers[name] = value
        headers["Content-Length"] = str(len(self._data))
        if self._replica.api_key:
            headers["Authorization"] = f"Bearer {self._replica.api_key}"
        return headers

    async def _iter_body_chunks(self) -> AsyncIterator[bytes]:
        """Yield the body in chunks. A single write would copy all of a large body into the connection's buffer."""
        for start in range(0, len(self._data), _CHUNK_BYTES):
            yield bytes(self._data[start : start + _CHUNK_BYTES])
        self.sent_at = time.monotonic()

"""Accepts client connections, and drains their requests at shutdown."""

import asyncio
import logging
import socket
import threading
import traceback
from collections.abc import Awaitable, Callable
from typing import Any

from aiohttp import web

from ttmodel.gateway.errors import GatewayHttpError
from ttmodel.gateway.responses import TruncatedResponseError, abort_connection

_POLL_SECONDS = 0.02
_FIRST_REQUEST_SECONDS = 0.1
# A reverse proxy in front usually closes its idle connections after 60 s, and should be the first to do so.
_KEEPALIVE_SECONDS = 75

logger = logging.getLogger(__name__)


class _Connection(web.RequestHandler):
    """Replaces aiohttp's error handling, which responds in plain text and logs requests that may contain a key."""

    def handle_error(
        self, request: web.BaseRequest, status: int = 500, exc: BaseException | None = None, message: str | None = None
    ) -> web.StreamResponse:
        super().handle_error(request, status, exc, message)  # This raises if a reply has already begun.
        if status < 500:
            http_error = GatewayHttpError(
                status, "invalid_http", "The request is not valid HTTP, or its headers are too large."
            )
        else:
            stack_trace = "".join(traceback.format_tb(exc.__traceback__)) if exc else ""
            logger.warning("A request failed with %s:\n%s", type(exc).__name__, stack_trace.rstrip())
            http_error = GatewayHttpError(500, "internal_error", "The gateway failed. Its log has the details.")
        response = http_error.to_response()
        response.force_close()
        return response

    def log_exception(self, *args: Any, **kw: Any) -> None:
        logger.debug("A connection ended with %s.", type(kw.get("exc_info")).__name__)


class Server:
    """An HTTP server that drains at shutdown. aiohttp's runner would stop reading bodies that are still arriving."""

    def __init__(
        self, handler: Callable[[web.BaseRequest], Awaitable[web.StreamResponse]], stop: threading.Event
    ) -> None:
        self._handler = handler
        self._stop_event = stop
        self._server = web.Server(self._handle_request, handler_cancellation=True)
        self._active_requests: dict[web.RequestHandler, web.BaseRequest] = {}

    async def serve(self, listener: socket.socket, drain_seconds: float) -> None:
        """Serve on `listener` until the stop event is set, then drain requests for up to `drain_seconds`."""
        loop = asyncio.get_running_loop()

        def create_connection() -> _Connection:
            return _Connection(
                self._server,
                loop=loop,
                access_log=None,  # type: ignore[arg-type]
                auto_decompress=False,
                keepalive_timeout=_KEEPALIVE_SECONDS,
            )

        listening_server = await loop.create_server(create_connection, sock=listener, backlog=1024)
        try:
            while not self._stop_event.is_set():
                await asyncio.sleep(_POLL_SECONDS)
        finally:
            listening_server.close()
        await self._drain_connections(loop.time() + drain_seconds)

    async def _drain_connections(self, deadline: float) -> None:
        await asyncio.sleep(_FIRST_REQUEST_SECONDS)  # A client that has just connected is about to send its request.
        while self._server.connections and asyncio.get_running_loop().time() < deadline:
            for connection in self._server.connections:
                if connection not in self._active_requests:
                    connection.force_close()
            await asyncio.sleep(_POLL_SECONDS)
        if self._active_requests:
            logger.warning("Requests that had not finished in time were cut off: %d.", len(self._active_requests))
        for request in list(self._active_requests.values()):
            abort_connection(request)
            if request.transport:
                request.transport.abort()
        await self._server.shutdown(_POLL_SECONDS)

    async def _handle_request(self, request: web.BaseRequest) -> web.StreamResponse:
        self._active_requests[request.protocol] = request
        try:
            response = await self._handler(request)
        except GatewayHttpError as http_error:
            response = http_error.to_response()
            if not request.content.is_eof():
                response.force_close()
        except TruncatedResponseError, ConnectionError:
            abort_connection(request)
            response = web.Response(status=502)  # aiohttp needs one, and finds the connection closed.
        finally:
            del self._active_requests[request.protocol]
        if self._stop_event.is_set():
            response.force_close()
        return response

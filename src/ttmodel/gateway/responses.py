"""Streams a replica's response to the client as it arrives."""

import socket
import struct
from collections.abc import Callable

import aiohttp
from aiohttp import web

_DROPPED_HEADERS = frozenset(
    ("connection", "keep-alive", "proxy-authenticate", "te", "trailer", "transfer-encoding", "upgrade")
) | {"alt-svc", "date", "location", "server", "set-cookie"}


class TruncatedResponseError(Exception):
    """The replica's response ended early, after the client received its beginning."""


async def forward_response(
    upstream_response: aiohttp.ClientResponse,
    request: web.BaseRequest,
    on_first_byte: Callable[[], None],
    *,
    keep_alive: bool,
) -> web.StreamResponse:
    """Stream `upstream_response` to the client of `request`. Raises `ConnectionError` if the client disconnected."""
    headers = [
        (name, value) for name, value in upstream_response.headers.items() if name.lower() not in _DROPPED_HEADERS
    ]
    response = web.StreamResponse(status=upstream_response.status, headers=headers)
    if not keep_alive or request.version < aiohttp.HttpVersion11:
        response.force_close()
    await response.prepare(request)
    is_first = True
    while True:
        try:
            chunk = await upstream_response.content.readany()
        except aiohttp.ClientError, aiohttp.http.HttpProcessingError:
            raise TruncatedResponseError from None
        is_last = upstream_response.content.at_eof()
        if is_last:
            await response.write_eof(chunk)
        else:
            await response.write(chunk)
        if is_first:
            is_first = False
            on_first_byte()
        if is_last:
            return response


def abort_connection(request: web.BaseRequest) -> None:
    """Close the client's connection so that a truncated response cannot be mistaken for a complete one."""
    transport = request.transport
    if not transport:
        return
    if request.version >= aiohttp.HttpVersion11:
        transport.close()
        return
    # In HTTP/1.0, nginx's default, a close ends a complete stream, so only a reset signals truncation.
    transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    transport.abort()

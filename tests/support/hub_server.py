"""The loopback Hub's sockets: sends each reply through the throttle and the faults, in constant memory."""

import contextlib
import io
import socket
import socketserver
import ssl
import time
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler
from urllib.parse import unquote

from support.hub_faults import BitFlip, RateLimiter, Stall, Status
from support.hub_routes import HubHttpError, route_read_request
from support.hub_uploads import route_write_request


@dataclass
class Request:
    """An entry in the Hub's request log. `path` is as it was sent, and header names are in lower case."""

    method: str
    path: str
    query: str
    headers: dict
    time: float
    status: int | None = None

    @property
    def token(self):
        return self.headers.get("authorization", "").removeprefix("Bearer ") or None

    @property
    def is_cdn_request(self):
        return self.path.startswith("/cdn/")


class Server(socketserver.ThreadingTCPServer):
    allow_reuse_address = True
    daemon_threads = True
    request_queue_size = 256

    def __init__(self, hub, port, tls):
        super().__init__(("127.0.0.1", port), Handler)
        self.hub = hub
        self.connections = set()
        self.tls = None
        if tls:
            self.tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            self.tls.load_cert_chain(*tls)

    def get_request(self):
        connection, address = super().get_request()
        if self.tls:
            connection = self.tls.wrap_socket(connection, server_side=True, do_handshake_on_connect=False)
        self.connections.add(connection)
        return connection, address

    def close_request(self, request):
        self.connections.discard(request)
        super().close_request(request)

    def server_close(self):
        super().server_close()
        for connection in list(self.connections):
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        # Clients are killed, and reject certificates, on purpose.
        with contextlib.suppress(ConnectionError, ssl.SSLError):
            super().handle()

    def log_message(self, *args):
        pass

    def do_GET(self):
        hub, request = self.server.hub, self._log_request()
        reply = route_read_request(hub, request)

        file, blob, span = (
            (reply.file, reply.blob, _get_body_span(reply)) if self.command == "GET" else (None, None, ())
        )
        fault = hub.faults.pop_matching(unquote(request.path), file, blob, span)
        if isinstance(fault, Status):
            retry_headers = {} if fault.retry_after is None else {"Retry-After": fault.retry_after}
            reply, fault = (
                HubHttpError(fault.code, "Injected fault", **retry_headers, **fault.headers or {}).response,
                None,
            )

        self._send_head(request, reply)
        if self.command == "GET":
            with reply.blob.file.open("rb") if reply.blob else io.BytesIO(reply.data) as source:
                self._send_body(reply, source, fault)

    def do_POST(self):
        hub, request = self.server.hub, self._log_request()
        remaining_size = int(request.headers.get("content-length", 0))
        with (body := hub.get_temporary_path()).open("wb") as file:
            while remaining_size and (block := self.rfile.read(min(remaining_size, 1 << 20))):
                remaining_size -= file.write(block)
        reply = route_write_request(hub, request, body)
        self._send_head(request, reply)
        self.wfile.write(reply.data)

    do_HEAD = do_GET
    do_PUT = do_DELETE = do_POST

    def _log_request(self):
        path, _, query = self.path.partition("?")
        headers = {name.lower(): value for name, value in self.headers.items()}
        request = Request(self.command, path, query, headers, time.monotonic())
        self.server.hub.requests.append(request)
        time.sleep(self.server.hub.latency)
        return request

    def _send_head(self, request, reply):
        request.status = reply.status
        self.send_response(reply.status)
        for name, value in (reply.headers | {"Content-Length": len(_get_body_span(reply))}).items():
            self.send_header(name, str(value))
        self.end_headers()

    def _send_body(self, reply, source, fault):
        span, limiter = _get_body_span(reply), RateLimiter(self.server.hub.connection_rate)
        if fault is None:
            self._send_range(reply.blob, source, span, limiter)
            return
        at = span[len(span) // 2] if fault.at is None else fault.at
        self._send_range(reply.blob, source, range(span.start, at), limiter)
        if isinstance(fault, BitFlip):
            source.seek(at)
            self._send_range(reply.blob, io.BytesIO(bytes([source.read(1)[0] ^ 1])), range(1), limiter)
            self._send_range(reply.blob, source, range(at + 1, span.stop), limiter)
            return
        self.close_connection = True
        if isinstance(fault, Stall):
            self.connection.recv(1)

    def _send_range(self, blob, source, span, limiter):
        hub = self.server.hub
        rates = [rate for rate in (limiter.rate, hub.rate_limiter.rate) if rate]
        step = min([1 << 16 if hub.on_send else 1 << 20, *(int(rate) // 100 + 1 for rate in rates)])
        for offset in range(span.start, span.stop, step):
            size = min(step, span.stop - offset)
            if rates:
                time.sleep(max(max(limiter.reserve(size), hub.rate_limiter.reserve(size)) - time.monotonic(), 0))
            # Counted first, so that the count is complete by the time the client has its last byte.
            sent = hub.count_sent_bytes(blob, size) if blob else 0
            if isinstance(source, io.BytesIO) or self.server.tls:
                source.seek(offset)
                self.connection.sendall(source.read(size))
            else:
                self.connection.sendfile(source, offset, size)
            if blob and (hook := hub.on_send):
                hook(blob, sent)


def _get_body_span(reply):
    return reply.span if reply.blob else range(len(reply.data))

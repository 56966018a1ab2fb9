"""A proxy for the test engine that simulates other settings, TLS, or a hang."""

import contextlib
import json
import socket
import socketserver
import ssl
import tempfile
import threading
from http.server import BaseHTTPRequestHandler
from urllib.parse import urlsplit

from support.proxies import relay_traffic, serve_in_thread


class _ProxyHandler(BaseHTTPRequestHandler):
    rbufsize = 0  # The body stays in the socket, from which it is relayed.

    def do_GET(self):
        proxy, path = self.server, urlsplit(self.path).path
        proxy.requests.append(f"{self.command} {path}")
        if proxy.hangs_at and proxy.hangs_at in path:
            proxy.closing.wait()
        elif path.endswith("/info"):
            self._send_json(200, proxy.engine.info() | proxy.info)
        elif path.endswith("/containers/create"):
            self._create_container()
        else:
            self._forward_request(self.connection.recv(pending) if (pending := self._count_buffered_bytes()) else b"")

    do_HEAD = do_POST = do_DELETE = do_GET

    def _create_container(self):
        body = b""
        while missing := int(self.headers["Content-Length"]) - len(body):
            body += self.rfile.read(missing)
        config = json.loads(body)
        self.server.created.append(json.loads(body))
        if "keep-groups" in (config["HostConfig"].get("GroupAdd") or ()):
            self._send_json(500, {"message": "Unable to find group keep-groups: no matching entries in group file"})
            return
        if self.server.has_gpu_hook:
            config["HostConfig"].pop("DeviceRequests", None)
        if default := self.server.info.get("LoggingDriver"):
            config["HostConfig"].setdefault("LogConfig", {"Type": default})
        body = json.dumps(config).encode()
        self.headers.replace_header("Content-Length", str(len(body)))
        self._forward_request(body)

    def _forward_request(self, body):
        if "Upgrade" not in self.headers:
            del self.headers["Connection"]
            self.headers["Connection"] = "close"
        head = [self.requestline, *(f"{name}: {value}" for name, value in self.headers.items()), "", ""]
        engine_url = self.server.real
        with socket.socket(socket.AF_UNIX if engine_url.scheme == "unix" else socket.AF_INET) as upstream:
            upstream.connect(engine_url.path if engine_url.scheme == "unix" else (engine_url.hostname, engine_url.port))
            upstream.sendall("\r\n".join(head).encode() + body)
            relay_traffic(self.connection, upstream)

    def _send_json(self, status, document):
        self.send_response_only(status)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(document).encode())

    def _count_buffered_bytes(self):
        return self.connection.pending() if isinstance(self.connection, ssl.SSLSocket) else 0


@contextlib.contextmanager
def run_engine_proxy(cli, certificate=None, **info):
    """Yield a proxy for the engine, which listens at its `url` and merges `info` into the /info response.

    It lists the `requests` and the configs of the containers `created`, and never responds to a path that contains
    `hangs_at`. With a (certificate, key) it uses TLS, and requires the same certificate from its clients.
    With `has_gpu_hook` set, it accepts requests for GPUs, and starts the container without them.
    """
    with tempfile.TemporaryDirectory() as directory:  # tmp_path may be too long for a socket path.
        if certificate:
            server = socketserver.ThreadingTCPServer(("127.0.0.1", 0), _ProxyHandler)
            tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=certificate[0])
            tls.load_cert_chain(*certificate)
            tls.verify_mode = ssl.CERT_REQUIRED
            server.socket = tls.wrap_socket(server.socket, server_side=True)
            server.url = f"tcp://127.0.0.1:{server.server_address[1]}"
        else:
            server = socketserver.ThreadingUnixStreamServer(f"{directory}/engine", _ProxyHandler)
            server.url = f"unix://{directory}/engine"
        server.engine, server.real, server.info = cli.engine, urlsplit(cli.env["DOCKER_HOST"]), info
        server.requests, server.created, server.hangs_at, server.closing = [], [], None, threading.Event()
        server.has_gpu_hook = False
        with serve_in_thread(server):
            try:
                yield server
            finally:
                server.closing.set()

"""Local proxies: an HTTP proxy, and an engine socket that dies during a load."""

import base64
import contextlib
import select
import shutil
import socket
import socketserver
import tempfile
import threading
from urllib.parse import urlsplit


def relay_traffic(client, upstream, should_forward=lambda data: True):
    """Copy both ways until a socket closes, or `should_forward` returns False for data from `client`."""
    with contextlib.suppress(OSError):
        while True:
            for source in select.select([client, upstream], [], [])[0]:
                if not (data := source.recv(1 << 14)) or (source is client and not should_forward(data)):
                    return
                (upstream if source is client else client).sendall(data)


@contextlib.contextmanager
def serve_in_thread(server):
    server.daemon_threads = True
    threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
    with server:
        try:
            yield server
        finally:
            server.shutdown()


@contextlib.contextmanager
def run_http_proxy(port, login=None):
    """An HTTP and SOCKS 5 proxy to the loopback `port` only. It has a `url`, and lists the requested `targets`."""

    def handle_connection(client, address, server):
        request, accepted = client.recv(1 << 14), b"HTTP/1.1 200 OK\r\n\r\n"
        if login and base64.b64encode(login.encode()) not in request:
            return client.sendall(b"HTTP/1.1 407 Proxy Authentication Required\r\nContent-Length: 0\r\n\r\n")
        if request.startswith(b"\x05"):
            client.sendall(b"\x05\x00")
            client.recv(1 << 14)
            request, accepted = b"CONNECT socks", b"\x05\x00\x00\x01" + bytes(6)
        server.targets.append(request.split()[1].decode())
        with socket.create_connection(("127.0.0.1", port)) as upstream:
            client.sendall(accepted)
            return relay_traffic(client, upstream)

    with serve_in_thread(socketserver.ThreadingTCPServer(("127.0.0.1", 0), handle_connection)) as server:
        server.url, server.targets = f"http://127.0.0.1:{server.server_address[1]}", []
        yield server


@contextlib.contextmanager
def run_failing_engine(address, load_bytes=float("inf")):
    """Yield an engine proxy that is `dead` once a load has sent `load_bytes` or requests its tag.

    Has its `url`, and counts the bytes `loaded`.
    """
    engine_url = urlsplit(address)

    def handle_connection(client, _, server):
        loading = False

        def should_forward(data):
            nonlocal loading
            if data.startswith((b"GET /", b"POST /", b"DELETE /")):
                loading = b"/images/load" in data[:40]
            server.loaded += len(data) * loading
            server.dead |= server.loaded > load_bytes or (load_bytes != float("inf") and b"/tag?" in data[:120])
            return not server.dead

        with socket.socket(socket.AF_UNIX if engine_url.scheme == "unix" else socket.AF_INET) as upstream:
            upstream.connect(engine_url.path if engine_url.scheme == "unix" else (engine_url.hostname, engine_url.port))
            relay_traffic(client, upstream, should_forward)

    directory = tempfile.mkdtemp()  # tmp_path may be too long for a socket path.
    try:
        with serve_in_thread(
            socketserver.ThreadingUnixStreamServer(f"{directory}/engine", handle_connection)
        ) as server:
            server.url, server.loaded, server.dead = f"unix://{directory}/engine", 0, False
            yield server
    finally:
        shutil.rmtree(directory)

"""A real gateway in a thread, and loopback servers whose behaviour each test chooses."""

import http.client
import json
import select
import socket
import struct
import threading
import time
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from prometheus_client.parser import text_string_to_metric_families

from ttmodel.gateway.app import Gateway
from ttmodel.gateway.limits import Limits
from ttmodel.gateway.routes import Replica

CHAT = "/v1/chat/completions"


class Exchange(BaseHTTPRequestHandler):
    """One connection to a server. A test's behaviour is a function of it."""

    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def log_message(self, *_):
        pass

    def handle(self):
        with suppress(ConnectionError):
            super().handle()

    def do_GET(self):
        self.send_body()

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        self.server.received.append(Message(self.path, self.headers, body))
        self.server.behaviour(self)

    def send_body(self, body=b"{}", status=200, headers=None):
        self.send_head(status, {"Content-Type": "application/json", "Content-Length": len(body), **(headers or {})})
        self.wfile.write(body)

    def send_head(self, status=200, headers=None):
        self.send_response(status)
        for name, value in (headers or {"Content-Type": "text/event-stream", "Transfer-Encoding": "chunked"}).items():
            self.send_header(name, value)
        self.end_headers()

    def send_chunk(self, data):
        self.wfile.write(b"%x\r\n%s\r\n" % (len(data), data))

    def wait_for_resume(self):
        """Wait until the test resumes the server, or the gateway disconnects."""
        while not self.server.resume_event.wait(0.005):
            if select.select([self.connection], [], [], 0)[0]:
                self.server.disconnect_event.set()
                raise ConnectionError

    def stream(self):
        self.send_head()
        self.send_chunk(b"first\n")
        self.wait_for_resume()
        self.send_chunk(b"last\n")
        self.send_chunk(b"")

    def close(self):
        self.close_connection = True

    def reset(self):
        self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.rfile.close()
        self.connection.close()
        raise ConnectionError


class Backend(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, behaviour):
        super().__init__(("127.0.0.1", 0), Exchange)
        self.behaviour, self.received = behaviour, []
        self.resume_event, self.disconnect_event = threading.Event(), threading.Event()
        self.name = f"replica-{self.server_port}"
        threading.Thread(target=self.serve_forever, args=(0.005,), daemon=True).start()

    def make_replica(self, *names, ready=True, api_key=None, is_running=lambda: True):
        return Replica(self.name, f"http://127.0.0.1:{self.server_port}", ready, names, api_key, is_running)

    def close(self):
        self.resume_event.set()
        self.shutdown()
        self.server_close()


@dataclass
class Message:
    path: str
    headers: http.client.HTTPMessage
    body: bytes
    status: int = 0

    @property
    def error_status(self):
        """The status of an error, which must have OpenAI's shape."""
        assert json.loads(self.body)["error"].keys() == {"message", "type", "param", "code"}
        return self.status


class GatewayClient:
    """A running gateway, and a client of it."""

    def __init__(self, limits, cleanup):
        self.gateway, self.stop, self._cleanup = Gateway(limits), threading.Event(), cleanup
        self.routes, listener = self.gateway.routes, socket.create_server(("127.0.0.1", 0))
        self.port = listener.getsockname()[1]
        self.gateway.keys.load(None)
        self.thread = threading.Thread(target=self.gateway.run, args=(listener, self.stop), daemon=True)
        self.thread.start()

    def start_backend(self, behaviour=Exchange.send_body):
        return self._cleanup.enter_context(closing(Backend(behaviour)))

    def serve(self, behaviour=Exchange.send_body, names=()):
        """Make one server the only replica of `chat`."""
        backend = self.start_backend(behaviour)
        self.routes.update({"chat": [backend.make_replica(*names)]})
        return backend

    def start_request(self, body=b'{"model": "chat"}', path=CHAT, headers=None, method="POST"):
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=10)
        self._cleanup.callback(connection.close)
        connection.request(method, path, body, {"Content-Type": "application/json", **(headers or {})})
        return connection

    def send(self, *request, **options):
        with closing(self.start_request(*request, **options)) as connection:
            response = connection.getresponse()
            return Message("", response.headers, response.read(), response.status)

    def request_model(self, model):
        return self.send(json.dumps({"model": model}))

    def get(self, path, **options):
        return self.send(None, path, method="GET", **options)

    def send_raw(self, data):
        client = self._cleanup.enter_context(socket.create_connection(("127.0.0.1", self.port), timeout=10))
        client.sendall(data)
        return client

    def read_response(self, client):
        with http.client.HTTPResponse(client) as response:
            response.begin()
            return Message("", response.headers, response.read(), response.status)

    def read_metrics(self, model):
        families = text_string_to_metric_families(self.get("/metrics").body.decode())
        samples = [sample for family in families for sample in family.samples if sample.labels["model"] == model]
        return {f"{sample.name} {sample.labels.get('kind', '')}".strip(): sample.value for sample in samples}

    def wait_until(self, condition):
        deadline = time.monotonic() + 10
        while not condition():
            assert time.monotonic() < deadline, "It did not happen within 10 s."
            time.sleep(0.005)


@pytest.fixture
def start_gateway():
    """Starts a gateway with `limits`."""
    fronts = []
    with ExitStack() as cleanup:

        def start(**limits):
            fronts.append(GatewayClient(Limits(**limits), cleanup))
            return fronts[-1]

        yield start
        for front in fronts:
            front.stop.set()
    for front in fronts:
        front.thread.join(10)
        assert not front.thread.is_alive()


@pytest.fixture
def gateway_client(start_gateway):
    return start_gateway()

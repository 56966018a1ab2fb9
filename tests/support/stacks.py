"""A test stack, a client for its gateway, and the fake server's record of chip use."""

import contextlib
import json
import os
import signal
import socket
import threading

import httpx2
import yaml

from support.manifests import LABEL
from support.processes import wait_until


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def inject_fault(endpoint, fault):
    with contextlib.suppress(httpx2.TransportError):
        httpx2.get(f"{endpoint}/misbehave?{fault}", trust_env=False)


class Chips:
    def __init__(self, cli):
        self.directory = cli.host.root / "dev/hugepages-1G/chips"
        self.directory.mkdir()
        self.directory.chmod(0o777)

    def read_events(self, key="event"):
        path = self.directory / "events"
        return [json.loads(line)[key] for line in path.read_text().split("\n")[:-1]] if path.exists() else []

    @contextlib.contextmanager
    def inject_startup_fault(self, fault):
        """Apply `fault`, which is `slow` or `broken`, to each server that starts in the block."""
        (self.directory / fault).touch()
        try:
            yield
        finally:
            (self.directory / fault).unlink()


class Stack:
    """A stack that is named after the test's package, because all tests run as one user."""

    def __init__(self, cli, directory_name="stack"):
        self.cli, self.name, self.port = cli, f"of-{cli.name}", find_free_port()
        self.file = cli.directory / directory_name / "tt-stack.yaml"
        self.file.parent.mkdir()
        self.lock, self.url = self.file.with_suffix(".lock"), f"http://127.0.0.1:{self.port}"
        self.client = httpx2.Client(trust_env=False, timeout=60, headers={"Connection": "close"})

    def write(self, settings=None, **models):
        """Write the stack file. By default, each model is the test's package on one chip."""
        models = {name: {"package": self.cli.id, "profile": "p150", **model} for name, model in models.items()}
        document = {"name": self.name, "listen": f"127.0.0.1:{self.port}", **(settings or {}), "models": models}
        self.file.write_text(yaml.safe_dump(document, sort_keys=False))
        return self

    def run_up(self, *options):
        return self.cli.run("up", "-f", self.file, *options)

    def run_up_expecting_failure(self, *options):
        return self.cli.run_expecting_failure("up", "-f", self.file, *options)

    def post(self, model, key=None, **fields):
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        return self.client.post(f"{self.url}/v1/chat/completions", json={"model": model, **fields}, headers=headers)

    def is_responding(self, model):
        with contextlib.suppress(httpx2.TransportError):
            return self.post(model).status_code == 200
        return False

    def list_replicas(self, model=None):
        """Return the running containers."""
        running = [container for container in self.cli.list_containers() if container.status == "running"]
        return [
            container for container in running if container.labels.get(f"{LABEL}.stack-model") == model or not model
        ]

    def get_env_values(self, model, name):
        return [self.cli.inspect(container=container)["env"].get(name) for container in self.list_replicas(model)]

    def list_rows(self):
        return [row for row in self.cli.run("ps", "--json").json if row["stack"] == self.name]

    @property
    def gateway_pid(self):
        (status,) = self.cli.home.glob(f".cache/tt-model/_machines/*/stacks/{self.name}/status.json")
        return json.loads(status.read_text())["pid"]

    def is_listening(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0

    def kill_gateway(self):
        os.kill(self.gateway_pid, signal.SIGKILL)
        wait_until(lambda: not self.is_listening())

    @contextlib.contextmanager
    def generate_traffic(self, model):
        """Send requests continuously during the block. Yield the list of their statuses."""
        statuses, stop_event = [], threading.Event()

        def send_requests():
            while not stop_event.wait(0.02):
                try:
                    statuses.append(self.post(model, pause=0.05).status_code)
                except httpx2.TransportError as error:
                    statuses.append(repr(error))

        thread = threading.Thread(target=send_requests)
        thread.start()
        try:
            yield statuses
        finally:
            stop_event.set()
            thread.join()

"""Records what an evaluation has measured: the package, the launch, the host and the server's startup."""

import os
import re
import socket
from collections import deque
from contextlib import closing
from datetime import UTC, datetime
from itertools import islice
from pathlib import Path
from typing import Any

from ttmodel import __version__
from ttmodel.engine.logs import LogStream
from ttmodel.engine.servers import MIN_SECRET_LENGTH, ServerInstance
from ttmodel.errors import Error, suppress_and_log
from ttmodel.evaluation.measurement.capacity import parse_kv_capacity
from ttmodel.evaluation.measurement.redaction import Redactor
from ttmodel.host.machine import read_host_file
from ttmodel.launch.overrides import Overrides, is_secret
from ttmodel.launch.vllm import unwrap_command
from ttmodel.launch.workload import make_workload
from ttmodel.manifest.hardware import VENDORS
from ttmodel.manifest.measurements import FORMAT, compute_examples_digest, compute_profile_digest
from ttmodel.store.caches import get_container_startup_durations
lazy from ttmodel.engine.client import ContainerEngine
lazy from ttmodel.evaluation.session import ServerUnderTest
lazy from ttmodel.host.inspector import HostInspector
lazy from ttmodel.settings import Settings
lazy from ttmodel.storage import LocalStorage

MIN_DEVICE_ID_LENGTH = 8
MAX_STARTUP_LOG_LINES = 100_000
RETAINED_LOG_LINES = 20_000
"""The evidence has this many lines from the start of a server's log, and as many from its end."""


class ProvenanceCollector:
    """Describes the server and the host of an evaluation, for its result."""

    def __init__(
        self, *, host: HostInspector, engine: ContainerEngine, storage: LocalStorage, settings: Settings
    ) -> None:
        self._host = host
        self._engine = engine
        self._storage = storage
        self._settings = settings

    def create_header(self, kind: str, server: ServerUnderTest | None) -> dict[str, Any]:
        """Return the first fields of every result. `server` is None for one that was selected by its URL."""
        return {
            "format": FORMAT,
            "kind": kind,
            "tt_model": __version__,
            "measured_at": datetime.now(UTC).isoformat(timespec="seconds"),
            "package": self._describe_package(server) if server else None,
            "host": self._describe_host(server) if server else None,
        }

    def create_redactor(self, server: ServerUnderTest | None) -> Redactor:
        """Return a function that removes the secrets and identifiers of this machine and `server` from a value."""
        host_info = self._host.info
        hostnames = [
            socket.gethostname(),
            read_host_file(host_info.root / "proc/sys/kernel/hostname"),
            read_host_file(host_info.root / "etc/hostname"),
        ]
        hostnames += [hostname.partition(".")[0] for hostname in hostnames]
        tokens = [self._settings.get(variable) or "" for variable in ("HF_TOKEN", "TT_MODEL_API_KEY")]
        if server:
            hostnames.append(server.instance.id[:12])
            tokens.extend(_find_secrets(server.instance).values())
        device_ids = [*(node.selector, node.board) for node in host_info.nodes]
        device_ids.extend(map(read_host_file, sorted(host_info.root.glob("sys/class/tenstorrent/*/tt_asic_id"))))
        values_by_kind = {
            "TOKEN": [token for token in tokens if len(token) >= MIN_SECRET_LENGTH],
            "DEVICE": [device_id for device_id in device_ids if len(device_id) >= MIN_DEVICE_ID_LENGTH],
            "HOST": [hostname for hostname in hostnames if hostname != "localhost"],
        }
        with suppress_and_log(RuntimeError):
            values_by_kind["HOME"] = [str(Path.home())]
        return Redactor(values_by_kind)

    def read_startup_metrics(self, server: ServerUnderTest) -> dict[str, float]:
        """Return the `boot` field of a result, without the metrics that were not measured."""
        instance = server.instance
        version = server.version
        durations = get_container_startup_durations(
            self._storage.layout, version.id, instance.profile, instance.container.started, instance.settings_label
        )
        metrics = {f"{kind}_s": seconds for kind, seconds in durations.items()}
        with suppress_and_log(Error), closing(LogStream(self._engine, instance.id, follow=False)) as lines:
            metrics |= parse_kv_capacity(islice(lines, MAX_STARTUP_LOG_LINES))
        if version.weights and all(pin.files is not None for pin in version.weights):
            metrics["weights_bytes"] = sum(pin.size for pin in version.weights)
        return metrics

    def read_log(self, server: ServerUnderTest) -> list[str]:
        """Return the server's log, or only its start and its end if it is long. An unreadable log is empty."""
        with suppress_and_log(Error), closing(LogStream(self._engine, server.instance.id, follow=False)) as stream:
            remaining_lines = iter(stream)
            lines = list(islice(remaining_lines, RETAINED_LOG_LINES))
            numbered_tail = deque(enumerate(remaining_lines), RETAINED_LOG_LINES)
            omitted_count = numbered_tail[0][0] if numbered_tail else 0
            if omitted_count:
                lines.append(f"[{omitted_count} lines omitted]")
            lines.extend(line for _, line in numbered_tail)
            return lines
        return []

    def _describe_package(self, server: ServerUnderTest) -> dict[str, Any]:
        version = server.version
        description: dict[str, Any] = {
            "id": version.id,
            "revision": version.revision,
            "profile": server.profile.name,
            "image": version.image_digest,
            "weights": [f"{pin.repo_id}@{pin.commit}" for pin in version.weights],
            "profile_digest": compute_profile_digest(version.manifest, server.profile.name),
        }
        if server.examples:
            description["examples_digest"] = compute_examples_digest(server.examples)
        description["overrides"] = _list_overrides(server.instance)
        redact = self.create_redactor(server)
        description["launch"] = redact({"command": _get_server_command(server), "env": _get_launch_env(server)})
        return description

    def _describe_host(self, server: ServerUnderTest) -> dict[str, Any]:
        host_info = self._host.info
        arch = server.version.manifest.arch
        device_ids = server.instance.get_device_ids(host_info)
        cpu_match = re.search(r"^model name\s*: (.+)", read_host_file(host_info.root / "proc/cpuinfo"), re.MULTILINE)
        return {
            "devices": [
                {"id": node.id, "arch": node.arch, "card": node.card or None, "firmware": node.firmware}
                for node in host_info.get_nodes(arch)
                if node.id in device_ids
            ],
            "driver": host_info.drivers.get(VENDORS[arch]),
            "cpu": cpu_match[1] if cpu_match else None,
            "cpus": os.cpu_count(),
            "engine": self._engine.runtime.name,
        }


def _find_secrets(instance: ServerInstance) -> dict[str, str]:
    """Return the variables that `serve` passed as secrets, and those that resemble secrets."""
    probable_secrets = {name: value for name, value in instance.container.env.items() if is_secret(name, value)}
    return instance.secrets | probable_secrets


def _list_overrides(instance: ServerInstance) -> list[str]:
    """Return the options by which the server differs from its profile."""
    if instance.settings_label is None:
        return ["another tool"]
    return [option for option in instance.fingerprints if option not in ("version", "--restart")]


def _get_launch_env(server: ServerUnderTest) -> dict[str, str]:
    """Return the container's variables that do not come from its image, with the values of secrets hidden."""
    image_env = server.version.image.env if server.version.image else ()
    secrets = _find_secrets(server.instance)
    env = {}
    for name, value in server.instance.container.env.items():
        if f"{name}={value}" not in image_env:
            env[name] = "[hidden]" if name in secrets else value
    return env


def _get_server_command(server: ServerUnderTest) -> object:
    version = server.version
    program = None
    if version.manifest.replaces_entrypoint:
        workload = make_workload(version.id, version.manifest, server.profile, version.weights, Overrides())
        program = workload.get_server_command(0)[0]
    return unwrap_command(server.instance.container.command, program)

"""Decodes containers into servers and reservations. This is the only module that reads container labels."""

import json
import os
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ttmodel.engine.client import ContainerEngine
from ttmodel.engine.container_list import ContainerSummary, InspectionCache, list_container_summaries
from ttmodel.engine.container_properties import get_log_start, is_chip_locked, is_device_requested
from ttmodel.engine.containers import Container, inspect_container
from ttmodel.errors import ServerStateError, check_format, suppress_and_log
from ttmodel.host import liveness, ports, processes
from ttmodel.launch import labels
from ttmodel.launch.host_info import DeviceNode, HostInfo
from ttmodel.launch.launch import format_container_name
from ttmodel.launch.readiness_probe import DEFAULT_HEALTH_PATH, ReadinessProbe
from ttmodel.launch.spec import ServerSpec, StackMembership
from ttmodel.manifest.examples import is_request_path
from ttmodel.manifest.hardware import VENDORS
from ttmodel.manifest.kinds import API_KEY_VARIABLE, DEFAULT_KIND, KINDS, Kind
lazy from ttmodel.manifest.version import PackageVersion

RESET_MARKER = "--reset-"
"""A reset container is named after the killed server, this marker, and the pid of the command that runs the reset."""
MIN_SECRET_LENGTH = 4
REQUEST_LABEL_FORMAT = 1
UNLABELLED_START_SECONDS = 30
"""A container without a `CREATOR` label that has not started reserves its devices for this long."""


@dataclass(frozen=True)
class ServerInstance:
    """A snapshot of a container: a server of any user, a reservation, a reset, or another tool's container."""

    container: Container
    is_start_pending: bool = False
    """Whether a running command has created the container and is about to start it."""

    @property
    def id(self) -> str:
        return self.container.id

    @property
    def name(self) -> str:
        return self.container.name

    @property
    def state(self) -> str:
        return self.container.state

    @property
    def is_active(self) -> bool:
        return self.container.is_active

    @property
    def owner(self) -> int | None:
        """The owner's uid. The containers of tt-model-manager have no owner label, but they run as their owner."""
        uid = self._get_label(labels.OWNER) or self.container.user.partition(":")[0]
        return int(uid) if uid.isdecimal() else None

    @property
    def is_owned_by_user(self) -> bool:
        return self.owner == os.getuid()

    @property
    def is_server(self) -> bool:
        return labels.NAME in self.container.labels and labels.PROFILE in self.container.labels

    @property
    def is_user_server(self) -> bool:
        return self.is_server and self.is_owned_by_user

    @property
    def is_managed(self) -> bool:
        return labels.FORMAT in self.container.labels

    @property
    def is_reservation(self) -> bool:
        return labels.RESERVATION in self.container.labels

    @property
    def is_reset(self) -> bool:
        return RESET_MARKER in self.name

    @property
    def reset_program(self) -> str | None:
        return self._get_label(labels.RESET)

    @property
    def package_id(self) -> str:
        return self._get_label(labels.REPO) or self._get_label(labels.NAME) or ""

    @property
    def profile(self) -> str:
        return self._get_label(labels.PROFILE) or ""

    @property
    def instance_name(self) -> str | None:
        return self._get_label(labels.INSTANCE)

    @property
    def revision(self) -> str | None:
        return self._get_label(labels.REVISION)

    @property
    def kind(self) -> Kind | None:
        return KINDS.get(self._get_label(labels.KIND) or "")

    @property
    def display_name(self) -> str:
        """The container's name, or the instance name of a stack's replica, which is unique and shorter."""
        return self.instance_name if self.stack and self.instance_name else self.name

    @property
    def canonical_name(self) -> str:
        """The name that `serve` gives this package, profile and `--name`. A replaced container has another name."""
        return format_container_name(self.package_id, self.profile, self.instance_name, os.getuid())

    @property
    def description(self) -> str:
        """A noun phrase for the container and its owner, for messages."""
        owner_suffix = ""
        if self.owner is not None and (self.is_reservation or labels.NAME in self.container.labels):
            owner_suffix = f" of {processes.get_user_name(self.owner)}"
        if self.is_reservation:
            return f"a `tt-model restart` or `up`{owner_suffix} that is under way"
        state_suffix = " (down, with a restart pending)" if self.is_restart_pending else ""
        return f"container {self.name}{owner_suffix}{state_suffix}"

    @property
    def stack_name(self) -> str | None:
        return self._get_label(labels.STACK)

    @property
    def stack_model(self) -> str | None:
        return self._get_label(labels.MODEL)

    @property
    def stack(self) -> StackMembership | None:
        if not self.stack_name:
            return None
        return StackMembership(self.stack_name, self._get_label(labels.STACK_DIRECTORY) or "", self.stack_model or "")

    @property
    def replaced_id(self) -> str | None:
        return self._get_label(labels.REPLACES)

    @property
    def cache_directory(self) -> Path | None:
        directory = self._get_label(labels.CACHE)
        return Path(directory) if directory else None

    @property
    def has_spec(self) -> bool:
        """Whether the container records its settings. Those of tt-model-manager and the first release do not."""
        return labels.REQUEST in self.container.labels

    @property
    def spec(self) -> ServerSpec | None:
        """The settings that started the server, without `device_ids`, which depend on the host."""
        if not self.has_spec:
            return None
        options = self._decode_request_label()
        return ServerSpec(
            profile=self.profile,
            name=self.instance_name,
            port=options.get("port"),
            host=self.listen_address,
            args=tuple(options.get("args", ())),
            env=options.get("env", {}),
            online="--online" in self.fingerprints,
            restart="--restart" in self.fingerprints,
            force=options.get("force", False),
            weights=not options.get("no_weights"),
            published_cache=not options.get("no_published_cache"),
            secrets=self.secrets,
            stack=self.stack,
        )

    @property
    def has_fixed_devices(self) -> bool:
        return bool(self._decode_request_label().get("device_ids"))

    @property
    def settings_label(self) -> str | None:
        return self._get_label(labels.SETTINGS)

    @property
    def fingerprints(self) -> dict[str, Any]:
        """A fingerprint of each option that was set, and of the version if the container has a spec."""
        fingerprints = {}
        with suppress_and_log(ValueError, TypeError):
            fingerprints = dict(json.loads(self.settings_label or "{}"))
        if not self.has_spec:
            fingerprints.pop("version", None)
        return fingerprints

    @property
    def version_label(self) -> str | None:
        return self.fingerprints.get("version")

    @property
    def endpoint(self) -> str | None:
        return self.require_endpoint() if self.container.port_bindings else None

    @property
    def listen_address(self) -> str | None:
        """The address of the published port. Without one, the engine publishes it on every interface."""
        if not self.container.port_bindings:
            return None
        return self.container.port_bindings[0][0] or "0.0.0.0"

    @property
    def reserved_ports(self) -> frozenset[int]:
        published_ports = [port for _, port in self.container.port_bindings]
        return frozenset((*published_ports, *self._decode_numbers(labels.RESERVED_PORTS)))

    @property
    def key_variable(self) -> str:
        return self.kind.key_variable if self.kind and self.kind.key_variable else API_KEY_VARIABLE

    @property
    def api_key(self) -> str | None:
        return self.container.env.get(self.key_variable)

    @property
    def has_private_key(self) -> bool:
        """Whether the server has the user's key or a generated one. A key from its manifest or image is public."""
        return bool(self.secrets.get(self.key_variable))

    @property
    def secrets(self) -> dict[str, str]:
        names = self.container.labels.get(labels.SECRETS, "").split(",")
        return {name: self.container.env[name] for name in names if name in self.container.env}

    @property
    def access_secrets(self) -> dict[str, str]:
        """The secrets that may control access, named as in a spec. An author's own server may use any as its key."""
        if self.kind and not self.kind.key_variable:
            return {name: value for name, value in self.secrets.items() if name != "HF_TOKEN"}
        return {API_KEY_VARIABLE: self.secrets[self.key_variable]} if self.has_private_key else {}

    @property
    def log_start(self) -> float:
        return get_log_start(self.container, is_supervised=self.stack_name is not None)

    @property
    def readiness_probe(self) -> ReadinessProbe:
        """The probe in the labels, or else the default probe of the server's kind."""
        kind = self.kind or KINDS[DEFAULT_KIND]
        ready_line = self._get_label(labels.READY_LINE)
        health_label = self._get_label(labels.HEALTH)
        health_path = health_label if is_request_path(health_label) else None
        if ready_line or health_path:
            return ReadinessProbe(kind, ready_line, health_path)
        return ReadinessProbe(kind, kind.ready_line, None if kind.serves_openai else DEFAULT_HEALTH_PATH)

    @property
    def device_numbers(self) -> tuple[int, ...]:
        """The `number` of each node in the labels."""
        label_names = {labels.get_devices_label(vendor) for vendor in VENDORS.values()}
        return tuple(number for label_name in label_names for number in self._decode_numbers(label_name))

    @property
    def tenstorrent_device_numbers(self) -> tuple[int, ...]:
        return self._decode_numbers(labels.DEVICES)

    @property
    def has_confirmed_reservation(self) -> bool:
        """Whether its devices and ports stay reserved. A container whose start is pending may still be withdrawn."""
        if self.is_reservation:
            return liveness.is_token_alive(self.container.labels[labels.RESERVATION])
        return self.is_active or self.is_restart_pending

    @property
    def is_restart_pending(self) -> bool:
        """Whether the container has exited, and the engine or a gateway will start it again."""
        restarts_by_policy = self.container.has_restart_policy and "--restart" in self.fingerprints
        return self.state == "exited" and (restarts_by_policy or self.stack_name is not None)

    def require_endpoint(self) -> str:
        """Return the server's URL. Raises `ServerStateError` if the container publishes no port."""
        if not self.container.port_bindings:
            raise ServerStateError(f"The container {self.name} publishes no port", "Stop it, and serve it again.")
        return ports.get_base_url(*self.container.port_bindings[0])

    def runs_version(self, version: PackageVersion) -> bool:
        """Return whether the server was started from the content of `version`."""
        return self.version_label == version.content[:8]

    def redact(self, line: str) -> str:
        """Return the log `line` without the server's secrets."""
        for secret in self.secrets.values():
            if len(secret) >= MIN_SECRET_LENGTH:
                line = line.replace(secret, "[hidden]")
        return line

    def find_compile_cache_directory(self, store_root: Path) -> Path | None:
        """Return the directory of the server's compile cache, if it is in the store at `store_root`."""
        directory = self.cache_directory
        return directory if directory and store_root in directory.parents[:2] else None

    def is_on_host(self, host_info: HostInfo) -> bool:
        """Return whether the container was started with the TT_MODEL_HOST_ROOT of `host_info`."""
        return self._get_label(labels.HOST_ROOT) in (None, str(host_info.root))

    def get_device_ids(self, host_info: HostInfo) -> tuple[int, ...]:
        """Return the devices as users see them, and as --device-id takes them."""
        if self._get_label(labels.get_devices_label("nvidia")) and self.is_on_host(host_info):
            return host_info.get_gpu_ids(self.device_numbers)
        return self.device_numbers

    def uses_node(self, host_info: HostInfo, node: DeviceNode) -> bool:
        """Return whether the container has or reserves `node`, by its labels or by its configuration."""
        if not self.is_on_host(host_info):
            return False
        vendor = VENDORS.get(node.arch, "")
        devices_label = labels.get_devices_label(vendor)
        if node.number in self._decode_numbers(devices_label) or node.path in self.container.devices:
            return True
        if vendor == "tenstorrent":
            return is_chip_locked(self.container, host_info, node)
        return devices_label not in self.container.labels and is_device_requested(self.container, vendor, node)

    def get_nodes(self, host_info: HostInfo) -> tuple[DeviceNode, ...]:
        """Return the nodes that the container has or reserves."""
        return tuple(node for node in host_info.nodes if self.uses_node(host_info, node))

    def overlaps(self, host_info: HostInfo, nodes: Iterable[DeviceNode], ports: Iterable[int]) -> bool:
        """Return whether the container has or reserves one of `nodes` or `ports`."""
        return any(self.uses_node(host_info, node) for node in nodes) or not self.reserved_ports.isdisjoint(ports)

    def is_replacement_for(self, old: ServerInstance) -> bool:
        """Return whether this server was started to replace `old`, which has the same chips."""
        is_same_stack = self.stack_name is not None and (self.owner, self.stack_name) == (old.owner, old.stack_name)
        return self.replaced_id == old.id or (is_same_stack and self.container.created > old.container.created)

    def check_not_in_stack(self) -> None:
        """Raise `ServerStateError` if the server is a replica, which only `up` and `down` may change."""
        if self.stack_name:
            raise ServerStateError(
                f"The server of {self.package_id} belongs to the stack {self.stack_name}",
                "Change the stack's file and run `tt-model up`, "
                f"or stop the stack with `tt-model down {self.stack_name}`.",
            )

    def _get_label(self, name: str) -> str | None:
        return self.container.labels.get(name)

    def _decode_numbers(self, label_name: str) -> tuple[int, ...]:
        items = self.container.labels.get(label_name, "").split(",")
        return tuple(int(item) for item in items if item.isdecimal())

    def _decode_request_label(self) -> dict[str, Any]:
        options: dict[str, Any] = json.loads(self._get_label(labels.REQUEST) or "{}")
        check_format(options, REQUEST_LABEL_FORMAT, f"The request that started the server of {self.package_id}")
        return options


class ServerRepository:
    """Finds and lists containers, oldest first. It is thread-safe.

    A cached listing inspects a container again only if its state or name has changed. So its times, exit code and pid,
    and the restart policy of a running container, may be outdated: call `find` before you stop it or compare its runs.
    """

    def __init__(self, *, engine: ContainerEngine) -> None:
        self._engine = engine
        self._cache = InspectionCache(inspect=self.find, is_current=_is_current)

    def find(self, id_or_name: str) -> ServerInstance | None:
        """Return a new snapshot of a container, or None if it does not exist."""
        container = inspect_container(self._engine, id_or_name)
        if container and _is_unstarted(container):
            if _is_creator_alive(container):
                return ServerInstance(container, is_start_pending=True)
            container = inspect_container(self._engine, container.id)  # Its creator may have started it meanwhile.
        return ServerInstance(container) if container else None

    def list_user_servers(
        self, *, package_id: str | None = None, stack_name: str | None = None, cached: bool = False
    ) -> list[ServerInstance]:
        """Return the user's servers, without the stopped ones that are kept until their replacement is ready."""
        list_time = time.monotonic()
        uid = str(os.getuid())
        summaries = list_container_summaries(self._engine, label=labels.NAME)
        summaries = [summary for summary in summaries if summary.labels.get(labels.OWNER, uid) == uid]
        replaced_ids = {summary.labels.get(labels.REPLACES) for summary in summaries}
        matches = [summary for summary in summaries if _is_matching_server(summary, package_id, stack_name)]
        servers = _sort_by_age(self._cache.get_snapshots(matches, list_time)) if cached else self._inspect_all(matches)
        return [item for item in servers if item.is_user_server and (item.is_active or item.id not in replaced_ids)]

    def list_all_servers(self) -> list[ServerInstance]:
        """Return the servers of all users, including the replaced ones."""
        instances = self._inspect_all(list_container_summaries(self._engine, label=labels.NAME))
        return [instance for instance in instances if instance.is_server]

    def list_containers(self) -> list[ServerInstance]:
        """Return every container of the engine."""
        return self._inspect_all(list_container_summaries(self._engine))

    def list_reservations(self) -> list[ServerInstance]:
        """Return the reservation containers of all users, including the abandoned ones."""
        instances = self._inspect_all(list_container_summaries(self._engine, label=labels.RESERVATION))
        return [instance for instance in instances if instance.is_reservation]

    def list_resets(self, server_name: str = "") -> list[ServerInstance]:
        """Return the reset containers of all users, or only those of the container `server_name`."""
        return self._inspect_all(list_container_summaries(self._engine, name=server_name + RESET_MARKER))

    def list_predecessors(self, server: ServerInstance) -> list[ServerInstance]:
        """Return the stopped servers that `server` replaces, newest first."""
        previous = self.find(server.replaced_id) if server.replaced_id else None
        if not previous or not previous.is_user_server or previous.is_active:
            return []
        return [previous, *self.list_predecessors(previous)]

    def list_live_or_managed(self) -> list[ServerInstance]:
        """Return the containers that have not exited or that tt-model created, in one cached listing."""
        list_time = time.monotonic()
        summaries = list_container_summaries(self._engine)
        self._cache.remove_unlisted(summaries, list_time)
        matches = [item for item in summaries if item.state not in ("exited", "dead") or labels.FORMAT in item.labels]
        return _sort_by_age(self._cache.get_snapshots(matches, list_time))

    def list_live(self) -> list[ServerInstance]:
        """Return the containers that are active or not yet started. The listing is cached."""
        return [item for item in self.list_live_or_managed() if item.is_active or item.state == "created"]

    def list_reserving(self) -> list[ServerInstance]:
        """Return the containers that use or reserve devices and ports. The listing is cached."""
        return filter_reserving(self.list_live_or_managed())

    def list_occupants(self) -> list[ServerInstance]:
        """Return `list_reserving` without the user's reservations on which nothing runs. Hold the device lock."""
        instances = self.list_reserving()
        return [item for item in instances if item.is_active or item.is_start_pending or not item.is_owned_by_user]

    def is_mounted(self, *directories: Path) -> bool:
        """Return whether a live container mounts one of `directories`, or a path inside it."""
        mounts = {mount for instance in self.list_live() for mount in instance.container.mounts}
        return any(mount.is_relative_to(directory) for mount in mounts for directory in directories)

    def _inspect_all(self, summaries: Iterable[ContainerSummary]) -> list[ServerInstance]:
        return _sort_by_age(filter(None, (self.find(summary.id) for summary in summaries)))


def exclude_replaced(servers: Sequence[ServerInstance]) -> list[ServerInstance]:
    """Return `servers` without those that are kept only until their replacement is ready."""
    replaced_ids = {server.replaced_id for server in servers}
    return [server for server in servers if server.is_active or server.id not in replaced_ids]


def filter_reserving(instances: Iterable[ServerInstance]) -> list[ServerInstance]:
    """Return the `instances` that use or reserve devices and ports."""
    return [instance for instance in instances if instance.has_confirmed_reservation or instance.is_start_pending]


def collect_ports(instances: Iterable[ServerInstance]) -> set[int]:
    """Return the ports that `instances` publish or reserve."""
    return {port for instance in instances for port in instance.reserved_ports}


def collect_confirmed_nodes(instances: Iterable[ServerInstance], host_info: HostInfo) -> set[DeviceNode]:
    """Return the nodes of the `instances` that have a confirmed reservation."""
    return {node for item in instances if item.has_confirmed_reservation for node in item.get_nodes(host_info)}


def _sort_by_age(instances: Iterable[ServerInstance]) -> list[ServerInstance]:
    return sorted(instances, key=lambda instance: (instance.container.created, instance.id))


def _is_matching_server(summary: ContainerSummary, package_id: str | None, stack_name: str | None) -> bool:
    package_label = summary.labels.get(labels.REPO) or summary.labels.get(labels.NAME, "")
    is_of_package = package_id is None or package_label.lower() == package_id.lower()
    return is_of_package and stack_name in (None, summary.labels.get(labels.STACK))


def _is_unstarted(container: Container) -> bool:
    is_startable = labels.FORMAT in container.labels and labels.RESERVATION not in container.labels
    return is_startable and container.state == "created"


def _is_creator_alive(container: Container) -> bool:
    if labels.CREATOR in container.labels:
        return liveness.is_token_alive(container.labels[labels.CREATOR])
    return time.time() - container.created < UNLABELLED_START_SECONDS


def _is_current(instance: ServerInstance, summary: ContainerSummary) -> bool:
    if instance.state != summary.state or instance.name not in summary.names:
        return False
    if instance.is_start_pending:
        return _is_creator_alive(instance.container)
    # The restart policy can change, and it decides whether such a container reserves its devices.
    return not (instance.state == "exited" and "--restart" in instance.fingerprints)

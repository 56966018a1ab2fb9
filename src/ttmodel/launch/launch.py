"""Combines a `Workload` and a `Placement` into a `Launch`, which has everything that the engine needs."""

import json
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from ttmodel.errors import IncompatibleHostError
from ttmodel.launch import labels
from ttmodel.launch.host_info import DeviceNode, HostInfo
from ttmodel.launch.vendors import DEVICE_ACCESS_BUILDERS, DeviceAccess, EngineCapabilities
from ttmodel.launch.workload import GRACE_SECONDS, Workload
from ttmodel.manifest.hardware import VENDORS
from ttmodel.utils.formatting import format_list

DEFAULT_SHM_BYTES = 1 << 30
KEEP_GROUPS = "keep-groups"
READABLE_LOG_DRIVERS = {"docker": "local", "podman": "k8s-file"}
UNREADABLE_LOG_DRIVERS = ("none", "passthrough")
LOG_LIMITS = {
    "json-file": {"max-size": "100m", "max-file": "3"},
    "local": {"max-size": "100m", "max-file": "3"},
    "k8s-file": {"max-size": "300m"},
}
"""The size limits of the log drivers that write files. Other drivers send the log to a service, which limits it."""


@dataclass(frozen=True)
class Mount:
    """A bind mount of the host path `source` at the container path `target`."""

    source: Path
    target: str
    read_only: bool = False
    is_managed: bool = False
    """tt-model created the source, so it may be relabeled for SELinux."""


@dataclass(frozen=True)
class Placement:
    """The host-specific part of a launch: devices, user, address and mounts."""

    image: str
    host_info: HostInfo
    runtime: EngineCapabilities
    nodes: tuple[DeviceNode, ...]
    uid: int
    gid: int
    address: str = "127.0.0.1"
    port: int | None = None
    mounts: tuple[Mount, ...] = ()
    cache: str = ""
    instance: str | None = None
    restart: bool = False
    image_labels: Collection[str] = ()
    settings: Mapping[str, str] = frozendict()
    """Fingerprints that a later `serve` compares to find out whether it requests the same settings."""
    groups: tuple[int, ...] = ()
    """The caller's groups that the container needs to read its mounts."""
    labels: Mapping[str, str] = frozendict()


@dataclass(frozen=True)
class Launch:
    """The complete configuration of a container, which the engine runs and the exporters render."""

    name: str
    image: str
    command: tuple[str, ...]
    user: str
    labels: Mapping[str, str]
    device_access: DeviceAccess
    mounts: tuple[Mount, ...] = ()
    env: Mapping[str, str] = frozendict()
    secrets: Mapping[str, str] = field(default=frozendict(), repr=False)
    publish: tuple[str, int] | None = None
    """The address and the port on the host."""
    inner_port: int | None = None
    """The port in the container that `publish` forwards to. By default it has the same number."""
    groups: tuple[str, ...] = ()
    shm_bytes: int | None = None
    selinux: bool = False
    restart: bool = False
    entrypoint: str | None = None
    """The program that gets `command` as its arguments. With one, the image's ENTRYPOINT and CMD are ignored."""
    stop_seconds: int | None = None
    """The grace period when the engine itself stops the container, as it does when it shuts down."""
    host_users: bool = False
    """Whether to disable the engine's uid remapping, which would prevent writes to the caller's directories."""
    log_driver: str | None = None
    init: bool = False
    """An init process reaps the server's orphans, and lets signals reach a server that has no handler for them."""
    disables_health_check: bool = False
    """The engine does not run the image's HEALTHCHECK, which would probe the image's default port."""

    @property
    def log_options(self) -> dict[str, str]:
        return LOG_LIMITS.get(self.log_driver or "", {})

    @property
    def group_ids(self) -> tuple[str, ...]:
        return tuple(group for group in self.groups if group != KEEP_GROUPS)

    @property
    def annotations(self) -> dict[str, str]:
        """The OCI annotations. Only Podman's CLI accepts `keep-groups`; other clients must send its annotation."""
        return {"run.oci.keep_original_groups": "1"} if KEEP_GROUPS in self.groups else {}


def format_container_name(package: str, profile: str, instance: str | None, uid: int) -> str:
    """Return the name of a server's container. No Hub id contains `--`, so two packages never share a name."""
    parts = [package.replace("://", "/").replace("/", "--"), profile]
    if instance:
        parts.append(instance)
    parts.append(f"u{uid}")
    return "tt-model-" + re.sub(r"[^A-Za-z0-9_.-]", "_", "--".join(parts))


def make_launch(workload: Workload, placement: Placement) -> Launch:
    """Return the launch that serves `workload` with `placement`, whose `port` must be set."""
    manifest = workload.manifest
    port = placement.port
    assert port is not None
    launch = _make_base_launch(manifest.arch, placement)
    # A container inherits its image's labels. An image could use them to reserve chips and have them reset.
    cleared_labels = {name: "" for name in placement.image_labels if name in labels.OPTIONAL}
    command = workload.get_container_command(port)
    entrypoint = None
    if manifest.replaces_entrypoint:
        entrypoint = command[0]
        command = command[1:]
    shm_bytes = manifest.extensions.shm_bytes or DEFAULT_SHM_BYTES
    return replace(
        launch,
        name=format_container_name(workload.package, workload.profile.name, placement.instance, placement.uid),
        entrypoint=entrypoint,
        command=command,
        labels={**cleared_labels, **_make_server_labels(workload, placement), **launch.labels},
        mounts=(*launch.mounts, *placement.mounts),
        env=dict(sorted({**workload.env, **launch.env}.items())),
        secrets=workload.secrets,
        publish=(placement.address, port),
        inner_port=manifest.extensions.port,
        shm_bytes=None if launch.device_access.host_ipc else shm_bytes,
        restart=placement.restart,
        stop_seconds=GRACE_SECONDS,
        init=placement.runtime.has_init,
        disables_health_check=manifest.extensions.port is None,
    )


def _make_server_labels(workload: Workload, placement: Placement) -> dict[str, str]:
    manifest = workload.manifest
    probe = workload.readiness_probe
    server_labels = {labels.NAME: manifest.name, labels.REPO: workload.package, labels.PROFILE: workload.profile.name}
    if placement.instance:
        server_labels[labels.INSTANCE] = placement.instance
    if workload.secrets:
        server_labels[labels.SECRETS] = ",".join(workload.secrets)
    server_labels[labels.KIND] = manifest.kind
    server_labels[labels.READY_LINE] = probe.ready_line or ""
    if probe.health_path:
        server_labels[labels.HEALTH] = probe.health_path
    if manifest.prebuilt:
        server_labels[labels.RESET] = manifest.prebuilt.reset
    server_labels.update(placement.labels)
    server_labels[labels.PORT] = str(placement.port)
    server_labels[labels.CACHE] = placement.cache
    server_labels[labels.SETTINGS] = json.dumps(placement.settings, separators=(",", ":"))
    return server_labels


def make_reset_launch(name: str, placement: Placement, program: str | None = None) -> Launch:
    """Return a launch that resets `placement.nodes` with `tt-smi` from the server's image.

    `tt-smi` resets every device that it can see, so the container gets no other nodes.
    """
    launch = _make_base_launch(placement.nodes[0].arch, placement)
    return replace(
        launch, name=name, entrypoint=program or "tt-smi", command=("-r", "all"), env={"HOME": "/tmp", "USER": "tt"}
    )


def make_reservation_launch(name: str, command: str, ports: Collection[int], placement: Placement) -> Launch:
    """Return a launch that is never started. Its labels reserve the nodes and `ports` while `command` runs."""
    reservation_labels = {labels.RESERVATION: command, labels.RESERVED_PORTS: ",".join(map(str, sorted(ports)))}
    return Launch(
        name, placement.image, ("none",), "", {**_make_device_labels(placement), **reservation_labels}, DeviceAccess()
    )


def _make_device_labels(placement: Placement) -> dict[str, str]:
    numbers_by_label: dict[str, list[str]] = {}
    for node in placement.nodes:
        numbers_by_label.setdefault(labels.get_devices_label(VENDORS[node.arch]), []).append(str(node.number))
    return {
        **{label: ",".join(numbers) for label, numbers in numbers_by_label.items()},
        labels.OWNER: str(placement.uid),
        labels.HOST_ROOT: str(placement.host_info.root),
        labels.FORMAT: "1",
    }


def _make_base_launch(arch: str, placement: Placement) -> Launch:
    """Return a launch without a name or command that has the devices, user and log driver of `placement`."""
    vendor = VENDORS[arch]
    runtime = placement.runtime
    device_access = DEVICE_ACCESS_BUILDERS[vendor](placement.host_info, placement.nodes, runtime)
    log_driver = runtime.log_driver
    if log_driver in UNREADABLE_LOG_DRIVERS:
        log_driver = READABLE_LOG_DRIVERS[runtime.name]
    return Launch(
        name="",
        image=placement.image,
        command=(),
        # A rootless engine maps the container's root to the caller.
        user="0:0" if runtime.rootless else f"{placement.uid}:{placement.gid}",
        labels=_make_device_labels(placement),
        device_access=device_access,
        mounts=tuple(Mount(source, target) for target, source in device_access.mounts.items()),
        env=device_access.env,
        groups=_get_supplementary_groups(placement),
        selinux=placement.host_info.selinux,
        host_users=runtime.remaps_users,
        log_driver=log_driver if log_driver in LOG_LIMITS else None,
    )


def _get_supplementary_groups(placement: Placement) -> tuple[str, ...]:
    groups = {*placement.groups, *(node.group for node in placement.nodes if node.group is not None)}
    if not placement.runtime.rootless:
        return tuple(map(str, sorted(groups)))
    if placement.runtime.name == "podman":
        return (KEEP_GROUPS,) if groups else ()
    if placement.groups:
        raise IncompatibleHostError(
            f"The weights are open to the group {format_list(placement.groups)}, and rootless Docker drops your groups",
            "Have their owner run `chmod -R o+rX` on them, or set HF_HUB_CACHE to a directory of your own.",
        )
    return ()


def format_volume(mount: Mount, selinux: bool) -> str | None:
    """Return `mount` as SOURCE:TARGET[:MODES], the only form that can relabel for SELinux.

    Returns None if tt-model does not manage the source, or if its path contains a colon.
    """
    if not mount.is_managed or ":" in str(mount.source):
        return None
    modes = []
    if mount.read_only:
        modes.append("ro")
    if selinux:
        modes.append("z")
    volume = f"{mount.source}:{mount.target}"
    return f"{volume}:{','.join(modes)}" if modes else volume

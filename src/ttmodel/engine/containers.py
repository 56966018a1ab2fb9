"""Creates, lists, stops and removes containers. Someone else can remove a container at any time."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Any

from ttmodel.engine.client import ContainerEngine, EngineApiError, EngineConflictError, EngineNotFoundError
from ttmodel.engine.container_list import PODMAN_STATES, list_container_summaries
from ttmodel.errors import EngineError, suppress_and_log
from ttmodel.launch.launch import Launch, Mount, format_volume

SIGKILL_EXIT_CODE = 137
SIGTERM_EXIT_CODE = 143
RESTART_POLICY = "unless-stopped"
PODMAN_RESTART_LAG_SECONDS = 1
"""Podman may take this long to restart a container. Meanwhile it reports it as exited, and ignores a stop."""
STOP_ATTEMPTS = 60


@dataclass(frozen=True)
class Container:
    """The state of a container at the time when it was inspected. Times are Unix times."""

    id: str
    name: str
    image: str
    state: str
    """`created`, `running`, `restarting`, `paused` or `exited`."""
    created: float
    started: float
    exit_code: int
    out_of_memory: bool
    restarts: int
    user: str
    labels: Mapping[str, str]
    port_bindings: tuple[tuple[str, int], ...]
    mounts: tuple[Path, ...]
    devices: tuple[Path, ...]
    gpus: tuple[str, ...]
    privileged: bool
    shares_ipc: bool
    env: Mapping[str, str] = field(repr=False)
    command: tuple[str, ...] = ()
    finished: float = 0
    """When its last run ended, even if it is running again."""
    error: str = ""
    """Why the engine could not start it."""
    pid: int = 0
    has_restart_policy: bool = False
    inner_port: str = ""
    """The port in the container that its first published port leads to."""

    @property
    def is_active(self) -> bool:
        return self.state in ("running", "restarting", "paused", "stopping")


def create_container(engine: ContainerEngine, launch: Launch) -> str:
    """Create the container of `launch` without starting it, and return its id."""
    with engine.translate_errors("create the container"):
        return str(engine.api.create_container_from_config(_build_config(launch, engine.info.name), launch.name)["Id"])


def start_container(engine: ContainerEngine, container: str) -> None:
    """Start the container with this id or name."""
    with engine.translate_errors("start the container"):
        engine.api.start(container)


def rename_container(engine: ContainerEngine, container: str, name: str) -> None:
    """Rename `container` to `name`, if it still exists."""
    with suppress_and_log(EngineNotFoundError), engine.translate_errors("rename the container"):
        engine.api.rename(container, name)


def set_restart_policy(engine: ContainerEngine, container: str, enabled: bool) -> None:
    """Enable or disable automatic restarts. A rejection is ignored: Podman cannot do this before version 5.1."""
    policy: Any = {"Name": RESTART_POLICY if enabled else "no"}
    with suppress_and_log(EngineApiError), engine.translate_errors("change the container's restart policy"):
        engine.api.update_container(container, restart_policy=policy)


def inspect_container(engine: ContainerEngine, container: str) -> Container | None:
    """Return the container with this id or name, or None."""
    with suppress_and_log(EngineNotFoundError), engine.translate_errors("inspect a container"):
        return _parse_container(engine.api.inspect_container(container))
    return None


def is_image_in_use(engine: ContainerEngine, image_id: str) -> bool:
    """Return whether a container of any user, in any state, was created from the image."""
    used_image_ids = {summary.image_id.removeprefix("sha256:") for summary in list_container_summaries(engine)}
    return image_id.removeprefix("sha256:") in used_image_ids


def stop_container(engine: ContainerEngine, container: Container, grace_seconds: int) -> None:
    """Stop `container`, so that its restart policy does not start it again even if it was between two runs."""
    for _ in range(STOP_ATTEMPTS):
        with suppress_and_log(EngineNotFoundError), engine.translate_errors("stop the container"):
            engine.api.stop(container.id, timeout=grace_seconds)
        may_restart = container.has_restart_policy and engine.info.name == "podman"
        if not may_restart or not _is_restarting(engine, container.id):
            return
    raise EngineError(
        f"Podman keeps restarting the container {container.name}", f"Stop it with `podman stop {container.name}`."
    )


def _is_restarting(engine: ContainerEngine, container: str) -> bool:
    before = inspect_container(engine, container)
    time.sleep(PODMAN_RESTART_LAG_SECONDS)
    after = inspect_container(engine, container)
    return bool(before and after and (after.is_active or after.started != before.started))


def remove_container(engine: ContainerEngine, container: str, force: bool = False) -> None:
    """Remove `container` and its anonymous volumes. Without `force`, a running container stays."""
    with suppress_and_log(EngineNotFoundError, EngineConflictError), engine.translate_errors("remove the container"):
        engine.api.remove_container(container, v=True, force=force)


def get_cpu_seconds(engine: ContainerEngine, container: str) -> float | None:
    """Return the processor time that `container` has used, or None if the engine does not report it."""
    with suppress_and_log(EngineApiError), engine.translate_errors("measure the container"):
        stats: Any = engine.api.stats(container, stream=False, one_shot=True)
        nanoseconds = stats.get("cpu_stats", {}).get("cpu_usage", {}).get("total_usage")
        if nanoseconds:
            return float(nanoseconds) / 1e9
    return None


def _format_volume(mount: Mount, engine_name: str, *, selinux: bool) -> str | None:
    """Return `mount` in the syntax of `--volume` if it needs that, or None.

    Podman joins the fields of a mount into CSV without quoting them, so some paths only work as a volume.
    """
    volume = format_volume(mount, selinux)
    paths = f"{mount.source}{mount.target}"
    if volume or engine_name != "podman" or not set(paths) & set(',"\n'):
        return volume
    if ":" in paths:
        raise EngineError(
            f"Podman cannot mount {mount.source}, whose path has both a colon and a comma or quote",
            "Move the directory with XDG_CACHE_HOME or HF_HUB_CACHE, or run the command that --print shows.",
        )
    return f"{mount.source}:{mount.target}" + (":ro" if mount.read_only else "")


def _build_host_config(launch: Launch, engine_name: str, ports: Mapping[str, Any]) -> dict[str, Any]:
    device_access = launch.device_access
    volumes = {mount: _format_volume(mount, engine_name, selinux=launch.selinux) for mount in launch.mounts}
    devices = [
        {"PathOnHost": str(source), "PathInContainer": target, "CgroupPermissions": "rwm"}
        for target, source in device_access.devices.items()
    ]
    device_requests: list[dict[str, Any]] = []
    if device_access.gpus:
        device_requests.append({"DeviceIDs": device_access.gpus, "Capabilities": [["gpu"]]})
    if engine_name == "podman":
        devices += [{"PathOnHost": device} for device in device_access.cdi_devices]
    elif device_access.cdi_devices:
        device_requests.append({"Driver": "cdi", "DeviceIDs": device_access.cdi_devices})
    host_config = {
        "Binds": list(filter(None, volumes.values())),
        "Mounts": [
            {"Type": "bind", "Source": str(mount.source), "Target": mount.target, "ReadOnly": mount.read_only}
            for mount, volume in volumes.items()
            if not volume
        ],
        "Devices": devices,
        "DeviceRequests": device_requests,
        "Runtime": device_access.runtime,
        "CapAdd": device_access.capabilities,
        "IpcMode": "host" if device_access.host_ipc else None,
        "ShmSize": launch.shm_bytes,
        "GroupAdd": launch.group_ids,
        "Annotations": launch.annotations,
        "UsernsMode": "host" if launch.host_users else None,
        "Init": launch.init,
        "LogConfig": {"Type": launch.log_driver, "Config": launch.log_options} if launch.log_driver else None,
        "SecurityOpt": ["label=disable"] if launch.selinux else None,
        "RestartPolicy": {"Name": RESTART_POLICY} if launch.restart else None,
        "PortBindings": ports,
        "NetworkMode": "default" if engine_name == "docker" else None,
    }
    return {key: value for key, value in host_config.items() if value}


def _build_config(launch: Launch, engine_name: str) -> dict[str, Any]:
    ports = {}
    if launch.publish:
        address, host_port = launch.publish
        ports[f"{launch.inner_port or host_port}/tcp"] = [{"HostIp": address, "HostPort": str(host_port)}]
    config: dict[str, Any] = {
        "Image": launch.image,
        "Cmd": launch.command,
        "User": launch.user,
        "Env": [f"{name}={value}" for name, value in {**launch.env, **launch.secrets}.items()],
        "Labels": launch.labels,
        "StopTimeout": launch.stop_seconds,
        "ExposedPorts": {port: {} for port in ports},
        "HostConfig": _build_host_config(launch, engine_name, ports),
    }
    if launch.entrypoint:
        config["Entrypoint"] = [launch.entrypoint]
    if launch.disables_health_check:
        config["Healthcheck"] = {"Test": ["NONE"]}
    return config


def _parse_container(details: Mapping[str, Any]) -> Container:
    state = details["State"]
    config = details["Config"]
    host_config = details["HostConfig"]
    bindings_by_port = host_config.get("PortBindings") or {}
    bindings = [*(bindings_by_port[port] or ()) for port in bindings_by_port]
    gpu_names = [*(request.get("DeviceIDs") or ["all"]) for request in host_config.get("DeviceRequests") or ()]
    return Container(
        id=details["Id"],
        name=details["Name"].lstrip("/"),
        image=details["Image"],
        state=PODMAN_STATES.get(state["Status"], state["Status"]),
        created=_parse_timestamp(details["Created"]),
        started=_parse_timestamp(state["StartedAt"]),
        exit_code=state.get("ExitCode") or 0,
        out_of_memory=bool(state.get("OOMKilled")),
        restarts=details.get("RestartCount") or 0,
        user=config.get("User") or "",
        labels={name: value for name, value in (config.get("Labels") or {}).items() if value},
        port_bindings=tuple(
            (binding.get("HostIp") or "", int(binding["HostPort"]))
            for binding in bindings
            if binding.get("HostPort", "").isdecimal()
        ),
        mounts=tuple(Path(mount["Source"]) for mount in details.get("Mounts") or () if mount.get("Source")),
        devices=tuple(Path(device["PathOnHost"]) for device in host_config.get("Devices") or ()),
        gpus=tuple(name.rpartition("=")[2] for name in gpu_names),
        privileged=bool(host_config.get("Privileged")),
        shares_ipc=(host_config.get("IpcMode") or "").startswith(("host", "container:")),
        env=dict(pair.partition("=")[::2] for pair in config.get("Env") or ()),
        command=tuple(config.get("Cmd") or ()),
        finished=_parse_timestamp(state.get("FinishedAt") or ""),
        error=state.get("Error") or "",
        pid=state.get("Pid") or 0,
        has_restart_policy=(host_config.get("RestartPolicy") or {}).get("Name") in (RESTART_POLICY, "always"),
        inner_port=next(iter(bindings_by_port), "").partition("/")[0],
    )


def _parse_timestamp(timestamp: str) -> float:
    """Return a time of the engine as a Unix time, or 0 if it is unset, which the engine writes as the year 1."""
    with suppress_and_log(ValueError):
        return max(datetime.fromisoformat(timestamp).timestamp(), 0)
    return 0

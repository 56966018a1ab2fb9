"""A `Launch` as a Compose file."""

import re
from typing import Any

from ttmodel.export.formats.shell import EngineCli, format_port_mapping
from ttmodel.export.formats.yaml_writer import drop_empty_fields, dump_documents
from ttmodel.launch.launch import Launch, Mount
from ttmodel.launch.workload import GRACE_SECONDS
from ttmodel.manifest.cache_key import compute_fingerprint


def render_compose_file(launch: Launch, client: EngineCli) -> str:
    """Return a Compose file that runs `launch`. It reads the secrets from the environment."""
    access = launch.device_access
    gpus = {"driver": "nvidia", "device_ids": list(access.gpus), "capabilities": ["gpu"]}
    service = drop_empty_fields(
        container_name=launch.name,
        image=launch.image,
        pull_policy="never",
        user=launch.user,
        group_add=list(launch.group_ids),
        annotations=launch.annotations,
        userns_mode="host" if launch.host_users else None,
        logging={"driver": launch.log_driver, "options": launch.log_options} if launch.log_driver else None,
        init=launch.init,
        healthcheck={"disable": True} if launch.disables_health_check else None,
        labels=dict(launch.labels),
        devices=[*(f"{source}:{target}" for target, source in access.devices.items()), *access.cdi_devices],
        deploy={"resources": {"reservations": {"devices": [gpus]}}} if access.gpus else None,
        runtime=access.runtime,
        cap_add=list(access.capabilities),
        ipc="host" if access.host_ipc else None,
        shm_size=launch.shm_bytes,
        security_opt=["label=disable"] if launch.selinux else None,
        restart="unless-stopped",
        stop_grace_period=f"{GRACE_SECONDS}s",
        volumes=[_make_volume(mount, selinux=launch.selinux) for mount in launch.mounts],
        network_mode="bridge",
        ports=[format_port_mapping(*launch.publish, launch.inner_port)] if launch.publish else None,
        environment=dict(launch.env),
        entrypoint=[launch.entrypoint] if launch.entrypoint else None,
        command=list(launch.command),
    )
    escaped = _escape_variables(service)
    sources = {name: client.secret_sources.get(name, name) for name in launch.secrets}
    escaped["environment"] |= {name: _format_secret_reference(source) for name, source in sources.items()}
    project = f"{re.sub('[^a-z0-9_-]', '-', launch.name.lower())}-{compute_fingerprint(launch.name)[:6]}"
    header = "# Written by `tt-model export compose`. Save it as compose.yaml, and run `docker compose up --detach`.\n"
    return header + dump_documents([{"name": project, "services": {"server": escaped}}])


def _make_volume(mount: Mount, *, selinux: bool) -> dict[str, object]:
    bind: dict[str, object] = {"create_host_path": False}
    if selinux and mount.is_managed:
        bind["selinux"] = "z"
    return drop_empty_fields(
        type="bind", source=str(mount.source), target=mount.target, read_only=mount.read_only, bind=bind
    )


def _escape_variables(value: Any) -> Any:
    """Return `value` with each `$` escaped. Compose substitutes variables in values, but not in keys."""
    if isinstance(value, dict):
        return {key: _escape_variables(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_escape_variables(item) for item in value]
    return value.replace("$", "$$") if isinstance(value, str) else value


def _format_secret_reference(variable: str) -> str | None:
    """Return a reference that fails if `variable` is unset, or None to inherit a name that cannot be substituted."""
    return f"${{{variable}:?set it here or in .env}}" if variable.isidentifier() else None

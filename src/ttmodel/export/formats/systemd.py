"""A `Launch` as a systemd service, which runs the engine's client in the foreground."""

import re

from ttmodel.export.formats.shell import EngineCli, iter_run_options
from ttmodel.launch import labels
from ttmodel.launch.launch import Launch
from ttmodel.launch.workload import GRACE_SECONDS

_UNQUOTED_PATTERN = re.compile(r"[A-Za-z0-9_@+=:,./-]+")
_ESCAPES = {"\\": "\\\\", '"': '\\"', "%": "%%"}


def render_server_unit(launch: Launch, client: EngineCli) -> str:
    """Return the unit file that runs `launch`. It is a user unit if the engine is rootless."""
    is_docker = client.name == "docker"
    stop_command = format_command(client.path, "stop", "-t", str(GRACE_SECONDS), launch.name)
    run_lines = [
        format_command(client.path, "run"),
        *(format_command(*option) for option in iter_run_options(launch)),
        format_command(launch.image),
        format_command(*launch.command),
    ]
    mount_sources = dict.fromkeys(str(mount.source) for mount in launch.mounts)
    lines = [
        *render_unit_header(is_user_unit=client.rootless),
        "[Unit]",
        f"Description={launch.labels[labels.REPO]}, profile {launch.labels[labels.PROFILE]}",
    ]
    if is_docker:
        lines += ["Wants=docker.service", "After=docker.service"]
    lines += [f"RequiresMountsFor={source}" for source in mount_sources if _UNQUOTED_PATTERN.fullmatch(source)]
    lines += ["", "[Service]", "Type=exec"]
    if is_docker and client.address:
        lines.append("Environment=" + quote_value(f"DOCKER_HOST={client.address}"))
    if launch.secrets:
        lines += _render_secret_settings(launch, is_user_unit=client.rootless)
    lines += [
        "# A container of this name may remain from the last start, or from `tt-model serve`.",
        f"ExecStartPre=-{stop_command}",
        f"ExecStartPre=-{format_command(client.path, 'rm', launch.name)}",
        "ExecStart=" + " \\\n  ".join(run_lines),
        "# Stop the server gracefully. If it is killed, its chips need a reset.",
        f"ExecStop=-{stop_command}",
        f"TimeoutSec={GRACE_SECONDS + 30}",
        "KillMode=mixed",
        "SuccessExitStatus=143",
        "Restart=on-failure",
        "RestartSec=10",
        "",
        *render_install_section(is_user_unit=client.rootless),
    ]
    return "\n".join(lines) + "\n"


def render_unit_header(*, is_user_unit: bool) -> list[str]:
    """Return the comment lines that explain how to install a unit."""
    directory = "~/.config/systemd/user" if is_user_unit else "/etc/systemd/system"
    systemctl = "systemctl --user" if is_user_unit else "systemctl"
    return [
        f"# Written by `tt-model export systemd`. Save it as {directory}/NAME.service, and run",
        f"# `{systemctl} enable --now NAME`.",
    ]


def render_install_section(*, is_user_unit: bool) -> list[str]:
    """Return the lines of a unit's [Install] section."""
    target = "default.target" if is_user_unit else "multi-user.target"
    return ["[Install]", f"WantedBy={target}"]


def _render_secret_settings(launch: Launch, *, is_user_unit: bool) -> list[str]:
    """Return the lines that load the secrets from a file, and fail the start if one is missing."""
    config_directory = "~/.config" if is_user_unit else "/etc"
    references = " ".join(f'"${{{name}:?}}"' for name in launch.secrets)
    return [
        f"# {config_directory}/tt-model/{launch.name}.env sets {', '.join(launch.secrets)}. Give it mode 600.",
        f"EnvironmentFile=%E/tt-model/{launch.name}.env",
        "ExecStartPre=" + format_command("/bin/sh", "-c", f": {references}"),
    ]


def format_command(*command: str) -> str:
    """Return `command` for an Exec setting. `$` is escaped only here, as systemd expands variables only in commands."""
    return " ".join(quote_value(argument.replace("$", "$$")) for argument in command)


def quote_value(value: str) -> str:
    """Return `value` as one item of a unit file's setting, quoted if necessary."""
    if _UNQUOTED_PATTERN.fullmatch(value):
        return value
    return '"' + "".join(map(_escape_character, value)) + '"'


def _escape_character(character: str) -> str:
    if character.isprintable():
        return _ESCAPES.get(character, character)
    return "".join(f"\\x{byte:02x}" for byte in character.encode())

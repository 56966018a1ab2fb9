"""A stack as a systemd service, which runs `tt-model up --foreground`."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath

from ttmodel.export.formats.systemd import format_command, quote_value, render_install_section, render_unit_header

STOP_SECONDS = 900
"""Stopping a stack takes up to about 10 minutes: requests finish, servers close their devices, boards are reset."""
_ENGINE_UNITS = {"docker": ("docker.service",), "podman": ("podman.socket", "podman.service")}
"""The units of each engine. The first is started with the stack, and the stack stops before any of them does."""


@dataclass(frozen=True)
class Account:
    """The user that a system unit runs as."""

    uid: int
    gid: int
    groups: tuple[int, ...] = ()
    """The supplementary groups that systemd would not find in the user database."""


@dataclass(frozen=True)
class StackUnit:
    """The settings of the unit that runs the stack file `file` with the tt-model at `program`."""

    name: str
    program: str
    file: str
    account: Account | None
    """None for a user unit, which a rootless engine needs."""
    engine: str = "docker"
    env: Mapping[str, str] = frozendict()
    secrets: Sequence[str] = ()
    """The names of the variables that belong in the unit's environment file."""
    paths: Sequence[str] = ()
    """The absolute paths that must be mounted."""
    requires_key: bool = False
    """Whether the service fails if the stack has no API key."""

    @property
    def env_file(self) -> str:
        config_directory = "/etc" if self.account else "~/.config"
        return f"{config_directory}/{self.env_file_name}"

    @property
    def env_file_name(self) -> str:
        return f"tt-model/stack-{self.name}.env"


def render_stack_unit(unit: StackUnit) -> str:
    """Return the unit file for `unit`."""
    is_user_unit = unit.account is None
    engine_units = _ENGINE_UNITS[unit.engine]
    # A user's service manager has no network-online.target.
    network_units = () if is_user_unit else ("network-online.target",)
    mount_paths = dict.fromkeys(map(_get_printable_ancestor, unit.paths))
    secret_names = ", ".join(unit.secrets or ["HF_TOKEN"])
    command = [*_make_exec_command(unit.program), "up", "-f", unit.file, "--foreground"]
    if unit.requires_key:
        command.append("--require-key")
    lines = render_unit_header(is_user_unit=is_user_unit)
    if is_user_unit:
        lines.append("# It starts at boot only after `loginctl enable-linger`.")
    lines += [
        "[Unit]",
        f"Description=tt-model stack {unit.name}",
        f"Wants={' '.join((engine_units[0], *network_units))}",
        f"After={' '.join((*engine_units, *network_units))}",
        *(f"RequiresMountsFor={quote_value(path)}" for path in mount_paths),
        "StartLimitIntervalSec=0",
        "",
        "[Service]",
        "Type=exec",
    ]
    if unit.account:
        lines += [f"User={unit.account.uid}", f"Group={unit.account.gid}"]
        lines += [f"SupplementaryGroups={group}" for group in unit.account.groups]
    lines += [
        *(f"Environment={quote_value(f'{name}={value}')}" for name, value in unit.env.items()),
        f"# Put secrets, such as {secret_names}, in {unit.env_file}. Give it mode 600.",
        f"EnvironmentFile=-%E/{unit.env_file_name}",
        f"ExecStart={format_command(*command)}",
        "# The gateway must keep serving if the main process fails. On SIGTERM, that process takes the stack down.",
        "KillMode=process",
        f"TimeoutStopSec={STOP_SECONDS}",
        "SuccessExitStatus=130",
        "Restart=on-failure",
        "RestartSec=10",
        "",
        *render_install_section(is_user_unit=is_user_unit),
    ]
    return "\n".join(lines) + "\n"


def _make_exec_command(program: str) -> tuple[str, ...]:
    """Return a command that runs `program`. In its path, systemd rejects quotes and backslashes, and keeps `$$`."""
    if program.isprintable() and not re.search(r"""["'\\$]""", program):
        return (program,)
    return ("/bin/sh", "-c", 'exec "$@"', "sh", program)


def _get_printable_ancestor(path: str) -> str:
    """Return `path` or its nearest ancestor without control characters, which RequiresMountsFor cannot escape."""
    full_path = PurePosixPath(path)
    return next(text for text in map(str, (full_path, *full_path.parents)) if text.isprintable())

"""A `Launch` as a `docker run` or `podman run` command."""

import shlex
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import groupby

from ttmodel.launch.launch import Launch, Mount, format_volume
from ttmodel.launch.vendors import DeviceAccess


@dataclass(frozen=True)
class EngineCli:
    """The program that runs an exported launch."""

    name: str = "docker"
    path: str = "docker"
    rootless: bool = False
    address: str | None = None
    """The address of the engine, if it is not the default socket."""
    secret_sources: Mapping[str, str] = frozendict()
    """The variable that each secret is read from, if it differs from the secret's name."""


def render_run_command(launch: Launch, program: str, secret_sources: Mapping[str, str]) -> str:
    """Return the command that runs `launch` with `program`, with one option on each line.

    Secrets are passed by name. `secret_sources` maps a secret to the variable that has its value.
    """
    renamed = (name for name in launch.secrets if secret_sources.get(name, name) != name)
    assignments = [f'{name}="${secret_sources[name]}"' for name in renamed]
    lines = [
        " ".join((*assignments, program, "run")),
        *map(join_arguments, iter_run_options(launch)),
        quote_argument(launch.image),
    ]
    return " \\\n  ".join((*lines, join_arguments(launch.command)))


def join_arguments(arguments: Iterable[str]) -> str:
    """Return `arguments` as a line for any POSIX shell."""
    return " ".join(map(quote_argument, arguments))


def quote_argument(argument: str) -> str:
    """Return `argument` quoted for any POSIX shell.

    Characters that are invisible or could control a terminal are produced by `printf`. A newline stays literal,
    because command substitution would drop it from the end of the output.
    """
    if not argument:
        return "''"
    segments = []
    for is_literal, characters in groupby(argument, lambda character: character.isprintable() or character == "\n"):
        text = "".join(characters)
        segments.append(shlex.quote(text) if is_literal else _format_printf(text))
    return "".join(segments)


def format_curl_url(url: str) -> str:
    """Return `url` as arguments for curl, which expands brackets and braces in a path unless it gets --globoff."""
    path = url.split("/", 3)[-1]
    if set(path) & set("[]{}"):
        return f"--globoff {quote_argument(url)}"
    return quote_argument(url)


def _format_printf(text: str) -> str:
    data = b""
    for character in text:
        # Python represents each byte of a path or an argument that is not UTF-8 as a surrogate.
        is_escaped_byte = "\udc80" <= character <= "\udcff"
        data += character.encode(errors="surrogateescape" if is_escaped_byte else "surrogatepass")
    escapes = "".join(f"\\{byte:03o}" for byte in data)
    return f"\"$(printf '{escapes}')\""


def iter_run_options(launch: Launch) -> Iterator[tuple[str, ...]]:
    """Yield the options of `docker run` for `launch`, each as a flag and its value, if it has one."""
    yield "--name", launch.name
    yield "--pull", "never"
    yield "--user", launch.user
    if launch.host_users:
        yield "--userns", "host"
    yield from (("--group-add", group) for group in launch.groups)
    yield from (("--label", f"{name}={value}") for name, value in launch.labels.items())
    yield from _iter_device_options(launch.device_access)
    if launch.shm_bytes:
        yield "--shm-size", f"{launch.shm_bytes >> 20}m"
    if launch.selinux:
        yield "--security-opt", "label=disable"
    yield from _iter_process_options(launch)
    yield from (_make_mount_option(mount, selinux=launch.selinux) for mount in launch.mounts)
    if launch.publish:
        yield "--publish", format_port_mapping(*launch.publish, launch.inner_port)
    yield from (("--env", name) for name in launch.secrets)
    yield from (("--env", f"{name}={value}") for name, value in launch.env.items())


def _iter_device_options(access: DeviceAccess) -> Iterator[tuple[str, ...]]:
    yield from (("--device", f"{source}:{target}") for target, source in access.devices.items())
    yield from (("--device", device) for device in access.cdi_devices)
    if access.gpus:
        yield "--gpus", _quote_csv("device=" + ",".join(access.gpus))
    if access.runtime:
        yield "--runtime", access.runtime
    yield from (("--cap-add", capability) for capability in access.capabilities)
    if access.host_ipc:
        yield "--ipc", "host"


def _iter_process_options(launch: Launch) -> Iterator[tuple[str, ...]]:
    if launch.restart:
        yield "--restart", "unless-stopped"
    if launch.stop_seconds:
        yield "--stop-timeout", str(launch.stop_seconds)
    if launch.log_driver:
        yield "--log-driver", launch.log_driver
    yield from (("--log-opt", f"{name}={value}") for name, value in launch.log_options.items())
    if launch.init:
        yield ("--init",)
    if launch.disables_health_check:
        yield ("--no-healthcheck",)
    if launch.entrypoint:
        yield "--entrypoint", launch.entrypoint


def format_port_mapping(address: str, port: int, inner_port: int | None) -> str:
    """Return ADDRESS:PORT:CONTAINER_PORT. `inner_port` defaults to `port`."""
    host = f"[{address}]" if ":" in address else address
    return f"{host}:{port}:{inner_port or port}"


def _make_mount_option(mount: Mount, *, selinux: bool) -> tuple[str, str]:
    volume = format_volume(mount, selinux)
    if volume:
        return "--volume", volume
    fields = ["type=bind", f"src={mount.source}", f"dst={mount.target}"]
    if mount.read_only:
        fields.append("readonly")
    return "--mount", ",".join(map(_quote_csv, fields))


def _quote_csv(text: str) -> str:
    """Return `text` as a CSV field, because the client parses --gpus and --mount as CSV."""
    if set(text).isdisjoint(',"\r\n'):
        return text
    return '"' + text.replace('"', '""') + '"'

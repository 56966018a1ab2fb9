"""Lets any user find out whether a command is still running. A pid cannot tell, because it is reused or hidden.

The command binds an abstract socket, whose name Linux releases when the process ends, however it ends.
"""

import secrets
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ttmodel.errors import suppress_and_log
from ttmodel.host.machine import read_host_file


@contextmanager
def create_liveness_token() -> Iterator[str]:
    """Yield a token for which `is_token_alive` is true until the block or the process ends."""
    token = f"{_read_boot_id()}/{_get_network_namespace()}/{secrets.token_hex(8)}"
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as listener:
        listener.bind(_get_socket_address(token))
        yield token


def is_token_alive(token: str) -> bool:
    """Return whether the command that created `token` still runs.

    A command in another network namespace cannot be probed, so it counts as running until the next boot.
    """
    if token.startswith(f"{_read_boot_id()}/") and not token.startswith(
        f"{_read_boot_id()}/{_get_network_namespace()}/"
    ):
        return True
    with suppress_and_log(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as probe:
        probe.connect(_get_socket_address(token))
        return True
    return False


def _get_socket_address(token: str) -> str:
    return f"\0tt-model/{token}"


def _read_boot_id() -> str:
    return read_host_file(Path("/proc/sys/kernel/random/boot_id"))[:8]


def _get_network_namespace() -> int:
    return Path("/proc/self/ns/net").stat().st_ino

"""Finds free ports, and the URL of a published port."""

import errno
import ipaddress
import socket
from collections.abc import Collection

from ttmodel.errors import IncompatibleHostError, PortInUseError, UsageError

FIRST_PORT = 20000
PORT_COUNT = 1000


def parse_listen_address(host: str) -> str:
    """Return the IP address for a value of `--host`. Raises `UsageError` for a name other than `localhost`."""
    try:
        return str(ipaddress.ip_address("127.0.0.1" if host == "localhost" else host.strip("[]")))
    except ValueError:
        raise UsageError(
            f"--host {host} is not an IP address",
            "Give 0.0.0.0 for every interface, or one of this machine's addresses.",
        ) from None


def get_base_url(address: str, port: int) -> str:
    """Return the URL at which this machine reaches a server that is published on `address`."""
    host = {"": "127.0.0.1", "0.0.0.0": "127.0.0.1", "::": "::1"}.get(address, address)
    return format_url(host, port)


def format_url(address: str, port: int) -> str:
    """Return the HTTP URL of an IPv4 or IPv6 `address`."""
    return f"http://[{address}]:{port}" if ":" in address else f"http://{address}:{port}"


def is_port_free(address: str, port: int) -> bool:
    """Return whether the engine can publish `port` on `address`."""
    try:
        with socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET) as probe:
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            probe.bind((address, port))
    except OSError as error:
        if error.errno not in (errno.EADDRINUSE, errno.EACCES):
            raise IncompatibleHostError(
                f"--host {address} is not an address of this machine", "Give 0.0.0.0 for every interface."
            ) from None
        return error.errno == errno.EACCES  # The engine may be able to bind a low port that this user cannot.
    return True


def find_free_port(address: str, claimed: Collection[int]) -> int:
    """Return the first free port from `FIRST_PORT` that is not in `claimed`."""
    for port in range(FIRST_PORT, FIRST_PORT + PORT_COUNT):
        if port not in claimed and is_port_free(address, port):
            return port
    raise PortInUseError(
        f"No port from {FIRST_PORT} to {FIRST_PORT + PORT_COUNT - 1} is free", "Choose one with --port."
    )

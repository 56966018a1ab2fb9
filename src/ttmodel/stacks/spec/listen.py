"""The address on which a stack listens."""

import re
from dataclasses import dataclass
from ipaddress import IPv4Address, IPv6Address

DEFAULT_LISTEN = "127.0.0.1:8000"
_LISTEN_PATTERN = re.compile(r"(?:\[(?P<v6>[0-9a-f:.]+)\]|(?P<v4>[0-9.]+)|localhost):(?P<port>[0-9]{1,5})")


@dataclass(frozen=True)
class ListenAddress:
    """An IP address and a TCP port."""

    address: IPv4Address | IPv6Address
    port: int


def parse_listen(text: str) -> ListenAddress | None:
    """Parse HOST:PORT, where HOST is an IPv4 address, [IPv6] or localhost. Returns None if `text` is invalid."""
    match = _LISTEN_PATTERN.fullmatch(text.lower())
    if not match:
        return None
    port = int(match["port"])
    if not 0 < port < 65536:
        return None
    try:
        if match["v6"]:
            address = IPv6Address(match["v6"])
            return ListenAddress(address.ipv4_mapped or address, port)
        return ListenAddress(IPv4Address(match["v4"] or "127.0.0.1"), port)
    except ValueError:
        return None

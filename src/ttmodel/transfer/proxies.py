"""Chooses the proxy for a URL from the usual environment variables, as curl and Go programs read them."""

import ipaddress
import re
from dataclasses import dataclass, field
from urllib.parse import urlsplit

from ttmodel.errors import Error, suppress_and_log
from ttmodel.settings import Settings

SCHEMES = ("http", "https", "socks5", "socks5h")
DEFAULT_PORTS = {"http": 80, "https": 443}


@dataclass(frozen=True)
class Proxy:
    """The URL of a proxy, and the environment variable that names it."""

    url: str = field(repr=False)
    variable: str

    def __str__(self) -> str:
        """Describe the proxy without its credentials."""
        return f"the proxy {urlsplit(self.url).netloc.rpartition('@')[2]} ({self.variable})"


def find_proxy(url: str, settings: Settings) -> Proxy | None:
    """Return the proxy for `url`, or None. Raises `Error` if the variable that applies is invalid."""
    target = urlsplit(url)
    names = (f"{target.scheme}_proxy", f"{target.scheme.upper()}_PROXY", "all_proxy", "ALL_PROXY")
    variable = next((name for name in names if (settings.get(name) or "").strip()), None)
    if not variable:
        return None
    no_proxy_patterns = re.split(r"[\s,;]+", (settings.get("no_proxy", "NO_PROXY") or "").lower())
    port = target.port or DEFAULT_PORTS.get(target.scheme)
    if any(_matches_no_proxy(pattern, target.hostname or "", port) for pattern in no_proxy_patterns if pattern):
        return None
    value = str(settings.get(variable)).strip()
    # GNOME writes socks:// for a SOCKS 5 proxy.
    value = re.sub("^socks://", "socks5://", value) if "://" in value else f"http://{value}"
    with suppress_and_log(ValueError):
        proxy = urlsplit(value)
        if proxy.scheme in SCHEMES and proxy.hostname and _has_valid_port(proxy.netloc) and proxy.path in ("", "/"):
            return Proxy(value, variable)
    raise Error(
        f"{variable} is not the address of an HTTP, HTTPS or SOCKS 5 proxy",
        "Write it like http://USER:PASSWORD@HOST:PORT, and percent-encode special characters in the password.",
    )


def _has_valid_port(netloc: str) -> bool:
    """Check the port without urllib, whose error would quote a part of a password that contains a slash."""
    port = netloc.rpartition("@")[2].rpartition("]")[2].partition(":")[2]
    return not port or (port.isdecimal() and 0 < int(port) < 65536)


def _matches_no_proxy(pattern: str, host: str, port: int | None) -> bool:
    """Match a NO_PROXY entry: `*`, a domain or an address with an optional port, or a network such as 10.0.0.0/8."""
    pattern = pattern.rpartition("://")[2].rstrip("/")
    port_match = re.fullmatch(r"(\[.*\]|[^:]*):(\d{1,5})", pattern)
    if port_match:
        if int(port_match[2]) != port:
            return False
        pattern = port_match[1]
    if "/" in pattern or ":" in pattern:
        with suppress_and_log(ValueError):
            return ipaddress.ip_address(host) in ipaddress.ip_network(pattern.strip("[]"), strict=False)
        return False
    domain = pattern.lstrip("*.")
    return pattern == "*" or host == domain or host.endswith(f".{domain}")

"""Removes private details from the addresses that a build used, so that they can be published."""

import re
import socket

_USER = re.compile(r"(?<=://)(?!git@)[^/\s]*@")  # Git hosting services use the user name `git` for everyone.
_QUERY = re.compile(r"(://[^\s?#]*)\?[^\s#]*")
_REMOTE = re.compile(
    r"(?:https?|git|ssh|git\+ssh)://(?:git@)?(?P<host>[^/:]+)(?P<port>:\d+)?/(?P<path>.+)"
    r"|(?:[^/:]+@)?(?P<ssh_host>[^/:]+):(?P<ssh_path>[^/~].*)"
)
_PRIVATE_DOMAINS = ("local", "localhost", "localdomain", "internal", "intranet", "lan", "home", "corp", "arpa")


def strip_credentials(text: str) -> str:
    """Return `text` without the user, password and query of each URL in it."""
    return _QUERY.sub(r"\1", _USER.sub("", text))


def get_public_remote_url(address: str | None) -> str | None:
    """Return a Git remote as an https URL, or None for a path, an ssh alias, an IP address or a local host."""
    match = _REMOTE.fullmatch(strip_credentials(address or ""))
    if not match:
        return None
    host = (match["host"] or match["ssh_host"]).lower()
    labels = host.split(".")
    is_private = len(labels) == 1 or not labels[-1].isalpha() or labels[-1] in _PRIVATE_DOMAINS
    if is_private or socket.gethostname().lower() in (host, labels[0]):
        return None
    port = match["port"] if match[0].startswith("https") else None
    return f"https://{host}{port or ''}/{match['path'] or match['ssh_path']}"

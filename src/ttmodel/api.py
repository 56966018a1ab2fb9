"""Shortcuts for a program that needs no `Client` of its own. Each call reads the environment, and prints nothing."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ttmodel.client import Client, StrPath
lazy from ttmodel.servers.handles import RunningServer


@dataclass(frozen=True)
class Package:
    """The installed version of a package."""

    id: str
    revision: str | None
    """The package's commit on the Hub, or None if it came from a directory."""
    profiles: tuple[str, ...]


def pull(target: StrPath, *, with_weights: bool = False) -> Package:
    """Install or update a package."""
    result = Client().pull(target, with_weights=with_weights)
    return Package(result.id, result.revision, result.profiles)


def serve(
    target: StrPath,
    *,
    profile: str | None = None,
    name: str | None = None,
    port: int | None = None,
    args: Sequence[str] = (),
    env: Mapping[str, str] | None = None,
    timeout: float | None = None,
) -> RunningServer:
    """Pull what is missing, start the server, and return once it is ready. It keeps running after this process."""
    return Client().serve(target, profile=profile, name=name, port=port, args=args, env=env, timeout=timeout)


def stop(target: StrPath, *, profile: str | None = None, name: str | None = None) -> list[str]:
    """Stop the caller's servers of a package, and return their containers' names."""
    return [result.container for result in Client().stop(target, profile=profile, name=name)]

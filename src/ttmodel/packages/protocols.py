"""What the installing and removing services need from higher layers. `Services` passes the implementations."""

from typing import Protocol

lazy from ttmodel.engine.servers import ServerInstance
lazy from ttmodel.manifest.version import PackageVersion
lazy from ttmodel.transfer.protocols import Source


class CommandHints(Protocol):
    """Formats the commands that messages suggest for a server."""

    def format_stop_command(self, server: ServerInstance) -> str:
        """Return the command that stops `server`."""

    def format_update_command(self, server: ServerInstance) -> str:
        """Return the command that replaces `server` with a server of the current version."""


class ServerControl(Protocol):
    """Removes containers."""

    def stop(self, server: ServerInstance, *, remove: bool) -> object:
        """Stop `server`, and remove its container and records if `remove` is set."""

    def remove_abandoned_containers(self) -> None:
        """Remove the reservation and reset containers of commands that were killed."""


class CachePrefetcher(Protocol):
    """Downloads published compile caches."""

    def fetch_for_host(self, version: PackageVersion, origin: Source | None) -> bool:
        """Fetch the cache of each profile that fits this host, and return whether `version` lists any cache."""

"""Formats the commands that hints and errors suggest for a server."""

import shlex
from collections.abc import Sequence

from ttmodel.engine.servers import ServerInstance, ServerRepository
from ttmodel.errors import Error, UsageError, suppress_and_log
from ttmodel.servers.versions import ServerVersions


class HintFormatter:
    """Formats command lines that select exactly one server."""

    def __init__(self, *, repository: ServerRepository, versions: ServerVersions) -> None:
        self._repository = repository
        self._versions = versions

    def format_selector(self, server: ServerInstance) -> str:
        """Return the arguments that select only `server` in `stop`, `logs`, `restart` and `chat`.

        `--profile` is omitted if the package has one profile, and the other arguments select no further server.
        """
        arguments = [server.package_id]
        if not self._is_profile_redundant(server):
            arguments += ["--profile", server.profile]
        if server.instance_name:
            arguments += ["--name", server.instance_name]
        return shlex.join(arguments)

    def format_stop_command(self, server: ServerInstance) -> str:
        """Return the command that stops `server`, or its stack."""
        if server.stack_name:
            return f"tt-model down {shlex.quote(server.stack_name)}"
        return f"tt-model stop {self.format_selector(server)}"

    def format_update_command(self, server: ServerInstance) -> str:
        """Return the command that replaces `server` by one with the installed version."""
        if server.stack_name:
            return "tt-model up"
        return f"tt-model restart {self.format_selector(server)}"

    def require_single_server(self, candidates: Sequence[ServerInstance], command: str) -> ServerInstance:
        """Return the only one of `candidates`, or raise a `UsageError` that lists `command` for each of them."""
        if len(candidates) > 1:
            commands = [f"tt-model {command} {self.format_selector(server)}" for server in candidates]
            raise UsageError("Several servers are running", "Run one of these commands.", commands)
        return candidates[0]

    def _is_profile_redundant(self, server: ServerInstance) -> bool:
        if not server.is_user_server or not self._versions.has_single_profile(server.package_id):
            return False
        with suppress_and_log(Error):  # A hint must not replace the error that it belongs to.
            matches = self._repository.list_user_servers(package_id=server.package_id, cached=True)
            if server.instance_name:  # Without --name and --profile, a command selects the named servers too.
                matches = [match for match in matches if match.instance_name == server.instance_name]
            return all(match.canonical_name == server.canonical_name for match in matches)
        return False

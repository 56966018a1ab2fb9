"""Lets `serve` inherit the settings and the API key of a server that has exited.

The container is their only record, so that no secret is written to a file.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from ttmodel.engine.servers import ServerInstance, ServerRepository
from ttmodel.events import Reporter
from ttmodel.host.inspector import HostInspector
from ttmodel.launch.spec import ServerSpec
from ttmodel.manifest.kinds import API_KEY_VARIABLE
from ttmodel.manifest.model import Manifest
from ttmodel.manifest.version import PackageVersion
from ttmodel.servers.hints import HintFormatter
from ttmodel.servers.readiness import ReadinessChecker
from ttmodel.servers.specs import get_overrides
from ttmodel.servers.versions import get_spec_for_manifest
from ttmodel.settings import Settings


class ServerHistory:
    """Reads the user's exited servers. It changes nothing."""

    def __init__(
        self,
        *,
        repository: ServerRepository,
        readiness: ReadinessChecker,
        hints: HintFormatter,
        host: HostInspector,
        settings: Settings,
        reporter: Reporter,
    ) -> None:
        self._repository = repository
        self._readiness = readiness
        self._hints = hints
        self._host = host
        self._settings = settings
        self._reporter = reporter

    def inherit_settings(self, version: PackageVersion, spec: ServerSpec) -> ServerSpec:
        """Return `spec` with what it inherits from the exited server that it replaces.

        It inherits the settings if it sets none, and that server was ever ready. It always inherits the API key, even
        from a server that had another profile or was never ready.
        """
        profile_name = version.manifest.get_profile(spec.profile).name if spec.profile else None
        servers = [
            server
            for server in self._repository.list_user_servers(package_id=version.id)
            if server.instance_name == (spec.name or None) and server.is_managed
        ]
        same_profile_servers = _filter_by_profile(servers, profile_name)
        if any(server.is_active for server in same_profile_servers):
            return spec
        for server in same_profile_servers:
            server.check_not_in_stack()
        history = self._list_exited_servers(servers)
        candidates = _filter_by_profile(history, profile_name)
        ready_servers = list(filter(self._readiness.was_ever_ready, candidates))
        if ready_servers:
            spec = self._merge_settings(spec, ready_servers[0], version.manifest)
        elif candidates and candidates[0].readiness_probe.health_path:
            # A health path leaves no trace in the log, so a server that started with --detach may have worked.
            description = f"The server that exited ({self._hints.format_selector(candidates[0])})"
            self._reporter.warn(f"{description} was never seen ready, so its settings are not kept")
        for server in (*ready_servers, *candidates, *history):
            if server.access_secrets:
                return self._inherit_key(spec, server)
        return spec

    def list_failed_replacements(self, server: ServerInstance) -> tuple[list[ServerInstance], ServerInstance]:
        """Return the servers that exited before they were ready, from `server` back, and the one that they replace.

        The result is `([], server)` if `server` is running or was ever ready, or if none of its predecessors was.
        """
        if not server.is_active:
            lineage = [server, *self._repository.list_predecessors(server)]
            for index, candidate in enumerate(lineage):
                if self._readiness.was_ever_ready(candidate):
                    return lineage[:index], candidate
        return [], server

    def _list_exited_servers(self, servers: Sequence[ServerInstance]) -> list[ServerInstance]:
        """Return the exited `servers` outside stacks, newest first, each followed by those that it was to replace."""
        history = []
        for server in reversed(servers):
            if not server.is_active and not server.stack_name:
                history += [server, *self._repository.list_predecessors(server)]
        return history

    def _merge_settings(self, spec: ServerSpec, exited_server: ServerInstance, manifest: Manifest) -> ServerSpec:
        description = f"the server that exited ({self._hints.format_selector(exited_server)})"
        if spec.has_explicit_settings:
            fix = "To change only some of them, use `tt-model restart`"
            self._reporter.info(f"These options replace the settings of {description}. {fix}")
            return spec
        if not exited_server.has_spec:
            self._reporter.warn(f"An earlier tt-model started {description}, and did not record its settings")
            return spec
        self._reporter.info(f"Using the settings of {description}. `tt-model stop` forgets them")
        return get_spec_for_manifest(exited_server, manifest, self._host.info).merge(spec)

    def _inherit_key(self, spec: ServerSpec, exited_server: ServerInstance) -> ServerSpec:
        requested_secrets = get_overrides(spec, self._settings).secrets
        keyed_spec = _add_access_secrets(spec, exited_server, requested_secrets)
        if keyed_spec.secrets != spec.secrets:
            stop_command = self._hints.format_stop_command(exited_server)
            self._reporter.info(f"Keeping the API key of the server that exited. `{stop_command}` forgets it")
        elif requested_secrets.get(API_KEY_VARIABLE) not in (None, exited_server.api_key):
            self._reporter.warn("The server that exited had another API key")
        return keyed_spec


def _filter_by_profile(servers: Sequence[ServerInstance], profile_name: str | None) -> list[ServerInstance]:
    return [server for server in servers if profile_name in (None, server.profile)]


def _add_access_secrets(
    spec: ServerSpec, exited_server: ServerInstance, requested_secrets: Mapping[str, str]
) -> ServerSpec:
    """Return `spec` with each access secret of `exited_server` for which it has no new value."""
    has_custom_key = exited_server.kind is not None and exited_server.kind.key_variable is None
    if not has_custom_key and requested_secrets.get(exited_server.key_variable):
        return spec
    inherited_secrets = {
        name: value
        for name, value in exited_server.access_secrets.items()
        if name not in requested_secrets and name not in spec.env
    }
    # An entry of `env` without a value passes a secret under its own name, whatever the kind.
    env = dict.fromkeys(inherited_secrets) if has_custom_key else {}
    return replace(spec, env={**env, **spec.env}, secrets={**spec.secrets, **inherited_secrets})

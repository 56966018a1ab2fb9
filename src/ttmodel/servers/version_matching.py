"""Compares running servers with the version and the runtime that a target requests."""

from collections.abc import Sequence
from dataclasses import replace

from ttmodel.engine.servers import ServerInstance
from ttmodel.errors import Error, suppress_and_log
from ttmodel.manifest.reference import Reference
from ttmodel.packages.locator import PackageLocator
from ttmodel.packages.lookup import PackageLookup
from ttmodel.packages.runtime_options import DEFAULT_RUNTIME_OPTIONS, RuntimeOptions
from ttmodel.packages.runtime_selection import RuntimeSelector
from ttmodel.packages.targets import NameTarget, StagedTarget, Target
from ttmodel.servers.versions import ServerVersions

MIN_COMMIT_PREFIX_LENGTH = 7


class VersionMatcher:
    """Decides whether a running server is the one that a target, `--image` and `--runtime` describe."""

    def __init__(
        self,
        *,
        lookup: PackageLookup,
        locator: PackageLocator,
        runtime_selector: RuntimeSelector,
        versions: ServerVersions,
    ) -> None:
        self._lookup = lookup
        self._locator = locator
        self._runtime_selector = runtime_selector
        self._versions = versions

    def filter_by_version(self, servers: Sequence[ServerInstance], target: Target) -> list[ServerInstance]:
        """Return the `servers` that run the revision or the staged directory that `target` names, if it names one.

        A commit or digest that a server records needs no network. Any other revision is resolved as `serve` does.
        """
        if not servers:
            return []
        if isinstance(target, StagedTarget):
            staged_version = self._locator.locate(target).version
            return [server for server in servers if server.runs_version(staged_version)]
        revision = self._lookup.get_reference(target, sorted({server.package_id for server in servers})).revision
        if not revision:
            return list(servers)
        if len(revision) >= MIN_COMMIT_PREFIX_LENGTH:
            matches = [server for server in servers if server.revision and server.revision.startswith(revision)]
            if matches:
                return matches
        version = self._locator.locate(target).version
        return [
            server
            for server in servers
            if server.runs_version(version) or (server.revision and server.revision == version.revision)
        ]

    def has_runtime(self, server: ServerInstance, target: Target | None, runtime: RuntimeOptions) -> bool:
        """Return whether `server` has the image and runtime of `runtime`, and the quantisation of `target`."""
        if isinstance(target, NameTarget):
            runtime = replace(runtime, quantisation=target.reference.quantisation)
        if runtime == DEFAULT_RUNTIME_OPTIONS:
            return True
        with suppress_and_log(Error):
            return self._runtime_selector.is_satisfied(runtime, self._versions.get_version(server))
        return False

    def find_installed_target(self, model: str | None) -> NameTarget | None:
        """Return `model` as a target if it names an installed package."""
        if model and any(map(Reference(model).matches_id, self._versions.list_installed_ids() or ())):
            return NameTarget.from_reference(Reference(model))
        return None

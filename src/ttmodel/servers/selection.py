"""Selects the user's servers that a command's arguments refer to."""

from collections.abc import Sequence
from pathlib import Path

from ttmodel.engine.servers import ServerInstance, ServerRepository
from ttmodel.errors import ServerStateError, UsageError
from ttmodel.manifest.reference import Reference
from ttmodel.servers.versions import ServerVersions
from ttmodel.storage import LocalStorage
from ttmodel.utils.formatting import format_list
lazy from ttmodel.packages.lookup import PackageLookup
lazy from ttmodel.packages.targets import Target


class ServerSelector:
    """Interprets the target, `--profile` and `--name` of the commands that act on existing servers."""

    def __init__(
        self, *, repository: ServerRepository, versions: ServerVersions, storage: LocalStorage, lookup: PackageLookup
    ) -> None:
        self._repository = repository
        self._versions = versions
        self._storage = storage
        self._lookup = lookup

    def select(self, target: Target | None, profile: str | None, name: str | None) -> list[ServerInstance]:
        """Return the user's servers of `target` that have `profile` and `name`, oldest first.

        Without a target, the package is this home's only one with an active server, or else with any server. A profile
        without a name selects the unnamed server of that profile, if there is one.
        """
        servers = self._repository.list_user_servers()
        if target is None:
            servers = self.filter_by_home(servers)
            if not servers:
                return []
            package_id = _get_only_package_id(servers)
        else:
            package_id = self._get_package_id(target, servers)
        servers = [server for server in servers if server.package_id.lower() == package_id.lower()]
        if profile is not None:
            profile = self._resolve_profile(package_id, profile, servers)
            servers = [server for server in servers if server.profile == profile]
        named_servers = [server for server in servers if server.instance_name == (name or None)]
        if name or (profile and named_servers):
            return named_servers
        return servers

    def filter_by_home(self, servers: Sequence[ServerInstance]) -> list[ServerInstance]:
        """Return the `servers` that belong to the current home."""
        return filter_by_store(servers, self._storage.layout.root, self._versions.list_installed_ids() or ())

    def _get_package_id(self, target: Target, servers: Sequence[ServerInstance]) -> str:
        installed_ids = self._versions.list_installed_ids()
        package_ids = [*(server.package_id for server in servers), *(installed_ids or ())]
        id_by_lowercase = {package_id.lower(): package_id for package_id in package_ids}
        is_stack_name = any(server.stack_name == target.text for server in servers)
        if is_stack_name and not any(map(Reference(target.text).matches_id, id_by_lowercase)):
            fix = f"`tt-model up` changes it, and `tt-model down {target.text}` stops it."
            raise ServerStateError(f"{target.text} is a stack, and not a package", fix)
        package_id = self._lookup.get_reference(target, sorted(id_by_lowercase.values())).name
        if package_id.lower() not in id_by_lowercase and installed_ids is not None:
            raise self._lookup.create_not_installed_error(package_id)
        return package_id

    def _resolve_profile(self, package_id: str, profile: str, servers: Sequence[ServerInstance]) -> str:
        """Return the name of `profile`, which may be a hardware label."""
        if not profile or any(server.profile == profile for server in servers):
            return profile
        installed = self._versions.find_installed(package_id)
        return installed.current.manifest.get_profile(profile).name if installed else profile


def filter_by_store(
    servers: Sequence[ServerInstance], store_root: Path, installed_ids: Sequence[str]
) -> list[ServerInstance]:
    """Return the `servers` that use a package or a directory of one store. A user may have several homes."""
    return [
        server
        for server in servers
        if server.package_id in installed_ids
        or server.find_compile_cache_directory(store_root)
        or any(mount.is_relative_to(store_root) for mount in server.container.mounts)
    ]


def _get_only_package_id(servers: Sequence[ServerInstance]) -> str:
    candidates = [server for server in servers if server.is_active] or servers
    package_ids = sorted({server.package_id for server in candidates})
    if len(package_ids) > 1:
        raise UsageError(f"Several packages have servers: {format_list(package_ids)}", "Specify one as ORG/NAME.")
    return package_ids[0]

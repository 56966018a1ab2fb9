"""Selects the packages that `rm` removes, and removes their stopped servers."""

from collections.abc import Sequence

from ttmodel.errors import ConflictError, Error, NotInstalledError, suppress_and_log
from ttmodel.manifest.reference import Reference
from ttmodel.packages.lookup import PackageLookup, check_revision
from ttmodel.store.persistent_data import list_persistent_data
from ttmodel.store.server_locks import get_restart_lock_path
from ttmodel.utils.locking import is_locked
lazy from ttmodel.engine.servers import ServerInstance, ServerRepository
lazy from ttmodel.packages.protocols import CommandHints, ServerControl
lazy from ttmodel.packages.targets import Target
lazy from ttmodel.storage import LocalStorage


class RemovalSelector:
    """Maps the target of `rm` to package ids. It also knows packages of which only leftovers remain."""

    def __init__(self, *, storage: LocalStorage, lookup: PackageLookup) -> None:
        self._storage = storage
        self._lookup = lookup

    def select_all(self, *, previous_only: bool) -> list[str]:
        """Return the ids for `rm --all`, or for `rm --all --previous`."""
        if previous_only:
            return self._storage.index.list_ids_with_previous()
        return self._list_removable_ids()

    def select_one(self, target: Target | None, *, previous_only: bool) -> str:
        """Return the id of `target`. A revision in `target` must be that of the version that would be removed."""
        reference = self._get_known_reference(target)
        if previous_only:
            self._check_previous_version(reference)
            return reference.name
        installed = self._storage.index.get_if_valid(reference.name)
        if installed:
            check_revision(reference, installed.current)
        return reference.name

    def _check_previous_version(self, reference: Reference) -> None:
        index = self._storage.index
        package_id = reference.name
        installed = index.get(package_id)
        if not installed or package_id not in index.list_ids_with_previous():
            raise NotInstalledError(
                f"{package_id} has no previous version on this machine",
                f"`tt-model df` shows where the space is, and `tt-model rm {package_id}` removes the whole package.",
            )
        if not installed.previous:
            return  # Its record is corrupt, or its removal was interrupted.
        try:
            check_revision(reference, installed.previous)
        except Error:
            previous_reference = Reference(package_id, installed.previous.revision)
            raise NotInstalledError(
                f"{reference} is not the previous version; {previous_reference} is", f"Name just {package_id}."
            ) from None

    def _get_known_reference(self, target: Target | None) -> Reference:
        listed_ids = self._list_visible_ids()
        known_ids = self._list_removable_ids()
        with suppress_and_log(Error):  # The leftovers of a removed package must not make a name ambiguous.
            if self._lookup.get_reference(target, listed_ids).name in listed_ids:
                known_ids = listed_ids
        reference = self._lookup.get_reference(target, known_ids)
        if reference.name not in known_ids:
            raise self._lookup.create_not_installed_error(reference.name)
        return reference

    def _list_removable_ids(self) -> list[str]:
        """Return the ids that `list` shows, and those of packages with an unfinished removal or with kept data."""
        data_ids = [data.package for data in list_persistent_data(self._storage.layout)]
        recorded_ids = [version.id for _, version in self._storage.index.iter_records()]
        return _deduplicate_ids([*data_ids, *recorded_ids, *self._list_visible_ids()])

    def _list_visible_ids(self) -> list[str]:
        index = self._storage.index
        unfinished_ids = [version.id for version in index.list_unfinished_pulls()]
        return _deduplicate_ids([*unfinished_ids, *index.list_ids()])


class StoppedServerRemover:
    """Removes the user's servers of packages that are being uninstalled, provided that none is in use."""

    def __init__(
        self, *, storage: LocalStorage, servers: ServerRepository, hints: CommandHints, server_control: ServerControl
    ) -> None:
        self._storage = storage
        self._servers = servers
        self._hints = hints
        self._server_control = server_control

    def list_removable(self, package_ids: Sequence[str]) -> list[ServerInstance]:
        """Return the user's servers of `package_ids`. Raises if one is running, restarting or part of a stack."""
        lowercase_ids = {package_id.lower() for package_id in package_ids}
        servers = [server for server in self._servers.list_user_servers() if server.package_id.lower() in lowercase_ids]
        for server in servers:
            server.check_not_in_stack()
            if is_locked(get_restart_lock_path(self._storage.layout, server.package_id, server.instance_name)):
                raise ConflictError(
                    f"The server of {server.package_id} is being restarted",
                    "Wait for that command to end, or interrupt it.",
                )
        for server in servers:
            if server.is_active:
                raise ConflictError(
                    f"{server.package_id} is being served", f"Stop it first: {self._hints.format_stop_command(server)}"
                )
        return servers

    def remove(self, servers: Sequence[ServerInstance]) -> None:
        """Remove `servers`, and the containers that killed commands have left, which may use the same images."""
        self._server_control.remove_abandoned_containers()
        for server in servers:
            self._server_control.stop(server, remove=True)


def _deduplicate_ids(package_ids: Sequence[str]) -> list[str]:
    """Return the sorted ids. Of two that differ only in case, the later one is kept."""
    return sorted({package_id.lower(): package_id for package_id in package_ids}.values())

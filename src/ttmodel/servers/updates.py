"""Installs the version that `restart` has started, but only once its server has been ready."""

from collections.abc import Callable

from ttmodel.errors import Error, suppress_and_log
from ttmodel.manifest.version import PackageVersion
from ttmodel.storage import LocalStorage
from ttmodel.store.pending_updates import PendingUpdate, PendingUpdateStore
from ttmodel.store.server_locks import get_restart_lock_path
from ttmodel.utils.locking import is_locked
lazy from ttmodel.engine.servers import ServerInstance, ServerRepository
lazy from ttmodel.packages.installer import Installer
lazy from ttmodel.packages.local_package import LocalPackage
lazy from ttmodel.servers.readiness import ReadinessChecker


class UpdateActivator:
    """Defers the activation of a version until its server has been ready.

    After --detach or an interrupt, `restart` is gone by then, so the next command that sees the server does it.
    Without a pending update it calls no `get_` function, so `list` neither imports nor needs the engine.
    """

    def __init__(
        self,
        *,
        storage: LocalStorage,
        get_repository: Callable[[], ServerRepository],
        get_readiness: Callable[[], ReadinessChecker],
        get_installer: Callable[[], Installer],
    ) -> None:
        self._storage = storage
        self._get_repository = get_repository
        self._get_readiness = get_readiness
        self._get_installer = get_installer

    def defer(self, old_server: ServerInstance, version: PackageVersion) -> None:
        """Record that `version`, which the caller has leased, is installed once it has replaced `old_server`."""
        for path, recorded_version in self._storage.index.iter_records():
            if recorded_version == version:
                installed_version = self._identify_installed_version(version.id)
                update = PendingUpdate(
                    old_server.id, version.id, old_server.instance_name, path.name, installed_version
                )
                self._store.write(update)
                return

    def cancel(self, old_server: ServerInstance) -> None:
        """Forget the update that was deferred for the replacement of `old_server`."""
        self._store.remove(old_server.id)

    def activate(self, package: LocalPackage, old_server: ServerInstance) -> None:
        """Install `package`, whose server has replaced `old_server` and is ready."""
        self._get_installer().activate(package)
        self.cancel(old_server)

    def is_pending(self, server: ServerInstance, version: PackageVersion) -> bool:
        """Return whether `server` runs an update of the installed `version` that is not activated yet."""
        update = self._read_update(server)
        return update is not None and update.installed_version == _identify_version(version)

    def activate_if_ready(self, server: ServerInstance) -> None:
        """Install the pending update of `server` if it has one, and is or ever was ready.

        If this fails, or a pull of the package is running, the update stays pending.
        """
        with suppress_and_log(Error, OSError):
            update = self._read_update(server)
            if not update or is_locked(self._storage.layout.get_lock_path(update.package_id.lower())):
                return
            readiness = self._get_readiness()
            if readiness.is_ready(server) or readiness.was_ever_ready(server):
                self._apply_update(update, server)

    def activate_ready_updates(self) -> None:
        """Install each pending update whose server has been ready, and forget those that have no server."""
        for update in self._store.list_updates():
            with suppress_and_log(Error, OSError):
                lock_path = get_restart_lock_path(self._storage.layout, update.package_id, update.instance_name)
                is_restarting = is_locked(lock_path)
                servers = self._get_repository().list_user_servers(package_id=update.package_id)
                successors = [server for server in servers if server.replaced_id == update.replaced_id]
                for server in successors:
                    self.activate_if_ready(server)
                if not successors and not is_restarting:
                    self._store.remove(update.replaced_id)

    @property
    def _store(self) -> PendingUpdateStore:
        return PendingUpdateStore(self._storage.layout)

    def _read_update(self, server: ServerInstance) -> PendingUpdate | None:
        if server.is_user_server and server.replaced_id:
            return self._store.read(server.replaced_id)
        return None

    def _apply_update(self, update: PendingUpdate, server: ServerInstance) -> None:
        """The update is dropped if the user has installed another version since, or if `server` runs another."""
        if update.installed_version == self._identify_installed_version(update.package_id):
            for path, version in self._storage.index.iter_records():
                if path.name == update.version_record and server.runs_version(version):
                    self._get_installer().activate(LocalPackage(version, _get_image_id(server)))
                    break
        self._store.remove(update.replaced_id)

    def _identify_installed_version(self, package_id: str) -> str | None:
        installed = self._storage.index.get_if_valid(package_id)
        return _identify_version(installed.current) if installed else None


def _identify_version(version: PackageVersion) -> str:
    return f"{version.content}@{version.revision}"


def _get_image_id(server: ServerInstance) -> str:
    """Podman omits the algorithm from the image id of a container."""
    return "sha256:" + server.container.image.removeprefix("sha256:")

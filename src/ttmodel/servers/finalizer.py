"""Records that a server has become ready. This is a part of `ServerManager`."""

from ttmodel.engine import containers
from ttmodel.engine.client import ContainerEngine
from ttmodel.engine.servers import ServerInstance, ServerRepository
from ttmodel.errors import Error, suppress_and_log
from ttmodel.servers.readiness import ReadinessChecker
from ttmodel.servers.records import find_compile_cache, get_server_records
from ttmodel.servers.updates import UpdateActivator
from ttmodel.storage import LocalStorage


class StartupFinalizer:
    """Marks the compile cache of a ready server as warm, and removes the servers that it replaces."""

    def __init__(
        self,
        *,
        engine: ContainerEngine,
        repository: ServerRepository,
        readiness: ReadinessChecker,
        updates: UpdateActivator,
        storage: LocalStorage,
    ) -> None:
        self._engine = engine
        self._repository = repository
        self._readiness = readiness
        self._updates = updates
        self._storage = storage

    def finalize(self, server: ServerInstance) -> None:
        """Record that `server` is ready, and install its pending update. A failure to write is ignored."""
        if not self._readiness.is_recorded_ready(server):
            self._record_readiness(server)
        self._updates.activate_if_ready(server)

    def finalize_if_ready(self, server: ServerInstance) -> bool:
        """Return whether `server` is ready, and finalize its startup if it is."""
        is_ready = self._readiness.is_ready(server)
        if is_ready:
            self.finalize(server)
        return is_ready

    def finalize_before_stop(self, server: ServerInstance) -> None:
        """Record what only the container of `server` shows, before it is stopped or removed."""
        self.update_cache_state(server)
        self._updates.activate_if_ready(server)

    def update_cache_state(self, server: ServerInstance) -> None:
        """Mark the compile cache as warm if `server` is ready, or has exited and its log shows that it was ready.

        It installs no update, so the caller may hold the locks of the store.
        """
        cache = find_compile_cache(self._storage.layout, server)
        if not cache or server.profile in cache.profiles:
            return
        if server.state == "exited":
            # The cache may have been removed and created again since.
            is_same_cache = cache.metadata.get("last_used", 0) >= server.container.created
            if is_same_cache and self._readiness.was_ready(server):
                self._record_readiness(server)
        elif not self._readiness.is_recorded_ready(server) and self._readiness.is_ready(server):
            self._record_readiness(server)

    def _record_readiness(self, server: ServerInstance) -> None:
        """From now on the settings of `server` are the remembered ones, so the servers that it replaces are removed."""
        layout = self._storage.layout
        cache = find_compile_cache(layout, server)
        if not server.is_user_server or not cache:
            return
        container = server.container
        records = get_server_records(layout, server)
        with suppress_and_log(Error, OSError):
            cache.mark_warm(server.profile, f"{server.id[:12]} {container.started:.0f}")
            records.mark_ready(server.id, container.started, container.restarts)
        with suppress_and_log(Error, OSError):
            for predecessor in reversed(self._repository.list_predecessors(server)):
                containers.remove_container(self._engine, predecessor.id)
                if predecessor.canonical_name != server.canonical_name:
                    get_server_records(layout, predecessor).remove()

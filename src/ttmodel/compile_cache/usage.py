"""The servers that use, or have used, a compile cache."""

import time
from collections.abc import Callable

lazy from ttmodel.engine.servers import ServerInstance, ServerRepository
lazy from ttmodel.storage import LocalStorage
lazy from ttmodel.store.caches import CompileCache

STOP_REMOVAL_SECONDS = 1
"""`stop` removes a container within this time after its exit."""


class CacheUsageTracker:
    """Relates compile caches to containers."""

    def __init__(
        self,
        *,
        storage: LocalStorage,
        servers: ServerRepository,
        update_cache_state: Callable[[ServerInstance], None],
    ) -> None:
        """`update_cache_state` marks a server's cache as warm if the server is ready, or was before it exited."""
        self._storage = storage
        self._servers = servers
        self._update_cache_state = update_cache_state

    def update_warm_state(self, package_id: str) -> None:
        """Record the successful startups that no command has waited for, as after `serve --detach`."""
        for server in self._servers.list_user_servers(package_id=package_id, cached=True):
            self._update_cache_state(server)

    def is_mounted(self, *caches: CompileCache) -> bool:
        """Return whether a running container mounts one of `caches`."""
        return self._servers.is_mounted(*(cache.directory for cache in caches))

    def clear_if_unused(self, cache: CompileCache) -> bool:
        """Make `cache` cold unless a running container mounts it, and return whether it was cleared."""
        with self._storage.index.lock():
            if self.is_mounted(cache):
                return False
            cache.clear()
        return True

    def list_live_users(self, cache: CompileCache) -> list[ServerInstance]:
        """Return the running servers that were started with `cache`."""
        return [server for server in self._servers.list_live() if self._uses_cache(server, cache)]

    def has_failed_startup(self, package_id: str, cache: CompileCache) -> bool:
        """Return whether a server has failed to start from the published `cache`, and none has succeeded.

        After `serve --detach`, the only evidence is an exited container. `stop` would have removed it.
        """
        package_servers = self._servers.list_user_servers(package_id=package_id, cached=True)
        servers = [server for server in package_servers if self._uses_cache(server, cache)]
        for server in servers:
            self._update_cache_state(server)
        fetch_time = cache.metadata.get("fetched", 0)
        has_exited = any(not server.is_active and server.container.started > fetch_time for server in servers)
        return cache.is_unverified and bool(has_exited or cache.metadata.get("failed"))

    def was_stopped(self, server: ServerInstance) -> bool:
        """Return whether `server` exited because of `stop`, which keeps a killed container until its reset ends."""
        time.sleep(STOP_REMOVAL_SECONDS)
        current_state = self._servers.find(server.id)
        if not current_state:
            return True
        return bool(self._servers.list_resets(current_state.name))

    def _uses_cache(self, server: ServerInstance, cache: CompileCache) -> bool:
        return server.find_compile_cache_directory(self._storage.layout.root) == cache.directory

"""Finds the user's stacks, and serializes the commands that change one."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path

from ttmodel.store.stacks import StackStateStore
from ttmodel.utils.locking import acquire_lock
lazy from ttmodel.engine.servers import ServerInstance, ServerRepository
lazy from ttmodel.events import Reporter
lazy from ttmodel.storage import LocalStorage


class StackRepository:
    """Locates the state directories of the user's stacks."""

    def __init__(self, *, storage: LocalStorage, servers: ServerRepository, reporter: Reporter) -> None:
        self._storage = storage
        self._servers = servers
        self._reporter = reporter

    def get_store(self, stack_name: str) -> StackStateStore:
        """Return the state store of `stack_name` in this home. Its directory need not exist."""
        return StackStateStore.from_name(self._storage.layout, stack_name)

    def list_stacks(self, user_servers: Sequence[ServerInstance] | None = None) -> dict[str, StackStateStore]:
        """Return the stacks that are up, by name. Pass `user_servers` if they have been listed already.

        A stack belongs to its user, so the result includes those that were started from another home.
        """
        if user_servers is None:
            user_servers = self._servers.list_user_servers(cached=True)
        stores = {}
        for server in user_servers:
            if server.stack:
                store = StackStateStore(Path(server.stack.directory))
                if store.name == server.stack.name:
                    stores[store.name] = store
        for store in StackStateStore.list_all(self._storage.layout):
            stores[store.name] = store
        return stores

    def lock_stack(self, stack_name: str) -> AbstractContextManager[None]:
        """Acquire the lock that excludes every other `up` and `down` of `stack_name` on this machine."""
        layout = self._storage.layout
        lock_path = layout.get_lock_path(f"stack {layout.machine_directory.name} {stack_name}")
        message = f"Waiting for another `up` or `down` of the stack {stack_name}"
        return acquire_lock(lock_path, lambda: self._reporter.info(message))

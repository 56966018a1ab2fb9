"""`logs`: reads the log of a gateway, of a stack's replica or of a standalone server."""

import os
import time
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ttmodel.errors import suppress_and_log
from ttmodel.store.stacks import StackStateStore
lazy from ttmodel.engine.servers import ServerInstance, ServerRepository
lazy from ttmodel.packages.lookup import PackageLookup
lazy from ttmodel.packages.targets import Target
lazy from ttmodel.servers.logs import LogReader, create_no_log_error, filter_replicas
lazy from ttmodel.servers.selection import ServerSelector
lazy from ttmodel.storage import LocalStorage

GATEWAY_PROFILE = "gateway"
"""The profile that `ps` shows for a gateway, and that `logs` accepts for it."""
POLL_INTERVAL_SECONDS = 0.2


@dataclass(frozen=True)
class LogOptions:
    """The command-line options of `logs`."""

    profile: str | None = None
    name: str | None = None
    follow: bool = False
    tail: int | None = None
    previous: bool = False


class GatewayLog:
    """A reader of the log file that a stack's gateway writes and rotates."""

    def __init__(self, store: StackStateStore) -> None:
        self._store = store
        self._offset = 0

    def read_lines(self, *, follow: bool, tail: int | None) -> Iterator[str]:
        """Yield the last `tail` lines. With `follow`, also yield new lines until the stack is taken down."""
        yield from deque(self.read_new_lines(), tail)
        while follow and self._store.state_file.exists():
            time.sleep(POLL_INTERVAL_SECONDS)
            yield from self.read_new_lines()

    def read_new_lines(self) -> Iterator[str]:
        """Yield the complete lines that were written since the last call."""
        with suppress_and_log(FileNotFoundError), self._store.gateway_log.open("rb") as file:
            if file.seek(0, os.SEEK_END) < self._offset:  # The file has been rotated.
                self._offset = 0
            file.seek(self._offset)
            for line in file:
                if not line.endswith(b"\n"):
                    return
                self._offset += len(line)
                yield line[:-1].decode(errors="replace")


class LogSelector:
    """Chooses the log that the arguments of `logs` refer to."""

    def __init__(
        self,
        *,
        servers: ServerRepository,
        selector: ServerSelector,
        lookup: PackageLookup,
        log_reader: LogReader,
        storage: LocalStorage,
    ) -> None:
        self._servers = servers
        self._selector = selector
        self._lookup = lookup
        self._log_reader = log_reader
        self._storage = storage

    def find_stack(self, stack_name: str | None) -> StackStateStore | None:
        """Return this home's stack `stack_name`, if it is up. Its name need not be a valid package name."""
        for store in StackStateStore.list_all(self._storage.layout):
            if store.name == stack_name:
                return store
        return None

    def read_stack_log(self, store: StackStateStore, options: LogOptions) -> Iterator[str]:
        """Yield the log of a stack's gateway, or that of the replica which `options` selects by name or profile."""
        if not options.name and options.profile in (None, GATEWAY_PROFILE):
            return GatewayLog(store).read_lines(follow=options.follow, tail=options.tail)
        replicas = self._servers.list_user_servers(stack_name=store.name)
        return self._read_log(filter_replicas(replicas, options.profile, options.name), store.name, options)

    def read_server_log(self, target: Target | None, options: LogOptions) -> Iterator[str]:
        """Yield the log of the user's server of `target`."""
        target = self._lookup.get_recipe_package(target)
        candidates = self._selector.select(target, options.profile, options.name)
        return self._read_log(candidates, target.text if target else None, options)

    def _read_log(
        self, candidates: Sequence[ServerInstance], target_text: str | None, options: LogOptions
    ) -> Iterator[str]:
        if not candidates:
            raise create_no_log_error(target_text, options.profile, options.name)
        return self._log_reader.read_lines(
            candidates, follow=options.follow, tail=options.tail, previous=options.previous
        )

"""The routing table: the replicas of each model, and their requests in flight."""

import threading
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Replica:
    """One server that requests for a model can be routed to."""

    name: str
    url: str
    ready: bool
    model_names: tuple[str, ...]
    """The server's names for its model. They are kept while it is down."""
    api_key: str | None = field(repr=False)
    """The key that the server requires."""
    is_running: Callable[[], bool]
    """Called before each attempt, because any process can bind the port of a server that has exited."""

    def is_available(self) -> bool:
        """Return whether the replica can accept a request now."""
        return self.ready and self.is_running()

    def get_model_name(self, requested: str) -> str:
        """Return a name that this server accepts for the `requested` model."""
        if requested in self.model_names or not self.model_names:
            return requested
        return self.model_names[0]


ReplicasByModel = Mapping[str, Sequence[Replica]]


class RoutingTable:
    """A thread-safe routing table and load balancer. `on_update` receives each new table before any request."""

    def __init__(self, on_update: Callable[[ReplicasByModel], None] = lambda table: None) -> None:
        self._on_update = on_update
        self._lock = threading.Lock()
        self._table: ReplicasByModel = {}
        self._model_by_alias: dict[str, str] = {}
        self._in_flight: Counter[str] = Counter()
        self._last_used: dict[str, int] = {}
        self._sequence_number = 0

    def update(self, models: ReplicasByModel) -> None:
        """Replace the table. A removed replica gets no new request, but its requests in flight are still counted."""
        table = {model: tuple(replicas) for model, replicas in models.items()}
        names = [replica.name for replicas in table.values() for replica in replicas]
        with self._lock:
            self._on_update(table)
            self._table = table
            self._model_by_alias = _build_alias_map(table)
            self._last_used = {name: self._last_used.get(name, 0) for name in names}

    def count_in_flight(self, replica_name: str) -> int:
        """Return the number of requests in flight on the replica `replica_name`."""
        with self._lock:
            return self._in_flight[replica_name]

    def list_models(self) -> list[str]:
        """Return the names of the models in the table."""
        return list(self._table)

    def resolve(self, name: str) -> str | None:
        """Return the model that the name or alias `name` refers to, or None if it is unknown or ambiguous."""
        return self._model_by_alias.get(name)

    def acquire(self, model: str, excluded_names: Collection[str] = ()) -> Replica | None:
        """Return the available replica of `model` with the fewest requests in flight, and count one more for it.

        A tie goes to the least recently used replica. Replicas whose names are in `excluded_names` are skipped.
        """
        while True:
            table = self._table
            # `is_running` is the caller's code and may take the caller's locks, so it runs outside `_lock`.
            available = [
                replica
                for replica in table.get(model, ())
                if replica.name not in excluded_names and replica.is_available()
            ]
            with self._lock:
                if table is not self._table:
                    continue
                if not available:
                    return None
                replica = min(available, key=self._get_load)
                self._sequence_number += 1
                self._last_used[replica.name] = self._sequence_number
                self._in_flight[replica.name] += 1
                return replica

    def release(self, replica: Replica) -> None:
        """Record the end of a request that `acquire` counted for `replica`."""
        with self._lock:
            self._in_flight[replica.name] -= 1
            if not self._in_flight[replica.name]:
                del self._in_flight[replica.name]

    def _get_load(self, replica: Replica) -> tuple[int, int]:
        return self._in_flight[replica.name], self._last_used[replica.name]


def _build_alias_map(table: ReplicasByModel) -> dict[str, str]:
    """Map each model to itself, and each name that a server uses to its model unless several models share it."""
    aliases: set[tuple[str, str]] = set()
    for model, replicas in table.items():
        for replica in replicas:
            aliases.update((name, model) for name in replica.model_names)
    model_counts = Counter(name for name, _ in aliases)
    unique_aliases = {name: model for name, model in aliases if model_counts[name] == 1}
    return unique_aliases | {model: model for model in table}

"""The engine's list of containers, which costs one request, and a cache of the inspections that complete it."""

import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ttmodel.engine.client import ContainerEngine, EngineNotFoundError
from ttmodel.errors import suppress_and_log

MAX_LIST_RETRIES = 5
PODMAN_STATES = {"configured": "created", "initialized": "created", "stopped": "exited"}


@dataclass(frozen=True)
class ContainerSummary:
    """One entry of the engine's list of containers."""

    id: str
    names: tuple[str, ...]
    image_id: str
    state: str
    labels: Mapping[str, str]


def list_container_summaries(engine: ContainerEngine, **filters: str) -> list[ContainerSummary]:
    """Return the containers that match the engine's `filters`, in any state.

    Podman fails the whole request if a container is removed while it is being listed, so the request is retried.
    """
    for _ in range(MAX_LIST_RETRIES):
        with suppress_and_log(EngineNotFoundError):
            return _request_summaries(engine, filters)
    return _request_summaries(engine, filters)


def _request_summaries(engine: ContainerEngine, filters: dict[str, Any]) -> list[ContainerSummary]:
    with engine.translate_errors("list its containers"):
        documents = engine.api.containers(all=True, filters=filters)
    return [_decode_summary(document) for document in documents]


def _decode_summary(document: Mapping[str, Any]) -> ContainerSummary:
    all_labels = document.get("Labels") or {}
    return ContainerSummary(
        id=document["Id"],
        names=tuple(name.lstrip("/") for name in document.get("Names") or ()),
        image_id=document["ImageID"],
        state=PODMAN_STATES.get(document["State"], document["State"]),
        labels={name: value for name, value in all_labels.items() if value},
    )


class InspectionCache[Snapshot]:
    """Keeps the latest snapshot of each container, so that concurrent listings share their inspections.

    `inspect` returns the snapshot of a container id, or None. `is_current` says whether a snapshot matches a summary.
    """

    def __init__(
        self,
        *,
        inspect: Callable[[str], Snapshot | None],
        is_current: Callable[[Snapshot, ContainerSummary], bool],
    ) -> None:
        self._inspect = inspect
        self._is_current = is_current
        self._lock = threading.Lock()
        self._entries: dict[str, tuple[float, Snapshot | None]] = {}

    def get_snapshots(self, summaries: Sequence[ContainerSummary], list_time: float) -> list[Snapshot]:
        """Return the snapshots of `summaries`, which were requested at the monotonic time `list_time`."""
        with self._lock:
            snapshots = [self._get_snapshot(summary, list_time) for summary in summaries]
        return [snapshot for snapshot in snapshots if snapshot is not None]

    def remove_unlisted(self, summaries: Sequence[ContainerSummary], list_time: float) -> None:
        """Drop the snapshots of removed containers. `summaries` is the engine's whole list at `list_time`."""
        listed_ids = {summary.id for summary in summaries}
        with self._lock:
            for container_id, (inspection_time, _) in list(self._entries.items()):
                if container_id not in listed_ids and inspection_time < list_time:
                    del self._entries[container_id]

    def _get_snapshot(self, summary: ContainerSummary, list_time: float) -> Snapshot | None:
        if summary.id in self._entries:
            inspection_time, snapshot = self._entries[summary.id]
            if inspection_time > list_time:  # Another thread's inspection is more recent than `summary`.
                return snapshot
            if snapshot is not None and self._is_current(snapshot, summary):
                return snapshot
        inspection_time = time.monotonic()
        snapshot = self._inspect(summary.id)
        self._entries[summary.id] = (inspection_time, snapshot)
        return snapshot

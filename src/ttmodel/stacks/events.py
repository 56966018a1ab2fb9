"""Event transforms that keep concurrent pulls and startups apart in one display."""

import threading
from dataclasses import replace

from ttmodel.events import Event, MessageEvent, ProgressEvent, StepEvent


def add_replica_name(replica_name: str, event: Event) -> Event:
    """Prefix a step or a message with `replica_name`."""
    if isinstance(event, StepEvent):
        return replace(event, key=f"{replica_name} {event.key}", label=f"{replica_name}: {event.label}")
    if isinstance(event, MessageEvent):
        return replace(event, text=f"{replica_name}: {event.text}")
    return event


class ProgressAggregator:
    """Adds up the progress of several pulls."""

    def __init__(self) -> None:
        self._latest_by_package: dict[str | None, ProgressEvent] = {}
        self._lock = threading.Lock()

    def transform(self, event: Event) -> Event:
        """Replace a package's progress with the sum for all packages."""
        if not isinstance(event, ProgressEvent):
            return event
        with self._lock:
            self._latest_by_package[event.package] = event
            latest_events = self._latest_by_package.values()
            done = sum(progress.done for progress in latest_events)
            total = sum(progress.total for progress in latest_events)
        return ProgressEvent(done, total)

"""Progress for programs, such as the `tt` CLI: one JSON object per line.

`tt` draws one row at a time, and marks that row as done whenever another step starts or ends. So steps that
overlap are reported one after the other, and waiting_step starts only once.
"""

import json
import time
from dataclasses import asdict, replace

from ttmodel.cli.progress.plain import PlainDisplay
from ttmodel.events import ContainerStartedEvent, Event, LogEvent, MessageEvent, ProgressEvent, StepEvent

PROGRESS_INTERVAL_SECONDS = 0.2


class NdjsonDisplay(PlainDisplay):
    """Writes each event as a line of JSON, with one step open at a time."""

    def __init__(self) -> None:
        super().__init__()
        self._last_progress = 0.0
        self._row: StepEvent | None = None
        self._waiting: list[StepEvent] = []

    def show(self, event: Event) -> None:
        match event:
            case StepEvent():
                self._report_step(event)
            case ProgressEvent(done, total) if total and (
                done == total or time.monotonic() - self._last_progress > PROGRESS_INTERVAL_SECONDS
            ):
                self._last_progress = time.monotonic()
                self._emit("progress", package=event.package, done=done, total=total, unit="bytes")
            case ContainerStartedEvent(container, endpoint):
                self._emit("container", package=event.package, id=container, endpoint=endpoint)
            case MessageEvent(text, warning):
                self._emit("note", **asdict(event))
                if warning:  # `tt` shows no notes.
                    self._report_step(StepEvent("warning", "done", f"Warning: {text}", package=event.package))
            case LogEvent(text):
                self._emit("log", package=event.package, text=text)

    def close(self) -> None:
        """`tt` would show a step that was left open as successful."""
        super().close()
        if self._row:
            self._emit("step", **asdict(replace(self._row, state="fail", detail="")))
            self._row = None

    def _report_step(self, step: StepEvent) -> None:
        if self._row and (step.package, step.key) != (self._row.package, self._row.key):
            self._waiting.append(step)
        elif step.state == "start":
            if not self._row:
                self._row = step
                self._emit("step", **asdict(step))
        else:
            self._emit("step", **asdict(step))
            waiting = self._waiting
            self._row = None
            self._waiting = []
            for waiting_step in waiting:
                self._report_step(waiting_step)

    def _emit(self, event: str, **fields: object) -> None:
        self.write(json.dumps({"event": event, **fields}))

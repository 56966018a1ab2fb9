"""Progress as lines that are never redrawn, for pipes and CI logs."""

import sys
import threading
import time

from ttmodel.cli.output import apply_color, strip_escapes, style
from ttmodel.cli.progress.rate import TransferRate
from ttmodel.events import Event, LogEvent, MessageEvent, ProgressEvent, StepEvent
from ttmodel.utils.formatting import format_duration

FIRST_PROGRESS_SECONDS = 1
PROGRESS_INTERVAL_SECONDS = 10


class PlainDisplay:
    """Tracks the open steps, by package and key, and the rate. Subclasses change how they are shown."""

    def __init__(self) -> None:
        self.open_steps: dict[tuple[str | None, str], tuple[StepEvent, float]] = {}
        self.rate = TransferRate()
        self._is_closed = False
        self._lock = threading.RLock()
        self._next_progress_time: float | None = None

    def report(self, event: Event) -> None:
        if isinstance(event, LogEvent) and not (event.is_requested or style.verbose):
            return
        with self._lock:
            if not self._is_closed:
                self.show(event)

    def close(self) -> None:
        with self._lock:
            self._is_closed = True

    def show(self, event: Event) -> None:
        match event:
            case StepEvent(state="start"):
                _, start_time = self.open_steps.get((event.package, event.key), (event, time.monotonic()))
                self.open_steps[event.package, event.key] = event, start_time
                self.show_start(event)
            case StepEvent():
                self._show_end(event)
            case ProgressEvent():
                self.rate.add(event)
                self.show_progress()
            case MessageEvent(text, warning):
                self.write(
                    f"{apply_color('warning:', 'yellow')} {strip_escapes(text)}" if warning else strip_escapes(text)
                )
            case LogEvent(text):
                self.write(strip_escapes(text))

    def show_start(self, step: StepEvent) -> None:
        self.write(strip_escapes(f"{step.label}{f' ({step.detail})' if step.detail else ''}…"))

    def _show_end(self, step: StepEvent) -> None:
        _, start_time = self.open_steps.pop((step.package, step.key), (step, None))
        mark = apply_color("✓", "green") if step.state == "done" else apply_color("✗", "red")
        details = [strip_escapes(step.detail)]
        if start_time:
            details.append(format_duration(time.monotonic() - start_time))
        self.write(
            f"{mark} {strip_escapes(step.label)}  {apply_color(', '.join(filter(None, details)), 'dim')}".rstrip()
        )

    def show_progress(self) -> None:
        now = time.monotonic()
        self._next_progress_time = self._next_progress_time or now + FIRST_PROGRESS_SECONDS
        if now >= self._next_progress_time:
            self._next_progress_time = now + PROGRESS_INTERVAL_SECONDS
            self.write(f"  {self.rate}")

    def write(self, line: str) -> None:
        """Write `line` to stderr. A pull or a startup continues if the reader has closed it."""
        try:
            sys.stderr.write(line + "\n")
        except BrokenPipeError:  # `suppress_and_log` would log this, and --verbose would write that record here again.
            return

"""The one copy. A pull, a push, a save and a load differ only in their source and destination."""

import threading
import time
from collections.abc import Mapping
from contextlib import closing
from functools import partial

from ttmodel.events import EventHandler, ProgressEvent
from ttmodel.manifest.file import File
from ttmodel.transfer.protocols import Destination, Source
from ttmodel.transfer.transfer import Transfer
from ttmodel.utils.concurrency import POLL_INTERVAL_SECONDS, PriorityThreadPool

MAX_CONNECTIONS = 8
MAX_OPEN_FILES = 2 * MAX_CONNECTIONS


def copy_files[Result](files: Mapping[File, Source], destination: Destination[Result], report: EventHandler) -> Result:
    """Copy the `files` that `destination` lacks, verify them, and return the result of its commit."""
    missing_files = destination.find_missing(list(files))
    sources = {id(source): source for source in files.values()}.values()
    tracker = _ProgressTracker(sum(file.size for file in missing_files), report)
    cancelled = threading.Event()

    def write_file(file: File) -> None:
        destination.write(Transfer(file, files[file], report, partial(tracker.update, file), connections))
        tracker.update(file, file.size)

    with (
        closing(PriorityThreadPool(MAX_CONNECTIONS, cancelled)) as connections,
        closing(PriorityThreadPool(MAX_OPEN_FILES, cancelled)) as writers,
    ):
        if destination.sequential or any(source.sequential for source in sources):
            for file in missing_files:
                write_file(file)
        else:
            writers.wait([writers.submit(partial(write_file, file)) for file in missing_files])
    for source in sources:
        source.finish()
    return destination.commit()


class _ProgressTracker:
    """Sums the progress of all files, and reports it at most once in `POLL_INTERVAL_SECONDS`."""

    def __init__(self, total_bytes: int, report: EventHandler) -> None:
        self._total_bytes = total_bytes
        self._report = report
        self._positions: dict[File, int] = {}
        self._done_bytes = 0
        self._next_report_time = 0.0
        self._lock = threading.Lock()

    def update(self, file: File, position: int) -> None:
        position = min(position, file.size)
        with self._lock:
            change = position - self._positions.get(file, 0)
            self._positions[file] = position
            self._done_bytes += change
            is_complete = self._done_bytes == self._total_bytes
            if change and (is_complete or time.monotonic() >= self._next_report_time):
                self._next_report_time = time.monotonic() + POLL_INTERVAL_SECONDS
                self._report(ProgressEvent(self._done_bytes, self._total_bytes))

"""The transfer rate over the last few seconds, and the time that is left."""

import time
from collections import deque

from ttmodel.events import ProgressEvent
from ttmodel.utils.formatting import format_duration, format_size

WINDOW_SECONDS = 10


class TransferRate:
    """Computes the rate from recent progress events. Its `str` is the line that users see."""

    def __init__(self) -> None:
        self._samples: deque[tuple[float, int]] = deque()
        self.latest = ProgressEvent(0, 0)

    def add(self, progress: ProgressEvent) -> None:
        now = time.monotonic()
        self.latest = progress
        self._samples.append((now, progress.done))
        while len(self._samples) > 2 and now - self._samples[0][0] > WINDOW_SECONDS:
            self._samples.popleft()

    def __str__(self) -> str:
        start_time, first = self._samples[0]
        now, done = self._samples[-1]
        total = self.latest.total
        amount = f"{format_size(done)} of {format_size(total)}"
        if now - start_time < 0.3 or done <= first:
            return amount
        rate = (done - first) / (now - start_time)
        return f"{amount}, {format_size(rate)}/s, {format_duration((total - done) / rate)} left"

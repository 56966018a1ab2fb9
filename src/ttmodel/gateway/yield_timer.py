"""Keeps scans of large bodies from blocking the streams on the event loop."""

import asyncio
import time

_TIME_SLICE_SECONDS = 0.002


class YieldTimer:
    """Makes one scan yield to the event loop. All scans that share `lock` get one time slice per loop iteration."""

    def __init__(self, lock: asyncio.Lock) -> None:
        self._lock = lock
        self._slice_start_time = time.monotonic()

    async def pause_if_due(self) -> None:
        """Yield to the event loop if this scan has used up its time slice."""
        if time.monotonic() - self._slice_start_time > _TIME_SLICE_SECONDS:
            async with self._lock:
                await asyncio.sleep(0)
            self._slice_start_time = time.monotonic()

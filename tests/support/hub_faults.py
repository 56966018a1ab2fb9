"""Fault injection and rate limiting for the loopback Hub."""

import math
import threading
import time
from dataclasses import dataclass
from fnmatch import fnmatchcase

from support.repos import Blob

UNLIMITED = math.inf


@dataclass(frozen=True)
class Status:
    """Respond with the status `code` instead."""

    code: int
    retry_after: int | str | None = None
    headers: dict | None = None


@dataclass(frozen=True)
class BodyFault:
    """A fault at byte `at` of the file, in a response whose range contains it. The default is mid-response."""

    at: int | None = None


class BitFlip(BodyFault):
    """Invert one bit."""


class Truncate(BodyFault):
    """Close the connection before Content-Length bytes are sent."""


class Stall(BodyFault):
    """Send nothing more, and keep the connection open until the client closes it."""


@dataclass
class QueuedFault:
    """A fault in the queue. `trigger_count` lets a test prove that the fault happened."""

    target: Blob | str
    fault: Status | BodyFault
    times: float
    trigger_count: int = 0


class FaultQueue:
    """The queue of faults; a request takes the earliest one that matches it."""

    def __init__(self):
        self._queue = []
        self._lock = threading.Lock()

    def add(self, target, fault, times):
        queued = QueuedFault(target, fault, times)
        self._queue.append(queued)
        return queued

    def clear(self):
        with self._lock:
            self._queue.clear()

    def pop_matching(self, url, file, blob, span):
        """Return the fault for a response to `url` that carries the bytes `span` (of `file` and `blob`, if any)."""
        with self._lock:
            for queued in self._queue:
                is_target = _matches_target(queued.target, url, file, blob)
                if is_target and queued.trigger_count < queued.times and _can_apply_fault(queued.fault, span):
                    queued.trigger_count += 1
                    return queued.fault
        return None


def _matches_target(target, url, file, blob):
    if isinstance(target, Blob):
        return blob is not None and blob.sha256 == target.sha256
    if target.startswith("/"):
        return fnmatchcase(url, target)
    return file is not None and fnmatchcase(file, target)


def _can_apply_fault(fault, span):
    return isinstance(fault, Status) or (bool(span) if fault.at is None else fault.at in span)


class RateLimiter:
    """Limits a transfer to `rate` bytes per second; None is unlimited."""

    # A sender that woke late may catch up by this many seconds, or the mean rate would fall short.
    CATCH_UP = 0.02

    def __init__(self, rate):
        self.rate = rate
        self._available_at = time.monotonic()
        self._lock = threading.Lock()

    def reserve(self, size):
        """Reserve `size` bytes, and return the monotonic time at which they may be sent."""
        if self.rate is None:
            return 0.0
        with self._lock:
            self._available_at = max(self._available_at, time.monotonic() - self.CATCH_UP) + size / self.rate
            return self._available_at

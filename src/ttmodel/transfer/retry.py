"""Retries that are limited in number, and that the user can see."""

import re
import threading
import time
from collections.abc import Callable, Mapping
lazy from email.utils import parsedate_to_datetime

from ttmodel.errors import Error, RemoteUnavailableError, suppress_and_log
from ttmodel.events import EventHandler, MessageEvent
from ttmodel.utils.formatting import format_duration

INITIAL_RETRY_DELAY_SECONDS = 0.25
MAX_RETRY_DELAY_SECONDS = 600
FIX = "Check the network, HTTPS_PROXY and HF_ENDPOINT, then run the command again to resume."


class RetryableError(Exception):
    """A failure that may not happen again. `delay` is the number of seconds that the server asks to wait.

    With `final_error`, the failure is routine, such as an authentication challenge. It is then not reported, and
    `final_error` is raised if it keeps happening.
    """

    def __init__(
        self, reason: str, delay: float | None = None, final_error: Error | None = None, fix: str = FIX
    ) -> None:
        super().__init__(reason)
        self.delay = delay
        self.final_error = final_error
        self.fix = fix


class Retrier:
    """Allows `limit` consecutive retries of one operation, with exponential backoff."""

    def __init__(
        self,
        label: str,
        limit: int,
        report: EventHandler,
        cancelled: threading.Event | None = None,
        retry_enabled: bool = True,
    ) -> None:
        self._label = label
        self._limit = limit
        self._report = report
        self._cancelled = cancelled or threading.Event()
        self._retry_enabled = retry_enabled
        self._failure_count = 0

    def run[T](self, action: Callable[[], T]) -> T:
        """Return `action()`, and repeat it after each `RetryableError` while attempts are left."""
        while True:
            try:
                return action()
            except RetryableError as failure:
                self.wait_after_failure(failure)

    def reset(self) -> None:
        """Restore all attempts, after the operation has made progress."""
        self._failure_count = 0

    def wait_after_failure(self, failure: RetryableError) -> None:
        """Wait until the next attempt is due, or raise if no attempt is left."""
        self._failure_count += 1
        delay = failure.delay
        if delay is None:
            delay = INITIAL_RETRY_DELAY_SECONDS * 2 ** (self._failure_count - 1)
        if not (self._retry_enabled or failure.final_error):
            raise RemoteUnavailableError(f"{self._label}: {failure}", failure.fix)
        if delay > MAX_RETRY_DELAY_SECONDS:
            raise RemoteUnavailableError(
                f"{self._label}: {failure}, and asks for a pause of {format_duration(delay)}",
                "Run the command again after that time to resume.",
            )
        if self._failure_count > self._limit:
            if failure.final_error:
                raise failure.final_error
            raise RemoteUnavailableError(f"{self._label}: {failure}, in {self._failure_count} attempts", failure.fix)
        if not (failure.final_error or self._cancelled.is_set()):
            retry = f"retry {self._failure_count} of {self._limit} in {format_duration(delay)}"
            self._report(MessageEvent(f"{self._label}: {failure}; {retry}", warning=True))
        self._cancelled.wait(delay)


def parse_retry_delay(headers: Mapping[str, str]) -> float | None:
    """Return the seconds to wait according to the Hub's `RateLimit`, or to `Retry-After` as seconds or as a date."""
    exhausted_limit = re.search(r"\br=0\s*;\s*t=(\d{1,9})\b", headers.get("RateLimit", ""))
    if exhausted_limit:
        return float(exhausted_limit[1]) + 1  # The Hub rounds the time down.
    value = headers.get("Retry-After", "").strip()
    if not value:
        return None
    with suppress_and_log(ValueError, OverflowError):
        if value.isdecimal():
            return float(value)
        return max(0.0, parsedate_to_datetime(value).timestamp() - time.time())
    return None

"""Paces, reports and bounds the retries of a command that waits for devices, a port or a compile cache."""

import random
import time

from ttmodel.errors import ConflictError, DeviceBusyError, Error
from ttmodel.events import Reporter, StepEvent
from ttmodel.utils.formatting import format_duration

CONFLICT_GRACE_SECONDS = 5
"""Two commands that start at the same time conflict briefly, which must not use up a short `timeout`."""
CONFLICT_NOTICE_SECONDS = 10
MAX_CONFLICT_SECONDS = 300
"""Another command normally confirms or withdraws its reservation at once, but it may have been suspended."""
BUSY_POLL_SECONDS = 1
RETRY_DELAY_RANGE_SECONDS = (0.02, 0.2)
"""The delay is random, so that two commands that have conflicted do not retry at the same moment."""
_CONFLICT_DETAIL = "another tt-model command is reserving the same chips or port"


class ReservationConflictError(Exception):
    """Another command's reservation conflicts with this one. Its container will soon be started or removed."""


class WaitTimeoutError(DeviceBusyError):
    """A wait for chips or a port has timed out, so it must not be retried."""


class WaitTimer:
    """The waits of one attempt to reserve or start. Every pause raises once `timeout` seconds have passed.

    `busy_timeout` is how many seconds to wait for devices that are in use: 0 fails at once, and `math.inf` is --wait.
    """

    def __init__(self, *, reporter: Reporter, timeout: float | None = None, busy_timeout: float = 0) -> None:
        self._reporter = reporter
        self._timeout = timeout
        self._busy_timeout = busy_timeout
        self._start_time = time.monotonic()
        self._busy_seconds = 0
        self._conflict_start_time: float | None = None
        self._is_conflict_reported = False
        self._step: StepEvent | None = None

    def pause_after_conflict(self) -> None:
        """Sleep briefly after a conflict with a reservation that is not confirmed yet."""
        now = time.monotonic()
        if self._conflict_start_time is None:
            self._conflict_start_time = now
        conflict_seconds = now - self._conflict_start_time
        if conflict_seconds > CONFLICT_GRACE_SECONDS:
            self._check_timeout(_CONFLICT_DETAIL, WaitTimeoutError)
        if conflict_seconds > max(MAX_CONFLICT_SECONDS, self._busy_timeout):
            raise WaitTimeoutError(
                f"The server could not be started within {format_duration(conflict_seconds)}: {_CONFLICT_DETAIL}",
                "Let that command finish or end it, and try again.",
            )
        if conflict_seconds > CONFLICT_NOTICE_SECONDS and not self._is_conflict_reported:
            self._is_conflict_reported = True
            self._reporter.info(f"Waiting, because {_CONFLICT_DETAIL}")
        time.sleep(random.uniform(*RETRY_DELAY_RANGE_SECONDS))

    def pause_for_devices(self, error: DeviceBusyError) -> None:
        """Sleep after `error`, or raise it if the devices have been in use for longer than `busy_timeout`."""
        if isinstance(error, WaitTimeoutError):
            raise error
        if not error.is_confirmed:
            self.pause_after_conflict()
            return
        if not self._busy_timeout:
            raise error
        self._busy_seconds += BUSY_POLL_SECONDS
        if self._busy_seconds > self._busy_timeout:
            raise DeviceBusyError(error.cause, "Free the device, and try again.", error.evidence) from None
        detail = "; ".join(error.evidence)
        self._start_step("Wait for chips", detail)
        self._check_timeout(detail, WaitTimeoutError)
        time.sleep(BUSY_POLL_SECONDS)

    def pause_for_cache(self, writer_name: str) -> None:
        """Sleep while the container `writer_name` fills the compile cache."""
        detail = f"{writer_name} is filling it"
        self._start_step("Wait for the compile cache", detail)
        self.pause(detail)

    def pause(self, detail: str) -> None:
        """Sleep briefly while another command of the user makes progress, which `detail` describes."""
        self._check_timeout(detail, ConflictError)
        time.sleep(RETRY_DELAY_RANGE_SECONDS[1])

    def end_step(self) -> bool:
        """Report the end of the wait for chips or for the compile cache, and return whether there was one."""
        step = self._step
        if step is None:
            return False
        self._step = None
        self._reporter.emit(StepEvent("wait", "done", step.label))
        return True

    def _start_step(self, label: str, detail: str) -> None:
        self._conflict_start_time = None
        step = StepEvent("wait", "start", label, detail)
        if step != self._step:
            self._step = step
            self._reporter.emit(step)

    def _check_timeout(self, detail: str, error_type: type[Error]) -> None:
        if not self._timeout or time.monotonic() - self._start_time <= self._timeout:
            return
        if self._step:
            self._reporter.emit(StepEvent("wait", "fail", self._step.label))
        raise error_type(
            f"The server could not be started within {format_duration(self._timeout)}: {detail}",
            "Try again later, or use a longer --timeout.",
        )

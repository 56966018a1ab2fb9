"""The options of `bench` and `qualify`, and their validation."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ttmodel.errors import UsageError
from ttmodel.evaluation.defaults import BENCH_TIMEOUT_SECONDS, QUALIFY_TIMEOUT_SECONDS

MAX_VALUES = {"--isl": 10_000_000, "--osl": 1_000_000, "--users": 10_000, "--requests": 1_000_000}
MAX_TIMEOUT_SECONDS = 10**6
MAX_QUOTED_LENGTH = 40


@dataclass(frozen=True)
class BenchOptions:
    """The options of one sweep. An empty `isl`, `osl` or `users` selects the default values."""

    profile: str | None = None
    name: str | None = None
    base_url: str | None = None
    model: str | None = None
    isl: Sequence[int] = ()
    osl: Sequence[int] = ()
    users: Sequence[int] = ()
    requests: int | None = None
    repeat: int = 1
    timeout: float = BENCH_TIMEOUT_SECONDS
    baseline_path: Path | None = None
    """The result to compare with, from `--compare`."""
    output_directory: Path | None = None

    def check(self) -> None:
        """Raise `UsageError` if a number is out of range."""
        for flag, values in (("--isl", self.isl), ("--osl", self.osl), ("--users", self.users)):
            if isinstance(values, str) or not isinstance(values, Sequence):
                raise UsageError(f"{flag}: {values!r} is not a list of numbers", "Write it like [8, 1024].")
            for value in values:
                if not _is_positive_integer(value) or value > MAX_VALUES[flag]:
                    raise create_range_error(flag, repr(value))
        _check_count("--repeat", self.repeat)
        _check_timeout(self.timeout)
        if self.requests is not None:
            _check_count("--requests", self.requests)
            max_users = max(self.users, default=0)
            if self.requests < max_users:
                raise UsageError(
                    f"--requests {self.requests} is too few for {max_users} users", "Use at least one per user."
                )


@dataclass(frozen=True)
class QualifyOptions:
    """The options of one qualification."""

    profile: str | None = None
    name: str | None = None
    output_directory: Path | None = None
    scores_path: Path | None = None
    max_tokens: int | None = None
    timeout: float = QUALIFY_TIMEOUT_SECONDS

    def check(self) -> None:
        """Raise `UsageError` if a number is out of range."""
        _check_timeout(self.timeout)
        if self.max_tokens is not None:
            _check_count("--max-tokens", self.max_tokens)


def create_range_error(flag: str, text: str) -> UsageError:
    """Return the error for the item `text` in the list of `flag`, which is `--isl`, `--osl` or `--users`."""
    return UsageError(
        f"{flag}: `{text[:MAX_QUOTED_LENGTH]}` is not a number from 1 to {MAX_VALUES[flag]}",
        f"Write it like {flag} 8,1024.",
    )


def _is_positive_integer(value: object) -> bool:
    return isinstance(value, int) and not isinstance(value, bool) and value > 0


def _check_count(flag: str, value: int) -> None:
    if not _is_positive_integer(value):
        raise UsageError(f"{flag} must be a positive integer, not {value!r}", f"Correct or omit {flag}.")
    if flag in MAX_VALUES and value > MAX_VALUES[flag]:
        raise UsageError(f"{flag} must be at most {MAX_VALUES[flag]}, not {value}", f"Correct or omit {flag}.")


def _check_timeout(timeout: float) -> None:
    if not isinstance(timeout, int | float) or not 1 <= timeout <= MAX_TIMEOUT_SECONDS:
        raise UsageError(
            f"--timeout must be from 1 to {MAX_TIMEOUT_SECONDS} seconds, not {timeout!r}", "Correct or omit --timeout."
        )

"""Checks the timestamps that another machine's clock wrote into a signature, a release or a manifest."""

from datetime import UTC, datetime, timedelta

from ttmodel.errors import suppress_and_log

MAX_CLOCK_SKEW = timedelta(minutes=5)


def parse_timestamp(text: object) -> datetime | None:
    """Parse an ISO 8601 timestamp into UTC, which is also its default zone. Returns None if `text` is invalid."""
    with suppress_and_log(ValueError, OverflowError):
        timestamp = datetime.fromisoformat(str(text))
        return timestamp.replace(tzinfo=timestamp.tzinfo or UTC).astimezone(UTC)
    return None


def is_postdated(text: object, observed_at: datetime | None = None) -> bool:
    """Return whether `text` is invalid, or over `MAX_CLOCK_SKEW` later than `observed_at` (default: now)."""
    timestamp = parse_timestamp(text)
    return timestamp is None or timestamp > (observed_at or datetime.now(UTC)) + MAX_CLOCK_SKEW

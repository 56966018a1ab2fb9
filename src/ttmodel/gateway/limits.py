"""The gateway's size limits and timeouts."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Limits:
    """Size limits and timeouts for client requests."""

    body_bytes: int = 64_000_000
    small_body_bytes: int = 1_000_000
    """A body of up to this size does not count against the memory budget."""
    memory_budget_bytes: int = 512_000_000
    """The memory budget that all larger bodies share."""
    memory_wait_seconds: float = 60
    """How long a large body waits for the memory budget."""
    read_timeout_seconds: float = 30
    """How long a client may pause within its body."""
    upload_seconds: float = 600
    drain_seconds: float = 300
    """How long the requests in flight may continue after the gateway is told to stop."""

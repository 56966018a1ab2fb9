"""What a stack adds to starting, replacing and stopping a server."""

from contextlib import AbstractContextManager
from typing import Protocol


class TrafficControl(Protocol):
    """Tells a gateway which replicas of one model may receive requests. `name` is the name of a container."""

    def register(self, name: str) -> None:
        """Record that the replica is starting. It receives no request yet."""

    def route(self, name: str) -> None:
        """Let the replica receive requests whenever it is ready, and have it supervised."""

    def wait_until_routed(self, name: str) -> None:
        """Return once the gateway sends requests to the replica. Raises `Error` if the replica is down."""

    def drain(self, name: str) -> AbstractContextManager[None]:
        """Let the replica's requests finish, and keep the supervisor from restarting it during the block."""

    def unregister(self, name: str) -> None:
        """Remove the replica from the stack's state."""

"""The gateway's interface to the process that runs it."""

import asyncio
import socket
import threading
from contextlib import closing

from ttmodel.gateway.endpoints import Endpoints
from ttmodel.gateway.keys import KeyStore
from ttmodel.gateway.limits import Limits
from ttmodel.gateway.metrics import Metrics
from ttmodel.gateway.relay import Relay
from ttmodel.gateway.routes import RoutingTable
from ttmodel.gateway.server import Server
from ttmodel.gateway.upstream import open_sessions


class Gateway:
    """An OpenAI-compatible reverse proxy that routes each request to a replica of its model.

    `routes`, `keys` and `metrics` may be used from any thread, before and while it runs.
    """

    def __init__(self, limits: Limits | None = None) -> None:
        self.metrics = Metrics()
        self.routes = RoutingTable(on_update=self.metrics.update_series)
        self.keys = KeyStore()
        self._limits = limits or Limits()

    def run(self, listener: socket.socket, stop: threading.Event) -> None:
        """Serve on a bound socket until `stop` is set. Then close the socket, and let the open requests finish."""
        with closing(asyncio.new_event_loop()) as loop:  # `asyncio.run` would install a handler for SIGINT.
            loop.run_until_complete(self._serve(listener, stop))
            loop.run_until_complete(loop.shutdown_asyncgens())

    async def _serve(self, listener: socket.socket, stop: threading.Event) -> None:
        async with open_sessions() as sessions:
            relay = Relay(self.routes, self.metrics, sessions, self._limits, stop)
            endpoints = Endpoints(self.routes, self.keys, self.metrics, relay)
            await Server(endpoints.handle, stop).serve(listener, self._limits.drain_seconds)

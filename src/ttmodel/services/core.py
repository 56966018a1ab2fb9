"""Constructs the settings, the reporter and the adapters that all other services use."""

import threading
from collections.abc import Callable
from functools import cached_property

from ttmodel.events import Reporter
from ttmodel.host.inspector import HostInspector
from ttmodel.remotes.access import RemoteAccess
from ttmodel.settings import Settings
from ttmodel.storage import LocalStorage
from ttmodel.transfer.network import Network
lazy from ttmodel.engine.client import ContainerEngine


class CoreServices:
    """The settings, the reporter and the adapters that all other services use."""

    def __init__(self, *, settings: Settings, reporter: Reporter) -> None:
        self.settings = settings
        self.reporter = reporter
        self.network = Network(settings)
        self.storage = LocalStorage(settings=settings)
        self.remotes = RemoteAccess(network=self.network, on_event=reporter.emit)
        self.host = HostInspector(host_root=settings.host_root)
        self._provider_lock = threading.RLock()

    @cached_property
    def engine(self) -> ContainerEngine:
        return ContainerEngine(self.settings)

    def refresh(self) -> None:
        """Discard what the adapters have cached about the host, the remotes and the engine."""
        self.host.refresh()
        self.remotes.refresh()
        if "engine" in vars(self):  # A command that needs no engine must not import its client.
            self.engine.refresh()

    def _create_provider[Service](self, get_service: Callable[[], Service]) -> Callable[[], Service]:
        """Return a thread-safe `get_service`. Two threads could otherwise each construct a `cached_property`."""

        def provide_service() -> Service:
            with self._provider_lock:
                return get_service()

        return provide_service

"""Waits for a server's startup, and acts on its outcome. This is a part of `ServerManager`."""

import time

from ttmodel.engine.servers import ServerInstance
from ttmodel.errors import suppress_and_log
from ttmodel.events import ContainerStartedEvent, Reporter
from ttmodel.launch.spec import StartOptions
from ttmodel.servers.finalizer import StartupFinalizer
from ttmodel.servers.hints import HintFormatter
from ttmodel.servers.specs import get_startup_timeout
from ttmodel.servers.startup import StartupFailedError, StartupWatcher, WatchOptions
from ttmodel.servers.stopper import ServerStopper
from ttmodel.settings import Settings
from ttmodel.storage import LocalStorage
from ttmodel.store.caches import get_startup_durations, record_startup_duration


class StartupWaiter:
    """Finalizes a startup that succeeds, and stops a server whose startup cannot succeed."""

    def __init__(
        self,
        *,
        watcher: StartupWatcher,
        finalizer: StartupFinalizer,
        stopper: ServerStopper,
        hints: HintFormatter,
        storage: LocalStorage,
        settings: Settings,
        reporter: Reporter,
    ) -> None:
        self._watcher = watcher
        self._finalizer = finalizer
        self._stopper = stopper
        self._hints = hints
        self._storage = storage
        self._settings = settings
        self._reporter = reporter

    def wait_until_ready(
        self,
        server: ServerInstance,
        options: StartOptions,
        *,
        log_hint: str | None = None,
        previous_seconds: float | None = None,
    ) -> None:
        """Return once `server` is ready, or raise `StartupError`. After a timeout it is still running."""
        timeout = get_startup_timeout(options.timeout, self._settings)
        try:
            self._watcher.wait_until_ready(server, WatchOptions(timeout, options.follow, previous_seconds, log_hint))
        except StartupFailedError as error:
            if error.server:
                self._stopper.stop_failed_startup(error.server, error.reason)
            raise
        self._finalizer.finalize(server)

    def attach(
        self,
        server: ServerInstance,
        options: StartOptions,
        *,
        log_hint: str | None = None,
        cache_state: str | None = None,
    ) -> None:
        """Report that the container of `server` runs, and wait until it is ready, unless `options.detach` is set.

        The caller that started it passes `cache_state`, `warm` or `cold`, under which the duration is recorded.
        """
        self._reporter.emit(ContainerStartedEvent(server.id, server.require_endpoint()))
        if options.detach:
            return
        layout = self._storage.layout
        previous_seconds = None
        if cache_state:
            previous_seconds = get_startup_durations(layout, server.package_id, server.profile).get(cache_state)
        try:
            self.wait_until_ready(server, options, log_hint=log_hint, previous_seconds=previous_seconds)
        except KeyboardInterrupt:
            logs_command = f"tt-model logs -f {self._hints.format_selector(server)}"
            stop_command = self._hints.format_stop_command(server)
            self._reporter.info(
                f"The server is still starting.\n  Watch it: {logs_command}\n  Stop it:  {stop_command}"
            )
            raise
        if cache_state:
            seconds = time.time() - server.container.started
            with suppress_and_log(OSError):
                record_startup_duration(
                    layout, server.package_id, server.profile, cache_state, seconds, server.settings_label
                )

    def format_previous_log_hint(self, server: ServerInstance) -> str:
        """Return the sentence that says where the log of a discarded replacement of `server` is."""
        return f"To see the full log, run: tt-model logs {self._hints.format_selector(server)} --previous"

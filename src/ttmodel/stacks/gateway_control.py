"""Starts, finds and stops the process of a stack's gateway."""

import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from functools import cache
from pathlib import Path

from ttmodel._version import __version__
from ttmodel.errors import StartupError, suppress_and_log
from ttmodel.host import processes
from ttmodel.manifest.cache_key import compute_fingerprint
from ttmodel.store.stacks import GatewayStatus, StackState, StackStateStore
lazy from ttmodel.settings import Settings
lazy from ttmodel.storage import LocalStorage

DAEMON_MODULE = "ttmodel.daemon"
POLL_INTERVAL_SECONDS = 0.02
RELOAD_TIMEOUT_SECONDS = 10
START_TIMEOUT_SECONDS = 90
STOP_TIMEOUT_SECONDS = 5
_EVIDENCE_LINE_COUNT = 3


class GatewayController:
    """Keeps a gateway process running for a stack. The process inherits the environment of `settings`."""

    def __init__(self, *, settings: Settings, storage: LocalStorage) -> None:
        self._settings = settings
        self._storage = storage

    def wait_until_applied(self, store: StackStateStore, state: StackState) -> GatewayStatus:
        """Return the gateway's status once it has applied `state`. A dead, frozen or outdated gateway is replaced."""

        def is_applied() -> bool:
            return _has_applied_state(store.read_status(), state)

        if store.has_gateway and _can_apply_state(store.read_status(), state):
            wait_until(lambda: is_applied() or not store.has_gateway, RELOAD_TIMEOUT_SECONDS)
        if not (is_applied() and store.has_gateway):
            status = store.read_status()
            changes_address = store.has_gateway and (status.address, status.port) != (state.address, state.port)
            self.start(store, kill_on_interrupt=changes_address)
        return store.read_status()

    def start(self, store: StackStateStore, *, kill_on_interrupt: bool = False) -> None:
        """Start a gateway, which takes over from a running one, and outlives this process and its terminal.

        Set `kill_on_interrupt` if the address changes. Otherwise an interrupted start could take over later, on an
        address that the caller has reverted.
        """
        process = self._spawn_process(store)
        try:
            wait_until(
                lambda: store.read_status().pid == process.pid or process.poll() is not None, START_TIMEOUT_SECONDS
            )
        except KeyboardInterrupt:
            if kill_on_interrupt:
                process.kill()
                process.wait()
            raise
        # A program that uses the Python API may outlive the gateway, which must not remain as a zombie.
        threading.Thread(target=process.wait, daemon=True).start()
        if store.read_status().pid != process.pid:
            process.kill()
            last_lines = store.gateway_log.read_text(errors="replace").splitlines()[-_EVIDENCE_LINE_COUNT:]
            fix = "Fix that problem, or choose another `listen` in the stack's file. Then run `tt-model up` again."
            raise StartupError(f"The gateway of the stack {store.name} did not start", fix, last_lines)

    def _spawn_process(self, store: StackStateStore) -> subprocess.Popen[bytes]:
        if not Path(sys.executable).exists():
            raise StartupError(
                f"The gateway of the stack {store.name} cannot start, because {sys.executable} was moved or removed",
                "Run `tt-model up` from the current installation.",
            )
        # The process runs in the root directory, so relative paths must be made absolute.
        environment = {
            **self._settings.environ,
            "XDG_CACHE_HOME": str(self._storage.layout.root.parent.absolute()),
            "HF_HUB_CACHE": str(self._storage.weights.root.absolute()),
            "TT_MODEL_HOST_ROOT": str(self._settings.host_root.absolute()),
        }
        with store.gateway_log.open("ab") as log_file:
            return subprocess.Popen(
                [sys.executable, "-m", DAEMON_MODULE, store.path],
                stdin=subprocess.DEVNULL,
                stdout=log_file,
                stderr=log_file,
                cwd="/",
                env=environment,
                start_new_session=True,
            )


def stop_gateway(store: StackStateStore) -> None:
    """Stop the stack's gateway, of any release. It releases its port and lock at once, and exits when it is idle."""
    for signal_number in (signal.SIGTERM, signal.SIGKILL):
        pid = _find_gateway_pid(store)
        if pid:
            with suppress_and_log(ProcessLookupError):
                os.kill(pid, signal_number)
        if wait_until(lambda: not store.has_gateway, STOP_TIMEOUT_SECONDS):
            return


@cache
def get_installation_id() -> str:
    """Return a fingerprint of this installation. An editable install keeps its version, so its path and mtime count."""
    source = (Path(__file__).parents[1] / "__init__.py").resolve()
    return compute_fingerprint([__version__, str(source), source.stat().st_mtime_ns])[:12]


def wait_until(condition: Callable[[], bool], timeout: float) -> bool:
    """Poll `condition` for up to `timeout` seconds, and return whether it became true."""
    deadline = time.monotonic() + timeout
    while not condition():
        if time.monotonic() >= deadline:
            return False
        time.sleep(POLL_INTERVAL_SECONDS)
    return True


def _can_apply_state(status: GatewayStatus, state: StackState) -> bool:
    return (status.program, status.address, status.port) == (get_installation_id(), state.address, state.port)


def _has_applied_state(status: GatewayStatus, state: StackState) -> bool:
    command, generation = status.follows
    return _can_apply_state(status, state) and command == state.command and generation >= state.generation


def _find_gateway_pid(store: StackStateStore) -> int | None:
    """The recorded pid may have been reused, so it counts only if that process has the gateway's lock file open."""
    pid = store.read_status().pid
    if pid != os.getpid() and store.has_gateway and processes.has_open_file(pid, store.gateway_lock):
        return pid
    return None

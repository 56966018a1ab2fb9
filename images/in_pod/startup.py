"""Starts the server. Replicas that share a cold compile cache start one at a time."""

from __future__ import annotations

import fcntl
import http.client
import os
import signal
import time
from pathlib import Path
from typing import IO

from filesystem import acquire_lock, clear_directory, read_json, try_acquire_lock
from reporting import log_message


class StartupState:
    """The paths of the locks and markers in the `boot` directory of a compile cache."""

    def __init__(self, directory: Path) -> None:
        self.warm_marker = directory / "warm"
        """Exists once a server has become ready with the cache."""
        self.usage_lock = directory / "in-use"
        """Every running pod holds a shared lock on it."""
        self.legacy_lock = directory / "lock"
        """Only the pods of the first release create it. They do not record what they use."""
        self.writer_lock = self.legacy_lock if self.legacy_lock.exists() else directory / "turn"
        """Locked by the replica that fills the cache."""
        self.published_record = directory / "published"
        """Exists if the cache was downloaded. It lists the cache's `folders` in the container, and paths to `keep`."""
        self.attempt_marker = directory / "published-tried"
        self.failure_marker = directory / "published-failed"


def start_server(state_directory: Path, probe_target: str, command: list[str]) -> None:
    """Replace this process with `command`, which thus is process 1 of the container.

    If the cache is cold, a child process holds the writer lock until the server is ready.
    """
    state = StartupState(state_directory)
    with acquire_lock(state.usage_lock, fcntl.LOCK_SH) as usage_lock:
        with state.writer_lock.open("a") as writer_lock:
            wait_until_warm_or_locked(state, writer_lock)
            if not state.warm_marker.exists():
                record_or_discard_published_cache(state)
                fork_readiness_monitor(state, probe_target)
        for signal_number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and exec would preserve that.
            signal.signal(signal_number, signal.SIG_DFL)
        os.set_inheritable(usage_lock.fileno(), True)
        os.execvp(command[0], command)


def wait_until_warm_or_locked(state: StartupState, writer_lock: IO[str]) -> None:
    """Return once the cache is warm or this process holds `writer_lock`."""
    has_logged = False
    while not state.warm_marker.exists() and not try_acquire_lock(writer_lock):
        if not has_logged:
            has_logged = True
            log_message("another replica is filling the compile cache; waiting until it is ready")
        time.sleep(0.5)


def record_or_discard_published_cache(state: StartupState) -> None:
    """Record the first attempt to start from a published cache, or discard the cache if that attempt failed.

    This cannot be left to the init container, because the kubelet restarts a server without it.
    """
    record = read_json(state.published_record)
    if not record:
        return
    if not state.attempt_marker.exists():
        state.attempt_marker.touch()
        return
    log_message("the last start from the published compile cache did not become ready, so this one is cold")
    kept_paths = [Path(path) for path in record["keep"]]
    for directory in record["folders"]:
        clear_directory(Path(directory), kept_paths)
    state.published_record.replace(state.failure_marker)


def fork_readiness_monitor(state: StartupState, probe_target: str) -> None:
    """Fork a process that marks the cache as warm when the server is ready, and exits then or with the server."""
    server_pid = os.getpid()
    if os.fork():
        return
    while os.getppid() == server_pid:
        if is_server_ready(probe_target):
            state.warm_marker.touch()
            break
        time.sleep(0.2)
    os._exit(0)


def is_server_ready(probe_target: str) -> bool:
    """Return whether the health path in `probe_target` responds with 200.

    Without a path, /health is requested. The server need not have that route, so any status except 503 is accepted.
    """
    port, separator, path = probe_target.partition("/")
    if not separator:
        return request_status(int(port), "/health", {}) not in (None, 503)
    api_key = os.environ.get("VLLM_API_KEY") or os.environ.get("LLAMA_API_KEY")
    headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
    return request_status(int(port), f"/{path}", headers) == 200


def request_status(port: int, path: str, headers: dict[str, str]) -> int | None:
    """Return the status of a GET request to localhost, or None if there is no response."""
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=5)
    try:
        connection.request("GET", path, headers=headers)
        return connection.getresponse().status
    except (OSError, http.client.HTTPException):
        return None
    finally:
        connection.close()

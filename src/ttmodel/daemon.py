"""The entry point of a stack's gateway process: `python -m ttmodel.daemon STATE_DIRECTORY`."""

import logging
import os
import resource
import signal
import socket
import sys
import threading
from contextlib import ExitStack
from logging.handlers import RotatingFileHandler
from pathlib import Path

from ttmodel.errors import ConflictError, Error, PortInUseError, suppress_and_log
from ttmodel.events import Event, MessageEvent, Reporter, StepEvent
from ttmodel.gateway.app import Gateway
from ttmodel.host import ports
from ttmodel.services import Services
from ttmodel.settings import Settings
from ttmodel.stacks.gateway_control import STOP_TIMEOUT_SECONDS, get_installation_id, stop_gateway, wait_until
from ttmodel.stacks.preload import preload_program
from ttmodel.stacks.supervisor import StackSupervisor
from ttmodel.store.stacks import StackState, StackStateStore
from ttmodel.utils.locking import remove_unless_locked, try_acquire_lock

MAX_LOG_BYTES = 10_000_000
LISTEN_BACKLOG = 1024
LISTENER_CLOSE_TIMEOUT_SECONDS = 1

logger = logging.getLogger("ttmodel.gateway")


def main(state_directory: Path) -> int:
    """Serve and supervise the stack in `state_directory` until it is down or replaced, and return the exit code."""
    store = StackStateStore(state_directory)
    _raise_open_file_limit()
    _configure_logging(store.gateway_log)
    stop_event = threading.Event()
    for signal_number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(signal_number, lambda *_: stop_event.set())
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        state = store.read_state()
        if state:
            _run_gateway(store, state, stop_event)
    except Error as error:
        logger.error("%s", error.cause)
        return 1
    return 0


def _run_gateway(store: StackStateStore, state: StackState, stop_event: threading.Event) -> None:
    services = _load_services()
    gateway = Gateway()
    supervisor = StackSupervisor(
        store=store, state=state, gateway=gateway, create_replica_supervisor=services.replica_supervisor_factory
    )
    # The replicas are polled while the previous gateway still serves, which keeps the gap between the two short.
    supervisor.initialize_routes()
    stop_gateway(store)
    with ExitStack() as process_lock:
        with _acquire_gateway_lock(store):
            for path in store.path.glob("process-*.lock"):
                remove_unless_locked(path)
            _try_lock(store.get_process_lock_path(os.getpid()), process_lock)
            listener = _create_listener(state)
            http_thread = threading.Thread(target=_serve_http, args=(gateway, listener, stop_event))
            http_thread.start()
            endpoint = ports.get_base_url(state.address, state.port)
            logger.info("The gateway listens on %s, as process %d.", endpoint, os.getpid())
            try:
                supervisor.run(stop_event)
            finally:
                stop_event.set()
                wait_until(lambda: listener.fileno() < 0, LISTENER_CLOSE_TIMEOUT_SECONDS)
        http_thread.join()
        logger.info("The gateway has stopped.")


def _load_services() -> Services:
    """Read all that the process needs from its installation, which may later be upgraded or moved."""
    preload_program()
    get_installation_id()
    services = Services(settings=Settings(), reporter=Reporter(_log_event))
    with suppress_and_log(Error):  # A recovery may download a file, and the CA bundle may be part of the installation.
        services.network.get_ssl_context("https")
    return services


def _acquire_gateway_lock(store: StackStateStore) -> ExitStack:
    exit_stack = ExitStack()
    if not wait_until(lambda: _try_lock(store.gateway_lock, exit_stack), STOP_TIMEOUT_SECONDS):
        raise ConflictError(f"Another gateway holds {store.gateway_lock}", "End that process.")
    return exit_stack


def _try_lock(path: Path, exit_stack: ExitStack) -> bool:
    lock = try_acquire_lock(path)
    if not lock:
        return False
    exit_stack.enter_context(lock)
    return True


def _create_listener(state: StackState) -> socket.socket:
    family = socket.AF_INET6 if ":" in state.address else socket.AF_INET
    try:
        return socket.create_server(
            (state.address, state.port), family=family, backlog=LISTEN_BACKLOG, dualstack_ipv6=state.address == "::"
        )
    except OSError as error:
        cause = f"Cannot listen on port {state.port} of {state.address}: {os.strerror(error.errno or 0)}"
        raise PortInUseError(cause, "Choose another `listen`.") from error


def _serve_http(gateway: Gateway, listener: socket.socket, stop_event: threading.Event) -> None:
    try:
        gateway.run(listener, stop_event)
    finally:
        stop_event.set()


def _raise_open_file_limit() -> None:
    """Each streamed response needs two sockets, and the usual soft limit is 1,024."""
    with suppress_and_log(ValueError, OSError):
        _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))


def _configure_logging(path: Path) -> None:
    handler = RotatingFileHandler(
        path, maxBytes=MAX_LOG_BYTES, backupCount=1, encoding="utf-8", errors="backslashreplace"
    )
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    logging.basicConfig(handlers=[handler])
    logging.getLogger("ttmodel").setLevel(logging.INFO)
    logging.raiseExceptions = False  # The gateway continues if the disk is full.


def _log_event(event: Event) -> None:
    if isinstance(event, MessageEvent) and event.warning:
        logger.warning("%s.", event.text.rstrip("."))
    elif isinstance(event, StepEvent) and event.key in ("stop", "reset") and event.state != "start":
        default_detail = "done" if event.state == "done" else "failed"
        logger.info("%s: %s.", event.label, event.detail or default_detail)


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))

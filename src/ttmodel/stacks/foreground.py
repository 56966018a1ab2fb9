"""`up --foreground`: runs for as long as a stack is up, for a service manager."""

import time
from collections import Counter
from collections.abc import Callable

from ttmodel.errors import Error
from ttmodel.events import LogEvent, Reporter
from ttmodel.stacks.gateway_control import GatewayController
from ttmodel.stacks.logs import GatewayLog
from ttmodel.stacks.options import UpOptions, add_options_to_hints
from ttmodel.stacks.preload import preload_program
from ttmodel.stacks.reconciler import StackReconciler
from ttmodel.stacks.repository import StackRepository
from ttmodel.stacks.results import UpResult
from ttmodel.stacks.shutdown import StackStopper
from ttmodel.stacks.stack_file import StackFile
from ttmodel.store.stacks import StackState, StackStateStore

POLL_INTERVAL_SECONDS = 0.5


class ForegroundRunner:
    """Brings a stack up, and keeps its gateway running."""

    def __init__(
        self,
        *,
        reconciler: StackReconciler,
        stopper: StackStopper,
        stacks: StackRepository,
        gateway: GatewayController,
        reporter: Reporter,
    ) -> None:
        self._reconciler = reconciler
        self._stopper = stopper
        self._stacks = stacks
        self._gateway = gateway
        self._reporter = reporter

    def run(self, stack_file: StackFile, options: UpOptions, on_ready: Callable[[UpResult], None]) -> None:
        """Run `up`, then emit the gateway's log until the stack is taken down. An interrupt takes it down."""
        store = self._stacks.get_store(stack_file.stack.name)
        try:
            self._start_stack(stack_file, options, store, on_ready)
            with add_options_to_hints(options):
                self._follow_gateway(store)
        except KeyboardInterrupt:
            with self._stacks.lock_stack(store.name):
                if _read_state_of_file(store, stack_file):
                    self._stopper.remove_stack(store)
            raise

    def _start_stack(
        self, stack_file: StackFile, options: UpOptions, store: StackStateStore, on_ready: Callable[[UpResult], None]
    ) -> None:
        try:
            result = self._reconciler.reconcile(stack_file, options)
        except Error as error:
            # A service manager would retry without end, and each attempt may stop a replica that works.
            if not _has_all_replicas(store, stack_file):
                raise
            preload_program()
            self._reporter.warn(f"{error}\nThe stack keeps running as it was")
        else:
            preload_program()
            on_ready(result)

    def _follow_gateway(self, store: StackStateStore) -> None:
        log = GatewayLog(store)
        while store.state_file.exists():
            for line in log.read_new_lines():
                self._reporter.emit(LogEvent(line, is_requested=True))
            if not store.has_gateway:
                self._restart_gateway(store)
            time.sleep(POLL_INTERVAL_SECONDS)

    def _restart_gateway(self, store: StackStateStore) -> None:
        with self._stacks.lock_stack(store.name):
            if store.state_file.exists() and not store.has_gateway:
                self._reporter.warn("The gateway has ended; starting it again")
                self._gateway.start(store)


def _read_state_of_file(store: StackStateStore, stack_file: StackFile) -> StackState | None:
    """Return the stack's state, unless the stack is down or was started from another file."""
    state = store.read_state()
    if state and state.file == str(stack_file.path):
        return state
    return None


def _has_all_replicas(store: StackStateStore, stack_file: StackFile) -> bool:
    state = _read_state_of_file(store, stack_file)
    if not state or not store.has_gateway:
        return False
    return Counter(record.model for record in state.members.values()) >= Counter(state.models)

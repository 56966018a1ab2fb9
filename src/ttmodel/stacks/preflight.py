"""Checks that a stack's name, address and keys file can be used on this machine. This changes nothing."""

from shlex import quote

from ttmodel.engine.servers import ServerRepository
from ttmodel.errors import ConflictError, Error, InvalidFileError, PortInUseError, suppress_and_log
from ttmodel.events import Reporter
from ttmodel.gateway.keys import read_keys
from ttmodel.host import ports
from ttmodel.stacks.repository import StackRepository
from ttmodel.stacks.spec.reader import StackSpec
from ttmodel.stacks.stack_file import StackFile
from ttmodel.store.stacks import CorruptStackStateError, StackState, StackStateStore

WILDCARD_ADDRESSES = frozenset({"0.0.0.0", "::"})
_LISTEN_FIX = "Choose another `listen` in the stack's file."


class StackPreflight:
    """Finds the conflicts between a stack file and the other stacks, servers and programs of this machine."""

    def __init__(self, *, stacks: StackRepository, servers: ServerRepository, reporter: Reporter) -> None:
        self._stacks = stacks
        self._servers = servers
        self._reporter = reporter

    def check(self, stack_file: StackFile) -> tuple[StackStateStore, StackState | None]:
        """Raise the first conflict. Otherwise return the stack's state store, and its state if it is up and valid."""
        stack_name = stack_file.stack.name
        running_stores = self._stacks.list_stacks()
        store = self._stacks.get_store(stack_name)
        running_store = running_stores.pop(stack_name, store)
        if running_store.path.resolve() != store.path.resolve():
            cause = f"The stack {stack_name} is up, from another home or XDG_CACHE_HOME"
            raise ConflictError(cause, _format_conflict_fix(stack_name, "name"))
        state = _read_valid_state(store)
        if state and state.file != str(stack_file.path):
            cause = f"The stack {stack_name} is up, from the file {state.file}"
            raise ConflictError(cause, _format_conflict_fix(stack_name, "name"))
        for other_store in running_stores.values():
            _check_other_stack(stack_file, other_store)
        self._check_port(stack_file.stack, store)
        self._check_keys_file(stack_file)
        return store, state

    def _check_port(self, stack: StackSpec, store: StackStateStore) -> None:
        if store.has_gateway and store.read_status().port == stack.port:
            return
        for instance in self._servers.list_reserving():
            if stack.port in instance.reserved_ports:
                raise PortInUseError(f"Port {stack.port} is in use by {instance.description}", _LISTEN_FIX)
        try:
            is_free = ports.is_port_free(stack.address, stack.port)
        except Error:
            cause = f"`listen` names {stack.address}, which is not an address of this machine"
            raise InvalidFileError(cause, _LISTEN_FIX) from None
        if not is_free:
            raise PortInUseError(f"Port {stack.port} is in use by another program", _LISTEN_FIX)

    def _check_keys_file(self, stack_file: StackFile) -> None:
        path = stack_file.keys_path
        if not path:
            return
        try:
            keys = read_keys(path)
        except ValueError as error:
            fix = "Write one API key on each line of that file, or correct `api_keys` in the stack's file."
            raise InvalidFileError(f"The keys file {path} cannot be read: {error}", fix) from None
        if not keys:
            self._reporter.warn(f"{path} contains no key, so nobody is admitted until you add one")


def _check_other_stack(stack_file: StackFile, other_store: StackStateStore) -> None:
    other_state = _read_valid_state(other_store)
    if not other_state:
        return
    other_name = other_store.name
    if other_state.file == str(stack_file.path):
        raise ConflictError(f"This file is up as the stack {other_name}", _format_conflict_fix(other_name))
    stack = stack_file.stack
    addresses = {stack.address, other_state.address}
    addresses_overlap = len(addresses) == 1 or not addresses.isdisjoint(WILDCARD_ADDRESSES)
    if other_state.port == stack.port and addresses_overlap:
        cause = f"Port {stack.port} belongs to the stack {other_name}, from the file {other_state.file}"
        raise PortInUseError(cause, _format_conflict_fix(other_name, "listen"))


def _read_valid_state(store: StackStateStore) -> StackState | None:
    with suppress_and_log(CorruptStackStateError):
        return store.read_state()
    return None


def _format_conflict_fix(stack_name: str, conflicting_key: str | None = None) -> str:
    fix = f"Run `tt-model down {quote(stack_name)}` first"
    if conflicting_key:
        return f"{fix}, or give this file another `{conflicting_key}`."
    return f"{fix}."

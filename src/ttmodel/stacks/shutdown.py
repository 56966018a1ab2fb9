"""`down` and `stop --all`: stop a stack's gateway and its replicas."""

from pathlib import Path

from ttmodel.errors import ConflictError, Error, UsageError, format_suggestions, suppress_and_log
from ttmodel.launch.workload import GRACE_SECONDS
from ttmodel.stacks.gateway_control import stop_gateway
from ttmodel.stacks.results import DownResults, StopResults
from ttmodel.store.stack_keys import StackKeyRecord
from ttmodel.store.stacks import StackStateStore
from ttmodel.utils.filesystem import remove_tree
from ttmodel.utils.locking import acquire_lock
lazy from ttmodel.engine.servers import ServerRepository
lazy from ttmodel.events import Reporter
lazy from ttmodel.servers.manager import ServerManager
lazy from ttmodel.servers.stopper import StopResult
lazy from ttmodel.stacks.repository import StackRepository
lazy from ttmodel.stacks.stack_file import locate_stack_file, read_stack_file
lazy from ttmodel.storage import LocalStorage


class StackStopper:
    """Takes stacks down."""

    def __init__(
        self,
        *,
        stacks: StackRepository,
        servers: ServerRepository,
        manager: ServerManager,
        storage: LocalStorage,
        reporter: Reporter,
    ) -> None:
        self._stacks = stacks
        self._servers = servers
        self._manager = manager
        self._storage = storage
        self._reporter = reporter

    def stop_stack(self, name: str | None, path: Path | None, *, forget_key: bool = False) -> DownResults:
        """Stop the stack `name`, or else that of the file at `path`. A stack that is not up is no error."""
        _check_stack_name(name, path)
        stack_name = name or self._get_name_from_file(path)
        with self._stacks.lock_stack(stack_name):
            stores = self._stacks.list_stacks()
            was_up = stack_name in stores
            results = self.remove_stack(stores[stack_name]) if was_up else []
            if forget_key:
                self._delete_key(stack_name)
        if not was_up and not path:
            suggestions = format_suggestions(stack_name, stores)
            if suggestions:
                self._reporter.info(f"{suggestions}`tt-model ps` shows your stacks")
        return DownResults(results, stack_name=stack_name, was_up=was_up)

    def stop_all(self, *, grace_seconds: int) -> StopResults:
        """Stop all of the user's stacks, and then all their other servers."""
        stores = self._stacks.list_stacks()
        results = []
        for stack_name, store in stores.items():
            with self._stacks.lock_stack(stack_name):
                results += self.remove_stack(store, grace_seconds=grace_seconds)
        standalone_servers = [server for server in self._servers.list_user_servers() if not server.stack_name]
        results += self._manager.stop_servers(standalone_servers, grace_seconds=grace_seconds)
        return StopResults(results, stack_names=stores)

    def remove_stack(self, store: StackStateStore, *, grace_seconds: int = GRACE_SECONDS) -> list[StopResult]:
        """Stop the gateway and the replicas, and delete the state directory. The caller must have the stack's lock.

        The state is deleted first, so that no replica is restarted. After an interrupt, the containers remain.
        """
        remove_tree(store.state_file)
        stop_gateway(store)
        for lock_path in store.path.glob("tt-model-*.lock"):
            with acquire_lock(lock_path):  # The gateway may still be restarting this replica.
                pass
        replicas = self._servers.list_user_servers(stack_name=store.name)
        results = self._manager.stop_servers(replicas, grace_seconds=grace_seconds)
        for path in store.path.glob("*"):
            remove_tree(path)
        with suppress_and_log(OSError):
            store.path.rmdir()
        return results

    def _delete_key(self, stack_name: str) -> None:
        record = StackKeyRecord.from_stack_name(self._storage.layout, stack_name)
        if record.path.exists():
            record.delete()
            self._reporter.info(f"The stack {stack_name} no longer has the API key from TT_MODEL_API_KEY")

    def _get_name_from_file(self, path: Path | None) -> str:
        """The states are searched first, because the file may have become invalid, been renamed inside or removed."""
        files_by_stack = {}
        for stack_name, store in self._stacks.list_stacks().items():
            with suppress_and_log(Error, OSError):
                state = store.read_state()
                if state:
                    files_by_stack[stack_name] = state.file
        for stack_name, file in files_by_stack.items():
            if file == str(locate_stack_file(path)):
                return stack_name
        stack_name = read_stack_file(path).stack.name
        if stack_name in files_by_stack:
            raise ConflictError(
                f"The stack {stack_name} is up from another file, {files_by_stack[stack_name]}",
                f"To stop it, run `tt-model down {stack_name}`.",
            )
        return stack_name


def _check_stack_name(name: str | None, path: Path | None) -> None:
    if not name:
        return
    if path:
        raise UsageError("A name and -f cannot be used together", "Remove one of them.")
    if "/" in name or Path(name).suffix in (".yaml", ".yml"):
        raise UsageError(f"`{name}` is not the name of a stack", "Put -f before the path of a stack's file.")

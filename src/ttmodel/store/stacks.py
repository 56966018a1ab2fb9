"""The directory of a stack that is up. `up` writes the state, and the gateway follows it and writes the status."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from ttmodel.errors import IntegrityError, UnsupportedFormatError, suppress_and_log
from ttmodel.store.layout import StoreLayout
from ttmodel.utils.locking import is_locked
from ttmodel.utils.records import InvalidRecordError, read_record, write_record

STATE_FORMAT = 2
"""Format 1 has no `key_digest`."""
STATUS_FORMAT = 1
ReplicaRole = Literal["booting", "serving", "leaving"]
"""Only a serving replica is restarted, and a leaving one gets no new requests."""


@dataclass(frozen=True)
class ReplicaRecord:
    """The model and the role that `up` has assigned to a replica."""

    model: str
    role: ReplicaRole


@dataclass(frozen=True)
class KeyDigest:
    """The salted hash of an API key."""

    salt: str
    hmac_sha256: str


@dataclass(frozen=True)
class StackState:
    """The content of `state.json`: what the gateway has to serve."""

    # An unknown key makes the record invalid, so that a corrupt name of `key_digest` cannot disable the API key.
    __pydantic_config__ = frozendict(extra="forbid")

    file: str
    address: str
    port: int
    keys: str | None
    unhealthy_after: float
    models: Mapping[str, int]
    """The number of replicas that each model should have."""
    members: Mapping[str, ReplicaRecord]
    """By the name of the container."""
    command: str
    """The liveness token of the `up` that wrote this. Once it has ended, the `leaving` replicas serve again."""
    generation: int = 0
    key_digest: KeyDigest | None = None
    """The key from TT_MODEL_API_KEY. It is set only if `keys` is None."""

    @property
    def requires_key(self) -> bool:
        return bool(self.keys or self.key_digest)


@dataclass(frozen=True)
class ReplicaStatus:
    """What the gateway has observed of one replica."""

    ready: bool = False
    was_ready: bool = False
    model_names: tuple[str, ...] = ()
    restarts: int = 0
    failed_boots: int = 0
    looping: bool = False
    reason: str | None = None
    """Why its last run or restart failed."""


@dataclass(frozen=True)
class GatewayStatus:
    """The content of `status.json`: what the gateway currently serves."""

    pid: int = 0
    program: str = ""
    """It changes when tt-model is upgraded."""
    address: str = ""
    port: int = 0
    started: float = 0
    follows: tuple[str, int] = ("", 0)
    """The `command` and the `generation` of the state that is in force."""
    members: Mapping[str, ReplicaStatus] = frozendict()
    draining: tuple[str, ...] = ()
    """The leaving replicas that still have requests in flight."""

    def get_replica_status(self, container: str) -> ReplicaStatus:
        """Return the status of the container with this name, or an empty one if the gateway does not know it."""
        return self.members.get(container, ReplicaStatus())


class CorruptStackStateError(IntegrityError):
    """A stack's `state.json` is invalid."""


@dataclass(frozen=True)
class StackStateStore:
    """The state, status, log and locks of one stack on this machine."""

    path: Path

    @classmethod
    def from_name(cls, layout: StoreLayout, name: str) -> StackStateStore:
        return cls(layout.machine_directory / "stacks" / name)

    @classmethod
    def list_all(cls, layout: StoreLayout) -> list[StackStateStore]:
        """Return the stores of all stacks that are up."""
        with suppress_and_log(OSError):
            return [cls(path.parent) for path in sorted(layout.machine_directory.glob("stacks/*/state.json"))]
        return []

    @property
    def name(self) -> str:
        return self.path.name

    @property
    def state_file(self) -> Path:
        return self.path / "state.json"

    @property
    def gateway_lock(self) -> Path:
        return self.path / "gateway.lock"

    @property
    def gateway_log(self) -> Path:
        return self.path / "gateway.log"

    @property
    def has_gateway(self) -> bool:
        return is_locked(self.gateway_lock)

    @property
    def has_previous_gateway(self) -> bool:
        """Whether a gateway that was replaced is still finishing its requests."""
        current_lock_path = self.get_process_lock_path(self.read_status().pid)
        return any(is_locked(path) for path in self.path.glob("process-*.lock") if path != current_lock_path)

    def get_process_lock_path(self, pid: int) -> Path:
        """Return the lock that a gateway has until it exits, which may be long after another one has replaced it."""
        return self.path / f"process-{pid}.lock"

    def get_replica_lock_path(self, container: str) -> Path:
        """Return the lock for stopping or starting the container with this name."""
        return self.path / f"{container}.lock"

    def read_state(self) -> StackState | None:
        """Return the state, or None if the stack is not up. Raises `CorruptStackStateError` if it is invalid."""
        try:
            return read_record(self.state_file, StackState, max_format=STATE_FORMAT)
        except FileNotFoundError:
            return None
        except InvalidRecordError:
            raise CorruptStackStateError(
                f"The state of the stack {self.name} is corrupt: {self.state_file}",
                "Run `tt-model up` with the stack's file to repair it.",
            ) from None

    def read_status(self) -> GatewayStatus:
        """Return what the gateway last wrote, even if it has ended since, or an empty status if that is invalid."""
        with suppress_and_log(OSError, InvalidRecordError, UnsupportedFormatError):
            return read_record(self._status_file, GatewayStatus, max_format=STATUS_FORMAT)
        return GatewayStatus()

    def write_state(self, state: StackState) -> None:
        """Replace `state.json` atomically, in a directory that only the user can read."""
        self.path.mkdir(0o700, parents=True, exist_ok=True)
        write_record(self.state_file, state, format_version=STATE_FORMAT, indent=1)

    def write_status(self, status: GatewayStatus) -> None:
        """Replace `status.json` atomically."""
        write_record(self._status_file, status, format_version=STATUS_FORMAT, indent=1)

    @property
    def _status_file(self) -> Path:
        return self.path / "status.json"

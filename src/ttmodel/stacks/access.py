"""A gateway's listen address and client keys. `up` changes them last, so that a failed `up` changes neither."""

import secrets
from dataclasses import replace

from ttmodel.errors import AuthenticationError, Error, suppress_and_log
from ttmodel.events import Reporter
from ttmodel.gateway.keys import hash_key
from ttmodel.host import ports
from ttmodel.launch.overrides import validate_api_key
from ttmodel.settings import Settings
from ttmodel.stacks.stack_file import StackFile
from ttmodel.stacks.state import StackStateWriter
from ttmodel.storage import LocalStorage
from ttmodel.store.stack_keys import StackKeyRecord
from ttmodel.store.stacks import KeyDigest, StackState, StackStateStore

_SALT_BYTES = 16


class AccessManager:
    """Chooses, records and applies the address and keys of a gateway. It alone sees TT_MODEL_API_KEY during `up`."""

    def __init__(self, *, settings: Settings, storage: LocalStorage, reporter: Reporter) -> None:
        self._settings = settings
        self._storage = storage
        self._reporter = reporter

    def uses_key_variable(self, stack_file: StackFile) -> bool:
        """Return whether this command takes the stack's key from TT_MODEL_API_KEY."""
        return bool(self._settings.api_key) and not stack_file.keys_path

    def choose_key_digest(
        self, stack_file: StackFile, previous_state: StackState | None, *, require_key: bool
    ) -> KeyDigest | None:
        """Return the digest of TT_MODEL_API_KEY, or else that of a previous `up`.

        It is None if the stack has `api_keys` or no key. With `require_key`, a stack without any key is an error.
        """
        if stack_file.keys_path:
            return None
        stack_name = stack_file.stack.name
        active_digest = previous_state.key_digest if previous_state else None
        api_key = validate_api_key(self._settings.api_key)
        if api_key:
            return self._hash_api_key(api_key, active_digest)
        stored_digest = active_digest or self._get_key_record(stack_name).read()
        if stored_digest:
            hint = f"`tt-model down {stack_name} --forget-key` removes it"
            self._reporter.info(f"The stack keeps the API key that an earlier `up` took from TT_MODEL_API_KEY. {hint}")
        elif require_key:
            raise AuthenticationError(
                f"--require-key is set, but the stack {stack_name} has no API key",
                "Set TT_MODEL_API_KEY (for a systemd unit, in its EnvironmentFile), "
                "or add `api_keys` to the stack's file.",
            )
        return stored_digest

    def record_first_key(self, stack_name: str, desired_state: StackState) -> None:
        """Record a stack's first key at once, so that an `up` which resumes without the variable still requires it."""
        record = self._get_key_record(stack_name)
        if desired_state.key_digest and not record.path.exists():
            record.write(desired_state.key_digest)

    def apply(self, writer: StackStateWriter, desired_state: StackState) -> None:
        """Switch the gateway to the address and keys of `desired_state`. On any failure, restore the previous ones."""
        rollout_state = writer.state
        record = self._get_key_record(writer.store.name)
        try:
            if not _has_same_access(rollout_state, desired_state):
                writer.commit(_copy_access(desired_state, rollout_state))
            if desired_state.key_digest:
                record.write(desired_state.key_digest)
            else:
                record.delete()
        except Error, OSError, KeyboardInterrupt:
            with suppress_and_log(Error, OSError):
                writer.commit(_copy_access(rollout_state, writer.state))
            raise

    def warn_if_not_applied(self, writer: StackStateWriter, desired_state: StackState) -> None:
        """Warn if the gateway still has another address or other keys than `desired_state`."""
        state = writer.state
        if not writer.store.has_gateway or _has_same_access(state, desired_state):
            return
        endpoint = ports.get_base_url(state.address, state.port)
        keys = "its previous API keys" if state.requires_key else "no API key"
        self._reporter.warn(
            f"The change of `listen` or of the API keys was not applied. The gateway serves {endpoint} with {keys}"
        )

    def _hash_api_key(self, api_key: str, active_digest: KeyDigest | None) -> KeyDigest:
        salt = active_digest.salt if active_digest else secrets.token_hex(_SALT_BYTES)
        digest = KeyDigest(salt, hash_key(api_key, salt))
        if active_digest and digest != active_digest:
            self._reporter.warn("TT_MODEL_API_KEY replaces the stack's API key if this `up` succeeds")
        return digest

    def _get_key_record(self, stack_name: str) -> StackKeyRecord:
        return StackKeyRecord.from_stack_name(self._storage.layout, stack_name)


def choose_rollout_state(
    store: StackStateStore, desired_state: StackState, previous_state: StackState | None
) -> StackState:
    """Return `desired_state` with the address and keys that apply until `up` has succeeded."""
    if not previous_state:
        return desired_state
    if store.has_gateway or _can_listen(previous_state):
        return _copy_access(previous_state, desired_state)
    # The previous address cannot be restored, so the new one is used. It never gets less protection than either state.
    if desired_state.requires_key:
        return desired_state
    return replace(desired_state, keys=previous_state.keys, key_digest=previous_state.key_digest)


def _has_same_access(state: StackState, other_state: StackState) -> bool:
    return _copy_access(other_state, state) == state


def _copy_access(source: StackState, target: StackState) -> StackState:
    return replace(target, address=source.address, port=source.port, keys=source.keys, key_digest=source.key_digest)


def _can_listen(state: StackState) -> bool:
    with suppress_and_log(Error):
        return ports.is_port_free(state.address, state.port)
    return False

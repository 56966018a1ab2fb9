"""Generates the keys that protect the replicas' ports. A key is stored only in its container's environment."""

import secrets
from dataclasses import replace

from ttmodel.engine.servers import ServerInstance
from ttmodel.errors import InvalidFileError, ServerStateError
from ttmodel.launch.overrides import Overrides
from ttmodel.launch.spec import ServerSpec
from ttmodel.manifest.kinds import API_KEY_VARIABLE

_KEY_BYTES = 32


def needs_generated_key(key_variable: str, overrides: Overrides) -> bool:
    """Return whether the model's `env` sets no key of its own in `key_variable`. An empty key is an error."""
    user_key = overrides.secrets.get(API_KEY_VARIABLE, overrides.secrets.get(key_variable))
    if user_key == "":
        raise InvalidFileError(
            f"{key_variable} in `env` is empty, so the replicas would not require a key",
            "Give it a value, or remove it so that a key is generated.",
        )
    return user_key is None


def add_generated_key(spec: ServerSpec) -> ServerSpec:
    """Return `spec` with a new random API key."""
    return replace(spec, secrets={**spec.secrets, API_KEY_VARIABLE: secrets.token_hex(_KEY_BYTES)})


def get_spec_without_generated_key(replica: ServerInstance) -> ServerSpec:
    """Return the settings that the stack file requested. A key that the model's `env` does not name was generated."""
    spec = replica.spec
    if spec is None:
        raise ServerStateError(
            f"The container {replica.name} belongs to the stack {replica.stack_name}, but records no settings",
            f"Run `tt-model down {replica.stack_name}`, then `tt-model up`.",
        )
    if API_KEY_VARIABLE in spec.env or replica.key_variable in spec.env:
        return spec
    user_secrets = {name: value for name, value in spec.secrets.items() if name != replica.key_variable}
    return replace(spec, secrets=user_secrets)

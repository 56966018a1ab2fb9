"""Checks a `ServerSpec`, and derives the values that depend on the user's environment."""

import json
import math
import re
from collections.abc import Sequence

from ttmodel.errors import AuthenticationError, ServerStateError, UsageError
from ttmodel.host import ports
from ttmodel.launch.host_info import DeviceNode
from ttmodel.launch.overrides import (
    Overrides,
    check_arguments,
    check_guards,
    check_remote_code,
    split_env,
    validate_api_key,
)
from ttmodel.launch.spec import ServerSpec
from ttmodel.launch.workload import STARTUP_TIMEOUT_SECONDS
from ttmodel.manifest.cache_key import compute_fingerprint
from ttmodel.manifest.kinds import API_KEY_VARIABLE, KEY_VARIABLES, KINDS
from ttmodel.manifest.kinds.commands import USE_EXEC_FORM, is_dropping_arguments
from ttmodel.manifest.model import Manifest
from ttmodel.settings import Settings
lazy from ttmodel.engine.servers import REQUEST_LABEL_FORMAT
lazy from ttmodel.hub.token import find_token

_NAME_PATTERN = r"[A-Za-z0-9][A-Za-z0-9_.-]{0,62}"


def check_spec(spec: ServerSpec, settings: Settings) -> None:
    """Run the checks that do not depend on the package."""
    if spec.name and not re.fullmatch(_NAME_PATTERN, spec.name):
        raise UsageError(f"--name `{spec.name}` is not a valid name", "Use letters, digits, `.`, `_` and `-`.")
    if spec.port is not None and not 0 < spec.port < 65536:
        raise UsageError(f"--port {spec.port} is not a valid port", "Give a number from 1 to 65535.")
    check_arguments(spec.args)
    get_listen_address(spec)
    get_overrides(spec, settings)


def check_spec_against_manifest(spec: ServerSpec, manifest: Manifest, settings: Settings) -> None:
    """Check that the server of `manifest` accepts the key, the arguments and the variables of `spec`."""
    _check_api_key(spec, manifest, settings)
    inherited_command = manifest.runtime.get("command", ()) if manifest.extensions.replace_entrypoint else ()
    if spec.args and is_dropping_arguments(inherited_command):
        cause = "The server's command is in the shell form, which ignores further arguments"
        raise UsageError(cause, f"Remove them, or use --env. {USE_EXEC_FORM}")
    if spec.force:
        return
    check_guards(manifest.extensions.guards, get_overrides(spec, settings))
    fix = (
        "If you trust its authors, run `tt-model serve` with `-- --trust-remote-code`. "
        "To serve it without that code, use --force instead."
    )
    check_remote_code(manifest, spec.args, fix)


def get_listen_address(spec: ServerSpec) -> str:
    """Return the IP address on which the server's port is published."""
    return ports.parse_listen_address(spec.host or "127.0.0.1")


def get_overrides(spec: ServerSpec, settings: Settings) -> Overrides:
    """Return the arguments, variables and secrets that `spec` and the user's environment add to the manifest's."""
    stored_secrets = _get_stored_secrets(spec)
    env, env_secrets = split_env(spec.env, {**settings.environ, **stored_secrets})
    secrets = {name: value for name, value in stored_secrets.items() if name not in spec.env} | env_secrets
    if settings.api_key:
        secrets[API_KEY_VARIABLE] = settings.api_key
    if validate_api_key(secrets.get(API_KEY_VARIABLE)) == "":
        raise UsageError(f"--env {API_KEY_VARIABLE} is empty", "Give it a value, or remove it to serve with no key.")
    if spec.with_token:
        token = find_token(settings)
        if not token:
            raise AuthenticationError(
                "--with-token is set, but you have no Hub token", "Run `tt-model login`, or set HF_TOKEN."
            )
        secrets["HF_TOKEN"] = token.value
    return Overrides(tuple(spec.args), env, secrets, spec.online)


def get_secret_sources(spec: ServerSpec, settings: Settings) -> dict[str, str]:
    """Map each secret that comes from the user's environment to the name of the variable that contains it."""
    secrets = get_overrides(spec, settings).secrets
    sources = {name: name for name, value in secrets.items() if settings.environ.get(name) == value}
    key_source = "TT_MODEL_API_KEY" if settings.api_key else sources.get(API_KEY_VARIABLE)
    if key_source:
        sources |= dict.fromkeys(KEY_VARIABLES, key_source)
    return sources


def compute_fingerprints(spec: ServerSpec, settings: Settings) -> dict[str, str]:
    """Return a fingerprint of each option that is set, for a container label. Secrets count only by their names."""
    overrides = get_overrides(spec, settings)
    options = {
        "server arguments": overrides.args,
        "--env": {**dict.fromkeys(spec.env), **overrides.env},
        "--online": spec.online,
        "--restart": spec.restart,
    }
    return {name: compute_fingerprint(value)[:8] for name, value in options.items() if value}


def encode_request_label(spec: ServerSpec, settings: Settings, nodes: Sequence[DeviceNode]) -> str:
    """Return, as JSON, the settings that the container's configuration does not show. A secret's value is null."""
    options = {
        "args": list(spec.args),
        "env": {**dict.fromkeys(spec.env), **get_overrides(spec, settings).env},
        "port": spec.port,
        "device_ids": [node.number for node in nodes] if spec.device_ids else None,
        "force": spec.force,
        "no_weights": not spec.weights,
        "no_published_cache": not spec.published_cache,
    }
    set_options = {name: value for name, value in options.items() if value}
    return json.dumps({"format": REQUEST_LABEL_FORMAT, **set_options}, separators=(",", ":"))


def get_startup_timeout(timeout: float | None, settings: Settings) -> float:
    """Return `timeout`, or else TT_MODEL_READY_TIMEOUT, or else the default, in seconds."""
    if timeout:
        return _parse_timeout(timeout, source="--timeout")
    value = settings.get("TT_MODEL_READY_TIMEOUT") or STARTUP_TIMEOUT_SECONDS
    return _parse_timeout(value, source="TT_MODEL_READY_TIMEOUT")


def _parse_timeout(value: str | float, *, source: str) -> float:
    try:
        seconds = float(value)
    except ValueError:
        seconds = math.nan
    if not seconds > 0:
        raise UsageError(f"{source} is not a positive number", "Give it in seconds, or leave it out.")
    return seconds


def _get_stored_secrets(spec: ServerSpec) -> dict[str, str]:
    """Return `spec.secrets` with the API key named `API_KEY_VARIABLE`, unless `spec.env` has its other name."""
    renamed_variables = KEY_VARIABLES - spec.env.keys()
    return {API_KEY_VARIABLE if name in renamed_variables else name: value for name, value in spec.secrets.items()}


def _check_api_key(spec: ServerSpec, manifest: Manifest, settings: Settings) -> None:
    kind = KINDS[manifest.kind]
    if settings.api_key and not kind.key_variable:
        raise ServerStateError(
            f"TT_MODEL_API_KEY is set, but a server of the kind {manifest.kind} does not check a key",
            "Unset it, keep the port on 127.0.0.1, and put a proxy that checks keys in front of the server.",
        )
    has_stored_key = API_KEY_VARIABLE in _get_stored_secrets(spec) and API_KEY_VARIABLE not in spec.env
    if has_stored_key and not kind.key_variable:
        raise ServerStateError(
            f"The server had an API key, but a server of the kind {manifest.kind} does not check one",
            "Run `tt-model stop` and then `tt-model serve` to serve it without a key.",
        )
    secrets = get_overrides(spec, settings).secrets
    api_key = secrets.get(API_KEY_VARIABLE) or validate_api_key(secrets.get(kind.key_variable or "")) or ""
    for character in kind.key_syntax:
        if character in api_key:
            raise UsageError(
                f"The API key contains `{character}`, "
                f"which a server of the kind {manifest.kind} reads as part of a list",
                "Choose a key without that character.",
            )

"""The registry credentials that `docker login` and `podman login` have saved."""

import base64
import json
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

lazy from docker.auth import AuthConfig
lazy from docker.errors import DockerException

from ttmodel.errors import AuthenticationError
from ttmodel.settings import Settings
from ttmodel.utils.formatting import decode_text


@dataclass(frozen=True)
class RegistryCredentials:
    """The credentials for one registry. At most one of the fields is set."""

    basic: str | None = field(default=None, repr=False)
    """The `Authorization` header for a user name and a password."""
    identity_token: str | None = field(default=None, repr=False)
    """A token that the registry's token service exchanges for access, as `az acr login` saves it."""


def find_saved_credentials(settings: Settings, host: str, repository: str) -> RegistryCredentials | None:
    """Return the credentials from the first file that has some for `repository` on `host`."""
    for path in filter(os.path.exists, _iter_auth_files(settings)):
        try:
            entry = _find_auth_entry(json.loads(decode_text(path.read_bytes()) or "{}"), host, repository)
        except (DockerException, OSError, ValueError, TypeError, AttributeError) as error:
            # A parser's message could quote the file, and with it a password.
            reason = error if isinstance(error, (DockerException, OSError)) else "it is not a valid login file"
            raise AuthenticationError(
                f"The login for {host} in {path} cannot be read: {reason}", "Fix that, and log in again."
            ) from None
        if entry.get("identitytoken"):
            return RegistryCredentials(identity_token=entry["identitytoken"])
        if entry.get("username"):
            user_and_password = f"{entry['username']}:{entry.get('password', '')}"
            return RegistryCredentials(basic=f"Basic {base64.b64encode(user_and_password.encode()).decode()}")
    return None


def _iter_auth_files(settings: Settings) -> Iterator[Path]:
    explicit_path = settings.get("REGISTRY_AUTH_FILE")
    if explicit_path:
        yield Path(explicit_path)
    yield Path(settings.get("DOCKER_CONFIG") or Path.home() / ".docker", "config.json")
    runtime_directory = settings.get("XDG_RUNTIME_DIR")
    yield (
        Path(runtime_directory, "containers/auth.json")
        if runtime_directory
        else Path(f"/run/containers/{os.getuid()}/auth.json")
    )
    yield Path(settings.get("XDG_CONFIG_HOME") or Path.home() / ".config", "containers/auth.json")


def _find_auth_entry(config: Mapping[str, Any], host: str, repository: str) -> dict[str, Any]:
    """Return the entry of `repository`. Podman can save one for a namespace, and the longest match is used."""
    entries = config.get("auths") or {}
    name = f"{host}/{repository}/"
    namespace_keys = sorted((key for key in entries if name.startswith(f"{key}/")), key=len, reverse=True)
    host_keys = (key for key in entries if "://" in key or "/" not in key or key.endswith(("/v1/", "/v2/")))
    auths = {host: entries[namespace_keys[0]]} if namespace_keys else {key: entries[key] for key in host_keys}
    helpers = {key: config[key] for key in ("credsStore", "credHelpers") if config.get(key)}
    auth_entry = AuthConfig({"auths": AuthConfig.parse_auth(auths), **helpers}).resolve_authconfig(host)
    return {key.lower(): value for key, value in (auth_entry or {}).items()}

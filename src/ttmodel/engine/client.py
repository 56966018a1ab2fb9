"""The connection to Docker or Podman, and what its failures mean."""

import logging
import os
import shutil
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any
lazy from ssl import SSLError

lazy from docker import APIClient
lazy from docker.context import ContextAPI
lazy from docker.errors import APIError, DockerException
lazy from docker.utils import kwargs_from_env
lazy from requests import RequestException
lazy from urllib3.exceptions import HTTPError

from ttmodel.engine.storage import find_image_directory, has_containerd_store
from ttmodel.errors import EngineError
from ttmodel.settings import Settings
lazy from ttmodel.engine.session import WRITE_TIMEOUT_SECONDS, EngineSession
lazy from ttmodel.launch.vendors import EngineCapabilities

log = logging.getLogger(__name__)

DEFAULT_SOCKET = "unix:///var/run/docker.sock"
FAIL_FAST_SECONDS = 30
"""After the engine has timed out on a request, further ones fail immediately for this long."""
RESTART_FIX = "Start it again (`sudo systemctl restart docker`), then run the command again."


class EngineConnectionError(EngineError):
    """The engine cannot be reached, or it stopped responding."""


class EngineTimeoutError(EngineError):
    """The engine accepted a request and did not respond in time. Even a command that needs no engine reports it."""


class EngineApiError(EngineError):
    """The engine responded with an error."""


class EngineNotFoundError(EngineApiError):
    """The container or image does not exist."""


class EngineConflictError(EngineApiError):
    """The state of the container or image does not allow the operation."""


class NameInUseError(EngineApiError):
    """Another container has the same name."""


class PortBindingError(EngineApiError):
    """The port cannot be published, because something else has bound it."""


class NoGpuSupportError(EngineApiError):
    """The engine has no driver for NVIDIA GPUs."""


# The engine reports these failures only in its message, often with status 500. The first match applies.
PHRASES_BY_ERROR_TYPE: dict[type[EngineApiError], tuple[str, ...]] = {
    PortBindingError: ("port is already allocated", "address already in use"),
    NameInUseError: ("already in use",),
    NoGpuSupportError: ("could not select device driver", "failed to discover gpu vendor", "unresolvable cdi devices"),
    EngineNotFoundError: ("no such container", "container has already been removed", "image not known"),
}
ERROR_TYPE_BY_STATUS: dict[int | None, type[EngineApiError]] = {404: EngineNotFoundError, 409: EngineConflictError}


@dataclass(frozen=True)
class EngineInfo:
    """The type, version and configuration of the engine."""

    name: str
    version: str
    rootless: bool
    containerd_store: bool
    runtimes: tuple[str, ...]
    cdi: bool
    data_root: Path
    """The directory that grows when an image is loaded."""
    remaps_users: bool
    log_driver: str
    has_init: bool


class ContainerEngine:
    """The connection to the engine. It opens on first use, so commands that need no engine work without one."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.layers_by_image: dict[str, Sequence[str]] = {}
        """The layers of each image id that has been looked up. They never change."""
        self._fail_fast_deadline = 0.0

    @cached_property
    def docker_context(self) -> dict[str, Any]:
        """The `base_url` and `tls` of the current Docker context. `DOCKER_HOST` replaces the context."""
        if self.settings.get("DOCKER_HOST"):
            return {}
        try:
            return dict(ContextAPI.kwargs_from_context(environment=self.settings.environ))
        except Exception as error:
            raise EngineConnectionError(
                f"The current Docker context cannot be used: {error}",
                "Choose another one with `docker context use`, or set DOCKER_HOST.",
            ) from error

    @cached_property
    def address(self) -> str:
        """The first of these that is available: `DOCKER_HOST`, the current Docker context, or a standard socket."""
        docker_host = self.settings.get("DOCKER_HOST")
        if docker_host:
            return docker_host
        context_address = self.docker_context.get("base_url")
        if context_address and not context_address.endswith("/var/run/docker.sock"):
            return str(context_address)
        runtime_directory = self.settings.get("XDG_RUNTIME_DIR") or f"/run/user/{os.getuid()}"
        sockets = (
            "/var/run/docker.sock",
            f"{runtime_directory}/docker.sock",
            f"{runtime_directory}/podman/podman.sock",
            "/run/podman/podman.sock",
        )
        return next((f"unix://{path}" for path in sockets if os.access(path, os.W_OK)), DEFAULT_SOCKET)

    @cached_property
    def api(self) -> APIClient:
        if self.address.startswith("ssh://"):
            raise EngineConnectionError(
                f"The Docker engine at {self.address} is on another machine, which cannot read the weights on this one",
                "Run tt-model on that machine, or point DOCKER_HOST at a local engine.",
            )
        self._check_recent_timeout()
        try:
            tls = self.docker_context.get("tls") or kwargs_from_env(dict(self.settings.environ)).get("tls", False)
            api = EngineSession(self.address, version="auto", timeout=WRITE_TIMEOUT_SECONDS, tls=tls)
        except (DockerException, OSError, ValueError) as error:
            self._check_recent_timeout(error)
            raise self._create_connection_error(error) from error
        log.debug("Connected to the engine, which has API version %s", api.api_version)
        api.hooks["response"].append(_log_response)
        return api

    def get_url(self, path: str) -> str:
        """Return the URL of an API `path`, for the few requests that the library has no method for."""
        return f"{self.api.base_url}/v{self.api.api_version}/{path}"

    def connect(self) -> None:
        """Connect now, so that a missing engine is reported before a download starts."""
        _ = self.api

    def refresh(self) -> None:
        """Discard the cached `info` and `runtime`, because the engine may have been reconfigured."""
        vars(self).pop("info", None)
        vars(self).pop("runtime", None)

    @cached_property
    def runtime(self) -> EngineCapabilities:
        """What a launch needs to know about this engine."""
        info = self.info
        return EngineCapabilities(
            info.name, info.rootless, info.runtimes, info.cdi, info.remaps_users, info.log_driver, info.has_init
        )

    @cached_property
    def info(self) -> EngineInfo:
        with self.translate_errors():
            info = self.api.info()
        security = " ".join(info.get("SecurityOptions") or ())
        rootless = "name=rootless" in security
        is_podman = "BuildahVersion" in info
        return EngineInfo(
            name="podman" if is_podman else "docker",
            version=info.get("ServerVersion", ""),
            rootless=rootless,
            containerd_store=has_containerd_store(info),
            runtimes=tuple(info.get("Runtimes") or ()),
            cdi=bool(info.get("CDISpecDirs")) or is_podman,
            data_root=find_image_directory(info, rootless, self.settings.host_root),
            remaps_users="name=userns" in security,
            log_driver=info.get("LoggingDriver") or "",
            has_init=_has_init(info, is_podman=is_podman),
        )

    @contextmanager
    def translate_errors(self, action: str = "complete a request") -> Iterator[None]:
        """Convert the Docker library's exceptions in the block into `EngineError`s that name `action`."""
        self._check_recent_timeout()
        try:
            yield
        except APIError as error:
            raise classify_engine_error(action, str(error.explanation), error.status_code) from error
        except (RequestException, HTTPError, ConnectionError, TimeoutError) as error:
            self._check_recent_timeout(error)
            raise EngineConnectionError(
                f"The Docker engine at {self.address} stopped responding", RESTART_FIX
            ) from error

    def _check_recent_timeout(self, error: Exception | None = None) -> None:
        """Raise after a recent timeout, so that each step of a command's cleanup does not wait as long again."""
        if _find_cause(error, TimeoutError):
            self._fail_fast_deadline = time.monotonic() + FAIL_FAST_SECONDS
        if time.monotonic() < self._fail_fast_deadline:
            raise EngineTimeoutError(
                f"The Docker engine at {self.address} does not respond in time",
                f"If it is only busy, try again later. Otherwise it hangs. {RESTART_FIX}",
            ) from error

    def _create_connection_error(self, error: Exception) -> EngineConnectionError:
        tls_error = _find_cause(error, SSLError)
        if tls_error:
            return EngineConnectionError(
                f"The TLS connection to the Docker engine at {self.address} failed: {tls_error}",
                "Check the certificates of the Docker context, or those in DOCKER_CERT_PATH.",
            )
        if _find_cause(error, PermissionError):
            return EngineConnectionError(
                f"You do not have permission to use the Docker engine's socket {self.address}",
                "Join its group with `sudo usermod -aG docker $USER` and log in again, or use a rootless engine.",
            )
        if self.address != DEFAULT_SOCKET:
            fix = "Start it, or fix DOCKER_HOST or the Docker context."
        elif shutil.which("podman") and not shutil.which("dockerd"):
            fix = "Start Podman's socket with `systemctl --user enable --now podman.socket`."
        else:
            fix = "Start it with `sudo systemctl start docker`. On Debian and Ubuntu, the package is docker.io."
        return EngineConnectionError(f"No Docker engine responds at {self.address}", fix)


def classify_engine_error(action: str, message: str, status: int | None = None) -> EngineApiError:
    """Classify an error that the engine reported. No other code reads the engine's messages."""
    text = message.lower()
    matches = (
        error_type for error_type, phrases in PHRASES_BY_ERROR_TYPE.items() if any(phrase in text for phrase in phrases)
    )
    error_type = next(matches, ERROR_TYPE_BY_STATUS.get(status, EngineApiError))
    fix = "Fix that problem, then run the command again."
    if "no space left" in text:
        fix = (
            "Free some space in its data directory (`docker system df` shows what uses it), then run the command again."
        )
    elif "does not support reading" in text:
        fix = "Read the log where the engine sends it, or set `log-driver` to `local` in /etc/docker/daemon.json."
    return error_type(f"The engine could not {action}: {message}", fix)


def _has_init(info: dict[str, Any], *, is_podman: bool) -> bool:
    """Distributions package the init program separately. Docker reports whether it has one, and Podman does not."""
    if is_podman:
        return any(os.access(f"{directory}/podman/catatonit", os.X_OK) for directory in ("/usr/libexec", "/usr/lib"))
    return (info.get("InitCommit") or {}).get("ID") != "N/A"


def _find_cause(error: BaseException | None, error_type: type[BaseException]) -> BaseException | None:
    """Return the first `error_type` among the causes of `error`. The libraries wrap a socket's error many times."""
    while error and not isinstance(error, error_type):
        error = error.__cause__ or error.__context__
    return error


def _log_response(response: Any, **options: object) -> None:
    log.debug("%s %s %d", response.request.method, response.request.path_url.partition("?")[0], response.status_code)

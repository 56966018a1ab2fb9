"""The values that `ServerManager` takes and returns."""

import os
import threading
from dataclasses import dataclass, field

from ttmodel.engine.servers import ServerInstance
from ttmodel.launch.launch import format_container_name
from ttmodel.launch.spec import ServerSpec, StartOptions
from ttmodel.manifest.profiles import Profile
from ttmodel.manifest.version import PackageVersion


@dataclass(frozen=True)
class StartRequest:
    """A server to start, from a version whose image and files are on this machine."""

    version: PackageVersion
    image_id: str
    profile: Profile
    spec: ServerSpec
    options: StartOptions = field(default_factory=StartOptions)

    @property
    def container_name(self) -> str:
        return get_container_name(self.version, self.profile, self.spec)


@dataclass(frozen=True)
class Reservation:
    """The devices and the port that a reservation container has secured for one server."""

    container_ids: frozenset[str] = frozenset()
    """The reservation containers, and any others whose devices and ports the server may use."""
    device_ids: tuple[int, ...] | None = None
    port: int | None = None
    excluded_ports: frozenset[int] = frozenset()
    cancel_event: threading.Event | None = None
    """Setting it ends a wait for devices with `CancelledError`."""


@dataclass(frozen=True)
class StartResult:
    """A running server."""

    server: ServerInstance
    is_new: bool
    """False if it was already running."""


def get_container_name(version: PackageVersion, profile: Profile, spec: ServerSpec) -> str:
    """Return the name of the container that serves `version` with `profile` and the `name` of `spec`."""
    return format_container_name(version.id, profile.name, spec.name or None, os.getuid())

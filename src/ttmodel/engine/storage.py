"""Finds the directory in which the engine stores its images."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any
lazy import tomllib

from ttmodel.errors import suppress_and_log

SYSTEM_SOCKETS = ("/run/containerd/containerd.sock", "/var/run/containerd/containerd.sock")


def has_containerd_store(info: Mapping[str, Any]) -> bool:
    """Return whether the engine whose `/info` response is `info` stores its images in containerd."""
    return "containerd.snapshotter" in str(info.get("DriverStatus"))


def find_image_directory(info: Mapping[str, Any], rootless: bool, host_root: Path) -> Path:
    """Return the directory of the engine's images.

    The system's containerd ignores Docker's data root. One that Docker starts for itself stores its data under it.
    """
    data_root = Path(info.get("DockerRootDir") or "/var/lib/docker")
    if rootless or not has_containerd_store(info):
        return data_root
    address = (info.get("Containerd") or {}).get("Address")  # Docker reports this from version 27.
    if address:
        is_system_containerd = address in SYSTEM_SOCKETS
    else:
        is_system_containerd = not os.access(data_root / "containerd/daemon", os.F_OK)
    return _read_containerd_root(host_root) if is_system_containerd else data_root


def _read_containerd_root(host_root: Path) -> Path:
    with suppress_and_log(OSError, ValueError):
        settings = tomllib.loads((host_root / "etc/containerd/config.toml").read_text("utf-8-sig"))
        root = Path(str(settings.get("root", "")))
        if root.is_absolute():
            return root
    return Path("/var/lib/containerd")

"""The service through which the others observe the host."""

from pathlib import Path

lazy from ttmodel.host.machine import read_host_info
lazy from ttmodel.launch.host_info import HostInfo


class HostInspector:
    """Reads the accelerators, drivers and memory of the host under `host_root`, and caches the result."""

    def __init__(self, *, host_root: Path) -> None:
        self._host_root = host_root
        self._info: HostInfo | None = None

    @property
    def info(self) -> HostInfo:
        """The host as it was at the first use after the last `refresh`."""
        info = self._info
        if info is None:
            info = read_host_info(self._host_root)
            self._info = info
        return info

    def refresh(self) -> None:
        """Discard the cached information, because devices can appear or disappear during a wait."""
        self._info = None

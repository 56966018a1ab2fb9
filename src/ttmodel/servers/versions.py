"""Finds the package version that a server runs."""

from collections.abc import Callable
from dataclasses import replace

from ttmodel.engine.servers import ServerInstance
from ttmodel.errors import Error, NotInstalledError, ServerStateError, suppress_and_log
from ttmodel.launch.host_info import HostInfo
from ttmodel.launch.spec import ServerSpec
from ttmodel.manifest.examples import Example
from ttmodel.manifest.model import Manifest
from ttmodel.storage import LocalStorage
lazy from ttmodel.manifest.version import PackageVersion
lazy from ttmodel.packages.runtime_options import CPU_PROFILE
lazy from ttmodel.store.index import InstalledPackage


class ServerVersions:
    """Reads the index for the commands that observe servers.

    Containers describe their servers, so only `get_version` fails if the index cannot be read. `is_allowed` says
    whether the trust policy accepts a version.
    """

    def __init__(self, *, storage: LocalStorage, is_allowed: Callable[[PackageVersion], bool]) -> None:
        self._storage = storage
        self._is_allowed = is_allowed

    def get_version(self, server: ServerInstance) -> PackageVersion:
        """Return the version that `server` runs. Its record is kept for as long as the container exists."""
        versions = [version for _, version in self._storage.index.iter_records() if server.runs_version(version)]
        if not versions:
            raise NotInstalledError(
                f"The version that {server.name} ran is no longer on this machine", "Run `tt-model up`."
            )
        candidates = [version for version in versions if version.id == server.package_id] or versions
        if len(candidates) == 1:
            return candidates[0]
        # A later revision of the same content may have the signature that the policy now requires.
        return min(candidates, key=lambda version: (not self._is_allowed(version), version.revision != server.revision))

    def find_installed(self, package_id: str) -> InstalledPackage | None:
        """Return the installed package, or None if it is not installed or the index cannot be read."""
        with suppress_and_log(Error, OSError):
            return self._storage.index.get_if_valid(package_id)
        return None

    def list_installed_ids(self) -> list[str] | None:
        """Return the ids of the installed packages, or None if the index cannot be read."""
        with suppress_and_log(Error, OSError):
            return self._storage.index.list_ids()
        return None

    def has_single_profile(self, package_id: str) -> bool:
        """Return whether the package is installed and has exactly one profile."""
        installed = self.find_installed(package_id)
        return installed is not None and len(installed.current.manifest.profiles) == 1

    def list_examples(self, server: ServerInstance) -> tuple[Example, ...]:
        """Return the example requests of the version that `server` runs, if its record can be read."""
        with suppress_and_log(Error, OSError):
            for _, version in self._storage.index.iter_records():
                if server.runs_version(version):
                    return version.manifest.extensions.examples
        return ()


def get_spec_for_manifest(server: ServerInstance, manifest: Manifest, host_info: HostInfo) -> ServerSpec:
    """Return the spec that starts `server` again with `manifest`, including the devices that the user selected."""
    spec = server.spec
    if spec is None:
        raise ServerStateError(
            f"An earlier program started the server of {server.package_id}, and did not record its settings",
            "Stop it, and serve it again with its options.",
        )
    if manifest.extensions.plain and (spec.profile == CPU_PROFILE) != (manifest.arch == "cpu"):
        return replace(spec, profile=None)  # A plain model has moved to or from the CPU.
    if server.has_fixed_devices:
        return replace(spec, device_ids=server.get_device_ids(host_info))
    return spec

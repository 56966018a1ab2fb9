"""Combines a version, a profile, a server's settings and its devices into a `Launch`."""

import os
from dataclasses import replace

from ttmodel.events import Reporter
from ttmodel.host.groups import find_reading_groups
from ttmodel.host.inspector import HostInspector
from ttmodel.launch import labels
from ttmodel.launch.host_info import DeviceNode
from ttmodel.launch.launch import Launch, Placement, make_launch
from ttmodel.launch.model_files import find_gguf_files, get_gguf_files, uses_gguf_from_weights
from ttmodel.launch.overrides import Overrides
from ttmodel.launch.spec import ServerSpec
from ttmodel.launch.vendors import EngineCapabilities
from ttmodel.launch.workload import Workload, make_workload
from ttmodel.manifest.file import File
from ttmodel.manifest.kinds import API_KEY_VARIABLE, KINDS
from ttmodel.manifest.profiles import Profile
from ttmodel.manifest.version import PackageVersion
from ttmodel.servers.specs import compute_fingerprints, encode_request_label, get_listen_address, get_overrides
from ttmodel.settings import Settings
from ttmodel.storage import LocalStorage
from ttmodel.store.caches import get_compile_cache
lazy from ttmodel.packages.mounts import MountManager
lazy from ttmodel.packages.weights_metadata import WeightsResolver


def create_workload(version: PackageVersion, profile: Profile, overrides: Overrides) -> Workload:
    """Return what a container runs for `version`. Raises an error if its weights lack the GGUF file that it names."""
    if uses_gguf_from_weights(version.manifest):
        get_gguf_files(version.manifest, version.weights[0])
    image_env = version.image.env if version.image else ()
    return make_workload(version.id, version.manifest, profile, version.weights, overrides, image_env)


def warn_if_open(reporter: Reporter, settings: Settings, spec: ServerSpec, version: PackageVersion) -> None:
    """Warn if the server of `spec` would accept requests without a key from other machines."""
    key_variable = KINDS[version.manifest.kind].key_variable
    secrets = get_overrides(spec, settings).secrets
    has_key = key_variable and (API_KEY_VARIABLE in secrets or key_variable in secrets)
    address = get_listen_address(spec)
    if has_key or address.startswith(("127.", "::1")):
        return
    fix = "Set TT_MODEL_API_KEY to require a key" if key_variable else "Prefer a proxy that checks keys"
    reporter.warn(f"--host {address} lets anyone who can reach this machine use the server. {fix}")


class LaunchFactory:
    """Creates the launch of a server on this host."""

    def __init__(
        self,
        *,
        mounts: MountManager,
        weights_resolver: WeightsResolver,
        host: HostInspector,
        storage: LocalStorage,
        settings: Settings,
    ) -> None:
        self._mounts = mounts
        self._weights_resolver = weights_resolver
        self._host = host
        self._storage = storage
        self._settings = settings

    def create_launch(
        self,
        version: PackageVersion,
        profile: Profile,
        spec: ServerSpec,
        *,
        image: str,
        runtime: EngineCapabilities,
        nodes: tuple[DeviceNode, ...],
        port: int,
    ) -> Launch:
        """Return the launch that runs the image with the id or tag `image` on `nodes`, and listens on `port`."""
        mounts = self._mounts.list_mounts(version, profile)
        read_only_paths = [mount.source for mount in mounts if mount.read_only]
        server_labels = {labels.REQUEST: encode_request_label(spec, self._settings, nodes)}
        if version.revision:
            server_labels[labels.REVISION] = version.revision
        if spec.stack:
            server_labels |= spec.stack.to_labels()
        placement = Placement(
            image=image,
            host_info=self._host.info,
            runtime=runtime,
            nodes=nodes,
            uid=os.getuid(),
            gid=os.getgid(),
            address=get_listen_address(spec),
            port=port,
            mounts=mounts,
            groups=find_reading_groups(read_only_paths, skip_owned=runtime.rootless),
            cache=str(get_compile_cache(self._storage.layout, version, profile).directory),
            instance=spec.name or None,
            restart=spec.restart,
            image_labels=version.image.labels if version.image else (),
            settings={"version": version.content[:8], **compute_fingerprints(spec, self._settings)},
            labels=server_labels,
        )
        workload = create_workload(self.list_gguf_files(version), profile, get_overrides(spec, self._settings))
        return make_launch(workload, placement)

    def list_gguf_files(self, version: PackageVersion) -> PackageVersion:
        """Return `version` with the files of its weights listed, if llama.cpp's command has to name one of them.

        The Hub lists them, or else the weights cache does.
        """
        if not uses_gguf_from_weights(version.manifest) or find_gguf_files(version.manifest, version.weights[0]):
            return version
        pinned_version, _ = self._weights_resolver.pin_weights(version)
        pin, *other_pins = pinned_version.weights
        if pin.files is None and pin.commit:
            cached_paths = self._storage.weights.list_snapshot_files(pin)
            if cached_paths:
                pin = replace(pin, files=tuple(File.from_bytes(path, b"") for path in cached_paths))
        return replace(version, weights=(pin, *other_pins))

"""Plans the pods of one server. It installs nothing, and reads only weights that lack a sha256."""

import posixpath
from dataclasses import replace
from typing import NamedTuple

from ttmodel.compile_cache.candidates import pin_to_revision
from ttmodel.errors import Error, ExportError
from ttmodel.export.formats import kubernetes
from ttmodel.export.formats.cluster import ClusterOptions
from ttmodel.export.formats.pod_plan import PodContents
from ttmodel.export.inputs import check_utf8
from ttmodel.launch import labels
from ttmodel.launch.model_files import get_weights_alias
from ttmodel.launch.vendors import BOARD_ARCHS
from ttmodel.launch.workload import Workload
from ttmodel.manifest.kinds import KINDS
from ttmodel.servers.launcher import create_workload
from ttmodel.servers.specs import check_spec_against_manifest, get_overrides
from ttmodel.utils.formatting import format_list
lazy from ttmodel.events import Reporter
lazy from ttmodel.export.pod_contents import PodContentsBuilder
lazy from ttmodel.export.pod_image import PodImage
lazy from ttmodel.launch.spec import ServerSpec
lazy from ttmodel.manifest.model import Manifest
lazy from ttmodel.manifest.pins import PinnedWeights
lazy from ttmodel.manifest.version import PackageVersion
lazy from ttmodel.packages.candidates import ResolvedPackage
lazy from ttmodel.packages.weights_checksums import WeightsHasher
lazy from ttmodel.packages.weights_metadata import WeightsResolver
lazy from ttmodel.settings import Settings


class Deployment(NamedTuple):
    """Everything that the Kubernetes objects of one server are rendered from."""

    workload: Workload
    cluster: ClusterOptions
    contents: PodContents


class PodPlanner:
    """Checks that a package can run in a pod, and plans its deployment."""

    def __init__(
        self,
        *,
        weights_resolver: WeightsResolver,
        weights_hasher: WeightsHasher,
        contents_builder: PodContentsBuilder,
        settings: Settings,
        reporter: Reporter,
    ) -> None:
        self._weights_resolver = weights_resolver
        self._weights_hasher = weights_hasher
        self._contents_builder = contents_builder
        self._settings = settings
        self._reporter = reporter

    def check(self, manifest: Manifest, spec: ServerSpec) -> None:
        """Raise unless `serve` would accept `spec` for `manifest`, and a pod can run that server."""
        manifest.get_profile(spec.profile)
        check_spec_against_manifest(spec, manifest, self._settings)
        plain = manifest.extensions.plain
        if plain and not plain.runtime and KINDS[manifest.kind].loads_gguf:
            raise ExportError(
                "A pod fetches its weights with the image's python3, and llama.cpp's own images have no Python",
                "Use `export compose` or `export systemd`, or build a package of the kind llama-cpp that has Python.",
            )
        alias = get_weights_alias(manifest)
        if alias:
            raise ExportError(
                f"The image looks for its weights under the id {alias}, but a pod has them only under their own id",
                "Use `export compose` or `export systemd`.",
            )

    def plan(self, package: ResolvedPackage, spec: ServerSpec, cluster: ClusterOptions, image: PodImage) -> Deployment:
        """Return the deployment of `package`, which has passed `check` and has its launch metadata."""
        version = self._list_weights(package.version)
        if labels.STACK in cluster.annotations:  # The lockfile of a stack also decides which published caches are used.
            version = pin_to_revision(version)
        overrides = get_overrides(spec, self._settings)
        workload = create_workload(version, version.manifest.get_profile(spec.profile), overrides)
        contents = self._contents_builder.build(version, workload, image, overrides)
        check_utf8(*workload.command_template, *workload.env.values(), *contents.fetch_env.values())
        self._report_cluster_requirements(cluster, contents)
        self._report_pod_limitations(workload, contents)
        if workload.secrets:
            secret_name = cluster.secret or cluster.get_resource_name(workload)
            self._reporter.info(f"The pods start once the Secret {secret_name} holds {format_list(workload.secrets)}")
        return Deployment(workload, cluster, contents)

    def _list_weights(self, version: PackageVersion) -> PackageVersion:
        """Return `version` with its weights pinned. A pod can list the files of a commit, but must not choose one."""
        version, errors = self._weights_resolver.pin_weights(version)
        if errors and not all(pin.commit for pin in version.weights):
            raise errors[0]
        version, errors_by_pin = self._weights_resolver.list_inferred_weights(version)
        for error in (*errors, *errors_by_pin.values()):
            self._reporter.warn(error.cause)
        weights = tuple(self._ensure_sha256(version, pin) for pin in version.weights)
        inferred_listings = []
        for pin in version.inferred_listings:
            try:
                inferred_listings.append(self._ensure_sha256(version, pin))
            except Error as hashing_error:  # A pod starts without inferred weights.
                self._reporter.warn(hashing_error.cause)
        return replace(version, weights=weights, inferred_listings=tuple(inferred_listings))

    def _ensure_sha256(self, version: PackageVersion, pin: PinnedWeights) -> PinnedWeights:
        """Add the sha256 of the files in a Xet V2 repo, because a pod has no library that computes a Xet hash."""
        if pin.has_xet_digests:
            return self._weights_hasher.add_sha256(version, pin)
        return pin

    def _report_cluster_requirements(self, cluster: ClusterOptions, contents: PodContents) -> None:
        if contents.weights_bytes is None and not cluster.volume_claim:
            self._reporter.warn(
                "The Hub did not list the weights, so the pods will list them. "
                f"The volume size of {kubernetes.compute_volume_gib(contents)} GiB is a guess"
            )
        board = cluster.devices.board
        if board and board not in BOARD_ARCHS:
            self._reporter.warn(f"tt-model does not know the board {board}. The pods wait until the driver offers one")
        if cluster.replicas > 1 and not (cluster.storage_class or cluster.volume_claim):
            self._reporter.info(
                "Replicas share a ReadWriteMany volume. If the default class lacks that mode, use --storage-class"
            )

    def _report_pod_limitations(self, workload: Workload, contents: PodContents) -> None:
        if kubernetes.needs_python(workload, contents):
            if _can_lack_python(workload):
                self._reporter.info("The pods fetch the weights with the image's python3, so the image must have one")
            return
        probe = workload.readiness_probe
        if probe.ready_line:
            condition = f"{probe.health_path} responds with 200" if probe.health_path else "its port is open"
            self._reporter.info(
                f"Kubernetes cannot read a ready line, so a pod is ready once {condition}. "
                "`extensions.health` changes that"
            )
        if contents.data_directories:
            self._reporter.info(
                "The pods cannot migrate persistent data. If an earlier tt-model exported this server, first move "
                f"caches/*/persistent/* on its volume into {posixpath.dirname(contents.data_directories[0])}/"
            )


def _can_lack_python(workload: Workload) -> bool:
    kind = KINDS[workload.manifest.kind]
    return kind.loads_gguf or (kind.is_custom and "python" not in workload.command_template[0])

"""`info` and `profiles`: describes a package, whether it is installed or not. Only metadata is downloaded."""

from dataclasses import dataclass

from ttmodel.errors import Error, suppress_and_log
from ttmodel.launch.scheduling import can_run_profile
from ttmodel.manifest.model import Manifest
from ttmodel.manifest.version import PackageVersion
from ttmodel.packages.candidates import PackageCandidate
from ttmodel.packages.policy import Signer, TrustPolicy
from ttmodel.packages.runtime_options import DEFAULT_RUNTIME_OPTIONS, RuntimeOptions
from ttmodel.packages.targets import ArchiveTarget, Target
lazy from ttmodel.host.inspector import HostInspector
lazy from ttmodel.packages.archives import get_archived_version
lazy from ttmodel.packages.local_builds import read_starter_manifest
lazy from ttmodel.packages.locator import PackageLocator
lazy from ttmodel.packages.lookup import PackageLookup
lazy from ttmodel.packages.metadata import MetadataResolver
lazy from ttmodel.packages.weights_metadata import WeightsResolver
lazy from ttmodel.remotes.archive import open_archive_source
lazy from ttmodel.storage import LocalStorage


@dataclass(frozen=True)
class PackageInfo:
    """The description of one version of a package."""

    id: str
    manifest: Manifest
    version: PackageVersion | None
    """It is None for a starter before its first build."""
    installed: bool
    runnable_profiles: list[str]
    """The profiles for which this host has enough chips, whether they are free or not."""
    signatures: list[Signer]

    @property
    def revision(self) -> str | None:
        return self.version.revision if self.version else None


class PackageInspector:
    """Describes a package. One that the trust policy rejects is described too, with its signers as untrusted."""

    def __init__(
        self,
        *,
        storage: LocalStorage,
        host: HostInspector,
        lookup: PackageLookup,
        locator: PackageLocator,
        metadata: MetadataResolver,
        weights_resolver: WeightsResolver,
        policy: TrustPolicy,
    ) -> None:
        self._storage = storage
        self._host = host
        self._lookup = lookup
        self._locator = locator
        self._metadata = metadata
        self._weights_resolver = weights_resolver
        self._policy = policy

    def inspect(
        self, target: Target | None, *, with_sizes: bool = False, runtime: RuntimeOptions = DEFAULT_RUNTIME_OPTIONS
    ) -> PackageInfo:
        """Describe `target`, which may be an archive.

        With `with_sizes`, the image and the weights are resolved too. A failure leaves that size unknown.
        """
        if isinstance(target, ArchiveTarget):
            with open_archive_source(target.path) as archive:
                candidate = PackageCandidate(get_archived_version(archive))
            return self._describe(candidate)
        starter_id = self._lookup.get_starter_id(target)
        if starter_id and not self._storage.index.get_if_valid(starter_id):
            manifest = read_starter_manifest(starter_id)
            return PackageInfo(starter_id, manifest, None, False, self._list_runnable_profiles(manifest), [])
        candidate = self._locator.locate(target, runtime=runtime)
        if with_sizes and not candidate.installed_version and not candidate.version.plain:
            with suppress_and_log(Error):
                candidate = self._metadata.resolve_image(candidate)
            version, _ = self._weights_resolver.pin_weights(candidate.version)
            candidate = candidate.with_version(version)
        return self._describe(candidate)

    def _describe(self, candidate: PackageCandidate) -> PackageInfo:
        version = candidate.version
        return PackageInfo(
            id=version.id,
            manifest=version.manifest,
            version=version,
            installed=bool(candidate.installed_version),
            runnable_profiles=self._list_runnable_profiles(version.manifest),
            signatures=self._policy.list_signers(candidate),
        )

    def _list_runnable_profiles(self, manifest: Manifest) -> list[str]:
        host_info = self._host.info
        return [profile.name for profile in manifest.profiles if can_run_profile(host_info, manifest.arch, profile)]

"""Hashes the files of an installed package or an archive, and fetches corrupt installed files again."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, override

from ttmodel.engine import images
from ttmodel.errors import Error, IntegrityError
from ttmodel.events import Reporter, StepEvent
from ttmodel.packages.archives import get_archived_version
from ttmodel.packages.candidates import PackageCandidate, ResolvedPackage
from ttmodel.packages.local_files import LocalFiles
from ttmodel.packages.local_package import InstallOptions
from ttmodel.packages.policy import Signer, TrustPolicy
from ttmodel.transfer.protocols import Destination
from ttmodel.utils.formatting import format_count, format_size
lazy from ttmodel.engine.client import ContainerEngine
lazy from ttmodel.manifest.file import File
lazy from ttmodel.manifest.pins import PinnedWeights
lazy from ttmodel.manifest.version import PackageVersion
lazy from ttmodel.packages.hashing import FileHasher
lazy from ttmodel.packages.installer import Installer
lazy from ttmodel.packages.resolver import Resolver
lazy from ttmodel.packages.weights_metadata import WeightsResolver
lazy from ttmodel.remotes.archive import open_archive_source
lazy from ttmodel.remotes.archive_contents import list_member_files
lazy from ttmodel.storage import LocalStorage
lazy from ttmodel.transfer.copy import copy_files
lazy from ttmodel.transfer.transfer import Transfer


@dataclass(frozen=True)
class VerifyResult:
    """The files that `verify` has hashed, and what is wrong with them."""

    package: str
    files: int
    bytes: int
    problems: list[str] = field(default_factory=list)
    repaired: bool = False
    signatures: list[Signer] = field(default_factory=list)
    policy_error: Error | None = None
    """The reason why the trust policy rejects the package."""

    def raise_errors(self) -> None:
        """Raise if the trust policy rejects the package, or if it has problems that were not repaired."""
        if self.policy_error:
            raise self.policy_error
        if self.problems and not self.repaired:
            raise IntegrityError(
                f"{self.package} has {format_count(len(self.problems), 'problem')}",
                f"Run `tt-model verify {self.package} --repair`.",
                self.problems,
            )

    def to_json(self) -> dict[str, Any]:
        """Return the object that `--json` prints."""
        return {
            "package": self.package,
            "files": self.files,
            "bytes": self.bytes,
            "problems": self.problems,
            "repaired": self.repaired,
            "signatures": [asdict(signer) for signer in self.signatures],
        }


class InstallVerifier:
    """Verifies and repairs the blobs, weights and image of an installed version."""

    def __init__(
        self,
        *,
        storage: LocalStorage,
        engine: ContainerEngine,
        reporter: Reporter,
        resolver: Resolver,
        weights_resolver: WeightsResolver,
        hasher: FileHasher,
        installer: Installer,
    ) -> None:
        self._storage = storage
        self._engine = engine
        self._reporter = reporter
        self._resolver = resolver
        self._weights_resolver = weights_resolver
        self._hasher = hasher
        self._installer = installer

    def verify(self, candidate: PackageCandidate, *, repair: bool) -> VerifyResult:
        """Hash the files of `candidate`. With `repair`, fetch the corrupt ones unless the trust policy rejects it."""
        with self._reporter.scope(candidate.version.id):
            policy_report = self._resolver.inspect(candidate)
            version = self._list_weights(policy_report.package.version)
            package = policy_report.package.with_version(version)
            local_files = LocalFiles(self._storage, version)
            pulled_pins = self._select_pulled_weights(version)
            weights_files = [pin.to_package_file(file) for pin in pulled_pins for file in pin.files or ()]
            paths_by_file = {file: local_files.get_path(file) for file in (*weights_files, *version.blobs)}
            invalid_files = self._hasher.rehash(paths_by_file)
            problems = [
                format_file_problem(version.get_file_label(file), paths_by_file[file]) for file in invalid_files
            ]
            if not images.find_image_id(self._engine, version.tag, version.engine_ids):
                problems.append(f"the engine does not have the image {version.tag}")
            is_repaired = False
            if repair and problems and not policy_report.error and isinstance(package, ResolvedPackage):
                self._repair_files(package, invalid_files, with_weights=bool(pulled_pins))
                is_repaired = True
        return VerifyResult(
            package=version.id,
            files=len(paths_by_file),
            bytes=sum(file.size for file in paths_by_file),
            problems=problems,
            repaired=is_repaired,
            signatures=policy_report.signers,
            policy_error=policy_report.error,
        )

    def _list_weights(self, version: PackageVersion) -> PackageVersion:
        version, _ = self._weights_resolver.pin_weights(version)
        if any(map(self._has_snapshot, version.inferred_weights)):
            version, _ = self._weights_resolver.list_inferred_weights(version)
        return version

    def _has_snapshot(self, pin: PinnedWeights) -> bool:
        return self._storage.weights.get_snapshot_path(pin).exists()

    def _select_pulled_weights(self, version: PackageVersion) -> list[PinnedWeights]:
        """Return the weights that have been pulled, and report those that are not checked. Those are no problem."""
        pulled_pins = []
        if not version.weights or any(map(self._has_snapshot, version.weights)):
            pulled_pins = [*version.weights, *filter(self._has_snapshot, version.inferred_weights)]
        for pin in version.all_pins:
            prefix = f"The weights {pin.repo_id} are not checked"
            if pin not in pulled_pins:
                self._reporter.info(f"{prefix}: they have not been pulled")
            elif pin.files is None:
                self._reporter.warn(f"{prefix}: the Hub cannot list their checksums now")
        return pulled_pins

    def _repair_files(self, package: ResolvedPackage, invalid_files: Sequence[File], *, with_weights: bool) -> None:
        version = package.version
        local_files = LocalFiles(self._storage, version)
        for file in invalid_files:
            local_files.discard(file)
        repaired_version = self._installer.install(package, InstallOptions(weights=with_weights)).version
        obsolete_blobs = set(version.blobs) - set(repaired_version.blobs)  # The image may have been recompressed.
        # An install only warns if inferred weights cannot be fetched.
        missing_files = local_files.find_missing(file for file in invalid_files if file not in obsolete_blobs)
        if missing_files:
            raise IntegrityError(
                f"Not every file of {version.id} could be fetched again",
                "Run the command again when the cause in the warning above is gone.",
                [
                    format_file_problem(version.get_file_label(file), local_files.get_path(file))
                    for file in missing_files
                ],
            )


class ArchiveVerifier:
    """Verifies an archive without installing it."""

    def __init__(self, *, reporter: Reporter, resolver: Resolver, trust_policy: TrustPolicy) -> None:
        self._reporter = reporter
        self._resolver = resolver
        self._trust_policy = trust_policy

    def verify(self, path: Path) -> VerifyResult:
        """Read the whole archive at `path`. A corrupt file raises, and a rejection by the trust policy is returned."""
        with open_archive_source(path) as archive:
            version = get_archived_version(archive)
            with self._reporter.scope(version.id):
                policy_error = None
                try:
                    _, files = self._resolver.resolve_archive(archive)
                except Error as error:
                    files = archive.files
                    policy_error = error
                if archive.contents.caches and not policy_error and self._trust_policy.get_rules(version.id):
                    self._reporter.info("The signatures of its compile caches are only checked by `load --with-cache`")
                label = f"Read {version.id}"
                total_bytes = sum(file.size for file in files)
                self._reporter.emit(StepEvent("read", "start", label))
                copy_files(dict.fromkeys(files, archive), _VerifyingDestination(), self._reporter.emit)
                self._reporter.emit(StepEvent("read", "done", label, format_size(total_bytes)))
                signers = self._trust_policy.list_signers(PackageCandidate(version))
        return VerifyResult(version.id, len(files), total_bytes, signatures=signers, policy_error=policy_error)


class _VerifyingDestination(Destination[None]):
    """Hashes each file, and stores nothing."""

    @override
    def find_missing(self, files: Sequence[File]) -> list[File]:
        return list_member_files(files)

    @override
    def write(self, transfer: Transfer) -> None:
        transfer.verify()

    @override
    def commit(self) -> None:
        return


def format_file_problem(name: str, path: Path) -> str:
    """Return the problem of the file `name`, which does not match its checksum at `path`."""
    state = "corrupt" if path.exists() else "missing"
    return f"{name} is {state}"

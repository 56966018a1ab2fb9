"""`verify`: selects the checks for whatever a target names."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from ttmodel.errors import IntegrityError
from ttmodel.evaluation.measurement.checksums import CHECKSUMS_FILE, read_checksum_list
from ttmodel.manifest.model import MANIFEST_FILE
from ttmodel.packages.candidates import PackageCandidate, is_lone_manifest, read_staged_package
from ttmodel.packages.integrity import ArchiveVerifier, InstallVerifier, VerifyResult, format_file_problem
from ttmodel.packages.targets import ArchiveTarget, StagedTarget, Target
lazy from ttmodel.manifest.file import File
lazy from ttmodel.packages.hashing import FileHasher
lazy from ttmodel.packages.locator import PackageLocator
lazy from ttmodel.packages.lookup import PackageLookup
lazy from ttmodel.packages.metadata import MetadataResolver
lazy from ttmodel.packages.resolver import Resolver
lazy from ttmodel.remotes.directory import create_directory_source


class TargetVerifier:
    """Verifies whatever a target names. Only an installed package can be repaired."""

    def __init__(
        self,
        *,
        lookup: PackageLookup,
        locator: PackageLocator,
        resolver: Resolver,
        metadata_resolver: MetadataResolver,
        hasher: FileHasher,
        install_verifier: InstallVerifier,
        archive_verifier: ArchiveVerifier,
    ) -> None:
        self._lookup = lookup
        self._locator = locator
        self._resolver = resolver
        self._metadata_resolver = metadata_resolver
        self._hasher = hasher
        self._install_verifier = install_verifier
        self._archive_verifier = archive_verifier

    def verify(self, target: Target | None, *, repair: bool) -> VerifyResult:
        """Verify an evidence directory, an archive, a staged directory or an installed package.

        If a staged directory is the installed version, the installed files are verified too.
        """
        if target and _is_evidence_directory(Path(target.text)):
            directory = Path(target.text)
            return self._verify_directory(target.text, read_checksum_list(directory), directory)
        if isinstance(target, ArchiveTarget):
            return self._archive_verifier.verify(target.path)
        if isinstance(target, StagedTarget):
            return self._verify_staged(target.manifest_path, repair=repair)
        current = self._lookup.get_installed(target).current
        return self._install_verifier.verify(PackageCandidate.from_installed(current), repair=repair)

    def _verify_staged(self, manifest_path: Path, *, repair: bool) -> VerifyResult:
        staged = read_staged_package(manifest_path)
        files: list[File] = []
        if not is_lone_manifest(staged.version):
            files += self._metadata_resolver.read_image(staged, create_directory_source(manifest_path)).blobs
        files += staged.version.blobs
        result = self._verify_directory(staged.version.id, files, manifest_path.parent)
        candidate = self._locator.locate_staged(manifest_path)
        if candidate.installed_version:
            return self._install_verifier.verify(candidate, repair=repair)
        policy_report = self._resolver.inspect(staged)
        return replace(result, signatures=policy_report.signers, policy_error=policy_report.error)

    def _verify_directory(self, name: str, files: Sequence[File], directory: Path) -> VerifyResult:
        invalid_files = self._hasher.find_mismatches({file: directory / file.path for file in files})
        if invalid_files:
            raise IntegrityError(
                f"Files in {directory} do not match their checksums",
                "Restore them, or package or measure again. "
                "`tt-model package` drops a result whose evidence is corrupt.",
                [format_file_problem(file.path, directory / file.path) for file in invalid_files],
            )
        return VerifyResult(name, len(files), sum(file.size for file in files))


def _is_evidence_directory(directory: Path) -> bool:
    return (directory / CHECKSUMS_FILE).is_file() and not (directory / MANIFEST_FILE).exists()

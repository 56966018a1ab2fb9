"""The package in an archive, before it is installed."""

from ttmodel.errors import TrustPolicyError, UsageError
lazy from ttmodel.manifest.file import File
lazy from ttmodel.manifest.version import PackageVersion
lazy from ttmodel.remotes.archive import ArchiveSource


def get_archived_version(archive: ArchiveSource) -> PackageVersion:
    """Return the version that `archive` claims to contain. Raises `UsageError` for an archive of compile caches."""
    if not archive.version:
        raise UsageError(f"{archive.label} contains only compile caches", "Read it with `tt-model cache import`.")
    return archive.version


def list_expected_files(archive: ArchiveSource, version: PackageVersion) -> list[File]:
    """Return the files of `archive` with the checksums that they must have under the trust policy.

    `version` has passed the policy. Raises `TrustPolicyError` if the archive's weights are not the signed ones.
    """
    if not (version.policy_enforced and archive.contents.with_weights):
        return archive.files
    signed_files = {file: file for file in version.weights_files}
    archived_weights = {file for file in archive.files if file.is_weights}
    declared_weights = {pin.to_package_file(file) for pin in version.weights for file in pin.files or ()}
    mismatches = (archived_weights - signed_files.keys()) | (declared_weights - archived_weights)
    if mismatches:
        first_mismatch = min(mismatches, key=lambda file: file.path)
        raise TrustPolicyError(
            f"The weights in {archive.label} are not the signed ones: {first_mismatch.label} differs",
            "Nothing was installed. Get the archive again from the package's publisher.",
        )
    return [signed_files.get(file, file) for file in archive.files]

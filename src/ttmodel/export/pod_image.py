"""Identifies the image that the pods of an export run, by its digest in a registry."""

import shlex
from dataclasses import dataclass, replace

from ttmodel.errors import (
    Error,
    ExportError,
    IntegrityError,
    RemoteNotFoundError,
    RemoteUnavailableError,
    UsageError,
    suppress_and_log,
)
from ttmodel.manifest.reference import REGISTRY_SCHEME, Reference, parse_reference
from ttmodel.packages.candidates import PackageCandidate, ResolvedPackage
from ttmodel.packages.metadata import ImageDigestMismatchError, MetadataResolver
lazy from ttmodel.events import Reporter
lazy from ttmodel.manifest.version import PackageVersion
lazy from ttmodel.packages.sources import SourceFactory


@dataclass(frozen=True)
class PodImage:
    """An image in a registry."""

    reference: Reference
    is_verified: bool = True
    """Whether it is known to be the package's image. A digest from `--image` may be that of any image."""


def parse_image_reference(image: str) -> Reference:
    """Parse the value of `--image`, which needs a tag or a digest."""
    with suppress_and_log(UsageError):
        reference = parse_reference(REGISTRY_SCHEME + image.removeprefix(REGISTRY_SCHEME))
        if reference.revision:
            return reference
    raise UsageError(
        f"--image `{image}` is not an image in a registry",
        "Write HOST/REPO:TAG or HOST/REPO@sha256:HEX, with REPO in lower case.",
    )


def create_no_registry_error(package_id: str, copy_command: str, next_step: str) -> Error:
    """Return the error for a package whose image a cluster cannot pull."""
    return ExportError(
        f"A cluster pulls images from a registry, but the image of {package_id} is not in one",
        f"Copy it there with `{copy_command}`, then {next_step}.",
    )


class PodImageResolver:
    """Resolves the image of a package, or the value of `--image`, to a digest in a registry."""

    def __init__(
        self, *, metadata_resolver: MetadataResolver, source_factory: SourceFactory, reporter: Reporter
    ) -> None:
        self._metadata_resolver = metadata_resolver
        self._source_factory = source_factory
        self._reporter = reporter

    def find_package_image(self, package: ResolvedPackage) -> PodImage | None:
        """Return the image of `package`, or None if it is in no registry."""
        version = package.version
        origin = Reference(version.id)
        repository = origin.repository if origin.is_registry else version.image_registry
        if not repository:
            return None
        if version.plain and not version.plain.runtime:  # The store's copy may have been compressed again.
            return PodImage(Reference(REGISTRY_SCHEME + repository, version.manifest.image.digest))
        image = version.image or self._metadata_resolver.resolve_image(package).version.require_image()
        return PodImage(Reference(REGISTRY_SCHEME + repository, image.manifest.digest))

    def require_package_image(self, package: ResolvedPackage, target_text: str) -> PodImage:
        """Return the image of `package`, or raise an error that says how to copy `target_text` to a registry."""
        image = self.find_package_image(package)
        if image:
            return image
        copy_command = f"tt-model push {shlex.quote(target_text)} --repo oci://HOST/REPO:TAG"
        if not (package.installed_version or package.version.manifest_path):
            copy_command = f"tt-model pull {shlex.quote(target_text)} && {copy_command}"
        raise create_no_registry_error(package.version.id, copy_command, "give --image HOST/REPO:TAG")

    def resolve_reference(self, version: PackageVersion, reference: Reference) -> PodImage:
        """Return the image at `reference`. A tag must name the image of `version`, as must a digest under a policy."""
        if version.image and reference.revision == version.image.manifest.digest:
            return PodImage(reference)
        is_digest = ":" in str(reference.revision)
        if version.policy_enforced or not is_digest:
            return PodImage(replace(reference, revision=self._fetch_digest(version, reference)))
        config_digest = version.image.config.digest if version.image else version.manifest.extensions.config_digest
        if reference.revision == config_digest:
            self._reporter.warn(
                "--image has the digest of the image's config, which a registry cannot look up. Use its tag"
            )
        return PodImage(reference, is_verified=False)

    def _fetch_digest(self, version: PackageVersion, reference: Reference) -> str:
        try:
            source = self._source_factory.create_registry_source(reference)
            return self._metadata_resolver.read_image(PackageCandidate(version), source).manifest.digest
        except ImageDigestMismatchError:
            raise IntegrityError(
                f"{str(reference).removeprefix(REGISTRY_SCHEME)} is not the image of {version.id}",
                f"Copy this version there with `tt-model push {version.id} --repo {reference}`.",
            ) from None
        except (RemoteNotFoundError, RemoteUnavailableError) as error:
            fix = "Check the name and `docker login`"
            if not version.policy_enforced:
                fix += f", or give {reference.repository}@sha256:HEX, which is not looked up"
            error_class = RemoteNotFoundError if isinstance(error, RemoteNotFoundError) else RemoteUnavailableError
            raise error_class(error.cause, f"{fix}.") from None

"""A version of a package before and after the trust policy, and how one is read from its manifest."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from ttmodel.errors import InvalidFileError, RemoteFileNotFoundError, suppress_and_log
from ttmodel.manifest.file import File
from ttmodel.manifest.mirror import PINS_FILE, MirrorPins, parse_pins
from ttmodel.manifest.model import MANIFEST_FILE, Manifest, WeightsRef, is_commit
from ttmodel.manifest.pins import PinnedWeights
from ttmodel.manifest.reader import parse_manifest
from ttmodel.manifest.reference import Reference, parse_reference
from ttmodel.manifest.version import PackageVersion
from ttmodel.transfer.protocols import Source
lazy from ttmodel.hub.client import Commit
lazy from ttmodel.remotes.attachments import read_signatures
lazy from ttmodel.remotes.directory import create_directory_source

type _Commit = Commit


@dataclass(frozen=True)
class PackageCandidate:
    """A version and the sources that it was read from. The trust policy has not been applied to it."""

    version: PackageVersion
    installed_version: PackageVersion | None = None
    """The index's record of `version`, if that is the installed version."""
    mirror_pins: MirrorPins | None = None
    image_sources: Mapping[File, Source] = frozendict()
    """The source of each blob of the image, once the image has been resolved."""
    origin: Source | None = None
    """The remote from which `version` has just been read."""
    follows_latest: bool = False
    """Whether `version` is the latest one in `origin`, and not a requested revision."""

    @staticmethod
    def from_installed(version: PackageVersion) -> PackageCandidate:
        """Return the candidate for a `version` that the index records."""
        return PackageCandidate(version, installed_version=version)

    def with_version(self, version: PackageVersion) -> Self:
        """Return a copy that has `version`, which is this version with more metadata."""
        return replace(self, version=version)


@dataclass(frozen=True)
class ResolvedPackage(PackageCandidate):
    """A candidate that the trust policy allows. Only the `Resolver` creates one."""


@dataclass(frozen=True)
class PlainModelRepo:
    """A repo on the Hub that has no manifest."""

    commit: _Commit
    pin: str | None


class NotAPackageError(InvalidFileError):
    """A repo has no manifest, and a plain model is not valid where it was named."""


def create_not_a_package_error(repo_id: str) -> NotAPackageError:
    """Return the error for a repo without a manifest, where only a package is valid."""
    return NotAPackageError(f"{repo_id} is not a package: it has no {MANIFEST_FILE}", "Name a package.")


def read_package(
    source: Source, package_id: str, revision: str | None = None, pin: str | None = None
) -> PackageCandidate:
    """Read the manifest, pins and signatures in the remote `source`. The image and the weights are not resolved."""
    manifest_bytes = source.read(MANIFEST_FILE)
    manifest = parse_manifest(manifest_bytes, f"The manifest of {package_id}")
    candidate = _read_candidate(source, manifest_bytes, manifest, Reference(package_id, revision))
    return replace(candidate, version=replace(candidate.version, pin=pin), origin=source, follows_latest=not pin)


def read_staged_package(manifest_path: Path) -> PackageCandidate:
    """Read the manifest at `manifest_path`, and the pins and signatures in its directory."""
    source = create_directory_source(manifest_path)
    manifest_bytes = source.read(MANIFEST_FILE)
    manifest = parse_manifest(manifest_bytes, str(manifest_path))
    package_id = manifest.repo or f"local/{manifest.name}"
    candidate = _read_candidate(source, manifest_bytes, manifest, Reference(package_id))
    return candidate.with_version(replace(candidate.version, manifest_path=str(manifest_path)))


def create_version(
    manifest_bytes: bytes, manifest: Manifest, reference: Reference, mirror_pins: MirrorPins | None = None
) -> PackageVersion:
    """Return the version at `reference`, as far as `manifest` and `mirror_pins` describe it."""
    extensions = manifest.extensions
    digests = tuple(filter(None, (manifest.image.digest, extensions.config_digest, extensions.manifest_digest)))
    image_identifier = digests[0] if digests else manifest.image.tag.rpartition("/")[2]
    return PackageVersion(
        id=reference.name,
        revision=reference.revision,
        pin=None,
        manifest_path=None,
        manifest_bytes=manifest_bytes,
        tag=manifest.format_local_tag(image_identifier),
        image=None,
        engine_ids=digests,
        weights=tuple(_pin_declared_weights(ref, reference, mirror_pins) for ref in manifest.all_weights),
        mirrored=bool(mirror_pins and mirror_pins.image_in_package),
    )


def add_packed_weights(version: PackageVersion, packed_weights: Sequence[PinnedWeights]) -> PackageVersion:
    """Return `version` with the listings of those of its weights that its registry stores."""

    def find_packed(pin: PinnedWeights) -> PinnedWeights | None:
        for packed in packed_weights:
            if packed.cache_directory_name == pin.cache_directory_name and pin.commit in (None, packed.commit):
                return replace(pin, commit=packed.commit, files=packed.files)
        return None

    return replace(
        version,
        weights=tuple(find_packed(pin) or pin for pin in version.weights),
        inferred_listings=tuple(filter(None, map(find_packed, version.inferred_weights))),
        packed_weights=tuple(pin.cache_directory_name for pin in version.all_pins if find_packed(pin)),
    )


def is_lone_manifest(version: PackageVersion) -> bool:
    """Return whether `version` came from a manifest file with no `image/` directory beside it."""
    if not version.manifest_path:
        return False
    return not Path(version.manifest_path).with_name("image").is_dir()


def get_image_origin(version: PackageVersion) -> Reference:
    """Return the package that stores the image and side files of `version`: its base runtime, or else itself."""
    if version.plain and version.plain.runtime:
        return parse_reference(version.plain.runtime)
    return Reference(version.id, version.revision)


def _read_candidate(
    source: Source, manifest_bytes: bytes, manifest: Manifest, reference: Reference
) -> PackageCandidate:
    mirror_pins = None
    with suppress_and_log(RemoteFileNotFoundError):
        mirror_pins = parse_pins(source.read(PINS_FILE), manifest_bytes, f"The {PINS_FILE} of {reference.name}")
    version = create_version(manifest_bytes, manifest, reference, mirror_pins)
    return PackageCandidate(replace(version, signatures=read_signatures(source)), mirror_pins=mirror_pins)


def _pin_declared_weights(ref: WeightsRef, package: Reference, mirror_pins: MirrorPins | None) -> PinnedWeights:
    """A branch has the commit in `mirror_pins`, or that of `package` if the weights are in the package's repo."""
    weights = PinnedWeights(ref.repo_id, ref.repo_type, ref.revision)
    if is_commit(ref.revision):
        return weights
    commit = mirror_pins.weights.get(weights.cache_directory_name) if mirror_pins else None
    is_in_package_repo = ref.repo_id.lower() == package.name.lower() and ref.revision in (None, "main")
    if not commit and is_in_package_repo:
        commit = package.revision
    return replace(weights, commit=commit)

"""Completes a version with what its manifest does not contain: its image, its release and its source digests."""

import platform
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from ttmodel.errors import (
    Error,
    IntegrityError,
    NotInstalledError,
    RemoteNotFoundError,
    RemoteUnavailableError,
    suppress_and_log,
)
from ttmodel.launch import labels
from ttmodel.manifest.reference import REGISTRY_SCHEME, Reference
from ttmodel.manifest.version import Image, PackageVersion
from ttmodel.packages.candidates import PackageCandidate, is_lone_manifest
from ttmodel.utils.formatting import shorten_digest
lazy from ttmodel.events import Reporter
lazy from ttmodel.manifest.file import File
lazy from ttmodel.oci.layout import INDEX_FILE, find_image
lazy from ttmodel.packages.sources import SourceFactory
lazy from ttmodel.packages.weights_metadata import WeightsResolver
lazy from ttmodel.remotes.release import read_release
lazy from ttmodel.remotes.source_digests import read_source_digests
lazy from ttmodel.storage import LocalStorage
lazy from ttmodel.transfer.checksums import matches_file
lazy from ttmodel.transfer.local import LocalSource
lazy from ttmodel.transfer.protocols import Source
lazy from ttmodel.transfer.transfer import Transfer


class ImageDigestMismatchError(IntegrityError):
    """A source has another image than the manifest names."""


@dataclass(frozen=True)
class _IdentifiedImage:
    image: Image
    digests: set[str]
    documents: dict[str, bytes]
    """The JSON documents that were read, by path, so that none is fetched twice."""


class MetadataResolver:
    """Reads the metadata of a version from its sources. It downloads no layer."""

    def __init__(
        self,
        *,
        reporter: Reporter,
        storage: LocalStorage,
        source_factory: SourceFactory,
        weights_resolver: WeightsResolver,
    ) -> None:
        self._reporter = reporter
        self._storage = storage
        self._source_factory = source_factory
        self._weights_resolver = weights_resolver

    def resolve_image[Package: PackageCandidate](self, package: Package) -> Package:
        """Return `package` with its image, from the first source that has the image which the manifest names."""
        version = package.version
        if version.image and package.image_sources:
            return package
        if version.plain and not (version.image_registry or version.plain.runtime):
            raise NotInstalledError(
                f"The image of {version.id} came from this machine's engine, which no longer has it",
                f"Build or load it again, then run `tt-model pull {version.id} --image REF`.",
            )
        errors: list[Error] = []
        for source in self._iter_image_sources(package):
            try:
                identified = self._identify_image(package, source, use_store=True)
            except (RemoteNotFoundError, RemoteUnavailableError, ImageDigestMismatchError) as error:
                errors.append(error)
                continue
            if errors:
                self._reporter.warn(f"{errors[0].cause}; found the image elsewhere")
            return _attach_image(package, identified, source)
        raise _choose_image_error(errors)

    def read_image(self, candidate: PackageCandidate, source: Source) -> Image:
        """Return the image of `candidate` as `source` has it, without using the copies in the store."""
        return self._identify_image(candidate, source, use_store=False).image

    def add_launch_metadata[Package: PackageCandidate](self, package: Package) -> Package:
        """Return `package` with its image and the commits of its weights, resolved as a pull would resolve them."""
        version = package.version
        if not (package.installed_version or version.plain or is_lone_manifest(version)):
            package = self.resolve_image(package)
        if all(pin.commit for pin in version.weights):
            return package
        pinned_version, _ = self._weights_resolver.pin_weights(package.version)
        return package.with_version(pinned_version)

    def add_details[Package: PackageCandidate](self, package: Package) -> Package:
        """Return `package`, which is about to be installed, with its release.

        The source digests of a staged directory are added too, because the next build overwrites it. A remote keeps
        its old revisions.
        """
        version = package.version
        if package.installed_version or version.plain or version.from_archive:
            return package
        if version.image and not (version.manifest_path or package.origin):
            return package  # It comes from the record of a previous pull, and needs no network.
        source = package.origin or self._source_factory.create_package_source(version)
        version = replace(
            version, release=read_release(source, version.id, self._reporter.emit, version.manifest_bytes)
        )
        if version.manifest_path:
            version = self._add_source_digests(version)
        return package.with_version(version)

    def add_source_digests_for_comparison(
        self, old: PackageVersion, new: PackageVersion
    ) -> tuple[PackageVersion, PackageVersion]:
        """Return `old` and `new` with their source digests, as far as those can still be read."""
        if old.revision == new.revision and not (old.manifest_path or new.manifest_path):
            return old, new
        if not old.manifest_path:
            old = self._add_source_digests(old)
        return old, self._add_source_digests(new)

    def _add_source_digests(self, version: PackageVersion) -> PackageVersion:
        if version.source_digests or version.plain or not (version.manifest_path or version.revision):
            return version
        with suppress_and_log(Error, OSError):
            source = self._source_factory.create_package_source(version)
            return replace(version, source_digests=read_source_digests(source))
        return version

    def _iter_image_sources(self, candidate: PackageCandidate) -> Iterator[Source]:
        """There are fallbacks, because tt-model-manager may have recorded a digest that no registry has."""
        factory = self._source_factory
        version = candidate.version
        image_ref = version.manifest.image
        if not version.image_registry or Reference(version.id).is_registry:
            yield candidate.origin or factory.create_package_source(version)
            return
        repository = REGISTRY_SCHEME + version.image_registry
        if version.manifest_path and not is_lone_manifest(version):  # Its author may not have pushed the image yet.
            yield factory.create_package_source(version)
        for digest in dict.fromkeys(filter(None, (_get_manifest_digest(candidate), image_ref.digest))):
            yield factory.create_registry_source(Reference(repository, digest))
        if image_ref.digest:
            yield factory.create_package_source(version)
        tag = image_ref.tag.rpartition("/")[2].partition(":")[2]
        yield factory.create_registry_source(Reference(repository, tag))
        if not image_ref.digest:
            yield factory.create_package_source(version)

    def _identify_image(self, candidate: PackageCandidate, source: Source, *, use_store: bool) -> _IdentifiedImage:
        documents: dict[str, bytes] = {}

        def read_blob(blob: File) -> bytes:
            stored_path = self._storage.layout.get_blob_path(blob) if use_store else None
            if stored_path and matches_file(stored_path, blob):
                documents[blob.path] = stored_path.read_bytes()
            else:
                documents[blob.path] = Transfer(blob, source, self._reporter.emit).read()
            return documents[blob.path]

        index = source.read(INDEX_FILE)
        image, digests = find_image(index, read_blob, platform.machine(), candidate.version.manifest.image.digest)
        self._check_image_digest(candidate, image, digests, index)
        return _IdentifiedImage(image, digests, documents)

    def _check_image_digest(self, candidate: PackageCandidate, image: Image, digests: set[str], index: bytes) -> None:
        version = candidate.version
        config_digest = _get_config_digest(candidate)
        expected = config_digest or version.manifest.image.digest
        if expected is None or expected in digests:
            return
        actual = shorten_digest(image.config.digest)
        # skopeo rewrites the config as it exports, so its output does not contain the builder's image id.
        is_skopeo_export = b'"latest"' in index and b"io.containerd.image.name" not in index and image.rewritten
        if not config_digest and is_skopeo_export and image.labels.get(labels.NAME) == version.manifest.name:
            self._reporter.warn(
                f"skopeo exported the image, which changes its digest; using {actual} from the same commit"
            )
            return
        raise ImageDigestMismatchError(
            f"The image of {version.id} has the digest {actual}, but its manifest names {shorten_digest(expected)}",
            "The package may be incomplete. Try again later, or ask its author to push it again.",
        )


def _attach_image[Package: PackageCandidate](package: Package, identified: _IdentifiedImage, source: Source) -> Package:
    image = identified.image
    tag = package.version.manifest.choose_local_tag((*image.ids, *identified.digests))
    document_source = LocalSource(identified.documents)
    sources = {blob: document_source if blob.path in identified.documents else source for blob in image.blobs}
    version = replace(package.version, image=image, engine_ids=image.ids, tag=tag)
    return replace(package, version=version, image_sources=sources)


def _choose_image_error(errors: Sequence[Error]) -> Error:
    for error in errors:
        if isinstance(error, ImageDigestMismatchError):
            return error
    return errors[0]


def _get_manifest_digest(candidate: PackageCandidate) -> str | None:
    if candidate.version.image:
        return candidate.version.image.manifest.digest
    if candidate.mirror_pins:
        return candidate.mirror_pins.manifest_digest
    return candidate.version.manifest.extensions.manifest_digest


def _get_config_digest(candidate: PackageCandidate) -> str | None:
    version = candidate.version
    if version.image:
        return version.image.config.digest
    if version.manifest.extensions.config_digest:
        return version.manifest.extensions.config_digest
    return candidate.mirror_pins.config_digest if candidate.mirror_pins else None

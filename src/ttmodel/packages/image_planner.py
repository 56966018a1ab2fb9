"""Plans the image's part of an install: the blobs to fetch, and the space that the engine needs."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from ttmodel.engine import images
from ttmodel.engine.client import ContainerEngine, EngineConnectionError
from ttmodel.errors import NotInstalledError, RemoteNotFoundError
from ttmodel.host.disk import SpaceRequirement, get_free_bytes
from ttmodel.manifest.file import File
from ttmodel.packages.candidates import ResolvedPackage, is_lone_manifest
from ttmodel.packages.images import EngineImageImporter, estimate_unpacked_size, measure_unpacked_size
from ttmodel.packages.local_files import LocalFiles
from ttmodel.transfer.checksums import has_size
from ttmodel.transfer.local import LocalSource
lazy from ttmodel.manifest.version import PackageVersion
lazy from ttmodel.packages.metadata import MetadataResolver
lazy from ttmodel.packages.sources import SourceFactory
lazy from ttmodel.remotes.access import RemoteAccess
lazy from ttmodel.storage import LocalStorage
lazy from ttmodel.transfer.protocols import Source

MAX_EXPECTED_COMPRESSION_RATIO = 20
"""If the free space exceeds the compressed layers by this factor, their unpacked sizes are only estimated."""


@dataclass(frozen=True)
class ImagePlan:
    """The state of a package's image on this machine."""

    package: ResolvedPackage
    """The package, with its image resolved if the install needs the image's blobs."""
    required_blobs: tuple[File, ...]
    """The blobs that the store must contain afterwards."""
    image_id: str | None
    """None if the engine does not have the image."""
    engine_error: EngineConnectionError | None = None


class ImagePlanner:
    """Decides which blobs an install needs, and where they come from."""

    def __init__(
        self,
        *,
        storage: LocalStorage,
        engine: ContainerEngine,
        remotes: RemoteAccess,
        metadata_resolver: MetadataResolver,
        source_factory: SourceFactory,
        image_importer: EngineImageImporter,
    ) -> None:
        self._storage = storage
        self._engine = engine
        self._remotes = remotes
        self._metadata_resolver = metadata_resolver
        self._source_factory = source_factory
        self._image_importer = image_importer

    def plan(self, package: ResolvedPackage, *, require_all_blobs: bool) -> ImagePlan:
        """Look for the image in the engine and the store, and resolve it at its source if blobs are missing."""
        version = package.version
        image_id, engine_error = self._find_image_id(version)
        side_files = tuple(version.side_files.values())
        if image_id and _is_engine_copy_sufficient(package, require_all_blobs=require_all_blobs):
            return ImagePlan(package, side_files, image_id)
        if not version.image or LocalFiles(self._storage, version).find_missing(version.image.blobs):
            if image_id and version.plain and not (version.image_registry or version.plain.runtime):
                # The image came from the engine, so it is copied from the engine again.
                return ImagePlan(package.with_version(replace(version, image=None)), (), image_id)
            if self._remotes.is_offline and not version.manifest_path:
                raise NotInstalledError(
                    f"The image of {version.id} is not on this machine, and --local-only is set",
                    f"Run `tt-model pull {version.id}`.",
                )
            if image_id and is_lone_manifest(version):
                return ImagePlan(package, side_files, image_id)
            package = self._metadata_resolver.resolve_image(package)
        if not engine_error:
            # Resolving the image may have changed its tag and ids.
            image_id, engine_error = self._find_image_id(package.version)
        return ImagePlan(package, package.version.blobs, image_id, engine_error)

    def find_blob_sources(self, package: ResolvedPackage, blobs: Iterable[File]) -> dict[File, Source]:
        """Return the source of each of `blobs` that the store lacks, the largest first.

        Raises `RemoteNotFoundError` if a source on this machine lacks its blob.
        """
        version = package.version
        missing_blobs = LocalFiles(self._storage, version).find_missing(blobs)
        side_file_labels = {blob: f"side file {path}" for path, blob in version.side_files.items()}
        sources = {}
        for blob in sorted(missing_blobs, key=lambda file: -file.size):
            source = package.image_sources.get(blob) or package.origin
            if not source:
                source = self._source_factory.create_package_source(version)
            try:
                source.get_local_path(blob)
            except RemoteNotFoundError as error:
                label = side_file_labels.get(blob, blob.label)
                raise RemoteNotFoundError(
                    f"The package's {label} is missing or has the wrong size", error.fix, [error.cause]
                ) from None
            sources[blob] = source
        return sources

    def estimate_engine_space(
        self, packages: Sequence[ResolvedPackage], *, other_bytes: int, exact: bool
    ) -> SpaceRequirement:
        """Return the space that loading the images of `packages` needs. The engine keeps an archive while unpacking it.

        Unless `exact` is set, the unpacked sizes are looked up only if little space is left after `other_bytes`.
        """
        data_root = self._engine.info.data_root
        packages_by_layer: dict[File, ResolvedPackage] = {}
        for package in packages:
            image = package.version.require_image()
            known_layer_count = images.count_known_layers(self._engine, image)
            packages_by_layer |= dict.fromkeys(image.layers[known_layer_count:], package)
        archive_bytes = sum(layer.size for layer in packages_by_layer)
        if not exact and get_free_bytes(data_root) > other_bytes + MAX_EXPECTED_COMPRESSION_RATIO * archive_bytes:
            unpacked_bytes = sum(map(estimate_unpacked_size, packages_by_layer))
        else:
            unpacked_bytes = sum(self._measure_layer(layer, package) for layer, package in packages_by_layer.items())
        return SpaceRequirement("the engine's unpacked copy", data_root, archive_bytes + unpacked_bytes)

    def _measure_layer(self, layer: File, package: ResolvedPackage) -> int:
        blob_path = self._storage.layout.get_blob_path(layer)
        if has_size(blob_path, layer.size):
            return measure_unpacked_size(layer, LocalSource({layer.path: blob_path}))
        return measure_unpacked_size(layer, package.image_sources[layer])

    def _find_image_id(self, version: PackageVersion) -> tuple[str | None, EngineConnectionError | None]:
        """Return the image's id in the engine, or the error if the engine is down, which a dry run only lists."""
        try:
            image_id = images.find_image_id(self._engine, version.tag, version.engine_ids)
            if not image_id:
                image_id = self._image_importer.find_untagged_id(version)
        except EngineConnectionError as error:
            return None, error
        return image_id, None


def _is_engine_copy_sufficient(package: ResolvedPackage, *, require_all_blobs: bool) -> bool:
    """Return whether the install needs no image blobs, provided that the engine has the image."""
    version = package.version
    if not version.image:
        return bool(package.installed_version or version.plain)
    return bool(package.installed_version) and not require_all_blobs

"""Copies a plain model's image from the engine into the store, and estimates the unpacked size of layers."""

from dataclasses import replace

from ttmodel.engine import images
from ttmodel.errors import suppress_and_log
from ttmodel.events import Reporter, StepEvent
from ttmodel.utils.formatting import format_size
lazy from ttmodel.engine.client import ContainerEngine
lazy from ttmodel.host.disk import SpaceRequirement, check_space
lazy from ttmodel.manifest.file import File
lazy from ttmodel.manifest.version import Image, PackageVersion
lazy from ttmodel.oci.export import read_saved_image, write_layout
lazy from ttmodel.storage import LocalStorage
lazy from ttmodel.store.temporary import TemporaryFiles
lazy from ttmodel.transfer.checksums import has_size
lazy from ttmodel.transfer.protocols import Source
lazy from ttmodel.transfer.retry import RetryableError

_COMPRESSED_SIZE_FRACTION = 0.6
_TYPICAL_COMPRESSION_RATIO = 3
_GZIP_SIZE_FIELD_BYTES = 4
_GZIP_SIZE_MODULUS = 1 << 32


class EngineImageImporter:
    """Handles a plain model's image that only the engine has. `serve` uses it as it is, and `pull` stores a copy."""

    def __init__(
        self, *, reporter: Reporter, storage: LocalStorage, engine: ContainerEngine, temporary_files: TemporaryFiles
    ) -> None:
        self._reporter = reporter
        self._storage = storage
        self._engine = engine
        self._temporary_files = temporary_files

    def find_untagged_id(self, version: PackageVersion) -> str | None:
        """Return the id of a plain model's image that the engine has under the user's name, and not yet as a tag."""
        if not version.plain or version.image:
            return None
        for engine_id in version.engine_ids:
            details = images.inspect_image(self._engine, engine_id)
            if details:
                return str(details["Id"])
        return None

    def copy_to_store(self, version: PackageVersion, image_id: str) -> PackageVersion:
        """Copy the image `image_id` into the store, and return `version` with it.

        The caller has the package's lock. The blobs belong to an unfinished pull until that is committed.
        """
        index = self._storage.index
        layout = self._storage.layout
        stored_version = self._reuse_stored_image(version, image_id)
        if stored_version:
            index.start_pull(stored_version)
            return stored_version

        self._check_space(image_id)
        label = f"Image {version.tag}"
        self._reporter.emit(StepEvent("image", "start", label, "copying it from the engine"))
        with self._temporary_files.open_import_directories() as directories:
            with images.export_image(self._engine, image_id) as stream:
                layered_image = read_saved_image(stream, directories.store)
            image = write_layout(layered_image, directories.store, lambda _: version.tag)
            stored_version = _attach_image(version, image, image.ids)
            index.start_pull(stored_version)
            layout.blobs.mkdir(exist_ok=True)
            for blob in {blob.digest: blob for blob in image.blobs}.values():
                (directories.store / blob.layout_path).replace(layout.get_blob_path(blob))
        self._reporter.emit(StepEvent("image", "done", label, format_size(sum(blob.size for blob in image.blobs))))
        return stored_version

    def _check_space(self, image_id: str) -> None:
        unpacked_size = (images.inspect_image(self._engine, image_id) or {}).get("Size", 0)
        requirement = SpaceRequirement(
            "a compressed copy of the image", self._storage.layout.root, int(unpacked_size * _COMPRESSED_SIZE_FRACTION)
        )
        check_space([requirement], "Free some space, or use `tt-model serve`, which makes no copy.")

    def _reuse_stored_image(self, version: PackageVersion, image_id: str) -> PackageVersion | None:
        layout = self._storage.layout
        for _, record in self._storage.index.iter_records():
            if not record.image or image_id not in record.engine_ids:
                continue
            if all(has_size(layout.get_blob_path(blob), blob.size) for blob in record.image.blobs):
                return _attach_image(version, record.image, record.engine_ids)
        return None


def estimate_unpacked_size(layer: File) -> int:
    """Return the typical unpacked size for the size and the media type of `layer`."""
    if layer.media_type.endswith("tar"):
        return layer.size
    return _TYPICAL_COMPRESSION_RATIO * layer.size


def measure_unpacked_size(layer: File, source: Source) -> int:
    """Return the unpacked size of `layer` from its last bytes in `source`, or else an estimate.

    A gzip stream ends with the length of its last member, modulo 4 GiB.
    """
    estimate = estimate_unpacked_size(layer)
    if not layer.media_type.endswith("gzip") or layer.size <= _GZIP_SIZE_FIELD_BYTES:
        return estimate
    length = 0
    with (
        suppress_and_log(RetryableError),
        source.open(layer, layer.size - _GZIP_SIZE_FIELD_BYTES, layer.size) as stream,
    ):
        if not stream.ignores_range:
            length = int.from_bytes(b"".join(stream.blocks), "little")
    may_have_overflowed = layer.size >= _GZIP_SIZE_MODULUS / 8
    if length and may_have_overflowed:
        overflow_count = max(0, round((estimate - length) / _GZIP_SIZE_MODULUS))
        return length + overflow_count * _GZIP_SIZE_MODULUS
    return length if length > layer.size / 2 else estimate


def _attach_image(version: PackageVersion, image: Image, engine_ids: tuple[str, ...]) -> PackageVersion:
    return replace(version, image=image, engine_ids=tuple(dict.fromkeys((*version.engine_ids, *engine_ids))))

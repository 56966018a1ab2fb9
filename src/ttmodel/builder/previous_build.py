"""The package that the previous build staged, and the layers that the next build can reuse."""

import gzip
import os
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ttmodel.builder.recipe.partial_manifest import LOCK_FILE
from ttmodel.builder.trees import link_or_copy
from ttmodel.errors import Error, suppress_and_log
from ttmodel.manifest.file import File
from ttmodel.manifest.model import MANIFEST_FILE, Manifest
from ttmodel.manifest.reader import load_stored_manifest
from ttmodel.manifest.version import Image
from ttmodel.oci.export import LayeredImage
from ttmodel.oci.layers import Layer
from ttmodel.oci.layout import read_document, read_image
from ttmodel.transfer.checksums import matches_file

_READ_ERRORS = (Error, OSError, EOFError, zlib.error, ValueError, LookupError, TypeError, AttributeError)


@dataclass(frozen=True)
class BaseLayers:
    """The layers of an image below its code layer."""

    image: LayeredImage
    unpacked_size: int


@dataclass(frozen=True)
class PreviousBuild:
    """A staged package from a previous build."""

    directory: Path
    manifest: Manifest
    image: Image

    @property
    def provenance(self) -> dict[str, Any]:
        return dict(self.manifest.document["container"].get("built") or {})

    def read_lock(self) -> str | None:
        """Return the text of the staged requirements.lock, or None if it is unreadable."""
        with suppress_and_log(OSError, ValueError):
            return (self.directory / LOCK_FILE).read_text("utf-8")
        return None

    def reuse_base_layers(self, inputs: str, layout: Path) -> BaseLayers | None:
        """Link the base layers into `layout` and return them, if they are valid and have the input digest `inputs`."""
        if self.provenance.get("inputs_sha256") != inputs:
            return None
        with suppress_and_log(*_READ_ERRORS):
            *blobs, code_layer = self.image.layers
            if not all(map(self._is_valid_blob, blobs)):
                return None
            config = read_document(self.image.config, lambda blob: self._get_blob_path(blob).read_bytes())
            with gzip.open(self._get_blob_path(code_layer)) as unpacked:
                code_size = unpacked.seek(0, os.SEEK_END)
            size = self.manifest.document["extensions"]["image"]["unpacked_size"] - code_size
            for blob in set(blobs):
                if not (layout / blob.layout_path).exists():
                    link_or_copy(self._get_blob_path(blob), layout / blob.layout_path)
            # Only the sum of the unpacked sizes is recorded.
            layers = tuple(Layer(blob, diff_id, 0) for blob, diff_id in zip(blobs, self.image.diff_ids, strict=False))
            return BaseLayers(LayeredImage({**config, "history": config["history"][:-1]}, layers), size)
        return None

    def _get_blob_path(self, blob: File) -> Path:
        return self.directory / "image" / blob.layout_path

    def _is_valid_blob(self, blob: File) -> bool:
        """A build writes the index after the blobs, so only a blob that is newer than it has to be read."""
        status = self._get_blob_path(blob).stat()
        index_mtime = (self.directory / "image/index.json").stat().st_mtime_ns
        return status.st_size == blob.size and (
            status.st_mtime_ns < index_mtime or matches_file(self._get_blob_path(blob), blob)
        )


def read_previous_build(directory: Path) -> PreviousBuild | None:
    """Return the package that is staged in `directory`, or None if it is absent or invalid."""
    with suppress_and_log(*_READ_ERRORS):
        manifest = load_stored_manifest((directory / MANIFEST_FILE).read_bytes())
        digest = str(manifest.extensions.manifest_digest)
        size = (directory / "image" / File.from_digest(digest, 0).layout_path).stat().st_size
        image = read_image(
            File.from_digest(digest, size), lambda blob: (directory / "image" / blob.layout_path).read_bytes()
        )
        return PreviousBuild(directory, manifest, image)
    return None

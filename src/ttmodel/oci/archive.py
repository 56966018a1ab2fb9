"""The tar stream that an engine loads, streamed from verified blobs."""

import json
import tarfile
from collections.abc import Callable, Iterator
from pathlib import Path

from oras import defaults

from ttmodel.errors import IntegrityError
from ttmodel.manifest.file import File, compute_digest
from ttmodel.manifest.version import Image
from ttmodel.utils.formatting import shorten_digest

BLOCK_SIZE = 1 << 20


class CorruptBlobError(IntegrityError):
    """A blob in the store does not match its digest."""


def create_load_archive(image: Image, locate: Callable[[File], Path], known_layers: int = 0) -> Iterator[bytes]:
    """Return a tar stream that both of Docker's stores and Podman read, without the first `known_layers`.

    It names no tag and its indexes come last, so an interrupted load leaves nothing that looks installed.
    """
    # An engine checks the layers against the config, but it would accept an altered config as another image.
    for blob in (image.config, image.manifest):
        if compute_digest(locate(blob).read_bytes()) != blob.digest:
            raise CorruptBlobError(
                f"The stored blob {shorten_digest(blob.digest)} is corrupt", "Run `tt-model verify --repair`."
            )
    return _iter_archive_blocks(image, locate, known_layers)


def create_layout_documents(image: Image, tag: str | None = None) -> dict[str, bytes]:
    """Return the files beside `blobs/`. skopeo looks for the reference `latest`, and Docker for `tag`."""
    entry = image.manifest.to_descriptor()
    if tag:
        entry["annotations"] = {
            defaults.oci_ref_name_annotation: defaults.default_tag,
            "io.containerd.image.name": f"docker.io/{tag}",
        }
    layers = [layer.layout_path for layer in image.layers]
    documents = {
        defaults.oci_layout_file: {"imageLayoutVersion": defaults.oci_layout_version_pin},
        defaults.oci_image_index_file: {"schemaVersion": defaults.oci_index_schema_version, "manifests": [entry]},
        "manifest.json": [{"Config": image.config.layout_path, "RepoTags": [tag] if tag else [], "Layers": layers}],
    }
    return {name: json.dumps(document).encode() for name, document in documents.items()}


def _iter_archive_blocks(image: Image, locate: Callable[[File], Path], known_layers: int) -> Iterator[bytes]:
    for blob in dict.fromkeys((*image.layers[known_layers:], image.config, image.manifest)):
        with locate(blob).open("rb") as file:
            yield create_tar_header(blob.layout_path, blob.size)
            while block := file.read(BLOCK_SIZE):
                yield block
        padding = create_tar_padding(blob.size)
        if padding:  # An empty block would end a chunked request.
            yield padding
    for name, data in create_layout_documents(image).items():
        yield create_tar_header(name, len(data)) + data + create_tar_padding(len(data))
    yield bytes(2 * tarfile.BLOCKSIZE)


def create_tar_header(name: str, size: int) -> bytes:
    """Return the header of a regular file."""
    member = tarfile.TarInfo(name)
    member.size = size
    return member.tobuf(tarfile.PAX_FORMAT)


def create_tar_padding(size: int) -> bytes:
    """Return the zero bytes that follow a member of `size` bytes."""
    return bytes(-size % tarfile.BLOCKSIZE)

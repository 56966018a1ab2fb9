"""Keeps the compressed layers below the code layer from one build to the next."""

import json
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import asdict
from pathlib import Path
from typing import IO, Any

from ttmodel.builder.trees import link_or_copy
from ttmodel.errors import suppress_and_log
from ttmodel.manifest.file import File
from ttmodel.oci.export import LayeredImage, read_saved_image
from ttmodel.oci.layers import Layer
from ttmodel.utils.filesystem import remove_tree, write_atomically


class LayerCache:
    """The compressed layers of the last exported image, which a record in `directory` describes.

    After a successful build the blobs are in the `staged` layout. Until then they are in `directory`, so that they need
    not be compressed again after a failed check.
    """

    def __init__(self, directory: Path, staged: Path) -> None:
        self._directory = directory
        self._staged = staged
        self._record_path = directory / "image.json"

    def export(
        self, image_id: str, save: Callable[[], AbstractContextManager[IO[bytes]]], layout: Path
    ) -> LayeredImage:
        """Link the layers of `image_id` into `layout`. `save` is called only if the cache lacks that image."""
        cached_id, cached_image, cached_paths = self._read_record()
        if cached_image and cached_id == image_id and cached_paths.keys() == set(cached_image.layers):
            image = cached_image
        else:
            self._directory.mkdir(exist_ok=True)
            with save() as archive:
                image = read_saved_image(archive, self._directory, list(cached_paths))
        mtimes = {}
        for layer in set(image.layers):
            source = cached_paths.get(layer, self._directory / layer.blob.layout_path)
            if not (layout / layer.blob.layout_path).exists():
                link_or_copy(source, layout / layer.blob.layout_path)
            mtimes[layer.blob.digest] = source.stat().st_mtime_ns
        current = {self._directory / layer.blob.layout_path for layer in image.layers}
        for stale in set(self._directory.glob("blobs/*/*")) - current:
            stale.unlink()
        layers = [asdict(layer) for layer in image.layers]
        record = {"format": 1, "id": image_id, "config": image.config, "layers": layers, "times": mtimes}
        write_atomically(self._record_path, json.dumps(record).encode())
        return image

    def release(self) -> None:
        """Remove the blobs, which are now in the staged package."""
        remove_tree(self._directory / "blobs")

    def _read_record(self) -> tuple[str | None, LayeredImage | None, dict[Layer, Path]]:
        """Return the last image's id and layers, and the paths of the layers that have not been modified since."""
        with suppress_and_log(OSError, ValueError, LookupError, TypeError):
            record = json.loads(self._record_path.read_bytes())
            layers = tuple(Layer(**entry | {"blob": _decode_blob(entry["blob"])}) for entry in record["layers"])
            cached_paths = {}
            for layer in layers:
                for directory in (self._directory, self._staged):
                    path = directory / layer.blob.layout_path
                    if path.is_file() and _is_unmodified(path, layer.blob, record["times"]):
                        cached_paths[layer] = path
            if record["format"] == 1:
                return record["id"], LayeredImage(record["config"], layers), cached_paths
        return None, None, {}


def _is_unmodified(path: Path, blob: File, mtimes: dict[str, int]) -> bool:
    status = path.stat()
    return (status.st_size, status.st_mtime_ns) == (blob.size, mtimes[blob.digest])


def _decode_blob(entry: dict[str, Any]) -> File:
    return File.from_digest(entry["digest"], entry["size"], entry["media_type"])

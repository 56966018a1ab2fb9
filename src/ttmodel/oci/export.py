"""Turns an engine's `save` stream into gzip layers, and layers into an OCI layout.

Docker 20.10 writes one directory for each layer. Docker 25 and later write blobs by digest, which the containerd store
also compresses. All of them write `manifest.json` last, so every member is stored before the image's are selected.
"""

import gzip
import hashlib
import json
import posixpath
import tarfile
import tempfile
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

from oras import defaults

from ttmodel.errors import EngineError, Error, suppress_and_log
from ttmodel.manifest.file import File, compute_digest
from ttmodel.manifest.version import Image
from ttmodel.oci.archive import create_layout_documents
from ttmodel.oci.layers import BLOCK_SIZE, Layer, compress_layer
from ttmodel.oci.layout import read_image

FIX = "Run the command again. If it fails the same way, check the engine's free space and its log."
CONFIG_TYPE = "application/vnd.oci.image.config.v1+json"

_GZIP_MAGIC = b"\x1f\x8b"
_ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"
# Other keys are dropped. Builders add some, such as the build's arguments.
_CONFIG_KEYS = ("architecture", "variant", "os", "created", "config", "rootfs", "history")


@dataclass(frozen=True)
class LayeredImage:
    """An image as its config and its compressed layers, lowest first."""

    config: Mapping[str, Any]
    layers: tuple[Layer, ...]
    exact_config: bytes | None = field(default=None, compare=False)
    """The config as the engine exported it. Its digest is the image's id."""

    @property
    def settings(self) -> dict[str, Any]:
        """The image's `Env`, `Cmd`, `Labels` and other settings of a container."""
        return dict(self.config.get("config") or {})

    def with_settings(self, settings: Mapping[str, Any]) -> LayeredImage:
        """Return a copy in which `settings` replace those of the same name."""
        return LayeredImage({**self.config, "config": self.settings | dict(settings)}, self.layers)

    def with_env(self, env: Mapping[str, str]) -> LayeredImage:
        """Return a copy with the variables in `env` set."""
        other_variables = [pair for pair in self.settings.get("Env") or () if pair.partition("=")[0] not in env]
        return self.with_settings({"Env": [*other_variables, *(f"{name}={value}" for name, value in env.items())]})

    def with_layer(
        self, layer: Layer, created_by: str, env: Mapping[str, str], labels: Mapping[str, str]
    ) -> LayeredImage:
        """Return a copy with one more layer and settings. The date stays, so equal inputs give an equal image."""
        layers = (*self.layers, layer)
        settings = self.with_env(env).settings
        step = {"created": self.config.get("created"), "created_by": created_by}
        changes = {
            "config": settings | {"Labels": {**(settings.get("Labels") or {}), **labels}},
            "rootfs": {"type": "layers", "diff_ids": [image_layer.diff_id for image_layer in layers]},
            "history": [*self.config.get("history", ()), step],
        }
        config = {**self.config, **changes}
        return LayeredImage({key: value for key, value in config.items() if key in _CONFIG_KEYS}, layers)


def read_saved_image(saved: IO[bytes], layout: Path, known_layers: Sequence[Layer] = ()) -> LayeredImage:
    """Return the one image in `saved`. Its layers are added to the blobs of `layout`, except for `known_layers`."""
    try:
        # Links are skipped. A link means that the image has a layer twice, and layers are found by digest.
        with tarfile.open(fileobj=saved, mode="r|", bufsize=64 * 1024) as archive:
            members = {
                posixpath.normpath(member.name): _store_member(
                    archive.extractfile(member), member.size, layout, known_layers
                )
                for member in archive
                if member.isfile()
            }
    except (tarfile.TarError, EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise EngineError(f"The engine's export of the image is corrupt: {error}", FIX) from error
    return _select_image(members)


def write_layout(layered_image: LayeredImage, layout: Path, get_tag: Callable[[Image], str]) -> Image:
    """Write the config, the manifest and the index of an image whose layers are among the blobs of `layout`."""

    def write_blob(media_type: str, data: bytes) -> File:
        descriptor = File.from_digest(compute_digest(data), len(data), media_type)
        (layout / descriptor.layout_path).write_bytes(data)
        return descriptor

    config_bytes = (
        layered_image.exact_config or json.dumps(layered_image.config, separators=(",", ":"), sort_keys=True).encode()
    )
    config = write_blob(CONFIG_TYPE, config_bytes)
    document = {
        "schemaVersion": 2,
        "mediaType": defaults.default_manifest_media_type,
        "config": config.to_descriptor(),
        "layers": [layer.blob.to_descriptor() for layer in layered_image.layers],
    }
    manifest = write_blob(defaults.default_manifest_media_type, json.dumps(document, separators=(",", ":")).encode())
    image = read_image(manifest, lambda blob: (layout / blob.layout_path).read_bytes())
    for name, data in create_layout_documents(image, get_tag(image)).items():
        (layout / name).write_bytes(data)
    return image


def _store_member(content: Any, size: int, layout: Path, known_layers: Sequence[Layer]) -> bytes | Layer:
    """Write a layer to disk, or return the bytes of a JSON document. Their names do not tell them apart."""
    header = content.peek(tarfile.BLOCKSIZE)[: tarfile.BLOCKSIZE]
    if header.startswith(_ZSTD_MAGIC):
        raise Error(
            "The image has zstd layers, which Docker 20.10 cannot load",
            "Use an image with gzip layers, or an engine without the containerd store.",
        )
    if header.startswith(_GZIP_MAGIC):
        content = gzip.GzipFile(fileobj=content)
    elif b"\0" not in header:  # Every tar header contains one, and no JSON does.
        return bytes(content.read())
    else:
        known_layers = [layer for layer in known_layers if layer.unpacked_size == size]
    if not known_layers:
        return compress_layer(content, layout)
    # A known layer can only be recognised by its hash, and the stream cannot be read twice.
    with tempfile.TemporaryFile(dir=layout) as spool:
        unpacked_hash = hashlib.sha256()
        while block := content.read(BLOCK_SIZE):
            unpacked_hash.update(block)
            spool.write(block)
        spool.seek(0)
        for layer in known_layers:
            if layer.diff_id == f"sha256:{unpacked_hash.hexdigest()}":
                return layer
        return compress_layer(spool, layout)


def _select_image(members: dict[str, Any]) -> LayeredImage:
    with suppress_and_log(LookupError, TypeError, ValueError):
        config_name = json.loads(members["manifest.json"])[0]["Config"]
        config_bytes = members[config_name]
        config = json.loads(config_bytes)
        by_diff_id = {layer.diff_id: layer for layer in members.values() if isinstance(layer, Layer)}
        return LayeredImage(
            config, tuple(by_diff_id[diff_id] for diff_id in config["rootfs"]["diff_ids"]), config_bytes
        )
    raise EngineError("The engine's export of the image lacks its description or one of its layers", FIX)

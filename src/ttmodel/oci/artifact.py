"""A package in a registry: an index of its image, of an artifact with its other files, and of its weights.

Engines take the image by its platform and skip the artifact; `oras pull` writes out the artifact's files.
"""

import gzip
import json
import tarfile
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from oras import defaults

from ttmodel.manifest.file import File
from ttmodel.manifest.version import Image
from ttmodel.oci.layout import FIX, ReadBlob, get_typed_member, parse_descriptor, read_document
from ttmodel.validation.json_parser import parse_json

INDEX_TYPE = defaults.default_index_media_type
MANIFEST_TYPE = defaults.default_manifest_media_type
MANIFEST_TYPES = (
    INDEX_TYPE,
    MANIFEST_TYPE,
    defaults.docker_manifest_list_media_type,
    defaults.docker_manifest_media_type,
)
PACKAGE_TYPE = "application/vnd.tt-model.package.v1+json"
"""The type of the artifact and of its config, which is `{}`. Its `v1` is the version of this format."""
DIRECTORY_TYPE = defaults.default_blob_dir_media_type
TITLE_ANNOTATION = defaults.annotation_title
EMPTY_LAYERS_ANNOTATION = "org.tenstorrent.tt-model.empty-layers"
"""A manifest's annotation with the descriptors of its empty files as JSON. Some registries reject an empty blob."""
EMPTY_CONFIG = b"{}"
UNKNOWN_PLATFORM = {"architecture": "unknown", "os": "unknown"}


type Descriptor = Mapping[str, Any]


@dataclass(frozen=True)
class UnknownDescriptors:
    """The parts of a package that a later release or another tool has added. A push copies them verbatim."""

    layers: tuple[Descriptor, ...] = ()
    """Layers of the artifact."""
    entries: tuple[Descriptor, ...] = ()
    """Entries of the index."""

    def includes(self, other: UnknownDescriptors) -> bool:
        """Return whether merging `other` would change nothing."""
        return self.merge(other) == self

    def merge(self, other: UnknownDescriptors) -> UnknownDescriptors:
        """Return the union of both. A layer of `other` replaces the layer with the same title."""
        layers = {get_title(layer) or layer["digest"]: layer for layer in (*self.layers, *other.layers)}
        entries = {entry["digest"]: entry for entry in (*self.entries, *other.entries)}
        return UnknownDescriptors(tuple(layers.values()), tuple(entries.values()))


def get_title(layer: Descriptor) -> str:
    """Return the path of the file that `layer` contains, or an empty string."""
    return str(get_typed_member(layer, "annotations", dict, {}).get(TITLE_ANNOTATION, ""))


def build_manifest(artifact_type: str, config: File, layers: list[Descriptor], annotations: Mapping[str, str]) -> bytes:
    """Build an artifact's manifest. The layers of size 0 go into `EMPTY_LAYERS_ANNOTATION`, and need no blob."""
    empty_layers = [layer for layer in layers if not layer["size"]]
    if empty_layers:
        annotations = {**annotations, EMPTY_LAYERS_ANNOTATION: json.dumps(empty_layers)}
    optional_fields = {"annotations": annotations} if annotations else {}
    return encode_oci_document(
        MANIFEST_TYPE,
        artifactType=artifact_type,
        config=config.to_descriptor(),
        layers=[layer for layer in layers if layer["size"]],
        **optional_fields,
    )


def get_layers(manifest: Any) -> list[Descriptor]:
    """Return the layers of a manifest, including those in its `EMPTY_LAYERS_ANNOTATION`."""
    annotations = get_typed_member(manifest, "annotations", dict, {})
    annotation = get_typed_member(annotations, EMPTY_LAYERS_ANNOTATION, str, default="[]")
    empty_layers = parse_json(annotation.encode(errors="replace"), f"The annotation {EMPTY_LAYERS_ANNOTATION}", FIX)
    return [
        *get_typed_member(manifest, "layers", list),
        *get_typed_member({EMPTY_LAYERS_ANNOTATION: empty_layers}, EMPTY_LAYERS_ANNOTATION, list),
    ]


def create_artifact_manifest(files: Iterable[File], unknown_layers: Iterable[Descriptor] = ()) -> bytes:
    """Return the manifest of the artifact with `files`, and with those `unknown_layers` that no file replaces."""
    layers = [_describe_layer(file) for file in sorted(set(files), key=lambda file: file.path)]
    titles = set(map(get_title, layers))
    layers += [layer for layer in unknown_layers if get_title(layer) not in titles]
    return build_manifest(PACKAGE_TYPE, File.from_bytes("", EMPTY_CONFIG, PACKAGE_TYPE), layers, {})


def _describe_layer(file: File) -> Descriptor:
    annotations = {TITLE_ANNOTATION: file.path}
    if file.media_type == DIRECTORY_TYPE:
        annotations[defaults.annotation_unpack] = "true"
    return file.to_descriptor() | {"annotations": annotations}


def create_package_index(
    image: Image, image_config: bytes, artifact: bytes, extra_entries: Iterable[Descriptor] = ()
) -> bytes:
    """Return the index of `image`, of the manifest `artifact` and of `extra_entries`, in that order."""
    config = json.loads(image_config)
    platform = {key: config[key] for key in ("architecture", "os", "variant") if key in config}
    package = File.from_bytes("", artifact, MANIFEST_TYPE).to_descriptor() | {
        "artifactType": PACKAGE_TYPE,
        "platform": UNKNOWN_PLATFORM,
    }
    image_entry = image.manifest.to_descriptor() | {"platform": platform}
    return encode_oci_document(INDEX_TYPE, manifests=[image_entry, package, *extra_entries])


def read_entries(root: File, read: ReadBlob) -> list[Descriptor]:
    """Read the entries of an index. A manifest has none."""
    return list(get_typed_member(read_document(root, read), "manifests", list, default=[]))


def read_layers(root: File, read: ReadBlob) -> list[Descriptor]:
    """Read the layers of a package's artifact. There are none if `root` is not the index of a package."""
    for entry in read_entries(root, read):
        if get_typed_member(entry, "artifactType", str, default="") == PACKAGE_TYPE:
            return get_layers(read_document(parse_descriptor(entry), read))
    return []


def pack_directory(files: Mapping[str, Path], output_path: Path) -> None:
    """Write `files` as a gzip tar file. Equal files give equal bytes, so unchanged code is not sent again."""
    directories = {str(parent) for name in files for parent in Path(name).parents} - {"."}
    with (
        output_path.open("wb") as output,
        gzip.GzipFile("", "wb", 6, output, mtime=0) as gzip_file,
        tarfile.open(fileobj=gzip_file, mode="w|") as archive,
    ):
        for name in sorted({*directories, *files}):
            entry = tarfile.TarInfo(name)
            if name in directories:
                entry.type = tarfile.DIRTYPE
                entry.mode = 0o755
                archive.addfile(entry)
                continue
            status = files[name].stat()
            entry.size = status.st_size
            entry.mode = 0o755 if status.st_mode & 0o100 else 0o644
            with files[name].open("rb") as file:
                archive.addfile(entry, file)


def encode_oci_document(media_type: str, **fields: Any) -> bytes:
    """Return a manifest or an index with `fields`."""
    return json.dumps({"schemaVersion": 2, "mediaType": media_type, **fields}).encode()

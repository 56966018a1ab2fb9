"""The weights of one repo as a CNCF ModelPack manifest. Each file is a raw layer, so nothing is repacked."""

import json
import re
from pathlib import PurePosixPath
from typing import Any

from ttmodel.errors import Error, InvalidFileError
from ttmodel.manifest.file import DIGEST_PATTERN, File, is_safe_relative_path
from ttmodel.manifest.model import is_commit
from ttmodel.manifest.pins import PinnedWeights
from ttmodel.oci.artifact import (
    MANIFEST_TYPE,
    TITLE_ANNOTATION,
    UNKNOWN_PLATFORM,
    build_manifest,
    get_layers,
    read_entries,
)
from ttmodel.oci.layout import ReadBlob, get_typed_member, parse_descriptor, read_document
from ttmodel.validation.json_parser import MAX_BYTES

PREFIX = "application/vnd.cncf.model"
ARTIFACT_TYPE = f"{PREFIX}.manifest.v1+json"
CONFIG_TYPE = f"{PREFIX}.config.v1+json"
FILE_PATH_ANNOTATION = "org.cncf.model.filepath"
REPO_ANNOTATION = "org.tenstorrent.tt-model.weights.repo"
REPO_TYPE_ANNOTATION = "org.tenstorrent.tt-model.weights.repo-type"
COMMIT_ANNOTATION = "org.tenstorrent.tt-model.weights.commit"
GIT_DIGEST_ANNOTATION = "org.tenstorrent.tt-model.weights.git-digest"
XET_DIGEST_ANNOTATION = "org.tenstorrent.tt-model.weights.xet-digest"
"""Earlier releases ignore this annotation, and use such a file by its sha256."""
KINDS = {
    "doc": ("", ".md", ".pdf", ".png", ".jpg", ".svg"),
    "code": (".py", ".sh"),
    "weight.config": (".json", ".jinja", ".txt", ".model", ".tiktoken", ".yaml", ".yml"),
}
"""The kind of layer for each suffix. Any other file is a `weight`."""


class ModelPack:
    """The `config` and the `manifest` for `weights`, whose files must all have a sha256."""

    def __init__(self, weights: PinnedWeights) -> None:
        files = sorted(weights.files or (), key=lambda file: file.path)
        layers = {"type": "layers", "diffIds": [file.strong_digest for file in files if file.size]}
        descriptor = {"name": weights.repo_id, "revision": weights.commit}
        self.config = json.dumps({"descriptor": descriptor, "config": {}, "modelfs": layers}).encode()
        self.manifest = build_manifest(
            ARTIFACT_TYPE,
            File.from_bytes("", self.config, CONFIG_TYPE),
            [_describe_layer(weights, file) for file in files],
            {
                REPO_ANNOTATION: weights.repo_id,
                REPO_TYPE_ANNOTATION: weights.repo_type,
                COMMIT_ANNOTATION: weights.commit or "",
            },
        )
        if len(self.manifest) > MAX_BYTES:
            raise Error(
                f"The weights {weights.repo_id} have too many files for a registry: their list exceeds 1 MB",
                "Narrow them with `allow_patterns` in the package's recipe, or push without --with-weights.",
            )

    @property
    def entry(self) -> dict[str, Any]:
        """Its entry in the package's index."""
        descriptor = File.from_bytes("", self.manifest, MANIFEST_TYPE).to_descriptor()
        return descriptor | {"artifactType": ARTIFACT_TYPE, "platform": UNKNOWN_PLATFORM}


def read_packed_weights(root: File, read: ReadBlob) -> list[PinnedWeights]:
    """Return the weights that the package's index `root` lists."""
    entries = read_entries(root, read)
    pack_entries = (
        entry for entry in entries if get_typed_member(entry, "artifactType", str, default="") == ARTIFACT_TYPE
    )
    return [_parse_weights(read_document(parse_descriptor(entry), read)) for entry in pack_entries]


def _describe_layer(weights: PinnedWeights, file: File) -> dict[str, Any]:
    """Return the descriptor of `file`. `oras pull` writes a layer under its title, which must therefore be unique."""
    suffix = PurePosixPath(file.path).suffix.lower()
    kind = next((kind for kind, suffixes in KINDS.items() if suffix in suffixes), "weight")
    annotations = {FILE_PATH_ANNOTATION: file.path, TITLE_ANNOTATION: weights.to_package_file(file).path}
    if file.sha256:
        annotations[XET_DIGEST_ANNOTATION if file.has_xet_digest else GIT_DIGEST_ANNOTATION] = file.digest
    return {
        "mediaType": f"{PREFIX}.{kind}.v1.raw",
        "digest": file.strong_digest,
        "size": file.size,
        "annotations": annotations,
    }


def _parse_weights(manifest: Any) -> PinnedWeights:
    annotations = get_typed_member(manifest, "annotations", dict)
    repo_id = get_typed_member(annotations, REPO_ANNOTATION, str)
    repo_type = get_typed_member(annotations, REPO_TYPE_ANNOTATION, str)
    commit = get_typed_member(annotations, COMMIT_ANNOTATION, str)
    files = tuple(sorted(map(_parse_layer, get_layers(manifest)), key=lambda file: file.path))
    has_duplicates = len({file.path for file in files}) < len(files)
    if not is_commit(commit) or not files or has_duplicates:
        raise _create_invalid_list_error()
    return PinnedWeights(repo_id, repo_type, commit, files)


def _parse_layer(layer: Any) -> File:
    blob = parse_descriptor(layer)
    annotations = get_typed_member(layer, "annotations", dict)
    path = get_typed_member(annotations, FILE_PATH_ANNOTATION, str)
    hub_digest = get_typed_member(annotations, GIT_DIGEST_ANNOTATION, str, default="")
    if not hub_digest:
        hub_digest = get_typed_member(annotations, XET_DIGEST_ANNOTATION, str, default="")
    if not is_safe_relative_path(path) or not re.fullmatch(f"({DIGEST_PATTERN})?", hub_digest):
        raise _create_invalid_list_error()
    return File(path, hub_digest, blob.size, sha256=blob.digest) if hub_digest else File(path, blob.digest, blob.size)


def _create_invalid_list_error() -> Error:
    return InvalidFileError(
        "The registry's list of the package's weights is not valid", "Ask its author to push it again."
    )

"""A tiny runnable image, written as an OCI layout in the shape that each exporter gives it."""

import hashlib
import json
import platform
import secrets
import shutil
import tarfile
import tempfile
from dataclasses import dataclass
from pathlib import Path

from support.layers import Layer, get_base_layers, make_layer

SHAPES = ("skopeo", "classic", "containerd")
IDENTITY_LABEL = "tt-model.test.identity"
OCI = "application/vnd.oci.image"
PLATFORM = {"architecture": "arm64" if platform.machine() == "aarch64" else "amd64", "os": "linux"}


@dataclass(frozen=True)
class Image:
    """A written layout.

    `digest` is the id that its builder's Docker reported: the nested index's in the containerd shape, else
    the config's. `layers` are the digests of the layer blobs, lowest first.
    """

    directory: Path
    tag: str
    digest: str
    config_digest: str
    manifest_digest: str
    layers: tuple
    diff_ids: tuple

    def get_blob_path(self, digest):
        return self.directory / "blobs" / "sha256" / digest.removeprefix("sha256:")

    def load(self, engine):
        """Load a classic or containerd layout through a `docker.DockerClient`."""
        with tempfile.TemporaryFile() as file:
            with tarfile.open(fileobj=file, mode="w") as archive:
                for entry in sorted(self.directory.iterdir()):
                    archive.add(entry, entry.name)
            file.seek(0)
            engine.images.load(file)


def write_image(directory, name, *, shape="skopeo", layers=(), labels=None, env=None, identity=None):
    """Write the image `tt-model/<name>:<12 hex of its digest>` into `directory`.

    It contains the two base layers, a layer with its `identity` (random by default, and also a label), then
    `layers`, each a Layer or the files for `make_layer`. Equal arguments give equal digests.
    """
    assert shape in SHAPES, shape
    identity = identity or secrets.token_hex(8)
    (directory / "blobs" / "sha256").mkdir(parents=True)
    with tempfile.TemporaryDirectory(dir=directory) as temporary_directory:
        stack = [
            layer if isinstance(layer, Layer) else make_layer(Path(temporary_directory), layer)
            for layer in (*get_base_layers(), {"/etc/identity": identity}, *layers)
        ]
        blobs = [_write_layer_blob(directory, layer, packed=shape != "classic") for layer in stack]
    diff_ids = [layer.diff_id for layer in stack]
    labels = {IDENTITY_LABEL: identity, **(labels or {})}
    config = _write_json_blob(directory, f"{OCI}.config.v1+json", _make_config(diff_ids, labels, env or {}))
    manifest = _write_listing(directory, "manifest", config=config, layers=blobs)
    top = _write_nested_index(directory, manifest) if shape == "containerd" else manifest
    digest = (top if shape == "containerd" else config)["digest"]
    repository, version = f"tt-model/{name}", digest.removeprefix("sha256:")[:12]
    tag = f"{repository}:{version}"

    documents = {"oci-layout": {"imageLayoutVersion": "1.0.0"}}
    names = {"org.opencontainers.image.ref.name": "latest" if shape == "skopeo" else version}
    if shape != "skopeo":
        names["io.containerd.image.name"] = f"docker.io/{tag}"
        saved = {
            "Config": _get_blob_path(config),
            "RepoTags": [tag],
            "Layers": [_get_blob_path(blob) for blob in blobs],
        }
        documents["manifest.json"] = [saved]
    if shape == "classic":
        documents["repositories"] = {repository: {version: stack[-1].tar.name}}
    documents["index.json"] = _make_listing("index", manifests=[top | {"annotations": names}])
    for path, document in documents.items():
        (directory / path).write_text(json.dumps(document))
    digests = tuple(blob["digest"] for blob in blobs)
    return Image(directory, tag, digest, config["digest"], manifest["digest"], digests, tuple(diff_ids))


def _make_config(diff_ids, labels, env):
    env = {"PATH": "/usr/local/bin:/usr/bin:/bin", **env}
    return PLATFORM | {
        "created": "2026-01-01T00:00:00Z",
        "config": {
            "Env": [f"{key}={value}" for key, value in env.items()],
            "Entrypoint": ["/usr/local/bin/entrypoint"],
            "WorkingDir": "/home/tt/work",
            "Labels": labels,
        },
        "rootfs": {"type": "layers", "diff_ids": diff_ids},
        "history": [{"created_by": f"layer {index}"} for index in range(len(diff_ids))],
    }


def _write_nested_index(directory, manifest):
    """Write an index of the image and its attestation, which is first to detect readers that take entry 0."""
    statement = _write_json_blob(directory, "application/vnd.in-toto+json", {"subject": [{"name": manifest["digest"]}]})
    unknown = {"architecture": "unknown", "os": "unknown"}
    rootfs = {"type": "layers", "diff_ids": [statement["digest"]]}
    config = _write_json_blob(directory, f"{OCI}.config.v1+json", unknown | {"config": {}, "rootfs": rootfs})
    attestation = _write_listing(directory, "manifest", config=config, layers=[statement]) | {
        "platform": unknown,
        "annotations": {
            "vnd.docker.reference.type": "attestation-manifest",
            "vnd.docker.reference.digest": manifest["digest"],
        },
    }
    return _write_listing(directory, "index", manifests=[attestation, manifest | {"platform": PLATFORM}])


def _make_listing(kind, **fields):
    return {"schemaVersion": 2, "mediaType": f"{OCI}.{kind}.v1+json", **fields}


def _write_listing(directory, kind, **fields):
    listing = _make_listing(kind, **fields)
    return _write_json_blob(directory, listing["mediaType"], listing)


def _write_json_blob(directory, media_type, document):
    data = json.dumps(document).encode()
    entry = {
        "mediaType": media_type,
        "digest": f"sha256:{hashlib.sha256(data).hexdigest()}",
        "size": len(data),
    }
    (directory / _get_blob_path(entry)).write_bytes(data)
    return entry


def _write_layer_blob(directory, layer, *, packed):
    file, suffix = (layer.gzip, "tar+gzip") if packed else (layer.tar, "tar")
    entry = {
        "mediaType": f"{OCI}.layer.v1.{suffix}",
        "digest": f"sha256:{file.name}",
        "size": file.stat().st_size,
    }
    shutil.copyfile(file, directory / _get_blob_path(entry))
    return entry


def _get_blob_path(descriptor):
    return "blobs/" + descriptor["digest"].replace(":", "/")

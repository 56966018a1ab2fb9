"""The manifest of a finished build."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from ttmodel import __version__
from ttmodel.builder.addresses import strip_credentials
from ttmodel.builder.recipe.partial_manifest import LOCK_FILE
from ttmodel.builder.recipe.reader import Recipe
from ttmodel.manifest.extensions_version import get_required_version
from ttmodel.manifest.file import File
from ttmodel.manifest.model import Manifest
from ttmodel.manifest.version import Image

# The keys of `runtime` that only describe the image, and are published unchanged.
_VERBATIM_RUNTIME_KEYS = (
    *("model_dir", "app", "mesh_shape_env", "command", "ready_line", "program", "model"),
    *("extension", "extra_models_dir"),
)


@dataclass(frozen=True)
class WeightsPins:
    """The resolved commits and total size of a recipe's weights."""

    commits: Mapping[str, str]
    """The commit of each weights repo."""
    size: int | None
    """The bytes that a pull fetches from all of them."""


@dataclass(frozen=True)
class BuildOutput:
    """The output and inputs of a build. Nothing here may reveal the machine or directory that it ran in."""

    image: Image
    unpacked_size: int
    side_files: tuple[File, ...]
    command: tuple[str, ...]
    """The image's ENTRYPOINT and CMD, if the recipe has no command."""
    weights: WeightsPins
    sources: Mapping[str, Any]
    """The provenance of each base image and source tree."""
    wheels: tuple[str, ...]
    inputs_sha256: str
    code_sha256: str
    created_at: datetime


def get_image_digest(partial_manifest: Manifest, image: Image) -> str:
    """Return the digest that the manifest names. A registry serves an image only by its OCI manifest's digest."""
    return image.manifest.digest if partial_manifest.image.registry else image.config.digest


def compose_manifest(recipe: Recipe, build: BuildOutput) -> bytes:
    """Return the manifest file of `recipe`, with the image, pins and provenance of its build."""
    partial_manifest = recipe.manifest
    image = build.image
    container = partial_manifest.document["container"]
    digest = get_image_digest(partial_manifest, image)
    tag = partial_manifest.format_local_tag(digest)
    created_at = build.created_at.isoformat(timespec="seconds")

    def pin_weights(weights: Mapping[str, Any]) -> dict[str, Any]:
        return {**weights, "revision": build.weights.commits[weights["repo_id"]]}

    provenance = {
        "image": tag,
        "repo": partial_manifest.repo,
        "tt_model_version": __version__,
        "created_at": created_at,
        **build.sources,
        "inputs_sha256": build.inputs_sha256,
        "code_sha256": build.code_sha256,
        "image_digest": digest,
    }
    if build.weights.size:
        provenance["weights_size"] = build.weights.size
    sizes = {
        "config_digest": image.config.digest,
        "manifest_digest": image.manifest.digest,
        "size": sum(blob.size for blob in image.blobs),
        "unpacked_size": build.unpacked_size,
    }
    side_files = {"side_files": [file.to_json() for file in build.side_files]} if build.side_files else {}
    document: dict[str, Any] = {
        "schema_version": "5.1",
        "name": partial_manifest.name,
        # Readers require the field, also of an image without tt-metal.
        "tt_metal_version": build.sources.get("tt_metal", {}).get("scm_version", ""),
        "arch": partial_manifest.arch,
        "device_count": partial_manifest.default_profile.chips,
        "producer": {"tt_kernel_version": __version__, "created_at": created_at},
        "weights": pin_weights(partial_manifest.document["weights"]) if partial_manifest.weights else None,
        "auxiliary_weights": [pin_weights(weights) for weights in partial_manifest.document["auxiliary_weights"]],
        "container": container
        | {
            "image": container["image"] | {"tag": tag, "digest": digest},
            "runtime": _build_runtime(recipe, build),
            "built": provenance,
        },
        "extensions": {"version": 1, "image": sizes, **partial_manifest.document["extensions"], **side_files},
    }
    if build.command:
        document["extensions"]["replace_entrypoint"] = True
    document["extensions"]["version"] = get_required_version(document)
    return (json.dumps(document, indent=2, ensure_ascii=False) + "\n").encode()


def _build_runtime(recipe: Recipe, build: BuildOutput) -> dict[str, Any]:
    """Return the author's `runtime`, with pins and file names instead of refs and paths."""
    runtime = {key: value for key, value in recipe.runtime.items() if key in _VERBATIM_RUNTIME_KEYS}
    for key in ("vllm", "plugin"):
        origin = build.sources.get(key)
        if not origin:
            continue
        runtime[key] = {name: value for name, value in origin.items() if name != "pushed" and value is not None}
        if "wheel" in origin:
            runtime[key]["wheel_name"] = origin["wheel"]
        if "ref" in recipe.runtime[key]:
            runtime[key]["ref"] = origin["sha"]
    requirements = {"packages": recipe.packages, "overrides": recipe.overrides, "wheels": build.wheels}
    for key, items in requirements.items():
        if items:
            runtime[key] = [strip_credentials(item) for item in items]
    if build.command:
        runtime["command"] = list(build.command)
    runtime["lock"] = LOCK_FILE
    return runtime

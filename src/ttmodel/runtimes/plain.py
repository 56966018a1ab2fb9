"""Writes the manifest of a plain model. The same inputs always give the same bytes."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any

from ttmodel.errors import UnsupportedModelError
from ttmodel.manifest.model import Manifest, PlainModelInfo
from ttmodel.manifest.profiles import parse_profiles
from ttmodel.manifest.reader import parse_manifest
from ttmodel.runtimes.model import PlainModel
from ttmodel.runtimes.rewrite import map_strings
from ttmodel.runtimes.template import Template
from ttmodel.validation.json_parser import MAX_BYTES

PRODUCER = {"tt_kernel_version": "0", "created_at": "1970-01-01T00:00:00+00:00"}
"""Readers require these fields. A real date or release would make a new version of an unchanged model."""


def make_manifest(
    model: PlainModel,
    template: Template,
    image: Mapping[str, Any],
    plain: PlainModelInfo,
    image_extension: Mapping[str, Any] | None = None,
    auxiliary: Sequence[Mapping[str, Any]] = (),
) -> bytes:
    """Return the manifest that serves `model` with `template`.

    `image` becomes `container.image`, and `image_extension` becomes `extensions.image`.
    """
    profiles = parse_profiles(template.container, template.arch)
    default_name = template.container.get("default_profile")
    default_profile = next((profile for profile in profiles if profile.name == default_name), profiles[0])
    extensions = {
        **template.extensions,
        "version": template.extensions.get("version", 1),
        "plain": _encode_plain_model_info(plain, model),
    }
    if image_extension:
        extensions["image"] = dict(image_extension)
    document = {
        "schema_version": "5.1",
        "name": model.id.rpartition("/")[2].lower().lstrip("._-") or "model",
        "tt_metal_version": "",
        "arch": template.arch,
        "device_count": default_profile.chips,
        "producer": PRODUCER,
        "weights": _encode_weights(model),
        "auxiliary_weights": [dict(entry) for entry in auxiliary],
        "container": {**template.container, "image": dict(image), "built": {"repo": model.id}},
        "extensions": extensions,
    }
    return _serialize_and_validate(document, model)


def update_manifest_weights(manifest: Manifest, model: PlainModel) -> bytes:
    """Return the plain model's `manifest`, updated to the commit and files of `model`."""
    plain = manifest.extensions.plain
    weights = manifest.weights
    assert plain and weights and weights.revision
    old_commit = weights.revision
    document = map_strings(manifest.document, lambda text: text.replace(old_commit, model.commit))
    document["weights"] = _encode_weights(model)
    document["extensions"]["plain"] = _encode_plain_model_info(plain, model)
    return _serialize_and_validate(document, model)


def _encode_plain_model_info(plain: PlainModelInfo, model: PlainModel) -> dict[str, Any]:
    entries = asdict(replace(plain, quantisation=model.quantisation, remote_code=model.remote_code))
    return {key: value for key, value in entries.items() if value not in (None, {})}


def _encode_weights(model: PlainModel) -> dict[str, Any]:
    patterns = sorted(re.sub(r"[*?\[]", r"[\g<0>]", file.path) for file in model.files)
    if len(json.dumps(patterns)) > MAX_BYTES // 2:
        raise UnsupportedModelError(
            f"{model.repo_id} has {len(patterns)} files to fetch, which are too many to list in a manifest",
            "Start a recipe with `tt-model init`, and choose the files with `allow_patterns`.",
        )
    return {"repo_id": model.repo_id, "revision": model.commit, "repo_type": "model", "allow_patterns": patterns}


def _serialize_and_validate(document: Mapping[str, Any], model: PlainModel) -> bytes:
    data = (json.dumps(document, indent=2, sort_keys=True) + "\n").encode()
    parse_manifest(data, f"The manifest for {model.id}")
    return data

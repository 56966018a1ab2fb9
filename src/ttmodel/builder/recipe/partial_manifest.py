"""The part of a manifest that comes from the recipe."""

import json
from collections.abc import Mapping
from typing import Any

from ttmodel.manifest.kinds import DEFAULT_KIND
from ttmodel.manifest.model import Manifest
from ttmodel.manifest.reader import load_stored_manifest

LOCK_FILE = "requirements.lock"
_COPIED_EXTENSION_KEYS = (
    "shm_size",
    "offline",
    "persistent",
    "tensors",
    "driver",
    "guards",
    "port",
    "health",
    "examples",
)


def create_partial_manifest(recipe: Mapping[str, Any]) -> Manifest:
    """Return the manifest of `recipe`. Its `runtime` still has the author's local paths, which a build replaces."""
    name = recipe["name"]
    runtime = recipe.get("runtime", {})
    extensions = recipe.get("extensions", {})
    if "lock" in runtime:
        runtime = runtime | {"lock": LOCK_FILE}
    document = {
        "name": name,
        "arch": recipe["arch"],
        "weights": _convert_weights(recipe["weights"]) if "weights" in recipe else None,
        "auxiliary_weights": [_convert_weights(weights) for weights in recipe.get("auxiliary_weights", ())],
        "container": {
            "image": {"registry": "hf", "repository": name, **recipe.get("image", {}), "tag": f"tt-model/{name}"},
            "kind": recipe.get("kind", DEFAULT_KIND),
            "runtime": runtime,
            "serve": recipe.get("serve", {}),
            "serve_profiles": recipe.get("serve_profiles") or [{"name": "default"}],
            "default_profile": recipe.get("default_profile"),
            "code_dir": "code",
            "verify": recipe.get("verify", []),
            "built": {"repo": recipe.get("repo")},
            "card": _normalize_card(recipe.get("card")),
        },
        "extensions": {key: extensions[key] for key in _COPIED_EXTENSION_KEYS if key in extensions},
    }
    return load_stored_manifest(json.dumps(document).encode())


def _convert_weights(weights: str | Mapping[str, Any]) -> dict[str, Any]:
    fields = {"repo": weights} if isinstance(weights, str) else weights
    optional_fields = {key: fields.get(key) for key in ("revision", "allow_patterns", "ignore_patterns")}
    return {"repo_id": fields["repo"], **optional_fields, "repo_type": "model"}


def _normalize_card(card: dict[str, Any] | None) -> dict[str, Any] | None:
    if not card or "license" not in card:
        return card
    return card | {"license": {key: text.strip() for key, text in card["license"].items()}}

"""The results in a manifest, and whether they still apply to its image, weights and profiles."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ttmodel.manifest.examples import Example
from ttmodel.manifest.file import compute_digest
from ttmodel.manifest.model import Manifest, Measurement, is_commit
from ttmodel.manifest.profiles import merge_settings
from ttmodel.validation import schema

LAUNCH_KEYS = ("model_dir", "app", "command", "mesh_shape_env", "program", "model")
FORMAT = 1
EXAMPLES_FORMAT = 2
"""Only a sweep of examples has format 2, so that earlier releases can read every other result."""
NO_CHAT_PATTERN = re.compile(r"^HTTP (404|405|501)\b|does not support chat completions", re.IGNORECASE)
"""Matches the errors of a server that has no chat route."""


@dataclass(frozen=True)
class EvaluatedResult:
    """A measurement, compared with the manifest that contains it."""

    measurement: Measurement
    stale_reasons: list[str]
    """The reasons why the result no longer applies to the package. It is empty if the result still applies."""

    @property
    def result(self) -> Mapping[str, Any]:
        return self.measurement.result


@dataclass(frozen=True)
class ProfileResults:
    """The results that a package has for one profile."""

    profile: str
    qualify: EvaluatedResult | None
    bench: EvaluatedResult | None

    @property
    def is_qualified(self) -> bool:
        if not self.qualify or self.qualify.stale_reasons or not self.qualify.result["qualified"]:
            return False
        return all(check["outcome"] == "passed" for check in self.qualify.result["checks"])


def get_profile_results(manifest: Manifest) -> list[ProfileResults]:
    """Return the results of each profile. Results of an unknown kind or format are ignored."""
    measurements = {get_result_key(measurement.result): measurement for measurement in manifest.extensions.measurements}

    def evaluate_result(kind: str, profile_name: str) -> EvaluatedResult | None:
        measurement = measurements.get((kind, profile_name))
        if not measurement:
            return None
        return EvaluatedResult(measurement, get_stale_reasons(manifest, measurement.result))

    return [
        ProfileResults(profile.name, evaluate_result("qualify", profile.name), evaluate_result("bench", profile.name))
        for profile in manifest.profiles
    ]


def get_result_key(result: Mapping[str, Any]) -> tuple[str, str] | None:
    """Return the kind and profile of `result`, or None if it is unsupported. A package has one result per key."""
    is_supported = result["format"] == FORMAT and result["kind"] in ("bench", "qualify")
    if (result["format"], result["kind"]) == (EXAMPLES_FORMAT, "bench"):
        # The manifest's schema leaves this format open, because earlier releases stored it without validation.
        is_supported = not schema.find_problems(result, "bench")
    return (result["kind"], result["package"]["profile"]) if is_supported else None


def get_stale_reasons(manifest: Manifest, result: Mapping[str, Any]) -> list[str]:
    """Return the reasons why `result` no longer applies to `manifest`."""
    measured = result["package"]
    reasons = []
    # An image has several digests, and a manifest may name any of them.
    if not set(get_image_ids(manifest)) <= set(result["image_ids"]):
        reasons.append("the image has changed")
    if not all(is_commit(ref.revision) for ref in manifest.all_weights):
        reasons.append("the weights are not pinned")
    elif [f"{ref.repo_id}@{ref.revision}" for ref in manifest.all_weights] != measured["weights"]:
        reasons.append("the weights have changed")
    if measured["overrides"] or compute_profile_digest(manifest, measured["profile"]) != measured["profile_digest"]:
        reasons.append("the profile has changed")
    if measured.get("examples_digest") != compute_examples_digest(get_examples_to_measure(manifest)):
        reasons.append("the examples have changed")
    elif _has_no_chat_route(result) and not manifest.extensions.examples:
        reasons.append("the checks are for chat servers, and this is not one")
    return reasons


def _has_no_chat_route(result: Mapping[str, Any]) -> bool:
    """Return whether the chat check found no chat route. Earlier releases ran it on any server that listed a model."""
    if result["kind"] != "qualify":
        return False
    return any(check["name"] == "chat" and NO_CHAT_PATTERN.search(check["detail"]) for check in result["checks"])


def get_examples_to_measure(manifest: Manifest) -> tuple[Example, ...]:
    """Return the examples that `bench` and `qualify` send. For a chat server they use built-in prompts instead."""
    examples = manifest.extensions.examples
    return () if any(example.is_chat for example in examples) else examples


def compute_examples_digest(examples: Sequence[Example]) -> str | None:
    """Return the digest of `examples`, or None if there are none. It is published, so its inputs must not change."""
    requests = sorted(json.dumps([example.path, example.body, example.expect], sort_keys=True) for example in examples)
    return _compute_json_digest(requests) if examples else None


def has_measured_speed(manifest: Manifest) -> bool:
    """Return whether some profile has a sweep that still applies and has metrics."""
    for results in get_profile_results(manifest):
        if results.bench and not results.bench.stale_reasons and has_metrics(results.bench.result):
            return True
    return False


def has_metrics(sweep: Mapping[str, Any]) -> bool:
    """Return whether at least one request of `sweep` was counted."""
    return any(row["e2el_s"] is not None for row in sweep["rows"])


def get_image_ids(manifest: Manifest) -> list[str]:
    """Return the image's digests in `manifest`, or its tag if there are none."""
    digests = (manifest.image.digest, manifest.extensions.config_digest, manifest.extensions.manifest_digest)
    return list(filter(None, digests)) or [manifest.image.tag]


def with_measurements(manifest: Manifest, results: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
    """Return a copy of the manifest's document whose measurements are `results`."""
    extensions = {"version": 1, **(manifest.document.get("extensions") or {}), "measurements": list(results)}
    if not extensions["measurements"]:
        del extensions["measurements"]
    return {**manifest.document, "extensions": extensions}


def compute_profile_digest(manifest: Manifest, name: str) -> str:
    """Return a digest of the settings that determine how the profile `name` runs, except the image and the weights.

    Published results contain this digest, so its inputs must never change. They come from the raw document.
    """
    container = manifest.document["container"]
    extensions = manifest.document.get("extensions") or {}
    profiles = container.get("serve_profiles") or ()
    overrides: dict[str, Any] = next((profile for profile in profiles if profile["name"] == name), {})
    serve_settings = merge_settings(container.get("serve") or {}, overrides)
    settings = {
        "arch": manifest.arch,
        "kind": manifest.kind,
        "runtime": {key: manifest.runtime.get(key) for key in LAUNCH_KEYS},
        "serve": serve_settings | {"name": None, "description": None, "port": None},
        "shm_size": extensions.get("shm_size"),
        "port": manifest.extensions.port,
        "health": manifest.extensions.health,
        "side_files": {file.path: file.digest for file in manifest.extensions.side_files},
    }
    return _compute_json_digest(_drop_empty_values(settings))


def _compute_json_digest(value: object) -> str:
    return compute_digest(json.dumps(value, sort_keys=True).encode())


def _drop_empty_values(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    members = ((key, _drop_empty_values(member)) for key, member in value.items())
    return {key: member for key, member in members if member not in (None, [], {})}

"""Parses `tt_kernel_manifest.json` into a `Manifest`, or raises an error that names the invalid field."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import fields
from typing import Any

from ttmodel.errors import InvalidFileError, format_suggestions
from ttmodel.manifest.examples import is_request_path, read_examples
from ttmodel.manifest.extensions_version import LATEST_EXTENSIONS_VERSION, uses_weights_placeholder
from ttmodel.manifest.file import File
from ttmodel.manifest.hardware import VENDORS, parse_hardware
from ttmodel.manifest.kinds import DEFAULT_KIND, KINDS
from ttmodel.manifest.model import Extensions, Guard, ImageRef, Manifest, Measurement, PlainModelInfo, WeightsRef
from ttmodel.manifest.profiles import parse_profiles
from ttmodel.validation import schema
from ttmodel.validation.json_parser import get_nested_value, parse_json
from ttmodel.validation.schema import FieldPath, Problem, make_required_by_kind_problem

FIX = "Fix the manifest, or ask the author of the package to fix it."


def parse_manifest(data: bytes, source: str) -> Manifest:
    """Parse and validate an untrusted manifest. Raises an `Error` that names `source` if it is invalid."""
    document = parse_json(data, source, FIX)
    if isinstance(document, dict):
        _check_versions(document, source)
    schema.validate_document(document, "manifest", source, FIX)
    manifest = _build_manifest(document)
    schema.raise_for_problems(list(find_conflicting_fields(manifest)), source, FIX)
    return manifest


def load_stored_manifest(data: bytes) -> Manifest:
    """Parse a manifest that `parse_manifest` once accepted. It is not validated, so a stricter release opens it."""
    return _build_manifest(json.loads(data))


def find_conflicting_fields(manifest: Manifest) -> Iterator[Problem]:
    """Yield the problems of individually valid fields that conflict, which a schema cannot detect."""
    yield from _find_profile_conflicts(manifest)
    yield from _find_kind_conflicts(manifest)
    example_names = [example.name for example in manifest.extensions.examples]
    for index, name in enumerate(example_names):
        if name in example_names[:index]:
            yield Problem(("extensions", "examples", index, "name"), f"`{name}` is used twice")
    repos = [(ref.repo_type, ref.repo_id.lower()) for ref in manifest.all_weights]
    if len(set(repos)) < len(repos):
        yield Problem(("auxiliary_weights",), "repeats a repository that is already listed here or in `weights`")
    yield from find_duplicate_mounts(manifest.document.get("extensions") or {})
    if len({file.path for file in manifest.evidence}) < len(manifest.evidence):
        yield Problem(("extensions", "measurements"), "names a file twice")


def _find_profile_conflicts(manifest: Manifest) -> Iterator[Problem]:
    names = [profile.name for profile in manifest.profiles]
    for index, profile in enumerate(manifest.profiles):
        if profile.name in names[:index]:
            yield Problem(("container", "serve_profiles", index, "name"), f"`{profile.name}` is used twice")
        hardware = parse_hardware(profile.hardware or "")
        if hardware and VENDORS[hardware.arch] != manifest.vendor:
            message = f"`{profile.hardware}` is not {manifest.arch} hardware"
            yield Problem(("container", "serve_profiles", index, "hardware"), message)
    default = manifest.document["container"].get("default_profile")
    if default and default not in names:
        message = f"there is no profile `{default}`. {format_suggestions(default, names)}"
        yield Problem(("container", "default_profile"), message.strip())


def _find_kind_conflicts(manifest: Manifest) -> Iterator[Problem]:
    kind = KINDS[manifest.kind]
    if kind.launch_keys and not manifest.runtime.get(kind.launch_keys[0]):
        yield make_required_by_kind_problem(("container", "runtime", kind.launch_keys[0]), manifest.kind)
    for key in kind.optional_keys:
        value = manifest.runtime.get(key)
        if value is not None and not _is_name_or_path(value):
            yield Problem(("container", "runtime", key), f"must be a name or a path, not {schema.format_value(value)}")
    if kind.serves_openai and not manifest.weights:
        yield make_required_by_kind_problem(("weights",), manifest.kind)
    if manifest.extensions.version > 1 and not manifest.weights and uses_weights_placeholder(manifest.document):
        yield Problem(("container", "runtime", "command"), "uses {weights}, but the package has no `weights`")


def _is_name_or_path(value: object) -> bool:
    """Return whether `value` is safe as a program or an argument. Podman parses an entrypoint like `[...` as JSON."""
    return isinstance(value, str) and value.isprintable() and value[:1] not in ("", "-", "[")


def find_duplicate_mounts(extensions: Mapping[str, Any]) -> Iterator[Problem]:
    """Yield a problem for each persistent directory or side file whose container path is already used."""
    mounts: list[tuple[FieldPath, str | None]] = []
    for index, path in enumerate(extensions.get("persistent", ())):
        mounts.append((("persistent", index), path))
    for index, file in enumerate(extensions.get("side_files", ())):
        mounts.append((("side_files", index, "path"), file.get("path")))
    used_paths = []
    for field_path, path in mounts:
        if path and path in used_paths:
            yield Problem(("extensions", *field_path), f"{path} is already used by another mount")
        used_paths.append(path)


def _check_versions(document: Mapping[str, Any], source: str) -> None:
    version = document.get("schema_version")
    if version is None:
        raise InvalidFileError(
            f"{source} has no `schema_version`, so it uses schema 5 or is not a manifest. tt-model reads schema 5.1",
            "Use a container package, which has schema 5.1.",
        )
    if str(version) != "5.1":
        raise InvalidFileError(
            f"{source} has schema {schema.format_value(version)}, but tt-model reads only schema 5.1",
            "Only 5.1 names a container image. Ask the author for a container package of this model.",
        )
    extensions_version = get_nested_value(document, "extensions", "version")
    if isinstance(extensions_version, int) and extensions_version > LATEST_EXTENSIONS_VERSION:
        raise InvalidFileError(
            f"{source} uses version {extensions_version} of `extensions`, "
            f"but tt-model reads only up to {LATEST_EXTENSIONS_VERSION}",
            "Upgrade tt-model.",
        )


def _build_manifest(document: Mapping[str, Any]) -> Manifest:
    container = document["container"]
    profiles = parse_profiles(container, document["arch"])
    default_name = container.get("default_profile")
    return Manifest(
        name=document["name"],
        arch=document["arch"],
        kind=container.get("kind", DEFAULT_KIND),
        repo=container.get("built", {}).get("repo"),
        image=_parse_image(container["image"], document["name"]),
        weights=_parse_weights(document["weights"]) if document.get("weights") else None,
        auxiliary_weights=tuple(map(_parse_weights, document.get("auxiliary_weights") or ())),
        runtime=container.get("runtime", {}),
        profiles=profiles,
        default_profile=next((profile for profile in profiles if profile.name == default_name), profiles[0]),
        extensions=_parse_extensions(document.get("extensions") or {}),
        document=document,
    )


def _parse_image(image: Mapping[str, Any], name: str) -> ImageRef:
    registry = image.get("registry", "hf").rstrip("/")
    repository = None if registry == "hf" else f"{registry}/{image.get('repository') or name}"
    return ImageRef(image["tag"], image.get("digest"), repository)


def _parse_weights(weights: Mapping[str, Any]) -> WeightsRef:
    allow_patterns = weights.get("allow_patterns")
    return WeightsRef(
        repo_id=weights.get("repo_id") or weights["repo"],
        revision=weights.get("revision"),
        repo_type=weights.get("repo_type") or "model",
        allow_patterns=tuple(allow_patterns) if allow_patterns else None,
        ignore_patterns=tuple(weights.get("ignore_patterns") or ()),
    )


def _parse_extensions(extensions: Mapping[str, Any]) -> Extensions:
    image = extensions.get("image", {})
    shm_size = extensions.get("shm_size")
    # Version 1 does not define these keys, and earlier releases stored manifests without validating them.
    is_version_1 = extensions.get("version") == 1
    port = None if is_version_1 else extensions.get("port")
    health = None if is_version_1 else extensions.get("health")
    return Extensions(
        version=2 if extensions.get("version") == 2 else 1,
        port=int(port) if isinstance(port, int | float) and 0 < port < 1 << 16 else None,
        health=health if is_request_path(health) else None,
        examples=read_examples(extensions.get("examples")),
        config_digest=image.get("config_digest"),
        manifest_digest=image.get("manifest_digest"),
        unpacked_size=image.get("unpacked_size"),
        shm_bytes=_parse_shm_size(shm_size) if shm_size else None,
        offline=extensions.get("offline"),
        side_files=tuple(map(File.from_json, extensions.get("side_files", ()))),
        persistent=tuple(extensions.get("persistent", ())),
        tensors=_parse_strings(extensions.get("tensors")),
        min_driver_version=extensions.get("driver", {}).get("min"),
        max_driver_version=extensions.get("driver", {}).get("max"),
        guards=tuple(map(_parse_guard, extensions.get("guards", ()))),
        measurements=tuple(map(_parse_measurement, extensions.get("measurements", ()))),
        plain=_parse_plain_model_info(extensions.get("plain")),
        replace_entrypoint=extensions.get("replace_entrypoint") is True,
    )


def _parse_shm_size(text: str) -> int:
    """Return the number of bytes in a size such as `512m` or `4g`."""
    unit_bytes = {"m": 1 << 20, "g": 1 << 30}[text[-1]]
    return int(text[:-1]) * unit_bytes


def _parse_measurement(result: Mapping[str, Any]) -> Measurement:
    return Measurement(result, tuple(map(File.from_json, result["files"])))


def _parse_strings(value: object) -> tuple[str, ...]:
    """Return the strings in the list `value`. Earlier releases stored manifests without validating it."""
    if not isinstance(value, list):
        return ()
    return tuple(item for item in value if isinstance(item, str))


def _parse_guard(guard: Mapping[str, Any]) -> Guard:
    return Guard(
        env=guard.get("env"),
        flag=guard.get("flag"),
        values=tuple(guard.get("values", ())),
        reason=guard["reason"],
        allowed=tuple(guard.get("except", ())),
    )


def _parse_plain_model_info(entry: object) -> PlainModelInfo | None:
    """Parse `extensions.plain`, or return None if it is invalid. The first release stored it without validation."""
    if not isinstance(entry, dict) or not isinstance(entry.get("model"), str):
        return None
    values = {field.name: entry[field.name] for field in fields(PlainModelInfo) if field.name in entry}
    return PlainModelInfo(**values)

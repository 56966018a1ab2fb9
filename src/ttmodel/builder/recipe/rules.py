"""Finds fields of a recipe that are valid individually but conflict with each other.

A rule may assume that a field has the right type, but not that a required field is present.
"""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from ttmodel.errors import format_suggestions
from ttmodel.manifest.hardware import MESHES, Hardware, parse_hardware, parse_mesh_shape
from ttmodel.manifest.kinds import KINDS
from ttmodel.manifest.kinds.commands import WEIGHTS_PLACEHOLDER
from ttmodel.manifest.model import Manifest
from ttmodel.manifest.profiles import Profile
from ttmodel.manifest.reader import find_conflicting_fields, find_duplicate_mounts
from ttmodel.utils.formatting import format_count, format_list
from ttmodel.validation.schema import (
    FieldPath,
    Problem,
    format_value,
    make_missing_problem,
    make_required_by_kind_problem,
)

ORIGIN_KEYS = ("tt_metal", "base_image", "dockerfile")
"""The keys of `source` that a build can start from."""


def iter_problems(recipe: Mapping[str, Any], manifest: Manifest) -> Iterator[Problem]:
    """Apply the manifest's rules with the recipe's field paths, then the stricter rules for authors."""
    if KINDS[manifest.kind].is_prebuilt:
        return  # The runtime rules reject the kind itself.
    yield from _check_manifest_rules(recipe, manifest)
    if not re.fullmatch(r"[a-z0-9]+((\.|__?|-+)[a-z0-9]+)*", manifest.name):
        yield Problem(("name",), "also names the image, so `.`, `_` and `-` must be between letters or digits")
    if len(manifest.profiles) > 1 and "default_profile" not in recipe:
        profile_names = format_list(profile.name for profile in manifest.profiles)
        yield make_missing_problem(("default_profile",), f"Set it to one of {profile_names}.")
    repository = (manifest.image.registry or "").partition("/")[2]
    if repository != repository.lower():
        yield Problem(("image",), f"a registry accepts only lower-case names, not {format_value(repository)}")
    for index, profile in enumerate(manifest.profiles):
        for problem in _check_profile(profile, manifest):
            yield replace(problem, path=_get_setting_path(recipe, index, problem.field))
    yield from _check_source(recipe.get("source", {}), manifest)
    yield from _check_extensions(recipe.get("extensions", {}))
    for path, text in _iter_strings(recipe, ()):
        yield from (Problem(path, message) for message in _check_pasted_text(text, path, manifest.kind))


def iter_warnings(recipe: Mapping[str, Any], manifest: Manifest) -> Iterator[Problem]:
    """Yield the likely mistakes of a valid recipe. They are not errors, because a fork may accept them."""
    for index, profile in enumerate(manifest.profiles):
        other_name = KINDS[manifest.kind].unknown_meshes.get(profile.mesh_device or "")
        if other_name:
            message = (
                f"the server of the kind {manifest.kind} does not know the mesh {profile.mesh_device}, unless you use "
                f'a fork that adds it. Write "{profile.mesh}", or {other_name} for the same chips in a row.'
            )
            yield Problem(_get_setting_path(recipe, index, "mesh_device"), message)
        literal_values = {"env": profile.env.values(), "args": () if KINDS[manifest.kind].is_custom else profile.args}
        for key, values in literal_values.items():
            if any(WEIGHTS_PLACEHOLDER in value for value in values):
                message = (
                    f"{WEIGHTS_PLACEHOLDER} stays as it is here. "
                    "Only the `command` and `args` of an http-server have it replaced."
                )
                yield Problem(_get_setting_path(recipe, index, key), message)


def _check_manifest_rules(recipe: Mapping[str, Any], manifest: Manifest) -> Iterator[Problem]:
    for problem in find_conflicting_fields(manifest):
        path = problem.path[1:] if problem.path[0] == "container" else problem.path
        if path == ("runtime", "command") and _can_inherit_command(recipe, manifest):
            continue
        if path[0] == "serve_profiles" and isinstance(path[1], int):
            path = _get_setting_path(recipe, path[1], str(path[2]))
        yield replace(problem, path=path)


def _can_inherit_command(recipe: Mapping[str, Any], manifest: Manifest) -> bool:
    has_custom_image = "tt_metal" not in recipe.get("source", {})
    return has_custom_image and KINDS[manifest.kind].is_custom and "command" not in manifest.runtime


def _get_setting_path(recipe: Mapping[str, Any], index: int, key: str) -> FieldPath:
    """Return the path at which the setting `key` of profile `index` was written, or belongs if it is missing."""
    profiles = recipe.get("serve_profiles")
    if profiles and (key in profiles[index] or key not in recipe.get("serve", {})):
        return ("serve_profiles", index, key)
    return ("serve", key)


def _check_profile(profile: Profile, manifest: Manifest) -> Iterator[Problem]:
    hardware = parse_hardware(profile.hardware or "")
    if profile.hardware is None:
        yield make_missing_problem(("hardware",))
    elif hardware is None:
        examples = "cpu, gpu, gaudi2x4 or p150x4"
        yield Problem(("hardware",), f"must be a label such as {examples}, not {format_value(profile.hardware)}")
    if manifest.vendor == "tenstorrent":
        yield from _check_tenstorrent_profile(profile, hardware, manifest.kind)


def _check_tenstorrent_profile(profile: Profile, hardware: Hardware | None, kind: str) -> Iterator[Problem]:
    shape = parse_mesh_shape(profile.mesh_device or "")
    path = ("mesh_device",)
    if profile.mesh_device is None:
        yield make_missing_problem(path)
    elif shape is None:
        hint = format_suggestions(profile.mesh_device, MESHES)
        yield Problem(path, f'must be "(ROWS, COLUMNS)" or one of {format_list(MESHES)}. {hint}'.strip())
    elif hardware and shape[0] * shape[1] != hardware.chips:
        chips = format_count(shape[0] * shape[1], "chip")
        yield Problem(path, f"{profile.mesh_device} has {chips}, but {profile.hardware} has {hardware.chips}")
    if KINDS[kind].needs_tenstorrent:
        for key in ("max_num_seqs", "block_size"):
            if getattr(profile, key) is None:
                yield make_required_by_kind_problem((key,), kind)


def _check_source(source: Mapping[str, Any], manifest: Manifest) -> Iterator[Problem]:
    origins = [key for key in ORIGIN_KEYS if key in source]
    if not origins:
        key = "tt_metal" if manifest.vendor == "tenstorrent" else "base_image"
        yield make_missing_problem(("source", key), "A build starts from `tt_metal`, `base_image` or `dockerfile`.")
        return
    for key in origins[1:]:
        yield Problem(("source", key), f"cannot be used with `source.{origins[0]}`. Remove one of them.")
    if "tt_metal" not in source:
        for key in ("ubuntu", "python"):
            if key in source:
                yield Problem(("source", key), "can be used only with `source.tt_metal`, not with a base image")
        return
    if manifest.vendor != "tenstorrent":
        yield Problem(("source", "tt_metal"), f"is for Tenstorrent chips. For {manifest.arch}, use `base_image`.")
        return
    for key in ("code", "ubuntu", "python"):
        if not source.get(key):
            yield make_missing_problem(("source", key), "A build of tt-metal requires it.")


def _check_extensions(extensions: Mapping[str, Any]) -> Iterator[Problem]:
    for index, file in enumerate(extensions.get("side_files", ())):
        if "url" in file and "file" in file:
            yield Problem(("extensions", "side_files", index, "file"), "cannot be used with `url`. Remove one.")
        elif "url" not in file and "file" not in file:
            yield make_missing_problem(("extensions", "side_files", index, "url"), "Set `url` or `file`.")
    for index, guard in enumerate(extensions.get("guards", ())):
        if "env" in guard and "flag" in guard:
            yield Problem(("extensions", "guards", index, "flag"), "cannot be used with `env`. Write two rules.")
    driver = {key: [*map(int, text.split("."))] for key, text in extensions.get("driver", {}).items()}
    if len(driver) == 2 and driver["min"][: len(driver["max"])] > driver["max"]:
        yield Problem(("extensions", "driver", "max"), "is lower than `min`, so no driver matches")
    yield from find_duplicate_mounts(extensions)


def _iter_strings(value: Any, path: FieldPath) -> Iterator[tuple[FieldPath, str]]:
    if isinstance(value, str):
        yield path, value
    elif isinstance(value, dict | list):
        children = value.items() if isinstance(value, dict) else enumerate(value)
        for key, item in children:
            yield from _iter_strings(item, (*path, key))


def _check_pasted_text(text: str, path: FieldPath, kind: str) -> Iterator[str]:
    """Find mistakes in text pasted from a shell or a web page, which would otherwise appear only after the build."""
    if re.search(r"\bhf_[A-Za-z]{34}\b", text):
        yield "contains a Hugging Face token, which would be published. Use `serve --with-token` instead."
    if path[0] == "card" or path[-1] in ("description", "reason") or path[:2] == ("extensions", "examples"):
        return
    if re.fullmatch("[\u2018\u201c\u201e].*[\u2019\u201c\u201d]", text):
        yield 'is in typographic quotes, which YAML treats as part of the text. Use " instead.'
    if re.match("[\u2013\u2014]-?[A-Za-z]", text):
        yield "starts with a typographic dash. A flag must start with `--`."
    if not KINDS[kind].serves_openai or "args" not in path[1:3]:
        return
    flag_and_value = re.fullmatch(r"(--[\w.-]+)\s+(.+)", text)
    if flag_and_value:
        flag, value = flag_and_value.groups()
        yield f"would be passed to the server as one argument. To pass two, write [{flag}, {format_value(value)}]"

"""Parses `tt-model.yaml` into a `Recipe`, or raises an error with the position of each invalid field."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ttmodel.builder.recipe import rules, sources
from ttmodel.builder.recipe.check import find_recipe_problems
from ttmodel.builder.recipe.partial_manifest import create_partial_manifest
from ttmodel.builder.recipe.sources import Distribution, ExtraCode, SideFileSource, Tree
from ttmodel.manifest.kinds import KINDS
from ttmodel.manifest.model import Manifest
from ttmodel.validation.diagnostics import Diagnostic, DiagnosticsError
from ttmodel.validation.schema import FieldPath
from ttmodel.validation.yaml_parser import parse_yaml

RECIPE_FILE = "tt-model.yaml"
FIX = "Fix the recipe, then run the command again."

_INTEGER_KEYS = ("port", "max_model_len", "max_num_seqs", "block_size", "server_timeout")


@dataclass(frozen=True)
class Recipe:
    """A validated `tt-model.yaml`."""

    manifest: Manifest
    """The part of the manifest that the author writes. A build adds the image, pins and provenance."""
    base_image: str | None
    dockerfile: str | None
    tt_metal: Tree | None
    """Exactly one of these three is set. `ubuntu` and `python` are set only with `tt_metal`."""
    ubuntu: str | None
    python: str | None
    code: tuple[str, ...]
    """Paths relative to `tt_metal`, or to the recipe's directory if there is no `tt_metal`."""
    extra_code: tuple[ExtraCode, ...]
    runtime: Mapping[str, Any]
    """The block as the author wrote it. The next fields, up to `wheels`, are its build inputs as typed values."""
    vllm: Distribution | None
    plugin: Distribution | None
    extension: str | None
    extra_models_dir: str | None
    lock: str | None
    packages: tuple[str, ...]
    overrides: tuple[str, ...]
    wheels: tuple[str, ...]
    apt: tuple[str, ...]
    steps: tuple[str, ...]
    side_files: tuple[SideFileSource, ...]
    verify: tuple[str, ...]
    warnings: tuple[Diagnostic, ...] = ()

    @property
    def inherits_command(self) -> bool:
        """Whether the server is started by the image's ENTRYPOINT and CMD."""
        return KINDS[self.manifest.kind].is_custom and "command" not in self.runtime


def parse_recipe(data: bytes, source: str) -> Recipe:
    """Parse the recipe `data` from the file `source`. The error has every problem that needs no other file to find."""
    parsed_yaml = parse_yaml(data, source, FIX, _is_typed_field)
    document = _normalize_value(parsed_yaml.value)
    diagnostics = [*parsed_yaml.duplicate_keys, *map(parsed_yaml.locate, find_recipe_problems(document))]
    if diagnostics:
        raise DiagnosticsError(source, diagnostics, FIX)
    origin = document["source"]
    runtime = document.get("runtime", {})
    extensions = document.get("extensions", {})
    manifest = create_partial_manifest(document)
    extra_code = [
        ExtraCode(sources.parse_tree(entry["root"]), tuple(entry["paths"])) for entry in origin.get("extra_code", ())
    ]
    return Recipe(
        manifest=manifest,
        base_image=origin.get("base_image"),
        dockerfile=origin.get("dockerfile"),
        tt_metal=sources.parse_tree(origin["tt_metal"]) if "tt_metal" in origin else None,
        ubuntu=origin.get("ubuntu"),
        python=origin.get("python"),
        code=tuple(origin.get("code", ())),
        extra_code=tuple(extra_code),
        runtime=runtime,
        vllm=sources.parse_distribution(runtime.get("vllm")),
        plugin=sources.parse_distribution(runtime.get("plugin")),
        extension=runtime.get("extension"),
        extra_models_dir=runtime.get("extra_models_dir"),
        lock=runtime.get("lock"),
        packages=tuple(runtime.get("packages", ())),
        overrides=tuple(runtime.get("overrides", ())),
        wheels=tuple(runtime.get("wheels", ())),
        apt=tuple(extensions.get("apt", ())),
        steps=tuple(extensions.get("build", ())),
        side_files=tuple(map(sources.parse_side_file, extensions.get("side_files", ()))),
        verify=tuple(document.get("verify", ())),
        warnings=tuple(dict.fromkeys(map(parsed_yaml.locate, rules.iter_warnings(document, manifest)))),
    )


def _is_typed_field(path: FieldPath) -> bool:
    """Return whether the scalar at `path` may be a number or a boolean."""
    match path:
        case ("serve", key, *_) | ("serve_profiles", _, key, *_):
            return key == "additional_config"
        case ("extensions", "examples", _, key, *_):
            return key == "body"
        case ("card", "reference_scores", _, "value"):
            return True
    return path == ("extensions", "offline")


def _normalize_value(value: Any) -> Any:
    """Remove the keys that have no value, and convert counts to numbers, even if they are in quotes.

    `env`, `additional_config` and `body` are passed to the server, so they are not changed.
    """
    if isinstance(value, list):
        return [_normalize_value(item) for item in value]
    if not isinstance(value, dict):
        return value
    fields = {key: item for key, item in value.items() if item is not None}
    for key in _INTEGER_KEYS:
        text = str(fields.get(key))
        if re.fullmatch(r"-?[0-9][0-9_]{0,17}", text):
            fields[key] = int(text.replace("_", ""))
    for key, item in fields.items():
        if key not in ("env", "additional_config", "body"):
            fields[key] = _normalize_value(item)
    return fields

"""Builds the template with which a fine-tune uses the runtime of its base model's package."""

import re
from collections.abc import Sequence
from typing import Any

from ttmodel.errors import UnsupportedModelError
from ttmodel.manifest.kinds import KINDS
from ttmodel.manifest.model import Manifest, WeightsRef
from ttmodel.manifest.profiles import flatten_arguments
from ttmodel.runtimes.model import PlainModel
from ttmodel.runtimes.rewrite import replace_weights_references
from ttmodel.runtimes.template import Template
from ttmodel.utils.formatting import format_list

_NAME_FLAG_PATTERN = re.compile(r"--served[-_]model[-_]name|--alias")
_NAME_VARIABLE_PATTERN = re.compile(r"(\w+_)?SERVED_(MODEL_)?NAME|LLAMA_ARG_ALIAS")
_REVISION_FLAG_PATTERN = re.compile(r"--((tokenizer|code)[-_])?revision")


def make_base_runtime_template(manifest: Manifest, base_commit: str | None, model: PlainModel) -> Template:
    """Return the settings of `manifest`, rewritten to serve `model`. Raises `Error` if its server cannot load `model`.

    `base_commit` is the commit that the weights of `manifest` are pinned to, if it is known.
    """
    weights = _require_replaceable_weights(manifest, model)

    def copy_block(name: str, excluded_keys: tuple[str, ...]) -> dict[str, Any]:
        block = manifest.document.get(name) or {}
        entries = {key: value for key, value in block.items() if key not in excluded_keys}
        return dict(replace_weights_references(entries, weights.repo_id, (base_commit, weights.revision), model))

    container = copy_block("container", excluded_keys=("image", "built", "card"))
    container["kind"] = manifest.kind
    for settings in (container.get("serve"), *container.get("serve_profiles", ())):
        if settings:
            _update_settings(settings, weights.revision, model)
    runtime = container.get("runtime", {})
    if runtime.get("command"):
        runtime["command"] = _rewrite_arguments(runtime["command"], weights.revision, model)
    if model.is_gguf:
        runtime.pop("model", None)
    extensions = copy_block("extensions", excluded_keys=("version", "image", "plain", "measurements"))
    if manifest.extensions.version > 1:
        extensions["version"] = manifest.extensions.version
    return Template(manifest.arch, container, extensions)


def _require_replaceable_weights(manifest: Manifest, model: PlainModel) -> WeightsRef:
    """Return the weights of `manifest`. Raises `Error` unless the weights of `model` can replace them."""
    package = manifest.repo or manifest.name
    weights = manifest.weights
    kind = KINDS[manifest.kind]
    fix = "Choose another package for --runtime, or use --image in its place."
    if not weights:
        raise UnsupportedModelError(f"{package} declares no weights, so those of {model.id} cannot replace them", fix)
    if model.is_gguf != kind.loads_gguf:
        weights_format = "GGUF" if model.is_gguf else "not GGUF"
        raise UnsupportedModelError(
            f"The weights of {model.id} are {weights_format}, so {package}, "
            f"whose kind is {manifest.kind}, cannot load them",
            fix,
        )
    checkpoint_paths = [file.path for file in model.files if file.path.endswith((".safetensors", ".bin"))]
    if kind.is_custom and not any(map(weights.includes_path, checkpoint_paths)):
        raise UnsupportedModelError(
            f"The server of {package} reads other files of its weights than a plain model has",
            f"Copy its recipe, set `weights.repo` to {model.id}, and package that.",
            [f"It takes {format_list(weights.allow_patterns)}."] if weights.allow_patterns else (),
        )
    return weights


def _update_settings(settings: dict[str, Any], revision: str | None, model: PlainModel) -> None:
    """Replace the served name and `revision` in the arguments and variables of `settings`."""
    if settings.get("args"):
        settings["args"] = _rewrite_arguments(flatten_arguments(settings["args"]), revision, model)
    for name in settings.get("env") or ():
        if _NAME_VARIABLE_PATTERN.fullmatch(name):
            settings["env"][name] = model.id


def _rewrite_arguments(arguments: Sequence[Any], revision: str | None, model: PlainModel) -> list[Any]:
    """Replace the served names, of which vLLM accepts several, and `revision` if it is a branch or a tag."""
    result = []
    flag = ""
    for argument in arguments:
        if str(argument).startswith("-"):
            flag, equals_sign, value = str(argument).partition("=")
            if _NAME_FLAG_PATTERN.fullmatch(flag):
                result += [f"{flag}={model.id}"] if equals_sign else [flag, model.id]
            elif _REVISION_FLAG_PATTERN.fullmatch(flag) and value == revision:
                result.append(f"{flag}={model.commit}")
            else:
                result.append(argument)
        elif not _NAME_FLAG_PATTERN.fullmatch(flag):
            is_revision = _REVISION_FLAG_PATTERN.fullmatch(flag) and argument == revision
            result.append(model.commit if is_revision else argument)
    return result

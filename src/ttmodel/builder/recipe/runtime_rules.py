"""Checks a recipe's `runtime` against its kind, and against the code that goes into the image."""

import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import PurePosixPath
from typing import Any

from ttmodel.errors import format_suggestions
from ttmodel.manifest.kinds import KINDS
from ttmodel.manifest.model import Manifest
from ttmodel.utils.formatting import format_list
from ttmodel.validation.schema import (
    FieldPath,
    Problem,
    ProblemCode,
    format_value,
    make_missing_problem,
    make_required_by_kind_problem,
)


def iter_problems(recipe: Mapping[str, Any], manifest: Manifest) -> Iterator[Problem]:
    """Yield the problems of the `runtime` block of `recipe`."""
    kind = manifest.kind
    runtime = recipe.get("runtime", {})
    source = recipe.get("source", {})
    if KINDS[kind].is_prebuilt:
        yield Problem(("kind",), f"{kind} is for prebuilt images, which need no recipe. To build, use `vllm-plugin`.")
        return
    if KINDS[kind].needs_tenstorrent and manifest.vendor != "tenstorrent":
        yield Problem(("kind",), f"{kind} needs Tenstorrent chips. For {manifest.arch}, write `kind: vllm`.")
        return
    command = runtime.get("command")
    if command:
        yield from _check_placeholders(command, recipe)
    app = runtime.get("app")
    if app and not re.fullmatch(r"\w+(\.\w+)*:\w+(\.\w+)*", app):
        yield Problem(("runtime", "app"), f"must be MODULE:ATTRIBUTE such as server.main:app, not {format_value(app)}")
    if "tt_metal" in source:
        if not KINDS[kind].install_keys:
            yield Problem(("kind",), f"{kind} needs a base image. With tt-metal, write `kind: vllm-plugin`.")
            return
        yield from _check_supported_keys(runtime, KINDS[kind].install_keys, kind, "")
        yield from _check_distributions(runtime, kind)
        if source.get("code"):
            extra_paths = [*entry.get("paths", ()) for entry in source.get("extra_code", ())]
            yield from _check_code_paths(runtime, [PurePosixPath(path) for path in (*source["code"], *extra_paths)])
    elif "base_image" in source or "dockerfile" in source:
        yield from _check_supported_keys(runtime, ("packages",), kind, " on a base image")


def _check_supported_keys(
    runtime: Mapping[str, Any], install_keys: Sequence[str], kind: str, qualifier: str
) -> Iterator[Problem]:
    supported_keys = (*KINDS[kind].launch_keys, *KINDS[kind].optional_keys, *install_keys, "lock")
    for key in runtime:
        if key not in supported_keys:
            yield Problem(
                ("runtime", key), f"is not for the kind {kind}{qualifier}, which accepts {format_list(supported_keys)}"
            )


def _check_placeholders(command: Sequence[str], recipe: Mapping[str, Any]) -> Iterator[Problem]:
    names = {name for argument in command for name in re.findall(r"(?<!\$)\{(\w+)\}", argument)}
    path = ("runtime", "command")
    if "port" not in names and "port" not in recipe.get("extensions", {}):
        yield Problem(path, 'must contain "{port}", the port for the server to listen on, or set `extensions.port`')
    if "weights" in names and "weights" not in recipe:
        yield Problem(path, "contains {weights}, but the recipe has no `weights`")
    for name in sorted(names - {"host", "port", "weights"}):
        yield Problem(path, f"contains {{{name}}}, but only {{host}}, {{port}} and {{weights}} are replaced")


def _check_distributions(runtime: Mapping[str, Any], kind: str) -> Iterator[Problem]:
    for key, origins in KINDS[kind].origins.items():
        choices = " or ".join("`repo` with `ref`" if origin == "repo" else f"`{origin}`" for origin in origins)
        if key not in runtime:
            yield make_required_by_kind_problem(("runtime", key), kind, f"Give it {choices}.")
            continue
        block = runtime[key]
        # Next to another source, a `repo` without a `ref` only records where that source came from.
        declared_origins = [name for name in ("version", "wheel", "path") if name in block]
        if "repo" in block and ("ref" in block or not declared_origins):
            declared_origins.append("repo")
        if len(declared_origins) != 1 or declared_origins[0] not in origins:
            hints = "".join(format_suggestions(name, origins) for name in block if name not in origins)
            yield Problem(
                ("runtime", key), f"needs exactly one source: {choices}. {hints}".strip(), ProblemCode.NOT_ONE_ORIGIN
            )
        elif declared_origins == ["repo"] and "ref" not in block:
            yield make_missing_problem(("runtime", key, "ref"))
    if "wheel" in KINDS[kind].origins.get("vllm", ()):
        yield from _check_wheel_names(runtime)


def _check_wheel_names(runtime: Mapping[str, Any]) -> Iterator[Problem]:
    wheel = runtime.get("vllm", {}).get("wheel")
    if wheel and not PurePosixPath(wheel).name.startswith("vllm"):
        yield Problem(("runtime", "vllm", "wheel"), f"must name a file vllm-*.whl, not {format_value(wheel)}")
    for index, wheel in enumerate(runtime.get("wheels", ())):
        if PurePosixPath(wheel).name.startswith("vllm-"):
            yield Problem(("runtime", "wheels", index), "is vLLM itself, which belongs in `runtime.vllm.wheel`")


def _check_code_paths(runtime: Mapping[str, Any], code_paths: Sequence[PurePosixPath]) -> Iterator[Problem]:
    """Yield the paths that the image would lack. Of tt-metal's `models/`, it has only what the recipe lists."""
    for key in ("model_dir", "extra_models_dir"):
        if key in runtime and not any(PurePosixPath(runtime[key]).is_relative_to(entry) for entry in code_paths):
            yield _make_not_in_image_problem(("runtime", key), format_value(runtime[key]))
    if PurePosixPath() in code_paths:
        return
    top_level_names = {entry.parts[0] for entry in code_paths}
    app = re.match(r"(\w+)[\w.]*:", runtime.get("app", ""))
    if app and not top_level_names & {app[1], f"{app[1]}.py"}:
        yield _make_not_in_image_problem(("runtime", "app"), f"the package `{app[1]}`")
    for index, argument in enumerate(runtime.get("command", ())):
        if re.fullmatch(r"[^-/~$\s]\S*\.(py|sh)", argument) and PurePosixPath(argument).parts[0] not in top_level_names:
            yield _make_not_in_image_problem(("runtime", "command", index), format_value(argument))


def _make_not_in_image_problem(path: FieldPath, subject: str) -> Problem:
    message = f"{subject} would not be in the image. List it in `source.code` or `source.extra_code`."
    return Problem(path, message, ProblemCode.NOT_IN_IMAGE)

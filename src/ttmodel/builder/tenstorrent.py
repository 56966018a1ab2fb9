"""The context from which images/tenstorrent.Dockerfile builds a recipe."""

from collections.abc import Callable, Sequence
from pathlib import Path, PurePosixPath
from typing import Any

from ttmodel.builder import requirements
from ttmodel.builder.addresses import strip_credentials
from ttmodel.builder.checks import iter_kind_checks
from ttmodel.builder.code import Code, copy_code, matches_any, merge_code, select_code
from ttmodel.builder.context import BuildPlan, read_text, write_extension_inputs, write_files
from ttmodel.builder.recipe.reader import Recipe
from ttmodel.builder.recipe.sources import Distribution, Tree
from ttmodel.builder.requirements import TT_METAL
from ttmodel.builder.trees import SourceTree, TreeVersion, expand_user, link_or_copy
from ttmodel.errors import BuildError
from ttmodel.manifest.kinds import KINDS
from ttmodel.utils import resources
from ttmodel.utils.formatting import format_list

BUILDER_IMAGE = "ghcr.io/tenstorrent/tt-metal/tt-metalium/ubuntu-{ubuntu}-dev-amd64:latest"
RUNTIME_IMAGE = "ubuntu:{ubuntu}"

_UMD_CMAKE_FILE = "tt_metal/third_party/umd/CMakeLists.txt"
_PINS_FILE = "tt_metal/python_env/requirements-dev.txt"
# Top-level entries that the compiler does not read, or that a previous build created.
_NOT_COMPILED = (
    *("models", "docs", "tech_reports", "tt-train", "model_tracer", "infra", "jobs", "releases", "dockerfile"),
    *("contributing", ".github", ".claude", ".cpmcache", ".venv*", "venv", "python_env", "generated", "built"),
    *("build", "build_*", "*.log"),
)
# The compiler reads these directories, so model code in them is compiled too.
_COMPILED = ("tt_metal", "ttnn", "tt_stl", "tools", "tests", "cmake", "scripts", "third_party")

OpenTree = Callable[[Tree, str], SourceTree]
"""Takes a recipe's value and the name of its field."""


def gather_code(recipe: Recipe, first: Code, open_tree: OpenTree) -> tuple[Code, dict[str, Any]]:
    """Merge the recipe's `extra_code` into `first`. Return the result and the provenance of the extra code."""
    parts = [first]
    origins = []
    for index, extra in enumerate(recipe.extra_code):
        tree = open_tree(extra.root, f"source.extra_code[{index}]")
        parts.append(
            select_code(tree.directory, extra.paths, tree.excluded_paths, tree.field, fetched=bool(tree.source))
        )
        origins.append(tree.get_provenance())
    return merge_code(parts), {"extra_code": origins} if origins else {}


def write_tenstorrent_context(
    recipe: Recipe, lock: str | None, open_tree: OpenTree, directory: Path, torch_index: str
) -> BuildPlan:
    """Write the context of tenstorrent.Dockerfile into `directory`, and return the plan of the build."""
    assert recipe.tt_metal
    wheels = _collect_wheels(recipe.wheels, "runtime.wheels")
    vllm_wheel = _find_vllm_wheel(recipe.vllm)
    tt_metal = open_tree(recipe.tt_metal, "source.tt_metal")
    if not (tt_metal.directory / _UMD_CMAKE_FILE).is_file():
        raise BuildError(
            f"source.tt_metal: {'that commit' if tt_metal.source else tt_metal.directory} has no {_UMD_CMAKE_FILE}",
            "Use a tt-metal checkout with its submodules. To get them, run `git submodule update --init --recursive`.",
        )
    selected_code = select_code(tt_metal.directory, recipe.code, tt_metal.excluded_paths, fetched=bool(tt_metal.source))
    code, sources = gather_code(recipe, selected_code, open_tree)
    version = _write_tt_metal(tt_metal, code, directory)
    sources["tt_metal"] = _build_tt_metal_provenance(tt_metal, version)

    pins_path = tt_metal.directory / _PINS_FILE
    torch = requirements.find_torch_pin(read_text(pins_path), str(recipe.python)) if pins_path.is_file() else None
    all_wheels = dict(wheels)
    if vllm_wheel:
        all_wheels[vllm_wheel.name] = vllm_wheel
    write_files(directory / "server", requirements.render_server_files(recipe, lock, torch, all_wheels))
    # No script reads this. It makes a new index reinstall torch, because secrets are not part of the cache key.
    write_files(directory / "server", {"torch-index": strip_credentials(torch_index)})
    write_files(directory / "additions", requirements.render_additions_files(recipe, lock, wheels))
    for name, path in all_wheels.items():
        link_or_copy(path.resolve(), directory / requirements.get_wheel_stage(name) / "wheels" / name)
    if vllm_wheel:
        sources["vllm"] = {"wheel": vllm_wheel.name}
    elif recipe.vllm:
        name = "fork" if KINDS[recipe.manifest.kind].fork_launcher else "vllm"
        sources["vllm"] = _write_project(recipe.vllm, "runtime.vllm", open_tree, directory / "server" / name)
    if recipe.plugin:
        sources["plugin"] = _write_project(recipe.plugin, "runtime.plugin", open_tree, directory / "additions/plugin")
    copy_code(_select_installed_code(recipe, code, directory / "tt-metal"), directory / "additions/code")

    images_directory = resources.get_resource_directory("images")
    scripts = (path for path in (images_directory / "tenstorrent").iterdir() if path.is_file())
    write_files(directory / "scripts", {path.name: path.read_text(encoding="utf-8") for path in scripts}, 0o755)
    write_files(directory / "toolchain", {"python": str(recipe.python)})
    write_extension_inputs(recipe, directory)

    env = {"TT_MODEL_KIND": recipe.manifest.kind}
    models_directory = recipe.extra_models_dir
    if not models_directory and recipe.extension:
        models_directory = f"{recipe.extension}/extra_models"
    if models_directory:
        env |= {"EXTRA_MODELS_DIR": str(PurePosixPath(TT_METAL, models_directory)), "TT_VLLM_BUILTIN_MODELS": "0"}
    # Some recipes with a Git source install packages that change the version of torch.
    may_change_torch = tt_metal.source or lock is not None or requirements.find_requested_torch(recipe, wheels)
    required_torch = None if may_change_torch else torch
    return BuildPlan(
        dockerfile=images_directory / "tenstorrent.Dockerfile",
        code=code,
        code_root=PurePosixPath(TT_METAL),
        code_owner=1000,
        env=env,
        checks=tuple(iter_kind_checks(recipe, required_torch, bool(models_directory))),
        sources=sources,
        wheels=tuple(wheels),
    )


def _write_tt_metal(tt_metal: SourceTree, code: Code, directory: Path) -> TreeVersion:
    """Write the tree to compile. Model code is excluded where possible, so that an edit does not recompile it."""
    # In a submodule, `.git` is a file.
    clones = {path.parent.name for path in tt_metal.directory.glob("*/.git") if path.is_dir()}
    uncompiled_names = {
        path.name
        for path in tt_metal.directory.iterdir()
        if matches_any(path.name, _NOT_COMPILED) and path.suffix != ".sh"
    }
    files = tt_metal.list_files(skip=clones | uncompiled_names)
    model_files = {str(name) for name in code.files if name.parts[0] not in _COMPILED and _is_model_code(name.parts)}
    files = [name for name in files if name not in model_files]
    overlay = {name: path for name, path in code.files.items() if name.parts[0] in _COMPILED}
    replaced = {str(part) for name in overlay for part in (name, *name.parents)}  # A parent may be a link.
    tt_metal.link((name for name in files if name not in replaced), directory / "tt-metal")
    for name, path in overlay.items():
        link_or_copy(path.resolve(), directory / "tt-metal" / name)
    version = tt_metal.get_version(files)
    write_files(directory / "version", {"describe": version.describe, "python": version.python})
    return version


def _is_model_code(parts: Sequence[str]) -> bool:
    return len(parts) > 1 or (parts[0].endswith(".py") and parts[0] != "setup.py")


def _build_tt_metal_provenance(tt_metal: SourceTree, version: TreeVersion) -> dict[str, Any]:
    provenance = tt_metal.get_provenance()
    describe = tt_metal.describe
    if describe and provenance["dirty"]:
        describe += "-dirty"
    return {
        "sha": provenance["sha"],
        "describe": describe,
        "dirty": provenance["dirty"],
        "scm_version": version.python,
        "mode": "git" if tt_metal.source else "local",
        "remote": provenance["repo"],
        "branch": tt_metal.branch,
        "pushed": provenance["pushed"],
    }


def _write_project(project: Distribution, field: str, open_tree: OpenTree, target: Path) -> dict[str, Any]:
    """Link the project's files into `target`, and return its provenance. A release needs no files."""
    if project.version:
        return {"version": project.version}
    tree = open_tree(project.git or str(project.path), field)
    files = tree.list_files(skip=() if tree.in_git else ("build", "dist"))
    if not {"pyproject.toml", "setup.py"} & set(files):
        raise BuildError(
            f"{field}: {'that commit' if tree.source else tree.directory} has no pyproject.toml or setup.py",
            "Name the root directory of a Python project.",
        )
    tree.link(files, target)
    write_files(target.parent, {f"{target.name}.version": tree.get_version(files).python})
    return tree.get_provenance()


def _select_installed_code(recipe: Recipe, code: Code, tree: Path) -> Code:
    """Return the part of the code that the build needs. A change to the rest leaves the build cached."""
    files: dict[PurePosixPath, Path] = {}
    for entry in requirements.list_installed_code(recipe):
        entry_files = {name: path for name, path in code.files.items() if name.is_relative_to(entry)}
        if not entry_files and not (tree / entry).exists():
            field = "runtime.extension" if entry == recipe.extension else "runtime.packages"
            raise BuildError(f"{field}: {entry} is not in the code", "List it in `source.code` or `source.extra_code`.")
        files |= entry_files
    return Code(files)


def _find_vllm_wheel(vllm: Distribution | None) -> Path | None:
    if not vllm or not vllm.wheel:
        return None
    first, *others = _find_wheels(vllm.wheel, "runtime.vllm.wheel")
    if not first.name.startswith("vllm-"):
        raise BuildError(
            f"runtime.vllm.wheel matches {first.name}, which is not vLLM", "Write the pattern as vllm-*.whl."
        )
    if others:
        raise BuildError(
            f"runtime.vllm.wheel matches several files: {format_list(path.name for path in (first, *others))}",
            "Name one, or remove the others.",
        )
    return first


def _collect_wheels(patterns: Sequence[str], field: str) -> dict[str, Path]:
    paths = (path for index, pattern in enumerate(patterns) for path in _find_wheels(pattern, f"{field}[{index}]"))
    return {path.name: path for path in paths}


def _find_wheels(pattern: str, field: str) -> list[Path]:
    """Return the wheels that match `pattern`, in which only the file name may have wildcards."""
    path = expand_user(pattern)
    paths = sorted(candidate for candidate in path.parent.glob("*") if matches_any(candidate.name, [path.name]))
    wheels = [candidate for candidate in paths if candidate.suffix == ".whl" and candidate.is_file()]
    if wheels:
        return wheels
    raise BuildError(f"{field}: no wheel matches {path.absolute()}", "The path is relative to the working directory.")

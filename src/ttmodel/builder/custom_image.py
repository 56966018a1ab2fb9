"""An author's custom image: the context of its Dockerfile, and the settings that a package keeps from it."""

import os
import re
import shutil
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from ttmodel.builder.code import matches_any
from ttmodel.builder.context import CODE_ROOT, read_text
from ttmodel.builder.dockerfile import Dockerfile, parse_dockerfile
from ttmodel.builder.dockerignore import IgnoreRules
from ttmodel.builder.recipe.reader import Recipe
from ttmodel.builder.trees import expand_user, link_or_copy
from ttmodel.errors import BuildError
from ttmodel.manifest.kinds.commands import USE_EXEC_FORM, is_dropping_arguments

_EXCLUDED_NAMES = (".git", ".env")
_EVIDENCE = re.compile(r".+-evidence-\d{8}-\d{6}")
"""The name of the directory that `qualify` writes in the working directory."""


def read_dockerfile(recipe: Recipe, directory: Path) -> Dockerfile | None:
    """Return the recipe's parsed Dockerfile, which is relative to `directory`, or None without one."""
    if recipe.dockerfile is None:
        return None
    path = directory / expand_user(recipe.dockerfile)
    if not path.is_file():
        raise BuildError(
            f"source.dockerfile: there is no file {path}", "The path is relative to the recipe's directory."
        )
    return parse_dockerfile(read_text(path))


def write_custom_context(
    dockerfile: Path,
    directory: Path,
    context_patterns: Sequence[str] | None,
    output_paths: Sequence[Path],
    target: Path,
) -> None:
    """Copy what the Dockerfile reads from `directory`, so that a change to any other file causes no build.

    Modes are normalized, because the server can run as any uid. No file is linked, because BuildKit assumes
    that a file with the same size and time is unchanged.
    """
    rules = _load_ignore_rules(dockerfile, directory)
    directory = directory.resolve()
    excluded_paths = {*(path.resolve(), path.parent.resolve() / path.name) for path in output_paths}
    all_entries = sorted(directory.iterdir())
    selected_entries = [
        entry for entry in all_entries if context_patterns is None or matches_any(entry.name, context_patterns)
    ]
    paths = list(_iter_context_paths(selected_entries, directory, rules, excluded_paths))
    links = (Path(os.path.realpath(path)) for path in paths if path.is_symlink())
    if selected_entries != all_entries and not all(_is_inside_any(link, selected_entries) for link in links):
        paths = list(_iter_context_paths(all_entries, directory, rules, excluded_paths))
    target.mkdir(parents=True)
    for path in paths:
        copy = target / path.relative_to(directory)
        if path.is_symlink():
            link_or_copy(path, copy)
            continue
        mode = 0o755 if path.is_dir() or path.stat().st_mode & 0o100 else 0o644
        if path.is_dir():
            copy.mkdir()
        else:
            shutil.copyfile(path, copy)
        copy.chmod(mode)


def derive_image_settings(
    recipe: Recipe, base_config: Mapping[str, Any], dockerfile: Dockerfile | None, has_code: bool
) -> dict[str, Any]:
    """Return the settings of the package's image, derived from `base_config`, the config of the author's image."""
    inherits = recipe.inherits_command
    starts_in_code = has_code and not inherits and not (dockerfile and dockerfile.has_workdir)
    working_directory = str(CODE_ROOT) if starts_in_code else base_config.get("WorkingDir")
    return {
        "Entrypoint": base_config.get("Entrypoint") if inherits else None,
        "Cmd": base_config.get("Cmd") if inherits else None,
        "WorkingDir": working_directory or "",
        "User": base_config.get("User") or "",
        "Healthcheck": {"Test": ["NONE"]},
    }


def get_inherited_command(recipe: Recipe, settings: Mapping[str, Any]) -> tuple[str, ...]:
    """Return the image's ENTRYPOINT and CMD. Raises `BuildError` unless they start a server on a known port."""
    command = (*(settings.get("Entrypoint") or ()), *(settings.get("Cmd") or ()))
    # A shell's `${port}` is not the placeholder `{port}`, so it gets another spelling with the same meaning.
    command = tuple(re.sub(r"\$\{(host|port|weights)\}", r"${\1:-}", argument) for argument in command)
    if not command:
        raise BuildError(
            "The recipe has no `runtime.command`, and its image has no ENTRYPOINT or CMD",
            "Add one of them, to say how the server starts.",
        )
    if "port" not in recipe.manifest.document["extensions"] and not any("{port}" in argument for argument in command):
        exposed = [name.partition("/")[0] for name in settings.get("ExposedPorts") or () if not name.endswith("/udp")]
        hint = f" The image exposes {', '.join(sorted(exposed))}." if exposed else ""
        raise BuildError(
            f"The recipe does not say on which port the image's command listens: {' '.join(command)}",
            f'Set `extensions.port`, or write a `runtime.command` with "{{port}}".{hint}',
        )
    if not recipe.manifest.weights and any("{weights}" in argument for argument in command):
        raise BuildError("The image's command contains {weights}, but the recipe has no `weights`", "Add `weights`.")
    if is_dropping_arguments(command) and any(profile.args for profile in recipe.manifest.profiles):
        raise BuildError("The image's command is in the shell form, which ignores the recipe's `args`", USE_EXEC_FORM)
    return command


def get_user_base_env(base_config: Mapping[str, Any]) -> dict[str, str]:
    """Return the PYTHONUSERBASE variable for the image with the config `base_config`, if it needs one.

    A launch sets another HOME, where Python would not find what `pip install --user` installed.
    """
    env = dict(pair.partition("=")[::2] for pair in base_config.get("Env") or ())
    user_bin_paths = [path for path in env.get("PATH", "").split(":") if path.endswith("/.local/bin")]
    home = env.get("HOME")
    if not home and user_bin_paths:
        home = user_bin_paths[0].removesuffix("/.local/bin")
    if not home or "PYTHONUSERBASE" in env:
        return {}
    return {"PYTHONUSERBASE": f"{home}/.local"}


def _load_ignore_rules(dockerfile: Path, directory: Path) -> IgnoreRules:
    for path in (dockerfile.with_name(f"{dockerfile.name}.dockerignore"), directory / ".dockerignore"):
        if path.is_file():
            return IgnoreRules(read_text(path), str(path))
    return IgnoreRules("", "")


def _iter_context_paths(
    entries: Sequence[Path], root: Path, rules: IgnoreRules, excluded_paths: set[Path]
) -> Iterator[Path]:
    """Yield the paths to copy, each directory before its content. Sockets and devices are skipped."""
    for path in entries:
        if (
            path.name in _EXCLUDED_NAMES
            or path in excluded_paths
            or _is_staging(path)
            or _EVIDENCE.fullmatch(path.name)
        ):
            continue
        name = path.relative_to(root).as_posix()
        is_ignored = rules.is_ignored(name)
        if path.is_symlink() or path.is_file():
            if not is_ignored:
                yield path
        elif path.is_dir() and (not is_ignored or rules.can_include_descendants(name)):
            descendants = list(_iter_context_paths(sorted(path.iterdir()), root, rules, excluded_paths))
            if descendants or not is_ignored:
                yield path
                yield from descendants


def _is_inside_any(path: Path, parents: Sequence[Path]) -> bool:
    return any(path.is_relative_to(parent) for parent in parents)


def _is_staging(path: Path) -> bool:
    """Return whether a build with another --out created the directory `path`."""
    work_directory = (
        path if path.name.startswith(".") and path.name.endswith(".work") else path.with_name(f".{path.name}.work")
    )
    return (work_directory / "lock").is_file()

"""The inputs that all builds share, and the build context for images/base.Dockerfile."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from ttmodel.builder.code import Code
from ttmodel.builder.recipe.reader import Recipe
from ttmodel.errors import InvalidFileError
from ttmodel.launch import labels
from ttmodel.manifest.kinds import KINDS
from ttmodel.manifest.model import Manifest
from ttmodel.utils import resources
from ttmodel.utils.formatting import decode_text

CODE_ROOT = PurePosixPath("/opt/model")
"""Where the code goes, unless the image is built from tt-metal."""

_CPU_PIN = re.compile(r"[^#]*==\s*[\w.]+\+cpu\b")
_INDEX_OPTION = re.compile(r"-[if]\b|--(index-url|extra-index-url|find-links|no-index|trusted-host)\b")


@dataclass(frozen=True)
class Check:
    """Python source that must run without an error in the finished image."""

    name: str
    source: str
    fix: str


@dataclass(frozen=True)
class BuildPlan:
    """Describes how to build the image once the build context has been written."""

    dockerfile: Path
    code: Code
    code_root: PurePosixPath
    code_owner: int = 0
    env: Mapping[str, str] = frozendict()
    checks: tuple[Check, ...] = ()
    sources: Mapping[str, Any] = frozendict()
    """The provenance for the manifest's `container.built`."""
    wheels: tuple[str, ...] = ()
    """The names of the files that `runtime.wheels` matched."""


def read_lock(recipe: Recipe, directory: Path) -> str | None:
    """Return the text of the recipe's `runtime.lock`, which is relative to `directory`, or None without one."""
    if recipe.lock is None:
        return None
    path = directory / recipe.lock
    if not path.is_file():
        raise InvalidFileError(
            f"runtime.lock: there is no file {path}", "The path is relative to the recipe's directory."
        )
    return read_text(path)


def read_text(path: Path) -> str:
    """Return the text of the author's file `path`, with LF line endings."""
    try:
        return decode_text(path.read_bytes()).replace("\r\n", "\n")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InvalidFileError(f"{path} is not valid UTF-8 at line {line}", "Save it as UTF-8.") from None


def write_base_context(recipe: Recipe, lock: str | None, code: Code, directory: Path) -> BuildPlan:
    """Write the context of base.Dockerfile into `directory`, and return the plan of the build.

    Each RUN mounts one subdirectory, so a change to one input leaves the steps before it cached.
    """
    requirements = join_lines(recipe.packages) if lock is None else lock
    write_extension_inputs(recipe, directory)
    name = "packages.txt" if lock is None else "lock.txt"
    write_files(directory / "pip", {name: requirements, "cpu.txt": select_cpu_requirements(requirements)})
    return BuildPlan(resources.get_resource_directory("images") / "base.Dockerfile", code, CODE_ROOT)


def write_extension_inputs(recipe: Recipe, directory: Path) -> None:
    """Write the inputs that both Dockerfiles pass to install.sh."""
    script = resources.get_resource_directory("images") / "install.sh"
    write_files(directory, {"install.sh": script.read_text(encoding="utf-8")})
    write_files(directory / "apt", {"packages": join_lines(recipe.apt)})
    write_files(directory / "steps", {f"{index}.sh": step + "\n" for index, step in enumerate(recipe.steps)})


def write_files(directory: Path, files: Mapping[str, str], mode: int = 0o644) -> None:
    """Write the non-empty `files`. Modes are part of BuildKit's cache key, so they must not depend on the umask."""
    directory.mkdir(parents=True, exist_ok=True)
    directory.chmod(0o755)
    for name, text in files.items():
        if text:
            (directory / name).write_text(text, encoding="utf-8")
            (directory / name).chmod(mode)


def join_lines(items: Iterable[str]) -> str:
    """Return `items` as text, each followed by a newline."""
    return "".join(f"{item}\n" for item in items)


def select_cpu_requirements(requirements: str) -> str:
    """Return the pins of `+cpu` builds in `requirements`, which PyPI never has, with its index options."""
    stripped = [line.strip() for line in requirements.replace("\\\n", " ").splitlines()]
    pins = [line for line in stripped if _CPU_PIN.match(line)]
    options = [line for line in stripped if _INDEX_OPTION.match(line)]
    return join_lines((*options, *pins)) if pins else ""


def get_search_paths(manifest: Manifest, image_env: Iterable[str]) -> dict[str, str]:
    """Return the PATH and LD_LIBRARY_PATH of a llama.cpp image, or nothing for another kind.

    llama.cpp's official images find the server and its libraries through settings that a build replaces.
    """
    if not KINDS[manifest.kind].loads_gguf:
        return {}
    env = dict(pair.partition("=")[::2] for pair in image_env)
    return {name: ":".join(filter(None, (env.get(name), "/app"))) for name in ("PATH", "LD_LIBRARY_PATH")}


def build_image_labels(manifest: Manifest) -> dict[str, str]:
    """Return the image's labels. They must be equal in every build of a recipe, or a cached build gives a new image."""
    return {
        labels.NAME: manifest.name,
        labels.REPO: manifest.repo or "",
        f"{labels.NAME}.weights": manifest.weights.repo_id if manifest.weights else "",
        f"{labels.NAME}.arch": manifest.arch,
        labels.KIND: manifest.kind,
        f"{labels.NAME}.profiles": ",".join(profile.name for profile in manifest.profiles),
    }

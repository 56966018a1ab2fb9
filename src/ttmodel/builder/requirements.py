"""What each kind installs on top of tt-metal, as the requirements files that images/tenstorrent/python.sh reads."""

import re
from collections.abc import Collection, Iterable, Sequence
from urllib.parse import quote

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from ttmodel.builder.context import join_lines
from ttmodel.builder.recipe.reader import Recipe
from ttmodel.errors import BuildError
from ttmodel.manifest.kinds import KINDS
from ttmodel.utils.formatting import format_list

TT_METAL = "/opt/tt-metal"

# A release of vLLM requires an OpenCV that needs NumPy 2, but ttnn is built against NumPy 1.
_RELEASE_OVERRIDES = ("numpy>=1.24.4,<2", "opencv-python-headless==4.11.0.86")
# vLLM's models and its n-gram drafter import these, but only its CUDA build declares them as dependencies.
_RELEASE_COMPANIONS = ("torchvision", "numba")
_ARCHIVES = (".whl", ".zip", ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
_CODE_PATH = re.compile(re.escape(TT_METAL) + r"/([^\s\[;#]+)")


def render_server_files(recipe: Recipe, lock: str | None, pin: str | None, wheels: Collection[str]) -> dict[str, str]:
    """Return the requirements files of the server stage, by name.

    `pin` is tt-metal's version of torch, and `wheels` are file names.
    """
    default_torch = f"torch=={pin}" if pin else "torch"
    torch = find_requested_torch(recipe, wheels) or default_torch
    is_torch_locked = "torch" in _get_project_names(lock or "") and not torch.startswith("file:")
    files = {
        "torch.txt": [] if is_torch_locked else [torch],
        "lock.txt": (lock or "").splitlines(),
        "packages.txt": [
            requirement for requirement in _select_packages(recipe, lock) if not _CODE_PATH.search(requirement)
        ],
        "overrides.txt": list(recipe.overrides),
    }
    if KINDS[recipe.manifest.kind].fork_launcher:
        files["fork.txt"] = [f"--editable {_format_file_url('/opt/vllm')}"]
        files["fork-plugin.txt"] = [f"--editable {_format_file_url('/opt/vllm/plugins/vllm-tt-plugin')}"]
    elif recipe.vllm and recipe.vllm.version:
        files["release.txt"] = ["--no-binary vllm", f"vllm=={recipe.vllm.version}"]
        files["vllm.txt"] = files["release.txt"]
        files["overrides.txt"] = _merge_requirements(_RELEASE_OVERRIDES, recipe.overrides)
        companion_overrides = [
            requirement for requirement in recipe.overrides if _get_project_name(requirement) in _RELEASE_COMPANIONS
        ]
        files["companions.txt"] = _merge_requirements(_RELEASE_COMPANIONS, companion_overrides) if lock is None else []
    elif recipe.vllm:
        wheel_urls = [_format_wheel_url(wheel) for wheel in wheels if wheel.startswith("vllm-")]
        files["vllm.txt"] = wheel_urls or [_format_file_url("/.tt/vllm")]
    return {name: join_lines(items) for name, items in files.items()}


def render_additions_files(recipe: Recipe, lock: str | None, wheels: Collection[str]) -> dict[str, str]:
    """Return the requirements files of the additions stage, by name. `wheels` are file names."""
    packages = _select_packages(recipe, lock)
    plugin = recipe.plugin
    files = {
        "extension.txt": [_format_file_url(f"{TT_METAL}/{recipe.extension}")] if recipe.extension else [],
        # The other packages are listed again, so that installing the model's packages does not change their versions.
        "packages.txt": packages if any(map(_CODE_PATH.search, packages)) else [],
        "wheels.txt": [_format_wheel_url(wheel) for wheel in wheels if get_wheel_stage(wheel) == "additions"],
    }
    if plugin:
        files["plugin.txt"] = [
            f"vllm-tt-plugin=={plugin.version}" if plugin.version else _format_file_url("/.tt/plugin")
        ]
    return {name: join_lines(items) for name, items in files.items()}


def get_wheel_stage(wheel: str) -> str:
    """Return the stage that installs a wheel of this file name."""
    return "server" if wheel.startswith(("torch-", "vllm-")) else "additions"


def list_installed_code(recipe: Recipe) -> list[str]:
    """Return the paths in the model code that are installed as Python packages."""
    package_paths = (match[1] for requirement in recipe.packages for match in _CODE_PATH.finditer(requirement))
    return [*filter(None, [recipe.extension]), *package_paths]


def find_requested_torch(recipe: Recipe, wheels: Collection[str]) -> str | None:
    """Return the requirement with which the author chose a build of torch, if any. A bare `torch` does not count."""
    wheel = next((_format_wheel_url(name) for name in wheels if name.startswith("torch-")), None)
    torch_requirements = (
        requirement
        for requirement in (*recipe.overrides, *recipe.packages)
        if _get_project_name(requirement) == "torch"
    )
    return wheel or next(
        (requirement for requirement in torch_requirements if requirement.strip().lower() != "torch"), None
    )


def find_torch_pin(text: str, python: str) -> str | None:
    """Return the version that tt-metal's requirements-dev.txt pins for an x86-64 image with this Python."""
    environment = {"platform_machine": "x86_64", "platform_system": "Linux", "sys_platform": "linux"}
    environment |= {"python_full_version": python, "python_version": ".".join(python.split(".")[:2])}
    for requirement in filter(None, map(_parse_requirement, text.splitlines())):
        if canonicalize_name(requirement.name) == "torch" and (
            not requirement.marker or requirement.marker.evaluate(environment)
        ):
            versions = (pin.version.partition("+")[0] for pin in requirement.specifier if pin.operator == "==")
            return next(versions, None)
    return None


def check_pinned(lock: str) -> None:
    """Raise `BuildError` if a requirement in `lock` has no exact version. URLs, paths and options count as pinned."""
    logical_lines = re.sub(r"(?m)^\s*#.*$", "", lock).replace("\\\n", " ").splitlines()
    parsed = filter(None, map(_parse_requirement, logical_lines))
    unpinned = [str(requirement) for requirement in parsed if not _is_pinned(requirement)]
    if unpinned:
        raise BuildError(
            f"runtime.lock has no exact version for {format_list(unpinned)}",
            "Write each as NAME==VERSION. Or list them in `runtime.packages` and remove `runtime.lock`; "
            "the staged requirements.lock then has the versions that were installed.",
        )


def _is_pinned(requirement: Requirement) -> bool:
    is_exact = any(
        specifier.operator in ("==", "===") and "*" not in specifier.version for specifier in requirement.specifier
    )
    return is_exact or bool(requirement.url) or requirement.name.endswith(_ARCHIVES)


def _select_packages(recipe: Recipe, lock: str | None) -> list[str]:
    packages = _merge_requirements(KINDS[recipe.manifest.kind].packages, recipe.packages)
    if lock is None:
        return packages
    # A lock replaces all packages that come from an index. A lock that tt-model generated lists no paths or URLs.
    locked_names = _get_project_names(lock)
    return [
        requirement
        for requirement in packages
        if "/" in requirement.partition(";")[0] and _get_project_name(requirement) not in locked_names
    ]


def _parse_requirement(line: str) -> Requirement | None:
    """Return the requirement in `line` without trailing options or comment, or None for a path, URL or option."""
    try:
        return Requirement(re.split(r"\s(?:#|--)|\\$", line)[0].strip())
    except InvalidRequirement:
        return None


def _get_project_name(line: str) -> str:
    requirement = _parse_requirement(line)
    return canonicalize_name(requirement.name) if requirement else line


def _get_project_names(text: str) -> set[str]:
    return set(map(_get_project_name, text.splitlines()))


def _merge_requirements(defaults: Iterable[str], requested: Sequence[str]) -> list[str]:
    """Return `defaults` and `requested`. A requested requirement replaces a default of the same name."""
    requested_names = set(map(_get_project_name, requested))
    remaining_defaults = [default for default in defaults if _get_project_name(default) not in requested_names]
    return [*remaining_defaults, *dict.fromkeys(requested)]


def _format_wheel_url(name: str) -> str:
    return _format_file_url(f"/.tt/{get_wheel_stage(name)}/wheels/{name}")


def _format_file_url(path: str) -> str:
    """Return `path` as a file URL. In a requirements file, a plain path cannot contain a space, `#` or `$`."""
    return f"file://{quote(path)}"

"""The directories that ship with the program: `schemas`, `images` and `packages`."""

from functools import cache
from pathlib import Path

DEFAULT_STARTER = "smollm2-135m-llama"
"""The starter that messages suggest, because it builds fastest."""
STARTERS = (DEFAULT_STARTER, "smollm2-135m-cpu")


@cache
def read_text(relative_path: str) -> str:
    """Return a bundled file's content, such as that of `schemas/stack.schema.json`. It is read from disk only once."""
    return get_resource_directory(relative_path).read_text(encoding="utf-8")


def preload_files() -> None:
    """Read the files that starting a server needs, so that `read_text` works after the installation has changed."""
    root = get_resource_directory(".")
    for path in (*root.glob("schemas/*.json"), *root.glob("images/vllm/*.py")):
        read_text(str(path.relative_to(root)))


def get_resource_directory(name: str) -> Path:
    """Return the path of the resource `name`, which is inside the package in a wheel, and at the root in a checkout."""
    package_directory = Path(__file__).resolve().parents[1]
    if (package_directory / "data").is_dir():
        return package_directory / "data" / name
    return package_directory.parents[1] / name

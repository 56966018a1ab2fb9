"""Where a recipe's build inputs come from. Paths are kept as written, and are not expanded or resolved."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class GitSource:
    """A Git repository at `ref`, or at the commit `sha` if that is set."""

    repo: str
    ref: str
    sha: str | None = None


Tree = str | GitSource
"""A local directory, relative to the working directory, or a Git repository."""


@dataclass(frozen=True)
class ExtraCode:
    """An entry of `source.extra_code`: the `paths` to copy from the tree `root`."""

    root: Tree
    paths: tuple[str, ...]


@dataclass(frozen=True)
class Distribution:
    """vLLM or its plugin. Only one field is set. `wheel` (a glob) and `path` are relative to the working directory."""

    version: str | None = None
    wheel: str | None = None
    path: str | None = None
    git: GitSource | None = None


@dataclass(frozen=True)
class SideFileSource:
    """An entry of `extensions.side_files`.

    Exactly one of `url` and `file` is set. `file` is relative to the recipe's directory.
    """

    path: str
    """The path of the file in the container."""
    url: str | None = None
    file: str | None = None
    sha256: str | None = None
    """64 lower-case hex digits."""


def parse_tree(value: str | Mapping[str, str]) -> Tree:
    """Return the local path or the Git source that `value` describes."""
    return value if isinstance(value, str) else _parse_git_source(value)


def parse_distribution(value: Mapping[str, Any] | None) -> Distribution | None:
    """Return the distribution that `value` describes. A `repo` counts only if it has no other source."""
    if value is None:
        return None
    for key in ("version", "wheel", "path"):
        if key in value:
            return Distribution(**{key: value[key]})
    return Distribution(git=_parse_git_source(value))


def parse_side_file(value: Mapping[str, str]) -> SideFileSource:
    """Return the side file that `value` describes."""
    return SideFileSource(value["path"], value.get("url"), value.get("file"), value.get("sha256", "").lower() or None)


def _parse_git_source(value: Mapping[str, str]) -> GitSource:
    return GitSource(value["repo"], value["ref"], value.get("sha"))

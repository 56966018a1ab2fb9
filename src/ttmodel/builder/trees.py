"""The source trees of a recipe: where each is on this machine, which files it has, and where it came from."""

import os
import re
import shutil
from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from ttmodel.builder import git
from ttmodel.builder.addresses import get_public_remote_url
from ttmodel.builder.code import IGNORED_PATTERNS, matches_any
from ttmodel.builder.recipe.sources import GitSource, Tree
from ttmodel.errors import BuildError

# These are excluded from a tree that is not in Git.
_ARTIFACT_PATTERNS = (*IGNORED_PATTERNS, ".venv*", ".cpmcache", ".env", "*.log")


@dataclass(frozen=True)
class TreeVersion:
    """The version of a source tree, as `git describe` and as Python spell it."""

    describe: str
    python: str
    """The version that setuptools-scm would derive from the last release."""


@dataclass(frozen=True)
class SourceTree:
    """A local directory or a fetched checkout, which the recipe's `field` names."""

    field: str
    directory: Path
    source: GitSource | None
    """None for a local directory."""
    excluded_paths: tuple[Path, ...]
    """The recipe and the output directories, which may be inside the tree."""
    in_git: bool

    def list_files(self, skip: Container[str] = ()) -> list[str]:
        """Return the files that Git does not ignore, including those in submodules. `skip` has top-level names."""
        if self.in_git:
            return sorted(_iter_git_files(self.directory, skip, self.excluded_paths))
        return sorted(_iter_files(self.directory, skip, self.excluded_paths))

    def link(self, files: Iterable[str], target: Path) -> None:
        """Link `files` into `target`. They keep their modification times, by which BuildKit detects changes."""
        for name in files:
            link_or_copy(self.directory / name, target / name)

    def get_version(self, files: Iterable[str]) -> TreeVersion:
        """Return the version of the last commit that changed the top-level directories of `files`.

        Other commits thus cause no rebuild.
        """
        top_level_names = sorted({name.partition("/")[0] for name in files})
        commit = (
            self._query_git("log", "-1", "--first-parent", "--no-renames", "--format=%H", "--", *top_level_names)
            or "HEAD"
        )
        describe = self._query_git("describe", "--abbrev=10", "--first-parent", commit)
        release = self._query_git(
            "describe", "--tags", "--long", "--abbrev=10", "--match=*[0-9]*", "--exclude=*-*", commit
        )
        suffix = "-dirty" if self._is_dirty(top_level_names) else ""
        return TreeVersion((describe or "v0.0.0") + suffix, convert_to_python_version(release or ""))

    def get_provenance(self) -> dict[str, Any]:
        """Return the tree's origin. `dirty` is None outside Git, and `repo` is None if its address is private."""
        sha = self._query_git("rev-parse", "--verify", "--quiet", "HEAD")
        if self.source:
            return {"sha": sha, "repo": get_public_remote_url(self.source.repo), "dirty": False, "pushed": True}
        output = self._query_git("for-each-ref", "--contains=HEAD", "--format=%(refname)", "refs/remotes")
        containing_refs = (output or "").split()
        remotes = [name.split("/")[2] for name in containing_refs]
        remote = "origin" if "origin" in remotes or not remotes else remotes[0]
        return {
            "sha": sha,
            "repo": get_public_remote_url(self._query_git("config", f"remote.{remote}.url")),
            "dirty": self._is_dirty(["."]) if sha else None,
            "pushed": bool(containing_refs),
        }

    @property
    def branch(self) -> str | None:
        return None if self.source else self._query_git("symbolic-ref", "--quiet", "--short", "HEAD")

    @property
    def describe(self) -> str | None:
        return self._query_git("describe", "--abbrev=10", "--first-parent")

    def _is_dirty(self, paths: Sequence[str]) -> bool:
        status_output = self._query_git(
            "status", "--porcelain", "-z", "--no-renames", "--untracked-files=all", "--", *paths
        )
        if not status_output:
            return False
        repository_root = Path(self._query_git("rev-parse", "--show-toplevel") or "")
        return any(
            not _is_excluded(repository_root / line[3:], self.excluded_paths)
            for line in status_output.split("\0")
            if line
        )

    def _query_git(self, *arguments: str) -> str | None:
        return git.query_git(self.directory, *arguments) if self.in_git else None


def open_tree(tree: Tree, field: str, checkouts: Path, avoid: Sequence[Path]) -> SourceTree:
    """Return the source tree `tree`. A Git source is fetched into the subdirectory `field` of `checkouts`."""
    if isinstance(tree, GitSource):
        git.check_out(tree, field, checkouts / field)
        return SourceTree(field, (checkouts / field).resolve(), tree, (), True)
    directory = expand_user(tree).resolve()
    if not directory.is_dir():
        raise BuildError(
            f"{field}: there is no directory {directory}", "The path is relative to the working directory."
        )
    # A directory that its parent repository ignores is treated as not being in Git.
    in_git = bool(shutil.which("git") and git.query_git(directory, "ls-files"))
    excluded_paths = (path for path in map(Path.resolve, avoid) if not directory.is_relative_to(path))
    return SourceTree(field, directory, None, tuple(excluded_paths), in_git)


def expand_user(path: str) -> Path:
    """Return `path` with `~` expanded. Unlike `Path.expanduser`, this does not raise for an unknown user."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def convert_to_python_version(description: str) -> str:
    """Convert `git describe` output to a Python version: `v1.2.0-5-gabc` becomes `1.2.1.dev5+gabc`."""
    match = re.fullmatch(r"v?((?:\d+\.)*(?:\d+(?:a|b|rc)|post)?)(\d+)-(\d+)-(g[0-9a-f]+)", description)
    if not match:
        return "0.0.0.dev0"
    start, last, distance, commit = match.groups()
    if distance == "0":
        return start + last
    return f"{start}{int(last) + 1}.dev{distance}+{commit}"


def link_or_copy(source: Path, target: Path) -> None:
    """Hard-link `source` to `target`, or copy it if that fails. A symbolic link is copied as a link."""
    target.parent.mkdir(parents=True, exist_ok=True)
    if source.is_symlink():
        target.symlink_to(source.readlink())
        return
    try:
        target.hardlink_to(source)
    except FileExistsError:
        raise  # The target may be a link, and copying onto it would overwrite the author's file.
    except OSError:
        shutil.copy2(source, target)


def _iter_git_files(directory: Path, skip: Container[str], avoid: Sequence[Path]) -> Iterator[str]:
    output = git.query_git(directory, "ls-files", "-z", "--cached", "--others", "--exclude-standard") or ""
    for name in {name.removesuffix("/") for name in output.split("\0") if name}:
        path = directory / name
        if name.partition("/")[0] in skip or _is_excluded(path, avoid) or "__pycache__" in PurePosixPath(name).parts:
            continue
        if path.is_symlink() or path.is_file():
            yield name
        elif (path / ".git").exists():
            yield from (f"{name}/{child}" for child in _iter_git_files(path, (), avoid))
        elif (
            path.is_dir() and git.query_git(directory, "ls-files", "--", name) == name
        ):  # A submodule, copied without its .git.
            yield from (f"{name}/{child}" for child in _iter_files(path, (), avoid))


def _iter_files(directory: Path, skip: Container[str], avoid: Sequence[Path]) -> Iterator[str]:
    for path in directory.iterdir():
        if path.name in skip or matches_any(path.name, _ARTIFACT_PATTERNS) or _is_excluded(path, avoid):
            continue
        if path.is_symlink() or path.is_file():
            yield path.name
        elif path.is_dir():
            yield from (f"{path.name}/{child}" for child in _iter_files(path, (), avoid))


def _is_excluded(path: Path, avoid: Sequence[Path]) -> bool:
    return f"{path}/".startswith(tuple(f"{directory}/" for directory in avoid))

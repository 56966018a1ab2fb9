"""Parses what the user typed into a `Target`. This is the only module that decides whether a text is a path."""

import os
from dataclasses import dataclass, field, replace
from pathlib import Path
from shlex import quote
from typing import Self, overload

from ttmodel.errors import InvalidFileError, UsageError, suppress_and_log
from ttmodel.manifest.model import MANIFEST_FILE
from ttmodel.manifest.reference import Reference, is_path_like, is_url, parse_reference
from ttmodel.utils.resources import STARTERS
lazy from ttmodel.hub.settings import get_hub_settings
lazy from ttmodel.remotes.archive import is_archive

STARTER_IDS = {f"tt-model/{name}": name for name in STARTERS}
"""The short name of each starter, by package id."""

_RECIPE_FILE = "tt-model.yaml"
_RECIPE_SUFFIXES = (".yaml", ".yml")


@dataclass(frozen=True)
class _BaseTarget:
    text: str
    """What the user typed, for messages."""

    def __str__(self) -> str:
        return self.text


@dataclass(frozen=True)
class NameTarget(_BaseTarget):
    """A package or a plain model on the Hub or in a registry, or the short name of an installed one or a starter."""

    reference: Reference
    recipe_path: Path | None = field(default=None, compare=False)
    """The recipe in a directory of the same name. `serve` builds it unless a known package has that name."""

    @classmethod
    def from_reference(cls, reference: Reference) -> Self:
        """Return the target of `reference`, whatever files the current directory has."""
        return cls(str(reference), reference)

    @classmethod
    def from_id(cls, package_id: str) -> Self:
        """Return the target of `package_id`, which may have a revision, whatever files the current directory has."""
        return cls(package_id, parse_reference(package_id))


@dataclass(frozen=True)
class StagedTarget(_BaseTarget):
    """A staged directory, or a manifest file."""

    manifest_path: Path
    """It is absolute."""

    @classmethod
    def from_path(cls, manifest_path: Path) -> Self:
        """Return the target of the manifest at `manifest_path`."""
        return cls(str(manifest_path.parent), manifest_path.absolute())

    @property
    def directory(self) -> Path:
        return self.manifest_path.parent


@dataclass(frozen=True)
class RecipeTarget(_BaseTarget):
    """A recipe, or its directory."""

    recipe_path: Path


@dataclass(frozen=True)
class ArchiveTarget(_BaseTarget):
    """A file that `save` or `cache export` has written."""

    path: Path
    name: NameTarget | None = None
    """What the text means to a command that reads no archives, if it does not look like a file name."""


@dataclass(frozen=True)
class UnknownPathTarget(_BaseTarget):
    """A path that does not exist, or a directory with neither a manifest nor a recipe."""

    path: Path


type PackageTarget = NameTarget | StagedTarget
type Target = NameTarget | StagedTarget | RecipeTarget | ArchiveTarget | UnknownPathTarget


def parse_target(text: str, *, base_directory: Path | None = None) -> Target:
    """Return the target that `text` names. Raises `UsageError` if it is neither a path nor a valid name.

    `text` is a path if it looks like one, if a manifest is there, or if it exists and is not a valid name.
    A relative path starts at `base_directory`, or else at the current directory.
    """
    if not text or is_url(text):
        return _parse_name(text)
    path = Path(text)
    if text.startswith("~/"):
        path = path.expanduser()
    path_text = text
    if base_directory:
        path = base_directory / path
        path_text = str(path)

    if (path / MANIFEST_FILE).is_file():
        return StagedTarget(path_text, (path / MANIFEST_FILE).absolute())
    if is_path_like(text) or (os.path.lexists(path) and not _is_valid_name(text)):
        return _parse_path(path_text, path)
    if path.is_file() and ("/" in text or path.suffix == ".tar"):
        return _parse_path(path_text, path)

    name = _parse_name(text)
    if _is_archive_file(path):
        return ArchiveTarget(path_text, path, name)
    if (path / _RECIPE_FILE).is_file():
        return replace(name, recipe_path=path / _RECIPE_FILE)
    return name


@overload
def require_package_target(target: Target) -> PackageTarget: ...
@overload
def require_package_target(target: None) -> None: ...
def require_package_target(target: Target | None) -> PackageTarget | None:
    """Return `target` if it can name a package. Raises an error for a recipe, an archive or an unknown path."""
    match target:
        case RecipeTarget(text):
            fix = f"Name the directory that `tt-model package {quote(text)}` stages, such as ./build/NAME."
            raise UsageError(f"{text} is a recipe, not a package", fix)
        case ArchiveTarget(text, name=name):
            if name:
                return name
            raise UsageError(f"{text} is an archive", f"Install it first: tt-model load {quote(text)}")
        case UnknownPathTarget(text, path):
            problem = f"holds no {MANIFEST_FILE}" if path.is_dir() else "does not exist"
            raise InvalidFileError(
                f"{text} {problem}", "Use a directory that `tt-model package` staged, or its manifest."
            )
    return target


def _parse_path(text: str, path: Path) -> Target:
    if (path / _RECIPE_FILE).is_file():
        return RecipeTarget(text, path / _RECIPE_FILE)
    if not path.is_file():
        return UnknownPathTarget(text, path)
    if path.suffix in _RECIPE_SUFFIXES:
        return RecipeTarget(text, path)
    if path.suffix == ".tar" or _is_archive_file(path):
        return ArchiveTarget(text, path)
    return StagedTarget(text, path.absolute())


def _is_archive_file(path: Path) -> bool:
    with suppress_and_log(OSError):
        return path.is_file() and is_archive(str(path))
    return False


def _parse_name(text: str) -> NameTarget:
    """A page of the Hub that HF_ENDPOINT names is parsed like a page of the public Hub."""
    if text.startswith(("http://", "https://")):
        endpoint_prefix = f"{get_hub_settings().endpoint}/"
        if text.startswith(endpoint_prefix):
            return NameTarget(text, parse_reference(f"hf.co/{text.removeprefix(endpoint_prefix)}"))
    return NameTarget(text, parse_reference(text))


def _is_valid_name(text: str) -> bool:
    try:
        parse_reference(text)
    except UsageError:
        return False
    return True

"""Selects, copies and hashes the files that a recipe lists in `source.code` and `source.extra_code`."""

import hashlib
import os
import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath

from ttmodel.errors import BuildError, format_suggestions

FORBIDDEN_NAMES = (".git", ".cache")
"""The Hub rejects every path with such a part."""
# These are excluded from a listed directory. To include such a file, the recipe must list it explicitly.
IGNORED_PATTERNS = ("__pycache__", "*.pyc", ".pytest_cache", "*.egg-info", ".venv", "venv", *FORBIDDEN_NAMES)
DATA_PATTERNS = ("logs", "*.log", "*.safetensors", "*.pt", "*.pth", "*.ckpt", "*.bin", "*.refpt", ".env")


@dataclass(frozen=True)
class Code:
    """The files that go into a package's code layer."""

    files: Mapping[PurePosixPath, Path]
    """Maps each file's name in the package to its source."""
    skipped_data_files: tuple[PurePosixPath, ...] = ()
    """The files that matched `DATA_PATTERNS`, which the author may have intended to include."""


def select_code(
    root: Path,
    entries: Sequence[str],
    excluded_paths: Sequence[Path] = (),
    field: str = "source.code",
    fetched: bool = False,
) -> Code:
    """Return the files of `entries`, which are relative to `root`. Errors name the recipe's `field`.

    The recipe and the output directories are excluded, because they may be inside a listed directory. Links are
    followed. In a `fetched` tree they must stay inside it, or they could publish the author's files.
    """
    walker = _CodeWalker(root, excluded_paths, field, is_fetched=fetched)
    files: set[PurePosixPath] = set()
    for entry in map(PurePosixPath, entries):
        walker.validate_entry(entry)
        files.update(walker.iter_files(entry))
    return Code({name: root / name for name in sorted(files)}, tuple(sorted(walker.data_files - files)))


class _CodeWalker:
    """Lists the files under the entries of one source tree, and collects the data files that it skips."""

    def __init__(self, root: Path, excluded_paths: Sequence[Path], field: str, *, is_fetched: bool) -> None:
        self.data_files: set[PurePosixPath] = set()
        self._root = root
        self._excluded_paths = {path.resolve() for path in excluded_paths}
        self._excluded_names = {path.name for path in excluded_paths}
        self._field = field
        self._is_fetched = is_fetched

    def validate_entry(self, entry: PurePosixPath) -> None:
        path = self._root / entry
        if not path.exists() and not path.is_symlink():
            siblings = [str(entry.parent / sibling.name) for sibling in path.parent.glob("*")]
            location = "that commit" if self._is_fetched else self._root
            raise BuildError(
                f"{self._field}: there is no {entry} in {location}",
                f"{format_suggestions(str(entry), siblings)}Paths are relative to that root.",
            )
        for part in entry.parts:
            if part in FORBIDDEN_NAMES:
                raise BuildError(
                    f"{self._field}: {entry} cannot be published, "
                    f"because the Hub rejects a path with the part `{part}`",
                    "Move it to a path without that part, or remove it from the list.",
                )

    def iter_files(self, name: PurePosixPath, ancestors: tuple[Path, ...] = ()) -> Iterator[PurePosixPath]:
        """Yield the files at or below `name`. A listed entry has no `ancestors`, and is never excluded."""
        path = self._root / name
        if self._is_fetched and not _is_inside_tree(path, self._root):
            cause = f"{self._field}: {name} links to a place outside its repository"
            raise BuildError(cause, "List the other files one by one.")
        if path.is_file():
            if not ancestors or not self._is_excluded_file(path):
                yield name
        elif path.is_dir():
            yield from self._iter_directory(name, ancestors)
        else:
            file_type = "a broken link" if path.is_symlink() else "neither a file nor a directory"
            raise BuildError(f"{self._field}: {name} is {file_type}", "Remove it, or list the other files one by one.")

    def _is_excluded_file(self, path: Path) -> bool:
        return path.name in self._excluded_names and path.resolve() in self._excluded_paths

    def _iter_directory(self, name: PurePosixPath, ancestors: tuple[Path, ...]) -> Iterator[PurePosixPath]:
        path = self._root / name
        real_path = path.resolve()
        if real_path in ancestors:
            raise BuildError(f"{self._field}: {name} links to a directory that contains it", "Remove the link.")
        if ancestors and real_path in self._excluded_paths:
            return
        for child_name in sorted(child.name for child in path.iterdir()):
            if matches_any(child_name, DATA_PATTERNS):
                self.data_files.add(name / child_name)
            elif not matches_any(child_name, IGNORED_PATTERNS):
                yield from self.iter_files(name / child_name, (*ancestors, real_path))


def merge_code(parts: Iterable[Code]) -> Code:
    """Merge `parts`. A later file replaces a previous one with the same name."""
    files: dict[PurePosixPath, Path] = {}
    data_files: set[PurePosixPath] = set()
    for part in parts:
        files |= part.files
        data_files.update(part.skipped_data_files)
    conflicts = files.keys() & {parent for name in files for parent in name.parents}
    if conflicts:
        raise BuildError(
            f"source.extra_code: {min(conflicts)} is a file in one root and a directory in another", "Rename one."
        )
    return Code(files, tuple(sorted(data_files - files.keys())))


def copy_code(code: Code, target: Path) -> None:
    """Copy `code` into the new directory `target`.

    Modes are normalized, because the server can run as any uid. Modification times are not kept, because BuildKit
    assumes that a file with the same size and time is unchanged.
    """
    target.mkdir()
    for name, source in code.files.items():
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source, target / name)
        (target / name).chmod(0o755 if source.stat().st_mode & 0o100 else 0o644)
    for directory in {PurePosixPath(), *(parent for name in code.files for parent in name.parents)}:
        (target / directory).chmod(0o755)


def compute_code_sha256(directory: Path) -> str:
    """Hash each file's relative path and then its bytes. The files are sorted by the components of their paths."""
    digest = hashlib.sha256()
    names = (path.relative_to(directory) for path in directory.rglob("*") if path.is_file())
    for name in sorted(names, key=lambda name: name.parts):
        digest.update(bytes(name))
        with (directory / name).open("rb") as file:
            while block := file.read(1 << 20):
                digest.update(block)
    return digest.hexdigest()


def _is_inside_tree(path: Path, root: Path) -> bool:
    real_path = Path(os.path.realpath(path))
    real_root = root.resolve()
    return real_path.is_relative_to(real_root) and ".git" not in real_path.relative_to(real_root).parts


def matches_any(name: str, patterns: Sequence[str]) -> bool:
    """Return whether `name` matches one of the case-sensitive glob `patterns`."""
    return any(fnmatchcase(name, pattern) for pattern in patterns)

"""A stack file on disk, the paths that are relative to it, and its lockfile."""

import fcntl
import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from ttmodel.errors import InvalidFileError, StorageError, suppress_and_log
from ttmodel.stacks.spec.lockfile import LOCK_FILE, LockEntry, Lockfile, parse_lock, render_lock
from ttmodel.stacks.spec.reader import STACK_FILE, ModelSpec, StackSpec, parse_stack
from ttmodel.utils.filesystem import read_limited, write_atomically
lazy from ttmodel.packages.targets import NameTarget, Target, parse_target

MINIMAL_STACK_HINT = "The smallest one is `models: {chat: {package: ORG/NAME}}`."


@dataclass(frozen=True)
class StackFile:
    """A parsed stack file and its location."""

    path: Path
    """The absolute path. The symbolic links in the path of its directory are resolved."""
    stack: StackSpec

    @property
    def keys_path(self) -> Path | None:
        """The file that `api_keys` names, if any."""
        if not self.stack.api_keys:
            return None
        return self._resolve_path(self.stack.api_keys)

    @property
    def lock_path(self) -> Path:
        """The lockfile, which all stack files of the directory share."""
        return self.path.with_name(LOCK_FILE)

    def get_target(self, model: ModelSpec) -> Target:
        """Return the `package` of `model` as a target, which does not depend on the working directory."""
        return self._parse_target(model.package)

    def get_runtime_target(self, model: ModelSpec) -> Target | None:
        """Return the `runtime` of `model` as a target, if it has one."""
        if not model.runtime:
            return None
        return self._parse_target(model.runtime)

    def is_path(self, package: str) -> bool:
        """Return whether `package` is a path rather than a package's name."""
        return not isinstance(self._parse_target(package), NameTarget)

    def read_lock(self) -> dict[str, LockEntry]:
        """Return this file's section of the lockfile, by `ModelSpec.lock_key`."""
        return self._read_lockfile().get(self._section_name, {})

    def write_lock(self, entries: Mapping[str, LockEntry]) -> None:
        """Replace this file's section of the lockfile. Paths are omitted, because they are local to this machine."""
        section = {}
        for lock_key, entry in entries.items():
            package = lock_key.partition(" ")[0]
            if not self.is_path(package):
                section[lock_key] = entry
        with _lock_directory(self.path.parent):
            lockfile = self._read_lockfile()
            if lockfile.get(self._section_name, {}) == section:
                return
            lockfile[self._section_name] = section
            self._write_lockfile(lockfile)

    @property
    def _section_name(self) -> str:
        return os.fsencode(self.path.name).decode(errors="backslashreplace")

    def _parse_target(self, package: str) -> Target:
        return parse_target(package, base_directory=self.path.parent)

    def _resolve_path(self, path: str) -> Path:
        if path.startswith("~/"):
            return Path(path).expanduser()
        return self.path.parent / path

    def _read_lockfile(self) -> Lockfile:
        try:
            return parse_lock(read_limited(self.lock_path), str(self.lock_path))
        except FileNotFoundError:
            return {}
        except OSError as error:
            fix = "Check that it is a file, and that you can read it."
            raise StorageError(f"{self.lock_path} cannot be read: {error.strerror}", fix) from None

    def _write_lockfile(self, lockfile: Lockfile) -> None:
        non_empty_sections = {name: section for name, section in lockfile.items() if section}
        try:
            write_atomically(self.lock_path, render_lock(non_empty_sections))
        except OSError as error:
            raise StorageError(
                f"{self.lock_path} cannot be written: {error.strerror}",
                "Check that you can write to its directory and that its disk is not full. Then try again.",
            ) from None


def locate_stack_file(path: Path | None) -> Path:
    """Return the absolute path of a stack file, which need not exist. A link to a file is not resolved."""
    path = _add_default_name(path)
    return Path(os.path.realpath(path.parent), path.name)


def read_stack_file(path: Path | None) -> StackFile:
    """Parse the stack file at `path`, which may be its directory. None means the working directory."""
    absolute_path = locate_stack_file(path)
    try:
        data = read_limited(absolute_path)
    except FileNotFoundError:
        raise InvalidFileError(
            f"There is no stack file at {absolute_path}",
            f"Name one with -f FILE, or create it. {MINIMAL_STACK_HINT}",
        ) from None
    except OSError as error:
        cause = f"{absolute_path} cannot be read: {error.strerror}"
        raise StorageError(cause, "Check its path, owner and mode.") from None
    stack = parse_stack(data, str(_add_default_name(path)), absolute_path.parent.name)
    return StackFile(absolute_path, stack)


def _add_default_name(path: Path | None) -> Path:
    path = path or Path()
    if path.is_dir():
        return path / STACK_FILE
    return path


@contextmanager
def _lock_directory(directory: Path) -> Iterator[None]:
    """Exclude the other writers of a lockfile. Locking `directory` itself leaves no additional file in it."""
    with ExitStack() as exit_stack:
        with suppress_and_log(OSError):  # Some network filesystems cannot lock a directory.
            descriptor = os.open(directory, os.O_RDONLY | os.O_DIRECTORY)
            exit_stack.callback(os.close, descriptor)
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield

"""A source whose files are on this machine or in memory."""

import io
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from ttmodel.errors import Error, IntegrityError, RemoteFileNotFoundError, RemoteNotFoundError
from ttmodel.manifest.file import File
from ttmodel.transfer.checksums import BLOCK_SIZE, has_size
from ttmodel.transfer.protocols import Source, Stream
from ttmodel.validation.json_parser import MAX_BYTES


@dataclass(frozen=True)
class LocalSource(Source):
    """Reads the files in `contents`, and all others from `directory`."""

    contents: Mapping[str, Path | bytes]
    """By their paths in the package."""
    fix: str = "Run the command again."
    """What to do about a missing or corrupt file."""
    directory: Path | None = None
    """The root of the files that `contents` does not list."""

    def read(self, path: str, limit: int = MAX_BYTES) -> bytes:
        with self._open(path) as file:
            return file.read(limit + 1)

    def list_paths(self, prefix: str) -> list[str]:
        paths = {path for path in self.contents if path.startswith(prefix)}
        if self.directory:
            paths.update(prefix + path.name for path in (self.directory / prefix).glob("*"))
        return sorted(paths)

    @contextmanager
    def open(self, file: File, start: int, end: int) -> Iterator[Stream]:
        self.get_local_path(file)
        with self._open(file.path) as reader:
            reader.seek(start)
            yield Stream(iter(lambda: reader.read(min(BLOCK_SIZE, end - reader.tell())), b""))

    def get_local_path(self, file: File) -> Path | None:
        """Return the path of `file`, or None if it is in memory.

        Raises `RemoteNotFoundError` if the file is missing or has the wrong size.
        """
        content = self._get_content(file.path)
        if isinstance(content, bytes):
            return None
        if not has_size(content, file.size):
            raise RemoteNotFoundError(
                f"{content} is corrupt: it has {content.stat().st_size} bytes, not {file.size}", self.fix
            )
        return content

    def create_corruption_error(self, file: File) -> Error:
        return IntegrityError(
            f"{self.get_local_path(file) or file.path} is corrupt: it does not match its checksum", self.fix
        )

    def _open(self, path: str) -> IO[bytes]:
        content = self._get_content(path)
        return io.BytesIO(content) if isinstance(content, bytes) else content.open("rb")

    def _get_content(self, path: str) -> Path | bytes:
        content = self.contents.get(path, self.directory / path if self.directory else None)
        if content is None or (isinstance(content, Path) and not content.is_file()):
            raise RemoteFileNotFoundError(f"{content or path} is missing", self.fix)
        return content

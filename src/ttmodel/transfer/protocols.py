"""The protocols of the source and the destination of a copy."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from ttmodel.errors import Error
from ttmodel.manifest.file import File
from ttmodel.validation.json_parser import MAX_BYTES
lazy from ttmodel.transfer.transfer import Transfer


@dataclass(frozen=True)
class Stream:
    """The content of a requested range."""

    blocks: Iterator[bytes]
    ignores_range: bool = False
    """Whether the source ignored the range, and sends the file from its start."""


class Source(Protocol):
    """Where a copy reads files."""

    sequential: bool = False
    """Whether its files can be read only once, and only in order."""

    def read(self, path: str, limit: int = MAX_BYTES) -> bytes:
        """Read a small file with no known checksum. Raises `RemoteFileNotFoundError` if it is absent.

        The result may be truncated, but is then longer than `limit`.
        """

    def open(self, file: File, start: int, end: int) -> AbstractContextManager[Stream]:
        """Open a range of a file. Raises `RetryableError` if another attempt may succeed."""

    def list_paths(self, prefix: str) -> list[str]:
        """Return the paths of the files in a directory of the package. `prefix` is empty, or ends with a slash."""
        return []

    def get_local_path(self, file: File) -> Path | None:
        """Return the path of `file` if it is on this machine."""
        return None

    def create_corruption_error(self, file: File) -> Error | None:
        """Return the error for a `file` that does not match its checksum, or None if reading it again may help."""
        return None

    def finish(self) -> None:
        """Run the checks that are only possible after the last file. The copy commits nothing before this."""
        return


class Destination[Result](Protocol):
    """Where a copy writes files. `Result` is the type that `commit` returns."""

    sequential: bool = True
    """Whether its files must be written one at a time."""

    def find_missing(self, files: Sequence[File]) -> list[File]:
        """Return the files that have to be written, in order. It is called once, with all files of the copy."""

    def write(self, transfer: Transfer) -> None:
        """Store one file. Readers of the destination do not see a new version yet."""

    def commit(self) -> Result:
        """Make the files visible, in one step."""

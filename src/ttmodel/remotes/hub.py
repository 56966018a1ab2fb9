"""A repo on the Hub, as a source and as a destination."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory

from ttmodel.manifest.file import File
from ttmodel.transfer.checksums import matches_file
from ttmodel.transfer.protocols import Destination, Source, Stream
from ttmodel.transfer.transfer import Transfer
from ttmodel.validation.json_parser import MAX_BYTES
lazy from ttmodel.hub.client import Commit, HubClient
lazy from ttmodel.hub.writer import HubWriter

# A dataclass evaluates the annotations of its fields, which would run the lazy import. An alias defers it.
type _Hub = HubClient
type _Commit = Commit
type _Writer = HubWriter


@dataclass(frozen=True)
class HubSource(Source):
    """A package or a model's weights, at one commit."""

    hub: _Hub
    commit: _Commit

    def read(self, path: str, limit: int = MAX_BYTES) -> bytes:
        return self.hub.read(self.commit, path, limit)

    def list_paths(self, prefix: str) -> list[str]:
        paths = self.commit.paths or (file.path for file in self.hub.iter_files(self.commit))
        return sorted(path for path in paths if path.startswith(prefix))

    def open(self, file: File, start: int, end: int) -> AbstractContextManager[Stream]:
        return self.hub.stream(self.commit, file, start, end)


@dataclass
class HubDestination(Destination[tuple[str, int]]):
    """Uploads the files and then makes one commit. The result is that commit and the number of bytes sent."""

    writer: _Writer
    head: str
    published: Mapping[str, File]
    """The repo's files at `head`, by path. Authors also keep weights and unrelated files in it."""
    replaced: tuple[str, ...]
    """The files under these paths are deleted unless the copy includes them."""
    message: str

    def find_missing(self, files: Sequence[File]) -> list[File]:
        self._sent_bytes = 0
        self._paths = {file.path for file in files}
        return [file for file in files if self.published.get(file.path) != File(file.path, file.digest, file.size)]

    def write(self, transfer: Transfer) -> None:
        file = transfer.file
        content = self._fetch_content(transfer)
        # The Hub lists a small file by its Git hash, which can only be compared with the file's content.
        remote_file = self.published.get(file.path)
        if not (remote_file and remote_file.size == file.size and matches_file(content, remote_file)):
            self.writer.add(file.path, content)
            self._sent_bytes += file.size

    def commit(self) -> tuple[str, int]:
        stale_paths = [path for path in self.published if path.startswith(self.replaced) and path not in self._paths]
        return self.writer.commit(self.message, self.head, stale_paths), self._sent_bytes

    def _fetch_content(self, transfer: Transfer) -> Path | bytes:
        """Return the whole file, in memory or on disk, as huggingface_hub needs it."""
        path = transfer.get_local_path()
        if path:
            return path
        if transfer.file.size <= MAX_BYTES:
            return transfer.read()
        path = Path(self._temp_directory.name, transfer.file.hex)
        transfer.save(path)
        return path

    @cached_property
    def _temp_directory(self) -> TemporaryDirectory[str]:
        return TemporaryDirectory(prefix="tt-model-")

"""A staged package, which is a manifest with an `image/` directory beside it, as a source and as a destination."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ttmodel.manifest.file import File
from ttmodel.manifest.model import MANIFEST_FILE
from ttmodel.transfer.checksums import matches_file
from ttmodel.transfer.local import LocalSource
from ttmodel.transfer.protocols import Destination
from ttmodel.transfer.transfer import Transfer
from ttmodel.utils.filesystem import write_atomically

FIX = "Use a complete staged package. `tt-model package` builds one from a recipe."


def create_directory_source(manifest_path: Path) -> LocalSource:
    """Return the source for the manifest at `manifest_path` and the files beside it."""
    return LocalSource({MANIFEST_FILE: manifest_path}, FIX, manifest_path.parent)


@dataclass
class DirectoryDestination(Destination[None]):
    """Writes a staged package into `directory`, with the manifest last."""

    directory: Path
    _manifest: bytes | None = None

    def find_missing(self, files: Sequence[File]) -> list[File]:
        return [file for file in files if not matches_file(self.directory / file.path, file)]

    def write(self, transfer: Transfer) -> None:
        if transfer.file.path == MANIFEST_FILE:
            self._manifest = transfer.read()
        else:
            transfer.save(self.directory / transfer.file.path)

    def commit(self) -> None:
        if self._manifest is not None:
            write_atomically(self.directory / MANIFEST_FILE, self._manifest)

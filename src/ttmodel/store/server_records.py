"""What is stored about a server outside its container: when it was last seen ready, and its previous log."""

import time
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from ttmodel.errors import UnsupportedFormatError, suppress_and_log
from ttmodel.store.layout import StoreLayout, hash_to_filename
from ttmodel.utils.filesystem import remove_tree, write_atomically
from ttmodel.utils.records import InvalidRecordError, read_record, write_record

FORMAT = 1


@dataclass(frozen=True)
class ReadinessRecord:
    """The run of a container that was seen ready at the time `at`."""

    container: str
    started: float
    restarts: int
    at: float


@dataclass(frozen=True)
class ServerRecordStore:
    """The records of one container name, so that they pass to the container that replaces it."""

    directory: Path

    @classmethod
    def from_container_name(cls, layout: StoreLayout, container_name: str) -> ServerRecordStore:
        return cls(layout.machine_directory / "servers" / hash_to_filename(container_name))

    @property
    def previous_log(self) -> Path:
        return self.directory / "previous.log"

    def read_readiness(self, container: str) -> ReadinessRecord | None:
        """Return when the container with the id `container` was last seen ready, or None."""
        with suppress_and_log(OSError, InvalidRecordError, UnsupportedFormatError):
            record = read_record(self._readiness_path, ReadinessRecord, max_format=FORMAT)
            if record.container == container:
                return record
        return None

    def mark_ready(self, container: str, started: float, restarts: int) -> None:
        """Record that the run which began at `started` is ready now."""
        self._create_directory()
        record = ReadinessRecord(container, started, restarts, time.time())
        write_record(self._readiness_path, record, format_version=FORMAT)

    def save_log(self, lines: Iterable[str]) -> None:
        """Replace the previous log by `lines`."""
        text = "".join(f"{line}\n" for line in lines)
        self._create_directory()
        write_atomically(self.previous_log, text.encode())

    def remove(self) -> None:
        """Remove all records of this name."""
        remove_tree(self.directory)

    @property
    def _readiness_path(self) -> Path:
        return self.directory / "ready.json"

    def _create_directory(self) -> None:
        self.directory.mkdir(0o700, parents=True, exist_ok=True)  # A log may contain the prompts of the server's users.

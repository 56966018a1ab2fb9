"""An archive, as a source and as a destination. It is a tar stream that is written and read in one pass.

Every byte is hashed once. The first member gives a digest for the body of each blob. The last member contains the
archive's checksum, which covers everything else, including tar's headers and padding.
"""

import errno
import hashlib
import os
import secrets
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO

lazy import filelock

from ttmodel.errors import DiskSpaceError, Error, StorageError, UsageError, suppress_and_log
from ttmodel.events import ignore_event
from ttmodel.manifest.file import File
from ttmodel.manifest.model import MANIFEST_FILE
from ttmodel.oci.archive import create_tar_header, create_tar_padding
from ttmodel.oci.layout import INDEX_FILE, create_index
from ttmodel.remotes.archive_contents import ArchiveContents, check_contents_size, get_member_name, list_member_files
from ttmodel.remotes.archive_reader import (
    ARCHIVE_TRAILER,
    CHECKSUM_MEMBER,
    CHECKSUM_SIZE,
    CONTENTS_MEMBER,
    ArchiveReader,
)
from ttmodel.transfer.local import LocalSource
from ttmodel.transfer.protocols import Destination, Source, Stream
from ttmodel.transfer.transfer import Transfer
from ttmodel.validation.json_parser import MAX_BYTES

ArchiveLocation = Path | IO[bytes]
TEMP_FILE_SUFFIX = ".tt-model.draft"
LARGER_DISK_FIX = "Set -o to a file on a larger disk, or use `-o -` and a pipe."


class ArchiveSource(Source):
    """Reads an archive in one pass. Nothing that it yields can be trusted until `finish` has returned."""

    sequential = True

    def __init__(self, stream: IO[bytes], label: str) -> None:
        self.label = label
        self._reader = ArchiveReader(stream, label)
        contents = ArchiveContents(self._reader.contents, label)
        self.contents = contents
        self._unread_files = deque(contents.image_documents)
        self._documents: dict[str, bytes] = {}
        for file in contents.image_documents:
            if file.size > MAX_BYTES:
                raise self.create_corruption_error(file)
            self._documents[file.path] = Transfer(file, self, ignore_event).read()
        self.version = contents.create_version(lambda file: self._documents.get(file.path, b""))
        self.files = [cache.file for cache in contents.caches]
        """All files of the archive, in order."""
        if self.version:
            self.files = [*self.version.list_files(contents.with_weights), *self.files]
            self._documents[MANIFEST_FILE] = self.version.manifest_bytes
            self._documents[INDEX_FILE] = create_index(self.version.require_image().manifest)
        self._unread_files.extend(file for file in list_member_files(self.files) if file.path not in self._documents)

    def read(self, path: str, limit: int = MAX_BYTES) -> bytes:
        return LocalSource(self._documents).read(path, limit)

    @contextmanager
    def open(self, file: File, start: int, end: int) -> Iterator[Stream]:
        if file.path in self._documents:
            yield Stream(iter([self._documents[file.path]]), ignores_range=True)
            return
        name = get_member_name(file)
        if name not in map(get_member_name, self._unread_files):
            raise Error(f"{self.label} can only be read once, and {name} has been read", "Run the command again.")
        while get_member_name(self._unread_files[0]) != name:
            self._skip_next_file()
        self._unread_files.popleft()
        blocks = self._reader.read_blob(name, file.size) if file.digest else self._reader.read_directory(name)
        yield Stream(blocks, ignores_range=True)

    def create_corruption_error(self, file: File) -> Error:
        return self._reader.create_corruption_error(f"{get_member_name(file)} does not match its checksum")

    def finish(self) -> None:
        while self._unread_files:
            self._skip_next_file()
        self._reader.check_end()

    def _skip_next_file(self) -> None:
        file = self._unread_files[0]
        if file.digest and not file.size:
            self._reader.read_blob(get_member_name(self._unread_files.popleft()), 0)
        else:
            Transfer(file, self, ignore_event).verify()


class ArchiveDestination(Destination[int]):
    """Writes an archive, and returns its size. Without the commit it has no checksum, and cannot be loaded."""

    def __init__(self, output: IO[bytes], contents: bytes) -> None:
        check_contents_size(len(contents), "the archive")
        self._output = output
        self._checksum = hashlib.sha256()
        self._size = 0
        self._append(create_tar_header(CONTENTS_MEMBER, len(contents)) + contents + create_tar_padding(len(contents)))

    def find_missing(self, files: Sequence[File]) -> list[File]:
        return list_member_files(files)

    def write(self, transfer: Transfer) -> None:
        """Append one file. A compile cache has no digest, and is a tar stream whose members are appended as is."""
        file = transfer.file
        if not file.digest:
            for block in transfer.iter_blocks():
                self._append(block)
            return
        self._append(create_tar_header(get_member_name(file), file.size))
        for block in transfer.iter_blocks():
            self._append(block, update_checksum=False)
        self._append(create_tar_padding(file.size))

    def commit(self) -> int:
        self._append(create_tar_header(CHECKSUM_MEMBER, CHECKSUM_SIZE))
        self._append(f"{self._checksum.hexdigest()}\n".encode() + ARCHIVE_TRAILER)
        self._output.flush()
        return self._size

    def _append(self, data: bytes, *, update_checksum: bool = True) -> None:
        if update_checksum:
            self._checksum.update(data)
        self._output.write(data)
        self._size += len(data)


def is_archive(target: str | None) -> bool:
    """Return whether `target` is a file that `save` or `cache export` may have written, under any name."""
    if not target or not Path(target).is_file():
        return False
    with Path(target).open("rb") as file:
        return target.endswith(".tar") or file.read(len(CONTENTS_MEMBER)) == CONTENTS_MEMBER.encode()


@contextmanager
def open_archive_source(source: ArchiveLocation) -> Iterator[ArchiveSource]:
    """Open the archive in a file or a stream, and read its list of contents."""
    if not isinstance(source, Path):
        yield ArchiveSource(source, "The input")
        return
    if not source.exists() or source.is_dir():
        raise StorageError(
            f"There is no file {source}",
            "Use a file that `tt-model save` wrote. For a staged directory, use `tt-model pull`.",
        )
    with source.open("rb") as file:
        yield ArchiveSource(file, str(source))


@contextmanager
def open_archive_destination(destination: ArchiveLocation, contents: bytes) -> Iterator[ArchiveDestination]:
    """Start an archive with the list `contents`. A regular file appears only once it is complete."""
    try:
        with _open_output(destination) as output:
            yield ArchiveDestination(output, contents)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        location = f" to {destination}" if isinstance(destination, Path) else ""
        raise DiskSpaceError(f"The archive cannot be written{location}: {error.strerror}", LARGER_DISK_FIX) from error


def prepare_destination(destination: ArchiveLocation) -> None:
    """Check the path of `destination`, and remove the temporary files that killed saves left in its directory."""
    if not isinstance(destination, Path):
        return
    if destination.is_dir() or not destination.parent.is_dir():
        raise UsageError(f"{destination} cannot be written", "Use the name of a file in a directory that exists.")
    if not is_regular_file(destination):
        return
    flags = os.O_RDWR | os.O_NOFOLLOW | os.O_NONBLOCK
    for temp_path in destination.resolve().parent.glob(f"*{TEMP_FILE_SUFFIX}"):
        with suppress_and_log(OSError), os.fdopen(os.open(temp_path, flags), "rb") as file:
            if filelock.lock_descriptor(file.fileno(), blocking=False):
                temp_path.unlink()


def is_regular_file(destination: ArchiveLocation) -> bool:
    """Return whether `destination` is or will be a regular file, and not a pipe or a device."""
    return isinstance(destination, Path) and (destination.is_file() or not destination.exists())


@contextmanager
def _open_output(destination: ArchiveLocation) -> Iterator[IO[bytes]]:
    if not isinstance(destination, Path):
        yield destination
    elif not is_regular_file(destination):
        with destination.open("wb") as file:
            yield file
    else:
        target = destination.resolve()
        temp_path = target.with_name(f"{target.name[:200]}.{secrets.token_hex(4)}{TEMP_FILE_SUFFIX}")
        try:
            with temp_path.open("xb") as file:
                # On a filesystem without locks, a temporary file is removed only by the save that wrote it.
                with suppress_and_log(OSError):
                    filelock.lock_descriptor(file.fileno())
                yield file
                file.flush()
                os.fsync(file.fileno())
                temp_path.replace(target)
        finally:
            temp_path.unlink(missing_ok=True)

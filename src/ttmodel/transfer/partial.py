"""An incomplete file. Its chunks are written in any order, and hashed in order.

A journal follows the file's content, with one 8-byte count of the received bytes for each chunk. It is only a hint,
because the checksum decides. A journal that is wrong, as after a power cut, only costs a second download.
"""

import os
import stat
import struct
import threading
from collections.abc import Callable
from concurrent.futures import CancelledError
from pathlib import Path

from ttmodel.errors import suppress_and_log
from ttmodel.manifest.file import File
from ttmodel.transfer.checksums import BLOCK_SIZE, Checksum
from ttmodel.utils.directories import make_shared_directory

PARTIAL_SUFFIX = ".tt-model.incomplete"
MIN_CHUNK_SIZE = 8 << 20
MAX_CHUNK_SIZE = 64 << 20
JOURNAL_ENTRY = struct.Struct("<Q")


def get_partial_path(destination: Path) -> Path:
    """Return the path of the incomplete download of `destination`."""
    return destination.with_name(destination.name + PARTIAL_SUFFIX)


def get_chunk_size(size: int) -> int:
    """Return a size that spreads a file of `size` bytes over all connections, in few requests."""
    return min(max(size // 64, MIN_CHUNK_SIZE), MAX_CHUNK_SIZE)


def read_received_counts(destination: Path, size: int) -> list[int]:
    """Return, for each chunk, the number of bytes that a previous attempt received."""
    chunk_size = get_chunk_size(size)
    lengths = [min(chunk_size, size - start) for start in range(0, size, chunk_size)]
    if not os.path.lexists(get_partial_path(destination)):
        return [0] * len(lengths)
    with suppress_and_log(OSError), get_partial_path(destination).open("rb") as file:
        journal_size = os.fstat(file.fileno()).st_size - size
        if journal_size == 0:
            return lengths  # `finish` had removed the journal, but had not renamed the file yet.
        if journal_size == JOURNAL_ENTRY.size * len(lengths):
            file.seek(size)
            counts = [count for (count,) in JOURNAL_ENTRY.iter_unpack(file.read())]
            return [min(count, length) for count, length in zip(counts, lengths, strict=True)]
    return [0] * len(lengths)


class PartialDownload:
    """An incomplete file that many threads write, each to different chunks. The caller has the file's lock."""

    def __init__(self, destination: Path, file: File) -> None:
        self._destination = destination
        self._path = get_partial_path(destination)
        self._size = file.size
        self._chunk_size = get_chunk_size(file.size)
        self._checksum = Checksum(file)
        self._hashed_size = 0
        self._flushed_size = 0
        self._hash_lock = threading.Lock()
        make_shared_directory(destination.parent)
        is_writable = not self._path.is_symlink() and os.access(self._path, os.W_OK)
        if not is_writable or not any(read_received_counts(destination, file.size)):
            self._path.unlink(missing_ok=True)
        self._received_counts = read_received_counts(destination, file.size)
        # A file object keeps the descriptor open for as long as any thread may still write to it.
        self._file = os.fdopen(os.open(self._path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666), "r+b", buffering=0)
        self._is_closed = False
        with suppress_and_log(OSError):
            directory_mode = destination.parent.stat().st_mode
            if directory_mode & stat.S_IWGRP:  # Another user of a shared cache may resume the download.
                os.fchmod(self._file.fileno(), os.fstat(self._file.fileno()).st_mode | (directory_mode & 0o064))
        self._write(b"".join(map(JOURNAL_ENTRY.pack, self._received_counts)), file.size)

    @property
    def received_bytes(self) -> int:
        return sum(self._received_counts)

    def list_missing_ranges(self) -> list[tuple[int, int]]:
        """Return the start and the end of the missing bytes of each incomplete chunk."""
        ranges = []
        for index, received_count in enumerate(self._received_counts):
            chunk_start = index * self._chunk_size
            chunk_end = min(chunk_start + self._chunk_size, self._size)
            if chunk_start + received_count < chunk_end:
                ranges.append((chunk_start + received_count, chunk_end))
        return ranges

    def write(self, offset: int, data: bytes) -> None:
        """Write `data` at `offset`, which must not be beyond the bytes that its chunk has received."""
        self._write(data, offset)
        end = offset + len(data)
        for index in range(offset // self._chunk_size, -(-end // self._chunk_size)):
            self._received_counts[index] = max(
                self._received_counts[index], min(end - index * self._chunk_size, self._chunk_size)
            )
            self._write(JOURNAL_ENTRY.pack(self._received_counts[index]), self._size + JOURNAL_ENTRY.size * index)
        if offset == self._hashed_size and self._hash_lock.acquire(blocking=False):
            if offset == self._hashed_size:
                self._hash_block(data)
            self._hash_lock.release()

    def hash_received_chunks(self) -> None:
        """Hash the chunks that arrived out of order while they are still in memory, unless another thread does."""
        if self._hash_lock.acquire(blocking=False):
            try:
                self._hash_from_disk()
            finally:
                self._hash_lock.release()

    def finish(self, before_move: Callable[[Path], None] = lambda _: None) -> bool:
        """Rename the file to its destination if it matches its checksum. Otherwise delete it and return False."""
        with self._hash_lock:
            self._hash_from_disk()
        if not self._checksum.matches:
            self._path.unlink()
            return False
        self._file.truncate(self._size)
        os.fsync(self._file.fileno())
        before_move(self._path)
        self._path.replace(self._destination)
        return True

    def close(self) -> None:
        """Make the threads that still write or hash raise `CancelledError`."""
        self._is_closed = True

    def __del__(self) -> None:
        with suppress_and_log(AttributeError):
            self._file.close()

    def _hash_from_disk(self) -> None:
        while self._hashed_size < self._size:
            index = self._hashed_size // self._chunk_size
            available_size = index * self._chunk_size + self._received_counts[index] - self._hashed_size
            if self._is_closed:
                raise CancelledError
            if available_size <= 0:
                break
            block = os.pread(self._file.fileno(), min(available_size, BLOCK_SIZE), self._hashed_size)
            if not block:
                break
            self._hash_block(block)

    def _hash_block(self, block: bytes) -> None:
        self._checksum.update(block)
        self._hashed_size += len(block)
        if self._hashed_size - self._flushed_size >= MIN_CHUNK_SIZE and hasattr(os, "posix_fadvise"):
            # This starts the write-back, so that the final fsync has little left to wait for.
            os.posix_fadvise(
                self._file.fileno(), self._flushed_size, self._hashed_size - self._flushed_size, os.POSIX_FADV_DONTNEED
            )
            self._flushed_size = self._hashed_size

    def _write(self, data: bytes, offset: int) -> None:
        if self._is_closed:
            raise CancelledError
        remaining_data = memoryview(data)
        try:
            while remaining_data:
                written_size = os.pwrite(self._file.fileno(), remaining_data, offset)
                remaining_data = remaining_data[written_size:]
                offset += written_size
        except OSError as error:
            raise OSError(error.errno, error.strerror, str(self._destination.parent)) from error

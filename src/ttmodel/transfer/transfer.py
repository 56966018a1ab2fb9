"""The transfer of one file from a source."""

import threading
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path

from ttmodel.errors import Error, IntegrityError
from ttmodel.events import EventHandler, MessageEvent
from ttmodel.manifest.file import File
from ttmodel.transfer.checksums import Checksum, has_size, matches_file
from ttmodel.transfer.partial import PartialDownload, read_received_counts
from ttmodel.transfer.protocols import Source, Stream
from ttmodel.transfer.retry import Retrier, RetryableError
from ttmodel.utils.concurrency import POLL_INTERVAL_SECONDS, PriorityThreadPool
from ttmodel.utils.locking import try_acquire_lock

MAX_RETRIES = 6


class Transfer:
    """Reads one file from its source. Every method resumes after a failure and verifies the checksum."""

    def __init__(
        self,
        file: File,
        source: Source,
        report: EventHandler,
        on_progress: Callable[[int], None] = lambda _: None,
        connections: PriorityThreadPool | None = None,
    ) -> None:
        """`on_progress` receives the total number of bytes that have arrived."""
        self.file = file
        self.report = report
        self.on_progress = on_progress
        self._source = source
        self._connections = connections or PriorityThreadPool(1, threading.Event())
        self.cancelled = self._connections.cancelled

    def iter_blocks(self) -> Iterator[bytes]:
        """Yield the file from start to end. If it does not match its checksum, this raises after the last block."""
        checksum = Checksum(self.file)
        yield from self._iter_hashed_blocks(checksum)
        if not checksum.matches:
            raise self._create_checksum_error()

    def read(self) -> bytes:
        """Return the content of a small file."""
        for attempt in range(2):
            checksum = Checksum(self.file)
            data = b"".join(self._iter_hashed_blocks(checksum))
            if checksum.matches:
                break
            self._retry_or_fail(attempt)
        return data

    def verify(self) -> None:
        """Read the file only to verify its checksum."""
        deque(self.iter_blocks(), maxlen=0)

    def get_local_path(self) -> Path | None:
        """Verify and return the source's file if it is on this machine."""
        path = self._source.get_local_path(self.file)
        if path and not matches_file(path, self.file):
            raise self._create_checksum_error()
        return path

    def save(self, path: Path, before_move: Callable[[Path], None] = lambda _: None) -> None:
        """Download the file over several connections. What has arrived is kept if the copy is interrupted."""
        for attempt in range(2):
            with closing(PartialDownload(path, self.file)) as output:
                self._download_ranges(output)
                if output.finish(before_move):
                    break
            self._retry_or_fail(attempt)

    def wait_for_lock(self, lock_path: Path, path: Path) -> ExitStack | None:
        """Acquire `lock_path` for saving the file at `path`. Return None if another process has saved it meanwhile."""
        was_reported = False
        while not has_size(path, self.file.size):
            lock = try_acquire_lock(lock_path)
            if lock:
                with lock:
                    return None if has_size(path, self.file.size) else lock.pop_all()
            if not was_reported:
                was_reported = True
                self.report(MessageEvent(f"Waiting for another process that is fetching {self.file.label}"))
            self.on_progress(sum(read_received_counts(path, self.file.size)))
            if self.cancelled.wait(POLL_INTERVAL_SECONDS):
                raise CancelledError
        return None

    def _iter_hashed_blocks(self, checksum: Checksum) -> Iterator[bytes]:
        position = 0
        blocks = self._read_range(0, self.file.size) if self.file.digest else self._read_unsized_stream()
        for block in blocks:
            checksum.update(block)
            yield block
            position += len(block)
            self.on_progress(position)

    def _download_ranges(self, output: PartialDownload) -> None:
        """Download the missing ranges. Only one is requested until the source has shown that it supports ranges."""
        remaining_ranges = output.list_missing_ranges()
        futures = []

        def download_range(start: int, end: int, on_open: Callable[[bool], None] | None = None) -> None:
            for block in self._read_range(start, end, on_open):
                output.write(start, block)
                start += len(block)
                self.on_progress(output.received_bytes)
            output.hash_received_chunks()

        def submit_range(start: int, end: int, on_open: Callable[[bool], None] | None = None) -> None:
            # The image goes first, so that the engine unpacks it while the weights arrive. The largest remainder
            # goes next, which spreads the connections over the files so that each file is hashed as it arrives.
            priority = (self.file.is_weights, start - self.file.size)
            futures.append(self._connections.submit(partial(download_range, start, end, on_open), priority))

        def submit_remaining_ranges(ignores_range: bool) -> None:
            if not ignores_range:
                for start, end in remaining_ranges:
                    submit_range(start, end)

        self.on_progress(output.received_bytes)
        if remaining_ranges:
            first_start, first_end = remaining_ranges.pop(0)
            submit_range(first_start, first_end, submit_remaining_ranges)
        self._connections.wait(futures)

    def _read_range(self, position: int, end: int, on_open: Callable[[bool], None] | None = None) -> Iterator[bytes]:
        """Yield a range, and resume it after each failure.

        With `on_open`, the range extends to the end of the file if the source ignores ranges.
        """
        retrier = Retrier(self.file.label, MAX_RETRIES, self.report, self.cancelled)
        while position < end:
            if self.cancelled.is_set():
                raise CancelledError
            try:
                with self._source.open(self.file, position, end) as stream:
                    if on_open:
                        on_open(stream.ignores_range)
                        on_open = None
                        if stream.ignores_range:
                            end = self.file.size
                    for block in _slice_stream(stream, position, end):
                        yield block
                        position += len(block)
                        retrier.reset()
                if position < end:
                    raise RetryableError("the file ends early")
            except RetryableError as failure:
                retrier.wait_after_failure(failure)

    def _read_unsized_stream(self) -> Iterator[bytes]:
        with self._source.open(self.file, 0, self.file.size) as stream:
            yield from stream.blocks

    def _retry_or_fail(self, attempt: int) -> None:
        if attempt or self._source.create_corruption_error(self.file):
            raise self._create_checksum_error()
        self.report(MessageEvent(f"{self.file.label} does not match its checksum; fetching it again", warning=True))

    def _create_checksum_error(self) -> Error:
        source_error = self._source.create_corruption_error(self.file)
        if source_error:
            return source_error
        return IntegrityError(
            f"{self.file.label} does not match its checksum",
            "It was discarded. Run the command again. If that fails too, the source or a proxy has corrupted the file.",
        )


def _slice_stream(stream: Stream, start: int, end: int) -> Iterator[bytes]:
    """Yield the bytes of `stream` that lie between the file offsets `start` and `end`."""
    offset = 0 if stream.ignores_range else start
    for block in stream.blocks:
        block_in_range = block[max(start - offset, 0) : end - offset]
        offset += len(block)
        if block_in_range:
            yield block_in_range
        if offset > end:
            break

"""Hashes files that are already on this machine."""

import contextvars
import os
import threading
from collections.abc import Mapping
from pathlib import Path
lazy from concurrent.futures import ThreadPoolExecutor

from ttmodel.errors import IntegrityError
from ttmodel.events import ProgressEvent, Reporter, StepEvent
from ttmodel.packages.local_files import LocalFiles
from ttmodel.transfer.checksums import has_size, matches_file
from ttmodel.utils.formatting import format_count, format_size
lazy from ttmodel.manifest.file import File
lazy from ttmodel.manifest.version import PackageVersion
lazy from ttmodel.storage import LocalStorage

MAX_HASHING_THREADS = 8


class FileHasher:
    """Compares local files with their checksums, and reports the progress."""

    def __init__(self, *, storage: LocalStorage, reporter: Reporter) -> None:
        self._storage = storage
        self._reporter = reporter

    def find_mismatches(self, paths_by_file: Mapping[File, Path]) -> list[File]:
        """Return the files that are missing or corrupt at their paths."""
        if not paths_by_file:
            return []
        progress = _HashProgress(self._reporter, total_bytes=sum(file.size for file in paths_by_file))
        label = f"Hash {format_count(len(paths_by_file), 'file')}"
        self._reporter.emit(StepEvent("verify", "start", label))
        with ThreadPoolExecutor(min(MAX_HASHING_THREADS, os.process_cpu_count() or 1)) as pool:
            try:
                # Each task gets a copy of the context, which contains the reporter's scope.
                futures = {
                    file: pool.submit(contextvars.copy_context().run, matches_file, path, file, progress.add_bytes)
                    for file, path in paths_by_file.items()
                }
                mismatches = [file for file, future in futures.items() if not future.result()]
            finally:
                progress.cancel()
                pool.shutdown(wait=False, cancel_futures=True)
        self._reporter.emit(StepEvent("verify", "done", label, format_size(progress.total_bytes)))
        return mismatches

    def rehash(self, paths_by_file: Mapping[File, Path]) -> list[File]:
        """Return the missing or corrupt files like `find_mismatches`, and record the result for each weights file."""
        mismatches = self.find_mismatches(paths_by_file)
        for file, path in paths_by_file.items():
            if not file.is_weights:
                continue
            if file in mismatches:
                self._storage.downloads.mark_corrupt(path)
            else:
                self._storage.downloads.mark_verified(file, path)
        return mismatches

    def find_corrupt_weights(self, version: PackageVersion) -> list[File]:
        """Return the corrupt weights files, hashing only those that changed, are marked corrupt or were never hashed.

        `hf download` does not verify what it fetches. A file of the wrong size counts as missing, and is not hashed.
        """
        self._check_unlisted_weights(version)
        local_files = LocalFiles(self._storage, version)
        unverified_paths = {}
        for file, (pin, entry) in version.weights_files.items():
            path = local_files.get_path(file)
            if not has_size(path, file.size):
                path = local_files.get_blob_path(file)
            if has_size(path, file.size) and not self._storage.downloads.is_trusted(pin, entry, path):
                unverified_paths[file] = path
        return self.rehash(unverified_paths)

    def discard_corrupt_side_files(self, version: PackageVersion) -> None:
        """Remove each corrupt side file, so that it is fetched again. A server reads them late in its startup."""
        for container_path, blob in version.side_files.items():
            blob_path = self._storage.layout.get_blob_path(blob)
            if blob_path.exists() and not matches_file(blob_path, blob):
                self._reporter.warn(f"The side file {container_path} is corrupt; fetching it again")
                blob_path.unlink()

    def _check_unlisted_weights(self, version: PackageVersion) -> None:
        """Raise if `verify` has marked a file as corrupt, using a listing from the Hub that `version` lacks."""
        weights_cache = self._storage.weights
        for pin in version.all_pins:
            if pin.files is not None or weights_cache.find_unreadable_path(pin):
                continue
            for path in weights_cache.list_snapshot_files(pin):
                if self._storage.downloads.is_marked_corrupt(weights_cache.get_snapshot_path(pin) / path):
                    raise IntegrityError(
                        f"{pin.repo_id}/{path} in the cache does not match its checksum",
                        f"Run `tt-model verify --repair {version.id}` when the Hub can be reached.",
                    )


class _HashProgress:
    """Adds up the bytes that all threads have hashed."""

    def __init__(self, reporter: Reporter, *, total_bytes: int) -> None:
        self.total_bytes = total_bytes
        self._reporter = reporter
        self._hashed_bytes = 0
        self._lock = threading.Lock()
        self._cancel_event = threading.Event()

    def add_bytes(self, byte_count: int) -> None:
        if self._cancel_event.is_set():
            raise InterruptedError
        with self._lock:
            self._hashed_bytes += byte_count
            self._reporter.emit(ProgressEvent(self._hashed_bytes, self.total_bytes))

    def cancel(self) -> None:
        """Make each thread stop at its next block, so that Ctrl-C does not wait for a large file."""
        self._cancel_event.set()

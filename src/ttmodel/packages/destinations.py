"""This machine as the destination of a copy: the store, the Hugging Face cache and the engine."""

import threading
from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import override

from ttmodel.engine import images
from ttmodel.errors import suppress_and_log
from ttmodel.events import Reporter, StepEvent
from ttmodel.packages.local_files import LocalFiles
from ttmodel.transfer.checksums import has_size
from ttmodel.transfer.protocols import Destination
from ttmodel.utils.formatting import format_list, format_size
from ttmodel.weights.xet import MIN_XET_FILE_SIZE, XetDownloader
lazy from ttmodel.engine.client import ContainerEngine
lazy from ttmodel.manifest.file import File
lazy from ttmodel.manifest.pins import PinnedWeights
lazy from ttmodel.manifest.version import PackageVersion
lazy from ttmodel.storage import LocalStorage
lazy from ttmodel.transfer.transfer import Transfer


class WeightsDestination(Destination[None]):
    """The Hugging Face cache. Each file appears in its snapshot once it is verified, so there is nothing to commit."""

    sequential = False

    def __init__(
        self, version: PackageVersion, *, storage: LocalStorage, reporter: Reporter, xet: XetDownloader
    ) -> None:
        self._version = version
        self._storage = storage
        self._reporter = reporter
        self._xet = xet
        self._local_files = LocalFiles(storage, version)
        self._files_by_blob: dict[Path, list[File]] = {}
        self._pending_count = 0
        self._total_bytes = 0
        self._label = ""
        self._lock = threading.Lock()

    @override
    def find_missing(self, files: Sequence[File]) -> list[File]:
        """Return one file for each missing blob, so that files with the same content are fetched once."""
        for file in self._local_files.find_missing(files):
            self._files_by_blob.setdefault(self._local_files.get_blob_path(file), []).append(file)
        missing_files = [identical_files[0] for identical_files in self._files_by_blob.values()]
        self._pending_count = len(missing_files)
        self._total_bytes = sum(file.size for file in missing_files)
        repo_ids = dict.fromkeys(self._version.weights_files[file][0].repo_id for file in missing_files)
        self._label = f"Weights {format_list(repo_ids)}"
        if missing_files:
            self._reporter.emit(StepEvent("weights", "start", self._label))
        return missing_files

    @override
    def write(self, transfer: Transfer) -> None:
        for file in self._files_by_blob[self._local_files.get_blob_path(transfer.file)]:
            pin, entry = self._version.weights_files[file]
            self._add_to_snapshot(transfer, pin, entry)
        with self._lock:
            self._pending_count -= 1
            if self._pending_count == 0:
                self._reporter.emit(StepEvent("weights", "done", self._label, format_size(self._total_bytes)))

    @override
    def commit(self) -> None:
        return

    def _add_to_snapshot(self, transfer: Transfer, pin: PinnedWeights, entry: File) -> None:
        """Fetch and link one file. The lock lasts to the end, because without symlinks the blob is moved instead."""
        weights_cache = self._storage.weights
        downloads = self._storage.downloads
        blob_path = weights_cache.get_blob_path(pin, entry)
        snapshot_path = weights_cache.get_snapshot_path(pin) / entry.path
        lock = transfer.wait_for_lock(weights_cache.get_lock_path(pin, entry), blob_path)
        needs_download = lock is not None
        with lock or nullcontext():
            if needs_download:
                if has_size(snapshot_path, entry.size):
                    return
                self._download_blob(transfer, pin, entry, blob_path)
            # Every link to a blob that tt-model downloaded is recorded, because the blob is removed with its last link.
            is_managed = needs_download or downloads.has_blob(pin, entry, blob_path)
            if is_managed:
                with suppress_and_log(FileNotFoundError):  # Another pull may have just moved it into the snapshot.
                    downloads.add(pin, entry, blob_path)
            weights_cache.link(pin, entry)
            if is_managed and weights_cache.get_content_path(pin, entry) == snapshot_path:
                downloads.add(pin, entry, snapshot_path)  # On some network shares, a move changes the mtime.
            if needs_download and entry.sha256:
                downloads.mark_verified(entry, snapshot_path)
        weights_cache.remove_partials(pin, [entry])

    def _download_blob(self, transfer: Transfer, pin: PinnedWeights, entry: File, blob_path: Path) -> None:
        weights_cache = self._storage.weights
        if weights_cache.copy_from_identical_file(pin, entry):
            return
        if entry.size >= MIN_XET_FILE_SIZE:
            if weights_cache.link_from_other_repo(pin, entry):
                return
            is_on_hub = pin.cache_directory_name not in self._version.packed_weights
            if is_on_hub and self._xet.fetch(transfer, pin, blob_path):
                return
        # The record is written first. Otherwise a kill could leave a blob that `rm` would attribute to the user.
        transfer.save(blob_path, before_move=partial(self._storage.downloads.add, pin, entry))


class PackageDestination(Destination[str]):
    """The store, the engine and the weights cache. The copy's result is the id of the image in the engine.

    The engine loads the image as soon as its last blob is stored, while the weights are still being downloaded.
    """

    sequential = False

    def __init__(
        self,
        version: PackageVersion,
        image_id: str | None,
        *,
        storage: LocalStorage,
        engine: ContainerEngine,
        reporter: Reporter,
        weights_destination: WeightsDestination,
    ) -> None:
        """`image_id` is None if the engine does not have the image yet."""
        self._version = version
        self._image_id = image_id
        self._layout = storage.layout
        self._engine = engine
        self._reporter = reporter
        self._weights_destination = weights_destination
        self._local_files = LocalFiles(storage, version)
        self._label = f"Image {version.tag}"
        self._missing_blobs: list[File] = []
        self._pending_count = 0
        self._lock = threading.Lock()

    @override
    def find_missing(self, files: Sequence[File]) -> list[File]:
        """Return the missing files. The manifest always counts, so that an image without missing blobs is loaded."""
        manifest_file = self._version.manifest_file
        blobs = [file for file in files if file != manifest_file and not file.is_weights]
        blobs_by_digest: dict[str, File] = {}
        for blob in self._local_files.find_missing(blobs):
            blobs_by_digest.setdefault(blob.digest, blob)
        self._missing_blobs = list(blobs_by_digest.values())
        self._pending_count = len(self._missing_blobs) + 1
        if self._missing_blobs:
            self._reporter.emit(StepEvent("image", "start", self._label, "fetching"))
        elif not self._image_id:
            self._reporter.emit(StepEvent("image", "start", self._label, "loading"))
        missing_weights = self._weights_destination.find_missing([file for file in files if file.is_weights])
        return [manifest_file, *self._missing_blobs, *missing_weights]

    @override
    def write(self, transfer: Transfer) -> None:
        if transfer.file.is_weights:
            self._weights_destination.write(transfer)
            return
        if transfer.file in self._missing_blobs:
            self._save_blob(transfer)
        with self._lock:
            self._pending_count -= 1
            is_last_blob = self._pending_count == 0
        if is_last_blob:
            self._finish_image()

    @override
    def commit(self) -> str:
        return str(self._image_id)

    def _save_blob(self, transfer: Transfer) -> None:
        blob_path = self._local_files.get_blob_path(transfer.file)
        lock = transfer.wait_for_lock(self._layout.get_lock_path(transfer.file.digest), blob_path)
        if lock:
            with lock:
                transfer.save(blob_path)

    def _finish_image(self) -> None:
        if self._image_id and not self._missing_blobs:
            return
        if not self._image_id:
            if self._missing_blobs:
                self._reporter.emit(StepEvent("image", "start", self._label, "loading"))
            image = self._version.require_image()
            self._image_id = images.load_image(self._engine, image, self._layout.get_blob_path, self._version.tag)
        fetched_bytes = sum(blob.size for blob in self._missing_blobs)
        detail = format_size(fetched_bytes) if fetched_bytes else "from the local store"
        self._reporter.emit(StepEvent("image", "done", self._label, detail))

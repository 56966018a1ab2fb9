"""Computes the sha256 of weights files that the Hub lists by a Git object id or by a Xet hash."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace
from typing import override

from ttmodel.events import Reporter, StepEvent
from ttmodel.manifest.file import File, compute_digest
from ttmodel.manifest.pins import PinnedWeights
from ttmodel.manifest.version import PackageVersion
from ttmodel.transfer.protocols import Destination
from ttmodel.utils.formatting import format_size
lazy from ttmodel.packages.sources import SourceFactory
lazy from ttmodel.storage import LocalStorage
lazy from ttmodel.store.download_records import DownloadRecords
lazy from ttmodel.transfer.copy import MAX_CONNECTIONS, copy_files
lazy from ttmodel.transfer.transfer import Transfer
lazy from ttmodel.utils.concurrency import map_concurrently


class WeightsHasher:
    """Adds the checksums that a signature or a registry needs to a listing of weights."""

    def __init__(self, *, reporter: Reporter, storage: LocalStorage, source_factory: SourceFactory) -> None:
        self._reporter = reporter
        self._storage = storage
        self._source_factory = source_factory

    def add_sha256(self, version: PackageVersion, pin: PinnedWeights) -> PinnedWeights:
        """Return `pin` with a sha256 for each file. A file that the cache lacks is streamed and not stored."""
        files = pin.files or ()
        digests = {
            file: self._storage.downloads.get_sha256(file)
            for file in files
            if not file.strong_digest.startswith("sha256:")
        }
        unhashed_files = [file for file, digest in digests.items() if not digest]
        digests |= self._hash_small_files(version, pin, [file for file in unhashed_files if not file.has_xet_digest])
        digests |= self._hash_xet_files(version, pin, [file for file in unhashed_files if file.has_xet_digest])
        return replace(pin, files=tuple(replace(file, sha256=digests.get(file, file.sha256)) for file in files))

    def _hash_small_files(self, version: PackageVersion, pin: PinnedWeights, files: list[File]) -> dict[File, str]:
        def hash_file(file: File) -> str:
            source = self._source_factory.create_weights_source(version, pin, file)
            return compute_digest(Transfer(pin.to_package_file(file), source, self._reporter.emit).read())

        return dict(zip(files, map_concurrently(hash_file, files, MAX_CONNECTIONS), strict=True))

    def _hash_xet_files(self, version: PackageVersion, pin: PinnedWeights, files: list[File]) -> dict[File, str]:
        if not files:
            return {}
        label = f"Compute the sha256 of {pin.repo_id}, which the Hub does not list"
        self._reporter.emit(StepEvent("verify", "start", label))
        sources = {
            pin.to_package_file(file): self._source_factory.create_weights_source(version, pin, file) for file in files
        }
        digests = copy_files(sources, _Sha256Destination(self._storage.downloads), self._reporter.emit)
        self._reporter.emit(StepEvent("verify", "done", label, format_size(sum(file.size for file in files))))
        files_by_package_file = {pin.to_package_file(file): file for file in files}
        return {files_by_package_file[package_file]: digest for package_file, digest in digests.items()}


class _Sha256Destination(Destination[dict[File, str]]):
    """Hashes each file of a copy, and records its sha256 so that the file is read only once."""

    sequential = False

    def __init__(self, downloads: DownloadRecords) -> None:
        self._downloads = downloads
        self._digests: dict[File, str] = {}

    @override
    def find_missing(self, files: Sequence[File]) -> list[File]:
        return list(files)

    @override
    def write(self, transfer: Transfer) -> None:
        sha256 = hashlib.sha256()
        for block in transfer.iter_blocks():
            sha256.update(block)
        digest = f"sha256:{sha256.hexdigest()}"
        self._digests[transfer.file] = digest
        self._downloads.record_sha256(transfer.file, digest)

    @override
    def commit(self) -> dict[File, str]:
        return self._digests

"""Extracts the files of an archive into temporary directories, where they stay until all of them are verified."""

from collections.abc import Sequence
from pathlib import Path

from ttmodel.events import Reporter, StepEvent
from ttmodel.host.disk import SpaceRequirement, check_space
from ttmodel.packages.local_files import FREE_SPACE_HINT, LocalFiles
from ttmodel.remotes.archive_contents import list_member_files
from ttmodel.store.cache_files import CacheFiles
from ttmodel.store.caches import CompileCache
from ttmodel.store.layout import hash_to_filename
from ttmodel.transfer.copy import copy_files
from ttmodel.transfer.protocols import Destination
from ttmodel.utils.directories import make_shared_directory
from ttmodel.utils.formatting import format_size
lazy from ttmodel.compile_cache.archives import CacheImport, CacheImporter
lazy from ttmodel.manifest.file import File
lazy from ttmodel.manifest.version import PackageVersion
lazy from ttmodel.packages.hashing import FileHasher
lazy from ttmodel.remotes.archive import ArchiveSource
lazy from ttmodel.storage import LocalStorage
lazy from ttmodel.store.temporary import ImportDirectories
lazy from ttmodel.transfer.transfer import Transfer


class ArchiveExtractor:
    """Verifies every file of an archive, and then moves its blobs and weights to their final paths.

    Compile caches stay in the temporary directory. The caller installs them and the version.
    """

    def __init__(
        self, *, storage: LocalStorage, file_hasher: FileHasher, cache_importer: CacheImporter, reporter: Reporter
    ) -> None:
        self._storage = storage
        self._file_hasher = file_hasher
        self._cache_importer = cache_importer
        self._reporter = reporter

    def extract_package(
        self,
        archive: ArchiveSource,
        version: PackageVersion,
        files: Sequence[File],
        directories: ImportDirectories,
        *,
        cache_imports: Sequence[CacheImport],
        engine_requirement: SpaceRequirement,
    ) -> None:
        """Extract `files`, which have the checksums that the trust policy requires of `version`."""
        destination = _ArchiveDestination(
            directories,
            cache_imports,
            storage=self._storage,
            cache_importer=self._cache_importer,
            version=version,
            blob_paths=self._find_required_blobs(version, files),
        )
        check_space([*destination.list_space_requirements(), engine_requirement], FREE_SPACE_HINT)
        self._copy_files(archive, files, destination, label=f"Read {version.id}")

    def extract_caches(
        self, archive: ArchiveSource, directories: ImportDirectories, cache_imports: Sequence[CacheImport]
    ) -> None:
        """Extract the accepted caches of an archive that contains no package."""
        destination = _ArchiveDestination(
            directories,
            cache_imports,
            storage=self._storage,
            cache_importer=self._cache_importer,
            version=None,
            blob_paths={},
        )
        check_space(destination.list_space_requirements(), FREE_SPACE_HINT)
        self._copy_files(archive, archive.files, destination, label="Read the compile caches")

    def _copy_files(
        self, archive: ArchiveSource, files: Sequence[File], destination: Destination[None], *, label: str
    ) -> None:
        self._reporter.emit(StepEvent("read", "start", label))
        copy_files(dict.fromkeys(files, archive), destination, self._reporter.emit)
        self._reporter.emit(StepEvent("read", "done", label, format_size(sum(file.size for file in files))))

    def _find_required_blobs(self, version: PackageVersion, files: Sequence[File]) -> dict[File, Path]:
        """Return the final path of each blob that is missing or corrupt, so that a load also repairs.

        Only signed weights may replace other content at their path.
        """
        local_files = LocalFiles(self._storage, version)
        blobs = [file for file in list_member_files(files) if file.digest]
        existing_paths = {}
        for blob in blobs:
            path = local_files.get_path(blob)
            if path.exists():
                existing_paths[blob] = path
        corrupt_blobs = set(self._file_hasher.rehash(existing_paths))
        if not version.policy_enforced:
            corrupt_weights = [blob for blob in existing_paths if blob.is_weights and blob in corrupt_blobs]
            local_files.check_replaceable(corrupt_weights, "the archive")
        required_blobs = [blob for blob in blobs if blob in corrupt_blobs or blob not in existing_paths]
        return {blob: local_files.get_blob_path(blob) for blob in required_blobs}


class _ArchiveDestination(Destination[None]):
    """Stores the files of `blob_paths` and the accepted caches, and only verifies the other files."""

    def __init__(
        self,
        directories: ImportDirectories,
        cache_imports: Sequence[CacheImport],
        *,
        storage: LocalStorage,
        cache_importer: CacheImporter,
        version: PackageVersion | None,
        blob_paths: dict[File, Path],
    ) -> None:
        self._directories = directories
        self._storage = storage
        self._cache_importer = cache_importer
        self._blob_paths = blob_paths
        self._weights_files = version.weights_files if version else {}
        self._imports_by_file = {
            cache_import.archived_cache.file: cache_import for cache_import in cache_imports if cache_import.is_accepted
        }

    def list_space_requirements(self) -> list[SpaceRequirement]:
        """Return the disk space that the stored files need."""
        store_root = self._storage.layout.root
        image_bytes = sum(file.size for file in self._blob_paths if not file.is_weights)
        weights_bytes = sum(file.size for file in self._blob_paths if file.is_weights)
        cache_bytes = sum(file.size for file in self._imports_by_file)
        return [
            SpaceRequirement("image blobs", store_root, image_bytes),
            SpaceRequirement("weights", self._storage.weights.root, weights_bytes),
            SpaceRequirement("compile caches", store_root, cache_bytes),
        ]

    def find_missing(self, files: Sequence[File]) -> list[File]:
        """Return all members, because those that are not needed are read too and count towards the progress."""
        return list_member_files(files)

    def write(self, transfer: Transfer) -> None:
        """Store or verify one member."""
        file = transfer.file
        if file in self._blob_paths:
            transfer.save(self._get_temporary_path(file))
        elif file in self._imports_by_file:
            self._unpack_cache(transfer, self._imports_by_file[file])
        else:
            transfer.verify()

    def commit(self) -> None:
        """Move the blobs and weights to their final paths."""
        for file, blob_path in self._blob_paths.items():
            if file in self._weights_files:
                self._commit_weights_file(file, blob_path)
            else:
                self._move_file(file, blob_path)

    def _unpack_cache(self, transfer: Transfer, cache_import: CacheImport) -> None:
        version = cache_import.version
        key = cache_import.archived_cache.key
        cache = CompileCache(self._directories.store / key.name)
        cache.prepare(version, key)
        for directory in cache.get_legacy_mounts(version).values():
            directory.mkdir(parents=True, exist_ok=True)
        files = CacheFiles(cache, version, with_legacy_data=True)
        files.unpack(transfer.iter_blocks(), f"{transfer.file.path}/")
        self._cache_importer.check_signature(cache_import, files)

    def _commit_weights_file(self, file: File, blob_path: Path) -> None:
        pin, entry = self._weights_files[file]
        downloads = self._storage.downloads
        # A blob that another tool has downloaded is not recorded as tt-model's, even after a repair.
        is_managed = not blob_path.exists() or downloads.has_blob(pin, entry, blob_path)
        content_path = self._storage.weights.get_content_path(pin, entry)
        if content_path != blob_path:
            content_path.unlink()  # This is the corrupt file, on a filesystem without links.
        self._move_file(file, blob_path)
        if is_managed:
            downloads.add(pin, entry, blob_path)
        if file.sha256 or not is_managed:
            downloads.mark_verified(file, blob_path)

    def _move_file(self, file: File, blob_path: Path) -> None:
        make_shared_directory(blob_path.parent)
        self._get_temporary_path(file).replace(blob_path)

    def _get_temporary_path(self, file: File) -> Path:
        directory = self._directories.weights if file.is_weights else self._directories.store
        return directory / hash_to_filename(file.path)

"""Records which blobs of the user's HF cache tt-model downloaded and may remove, and which it has hashed."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from ttmodel.errors import UnsupportedFormatError, suppress_and_log
from ttmodel.manifest.file import File
from ttmodel.manifest.pins import PinnedWeights
from ttmodel.store.layout import StoreLayout, hash_to_filename
from ttmodel.utils.filesystem import remove_tree, write_atomically
from ttmodel.utils.records import InvalidRecordError, read_record

FORMAT = 1
EXTENDED_HASHES_FORMAT = 2
_VERIFIED_DIRECTORY = "checked"
_CORRUPT_DIRECTORY = "damaged"


@dataclass(frozen=True)
class _DownloadRecord:
    modified: int
    """The modification time of the blob, in nanoseconds."""
    repo_id: str
    repo_type: str
    commit: str | None
    files: tuple[File]


@dataclass(frozen=True)
class DownloadRecords:
    """One record for each file, so that pulls need no common lock. A file whose record is lost is never removed."""

    layout: StoreLayout
    cache_root: Path

    def add(self, weights: PinnedWeights, file: File, blob: Path) -> None:
        """Record that tt-model downloaded `file` to `blob`."""
        self._get_blob_directory(weights, file).mkdir(parents=True, exist_ok=True)
        pin = replace(weights, files=(file,))
        format_version = EXTENDED_HASHES_FORMAT if pin.has_extended_hashes else FORMAT
        text = json.dumps({"format": format_version, "modified": blob.stat().st_mtime_ns, **pin.to_json()})
        path = self._get_record_path(weights, file)
        # An unchanged record is not rewritten, so that a kill cannot leave it empty.
        if not path.exists() or path.read_text(errors="replace") != text:
            path.write_text(text)

    def has_blob(self, weights: PinnedWeights, file: File, blob: Path) -> bool:
        """Return whether tt-model downloaded `blob`. It is False if the user has since downloaded it again."""
        for path in self._get_blob_directory(weights, file).glob("*.json"):
            with suppress_and_log(OSError, InvalidRecordError):
                if not blob.exists():
                    return True
                if read_record(path, _DownloadRecord, max_format=None).modified == blob.stat().st_mtime_ns:
                    return True
        return False

    def has_record(self, weights: PinnedWeights, file: File) -> bool:
        """Return whether tt-model once put `file` into its snapshot, even if it has changed since."""
        return self._get_record_path(weights, file).exists()

    def remove(self, weights: PinnedWeights, file: File) -> None:
        """Remove the record of `file`."""
        self._get_record_path(weights, file).unlink(missing_ok=True)
        with suppress_and_log(OSError):
            self._get_blob_directory(weights, file).rmdir()

    def mark_verified(self, file: File, path: Path) -> None:
        """Record that `path` matches `file`. If the marker cannot be written, the file is only hashed again."""
        with suppress_and_log(OSError):
            remove_tree(self._get_marker_path(_CORRUPT_DIRECTORY, path))
            _create_marker(self._get_marker_path(_VERIFIED_DIRECTORY, path, file))

    def mark_corrupt(self, path: Path) -> None:
        """Record that `path` is corrupt, because a failing disk does not change the modification time."""
        with suppress_and_log(OSError):
            _create_marker(self._get_marker_path(_CORRUPT_DIRECTORY, path))

    def is_marked_corrupt(self, path: Path) -> bool:
        """Return whether `path` was marked as corrupt, and has not been written since."""
        return path.exists() and self._get_marker_path(_CORRUPT_DIRECTORY, path).exists()

    def is_trusted(self, weights: PinnedWeights, file: File, path: Path) -> bool:
        """Return whether `path` matched the checksum of `file` when it was last hashed, and was not written since.

        Another package may give another checksum for the same path. A download record only proves `file.digest`.
        """
        if self.is_marked_corrupt(path):
            return False
        if path.is_symlink():
            is_download = path.readlink().name == file.hex
        else:
            is_download = path.name == file.hex or self.has_record(weights, file)
        if is_download and not file.sha256 and self.has_blob(weights, file, path):
            return True
        return self._get_marker_path(_VERIFIED_DIRECTORY, path, file).exists()

    def record_sha256(self, file: File, sha256: str) -> None:
        """Record the `sha256:HEX` of content that matched the Xet hash of `file`. A failure to write is ignored."""
        with suppress_and_log(OSError):
            write_atomically(self._get_sha256_path(file), sha256.encode())

    def get_sha256(self, file: File) -> str:
        """Return what `record_sha256` recorded for `file`, or an empty string."""
        with suppress_and_log(OSError, UnicodeError):
            sha256 = self._get_sha256_path(file).read_text()
            if re.fullmatch("sha256:[0-9a-f]{64}", sha256):
                return sha256
        return ""

    def __iter__(self) -> Iterator[tuple[PinnedWeights, File]]:
        for path in self._root.glob("*/*.json"):
            with suppress_and_log(OSError, InvalidRecordError, UnsupportedFormatError):
                record = read_record(path, _DownloadRecord, max_format=EXTENDED_HASHES_FORMAT)
                yield PinnedWeights(record.repo_id, record.repo_type, record.commit), record.files[0]

    @cached_property
    def _root(self) -> Path:
        return self.layout.downloads / hash_to_filename(str(self.cache_root.resolve()))

    def _get_sha256_path(self, file: File) -> Path:
        return self._root / "sha256" / hash_to_filename(file.digest)

    def _get_marker_path(self, directory_name: str, path: Path, file: File | None = None) -> Path:
        subject = f"{path.resolve()} {path.stat().st_mtime_ns}"
        if file:
            subject += f" {file.strong_digest}"
        return self._root / directory_name / hash_to_filename(subject)

    def _get_blob_directory(self, weights: PinnedWeights, file: File) -> Path:
        return self._root / hash_to_filename(f"{weights.cache_directory_name} {file.digest}")

    def _get_record_path(self, weights: PinnedWeights, file: File) -> Path:
        name = hash_to_filename(f"{weights.commit} {file.path}")
        return self._get_blob_directory(weights, file) / f"{name}.json"


def _create_marker(path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch()

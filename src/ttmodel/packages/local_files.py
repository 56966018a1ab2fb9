"""The files of a version on this machine: its blobs in the store, and its weights in the Hugging Face cache."""

from collections.abc import Iterable
from pathlib import Path

from ttmodel.errors import ConflictError
from ttmodel.manifest.model import MANIFEST_FILE
lazy from ttmodel.manifest.file import File
lazy from ttmodel.manifest.pins import PinnedWeights
lazy from ttmodel.manifest.version import PackageVersion
lazy from ttmodel.oci.archive import create_layout_documents
lazy from ttmodel.storage import LocalStorage
lazy from ttmodel.transfer.checksums import has_size
lazy from ttmodel.transfer.local import LocalSource
lazy from ttmodel.transfer.partial import read_received_counts

FREE_SPACE_HINT = "Free some space with `tt-model cache prune`, or set HF_HUB_CACHE or XDG_CACHE_HOME to a larger disk."


class LocalFiles:
    """Locates the files of `version` in `storage`."""

    def __init__(self, storage: LocalStorage, version: PackageVersion) -> None:
        self._storage = storage
        self._version = version

    def get_path(self, file: File) -> Path:
        """Return the path at which `file` is read. For weights, it is in the snapshot directory."""
        if file not in self._version.weights_files:
            return self.get_blob_path(file)
        pin, entry = self._version.weights_files[file]
        return self._storage.weights.get_snapshot_path(pin) / entry.path

    def get_blob_path(self, file: File) -> Path:
        """Return the path to which `file` is downloaded. Files with the same content share it."""
        if file not in self._version.weights_files:
            return self._storage.layout.get_blob_path(file)
        return self._storage.weights.get_blob_path(*self._version.weights_files[file])

    def find_missing(self, files: Iterable[File]) -> list[File]:
        """Return those of `files` that are absent or have the wrong size."""
        return [file for file in files if not has_size(self.get_path(file), file.size)]

    def list_missing_sizes(self, files: Iterable[File]) -> list[int]:
        """Return the number of bytes that remain to be downloaded, for each distinct blob of the missing `files`."""
        sizes_by_blob = {self.get_blob_path(file): file.size for file in self.find_missing(files)}
        return [_count_remaining_bytes(blob_path, size) for blob_path, size in sizes_by_blob.items()]

    def count_missing_bytes(self, files: Iterable[File]) -> int:
        """Return the number of bytes of `files` that remain to be downloaded."""
        return sum(self.list_missing_sizes(files))

    def get_weights_state(self) -> str | None:
        """Return `present`, `partial` or `absent` for the declared weights, or None if the version has none."""
        pins = self._version.weights
        if not pins:
            return None
        if not any(map(self._has_missing_files, pins)):
            return "present"
        if any(self._storage.weights.get_snapshot_path(pin).exists() for pin in pins):
            return "partial"
        return "absent"

    def discard(self, file: File) -> None:
        """Remove a corrupt file, so that the next pull fetches it."""
        if file in self._version.weights_files:
            self._storage.weights.discard(*self._version.weights_files[file])
        else:
            self.get_blob_path(file).unlink(missing_ok=True)

    def check_replaceable(self, files: Iterable[File], source_name: str) -> None:
        """Raise `ConflictError` if a snapshot already has one of `files` with another checksum.

        Other tools share the weights cache, so the claim of one package must not replace the files of a commit.
        """
        for file in files:
            path = self.get_path(file)
            if path.exists() and not self._has_same_expected_checksum(file):
                raise ConflictError(
                    f"{path} differs from the same file in {source_name}",
                    f"Nothing was installed. If you trust {source_name} more, remove that file and try again.",
                )

    def create_source(self, *, with_weights: bool) -> LocalSource:
        """Return the installed version as the source of a copy."""
        version = self._version
        image = version.require_image()
        tag = version.manifest.format_local_tag(version.manifest.image.digest or image.config.digest)
        contents: dict[str, Path | bytes] = {
            file.path: self.get_path(file) for file in version.list_files(with_weights=with_weights)
        }
        contents[MANIFEST_FILE] = version.manifest_bytes
        for name, data in create_layout_documents(image, tag).items():
            contents[f"image/{name}"] = data
        return LocalSource(contents, f"Run `tt-model verify --repair {version.id}`, and try again.")

    def _has_missing_files(self, pin: PinnedWeights) -> bool:
        if pin.files is None:
            return bool(self._storage.weights.find_missing_without_listing(pin))
        return bool(self._storage.weights.find_missing(pin))

    def _has_same_expected_checksum(self, file: File) -> bool:
        """Return whether the snapshot's entry was created for the checksum of `file`, even if it is corrupt now."""
        path = self.get_path(file)
        if path.is_symlink():
            return path.readlink().name == file.hex
        if self.get_blob_path(file).exists():
            return False  # The user has replaced the symlink to that blob with a regular file.
        return self._storage.downloads.has_record(*self._version.weights_files[file])


def _count_remaining_bytes(blob_path: Path, size: int) -> int:
    if has_size(blob_path, size):
        return 0
    return size - sum(read_received_counts(blob_path, size))

"""The user's Hugging Face cache, in the layout of huggingface_hub.

A snapshot contains symlinks to blobs. On a disk without symlinks it contains the files, as with the library.
"""

import errno
import json
import os
import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from ttmodel.errors import suppress_and_log
from ttmodel.manifest.file import File
from ttmodel.manifest.model import is_commit
from ttmodel.manifest.pins import PinnedWeights
from ttmodel.transfer.checksums import has_size, matches_file
from ttmodel.transfer.partial import get_partial_path
from ttmodel.utils.directories import make_shared_directory
from ttmodel.utils.filesystem import remove_tree
from ttmodel.utils.locking import try_acquire_lock
from ttmodel.weights.xet import get_staging_directory


@dataclass(frozen=True)
class WeightsCache:
    """The cache under `root`, which other tools and other users may also write."""

    root: Path

    def get_snapshot_path(self, weights: PinnedWeights) -> Path:
        """Return the directory in which the files of `weights` have their names."""
        return self.root / weights.cache_directory_name / "snapshots" / str(weights.commit)

    def get_blob_path(self, weights: PinnedWeights, file: File) -> Path:
        """Return the path at which `file` is stored by its checksum."""
        return self.root / weights.cache_directory_name / "blobs" / file.hex

    def get_content_path(self, weights: PinnedWeights, file: File) -> Path:
        """Return the path of the bytes of `file`: in the snapshot if it is a regular file there, or else its blob."""
        path = self.get_snapshot_path(weights) / file.path
        return path if _is_regular_file(path) else self.get_blob_path(weights, file)

    def get_lock_path(self, weights: PinnedWeights, file: File) -> Path:
        """Return the lock that `hf download` takes for `file`, unless another user's directory prevents that."""
        path = self.root / ".locks" / weights.cache_directory_name / f"{file.hex}.lock"
        has_read_only_parent = any(_is_access_denied(parent, os.W_OK) for parent in path.parents[:2])
        if has_read_only_parent and not os.access(path.parent, os.W_OK) and not os.access(path, os.R_OK):
            return self.root / weights.cache_directory_name / ".tt-model.locks" / path.name
        return path

    def find_missing(self, weights: PinnedWeights) -> list[File]:
        """Return the listed files that the snapshot lacks, or has with another size."""
        snapshot = self.get_snapshot_path(weights)
        return [file for file in weights.files or () if not has_size(snapshot / file.path, file.size)]

    def find_unreadable_path(self, weights: PinnedWeights) -> Path | None:
        """Return a directory or file of `weights` that the user may not read, or None."""
        snapshot = self.get_snapshot_path(weights)
        repo = snapshot.parents[1]
        paths = [repo, repo / "blobs", snapshot.parent, snapshot]
        for parent, directory_names, file_names in os.walk(snapshot):
            paths += [Path(parent, name) for name in (*directory_names, *file_names)]
        return next((path for path in paths if _is_access_denied(path, os.R_OK)), None)

    def is_complete(self, weights: PinnedWeights) -> bool:
        """Return whether no file is missing. Without a listing, only some missing files can be detected."""
        if weights.files is None:
            return not self.find_missing_without_listing(weights)
        return not self.find_missing(weights)

    def link(self, weights: PinnedWeights, file: File) -> None:
        """Make a verified blob appear in the snapshot."""
        path = self.get_snapshot_path(weights) / file.path
        make_shared_directory(path.parent)
        # A rename would leave a temporary link in the snapshot after a kill, and the old file is of no use.
        if has_size(path, file.size):
            return
        path.unlink(missing_ok=True)
        try:
            with suppress_and_log(FileExistsError):
                path.symlink_to(os.path.relpath(self.get_blob_path(weights, file), path.parent))
        except OSError as error:  # File systems and shares report the lack of symlinks with many error numbers.
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise
            self._move_into_snapshot(weights, file)

    def copy_from_identical_file(self, weights: PinnedWeights, file: File) -> bool:
        """Create the blob from an identical regular file in a snapshot of the repo. Return whether there was one."""
        blob = self.get_blob_path(weights, file)
        snapshot = self.get_snapshot_path(weights)
        same_digest_paths = (snapshot / other.path for other in weights.files or () if other.digest == file.digest)
        for candidate in filter(
            _is_regular_file, (*same_digest_paths, *self._list_paths_in_all_snapshots(weights, file))
        ):
            if os.access(candidate, os.R_OK) and matches_file(candidate, file):
                make_shared_directory(blob.parent)
                for stale_path in (blob, get_partial_path(blob)):
                    stale_path.unlink(missing_ok=True)
                try:
                    blob.hardlink_to(candidate)
                except OSError:
                    shutil.copyfile(candidate, get_partial_path(blob)).replace(blob)
                return True
        return False

    def link_from_other_repo(self, weights: PinnedWeights, file: File) -> bool:
        """Hard-link the same blob from another repo, as after a rename or in a fine-tune. Return whether it worked."""
        blob = self.get_blob_path(weights, file)
        for repo in self.root.glob("*--*"):
            if repo.name == weights.cache_directory_name:
                continue
            other = repo / "blobs" / file.hex
            with suppress_and_log(OSError):
                if matches_file(other, file):
                    make_shared_directory(blob.parent)
                    blob.unlink(missing_ok=True)
                    blob.hardlink_to(other.resolve())
                    return True
        return False

    def discard(self, weights: PinnedWeights, file: File) -> None:
        """Remove a corrupt file, so that the next pull fetches it."""
        (self.get_snapshot_path(weights) / file.path).unlink(missing_ok=True)
        if not matches_file(self.get_blob_path(weights, file), file):
            self.get_blob_path(weights, file).unlink(missing_ok=True)

    def read_local_commit(self, weights: PinnedWeights, revision: str | None) -> str | None:
        """Return the commit of the cache's ref `revision`, for use when the Hub cannot be reached."""
        with suppress_and_log(OSError, UnicodeError):
            commit = (self.root / weights.cache_directory_name / "refs" / (revision or "main")).read_text().strip()
            return commit if is_commit(commit) else None
        return None

    def list_snapshot_files(self, weights: PinnedWeights) -> list[str]:
        """Return the paths that the snapshot contains, for weights without a listing from the Hub."""
        snapshot = self.get_snapshot_path(weights)
        return sorted(str(path.relative_to(snapshot)) for path in snapshot.rglob("*") if not path.is_dir())

    def find_missing_without_listing(self, weights: PinnedWeights) -> list[str]:
        """Return the missing files that show without a listing: broken symlinks, and shards that an index names."""
        snapshot = self.get_snapshot_path(weights)
        paths = self.list_snapshot_files(weights)
        if not paths:
            return ["all files"]
        expected_paths = set(paths)
        for path in paths:
            if path.endswith(".index.json"):
                expected_paths.update(_iter_shard_paths(snapshot, path))
        return sorted(path for path in expected_paths if not (snapshot / path).is_file())

    def list_partials(self, weights: PinnedWeights, file: File) -> list[Path]:
        """Return the paths that an unfinished download of `file` has written."""
        blob = self.get_blob_path(weights, file)
        return list(filter(os.path.lexists, (get_partial_path(blob), get_staging_directory(blob))))

    def remove_partials(self, weights: PinnedWeights, files: Iterable[File]) -> int:
        """Remove unfinished downloads that are not in use and that the user may remove. Return the freed bytes."""
        freed_bytes = 0
        for file in files:
            if not self.list_partials(weights, file):
                continue
            with suppress_and_log(OSError):
                lock = try_acquire_lock(self.get_lock_path(weights, file))
                if lock:
                    with lock:
                        freed_bytes += sum(map(remove_tree, self.list_partials(weights, file)))
        return freed_bytes

    def list_removable_paths(self, files: Mapping[PinnedWeights, Sequence[File]]) -> dict[Path, PinnedWeights]:
        """Return the paths of `files` in their snapshots, followed by each of their blobs that has no other symlink."""
        pairs = [(weights, file) for weights in files for file in files[weights]]
        paths = {self.get_snapshot_path(weights) / file.path: weights for weights, file in pairs}
        referenced_blobs = set()
        for repo_name in {weights.cache_directory_name for weights, _ in pairs}:
            for path in (self.root / repo_name / "snapshots").rglob("*"):
                if path not in paths and path.is_symlink():
                    referenced_blobs.add((repo_name, path.readlink().name))
        for weights, file in pairs:
            if (weights.cache_directory_name, file.hex) not in referenced_blobs:
                paths[self.get_blob_path(weights, file)] = weights
        return paths

    def remove_empty_directories(self, weights: PinnedWeights) -> None:
        """Remove the empty directories of the snapshot, and then those of its repo."""
        repo = self.root / weights.cache_directory_name
        snapshot = self.get_snapshot_path(weights)
        for directory in sorted((*snapshot.rglob("*"), snapshot), reverse=True):
            _remove_if_empty(directory)
        for directory in (repo / "snapshots", repo / "blobs", repo):
            _remove_if_empty(directory)

    def _move_into_snapshot(self, weights: PinnedWeights, file: File) -> None:
        blob = self.get_blob_path(weights, file)
        path = self.get_snapshot_path(weights) / file.path
        try:
            if any(other.is_symlink() for other in self._list_paths_in_all_snapshots(weights, file)):
                shutil.copyfile(blob, path)  # Another machine can make links on this share, and they need the blob.
            else:
                blob.replace(path)
        except FileNotFoundError:
            if not has_size(path, file.size):  # Otherwise another pull has just moved it.
                raise

    def _list_paths_in_all_snapshots(self, weights: PinnedWeights, file: File) -> list[Path]:
        return [snapshot / file.path for snapshot in self.get_snapshot_path(weights).parent.glob("*")]


def _is_access_denied(path: Path, mode: int) -> bool:
    return os.access(path, os.F_OK) and not os.access(path, mode)


def _is_regular_file(path: Path) -> bool:
    return path.is_file(follow_symlinks=False)


def _iter_shard_paths(snapshot: Path, index: str) -> Iterator[str]:
    with suppress_and_log(OSError, ValueError, KeyError, TypeError, AttributeError):
        for name in json.loads((snapshot / index).read_bytes())["weight_map"].values():
            yield str(Path(index).parent / name)


def _remove_if_empty(directory: Path) -> None:
    with suppress_and_log(OSError):
        directory.rmdir()

"""Measures files so that a file with several hard links counts once."""

import os
import stat
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

from ttmodel.errors import suppress_and_log
from ttmodel.transfer.partial import PARTIAL_SUFFIX

STAT_BLOCK_SIZE = 512

type Inode = tuple[int, int]


class UniqueSizeCounter:
    """Counts a file for the first call that names it, a link to it, or a directory above it."""

    def __init__(self) -> None:
        self._counted_inodes: set[Inode] = set()

    def count_new_bytes(self, paths: Iterable[Path]) -> int:
        """Return the size of the files under `paths` that no previous call has counted."""
        total_bytes = 0
        for root in filter(self.is_new, paths):
            for path, status in _walk_tree(root, follow_root_symlink=True):
                inode = _get_inode(status)
                if inode not in self._counted_inodes:
                    self._counted_inodes.add(inode)
                    total_bytes += _get_allocated_size(path, status)
        return total_bytes

    def is_new(self, path: Path) -> bool:
        """Return whether `path` exists and has not been counted."""
        with suppress_and_log(OSError):
            return _get_inode(path.stat()) not in self._counted_inodes
        return False


class FreedSizeCounter:
    """Counts a file when its last hard link is removed, because only that frees its space."""

    def __init__(self) -> None:
        self._removed_link_counts: Counter[Inode] = Counter()

    def count_freed_bytes(self, path: Path) -> int:
        """Return the bytes that removing `path` frees, once the paths of the previous calls are removed too."""
        total_bytes = 0
        for _, status in _walk_tree(path, follow_root_symlink=False):
            if status.st_nlink > 1:
                inode = _get_inode(status)
                self._removed_link_counts[inode] += 1
                if self._removed_link_counts[inode] != status.st_nlink:
                    continue
            total_bytes += _get_file_size(status)
        return total_bytes


def measure_freed_bytes(path: Path) -> int:
    """Return the bytes that removing only `path` frees."""
    return FreedSizeCounter().count_freed_bytes(path)


def _walk_tree(root: Path, *, follow_root_symlink: bool) -> Iterator[tuple[Path, os.stat_result]]:
    """Yield `root` and each readable entry under it. No symlink below `root` is followed."""
    pending_paths = [root]
    while pending_paths:
        with suppress_and_log(OSError):
            path = pending_paths.pop()
            status = path.stat(follow_symlinks=follow_root_symlink and path is root)
            yield path, status
            if stat.S_ISDIR(status.st_mode):
                pending_paths += path.iterdir()


def _get_file_size(status: os.stat_result) -> int:
    return status.st_size if stat.S_ISREG(status.st_mode) else 0


def _get_allocated_size(path: Path, status: os.stat_result) -> int:
    """Return the file's size. A partial download is a sparse file, so only its allocated blocks count."""
    size = _get_file_size(status)
    if path.name.endswith(PARTIAL_SUFFIX):
        return min(size, status.st_blocks * STAT_BLOCK_SIZE)
    return size


def _get_inode(status: os.stat_result) -> Inode:
    return status.st_dev, status.st_ino

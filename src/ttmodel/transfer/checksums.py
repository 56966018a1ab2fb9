"""Checks files against their checksums."""

import hashlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Protocol

from ttmodel.manifest.file import File
lazy from ttmodel.transfer.xet_hash import XetHash

BLOCK_SIZE = 1 << 20


class Hash(Protocol):
    """The part of a hashlib object that a checksum needs."""

    def update(self, data: bytes, /) -> None: ...

    def hexdigest(self) -> str: ...


def create_hash(algorithm: str, size: int) -> Hash:
    """Create the hash for a file of `size` bytes. `algorithm` is the prefix of a `File.digest`."""
    git_header = b"blob %d\0" % size
    match algorithm:
        case "git-sha1":
            return hashlib.sha1(git_header, usedforsecurity=False)
        case "git-sha256":
            return hashlib.sha256(git_header)
        case "xet":
            return XetHash()
        case _:
            return hashlib.sha256()


class Checksum:
    """Verifies a stream against the digest of a `File`, and against its `sha256` if that is set."""

    def __init__(self, file: File) -> None:
        self._expected_hex = file.hex
        self._hash = create_hash(file.digest.partition(":")[0], file.size)
        self._sha256_checksum = Checksum(File(file.path, file.sha256, file.size)) if file.sha256 else None

    def update(self, data: bytes) -> None:
        """Add the next block of the stream."""
        if self._expected_hex:
            self._hash.update(data)
        if self._sha256_checksum:
            self._sha256_checksum.update(data)

    @property
    def matches(self) -> bool:
        """Whether the stream so far matches. A file without a digest always does."""
        if self._expected_hex not in ("", self._hash.hexdigest()):
            return False
        return not self._sha256_checksum or self._sha256_checksum.matches


def matches_file(content: Path | bytes, file: File, on_progress: Callable[[int], None] = lambda _: None) -> bool:
    """Return whether `content` matches the checksum of `file`. `on_progress` gets the size of each block."""
    if isinstance(content, Path) and not has_size(content, file.size):
        return False
    checksum = Checksum(file)
    for block in _iter_blocks(content):
        checksum.update(block)
        on_progress(len(block))
    return checksum.matches


def hash_file(path: str, content: Path | bytes) -> File:
    """Return the `File` for `content`, whose checksum is not known yet."""
    digest = hashlib.sha256()
    size = 0
    for block in _iter_blocks(content):
        digest.update(block)
        size += len(block)
    return File(path, f"sha256:{digest.hexdigest()}", size)


def has_size(path: Path, size: int) -> bool:
    """Return whether `path` is a file of `size` bytes. That is the check for a file that was hashed on arrival."""
    try:
        return path.stat().st_size == size and path.is_file()
    except FileNotFoundError, NotADirectoryError:
        return False


def _iter_blocks(content: Path | bytes) -> Iterator[bytes]:
    if isinstance(content, bytes):
        yield content
        return
    with content.open("rb") as file:
        yield from iter(lambda: file.read(BLOCK_SIZE), b"")

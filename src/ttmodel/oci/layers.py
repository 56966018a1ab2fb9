"""Gzip layers whose bytes depend on their content alone."""

import hashlib
import os
import struct
import tarfile
import tempfile
import zlib
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import IO

from oras import defaults

from ttmodel.manifest.file import File

# These four determine a layer's bytes. If one of them changes, users have to download every layer again.
BLOCK_SIZE = 1 << 20
COMPRESSION_LEVEL = 4
_GZIP_HEADER = b"\x1f\x8b\x08\x00\x00\x00\x00\x00\x00\xff"  # no name, no time, unknown system
_FILE_MTIME = 946_684_800  # The year 2000. Python's zipfile rejects a file from before 1980.

_WINDOW_SIZE = 32 * 1024


@dataclass(frozen=True)
class Layer:
    """A compressed layer. `diff_id` is the digest of its uncompressed tar stream."""

    blob: File
    diff_id: str
    unpacked_size: int


def compress_layer(tar: IO[bytes], layout: Path) -> Layer:
    """Compress the stream `tar` into the blobs of `layout`."""
    unpacked_hash = hashlib.sha256()
    packed_hash = hashlib.sha256()
    unpacked_size = 0

    def read_blocks() -> Iterator[bytes]:
        nonlocal unpacked_size
        while block := tar.read(BLOCK_SIZE):
            unpacked_hash.update(block)
            unpacked_size += len(block)
            yield block

    temp_path = layout / "blobs/sha256/partial"
    temp_path.parent.mkdir(parents=True, exist_ok=True)
    with temp_path.open("wb") as file:
        for piece in compress_blocks(read_blocks(), os.process_cpu_count() or 1):
            packed_hash.update(piece)
            file.write(piece)
    blob = File.from_digest(
        f"sha256:{packed_hash.hexdigest()}", temp_path.stat().st_size, defaults.default_blob_dir_media_type
    )
    temp_path.replace(layout / blob.layout_path)
    return Layer(blob, f"sha256:{unpacked_hash.hexdigest()}", unpacked_size)


def create_directory_layer(directory: Path, target: PurePosixPath | None, owner: int, layout: Path) -> Layer:
    """Add a layer with the regular files of `directory` at the path `target`. Without `target`, it is empty."""
    with tempfile.TemporaryFile(dir=directory.parent) as tar:
        with tarfile.open(fileobj=tar, mode="w", format=tarfile.PAX_FORMAT) as archive:
            if target:
                _add_directory(archive, directory, target, owner)
        tar.seek(0)
        return compress_layer(tar, layout)


def _add_directory(archive: tarfile.TarFile, directory: Path, target: PurePosixPath, owner: int) -> None:
    for parent in reversed(target.parents[:-1]):
        archive.addfile(_create_tar_entry(parent, 0, directory))
    for path in (directory, *sorted(directory.rglob("*"))):
        entry = _create_tar_entry(target / path.relative_to(directory), owner, path)
        if entry.isdir():
            archive.addfile(entry)
        else:
            with path.open("rb") as file:
                archive.addfile(entry, file)


def _create_tar_entry(name: PurePosixPath, owner: int, source_path: Path) -> tarfile.TarInfo:
    entry = tarfile.TarInfo(str(name).lstrip("/"))
    status = source_path.stat()
    if source_path.is_dir():
        entry.type = tarfile.DIRTYPE
    else:
        entry.size = status.st_size
    entry.mode = 0o755 if status.st_mode & 0o100 else 0o644
    entry.uid = owner
    entry.gid = owner
    entry.mtime = _FILE_MTIME
    return entry


def compress_blocks(blocks: Iterable[bytes], workers: int) -> Iterator[bytes]:
    """Yield one gzip member whose bytes do not depend on `workers`.

    Each block is deflated alone, primed with the end of the one before it, and ends on a byte boundary.
    """
    yield _GZIP_HEADER
    pending: deque[Future[bytes]] = deque()
    checksum = 0
    length = 0
    window = b""
    with ThreadPoolExecutor(workers) as pool:
        for block in blocks:
            pending.append(pool.submit(_compress_block, block, window))
            checksum = zlib.crc32(block, checksum)
            length += len(block)
            window = block[-_WINDOW_SIZE:]
            if len(pending) > 2 * workers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    yield b"\x03\x00" + struct.pack("<II", checksum, length & 0xFFFFFFFF)  # an empty final block, then the trailer


def _compress_block(block: bytes, window: bytes) -> bytes:
    deflater = zlib.compressobj(COMPRESSION_LEVEL, zlib.DEFLATED, -zlib.MAX_WBITS, zdict=window)
    return deflater.compress(block) + deflater.flush(zlib.Z_SYNC_FLUSH)

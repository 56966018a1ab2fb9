"""Reads the members of an archive in one pass, and computes the archive's checksum on the way."""

import hashlib
import tarfile
from collections.abc import Iterator
from typing import IO, cast

from ttmodel.errors import Error, InvalidFileError, suppress_and_log
from ttmodel.oci.archive import create_tar_padding
from ttmodel.remotes.archive_contents import check_contents_size, create_corrupt_archive_error
from ttmodel.transfer.checksums import BLOCK_SIZE

CONTENTS_MEMBER = "tt-model-archive.json"
CHECKSUM_MEMBER = "seal.sha256"
CHECKSUM_SIZE = 65
ARCHIVE_TRAILER = create_tar_padding(CHECKSUM_SIZE) + bytes(2 * tarfile.BLOCKSIZE)
COMPRESSORS = {b"\x1f\x8b": "gzip", b"\x28\xb5": "zstd", b"\xfd7": "xz", b"BZ": "bzip2"}
_TAR_ERRORS = (tarfile.TarError, ValueError, IndexError, RecursionError)


class ArchiveReader:
    """Reads the members of `source` in order. The constructor reads the first one into `contents`."""

    def __init__(self, source: IO[bytes], label: str) -> None:
        self._label = label
        self._input = _HashingInput(source)
        self._peeked_member: tarfile.TarInfo | None = None
        first_member = None
        with suppress_and_log(*_TAR_ERRORS):
            self._tar = tarfile.TarFile(fileobj=cast(IO[bytes], self._input))
            first_member = self._tar.next()
        if first_member and first_member.name == CONTENTS_MEMBER and first_member.size >= 0:
            check_contents_size(first_member.size, label)
            self.contents = b"".join(self._iter_body(first_member))
        elif self._input.magic_bytes in COMPRESSORS:
            compressor = COMPRESSORS[self._input.magic_bytes]
            raise InvalidFileError(
                f"{label} is compressed", f"Pipe it through `{compressor} -d`, and use `-` as the file."
            )
        else:
            fix = "Use a file that `tt-model save` or `tt-model cache export` wrote."
            raise InvalidFileError(f"{label} is not an archive of tt-model", fix)

    def read_blob(self, name: str, size: int) -> Iterator[bytes]:
        """Return the body of the next member, which must have this `name` and `size`. The caller checks its digest."""
        member = self._read_next_member()
        if (member.name, member.size, member.type) != (name, size, tarfile.REGTYPE):
            raise self.create_corruption_error(f"it has {member.name!r} instead of {name}")
        return self._iter_body(member, update_checksum=False)

    def read_directory(self, name: str) -> Iterator[bytes]:
        """Yield the consecutive members under the directory `name`, as a separate tar stream."""
        member = self._read_next_member()
        while member.name.startswith(f"{name}/"):
            is_supported_type = member.type == tarfile.REGTYPE or (
                member.type in (tarfile.DIRTYPE, tarfile.SYMTYPE) and not member.size
            )
            if not is_supported_type or member.size < 0 or not 0 <= member.mtime < 1 << 33:
                raise self.create_corruption_error(f"{member.name!r} is not a regular file, directory or link")
            member.pax_headers = {}
            yield member.tobuf(tarfile.PAX_FORMAT)
            yield from self._iter_body(member)
            yield create_tar_padding(member.size)
            member = self._read_next_member()
        self._peeked_member = member

    def check_end(self) -> None:
        """Verify the archive's checksum, and that only padding follows it."""
        member = self._read_next_member()
        if member.name != CHECKSUM_MEMBER:
            raise self.create_corruption_error(f"{member.name!r} is not in its list of contents")
        expected = f"{self._input.checksum.hexdigest()}\n".encode() + ARCHIVE_TRAILER
        actual = self._input.read(len(expected))
        if actual != expected:
            raise self.create_corruption_error(
                "it ends early" if expected.startswith(actual) else "it does not match its checksum"
            )
        while padding := self._input.read(BLOCK_SIZE):
            if padding.strip(b"\0"):
                raise self.create_corruption_error("there is data after its end")

    def create_corruption_error(self, reason: str) -> Error:
        """Return the error that says why this archive is corrupt."""
        return create_corrupt_archive_error(self._label, reason)

    def _iter_body(self, member: tarfile.TarInfo, *, update_checksum: bool = True) -> Iterator[bytes]:
        remaining_size = member.size
        while remaining_size > 0:
            block = self._input.read(min(remaining_size, BLOCK_SIZE), update_checksum=update_checksum)
            if not block:
                raise self.create_corruption_error("it ends early")
            remaining_size -= len(block)
            yield block

    def _read_next_member(self) -> tarfile.TarInfo:
        member = self._peeked_member
        self._peeked_member = None
        if not member:
            with suppress_and_log(*_TAR_ERRORS):
                member = self._tar.next()
        if not member:
            raise self.create_corruption_error(
                "one of its headers is invalid" if self._input.read(1) else "it ends early"
            )
        self._tar.members.clear()  # type: ignore[attr-defined]
        return member


class _HashingInput:
    """Presents a stream as the seekable file that tarfile needs. It can only seek forward."""

    def __init__(self, source: IO[bytes]) -> None:
        self._source = source
        self._position = 0
        self.checksum = hashlib.sha256()
        self.magic_bytes = b""

    def read(self, size: int, *, update_checksum: bool = True) -> bytes:
        if not 0 <= size <= BLOCK_SIZE:
            raise tarfile.ReadError
        data = self._source.read(size)
        self._position += len(data)
        if not self.magic_bytes:
            self.magic_bytes = data[:2]
        if update_checksum:
            self.checksum.update(data)
        return data

    def seek(self, position: int) -> None:
        while position != self._position:
            if not self.read(min(position - self._position, BLOCK_SIZE)):
                raise tarfile.ReadError

    def tell(self) -> int:
        return self._position

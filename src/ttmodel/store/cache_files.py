"""Packs a compile cache into one tar stream, and unpacks it. A container wrote its files, so no symlink is followed."""

import hashlib
import json
import os
import posixpath
import stat
import tarfile
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from itertools import chain
from pathlib import Path, PurePosixPath
from types import SimpleNamespace
from typing import IO, cast

from ttmodel.errors import ConflictError, IntegrityError, RemoteFileNotFoundError, suppress_and_log
from ttmodel.launch.workload import CACHE_MOUNT_POINTS
from ttmodel.manifest.file import File, is_safe_relative_path
from ttmodel.manifest.version import PackageVersion
from ttmodel.oci.archive import create_tar_padding
from ttmodel.store.caches import CompileCache
from ttmodel.transfer.checksums import BLOCK_SIZE
from ttmodel.transfer.protocols import Source, Stream
from ttmodel.validation.json_parser import MAX_BYTES

CONTAINER_DIRECTORIES = ("/hf", "/hf-cache", "/opt")
"""An absolute symlink may point into these directories, and into the mounts of the cache."""
STOP_SERVER_FIX = "Stop the server that writes it, and try again."
MAX_MTIME = (1 << 33) - 1

type _Member = tuple[tarfile.TarInfo, Iterable[bytes]]


class CacheFiles(Source):
    """The files of a compile cache. As a source, it names the members of its stream under the cache's `File.path`."""

    def __init__(
        self, cache: CompileCache, version: PackageVersion, compiled_only: bool = False, with_legacy_data: bool = False
    ) -> None:
        """With `compiled_only`, the server's home is neither read nor written.

        `with_legacy_data` includes the persistent directories, which only the archives of earlier releases contain.
        """
        mounts = cache.get_mounts(version)
        if with_legacy_data:
            mounts |= cache.get_legacy_mounts(version)
        self.cache = cache
        self._absolute_link_roots = (*mounts, *version.manifest.extensions.persistent, *CONTAINER_DIRECTORIES)
        if compiled_only:
            self._roots = sorted(CACHE_MOUNT_POINTS)
        else:
            self._roots = sorted(str(directory.relative_to(cache.directory)) for directory in mounts.values())
        self._unpacked_directories = set(self._roots)
        self._checksum: str | None = None
        self.skipped_links: set[str] = set()
        """The symlinks that were not packed, because they point outside the cache."""

    def read(self, path: str, limit: int = MAX_BYTES) -> bytes:
        raise RemoteFileNotFoundError(f"A compile cache has no {path}", "Read it from the package.")

    def open(self, file: File, start: int, end: int) -> AbstractContextManager[Stream]:
        return nullcontext(Stream(self.pack(f"{file.path}/"), ignores_range=True))

    def compute_checksum(self) -> str:
        """Return a checksum that does not depend on tar's header format. Afterwards, `pack` fails if files change."""
        self._checksum = ""
        deque(self.pack(), maxlen=0)
        return self._checksum

    def pack(self, prefix: str = "", include: Callable[[str], bool] = lambda _: True) -> Iterator[bytes]:
        """Yield the tar stream of the paths that `include` accepts, with each directory before its contents."""
        checksum = None if self._checksum is None else hashlib.sha256()
        for member, content in self._iter_members(include):
            if checksum:
                header = [member.name, member.type.decode(), member.mode, member.linkname, member.size, member.mtime]
                checksum.update(json.dumps(header).encode())
            member.name = prefix + member.name
            yield member.tobuf(tarfile.PAX_FORMAT)
            for block in content:
                if checksum:
                    checksum.update(block)
                yield block
            yield create_tar_padding(member.size)
        if checksum:
            if self._checksum not in ("", checksum.hexdigest()):
                raise ConflictError("The compile cache changed after it was signed", STOP_SERVER_FIX)
            self._checksum = checksum.hexdigest()

    def unpack(self, blocks: Iterator[bytes], prefix: str = "") -> None:
        """Extract a tar stream into the cache. A member is accepted only in a directory that this object created."""
        padded_blocks = chain(filter(None, blocks), [bytes(tarfile.BLOCKSIZE)])
        stream = cast(IO[bytes], SimpleNamespace(read=lambda _: next(padded_blocks, b"")))
        with tarfile.open(fileobj=stream, mode="r|", stream=True) as archive:  # type: ignore[call-overload]
            for member in iter(archive.next, None):
                self._extract_member(archive, member, member.name.removeprefix(prefix))

    def _extract_member(self, archive: tarfile.TarFile, member: tarfile.TarInfo, name: str) -> None:
        path = self.cache.directory / name
        is_new_entry = (
            is_safe_relative_path(name)
            and posixpath.dirname(name) in self._unpacked_directories
            and not os.path.lexists(path)
        )
        if not is_new_entry or (member.issym() and not self._is_link_allowed(name, member.linkname)):
            raise _create_corruption_error(f"{member.name!r} leads outside its directory")
        if member.isdir():
            path.mkdir(parents=True)
            self._unpacked_directories.add(name)
            return
        if member.issym():
            path.symlink_to(member.linkname)
            return
        is_regular_file = member.type == tarfile.REGTYPE and not member.sparse
        content = archive.extractfile(member) if is_regular_file else None
        if not content:
            raise _create_corruption_error(f"{member.name!r} is not a regular file, directory or link")
        mode = 0o777 if member.mode & stat.S_IXUSR else 0o666
        with os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as output:
            output.writelines(iter(lambda: content.read(BLOCK_SIZE), b""))
        os.utime(path, (member.mtime, member.mtime))  # Compilers use it to decide what to rebuild.

    def _iter_members(self, include: Callable[[str], bool]) -> Iterator[_Member]:
        for root in self._roots:
            root_path = self.cache.directory / root
            if not root_path.is_dir():
                continue
            for parent, directory_names, file_names, descriptor in os.fwalk(root_path, onerror=_raise_unless_missing):
                directory_names.sort()
                for name in sorted((*directory_names, *file_names)):
                    relative_path = Path(parent, name).relative_to(self.cache.directory)
                    if include(str(relative_path)):
                        with suppress_and_log(FileNotFoundError):
                            yield from self._read_member(relative_path, descriptor)

    def _read_member(self, path: Path, parent_descriptor: int) -> Iterator[_Member]:
        """Yield at most one member. A file stays open until the caller resumes the iterator."""
        member = tarfile.TarInfo(str(path))
        mode = os.stat(path.name, dir_fd=parent_descriptor, follow_symlinks=False).st_mode
        if stat.S_ISDIR(mode):
            member.type = tarfile.DIRTYPE
            member.mode = 0o755
            yield member, ()
        elif stat.S_ISLNK(mode):
            member.type = tarfile.SYMTYPE
            member.linkname = os.readlink(path.name, dir_fd=parent_descriptor)
            if self._is_link_allowed(str(path), member.linkname):
                yield member, ()
            else:
                self.skipped_links.add(str(path))
        elif stat.S_ISREG(mode):
            flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
            with os.fdopen(os.open(path.name, flags, dir_fd=parent_descriptor), "rb") as file:
                status = os.fstat(file.fileno())
                member.size = status.st_size
                member.mtime = min(max(int(status.st_mtime), 0), MAX_MTIME)
                member.mode = 0o755 if mode & stat.S_IXUSR else 0o644
                yield member, iter(lambda: file.read(min(BLOCK_SIZE, member.size - file.tell())), b"")
                if file.tell() != member.size:
                    raise ConflictError(f"{path} changed while it was read", STOP_SERVER_FIX)

    def _is_link_allowed(self, name: str, target: str) -> bool:
        if not target or "\0" in target:
            return False
        resolved_target = PurePosixPath(posixpath.normpath(posixpath.join(posixpath.dirname(name), target)))
        if target.startswith("/"):
            allowed_roots = list(self._absolute_link_roots)
        else:
            allowed_roots = [root for root in self._roots if name.startswith(f"{root}/")]
        return any(resolved_target.is_relative_to(root) for root in allowed_roots)


def is_tensor(version: PackageVersion, name: str) -> bool:
    """Return whether `name`, a path relative to a cache's directory, contains converted weights."""
    root, _, relative_path = name.partition("/")
    container_path = PurePosixPath(CACHE_MOUNT_POINTS[root], relative_path)
    return root != "cache" or any(map(container_path.is_relative_to, version.manifest.extensions.tensors))


def _create_corruption_error(reason: str) -> IntegrityError:
    return IntegrityError(f"The compile cache is corrupt: {reason}", "Nothing was installed. Export the cache again.")


def _raise_unless_missing(error: OSError) -> None:
    if not isinstance(error, FileNotFoundError):
        raise error

"""Lists the code files and the dependencies of a package on the Hub, in a registry or in a directory."""

import re
import tarfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO

from ttmodel.errors import RemoteFileNotFoundError, suppress_and_log
from ttmodel.events import ignore_event
from ttmodel.manifest.version import SourceDigests
from ttmodel.remotes.hub import HubSource
from ttmodel.transfer.checksums import BLOCK_SIZE, create_hash
from ttmodel.transfer.local import LocalSource
from ttmodel.transfer.protocols import Source
from ttmodel.transfer.transfer import Transfer
from ttmodel.utils.formatting import decode_text, shorten_digest
from ttmodel.validation.json_parser import MAX_BYTES
lazy from ttmodel.remotes.registry import RegistrySource

CODE_DIRECTORY = "code"
LOCK_FILE = "requirements.lock"
MAX_FILES = 20_000
MAX_UNPACKED_BYTES = 256_000_000
MAX_PACKED_BYTES = 32_000_000
"""A registry has the code as one archive, which must be downloaded to be listed. Larger code is not listed."""
_REQUIREMENT = re.compile(r"^([A-Za-z0-9][\w.-]*)(?:\[[^\]\n]*\])?[ \t]*(?:===?|@)[ \t]*([^\s;\\]+)", re.MULTILINE)

_ChecksumsByPath = dict[str, tuple[str, ...]]


def read_source_digests(source: Source) -> SourceDigests:
    """Return the checksums of the package's code files, and the versions of its dependencies."""
    code = _read_code_checksums(source)
    return SourceDigests(code if 0 < len(code) <= MAX_FILES else None, _read_dependencies(source))


def _read_dependencies(source: Source) -> dict[str, str] | None:
    with suppress_and_log(RemoteFileNotFoundError, UnicodeError):
        data = source.read(LOCK_FILE)
        if len(data) <= MAX_BYTES:
            return {re.sub(r"[-_.]+", "-", name).lower(): pin for name, pin in _REQUIREMENT.findall(decode_text(data))}
    return None


def _read_code_checksums(source: Source) -> _ChecksumsByPath:
    if isinstance(source, HubSource):
        files = (file for file in source.hub.iter_files(source.commit) if file.path.startswith(f"{CODE_DIRECTORY}/"))
        return {file.path.removeprefix(f"{CODE_DIRECTORY}/"): (shorten_digest(file.digest),) for file in files}
    if isinstance(source, LocalSource):
        return dict(_hash_directory(source.directory / CODE_DIRECTORY)) if source.directory else {}
    code_archive = source.files.get(CODE_DIRECTORY) if isinstance(source, RegistrySource) else None
    if code_archive and code_archive.size <= MAX_PACKED_BYTES:
        with TemporaryFile() as temp_file, suppress_and_log(tarfile.TarError, zlib.error, EOFError):
            temp_file.writelines(Transfer(code_archive, source, ignore_event).iter_blocks())
            temp_file.seek(0)
            return _hash_archive(temp_file)
    return {}


def _hash_directory(directory: Path) -> Iterator[tuple[str, tuple[str, ...]]]:
    for path in sorted(filter(Path.is_file, directory.rglob("*"))):
        with path.open("rb") as file:
            yield path.relative_to(directory).as_posix(), _compute_checksums(file, path.stat().st_size)


def _hash_archive(code_archive: IO[bytes]) -> _ChecksumsByPath:
    code: _ChecksumsByPath = {}
    with tarfile.open(fileobj=code_archive, mode="r|gz") as archive:
        for member in archive:
            if member.offset_data + member.size > MAX_UNPACKED_BYTES or len(code) > MAX_FILES:
                return {}
            file = archive.extractfile(member) if member.isfile() else None
            if file:
                code[member.name.removeprefix(f"{CODE_DIRECTORY}/")] = _compute_checksums(file, member.size)
    return code


def _compute_checksums(file: IO[bytes], size: int) -> tuple[str, ...]:
    """Return all checksums by which the Hub may list a file: Git's for a small one, and sha256 for a large one."""
    hashes = [create_hash(algorithm, size) for algorithm in ("git-sha1", "sha256", "git-sha256")]
    while block := file.read(BLOCK_SIZE):
        for hasher in hashes:
            hasher.update(block)
    return tuple(shorten_digest(hasher.hexdigest()) for hasher in hashes)

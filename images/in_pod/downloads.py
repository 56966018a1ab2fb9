"""Resumable, verified downloads."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import IO, NamedTuple

from filesystem import get_file_size
from http_client import RETRY_DELAYS, call_with_retries, open_url
from reporting import HelperError, log_message

CHUNK_SIZE = 1 << 20
MAX_RANGE_SIZE = 256 << 20
"""The Hub's CDN rejects a request for all of a very large file."""


class RemoteFile(NamedTuple):
    """The expected size and digest of a file, and the URLs to try in order."""

    size: int
    digest: str
    urls: list[str]


def download_file(file: RemoteFile, partial_path: Path, retry_delays: Sequence[int] = RETRY_DELAYS) -> None:
    """Complete `partial_path` from the first URL that has `file`."""
    for url in file.urls:
        try:
            log_message(f"fetching {url} ({file.size:,} bytes)")
            action = partial(resume_download, file, url, partial_path)
            call_with_retries(action, url, lambda: get_file_size(partial_path), retry_delays)
            return
        except HelperError as error:
            if url == file.urls[-1]:
                raise
            log_message(str(error))


def resume_download(file: RemoteFile, url: str, partial_path: Path) -> None:
    with partial_path.open("ab") as output:
        while output.tell() < file.size:
            append_next_range(file, url, output)
        output.flush()
        os.fsync(output.fileno())
    if not has_expected_content(partial_path, file):
        partial_path.unlink()
        raise ConnectionError("the downloaded file does not match its checksum")


def append_next_range(file: RemoteFile, url: str, output: IO[bytes]) -> None:
    end_offset = min(output.tell() + MAX_RANGE_SIZE, file.size)
    with open_url(url, {"Range": f"bytes={output.tell()}-{end_offset - 1}"}) as response:
        if response.status != 206:  # The server ignores Range, and sends the whole file.
            output.truncate(0)
            output.seek(0)
            end_offset = file.size
        while output.tell() < end_offset:
            chunk = response.read(min(CHUNK_SIZE, end_offset - output.tell()))
            if not chunk:
                raise ConnectionError("the transfer was interrupted")
            output.write(chunk)


def has_expected_content(path: Path, file: RemoteFile) -> bool:
    if get_file_size(path) != file.size:
        return False
    algorithm, _, expected_hex = file.digest.partition(":")
    hasher = hashlib.sha1() if algorithm == "git-sha1" else hashlib.sha256()
    if algorithm.startswith("git-"):
        hasher.update(b"blob %d\0" % file.size)
    with path.open("rb") as source:
        for chunk in iter(partial(source.read, CHUNK_SIZE), b""):
            hasher.update(chunk)
    return hasher.hexdigest() == expected_hex

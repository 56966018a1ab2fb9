"""Uploads blobs to a registry."""

from collections.abc import Callable, Iterator
from functools import partial

import httpx2

from ttmodel.errors import UploadError
from ttmodel.events import MessageEvent
from ttmodel.manifest.file import BYTES_TYPE, File
from ttmodel.manifest.published_cache import CACHES_PREFIX
from ttmodel.remotes.repository import Repository, RequestTooLargeError
from ttmodel.utils.formatting import format_size

MAX_CHUNK_SIZE = 32 << 20
MIN_CHUNK_SIZE = 64 << 10
GHCR_MAX_LAYER_SIZE = 10**10


class Uploader:
    """Streams each blob in one request, because not every registry accepts chunks.

    If a proxy rejects a request as too large, the blob is sent in chunks, which shrink until they are accepted.
    """

    def __init__(self, repository: Repository) -> None:
        self._repository = repository
        self._label = f"The push to {repository.name}"
        self._chunk_size: int | None = None

    def warn_if_too_large(self, file: File) -> None:
        """Report a warning if the registry may reject `file` because of its size."""
        is_ghcr = self._repository.host == "ghcr.io"
        if file.size > GHCR_MAX_LAYER_SIZE and (is_ghcr or file.is_weights or file.path.startswith(CACHES_PREFIX)):
            limit = (
                "ghcr.io accepts at most 10 GB and 10 minutes" if is_ghcr else "Some registries accept at most 10 GB"
            )
            warning = f"{limit} for a layer, but {file.label} has {format_size(file.size)}"
            self._repository.http.report(MessageEvent(warning, warning=True))

    def upload(self, file: File, iter_blocks: Callable[[], Iterator[bytes]]) -> None:
        """Upload `file`. Each attempt calls `iter_blocks` for its content."""
        while True:
            try:
                return self._repository.http.run_with_retries(
                    self._label, partial(self._upload_once, file, iter_blocks)
                )
            except RequestTooLargeError as error:
                rejected_size = min(file.size, self._chunk_size or 2 * MAX_CHUNK_SIZE)
                if rejected_size <= MIN_CHUNK_SIZE:
                    raise UploadError(error.cause, "Ask the registry's operator to allow larger requests.") from None
                self._chunk_size = max(rejected_size // 2, MIN_CHUNK_SIZE)

    def _upload_once(self, file: File, iter_blocks: Callable[[], Iterator[bytes]]) -> None:
        repository = self._repository
        position = 0
        location = _get_upload_url(repository.write("POST", f"{repository.api_url}/blobs/uploads/", b"", 0, BYTES_TYPE))
        if not self._chunk_size or file.size <= self._chunk_size:
            repository.write("PUT", _append_digest(location, file), iter_blocks, file.size, BYTES_TYPE)
            return
        for chunk in _split_into_chunks(iter_blocks(), self._chunk_size):
            range_header = {"Content-Range": f"{position}-{position + len(chunk) - 1}"}
            send = partial(repository.write, "PATCH", location, chunk, len(chunk), BYTES_TYPE, range_header)
            location = _get_upload_url(repository.http.run_with_retries(self._label, send))
            position += len(chunk)
        repository.write("PUT", _append_digest(location, file), b"", 0, BYTES_TYPE)


def _get_upload_url(response: httpx2.Response) -> str:
    try:
        return str(response.url.join(response.headers.get("Location", "")))
    except httpx2.InvalidURL as error:
        raise UploadError(f"{response.url.host} sent an invalid address for the upload", "Ask its operator.") from error


def _append_digest(location: str, file: File) -> str:
    """Append the digest to `location`. The registry's query may be signed, so it is kept exactly as it is."""
    return f"{location}{'&' if '?' in location else '?'}digest={file.strong_digest}"


def _split_into_chunks(stream: Iterator[bytes], chunk_size: int) -> Iterator[bytes]:
    pending = bytearray()
    for block in stream:
        pending += block
        while len(pending) >= chunk_size:
            yield bytes(pending[:chunk_size])
            del pending[:chunk_size]
    if pending:
        yield bytes(pending)

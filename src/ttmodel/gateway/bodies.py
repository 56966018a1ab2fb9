"""Reads request bodies into a bounded amount of memory."""

import asyncio
import logging
import time
import zlib
from collections import deque
from collections.abc import AsyncIterator

from aiohttp import HttpVersion11, web
from aiohttp.http import HttpProcessingError

from ttmodel.gateway.errors import GatewayHttpError, create_invalid_body_error, create_unavailable_error
from ttmodel.gateway.limits import Limits

_DECOMPRESSED_CHUNK_BYTES = 256 * 1024
_BUDGET_POLL_SECONDS = 0.02

logger = logging.getLogger(__name__)


class MemoryBudget:
    """The memory that large request bodies share. It is allocated in order of arrival."""

    def __init__(self, limits: Limits) -> None:
        self._free_bytes = limits.memory_budget_bytes
        self._timeout = limits.memory_wait_seconds
        self._queue: deque[object] = deque()

    async def acquire(self, size: int) -> None:
        """Wait until `size` bytes are free, and reserve them. Raises a 503 error on timeout."""
        ticket = object()
        deadline = time.monotonic() + self._timeout
        self._queue.append(ticket)
        try:
            while self._queue[0] is not ticket or size > self._free_bytes:
                if time.monotonic() > deadline:
                    logger.warning(
                        "A large request was rejected, because other large requests fill the memory for them."
                    )
                    raise create_unavailable_error("The gateway is busy with other large requests. Try again later.")
                await asyncio.sleep(_BUDGET_POLL_SECONDS)
            self._free_bytes -= size
        finally:
            self._queue.remove(ticket)

    def release(self, size: int) -> None:
        """Return `size` reserved bytes to the budget."""
        self._free_bytes += size


class RequestBody:
    """The decompressed body of one request. Its memory stays reserved until `discard` is called."""

    def __init__(self, budget: MemoryBudget, limits: Limits) -> None:
        self.data = bytearray()
        self._budget = budget
        self._limits = limits
        self._reserved_bytes = 0

    async def read(self, request: web.BaseRequest) -> None:
        """Read and decompress the body of `request` into `data`."""
        max_size = request.content_length or self._limits.body_bytes
        self._check_size(max_size)
        chunks = self._receive_chunks(request)
        encoding = request.headers.get("Content-Encoding", "").lower()
        if encoding in ("gzip", "x-gzip", "deflate"):
            chunks = _decompress_chunks(chunks)
            max_size = self._limits.body_bytes
        elif encoding not in ("", "identity"):
            raise create_invalid_body_error("The body must be uncompressed, or compressed with gzip or deflate.")
        _send_100_continue(request)
        async for chunk in chunks:
            size = len(self.data) + len(chunk)
            self._check_size(size)
            if size > self._limits.small_body_bytes and not self._reserved_bytes:
                # The whole body is reserved at once, so that partially read bodies cannot deadlock.
                await self._budget.acquire(max_size)
                self._reserved_bytes = max_size
            self.data += chunk
        self._shrink_reservation(min(self._reserved_bytes, len(self.data)))

    def discard(self) -> None:
        """Clear `data`, and release its reservation."""
        self.data.clear()
        self._shrink_reservation(0)

    def _shrink_reservation(self, size: int) -> None:
        self._budget.release(self._reserved_bytes - size)
        self._reserved_bytes = size

    def _check_size(self, size: int) -> None:
        if size > self._limits.body_bytes:
            raise GatewayHttpError(
                413, "request_too_large", f"The body is larger than {self._limits.body_bytes:,} bytes."
            )

    async def _receive_chunks(self, request: web.BaseRequest) -> AsyncIterator[bytes]:
        loop = asyncio.get_running_loop()
        content = request.content
        received_bytes = 0
        deadline = loop.time() + self._limits.upload_seconds
        while not content.at_eof():
            read_deadline = min(deadline, loop.time() + self._limits.read_timeout_seconds)
            try:
                async with asyncio.timeout_at(read_deadline):
                    chunk = await content.readany()
            except TimeoutError:
                raise GatewayHttpError(408, "request_timeout", "The body took too long to arrive.") from None
            except web.RequestPayloadError, HttpProcessingError:
                raise create_invalid_body_error("The body is not framed as its headers say.") from None
            received_bytes += len(chunk)
            self._check_size(received_bytes)
            yield chunk


def _send_100_continue(request: web.BaseRequest) -> None:
    """Send `100 Continue` if the client waits for it, as curl does before a large body."""
    is_waiting = request.headers.get("Expect", "").lower() == "100-continue" and request.version == HttpVersion11
    if is_waiting and request.transport:
        request.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")


async def _decompress_chunks(compressed_chunks: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    """Decompress `compressed_chunks` in small steps, because a few kilobytes can expand beyond the size limit."""
    decompressor = zlib.decompressobj(zlib.MAX_WBITS | 32)  # This accepts a gzip or a zlib header.
    corrupt_message = "The compressed body is corrupt."
    async for chunk in compressed_chunks:
        try:
            while output := decompressor.decompress(chunk, _DECOMPRESSED_CHUNK_BYTES):
                yield output
                chunk = decompressor.unconsumed_tail
                await asyncio.sleep(0)
        except zlib.error:
            raise create_invalid_body_error(corrupt_message) from None
        if decompressor.unused_data:
            raise create_invalid_body_error(corrupt_message)
    if not decompressor.eof:
        raise create_invalid_body_error(corrupt_message)

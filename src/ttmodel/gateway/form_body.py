"""Locates `model` in a multipart body. Multipart libraries report no offsets, so this module splits the parts."""

from collections.abc import AsyncIterator
from email.message import Message
from email.parser import BytesHeaderParser

from ttmodel.gateway.errors import create_invalid_body_error
from ttmodel.gateway.yield_timer import YieldTimer

MAX_PARTS = 1000
_MAX_HEADER_BYTES = 8192
_MALFORMED_MESSAGE = "The body is not a valid multipart form."


async def iter_form_model_spans(data: bytearray, content_type: str, timer: YieldTimer) -> AsyncIterator[slice]:
    """Yield the span of the content of each part named `model`."""
    delimiter = b"\r\n--" + _parse_boundary(content_type)
    if data.startswith(delimiter[2:]):  # The first delimiter needs no line break before it.
        start = len(delimiter) - 2
    else:
        start = _find_separator(data, delimiter, 0) + len(delimiter)
    part_count = 0
    while not data.startswith(b"--", start):
        part_count += 1
        if part_count > MAX_PARTS:
            raise create_invalid_body_error(f"The form has more than {MAX_PARTS} parts.")
        end = _find_separator(data, delimiter, start)
        blank_line = _find_separator(data, b"\r\n\r\n", start, min(end + 2, start + _MAX_HEADER_BYTES))
        padding, _, headers = data[start:blank_line].partition(b"\r\n")
        if padding.strip(b" \t"):
            raise create_invalid_body_error(_MALFORMED_MESSAGE)
        if BytesHeaderParser().parsebytes(headers).get_param("name", header="Content-Disposition") == "model":
            yield slice(min(blank_line + 4, end), end)
        start = end + len(delimiter)
        await timer.pause_if_due()


def _parse_boundary(content_type: str) -> bytes:
    message = Message()
    message["Content-Type"] = content_type
    boundary = message.get_param("boundary")
    if not (boundary and isinstance(boundary, str) and boundary.isascii()):
        raise create_invalid_body_error("The `Content-Type` of a multipart body must give its boundary.")
    return boundary.encode()


def _find_separator(data: bytearray, separator: bytes, start: int, end: int | None = None) -> int:
    position = data.find(separator, start, end)
    if position < 0:
        raise create_invalid_body_error(_MALFORMED_MESSAGE)
    return position

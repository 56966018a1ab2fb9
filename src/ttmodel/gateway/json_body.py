"""Locates `model` in a JSON body.

A JSON parser reports no offsets. For a large body it would also block every stream for seconds, and could need thirty
times the body's size. So only a small body is parsed, and the server validates the values in a large one.
"""

import json
import re
from array import array
from collections.abc import AsyncIterator, Iterator
from itertools import accumulate

from ttmodel.gateway.errors import create_invalid_body_error
from ttmodel.gateway.yield_timer import YieldTimer

MAX_DEPTH = 256
_MAX_PARSED_BYTES = 1_000_000
_WINDOW_BYTES = 16 * 1024
_NOT_AN_OBJECT = "The body is not a valid JSON object."

_OPENING = re.compile(rb"(?:\xef\xbb\xbf)?[ \t\r\n]*\{")
_SPACE = re.compile(rb"[ \t\r\n]*")
_STRING_OR_BRACKET = re.compile(rb'["\[\]{}]')
_MODEL_KEY = re.compile(
    rb'"(?:m|\\u006[dD])(?:o|\\u006[fF])(?:d|\\u0064)(?:e|\\u0065)(?:l|\\u006[cC])"[ \t\r\n]*:[ \t\r\n]*'
)
_DEPTH_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")  # As signed bytes, these are 1 and -1.
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[{]}"))
_SHORT_STRING = re.compile(rb'"(?:[^"\\]|\\.){0,4096}"')


async def iter_json_model_spans(data: bytearray, timer: YieldTimer) -> AsyncIterator[slice]:
    """Yield the span of the value of each top-level `model`, including its quotes."""
    async for position in _iter_top_level_strings(data, timer):
        key = _MODEL_KEY.match(data, position)
        if key:
            value = _SHORT_STRING.match(data, key.end())
            if not value:
                raise create_invalid_body_error("`model` must be a string that names a model.")
            yield slice(*value.span())
    if len(data) <= _MAX_PARSED_BYTES:
        try:
            json.loads(data, parse_int=len, parse_float=len)  # The numbers are not needed, and can be slow to convert.
        except ValueError:
            raise create_invalid_body_error(_NOT_AN_OBJECT) from None


async def _iter_top_level_strings(data: bytearray, timer: YieldTimer) -> AsyncIterator[int]:
    """Yield the offset of each string that is a direct key or value of the outer object."""
    opening = _OPENING.match(data)
    if not opening:
        raise create_invalid_body_error(_NOT_AN_OBJECT)
    scanner = _Scanner()
    start = opening.end()
    while start < len(data):
        window = _mask_escapes(data[start : start + _WINDOW_BYTES])
        if not scanner.skip_nested_window(window):
            for offset in scanner.scan_window(window):
                yield start + offset
        if scanner.depth == 0:
            end = start + scanner.position
            if not data.startswith(b"}", end - 1) or not _SPACE.fullmatch(data, end):
                raise create_invalid_body_error(_NOT_AN_OBJECT)
            return
        start += len(window)
        if window.endswith(b"\\"):  # It escapes the first byte of the next window.
            start += 1
        await timer.pause_if_due()
    raise create_invalid_body_error(_NOT_AN_OBJECT)


class _Scanner:
    """Tracks the nesting depth across consecutive windows of a JSON object, starting after its opening brace."""

    def __init__(self) -> None:
        self.depth = 1
        self.in_string = False
        self.position = 0
        """The offset in the last scanned window at which scanning stopped."""

    def skip_nested_window(self, window: bytearray) -> bool:
        """Consume `window` and return True if it stays within a nested value. This runs no Python code per token."""
        if self.depth == 1:
            return False
        segments = bytes(window).split(b'"')
        unquoted = b"".join(segments[self.in_string :: 2])
        steps = array("b", unquoted.translate(_DEPTH_STEPS, _NOT_BRACKETS))
        depths = list(accumulate(steps, initial=self.depth))
        if min(depths) <= 1 or max(depths) > MAX_DEPTH:
            return False
        self.depth = depths[-1]
        self.in_string ^= len(segments) % 2 == 0
        return True

    def scan_window(self, window: bytearray) -> Iterator[int]:
        """Yield the offset of each top-level string in `window`, up to the bracket that closes the outer object."""
        # Local variables keep the loop fast.
        depth = self.depth
        in_string = self.in_string
        position = 0
        while depth:
            if in_string:
                position = window.find(b'"', position) + 1
                if not position:
                    break
                in_string = False
            token = _STRING_OR_BRACKET.search(window, position)
            if not token:
                break
            position = token.end()
            if token[0] == b'"':
                in_string = True
                if depth == 1:
                    yield position - 1
            elif token[0] in b"[{":
                depth += 1
                if depth > MAX_DEPTH:
                    raise create_invalid_body_error(f"The body is nested more than {MAX_DEPTH} levels deep.")
            else:
                depth -= 1
        self.depth = depth
        self.in_string = in_string
        self.position = position


def _mask_escapes(window: bytearray) -> bytearray:
    """Return a window of the same length, in which every quote starts or ends a string."""
    if b"\\" not in window:
        return window
    return window.replace(b"\\\\", b"__").replace(b'\\"', b"__")

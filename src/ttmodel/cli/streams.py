"""Standard streams that may be closed, full or hung up without crashing a command."""

import io
import os
import select
import sys
from typing import Any

from ttmodel.errors import StorageError


class _MessageStream(io.FileIO):
    """Ignores write errors, so that a pull, a startup or a clean-up continues without a reader of its progress."""

    _is_broken = False

    def write(self, data: Any, /) -> int:
        if not self._is_broken:
            try:
                while (written := super().write(data)) is None:  # The parent made the stream non-blocking.
                    select.select([], [self], [])
                return written
            except OSError as error:
                self._is_broken = True
                self.handle_error(error)
        return len(data)

    def handle_error(self, error: OSError) -> None:
        """Later writes are dropped, or Python would try them again at its exit and end with the code 120."""


class _ResultStream(_MessageStream):
    """Fails the command if its result is lost. A closed pipe, as `head` leaves it, needs no message."""

    def handle_error(self, error: OSError) -> None:
        if isinstance(error, BrokenPipeError):
            raise error
        raise StorageError(
            f"The result could not be written to standard output: {error.strerror}",
            "Free some space there, or redirect the output to a file on another disk.",
        ) from error


def install_streams() -> None:
    """Replace the standard streams.

    A service manager or `<&-` may start the program with a closed stream, which Python then sets to None.
    """
    if sys.stdin is None:
        sys.stdin = os.fdopen(os.open(os.devnull, os.O_RDWR))
    sys.stdout = _wrap_stream(sys.stdout, _ResultStream)
    sys.stderr = _wrap_stream(sys.stderr, _MessageStream)


def _wrap_stream(stream: Any, raw_type: type[_MessageStream]) -> io.TextIOWrapper:
    raw = raw_type(stream.fileno() if stream else os.open(os.devnull, os.O_RDWR), "w", closefd=False)
    is_line_buffered = bool(stream and (stream.line_buffering or stream.write_through))
    encoding = stream.encoding if stream else "utf-8"
    return io.TextIOWrapper(io.BufferedWriter(raw), encoding, "backslashreplace", line_buffering=is_line_buffered)

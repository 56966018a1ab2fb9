"""Reads a container's output as lines of text, in a fixed amount of memory."""

from collections.abc import Iterator
from typing import Literal

from ttmodel.engine.client import ContainerEngine
from ttmodel.errors import suppress_and_log

MAX_LINE_BYTES = 1 << 16


class LogStream:
    """The lines of a container's log between the Unix times `since` and `until`, of which 0 means no limit."""

    def __init__(
        self,
        engine: ContainerEngine,
        container: str,
        follow: bool,
        since: float = 0,
        until: float = 0,
        tail: int | None = None,
    ) -> None:
        self._engine = engine
        self._is_closed = False
        with engine.translate_errors("read the container's log"):
            lines: Literal["all"] | int = "all" if tail is None else tail
            self._stream = engine.api.logs(
                container, stream=True, follow=follow, since=max(since, 0) or None, until=until or None, tail=lines
            )

    def __iter__(self) -> Iterator[str]:
        pending = b""
        with self._engine.translate_errors("read the container's log"):
            for frame in self._iter_frames():
                *lines, pending = (pending + frame).split(b"\n")
                if len(pending) > MAX_LINE_BYTES:
                    lines.append(pending)
                    pending = b""
                yield from map(_decode_line, lines)
        if pending:
            yield _decode_line(pending)

    def close(self) -> None:
        """End the iteration. Any thread may call this."""
        self._is_closed = True
        with suppress_and_log(Exception):
            self._stream.close()

    def _iter_frames(self) -> Iterator[bytes]:
        try:
            yield from self._stream
        except Exception:
            if not self._is_closed:
                raise


def _decode_line(line: bytes) -> str:
    return line.decode(errors="replace").rstrip("\r")

"""Removes escape sequences from text that arrives in pieces."""

import re

from ttmodel.cli.output import strip_escapes

# These lengths are bounded, so that a sequence which never ends does not hold back the rest of a reply.
_UNFINISHED = re.compile(r"\x1b(\[[0-?]{0,64}[ -/]{0,4}|\][^\x07\x1b\n]{0,512}\x1b?)?\Z")


class EscapeFilter:
    """Removes every control character but tabs and line feeds, wherever the text is split."""

    def __init__(self) -> None:
        self._buffer = ""

    def feed(self, piece: str) -> str:
        """Return the text up to an unfinished sequence, which is buffered for the next call."""
        text = self._buffer + piece.replace("\r", "")
        unfinished = _UNFINISHED.search(text)
        end = unfinished.start() if unfinished else len(text)
        self._buffer = text[end:]
        return strip_escapes(text[:end])

    def finish(self) -> str:
        """Return the rest of the text."""
        text = self._buffer
        self._buffer = ""
        return strip_escapes(text)

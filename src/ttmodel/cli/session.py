"""Connects a client's events, and the log records of --verbose, to the progress display that suits stderr."""

import logging
import re
from collections.abc import Iterator
from contextlib import closing, contextmanager

from ttmodel.cli.output import style
from ttmodel.cli.progress.plain import PlainDisplay
from ttmodel.events import LogEvent
lazy from ttmodel.cli.progress.live import LiveDisplay
lazy from ttmodel.cli.progress.ndjson import NdjsonDisplay
lazy from ttmodel.client import Client

# A URL's user and password, a query, and a token in a header. Some libraries quote only the path and the query.
_SECRETS = re.compile(r"(?<=://)[^/\s]*@|(?<=\S)\?\S+|(?<=Bearer) \S+")


class _LogHandler(logging.Handler):
    display: PlainDisplay | None = None
    """The display of the open session."""

    def emit(self, record: logging.LogRecord) -> None:
        text = f"{record.levelname.lower()}: {_SECRETS.sub('', self.format(record))}"
        (self.display or _create_display()).report(LogEvent(text))


_handler = _LogHandler()


def show_log_records() -> None:
    logger = logging.getLogger("ttmodel")
    logger.setLevel(logging.DEBUG)
    logger.addHandler(_handler)
    logger.propagate = False  # Another library's handler would not remove the secrets.


@contextmanager
def open_client() -> Iterator[Client]:
    """Yield a client whose events are displayed on stderr. Print results after the block ends."""
    with closing(_create_display()) as display:
        _handler.display = display
        try:
            client = Client(on_event=display.report)
            with client.services.storage.translate_os_errors():
                yield client
        finally:
            _handler.display = None


def _create_display() -> PlainDisplay:
    if style.is_ndjson:
        return NdjsonDisplay()
    if style.is_terminal and not style.settings.get("TT_MODEL_NO_PIN"):
        return LiveDisplay()
    return PlainDisplay()

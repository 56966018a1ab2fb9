"""Writes results to stdout and errors to stderr. Text from packages and logs cannot control the terminal."""

import dataclasses
import json
import re
import shutil
import sys
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property

from ttmodel.cli import layout
from ttmodel.errors import Error, suppress_and_log
from ttmodel.settings import Settings

_ESCAPES = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]|\x1b\][^\x07\x1b]*(\x07|\x1b\\)|[\x00-\x08\x0b-\x1f\x7f-\x9f]")
COLORS = {"dim": "2", "red": "1;31", "green": "32", "yellow": "1;33", "cyan": "1;36"}


class OutputStyle:
    """How stderr is written, as the global options and the environment decide."""

    verbose = False
    no_color = False

    @cached_property
    def settings(self) -> Settings:
        return Settings()

    @property
    def is_terminal(self) -> bool:
        return sys.stderr.isatty() and self.settings.get("TERM") != "dumb"

    @property
    def is_colored(self) -> bool:
        return self.is_terminal and not (self.no_color or self.settings.get("NO_COLOR"))

    @property
    def is_ndjson(self) -> bool:
        return self.settings.get("TT_MODEL_PROGRESS") == "ndjson"


style = OutputStyle()


def strip_escapes(text: str) -> str:
    """Remove escape sequences. Of a line that redraws itself, keep only the last state."""
    return _ESCAPES.sub("", "\n".join(line.rstrip("\r").rpartition("\r")[2] for line in text.split("\n")))


def apply_color(text: str, color: str) -> str:
    """Color text that goes to stderr."""
    return f"\x1b[{COLORS[color]}m{text}\x1b[0m" if style.is_colored and text else text


def print_lines(*lines: str) -> None:
    """Print `lines` to stdout without wrapping them."""
    for line in lines:
        print(strip_escapes(line))


def print_json(value: object) -> None:
    """Print `value` as JSON. The fields of a dataclass become its keys."""
    print(json.dumps(value, indent=2, default=dataclasses.asdict))


def print_text(*paragraphs: str) -> None:
    """Print `paragraphs`, wrapped to the terminal."""
    for paragraph in paragraphs:
        print(layout.wrap_text(_format_cell(paragraph), _get_width()))


def print_table(rows: Iterable[Sequence[object]], keys: int = 0) -> None:
    """Print a table whose first row is the heading. A table of figures has `keys` key columns."""
    print(layout.format_table([list(map(_format_cell, row)) for row in rows], _get_width(), keys))


def print_list[Item](
    items: Sequence[Item], as_json: bool, heading: Sequence[str], row: Callable[[Item], Sequence[object]], if_empty: str
) -> None:
    """Print `items` as JSON or as a table, or the message `if_empty`."""
    if as_json:
        print_json(items)
    elif items:
        print_table([heading, *map(row, items)])
    else:
        print_lines(if_empty)


def print_pairs(rows: Iterable[Sequence[object]], indent: str = "", line_end: str = "") -> None:
    """Print names with their values in two columns."""
    print(
        layout.format_pairs(
            [(strip_escapes(str(name)), _format_cell(value)) for name, value in rows], _get_width(), indent, line_end
        )
    )


def print_error(error: Error) -> None:
    """Print the cause, the evidence and the fix of `error` to stderr."""
    with suppress_and_log(Error, OSError):  # This error matters more than the loss of the results before it.
        sys.stdout.flush()
    if style.is_ndjson:
        fields = {"cause": error.cause, "detail": "\n".join(error.evidence), "actions": [error.fix]}
        lines = [json.dumps({"event": "error", "package": None, **fields})]
    else:
        lines = [f"{apply_color('error:', 'red')} {strip_escapes(error.cause)}"]
        lines += [f"  {strip_escapes(line)}" for line in error.evidence]
        lines += [f"{apply_color('hint:', 'cyan')} {strip_escapes(error.fix)}"]
    print(*lines, sep="\n", file=sys.stderr)


def _get_width() -> int:
    """Return the width of stdout. A pipe has no limit, so that each row is one line there."""
    return shutil.get_terminal_size().columns if sys.stdout.isatty() else sys.maxsize


def _format_cell(value: object) -> str:
    return "-" if value is None else " ".join(strip_escapes(str(value)).split())

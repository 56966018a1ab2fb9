"""Fits tables and text to the width of a terminal. No word is ever cut or broken, so that an id can be copied."""

import itertools
import textwrap
from collections.abc import Sequence
from functools import partial

from ttmodel.cards.result_markdown import is_numeric

Rows = Sequence[Sequence[str]]
GAP = "  "
MIN_TEXT_WIDTH = 24
MAX_NAME_COLUMNS = 4


def format_table(rows: Rows, width: int, key_column_count: int = 0) -> str:
    """Return `rows` as a table of at most `width` characters, with the first row as its heading.

    A table of figures has a `key_column_count`. If it is too wide, it becomes several tables that repeat those columns.
    """
    is_numeric_table = key_column_count > 0
    parts = _split_table(rows, width, key_column_count) if is_numeric_table else [rows]
    return "\n\n".join(_fit_table(part, width, aligns_numbers=is_numeric_table) for part in parts)


def format_pairs(rows: Rows, width: int, indent: str = "", line_end: str = "") -> str:
    """Return names with their values. If a value continues on the next line, `line_end` comes before the break."""
    margin = len(indent) + max((len(name) for name, _ in rows), default=0) + len(GAP)
    lines = []
    for name, value in rows:
        text = wrap_text(value, width, f"{indent}{name}".ljust(margin), line_end)
        if _measure_width(text) > width:  # A word is too long to stand beside its name.
            text = f"{indent}{name}\n{wrap_text(value, width, indent + GAP, line_end)}".lstrip("\n")
        lines.append(text)
    return "\n".join(lines)


def wrap_text(text: str, width: int, prefix: str = "", line_end: str = "") -> str:
    """Break `text` at spaces. It starts after `prefix`, and the other lines start in the same column."""
    text_width = max(width - len(prefix) - len(line_end), 1)
    lines = textwrap.wrap(text, text_width, break_long_words=False, break_on_hyphens=False)
    return (prefix + f"{line_end}\n{' ' * len(prefix)}".join(lines)).rstrip()


def _fit_table(rows: Rows, width: int, *, aligns_numbers: bool) -> str:
    """Try plain columns, then a separate line for the first or the last columns, and then a block for each row."""
    format_rows = partial(_format_columns, width=width, aligns_numbers=aligns_numbers)
    lines = format_rows(rows)
    if lines:
        return "\n".join(lines)
    lines = format_rows([["", *row[1:]] for row in rows])
    if lines:
        return "\n".join(f"{wrap_text(row[0], width)}\n{line}" for row, line in zip(rows, lines, strict=True))
    lines = format_rows([row[:-1] for row in rows])
    if lines:
        last_cells = (wrap_text(row[-1], width, GAP) for row in rows)
        return "\n".join(f"{line}\n{cell}".rstrip() for line, cell in zip(lines, last_cells, strict=True))
    name_column_counts = range(1, min(len(rows[0]) - 2, MAX_NAME_COLUMNS + 1))
    for moves_last_column, count in itertools.product((False, True), name_column_counts):
        names = format_rows([row[:count] for row in rows])
        lines = format_rows([["", *row[count : len(row) - moves_last_column]] for row in rows])
        if names and lines:
            texts = (wrap_text(row[-1], width, GAP) if moves_last_column and row[-1] != "-" else "" for row in rows)
            return "\n".join("\n".join(parts).rstrip() for parts in zip(names, lines, texts, strict=True))
    heading, *body = rows
    blocks = ([pair for pair in zip(heading, row, strict=True) if pair[1] not in ("", "-")] for row in body)
    return "\n\n".join(format_pairs(block, width) for block in blocks)


def _format_columns(rows: Rows, width: int, *, aligns_numbers: bool) -> list[str] | None:
    """Return the text of each row, or None if one is wider than `width`. Only the last column is wrapped."""
    columns = [
        _pad_column(column, aligns_right=aligns_numbers and is_numeric(column[1:]))
        for column in zip(*rows, strict=True)
    ]
    lines = []
    for *leading_cells, last_cell in zip(*columns, strict=True):
        prefix = "".join(cell + GAP for cell in leading_cells)
        line = (prefix + last_cell).rstrip()
        if len(line) > width and width - len(prefix) >= MIN_TEXT_WIDTH:
            line = wrap_text(last_cell, width, prefix)
        if _measure_width(line) > width:
            return None
        lines.append(line)
    return lines


def _split_table(rows: Rows, width: int, key_column_count: int) -> list[Rows]:
    column_widths = [max(map(len, column)) + len(GAP) for column in zip(*rows, strict=True)]
    end = key_column_count + 1
    while end < len(column_widths) and sum(column_widths[: end + 1]) <= width + len(GAP):
        end += 1
    first_table = [row[:end] for row in rows]
    if end >= len(column_widths):
        return [first_table]
    remaining_rows = [[*row[:key_column_count], *row[end:]] for row in rows]
    return [first_table, *_split_table(remaining_rows, width, key_column_count)]


def _pad_column(column: Sequence[str], *, aligns_right: bool) -> list[str]:
    width = max(map(len, column))
    return [cell.rjust(width) if aligns_right else cell.ljust(width) for cell in column]


def _measure_width(text: str) -> int:
    return max(map(len, text.split("\n")))

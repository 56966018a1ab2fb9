"""Markdown for results. Text from a server or a manifest is never treated as markup."""

import re
from collections.abc import Sequence

_MARKUP_PATTERN = re.compile(r"[\\`*\[\]|~$#]|(?<![^\W_])_|_(?![^\W_])|(?<=\w):(?=//)|(?<=www)\.|@")


def escape_markdown(text: object) -> str:
    """Return `text` on one line, escaped so that it has no links, images, HTML or emphasis."""
    line = "".join(filter(str.isprintable, " ".join(str(text).split())))
    return _MARKUP_PATTERN.sub(r"\\\g<0>", line).replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")


def render_result_table(rows: Sequence[Sequence[str]]) -> str:
    """Return `rows`, of which the first is the heading, as a table. Numeric columns are right-aligned."""
    heading, *body = rows
    rule = ["--:" if is_numeric(column[1:]) else "---" for column in zip(*rows, strict=True)]
    lines = [map(escape_markdown, heading), rule, *(map(escape_markdown, row) for row in body)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def is_numeric(cells: Sequence[str]) -> bool:
    """Return whether all of `cells` contain only numbers and their punctuation."""
    return all(re.fullmatch(r"[-+\d.,% /]*", cell) for cell in cells)

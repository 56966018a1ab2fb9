"""Renders Markdown with untrusted text, which cannot affect anything outside its cell or section."""

import re
from collections.abc import Iterable, Sequence
from html.parser import HTMLParser

from markdown_it import MarkdownIt
from markdown_it.token import Token

_PARSER = MarkdownIt("commonmark").enable("table")
_CONTROL_PATTERN = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_SENTINEL_HEADING = "<h1>end</h1>\n"
# Elements that stay open until their end tag. The page drops unknown ones, such as `<your-token>`.
_ENCLOSING_TAG_PATTERN = re.compile(
    "a|b|blockquote|center|code|del|details|div|dl|em|figure|h[1-6]|i|iframe|kbd|noscript|ol|plaintext|pre|s|script"
    "|section|select|small|span|strike|strong|style|sub|summary|sup|svg|table|template|textarea|title|u|ul|video|xmp"
)


def format_code(text: str) -> str:
    """Return `text` as a code span on one line, or an empty string if it is blank."""
    text = _collapse_whitespace(text)
    if not text:
        return ""
    ticks = _make_fence(text, 1)
    padding = " " if "`" in text else ""
    return f"{ticks}{padding}{text}{padding}{ticks}"


def format_code_block(text: str, language: str = "") -> str:
    """Return `text` as a fenced code block that `text` cannot close."""
    ticks = _make_fence(text, 3)
    return f"{ticks}{language}\n{text}\n{ticks}"


def sanitize_inline(text: str) -> str:
    """Return `text` on one line, with its HTML escaped. Emphasis, links and code are preserved."""
    text = _collapse_whitespace(text)
    return text.replace("<", "&lt;") if any(map(_has_html, _PARSER.parseInline(text))) else text


def render_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Return a table without its empty columns, or an empty string if all of them are empty."""
    columns = [column for column in zip(header, *rows, strict=True) if any(cell.strip() for cell in column[1:])]
    lines = zip(*((title, "---", *cells) for title, *cells in columns), strict=True)
    return "\n".join(f"| {' | '.join(map(_escape_cell, line))} |" for line in lines)


def sanitize_blocks(text: str) -> str:
    """Return the Markdown `text`, changed only if an unclosed construct would enclose the text that follows it."""
    text = _CONTROL_PATTERN.sub("", re.sub(r"\r\n?", "\n", text)).strip()
    for candidate in (text, _escape_html(text)):
        endings = [""]
        tokens = _PARSER.parse(candidate)
        if tokens and tokens[-1].type == "fence":
            endings.append(f"\n{tokens[-1].markup}")
        for ending in endings:
            if _is_self_contained(candidate + ending):
                return candidate + ending
    return format_code_block(text)


def _collapse_whitespace(text: str) -> str:
    return _CONTROL_PATTERN.sub("", " ".join(text.split()))


def _make_fence(text: str, min_length: int) -> str:
    return "`" * max([min_length, *(len(run) + 1 for run in re.findall("`+", text))])


def _escape_cell(text: str) -> str:
    """Return `text` as a table cell. Each pipe gets an odd number of backslashes, as renderers disagree otherwise."""
    return re.sub(r"(?<!\\)(\\*)\|", r"\1\1\\|", sanitize_inline(text))


def _has_html(token: Token) -> bool:
    return any(candidate.type.startswith("html_") for candidate in (token, *(token.children or ())))


def _escape_html(text: str) -> str:
    lines = text.split("\n")
    for token in _PARSER.parse(text):
        if token.map and _has_html(token):
            start, end = token.map
            lines[start:end] = [line.replace("<", "&lt;") for line in lines[start:end]]
    return "\n".join(lines)


def _is_self_contained(text: str) -> bool:
    """Return whether a heading after `text` is still a heading, both for the Markdown parser and for a browser."""
    page = _PARSER.render(f"{text}\n\n# end")
    tracker = _OpenElementTracker()
    try:
        tracker.feed(page.removesuffix(_SENTINEL_HEADING) + "<tt-end>")
    except AssertionError:  # Older versions of Python raise this for a stray `<![`.
        return False
    return (
        page.endswith(_SENTINEL_HEADING)
        and tracker.last_tag == "tt-end"
        and not tracker.open_tags
        and not tracker.rawdata
    )


class _OpenElementTracker(HTMLParser):
    """Records the HTML elements that have not been closed."""

    def __init__(self) -> None:
        super().__init__()
        self.open_tags: list[str] = []
        self.last_tag = ""

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        self.last_tag = tag
        # A tag without its `>` continues into the next one.
        is_unterminated = not re.fullmatch(r"[\w-]+", tag) or any("<" in name for name, _ in attrs)
        if is_unterminated or _ENCLOSING_TAG_PATTERN.fullmatch(tag):
            self.open_tags.append(tag)

    def handle_startendtag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        self.handle_starttag(tag, attrs)  # To a browser, `<div/>` is `<div>`.

    def handle_endtag(self, tag: str) -> None:
        if self.open_tags[-1:] == [tag]:
            self.open_tags.pop()

"""Decodes text, and formats quantities for display."""

import json
from collections.abc import Iterable


def decode_text(data: bytes) -> str:
    """Decode a file as editors and shells save it: UTF-8 or UTF-16, with or without a byte order mark."""
    return data.decode(json.detect_encoding(data))


def format_size(byte_count: float) -> str:
    """Return `byte_count` in decimal units, such as `1.5 GB`."""
    value = byte_count
    for unit in ("B", "kB", "MB", "GB"):
        if value < 999.5:
            decimals = 0 if unit == "B" or value >= 99.95 else 1
            return f"{value:.{decimals}f} {unit}"
        value /= 1000
    return f"{value:.1f} TB"


def format_duration(seconds: float) -> str:
    """Return `seconds` in at most two units, such as `2m05s`."""
    if seconds < 9.95:
        return f"{seconds:.1f}s"
    minutes, remaining_seconds = divmod(round(seconds), 60)
    if minutes == 0:
        return f"{remaining_seconds}s"
    if minutes < 60:
        return f"{minutes}m{remaining_seconds:02}s"
    hours = minutes // 60
    if hours < 48:
        return f"{hours}h{minutes % 60:02}m"
    return f"{hours // 24}d{hours % 24:02}h"


def format_count(count: int, noun: str) -> str:
    """Return `count` followed by `noun`, in the plural unless `count` is 1."""
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def shorten_digest(digest: str) -> str:
    """Return the first 12 hex digits of a commit or digest."""
    return digest.rpartition(":")[2][:12]


def format_list(items: Iterable[object]) -> str:
    """Return `items` separated by commas."""
    return ", ".join(map(str, items))

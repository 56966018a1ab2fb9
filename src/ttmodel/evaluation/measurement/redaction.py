"""Replaces secrets and machine identifiers with labels. The same value always gets the same label."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

_UUID = r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}"
_BYTE = r"(?:25[0-5]|2[0-4]\d|1?\d?\d)"
PATTERNS = {
    "TOKEN": r"\bhf_[A-Za-z0-9]{20,}|(?<=Bearer )[\w.~+/=-]{8,}|(?<=://)[^/\s:@]+:[^/\s@]+(?=@)",
    "DEVICE": rf"(?i:\b(?:GPU|MIG)-{_UUID}|(?:(?<=uuid[ =:])|(?<=uuid: )){_UUID})",
    # Only private ranges are matched, because a firmware version such as 19.15.0.0 looks like a public address.
    "ADDRESS": rf"(?<![\w.])(?:10\.{_BYTE}|192\.168|172\.(?:1[6-9]|2\d|3[01]))\.{_BYTE}\.{_BYTE}(?!\w|\.\d)",
}
MIN_VALUE_LENGTH = 2


class Redactor:
    """A callable that replaces known values and recognizable secrets with numbered labels."""

    def __init__(self, known: Mapping[str, Iterable[str]]) -> None:
        """`known` maps a kind, such as HOST, to its values. Tokens and device ids are found inside words too."""
        self._labels: dict[str, dict[str, str]] = {kind: {} for kind in (*PATTERNS, *known)}
        groups = []
        for kind, labels in self._labels.items():
            values = [value for value in known.get(kind, ()) if len(value) >= MIN_VALUE_LENGTH]
            for value in values:
                labels.setdefault(value.lower(), f"REDACTED_{kind}_{len(labels) + 1}")
            template = "(?i:{})" if kind in PATTERNS else "(?<![A-Za-z0-9])(?i:{})(?![A-Za-z0-9])"
            alternatives = [template.format(re.escape(value)) for value in sorted(values, key=len, reverse=True)]
            if kind in PATTERNS:
                alternatives.append(PATTERNS[kind])
            if alternatives:
                groups.append(f"(?P<{kind}>{'|'.join(alternatives)})")
        self._pattern = re.compile("|".join(groups))

    def __call__(self, value: Any) -> Any:
        """Redact a string, or every string in a JSON value."""
        if isinstance(value, str):
            return self._pattern.sub(self._get_label, value)
        if isinstance(value, dict):
            return {key: self(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self(item) for item in value]
        return value

    def _get_label(self, match: re.Match[str]) -> str:
        labels = self._labels[str(match.lastgroup)]
        return labels.setdefault(match[0].lower(), f"REDACTED_{match.lastgroup}_{len(labels) + 1}")

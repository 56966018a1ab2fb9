"""Docker's rules for `.dockerignore`. The matcher of the `docker` library ignores case, which Docker does not."""

import posixpath
import re
from dataclasses import dataclass
from fnmatch import fnmatchcase

from ttmodel.errors import InvalidFileError

_TOKEN = re.compile(r"\*\*/?|\\.|\[[^\]]+\]|.")
_WILDCARDS = {"*": "[^/]*", "?": "[^/]", "**": "(.*/)?", "**/": "(.*/)?"}


@dataclass(frozen=True)
class _Rule:
    pattern: str
    expression: re.Pattern[str]
    is_exception: bool


class IgnoreRules:
    """The rules of one `.dockerignore` file, whose content is `text`. Errors name the file as `source`."""

    def __init__(self, text: str, source: str) -> None:
        self._rules = []
        for line_number, line in enumerate(text.splitlines(), 1):
            raw_pattern = line.strip().removeprefix("!").strip()
            if line.startswith("#") or not raw_pattern:
                continue
            pattern = posixpath.normpath(raw_pattern).lstrip("/")
            try:
                self._rules.append(_Rule(pattern, _compile_pattern(pattern), line.strip().startswith("!")))
            except re.error:
                cause = f"{source}:{line_number}: `{raw_pattern}` is not a valid pattern"
                raise InvalidFileError(cause, "Fix its brackets.") from None

    def is_ignored(self, path: str) -> bool:
        """Return whether `path` is ignored. The last rule that matches it or one of its parents decides."""
        last_match = next((rule for rule in reversed(self._rules) if rule.expression.fullmatch(path)), None)
        return last_match is not None and not last_match.is_exception

    def can_include_descendants(self, directory: str) -> bool:
        """Return whether an exception could match a path inside the ignored `directory`."""
        return any(rule.is_exception and _can_match_inside(rule.pattern, directory) for rule in self._rules)


def _compile_pattern(pattern: str) -> re.Pattern[str]:
    parts = [_translate_token(token) for token in _TOKEN.findall(pattern)]
    if pattern.endswith("**"):
        parts[-1] = ".*"
    elif re.fullmatch(r"\*\*[^/*?\[\\][^*?\[\\]*", pattern):  # Docker reads `**.log` as any path with that ending.
        parts[0] = ".*"
    return re.compile("".join(parts) + "(/.*)?", re.DOTALL)


def _translate_token(token: str) -> str:
    if token in _WILDCARDS:
        return _WILDCARDS[token]
    if token.startswith("["):
        return token
    return re.escape(token[-1])


def _can_match_inside(pattern: str, directory: str) -> bool:
    if any(special in pattern for special in ("**", "[", "\\")):
        return True
    return all(map(fnmatchcase, directory.split("/"), pattern.split("/"), strict=False))

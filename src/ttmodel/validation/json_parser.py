"""Parses untrusted JSON within fixed limits, and reads values whose types are unchecked."""

import json
import re
from typing import Any, NoReturn

from ttmodel.errors import InvalidFileError
from ttmodel.utils.formatting import decode_text

MAX_BYTES = 1_000_000
MAX_DEPTH = 64
MAX_FILE_SIZE = 10**13

# Matches a bracket or a whole string, even an unclosed one, so that brackets inside strings are not counted.
_TOKEN = re.compile(r'"(?:[^"\\]|\\.)*"?|[\[\]{}]', re.DOTALL)


def parse_json(data: bytes, source: str, fix: str, megabytes: int = 1) -> Any:
    """Return the JSON document in `data`, or raise an `Error` that names `source` and has the fix `fix`.

    Rejects more than `megabytes` MB, nesting beyond `MAX_DEPTH`, duplicate keys, NaN, Infinity and lone surrogates.
    """
    if len(data) > megabytes * MAX_BYTES:
        raise InvalidFileError(f"{source} is larger than {megabytes} MB", fix)
    try:
        text = decode_text(data)
        if _is_too_deep(text):
            raise InvalidFileError(f"{source} is nested more than {MAX_DEPTH} levels deep", fix)
        document = json.loads(text, object_pairs_hook=_build_unique_object, parse_constant=_reject_constant)
        json.dumps(document, ensure_ascii=False).encode()  # An escaped lone surrogate fails here.
    except json.JSONDecodeError as error:
        position = f"line {error.lineno}, column {error.colno}"
        raise InvalidFileError(
            f"{source} is not valid JSON: {error.msg.removesuffix(' at')} at {position}", fix
        ) from None
    except UnicodeError:
        raise InvalidFileError(f"{source} is not valid UTF-8", fix) from None
    except ValueError as error:
        raise InvalidFileError(f"{source} is not valid JSON: {error}", fix) from None
    return document


def get_nested_value(value: Any, *path: str) -> Any:
    """Return the value at `path` in nested maps, or None if the path does not exist."""
    for key in path:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def get_nested_text(value: Any, *path: str) -> str:
    """Return the stripped string at `path` in nested maps, or an empty string if the value is not a string."""
    nested_value = get_nested_value(value, *path)
    return nested_value.strip() if isinstance(nested_value, str) else ""


def _is_too_deep(text: str) -> bool:
    depth = 0
    for token in _TOKEN.finditer(text):
        if token[0] in ("[", "{"):
            depth += 1
        elif token[0] in ("]", "}"):
            depth -= 1
        if depth > MAX_DEPTH:
            return True
    return False


def _build_unique_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members: dict[str, Any] = {}
    for key, value in pairs:
        if key in members:
            raise ValueError(f"the key {key!r} appears twice")
        members[key] = value
    return members


def _reject_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not a number")

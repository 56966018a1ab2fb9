"""Reads and writes stored JSON records as standard dataclasses, which pydantic validates.

The field names of a record type are its stored keys. The text is handled by `json`, because pydantic's own JSON codec
rejects paths that are not UTF-8.
"""

import json
from dataclasses import asdict
from functools import cache
from pathlib import Path
from typing import Any

lazy from pydantic import TypeAdapter, ValidationError

from ttmodel.errors import IntegrityError, check_format
from ttmodel.utils.filesystem import write_atomically

FORMAT_KEY = "format"


class InvalidRecordError(IntegrityError):
    """A record is not JSON, or does not match its type. A caller that reports it supplies its own cause and fix."""

    def __init__(self, reason: str) -> None:
        super().__init__(f"A stored record is invalid: {reason}", "Run `tt-model doctor`.")


def read_record[Record](path: Path, record_type: type[Record], *, max_format: int | None) -> Record:
    """Decode the file `path` as `record_type`.

    Raises `OSError`, `InvalidRecordError`, or `UnsupportedFormatError` for a format above a `max_format` that is set.
    """
    document = read_json_object(path)
    if max_format is not None:
        check_format(document, max_format, path)
    document.pop(FORMAT_KEY, None)
    return decode_record(document, record_type)


def write_record(path: Path, record: Any, *, format_version: int, indent: int | None = None) -> None:
    """Write the dataclass instance `record` to `path` atomically, with `format_version` as its first key."""
    document = {FORMAT_KEY: format_version, **asdict(record)}
    write_atomically(path, json.dumps(document, indent=indent).encode())


def read_json_object(path: Path) -> dict[str, Any]:
    """Return the JSON object in the file `path`. Raises `OSError` or `InvalidRecordError`."""
    try:
        document = json.loads(path.read_bytes())
    except ValueError as error:
        raise InvalidRecordError(f"{path} is not JSON") from error
    if not isinstance(document, dict):
        raise InvalidRecordError(f"{path} is not a JSON object")
    return document


def decode_record[Record](document: object, record_type: type[Record]) -> Record:
    """Convert parsed JSON to `record_type`, ignoring unknown keys. Raises `InvalidRecordError` if it does not match."""
    try:
        record: Record = _get_type_adapter(record_type).validate_python(document)  # type: ignore[arg-type]
    except ValidationError as error:
        # The text of `error` quotes the input, which may be secret.
        details = error.errors()[0]
        location = ".".join(map(str, (record_type.__name__, *details["loc"])))
        raise InvalidRecordError(f"{location}: {details['msg']}") from None
    return record


@cache
def _get_type_adapter(record_type: type) -> TypeAdapter[Any]:
    return TypeAdapter(record_type)

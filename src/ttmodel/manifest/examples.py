"""The requests with which a package's author shows how to use its server."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ttmodel.validation.schema import matches_definition


@dataclass(frozen=True)
class Example:
    """An example request from `extensions.examples`."""

    name: str
    path: str
    body: Any = None
    """The JSON body of a POST request, or None for a GET request."""
    expect: str | None = None
    """Text that a correct response contains."""

    @property
    def method(self) -> str:
        return "GET" if self.body is None else "POST"

    @property
    def is_chat(self) -> bool:
        return self.body is not None and self.path.partition("?")[0].rstrip("/").endswith("/chat/completions")

    def to_json(self) -> dict[str, Any]:
        entry = {"name": self.name, "path": self.path, "body": self.body, "expect": self.expect}
        return {key: value for key, value in entry.items() if value is not None}


def read_examples(value: object) -> tuple[Example, ...]:
    """Return the valid examples in `value`. Stored manifests from earlier releases may contain invalid ones."""
    if not isinstance(value, list):
        return ()
    return tuple(
        Example(entry["name"], entry["path"], entry.get("body"), entry.get("expect"))
        for entry in value
        if _is_valid_example(entry)
    )


def _is_valid_example(entry: object) -> bool:
    return (
        isinstance(entry, Mapping)
        and isinstance(entry.get("name"), str)
        and is_request_path(entry.get("path"))
        and isinstance(entry.get("expect"), str | None)
    )


def is_request_path(value: object) -> bool:
    """Return whether `value` can follow a server's address in a URL without changing the host."""
    return isinstance(value, str) and matches_definition("request_path", value)

"""Converts a package's examples to requests, and validates their replies."""

import json
from collections.abc import Iterator

from ttmodel.inference.client import InferenceRequest
from ttmodel.inference.replies import Reply
from ttmodel.manifest.examples import Example
from ttmodel.validation import schema

EXAMPLES_FIX = "For another kind of server, add requests under `extensions.examples` in its recipe, and package again."


def build_example_request(example: Example) -> InferenceRequest:
    """Return the request that `example` describes."""
    if example.body is None:
        return InferenceRequest(example.path)
    return InferenceRequest(example.path, json.dumps(example.body).encode())


def find_example_fault(example: Example, reply: Reply) -> tuple[str, str] | None:
    """Return `failed` or `wrong` with a description, or None. A complete 2xx reply of any format is accepted."""
    if reply.document is None or not 200 <= (reply.status or 0) < 300:
        return "failed", reply.error or "no reply came"
    if example.expect and not any(example.expect in text for text in _iter_searchable_texts(reply.document)):
        return "wrong", f"the reply lacks {schema.format_value(example.expect)}"
    return None


def _iter_searchable_texts(document: object) -> Iterator[str]:
    """Yield each common JSON serialization of `document`, and each string in it. Servers differ in formatting."""
    if isinstance(document, str):
        yield document
        try:
            document = json.loads(document)
        except ValueError, RecursionError:
            return
    for separators in ((", ", ": "), (",", ":")):
        yield from (json.dumps(document, separators=separators, ensure_ascii=escaped) for escaped in (False, True))
    pending = [document]
    while pending:
        value = pending.pop()
        if isinstance(value, str):
            yield value
        elif isinstance(value, dict):
            pending += value.values()
        elif isinstance(value, list):
            pending += value

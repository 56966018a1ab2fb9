"""The `model` of a request, which can be replaced without touching another byte of the body."""

import json
from collections.abc import AsyncIterator, Callable

from ttmodel.gateway.errors import create_invalid_body_error
from ttmodel.gateway.form_body import iter_form_model_spans
from ttmodel.gateway.json_body import iter_json_model_spans
from ttmodel.gateway.yield_timer import YieldTimer

MAX_NAME_BYTES = 4096


class ModelField:
    """The location and the requested value of `model` in a request body."""

    def __init__(self, data: bytearray, span: slice, requested: str, encode: Callable[[str], bytes]) -> None:
        self.requested = requested
        self._data = data
        self._span = span
        self._encode = encode
        self._original = bytes(data[span])

    def set(self, name: str) -> None:
        """Write `name` into the body. The requested name is written as the client spelled it."""
        value = self._original if name == self.requested else self._encode(name)
        self._data[self._span] = value
        self._span = slice(self._span.start, self._span.start + len(value))


async def find_model(data: bytearray, content_type: str, timer: YieldTimer) -> ModelField:
    """Return the `model` field of the body `data`.

    Any body but a multipart form is treated as JSON, because `curl -d` does not send the JSON content type.
    """
    is_form = content_type.lower().startswith("multipart/")
    if is_form:
        span = await _get_single_span(iter_form_model_spans(data, content_type, timer))
    else:
        span = await _get_single_span(iter_json_model_spans(data, timer))
    if span.stop - span.start > MAX_NAME_BYTES:
        raise create_invalid_body_error("`model` is too long.")
    try:
        value = data[span].decode()
        name = value if is_form else json.loads(value)
    except ValueError:
        raise create_invalid_body_error("`model` is not valid text.") from None
    return ModelField(data, span, name, str.encode if is_form else _encode_json_string)


def _encode_json_string(text: str) -> bytes:
    return json.dumps(text).encode()


async def _get_single_span(spans: AsyncIterator[slice]) -> slice:
    """Return the only span. With two `model` fields, the gateway and the server could each use a different one."""
    first_span = None
    async for span in spans:
        if first_span:
            raise create_invalid_body_error("The body has more than one `model`.")
        first_span = span
    if not first_span:
        raise create_invalid_body_error("The body has no `model`. `GET /v1/models` lists the models.")
    return first_span

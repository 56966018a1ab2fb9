"""Parses a server's reply to one request, streamed or not, and records when its parts arrived."""

import json
from dataclasses import dataclass, field
from typing import Any

from ttmodel.errors import suppress_and_log

MAX_ERROR_LENGTH = 300
MAX_REPLY_BYTES = 1 << 27
_MAX_TOKEN_COUNT = 1 << 40
REASONING_START = "<think>"
REASONING_END = "</think>"


@dataclass
class ToolCall:
    """A tool call in a reply, assembled from its deltas."""

    id: str = ""
    name: str = ""
    arguments: str = ""


@dataclass
class Reply:
    """The parsed response to one request. Its timestamps are `perf_counter` values."""

    status: int | None = None
    """None if there was no HTTP response."""
    error: str | None = None
    document: Any = None
    """The body, unless it was a stream."""
    events: list[str] | None = None
    """The events of a stream. They are kept only if this field is initialised with a list."""
    text_chunks: list[str] = field(default_factory=list)
    """The text of each chunk that had a choice."""
    reasoning_chunks: list[str] = field(default_factory=list)
    tool_calls: dict[int, ToolCall] = field(default_factory=dict)
    finish_reason: str | None = None
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    done: bool = False
    """Whether the stream ended with `[DONE]`."""
    send_time: float = 0
    first_chunk_time: float = 0
    first_output_time: float = 0
    last_chunk_time: float = 0
    _pending: bytes = b""
    _body_chunks: list[bytes] = field(default_factory=list)
    _size: int = 0
    _stream_requested: bool = False
    _is_stream: bool = False

    @property
    def text(self) -> str:
        return "".join(self.text_chunks)

    @property
    def reasoning(self) -> str:
        return "".join(self.reasoning_chunks)

    @property
    def token_count(self) -> int:
        return len(self.text_chunks) if self.completion_tokens is None else self.completion_tokens

    @property
    def ttft(self) -> float:
        """The time to the first token, in seconds.

        A chunk without text counts as part of a character or a special token, unless chunks outnumber the tokens.
        """
        all_chunks_are_tokens = self.completion_tokens is not None and len(self.text_chunks) <= self.completion_tokens
        if all_chunks_are_tokens or not self.first_output_time:
            return self.first_chunk_time - self.send_time
        return self.first_output_time - self.send_time

    @property
    def e2el(self) -> float:
        """The end-to-end latency, in seconds."""
        return self.last_chunk_time - self.send_time

    def fail(self, reason: str) -> None:
        """Store `reason` in `error` as one truncated line, unless an error is already stored."""
        if not self.error:
            self.error = " ".join(reason.split())[:MAX_ERROR_LENGTH].encode(errors="replace").decode()

    def start(self, status: int, content_type: str, stream_requested: bool) -> None:
        """Record the status and content type of the response, before its body is received."""
        self.status = status
        self._stream_requested = stream_requested
        self._is_stream = stream_requested and status == 200 and not content_type.startswith("application/json")

    def receive(self, data: bytes, now: float) -> bool:
        """Add the next bytes of the body. Returns False if the body is too large, and reading must stop."""
        self._size += len(data)
        if self._size > MAX_REPLY_BYTES:
            self.fail("the reply does not end")
            return False
        if self._is_stream:
            self._read_events(data, now)
        else:
            self._body_chunks.append(data)
        return True

    def finish(self, now: float) -> None:
        """Parse the rest of the body, which ended at the time `now`."""
        if self._is_stream:
            self._read_events(b"\n", now)
            if not self.text_chunks or not (self.done or self.finish_reason):
                self.fail("the stream ended before the answer did")
            return
        self.document = text = b"".join(self._body_chunks).decode(errors="replace")
        if self.status != 200:
            self.fail(f"HTTP {self.status}: {_extract_error_message(text)}".removesuffix(": "))
        else:
            self.document = self._parse_document(text, now)
        if self._stream_requested:
            self.fail("the reply was not streamed")

    def _read_events(self, data: bytes, now: float) -> None:
        *lines, self._pending = (self._pending + data).split(b"\n")
        for line in lines:
            if line.startswith(b"data:"):
                event = line[5:].strip().decode(errors="replace")
                if self.events is not None:
                    self.events.append(event)
                if event == "[DONE]":
                    self.done = True
                elif event:
                    self._parse_document(event, now)

    def _parse_document(self, text: str, now: float) -> Any:
        """Parse and return the JSON document `text`. Return `text` itself if it is not a valid reply."""
        try:
            document = json.loads(text)
            if document.get("error") or document.get("object") == "error":
                self.fail(f"the server reports an error: {_extract_error_message(text)}")
            usage = document.get("usage")
            if usage:
                self.prompt_tokens = _parse_token_count(usage.get("prompt_tokens"))
                self.completion_tokens = _parse_token_count(usage.get("completion_tokens"))
            choices = document.get("choices")
            if choices:
                self._read_choice(choices[0], now)
        except ValueError, LookupError, TypeError, AttributeError, RecursionError:
            self.fail(f"the reply is not the OpenAI API's: {text[:MAX_ERROR_LENGTH]}")
            return text
        return document

    def _read_choice(self, choice: dict[str, Any], now: float) -> None:
        message = choice.get("delta") or choice.get("message") or {}
        text = _require_text(message.get("content") or choice.get("text"))
        reasoning = _require_text(message.get("reasoning") or message.get("reasoning_content"))
        self.text_chunks.append(text)
        if reasoning:
            self.reasoning_chunks.append(reasoning)
        for index, delta in enumerate(message.get("tool_calls") or ()):
            call = self.tool_calls.setdefault(delta.get("index", index), ToolCall())
            function = delta.get("function") or {}
            if not call.id:
                call.id = _require_text(delta.get("id"))
            call.name += _require_text(function.get("name"))
            call.arguments += _require_text(function.get("arguments"))
        self.finish_reason = _require_text(choice.get("finish_reason")) or self.finish_reason
        if not self.first_chunk_time:
            self.first_chunk_time = now
        self.last_chunk_time = now
        if not self.first_output_time and (text or reasoning or self.tool_calls):
            self.first_output_time = now


def _require_text(value: object) -> str:
    if value is None or isinstance(value, str):
        return value or ""
    raise TypeError(value)


def _parse_token_count(value: object) -> int | None:
    if isinstance(value, int) and 0 <= value < _MAX_TOKEN_COUNT:
        return value
    return None


def _extract_error_message(body: str) -> str:
    with suppress_and_log(ValueError, AttributeError, RecursionError):
        document = json.loads(body)
        error = document.get("error") or document
        if isinstance(error, dict):
            return str(error.get("message") or error.get("detail") or body)
        return str(error)
    return body

"""A conversation with a model: its history, and each reply as it arrives."""

import re
from collections.abc import Generator
from contextlib import closing
from dataclasses import dataclass, field
from typing import Literal

from ttmodel.errors import Error, InferenceError
from ttmodel.inference.client import CHAT_PATH, STREAMING_FIELDS, HttpStatusError, InferenceClient, build_chat_request
from ttmodel.inference.replies import REASONING_END, REASONING_START, Reply

MIN_TIMED_SECONDS = 0.05
# Some releases of vLLM have the route even if their model cannot chat, and respond with this message.
_NO_CHAT_PATTERN = re.compile(r"does not support chat completions", re.IGNORECASE)
_TOO_LONG_PATTERN = re.compile(r"context (length|size|window)|model length|too long", re.IGNORECASE)


class ChatUnsupportedError(InferenceError):
    """The server cannot chat with this model, so any other message would fail too."""


@dataclass(frozen=True)
class TextDelta:
    """The next part of a reply's content or reasoning."""

    text: str
    is_reasoning: bool = False


class _ReplyReader:
    """Separates the reasoning from the content, and processes each part of a reply once.

    A server without a reasoning parser leaves the reasoning at the start of the text, between tags.
    """

    def __init__(self, reply: Reply) -> None:
        self._reply = reply
        self._text_chunk_count = 0
        self._reasoning_chunk_count = 0
        self._state: Literal["start", "reasoning", "content"] = "start"
        self._strips_whitespace = False
        """Whether a tag was followed by nothing but whitespace so far."""
        self._buffer = ""
        """Text that may be the start of a tag, or the whitespace before one."""
        self._content_chunks: list[str] = []

    @property
    def content(self) -> str:
        return "".join(self._content_chunks)

    def read_deltas(self, *, is_complete: bool = False) -> list[TextDelta]:
        """Return the text that has arrived since the last call. With `is_complete`, nothing stays buffered."""
        reasoning = "".join(self._reply.reasoning_chunks[self._reasoning_chunk_count :])
        self._reasoning_chunk_count = len(self._reply.reasoning_chunks)
        self._buffer += "".join(self._reply.text_chunks[self._text_chunk_count :])
        self._text_chunk_count = len(self._reply.text_chunks)
        if self._state == "start":
            self._detect_start_tag(is_complete=is_complete)
        if self._state == "reasoning":
            reasoning += self._consume_reasoning(is_complete=is_complete)
        content = self._consume_content() if self._state == "content" else ""
        deltas = (TextDelta(reasoning, is_reasoning=True), TextDelta(content))
        return [delta for delta in deltas if delta.text]

    def _detect_start_tag(self, *, is_complete: bool) -> None:
        text = self._buffer.lstrip()
        if self._reasoning_chunk_count:
            self._state = "content"
        elif text.startswith(REASONING_START):
            self._state = "reasoning"
            self._buffer = text.removeprefix(REASONING_START)
            self._strips_whitespace = True
        elif is_complete or not REASONING_START.startswith(text):
            self._state = "content"

    def _consume_reasoning(self, *, is_complete: bool) -> str:
        if self._strips_whitespace:
            self._buffer = self._buffer.lstrip()
        reasoning, end_tag, content = self._buffer.partition(REASONING_END)
        if end_tag:
            self._state = "content"
            self._buffer = content
            self._strips_whitespace = True
            return reasoning.rstrip()
        tag_index = reasoning.rfind("<")
        if not is_complete and tag_index >= 0 and REASONING_END.startswith(reasoning[tag_index:]):
            reasoning = reasoning[:tag_index]
        reasoning = reasoning.rstrip()
        self._buffer = self._buffer[len(reasoning) :]
        if reasoning:
            self._strips_whitespace = False
        return reasoning

    def _consume_content(self) -> str:
        content = self._buffer.lstrip() if self._strips_whitespace else self._buffer
        self._buffer = ""
        if content:
            self._strips_whitespace = False
            self._content_chunks.append(content)
        return content


@dataclass
class Conversation:
    """The messages that were exchanged with one model."""

    client: InferenceClient
    model: str
    system: str | None = None
    history: list[dict[str, str]] = field(default_factory=list)
    """The user's messages that got a reply, each followed by the content of that reply without the reasoning."""
    reply: Reply = field(default_factory=Reply)
    """The latest reply, as far as it has arrived."""

    @property
    def tokens_per_second(self) -> float | None:
        """The rate of the latest reply after its first token. One that arrived at once is timed from the request."""
        reply = self.reply
        if not reply.first_output_time:
            return None
        generation_seconds = reply.last_chunk_time - reply.first_output_time
        if reply.token_count > 1 and generation_seconds >= MIN_TIMED_SECONDS:
            return (reply.token_count - 1) / generation_seconds
        return reply.token_count / reply.e2el

    def send_message(self, text: str) -> Generator[TextDelta]:
        """Send the user's message `text`, and yield the reply as it arrives.

        Closing the generator closes the connection, and keeps the content so far. A failed message is not kept.
        """
        system_messages = [{"role": "system", "content": self.system}] if self.system else []
        message = {"role": "user", "content": text}
        call = build_chat_request(self.model, [*system_messages, *self.history, message], STREAMING_FIELDS)
        reply = Reply()
        self.reply = reply
        reader = _ReplyReader(reply)
        try:
            with closing(self.client.stream_reply(call, reply)) as updates:
                for _ in updates:
                    yield from reader.read_deltas()
            yield from reader.read_deltas(is_complete=True)
            if reply.finish_reason == "length" and not reader.content:
                reply.fail("the model length was reached before the answer began")
            if reply.error:
                raise self._create_error(reply.error)
        except HttpStatusError as error:
            raise self._create_error(error.reason, error.status) from error
        except Error as error:
            reply.fail(error.cause)
            raise
        finally:
            if reader.content and not reply.error:
                self.history += [message, {"role": "assistant", "content": reader.content}]

    def _create_error(self, reason: str, status: int | None = None) -> Error:
        url = self.client.base_url
        if status == 404 and "model" in reason.lower() and not _NO_CHAT_PATTERN.search(reason):
            fix = "Leave out --model, or give a name that the server lists."
            return ChatUnsupportedError(f"The server at {url} does not know the model {self.model}", fix, [reason])
        if status in (404, 405, 501) or _NO_CHAT_PATTERN.search(reason):
            fix = "Choose a chat model. `tt-model curl --path` reaches other routes, such as /v1/embeddings."
            cause = f"The server at {url} cannot chat: it does not serve {CHAT_PATH}"
            return ChatUnsupportedError(cause, fix, [reason])
        if not _TOO_LONG_PATTERN.search(reason):
            fix = "Try again. If the server is yours, `tt-model logs` shows what went wrong."
        elif self.history:
            fix = "Send a shorter message, or type /clear to start a new conversation."
        else:
            fix = "Send a shorter message, or serve the model with a longer context."
        return InferenceError(f"The reply failed: {reason}", fix)

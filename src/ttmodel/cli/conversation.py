"""Runs a conversation at a terminal, or prints one reply. Only the content of replies goes to stdout."""

import io
import signal
import sys
from collections.abc import Generator
from contextlib import closing
from typing import TextIO
lazy import readline

from ttmodel.cli import output
from ttmodel.cli.escapes import EscapeFilter
from ttmodel.errors import Error, suppress_and_log
from ttmodel.inference.conversation import ChatUnsupportedError, Conversation, TextDelta
from ttmodel.utils.formatting import format_count

PROMPT = ">>> "
TRUNCATION_MESSAGE = "The reply was cut off, because it reached the server's limit or filled the context"


class _TerminationInterrupt(BaseException):
    """Elsewhere SIGTERM and SIGHUP raise KeyboardInterrupt, which would end only the reply here."""


class _SectionWriter:
    """Writes the content of a reply, or the reasoning before it, as it arrives."""

    def __init__(self, *, is_reasoning: bool) -> None:
        self.is_reasoning = is_reasoning
        self._stream: TextIO = sys.stderr if is_reasoning else sys.stdout
        self._escape_filter = EscapeFilter()
        self._last_character = ""
        if is_reasoning:
            print_status("[reasoning]")

    def write(self, text: str) -> None:
        self._print_text(self._escape_filter.feed(text))

    def close(self) -> None:
        self._print_text(self._escape_filter.finish())
        if self._last_character not in ("", "\n"):
            self._print_text("\n")
        if self.is_reasoning:
            print_status("[end of reasoning]")

    def _print_text(self, text: str) -> None:
        if not self._last_character and self._stream.isatty():
            text = text.lstrip("\n")
        self._last_character = text[-1:] or self._last_character
        print(output.apply_color(text, "dim") if self.is_reasoning else text, end="", file=self._stream, flush=True)


def print_status(text: str) -> None:
    """Print a dimmed line to stderr."""
    print(output.apply_color(output.strip_escapes(text), "dim"), file=sys.stderr, flush=True)


def print_reply_content(conversation: Conversation, message: str) -> None:
    """Send `message`, and print the reply without its reasoning."""
    _print_deltas(conversation.send_message(message), with_reasoning=False)


def run_conversation(conversation: Conversation) -> None:
    """Read messages and print their replies until the user leaves."""
    _enable_line_editing()
    # The handler of SIGHUP raises SIGTERM too.
    previous_handler = signal.signal(signal.SIGTERM, _raise_termination)
    try:
        print_status(f"Chatting with {conversation.model}. Ctrl-C ends a reply, /clear starts over, and Ctrl-D leaves.")
        while True:
            try:
                _run_turn(conversation)
            except KeyboardInterrupt:
                print(file=sys.stderr)
    except EOFError:
        return
    except _TerminationInterrupt:
        print(file=sys.stderr)
        raise KeyboardInterrupt from None
    finally:
        signal.signal(signal.SIGTERM, previous_handler)


def _run_turn(conversation: Conversation) -> None:
    message = _read_message()
    if message.strip() == "/bye":
        raise EOFError
    if message.strip() == "/clear":
        conversation.history.clear()
        print_status("The conversation starts over.\n")
    elif message.strip():
        _print_reply(conversation, message)


def _print_reply(conversation: Conversation, message: str) -> None:
    details = []
    try:
        _print_deltas(conversation.send_message(message), with_reasoning=True)
    except KeyboardInterrupt:
        details.append("interrupted")
    except ChatUnsupportedError:
        raise
    except Error as error:
        output.print_error(error)
        return
    if conversation.reply.finish_reason == "length":
        print_status(f"{TRUNCATION_MESSAGE}.")
    rate = conversation.tokens_per_second
    if rate is not None:
        details += [format_count(conversation.reply.token_count, "token"), f"{rate:.1f} tokens/s"]
    print_status(f"[{', '.join(details) or 'the reply is empty'}]\n")


def _print_deltas(deltas: Generator[TextDelta], *, with_reasoning: bool) -> None:
    writer = _SectionWriter(is_reasoning=False)
    try:
        with closing(deltas):
            for delta in deltas:
                if delta.is_reasoning and not with_reasoning:
                    continue
                if delta.is_reasoning != writer.is_reasoning:
                    writer.close()
                    writer = _SectionWriter(is_reasoning=delta.is_reasoning)
                writer.write(delta.text)
    finally:
        writer.close()


def _read_message() -> str:
    try:
        if sys.stdout.isatty():
            return input(PROMPT)
        print(PROMPT, end="", file=sys.stderr, flush=True)  # `input` would put it among the redirected replies.
        return input()
    except EOFError, OSError:  # Reading from a terminal that has hung up fails.
        print(file=sys.stderr)
        raise EOFError from None


def _enable_line_editing() -> None:
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(errors="replace")
    with suppress_and_log(ImportError):
        # Bracketed paste keeps pasted lines in one message. Python disables it, and libedit does not have it.
        if readline.backend == "readline" and output.style.is_terminal:
            readline.parse_and_bind("set enable-bracketed-paste on")


def _raise_termination(*_: object) -> None:
    raise _TerminationInterrupt

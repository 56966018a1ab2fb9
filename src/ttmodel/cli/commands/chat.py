import sys
from typing import Annotated

from ttmodel.cli import options
from ttmodel.cli.options import create_option
from ttmodel.cli.session import open_client
from ttmodel.errors import UsageError
from ttmodel.utils.formatting import decode_text
lazy from ttmodel.cli.conversation import TRUNCATION_MESSAGE, print_reply_content, print_status, run_conversation
lazy from ttmodel.servers.routing import ServerChoice

PIPE_HINT = 'Run `tt-model chat` in a terminal, or pipe text into it: echo "Hello" | tt-model chat'


def run_chat(
    target: options.Target = None,
    profile: options.Profile = None,
    name: options.Name = None,
    system: Annotated[str | None, create_option("--system TEXT", "The system message of the conversation.")] = None,
    image: options.Image = None,
    runtime: options.Runtime = None,
    model: options.Model = None,
    base_url: options.BaseUrl = None,
) -> None:
    """Talk with a model, and first serve it if necessary.

    Without TARGET, your only running server is used, if you have one. Ctrl-C ends a reply, /clear starts over, and
    Ctrl-D leaves. The server keeps running afterwards.

    Without a terminal, stdin is sent as one message, and only the answer is printed.
    """
    message = None if sys.stdin.isatty() else _read_piped_message()
    choice = ServerChoice(base_url, model, name, profile)
    with open_client() as client:
        runtime_options = client.parse_runtime_options(image, runtime)
        session = client.services.chat_opener.open_session(client.parse_target(target), choice, runtime_options, system)
        stop_hint = f"The server keeps running. Stop it with `{session.stop_command}`"
        if message and session.is_new_server:
            client.services.reporter.info(stop_hint)
    if message:
        print_reply_content(session.conversation, message)
        if session.conversation.reply.finish_reason == "length":
            with open_client() as client:
                client.services.reporter.warn(TRUNCATION_MESSAGE)
        return
    try:
        run_conversation(session.conversation)
    finally:
        if session.stop_command:
            print_status(stop_hint)


def _read_piped_message() -> str:
    try:
        text = decode_text(sys.stdin.buffer.read())
    except (UnicodeError, OSError) as error:
        raise UsageError(f"Standard input cannot be read as text: {error}", PIPE_HINT) from error
    if not text.strip():
        raise UsageError("Standard input is empty, so there is no message to send", PIPE_HINT)
    return text.rstrip("\r\n")

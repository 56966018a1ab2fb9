import json
import sys
from collections.abc import Sequence
from typing import Annotated, Any

import typer

from ttmodel.cli import output
from ttmodel.cli.announcement import JSON_HEADER, KEY_HEADER
from ttmodel.cli.escapes import EscapeFilter
from ttmodel.cli.options import BaseUrl, Model, Name, Profile, create_argument, create_option
from ttmodel.cli.passthrough import PASSTHROUGH_OPTIONS
from ttmodel.cli.session import open_client
from ttmodel.errors import UsageError, suppress_and_log
lazy from ttmodel.export.formats.shell import format_curl_url, quote_argument
lazy from ttmodel.servers.requests import PreparedRequest
lazy from ttmodel.servers.routing import ServerChoice

OPTIONS = PASSTHROUGH_OPTIONS


def run_curl(
    ctx: typer.Context,
    prompt: Annotated[str | None, create_argument("PROMPT", "The message to send.")] = None,
    base_url: BaseUrl = None,
    model: Model = None,
    name: Name = None,
    profile: Profile = None,
    path: Annotated[
        str | None,
        create_option("--path PATH", "Post to this route. Without PROMPT, only the model and your fields are sent."),
    ] = None,
    example: Annotated[str | None, create_option("--example NAME", "Send this example request of the package.")] = None,
    print_only: Annotated[
        bool, create_option("--print", "Print the curl command instead of sending the request.")
    ] = False,
    as_json: Annotated[
        bool, create_option("--json", "Print the server's JSON. This is the default in a pipe.")
    ] = False,
) -> None:
    """Send one request to a server.

    Other flags become fields of the request, for example --max-tokens 200 --temperature 0. After `--`, so do the
    flags listed here.
    """
    prompt, fields = _parse_arguments([*([] if prompt is None else [prompt]), *ctx.args, *ctx.meta["after_dashes"]])
    if example is not None and (prompt is not None or path is not None):
        raise UsageError("--example has its own path and body", "Remove the prompt and --path, or remove --example.")
    choice = ServerChoice(base_url, model, name, profile)
    with open_client() as client:
        builder = client.services.request_builder
        if example is None:
            request = builder.build_request(choice, prompt, path, fields, print_only=print_only)
        else:
            request = builder.build_example_request(choice, example, fields, print_only=print_only)
    if print_only:
        print(_format_curl_command(request))
    else:
        _print_response(request, as_json=as_json)


def _format_curl_command(request: PreparedRequest) -> str:
    arguments = ["curl -sS", format_curl_url(request.url)]
    if request.body is not None:
        arguments.append(JSON_HEADER)
    if request.client.api_key:
        arguments.append(KEY_HEADER)
    if request.body is not None:
        arguments.append(f"-d {quote_argument(json.dumps(request.body))}")
    return " ".join(arguments)


def _print_response(request: PreparedRequest, *, as_json: bool) -> None:
    is_terminal = sys.stdout.isatty()
    if not request.is_chat and not is_terminal:
        for data in request.stream_bytes():  # Another route's response may be audio or an image.
            sys.stdout.buffer.write(data)
            sys.stdout.buffer.flush()
    elif as_json or not request.is_chat or not is_terminal:
        for line in request.stream_lines():
            print(output.strip_escapes(line) if is_terminal else line, flush=True)
    else:
        escape_filter = EscapeFilter()
        for text in request.stream_text():
            print(escape_filter.feed(text), end="", flush=True)
        print(escape_filter.finish())


def _parse_arguments(arguments: Sequence[str]) -> tuple[str | None, dict[str, Any]]:
    """Return the prompt and the body's fields. A value is JSON if it parses as such, and text otherwise."""
    prompts = []
    fields: dict[str, Any] = {}
    remaining = list(arguments)
    while remaining:
        argument_text = remaining.pop(0)
        flag, equals_sign, value = argument_text.partition("=")
        if not flag.startswith("--") or " " in flag:
            prompts.append(argument_text)
            continue
        if not equals_sign:
            has_value = remaining and not remaining[0].startswith("--")
            value = remaining.pop(0) if has_value else "true"
        fields[flag.removeprefix("--").replace("-", "_")] = _parse_value(value)
    if len(prompts) > 1:
        raise UsageError(
            f"Unexpected argument `{prompts[1]}`", 'Put the prompt in quotes: tt-model curl "Tell me a joke"'
        )
    return prompts[0] if prompts else None, fields


def _parse_value(text: str) -> Any:
    with suppress_and_log(ValueError):
        return json.loads(text)
    return text

"""The closing message of a command that starts a server, with a first request to try."""

import json
import shlex
from dataclasses import dataclass

from ttmodel.cli import output
from ttmodel.errors import Error, suppress_and_log
lazy from ttmodel.client import Client
lazy from ttmodel.export.formats.shell import format_curl_url, quote_argument
lazy from ttmodel.manifest.examples import Example
lazy from ttmodel.servers.status import ServerStatus

KEY_HEADER = '-H "Authorization: Bearer $TT_MODEL_API_KEY"'
JSON_HEADER = "-H 'Content-Type: application/json'"
MAX_EXAMPLE_LENGTH = 600
"""An example with a longer body is only named."""

type _Status = ServerStatus
type _Examples = tuple[Example, ...]


@dataclass(frozen=True)
class ServerSummary:
    """What the closing message says about a server."""

    status: _Status
    selector: str
    examples: _Examples = ()
    has_key: bool = False


def read_server_summary(client: Client, status: ServerStatus) -> ServerSummary:
    """Return the summary of the server that `status` describes, even if it has been removed meanwhile."""
    services = client.services
    server = None
    with suppress_and_log(Error):
        server = services.server_repository.find(status.container)
    if not server:
        return ServerSummary(
            status, shlex.join([status.package, "--profile", status.profile, *_get_name_option(status)])
        )
    examples = services.server_versions.list_examples(server)
    return ServerSummary(status, services.hints.format_selector(server), examples, server.has_private_key)


def print_server_summary(summary: ServerSummary) -> None:
    """Print the server's endpoint, the commands that manage it, and a request to try."""
    if output.style.is_ndjson:
        return
    status = summary.status
    output.print_text(f"{status.package} is {'ready' if status.state == 'ready' else 'starting'}", "")
    output.print_pairs(_list_summary_rows(summary), indent="  ", line_end=" \\")
    if summary.examples:
        _print_package_examples(summary)
    elif status.model:
        print_request_example(str(status.endpoint), status.model, has_key=summary.has_key)


def print_request_example(endpoint: str, model: str, *, has_key: bool) -> None:
    """Print a curl command that sends a chat request for `model` to `endpoint`."""
    request = {"model": model, "messages": [{"role": "user", "content": "Hello!"}], "max_tokens": 64}
    fields = ",\n".join(f'      "{key}": {json.dumps(value)}' for key, value in request.items())
    body = f"{{\n{fields}\n    }}"
    arguments = [f"curl {endpoint}/v1/chat/completions", JSON_HEADER]
    if has_key:
        arguments.append(KEY_HEADER)
    arguments.append(f"-d {shlex.quote(body)}")
    output.print_lines("", "Try it:", _format_multiline_command(arguments))


def _list_summary_rows(summary: ServerSummary) -> list[tuple[str, object]]:
    status = summary.status
    may_serve_openai = status.model or (status.state != "ready" and not summary.examples)
    rows: list[tuple[str, object]] = [("Endpoint", f"{status.endpoint}/v1" if may_serve_openai else status.endpoint)]
    if status.address in ("0.0.0.0", "::"):
        rows.append(("Address", f"{status.address} (every interface)"))
    if status.model:
        rows.append(("Model", status.model))
        if not summary.examples or any(example.is_chat for example in summary.examples):
            rows.append(("Chat", f"tt-model chat {summary.selector}"))
    rows.append(("Log", f"tt-model logs -f {summary.selector}"))
    rows.append(("Stop", f"tt-model stop {summary.selector}"))
    return rows


def _print_package_examples(summary: ServerSummary) -> None:
    lines = ["", "Try it:"]
    for example in summary.examples:
        lines.append(
            "  " + shlex.join(["tt-model", "curl", "--example", example.name, *_get_name_option(summary.status)])
        )
    first_example = summary.examples[0]
    arguments = [f"curl {format_curl_url(f'{summary.status.endpoint}{first_example.path}')}"]
    if summary.has_key:
        arguments.append(KEY_HEADER)
    if first_example.body is not None:
        arguments += [JSON_HEADER, f"-d {quote_argument(json.dumps(first_example.body, ensure_ascii=False))}"]
    if len(arguments[-1]) <= MAX_EXAMPLE_LENGTH:
        lines += ["", "The first one with curl:", _format_multiline_command(arguments)]
    output.print_lines(*lines)


def _get_name_option(status: ServerStatus) -> list[str]:
    return ["--name", status.name] if status.name else []


def _format_multiline_command(arguments: list[str]) -> str:
    return "  " + " \\\n    ".join(arguments)

"""`tt-model login`."""

import sys
from typing import Annotated

import typer

from ttmodel.cli import output
from ttmodel.cli.options import create_option
from ttmodel.cli.session import open_client
from ttmodel.errors import UsageError


def run_login(
    token: Annotated[
        str | None, create_option("--token TOKEN", "The token. Default: ask for it, or read stdin.")
    ] = None,
) -> None:
    """Store a Hugging Face token, for private packages and gated weights."""
    if token is None:
        token = _read_token()
    token = token.strip()
    if not token:
        fix = "Create one at https://huggingface.co/settings/tokens. Then pipe it in, or use --token."
        raise UsageError("No token was given", fix)
    with open_client() as client:
        username = client.services.hub_authenticator.log_in(token)
    output.print_lines(f"Logged in as {username}")


def _read_token() -> str:
    if sys.stdin.isatty():
        return str(typer.prompt("Hugging Face token", hide_input=True, err=True))
    return sys.stdin.readline()

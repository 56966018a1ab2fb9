"""The table of commands, the global options, and the one place where an error becomes an exit code."""

import logging
import sys
from collections.abc import Iterable, Sequence
from importlib import import_module
from typing import Annotated

import typer

from ttmodel import __version__
from ttmodel.cli import output
from ttmodel.cli.help import App
from ttmodel.cli.options import create_option
from ttmodel.cli.session import show_log_records
from ttmodel.errors import Error, UsageError
from ttmodel.utils.os_errors import translate_os_errors

GROUPS = {
    "Run": ("serve", "restart", "ps", "logs", "stop", "chat", "curl"),
    "Stack": ("up", "down"),
    "Get": ("pull", "list", "info", "profiles", "versions", "outdated", "search", "verify", "rollback", "rm"),
    "Publish": ("init", "validate", "package", "push", "publish", "unpublish", "login"),
    "Prove": ("bench", "qualify"),
    "Move": ("save", "load", "export"),
    "Maintain": ("doctor", "df", "cache", "trust", "version"),
}
VERBS = {verb: group for group, verbs in GROUPS.items() for verb in verbs}


def run_app(arguments: Sequence[str]) -> None:
    """Run the command that `arguments` name. An `Error` is printed, and becomes the exit code."""
    # Each command takes milliseconds to build, so all are built only for help, hints and completion.
    verb = next((argument for argument in arguments if argument not in ("-v", "--verbose", "--no-color")), "")
    try:
        with translate_os_errors():
            build_app([verb] if verb in VERBS else VERBS)(list(arguments), prog_name="tt-model")
    except Error as error:
        logging.getLogger(__name__).debug("The command failed here:", exc_info=error)
        output.print_error(error)
        sys.exit(2 if isinstance(error, UsageError) else 1)


def build_app(verbs: Iterable[str]) -> typer.Typer:
    """Return the app of `verbs`. A verb's module has `run_VERB` or `command_group`, and may have `OPTIONS`."""
    app = App(pretty_exceptions_enable=False, context_settings={"help_option_names": ["-h", "--help"]})
    app.callback()(_apply_global_options)
    for verb in verbs:
        module = import_module(f"ttmodel.cli.commands.{verb}")
        if hasattr(module, "command_group"):
            app.add_typer(module.command_group, name=verb, rich_help_panel=VERBS[verb])
        else:
            app.command(verb, rich_help_panel=VERBS[verb], **getattr(module, "OPTIONS", {}))(
                getattr(module, f"run_{verb}")
            )
    return app


def _show_version(is_requested: bool) -> None:
    if is_requested:
        print(f"tt-model {__version__}")
        raise typer.Exit


def _apply_global_options(
    verbose: Annotated[
        bool, create_option("--verbose -v", "Show each request, each ignored error, build output and tracebacks.")
    ] = False,
    no_color: Annotated[bool, create_option("--no-color", "Disable colors. Setting NO_COLOR does the same.")] = False,
    version: Annotated[
        bool, create_option("--version", "Print the version.", callback=_show_version, is_eager=True)
    ] = False,
) -> None:
    """A package manager for served models. It turns a package's name into an OpenAI-compatible endpoint.

    Try it on any machine with Docker: tt-model serve smollm2-135m-llama
    """
    output.style.verbose, output.style.no_color = verbose, no_color
    if verbose:
        show_log_records()

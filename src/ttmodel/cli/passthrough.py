"""The arguments of a command line that are not for tt-model, and are passed through to a server."""

from typing import Any
lazy import difflib

import typer

from ttmodel.cli.help import Command
from ttmodel.errors import UsageError
from ttmodel.events import Reporter

MIN_OPTION_SIMILARITY = 0.85


class PassthroughCommand(Command):
    """Puts the arguments after `--` in `ctx.meta["after_dashes"]`."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        has_dashes = "--" in args
        dashes_index = args.index("--") if has_dashes else len(args)
        ctx.meta["has_dashes"] = has_dashes
        ctx.meta["after_dashes"] = args[dashes_index + 1 :]
        # The parser would find a short help option inside flags for the server, such as `-hf`.
        return super().parse_args(ctx, ["--help" if argument == "-h" else argument for argument in args[:dashes_index]])


PASSTHROUGH_OPTIONS = {
    "cls": PassthroughCommand,
    "context_settings": {"allow_extra_args": True, "ignore_unknown_options": True, "help_option_names": ["--help"]},
}
"""The settings of a command that also leaves unknown options in `ctx.args`."""


def get_server_arguments(ctx: typer.Context, target: str | None) -> tuple[str, ...]:
    """Return the unknown flags after the target, and everything after `--`."""
    if target and target.startswith("-"):
        similar_option = _find_similar_option(ctx, target)
        hint = f"Did you mean `{similar_option}`? " if similar_option else ""
        raise UsageError(f"No such option: {target}", f"{hint}Flags for the server go after the target, or after `--`.")
    if ctx.args and not ctx.args[0].startswith("-"):
        fix = "Use --profile to choose a profile. Arguments for the server go after `--`."
        raise UsageError(f"Unexpected argument `{ctx.args[0]}`", fix)
    return (*ctx.args, *ctx.meta["after_dashes"])


def warn_of_similar_options(ctx: typer.Context, reporter: Reporter) -> None:
    """Warn of each flag for the server that may be a misspelt option of the command."""
    for argument in ctx.args:
        similar_option = _find_similar_option(ctx, argument)
        if similar_option:
            reporter.warn(f"{argument} goes to the server. Did you mean `{similar_option}`?")


def _find_similar_option(ctx: typer.Context, argument: str) -> str | None:
    option_names = [name for parameter in ctx.command.params for name in parameter.opts if name.startswith("--")]
    matches = difflib.get_close_matches(argument.partition("=")[0], option_names, n=1, cutoff=MIN_OPTION_SIMILARITY)
    return next(iter(matches), None)

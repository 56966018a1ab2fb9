"""The help screens, and the hint for a command that does not exist."""

import difflib
import inspect
import shutil
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any

import typer
from typer.core import TyperCommand, TyperGroup

from ttmodel.cli import layout
from ttmodel.errors import UsageError

OTHER_TOOLS_COMMANDS = {
    "serve": ("run", "start"),
    "chat": ("run", "ask", "talk"),
    "ps": ("status", "top"),
    "stop": ("kill",),
    "restart": ("reload",),
    "up": ("compose", "stack", "deploy", "apply"),
    "pull": ("update", "upgrade", "install", "download"),
    "list": ("ls", "images", "models"),
    "info": ("inspect", "show"),
    "rm": ("rmi", "remove", "delete", "uninstall"),
    "package": ("build", "create"),
    "load": ("import",),
    "cache list": ("cache ls",),
    "cache prune": ("prune", "system", "clean", "cache clean", "cache rm"),
    "export kubernetes": ("export k8s",),
    "--help": ("help",),
}
"""For each of our commands, what Docker, Ollama and other tools call it. These get a hint, and are not aliases."""
DESTRUCTIVE_COMMANDS = frozenset({"stop", "restart", "down", "rm", "rollback", "unpublish", "prune", "remove"})
"""The commands and subcommands that stop or remove something."""


class Command(TyperCommand):
    """A command with tt-model's help screen."""

    def format_help(self, ctx: Any, formatter: Any) -> None:
        formatter.write("\n\n".join(_format_help(self, ctx)))


class Group(TyperGroup):
    """A group with tt-model's help screen, and suggestions for an unknown command."""

    def format_help(self, ctx: Any, formatter: Any) -> None:
        formatter.write("\n\n".join(_format_help(self, ctx)))

    def resolve_command(self, ctx: Any, args: list[str]) -> Any:
        """Return the command that `args[0]` names, or raise a `UsageError` with suggestions."""
        name = args[0]
        if name in self.commands or ctx.resilient_parsing:  # Shell completion must not fail.
            return super().resolve_command(ctx, args)
        suggestions = [f"`{command}`" for command in _suggest_commands(ctx.command_path, name, self.commands)]
        hint = f"Run `{ctx.command_path} --help` to list the commands."
        if suggestions:
            hint = f"Did you mean {' or '.join(suggestions)}?"
        raise UsageError(f"`{name}` is not a {ctx.command_path} command", hint)


class App(typer.Typer):
    """An app of `Command`s and `Group`s. Typer's help shows types and ranges, and reads `[@REV]` as markup."""

    def __init__(self, **settings: Any) -> None:
        super().__init__(cls=Group, no_args_is_help=True, rich_markup_mode=None, **settings)

    def command[Function: Callable[..., Any]](
        self, name: str | None = None, **settings: Any
    ) -> Callable[[Function], Function]:
        return super().command(name, **{"cls": Command, **settings})


def describe_parameter(parameter: Any) -> tuple[str, str]:
    """Return the syntax and the help text of an argument or an option."""
    is_option = parameter.param_type_name == "option"
    names = ", ".join(sorted(parameter.opts, key=len)) if is_option else ""
    help_text = str(parameter.help)
    if parameter.default not in (None, False, "", Path()):
        help_text += f" Default: {parameter.default}."
    if parameter.required and is_option:
        help_text += " Required."
    return f"{names} {parameter.metavar or ''}".strip(), help_text


def _suggest_commands(group_path: str, name: str, command_names: Collection[str]) -> list[str]:
    """Return the commands that the unknown `name` may mean. A match by spelling is never a destructive command."""
    typed_command = f"{group_path} {name.lower()}".removeprefix("tt-model ")
    equivalents = [
        f"tt-model {command}" for command, synonyms in OTHER_TOOLS_COMMANDS.items() if typed_command in synonyms
    ]
    if equivalents:
        return equivalents
    safe_names = [command for command in command_names if command not in DESTRUCTIVE_COMMANDS]
    completions = [command for command in safe_names if name and command.startswith(name.lower())]
    return [f"{group_path} {command}" for command in completions or difflib.get_close_matches(name, safe_names)]


def _format_help(command: TyperCommand | TyperGroup, ctx: Any) -> Iterator[str]:
    width = shutil.get_terminal_size().columns
    yield command.get_usage(ctx)
    for paragraph in _get_paragraphs(command):
        yield layout.wrap_text(paragraph, width)
    sections: dict[str, list[tuple[str, str]]] = {}
    for name, subcommand in getattr(command, "commands", {}).items():
        summary = _get_paragraphs(subcommand)[0]
        sections.setdefault(subcommand.rich_help_panel or "Commands", []).append((name, summary))
    for parameter in command.get_params(ctx):
        if not getattr(parameter, "hidden", False):
            sections.setdefault(f"{parameter.param_type_name.title()}s", []).append(describe_parameter(parameter))
    for title, rows in sections.items():
        yield f"{title}:\n{layout.format_pairs([(name.ljust(9), text) for name, text in rows], width, indent='  ')}"


def _get_paragraphs(command: TyperCommand | TyperGroup) -> list[str]:
    return inspect.cleandoc(command.help or "").split("\n\n")

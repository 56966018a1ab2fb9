import re

import pytest
import typer

from ttmodel.cli.app import VERBS, build_app
from ttmodel.cli.help import OTHER_TOOLS_COMMANDS


def iter_command_paths(command, *path):
    yield path
    for name, subcommand in getattr(command, "commands", {}).items():
        yield from iter_command_paths(subcommand, *path, name)


COMMANDS = [" ".join(path) for path in iter_command_paths(typer.main.get_command(build_app(VERBS)))]


def test_the_help_of_every_command_fits_and_shows_no_internals(cli):
    texts = {path: cli.run(*path.split(), "--help", env={"COLUMNS": 80}).out for path in COMMANDS}
    for path, text in texts.items():
        assert text.startswith(f"Usage: tt-model {path}")
        assert not re.search(r"<\w+>|[<>]=|None|\[default|\[required|docs/", text), text
        assert max(map(len, text.splitlines())) <= 80, text
    assert all(
        fragment in texts["serve"] for fragment in ("ORG/NAME[@REV]", "oci://HOST/REPO[:TAG]", "--env NAME[=VALUE]")
    )
    assert "--no-update-check" not in texts["serve"]
    assert re.search(r"--timeout SECONDS .* Default: 120\.", texts["stop"])
    assert re.search(r"-o, --output FILE .* Required\.", texts["save"])


@pytest.mark.parametrize(
    ("command_line", "suggestion"),
    [
        ("run some/model", "serve"),
        ("-v status", "ps"),
        ("update", "pull"),
        ("prune --help", "cache prune"),
        ("cache ls", "cache list"),
        ("qu", "qualify"),
        ("lsit", "list"),
        ("export kube", "export kubernetes"),
        ("xyzzy", "--help"),
    ],
)
def test_foreign_command_typo_or_prefix_gets_a_suggestion(cli, command_line, suggestion):
    result = cli.run_expecting_failure(*command_line.split())
    assert (result.code, result.out) == (2, "")
    assert re.search(f"\nhint: [^`]*`tt-model {suggestion}`", result.err)


def test_commands_of_other_tools_map_to_existing_commands_and_shadow_none():
    assert set(OTHER_TOOLS_COMMANDS) - set(COMMANDS) == {"--help"}
    assert not set(COMMANDS) & {alias for aliases in OTHER_TOOLS_COMMANDS.values() for alias in aliases}


@pytest.mark.parametrize("flag", ["--print", "--reuse-cache"])
def test_restart_does_not_pass_an_option_of_serve_to_the_server(cli, flag):
    result = cli.run_expecting_failure("restart", cli.id, flag)
    assert result.code == 2
    assert f"restart has no option {flag}" in result.err


@pytest.mark.parametrize(
    "command_line", ["top", "stats", "own", "arm", "r", "sto", "unpub", "cache prun", "trust remov"]
)
def test_a_suggestion_by_spelling_is_never_destructive(cli, command_line):
    result = cli.run_expecting_failure(*command_line.split())
    assert not re.search(r"tt-model (stop|restart|down|rm|rollback|unpublish|cache prune|trust remove)", result.err)

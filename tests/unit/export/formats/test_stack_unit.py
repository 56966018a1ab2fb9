import os
import re
import subprocess

import pytest
from hypothesis import given, settings
from support.factories import SPECIAL_CHARACTER_TEXT, SPECIAL_CHARACTER_TEXTS
from support.units import parse_unit_commands

from ttmodel.export.formats.stack_unit import Account, StackUnit, render_stack_unit


@settings(derandomize=True, database=None, deadline=None, max_examples=100)
@given(SPECIAL_CHARACTER_TEXTS)
def test_special_characters_in_paths_are_escaped(text):
    unit = render_stack_unit(
        StackUnit("lab", f"/{text}/tt-model", f"/{text}", Account(7, 8), env={"HOME": text}, paths=[f"/{text}"])
    )
    (command,) = parse_unit_commands(unit, "ExecStart")
    assert command[-5:] == [f"/{text}/tt-model", "up", "-f", f"/{text}", "--foreground"]
    assert (
        len(unit.splitlines()) == len(render_stack_unit(StackUnit("lab", "/a", "/b", Account(7, 8))).splitlines()) + 2
    )


def test_a_rootless_engine_gets_a_user_unit():
    unit = render_stack_unit(StackUnit("lab", "/a", "/b", None, "podman"))
    assert {"WantedBy=default.target", "Wants=podman.socket"} <= set(unit.split("\n"))
    assert "User=" not in unit
    assert "docker" not in unit


@pytest.mark.parametrize("name", ["my lab 100%h", 'it\'s "$HOME" \\ %h'])
def test_systemd_accepts_the_unit_and_reads_the_same_paths(tmp_path, name):
    directory = tmp_path / name
    directory.mkdir()
    program = directory / "tt-model"
    program.write_text('#!/bin/sh\nprintf "%s|" "$@"\n')
    program.chmod(0o755)
    env = {"HOME": str(directory)}
    paths = [str(directory), f"/x/{SPECIAL_CHARACTER_TEXT}"]
    unit = render_stack_unit(
        StackUnit("lab", str(program), f"/{SPECIAL_CHARACTER_TEXT}", Account(700_123, 8, (9,)), env=env, paths=paths)
    )
    path = tmp_path / "lab.service"
    path.write_text(unit)
    verify_command = ["systemd-analyze", "verify", "--recursive-errors=no", path]
    result = subprocess.run(verify_command, capture_output=True, text=True, check=False)
    assert (result.returncode, result.stderr) == (0, "")
    dump = subprocess.run(
        verify_command, env=os.environ | {"SYSTEMD_LOG_LEVEL": "debug"}, capture_output=True, check=True
    )
    dump_text = re.sub(r"(?m)^\s+", "", dump.stdout.decode(errors="replace"))
    for line in (
        f"Environment: HOME={directory}",
        f"RequiresMountsFor: {directory} ",
        "User: 700123",
        "KillMode: process",
    ):
        assert f"\n{line}" in dump_text
    assert (
        subprocess.check_output(parse_unit_commands(unit, "ExecStart")[0]).decode()
        == f"up|-f|/{SPECIAL_CHARACTER_TEXT}|--foreground|"
    )

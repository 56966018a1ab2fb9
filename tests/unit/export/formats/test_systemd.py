import codecs
import os
import re
import subprocess
from pathlib import Path

import pytest
from hypothesis import given, settings
from support.factories import SPECIAL_CHARACTER_TEXT, SPECIAL_CHARACTER_TEXTS, build_workload, make_document
from support.units import parse_unit_commands

from ttmodel.export.formats import shell, systemd
from ttmodel.export.formats.shell import EngineCli
from ttmodel.launch.host_info import HostInfo
from ttmodel.launch.launch import Mount, Placement, make_launch
from ttmodel.launch.vendors import EngineCapabilities


def build_launch(text, **overrides):
    workload = build_workload(make_document("vllm", env={"NOTE": text}), args=(text, ";", ""), **overrides)
    mounts = (Mount(Path(f"/x{text}x"), "/m"), Mount(Path("/plain"), "/n"))
    return make_launch(
        workload, Placement("image", HostInfo(), EngineCapabilities(), (), 1000, 1000, port=9, mounts=mounts)
    )


def build_argv(launch, program):
    return [
        program,
        "run",
        *(argument for option in shell.iter_run_options(launch) for argument in option),
        launch.image,
        *launch.command,
    ]


@settings(derandomize=True, database=None, deadline=None, max_examples=100)
@given(SPECIAL_CHARACTER_TEXTS)
def test_the_unit_runs_the_exact_launch_arguments(text):
    launch = build_launch(text)
    assert parse_unit_commands(systemd.render_server_unit(launch, EngineCli()), "ExecStart") == [
        build_argv(launch, "docker")
    ]


@pytest.mark.parametrize(
    ("env", "should_start"), [({}, False), ({"VLLM_API_KEY": ""}, False), ({"VLLM_API_KEY": "k"}, True)]
)
def test_a_secret_is_read_from_a_file_and_required_to_start(env, should_start):
    unit = systemd.render_server_unit(build_launch("", secrets={"VLLM_API_KEY": "sesame"}), EngineCli())
    assert "sesame" not in unit
    assert "\nEnvironmentFile=%E/tt-model/" in unit
    result = subprocess.run(parse_unit_commands(unit, "ExecStartPre")[0], env=env, capture_output=True, check=False)
    assert (result.returncode == 0, result.stdout) == (should_start, b"")


def test_a_rootless_engine_gets_a_user_unit_with_its_address():
    unit = systemd.render_server_unit(
        build_launch(""), EngineCli(rootless=True, address="unix:///run/user/7/docker.sock")
    )
    assert {"WantedBy=default.target", "Environment=DOCKER_HOST=unix:///run/user/7/docker.sock"} <= {*unit.split("\n")}
    assert "docker" not in systemd.render_server_unit(
        build_launch(""), EngineCli("podman", "podman", address="unix:///podman.sock")
    )


@pytest.mark.slow
def test_systemd_accepts_the_unit_and_parses_the_same_arguments(tmp_path):
    launch = build_launch(SPECIAL_CHARACTER_TEXT, secrets={"VLLM_API_KEY": "sesame"})
    path = tmp_path / "model.service"
    path.write_text(systemd.render_server_unit(launch, EngineCli("podman", "/bin/true")))
    command = ["systemd-analyze", "verify", "--recursive-errors=no", path]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert (result.returncode, result.stderr) == (0, "")

    dump = subprocess.run(command, env=os.environ | {"SYSTEMD_LOG_LEVEL": "debug"}, capture_output=True, check=True)
    [line] = re.findall(rb"-> ExecStart:\s+Command Line: (.*)", dump.stdout)
    # The dump uses C-style quoting for each argument, and variables are not expanded until the unit starts.
    arguments = (
        argument[1:-1] if argument[:1] == b'"' else argument
        for argument in re.findall(rb'"(?:[^"\\]|\\.)*"|[^ ]+', line)
    )
    actual_argv = [
        codecs.escape_decode(argument.replace(b"\\$", b"$"))[0].decode().replace("$$", "$") for argument in arguments
    ]
    assert actual_argv == build_argv(launch, "/bin/true")

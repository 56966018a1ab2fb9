"""Conventions of all commands: streams, exit codes, and output formats for terminals and pipes."""

import json
import os
import re
import socket

import pytest
from support.cli_environment import CLI_PATH
from support.fake_server import RESPONSE_TEXT

COLOR_PATTERN = re.compile(r"\x1b\[[0-9;]*3[1-7]m")


@pytest.mark.smoke
def test_help_lists_the_commands_and_a_typo_is_a_usage_error(cli):
    output = set(cli.run("--help").out.split())
    assert {"serve", "ps", "logs", "stop", "curl", "pull", "list", "info", "profiles", "rm", "login"} <= output
    assert "--profile" in cli.run("serve", "-h").out
    for args, suggestion in ((["serv"], "serve"), (["serve", "--folow"], "--follow")):
        result = cli.run_expecting_failure(*args)
        assert (result.code, result.out) == (2, "")
        assert re.search(f"Did you mean `(tt-model )?{suggestion}", result.err)


def test_piped_progress_is_plain_stderr_lines_with_rate_and_remaining_time(cli):
    cli.publish()
    cli.hub.throttle(total=200_000)
    process = cli.start("pull", cli.id, "--with-weights")
    process.wait_for(" left")
    cli.hub.throttle()
    result = process.wait()
    assert result.code == 0
    assert re.search(r"B of [\d.]+ MB, [\d.]+ .?B/s, .* left\n", result.err)
    assert "\x1b" not in result.err
    assert result.out.startswith("Pulled ")


def test_terminal_output_has_color_plain_responses_and_no_package_escape_sequences(cli, run_in_terminal):
    cli.publish(env={"STAND_IN_PRINT": r"\x1b]0;new title\x07visible"})
    serve_output = run_in_terminal("serve", cli.id, "--follow")
    assert COLOR_PATTERN.search(serve_output)
    for output in (serve_output, run_in_terminal("logs")):
        assert "visible" in output
        assert "new title" not in output
    assert run_in_terminal("curl").strip() == run_in_terminal("curl", "--stream").strip() == RESPONSE_TEXT
    assert not COLOR_PATTERN.search(run_in_terminal("--no-color", "stop"))
    assert not COLOR_PATTERN.search(run_in_terminal("run", code=2, env={"NO_COLOR": 1}))


def test_ndjson_mode_prints_progress_and_errors_as_json_lines(cli):
    cli.publish()
    cli.env["TT_MODEL_PROGRESS"] = "ndjson"
    events = [json.loads(line) for line in cli.run("serve", cli.id).err.splitlines()]
    assert {"step", "progress"} <= {event["event"] for event in events}
    assert all(event["package"] in (None, cli.id) for event in events)
    (container_event,) = (event for event in events if event["event"] == "container")
    assert (container_event["id"], container_event["endpoint"]) == (cli.get_container().id, cli.get_endpoint())
    error = json.loads(cli.run_expecting_failure("rm").err)
    assert (error["event"], error["cause"]) == ("error", f"{cli.id} is being served")


def test_missing_engine_is_reported_before_any_download_and_list_still_works(cli):
    cli.publish()
    cli.env["DOCKER_HOST"] = f"unix://{cli.cwd}/none"
    for args in (["pull", cli.id], ["serve", cli.id], ["ps"]):
        result = cli.run_expecting_failure(*args)
        assert (result.code, result.out) == (1, "")
        assert re.fullmatch(r"error: No Docker engine responds at .*\nhint: .*DOCKER_HOST.*\n", result.err)
    assert not any("/image/" in request.path for request in cli.hub.requests)
    assert "No packages are installed" in cli.run("list").out


def test_socket_permission_error_names_the_required_group(cli, tmp_path_factory):
    # A socket path must be short, and root can open any file until it drops CAP_DAC_OVERRIDE.
    path = tmp_path_factory.mktemp("s") / "docker.sock"
    command_prefix = ["setpriv", "--bounding-set=-dac_override", "--inh-caps=-all"] if os.getuid() == 0 else []
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(path))
        path.chmod(0)
        result = cli.run_expecting_failure(
            *command_prefix, CLI_PATH, "ps", program="env", env={"DOCKER_HOST": f"unix://{path}"}
        )
    assert "do not have permission" in result.err
    assert "usermod -aG docker" in result.err

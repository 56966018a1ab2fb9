"""The real `tt` CLI runs tt-model, in a network that contains only the loopback Hub and the servers."""

import json
import re

import pytest
from support import private_engines, tools
from support.cli_environment import CLI_PATH
from support.fake_server import RESPONSE_TEXT
from support.hub import UNLIMITED, Status

EXIT_TOOL_FAILED = 5
EXIT_USAGE = 2


@pytest.fixture(scope="module")
def private_engine():
    with private_engines.run_containerd_docker() as engine:
        yield engine


@pytest.fixture(scope="module")
def tt_executable():
    return tools.install_tt()


@pytest.fixture
def cli(private_engine, tmp_path):
    with private_engine.open_cli(tmp_path) as cli:
        cli.env |= {
            "TT_TOOL_BIN_TT_MODEL": str(CLI_PATH),
            "TT_TELEMETRY_DISABLED": "1",
            "TT_NO_UPDATE_CHECK": "1",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "TT_SERVE_READY_TIMEOUT": "60",
        }
        yield cli


@pytest.fixture
def run_tt(tt_executable, cli):
    def run_command(*args, code=0):
        result = cli.start(*args, program=tt_executable).wait()
        assert result.code == code, str(result)
        return result

    return run_command


def parse_checklist(result):
    """Return the checklist rows that `tt serve` printed."""
    return re.findall(r"^\s*([✓✗] .*?)(?:  .*)?$", result.err, re.MULTILINE)


def get_plain_text(result):
    """Return the output without the frames and line breaks of tt's panels."""
    return " ".join((result.out + result.err).replace("│", " ").split())


def test_package_is_pulled_described_served_queried_stopped_and_removed(cli, run_tt):
    package = cli.publish()
    run_tt("model", "pull", cli.id)
    assert cli.list_images() == [package.image.tag]
    assert (cli.snapshot / "config.json").exists()
    assert cli.id in run_tt("--offline", "model", "list", "--community", "--all", "--include-unverified", "--json").out
    assert cli.weights.id in run_tt("model", "info", cli.id).out
    for flags in ([], ["--json"]):
        profiles = run_tt("model", "profiles", cli.id, *flags).out
        assert all(name in profiles for name in ("p150", "p150x2", "p150x4"))

    served = run_tt("serve", cli.id, "--yes", "--json", "--port", 21000, "--", "--profile", "p150x2", "--seed", 7).json
    assert served["endpoint"] == "http://127.0.0.1:21000/v1"
    assert served["container"] in (cli.get_container().id, cli.get_container().name)
    server_info = cli.inspect()
    assert (server_info["nodes"], server_info["argv"][-2:]) == ([0, 1], ["--seed", "7"])
    running = run_tt("model", "ps", "--json").out
    assert all(value in running for value in (cli.id, "p150x2", "21000", "healthy"))
    assert "Application startup complete" in run_tt("model", "logs", cli.id).out
    assert RESPONSE_TEXT in run_tt("model", "curl", "Hello").out

    second_server = run_tt(
        "serve", cli.id, "--yes", "--json", "--port", 21000, "--", "--profile", "p150x2", "--seed", 7
    ).json
    assert (second_server["endpoint"], len(cli.list_containers())) == (served["endpoint"], 1)

    run_tt("model", "stop", cli.id)
    assert cli.list_containers() == []
    run_tt("model", "rm", cli.id, "--yes", "--include-weights")
    assert cli.list_images() == []
    assert not cli.snapshot.exists()
    assert cli.id not in json.loads((cli.home / ".cache/tt-model/installed.json").read_text())


def test_first_serve_shows_each_step_and_warning_once(cli, run_tt):
    cli.publish()
    served = run_tt("serve", cli.id, "--yes", "--", "--host", "0.0.0.0")
    checklist = parse_checklist(served)
    assert [sum(keyword in row for row in checklist) for keyword in ("image", "weights ready", "Warning")] == [
        1,
        1,
        1,
    ], checklist
    assert f"{cli.get_endpoint()}/v1" in served.out + served.err


def test_failed_image_download_is_marked_as_failed(cli, run_tt):
    package = cli.publish()
    cli.hub.inject_fault(f"image/blobs/sha256/{package.image.layers[-1][7:]}", Status(403), times=UNLIMITED)
    checklist = parse_checklist(run_tt("serve", cli.id, "--yes", code=EXIT_TOOL_FAILED))
    assert [row[0] for row in checklist if "image" in row] == ["✗"], checklist


def test_failed_startup_shows_its_cause(cli, run_tt):
    cli.publish()
    result = run_tt("serve", cli.id, "--yes", "--", "--no-such-flag", code=EXIT_USAGE)
    assert "rejected one of the arguments" in get_plain_text(result)
    run_tt("serve", cli.id, "--yes", "--", "--env", "STAND_IN_CRASH=ValueError: no room", code=EXIT_TOOL_FAILED)
    assert "ValueError: no room" in run_tt("model", "logs", cli.id).out


def test_busy_host_reports_the_device_user(cli, run_tt):
    cli.publish()
    cli.host.record_device_user(0, name="trainer")
    assert "trainer" in get_plain_text(
        run_tt("serve", cli.id, "--yes", "--", "--profile", "p150x4", code=EXIT_TOOL_FAILED)
    )
    assert cli.list_containers() == cli.list_images() == []


def test_print_and_detach_pass_through(cli, run_tt):
    cli.publish()
    assert run_tt("serve", cli.id, "--yes", "--print").out.startswith("docker run")
    assert cli.list_containers() == []
    detached = run_tt("serve", cli.id, "--yes", "--detach")
    assert f"{cli.get_endpoint()}/v1" in detached.out

import json
import socket
import subprocess
from dataclasses import replace
from types import SimpleNamespace

import pytest
from support.model_server import AS_VLLM

from ttmodel.evaluation.host_state import DeviceState, HostState, iter_differences
from ttmodel.servers.stopper import StopResult
from ttmodel.validation import schema

GPU_UUID = "GPU-0f1e2d3c-4b5a-6978-8796-a5b4c3d2e1f0"


def add_capabilities(manifest):
    manifest["container"]["serve"] |= {"capabilities": {"tool_parser": "x"}, "args": ["--reasoning-parser=y"]}


def read_outcomes(cli):
    report = json.loads((cli.cwd / "evidence/report.json").read_text())
    assert schema.find_problems(report, "qualify") == []
    subprocess.run(["sha256sum", "--quiet", "-c", "checksums.sha256"], cwd=cli.cwd / "evidence", check=True)
    return {check["name"]: check["outcome"] for check in report["checks"]}


@pytest.mark.smoke
def test_valid_package_qualifies_and_its_evidence_is_redacted(cli):
    private_values = [GPU_UUID, socket.gethostname(), "0000040B0A4D0000", "A51C0000ABCD0001", str(cli.home)]
    cli.publish(top=AS_VLLM, edit=add_capabilities, env={"MODEL_PRINT": " ".join(private_values)})
    (cli.cwd / "scores.json").write_text('{"results": {"gsm8k": {"exact_match,none": 0.25}}}')
    env = {"TT_MODEL_API_KEY": "open-sesame"}
    result = cli.run("qualify", cli.id, "--out", "evidence", "--scores", "scores.json", env=env)
    assert "is qualified" in result.out
    assert "0.2500" in result.out
    assert list(read_outcomes(cli).values()) == ["passed"] * 17
    assert cli.list_containers() == []
    texts = {file.name: file.read_text() for file in (cli.cwd / "evidence").iterdir()}
    assert [value for value in [*private_values, "open-sesame"] if f" {value}" in "".join(texts.values())] == []
    assert "Running on REDACTED_HOST_" in texts["server.log"]
    assert "key REDACTED_TOKEN_1" in texts["server.log"]
    first_exchange = json.loads(texts["exchanges.jsonl"].splitlines()[0])
    assert "France" in str(first_exchange["request"])
    assert "Paris" in str(first_exchange["reply"])


def test_existing_server_keeps_running_and_one_failed_check_disqualifies(cli):
    cli.publish(top=AS_VLLM, env={"MODEL_DEFECT": "no limit"})
    cli.run("serve", cli.id, "--profile", "p150")
    result = cli.run_expecting_failure("qualify", "--out", "evidence", "--json")
    assert result.code == 1
    assert "not qualified: context-limit did not pass" in result.err
    assert not result.json["qualified"]
    assert result.json["package"]["profile"] == "p150"
    assert "tool-batch" in [check["name"] for check in result.json["not_required"]]
    assert read_outcomes(cli)["host-restored"] == "passed"
    assert cli.get_container()


def test_failed_startup_leaves_evidence_and_no_container(cli):
    cli.publish(env={"STAND_IN_CRASH": "ValueError: on purpose"})
    assert "server.log" in cli.run_expecting_failure("qualify", cli.id, "--out", "evidence").err
    assert [read_outcomes(cli)[name] for name in ("start", "chat", "host-restored")] == ["error", "skipped", "passed"]
    assert "on purpose" in (cli.cwd / "evidence/server.log").read_text()
    assert cli.list_containers() == []


def test_interrupted_run_stops_the_server_and_does_not_qualify(cli):
    cli.publish(top=AS_VLLM, env={"MODEL_DEFECT": "hangs"})
    process = cli.start("qualify", cli.id, "--out", "evidence")
    process.wait_for("Check streaming")
    assert process.interrupt().code == 130
    assert [read_outcomes(cli)[name] for name in ("chat", "streaming")] == ["passed", "skipped"]
    assert cli.list_containers() == []


@pytest.mark.parametrize(
    ("changes", "killed", "expected_message"),
    [
        ({"servers": ("another",)}, False, None),
        ({"servers": ("qualified",)}, False, "still runs"),
        ({}, True, "not reset"),
        ({"devices": ()}, False, "has disappeared"),
        ({"devices": (DeviceState("blackhole", 0, 0, "19.4", 1),)}, False, "still holds"),
        ({"devices": (DeviceState("blackhole", 0, 0, None, 0),)}, False, "firmware"),
        ({"hugepages": 3}, False, "hugepages"),
        ({"drivers": {}}, False, "drivers"),
    ],
)
def test_host_state_differences_after_stop_are_detected(changes, killed, expected_message):
    before = HostState((DeviceState("blackhole", 0, 0, "19.4", 0),), {"tenstorrent": "2.10"}, 4, ())
    container = SimpleNamespace(id="qualified", device_numbers=(0,), tenstorrent_device_numbers=(0,))
    differences = iter_differences(before, replace(before, **changes), container, StopResult("", "", killed, ()))
    assert [expected_message in difference for difference in differences] == [True] * bool(expected_message)

"""Real vLLM behavior: it kills its engine, authenticates few routes, and may log no ready line."""

import httpx2
import pytest
from support.processes import wait_until

HANDLED_ERROR_LINE = (
    "2026-01-02 03:04:05.678 | critical | Always | TT_FATAL: Out of Memory: Not enough space (assert.hpp:104)"
)
BLOCKING_RESET_SCRIPT = """#!/usr/bin/python3
import os, time
while not os.path.exists("/dev/hugepages-1G/go"):
    time.sleep(0.02)
"""


def get_statuses(cli, key):
    """Return the status codes of /invocations without and with `key`, and the status code of /health."""
    with httpx2.Client(base_url=cli.get_endpoint(), trust_env=False) as client:
        header_sets = ({}, {"Authorization": f"Bearer {key}"})
        responses = [
            *(client.post("/invocations", json={}, headers=headers) for headers in header_sets),
            client.get("/health"),
        ]
    return [response.status_code for response in responses]


@pytest.mark.smoke
def test_key_protects_every_route_and_a_killed_engine_triggers_a_reset(cli):
    cli.publish(env={"PYTHONPATH": "/opt/model"})
    assert "is empty" in cli.run_expecting_failure("serve", cli.id, "--env", "VLLM_API_KEY=").err
    cli.run("serve", cli.id, "--env", "VLLM_API_KEY=sesame", "--", "--shutdown-timeout", "0")
    assert get_statuses(cli, "sesame") == [401, 200, 200]
    assert cli.inspect()["env"]["PYTHONPATH"].startswith("/opt/model:")
    stopped = cli.run("stop", "--json")
    assert [(stop_result["killed"], stop_result["reset"]) for stop_result in stopped.json] == [(True, [0, 1, 2, 3])]
    assert "engine process had to be killed" in stopped.err


@pytest.mark.parametrize("kind", ["vllm", "vllm-fork"])
def test_printed_command_for_an_old_vllm_starts_and_protects_every_route(cli, kind):
    cli.publish(kind=kind, top={"/opt/old/vllm-0.17.1.dist-info/METADATA": ""}, env={"PYTHONPATH": "/opt/old"})
    cli.run("pull", cli.id, "--with-weights")
    key_env = {"TT_MODEL_API_KEY": "sesame"}
    command = cli.run("serve", cli.id, "--print", env=key_env).out
    cli.start("-c", command, program="sh", env=key_env).wait_for("Starting vLLM API server")
    wait_until(lambda: cli.get_server_row()["state"] == "ready")
    assert get_statuses(cli, "sesame") == [401, 200, 200]
    assert [stop_result["killed"] for stop_result in cli.run("stop", "--json").json] == [False]


def test_server_becomes_ready_after_a_handled_error_without_a_ready_line(cli):
    cli.publish(env={"STAND_IN_PRINT": HANDLED_ERROR_LINE, "STAND_IN_DELAY": 1})
    cli.run("serve", cli.id, "--", "--uvicorn-log-level", "warning")
    assert b"startup complete" not in cli.get_container().logs()


def test_stop_reports_a_kill_that_the_fork_launcher_logged_previously(cli):
    cli.publish(kind="vllm-fork", env={"STAND_IN_PRINT": "  Did not exit after SIGTERM; sending SIGKILL."})
    cli.run("serve", cli.id)
    cli.get_container().stop()
    assert [stop_result["killed"] for stop_result in cli.run("stop", "--json").json] == [True]


@pytest.mark.parametrize("command", ["stop", "serve", "rm", "cache prune"])
def test_next_command_removes_the_reset_container_of_a_killed_stop(cli, command):
    def list_reset_containers(state):
        filters = {"name": f"{cli.name}.*--reset-", **({"status": state} if state else {})}
        return cli.engine.api.containers(all=True, filters=filters)

    cli.publish(top={"/usr/local/bin/tt-smi": BLOCKING_RESET_SCRIPT})
    cli.run("serve", cli.id, "--", "--shutdown-timeout", "0")
    server = cli.get_container()
    stop_process = cli.start("stop")
    wait_until(lambda: list_reset_containers("running"))
    stop_process.kill()
    server.remove()
    cli.run("stop")
    assert list_reset_containers("running")
    cli.host.get_path("/dev/hugepages-1G/go").touch()
    wait_until(lambda: not list_reset_containers("running"))
    cli.run(*command.split(), *([] if command == "cache prune" else [cli.id]))
    assert list_reset_containers(None) == []

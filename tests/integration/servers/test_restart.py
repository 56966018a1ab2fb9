"""Server settings persist: `serve` after a crash, `restart`, and `logs --previous`."""

import os
import signal
import time

import httpx2
import pytest
from support.manifests import LABEL
from support.processes import wait_until
from support.stacks import Chips, Stack, find_free_port, inject_fault
from support.users import create_user

API_KEY = "open-sesame"
FAILING_OPTIONS = ("--env", "STAND_IN_CRASH=ValueError: the pool is too small")


def inject_crash(cli):
    inject_fault(cli.get_endpoint(), "crash")
    wait_until(lambda: all(container.status == "exited" for container in cli.list_containers()))


def list_reservations(cli):
    return cli.engine.api.containers(
        all=True, filters={"label": [f"{LABEL}.hold", f"{LABEL}.host-root={cli.host.root}"]}
    )


@pytest.mark.smoke
def test_serve_after_a_crash_restores_settings_and_keeps_a_redacted_log(cli):
    cli.publish()
    options = ("--profile", "p150", "--env", "A=1", "--env", "MINE", "--", "--seed", "7")
    first = cli.run("serve", cli.id, "--json", *options, env={"TT_MODEL_API_KEY": API_KEY, "MINE": "private"}).json
    before = cli.inspect()
    assert "first run" in cli.run_expecting_failure("logs", "--previous").err
    inject_crash(cli)
    assert cli.get_server_row()["reason"] == "exit code 1: RuntimeError: crashed on request, with the key [hidden]"
    assert "--seed 7" in cli.run("serve", "--print").out

    result = cli.run("serve", cli.id)
    assert "Using the settings" in result.err
    assert "$TT_MODEL_API_KEY" in result.out
    after = cli.inspect()
    assert (cli.get_endpoint(), after["argv"], after["nodes"]) == (first["endpoint"], before["argv"], [0])
    assert [after["env"][name] for name in ("A", "MINE", "VLLM_API_KEY")] == ["1", "private", API_KEY]
    assert httpx2.get(f"{cli.get_endpoint()}/v1/models", trust_env=False).status_code == 401
    assert cli.run("logs", "--previous", "--tail", "1").out.endswith("with the key [hidden]\n")
    assert len(cli.list_containers()) == 1
    files = [path for path in cli.home.rglob("*") if path.is_file()]
    assert not [path for path in files if API_KEY.encode() in path.read_bytes() or b"private" in path.read_bytes()]


def test_only_ready_settings_are_saved_and_stop_discards_them(cli):
    cli.publish()
    cli.run_expecting_failure("serve", cli.id, *FAILING_OPTIONS)
    cli.run("serve", cli.id)
    cli.run("restart", "--env", "A=1")
    inject_crash(cli)
    assert "replace the settings" in cli.run_expecting_failure("serve", *FAILING_OPTIONS).err
    assert cli.get_server_row()["state"] == "exited"
    cli.run("serve")
    assert cli.inspect()["env"]["A"] == "1"
    assert len(cli.list_containers()) == 1

    inject_crash(cli)
    cli.run_expecting_failure("serve", *FAILING_OPTIONS)
    cli.run("stop")
    assert cli.list_containers() == []
    cli.run("serve")
    assert "A" not in cli.inspect()["env"]


def test_port_of_a_crashed_server_is_not_reassigned(cli):
    cli.publish()
    first = cli.run("serve", cli.id, "--profile", "p150", "--json").json
    inject_crash(cli)
    other = cli.run("serve", "--profile", "p150", "--name", "other", "--json").json
    restarted = cli.run("serve", "--json").json
    assert (restarted["endpoint"], restarted["devices"], other["devices"]) == (first["endpoint"], [1], [0])


def test_restart_merges_variables_replaces_arguments_and_changes_the_profile(cli):
    cli.publish()
    port = find_free_port()
    options = ("--profile", "p150", "--device-id", 2, "--port", port, "--name", "x", "--env", "A=1", "--env", "B=1")
    cli.run("serve", cli.id, *options, "--", "--seed", "7")
    cli.run("restart", "--env", "B=2")
    inspection = cli.inspect()
    assert inspection["env"]["A"] == "1"
    assert inspection["env"]["B"] == "2"
    assert inspection["argv"][-2:] == ["--seed", "7"]
    assert inspection["nodes"] == [2]
    server = cli.run("restart", cli.id, "--name", "x", "--profile", "p150x2", "--json", "--", "--other").json
    assert (server["profile"], server["name"], server["endpoint"]) == ("p150x2", "x", f"http://127.0.0.1:{port}")
    assert "--seed" not in cli.inspect()["argv"]
    assert len(cli.list_containers()) == 1
    cli.run("restart", "--")
    assert "--other" not in cli.inspect()["argv"]
    assert "no server named y" in cli.run_expecting_failure("restart", "--name", "y").err
    assert list_reservations(cli) == []


@pytest.mark.smoke
def test_failed_restart_restores_the_old_version_and_installs_nothing(cli):
    old = cli.publish()
    cli.run("serve", cli.id, "--env", "A=1")
    endpoint = cli.get_endpoint()
    cli.publish(version=2, env={"STAND_IN_CRASH": "ValueError: the pool is too small"})
    result = cli.run_expecting_failure("restart", "--refresh", "--env", "A=2")
    assert result.code == 1
    assert "the pool is too small" in result.err
    assert "old server is running again" in result.err
    assert cli.get_endpoint() == endpoint
    assert cli.inspect()["env"]["A"] == "1"
    assert cli.get_server_row()["revision"] == old.commit
    assert cli.run("list", "--json").json[0]["revision"] == old.commit
    assert "the pool is too small" in cli.run("logs", "--previous").out
    assert len(cli.list_containers()) == 1


@pytest.mark.smoke
def test_restart_refresh_installs_an_update_but_serve_only_suggests_it(cli):
    old = cli.publish()
    cli.run("serve", cli.id)
    new = cli.publish(version=2)
    cli.run("restart", "--refresh")
    (installed_package,) = cli.run("list", "--json").json
    assert cli.get_server_row()["revision"] == new.commit
    assert installed_package["revision"] == new.commit
    assert installed_package["previous_revision"] == old.commit
    cli.publish(version=3)
    assert "tt-model restart" in cli.run_expecting_failure("serve", "--refresh").err


def test_invalid_restart_stops_no_server(cli):
    cli.publish()
    cli.run("serve", cli.id, "--profile", "p150x2")
    other = cli.run("serve", "--profile", "p150", "--name", "other", "--json").json
    running = [(container.id, container.attrs["State"]["StartedAt"]) for container in cli.list_containers()]
    assert "needs 4 chips" in cli.run_expecting_failure("restart", "--profile", "p150x4").err
    assert "is in use" in cli.run_expecting_failure("restart", "--port", other["endpoint"].rpartition(":")[2]).err
    assert cli.run_expecting_failure("restart", cli.id, "--print").code == 2
    assert [(container.id, container.attrs["State"]["StartedAt"]) for container in cli.list_containers()] == running


def test_devices_stay_reserved_throughout_a_failed_restart_and_its_rollback(multi_user_cli):
    multi_user_cli.publish()
    chips = Chips(multi_user_cli)
    other_user = create_user(multi_user_cli, 61234)
    multi_user_cli.run("serve", multi_user_cli.id, "--env", "STAND_IN_SIGTERM=0.5", "--", "--shutdown-timeout", "0")
    queued_process = multi_user_cli.start("serve", multi_user_cli.id, "--profile", "p150", "--wait", **other_user)
    queued_process.wait_for("Wait for chips")
    restart_process = multi_user_cli.start("restart", multi_user_cli.id, *FAILING_OPTIONS)
    for step in ("Reset devices", "old version and settings are being restored"):
        restart_process.wait_for(step)
        os.kill(restart_process.pid, signal.SIGSTOP)
        with pytest.raises(AssertionError):
            wait_until(lambda: not queued_process.running, timeout=2)
        os.kill(restart_process.pid, signal.SIGCONT)
    assert restart_process.wait().code == 1
    assert chips.read_events() == ["boot", "reset", "boot", "boot"]
    assert set(chips.read_events("uid")) == {0}
    multi_user_cli.run("stop", multi_user_cli.id)
    assert queued_process.wait().code == 0


def test_killed_restart_blocks_no_user_and_keeps_the_settings(multi_user_cli):
    multi_user_cli.publish()
    chips = Chips(multi_user_cli)
    multi_user_cli.run("serve", multi_user_cli.id, "--env", "A=1")
    multi_user_cli.start("restart", multi_user_cli.id, die_at=("http.client.send", "/rename")).wait()
    multi_user_cli.start("restart", multi_user_cli.id, die_at=("os.rename", "tt-model-cache.json")).wait()
    assert list_reservations(multi_user_cli)
    for container in multi_user_cli.list_containers():
        container.stop()
    other_user = create_user(multi_user_cli, 61235)
    multi_user_cli.run("serve", multi_user_cli.id, **other_user)
    multi_user_cli.run("stop", multi_user_cli.id, **other_user)
    multi_user_cli.run("serve", multi_user_cli.id)
    assert list_reservations(multi_user_cli) == []
    assert multi_user_cli.inspect()["env"]["A"] == "1"
    assert len(multi_user_cli.list_containers()) == 1
    assert "collision" not in chips.read_events()


def test_a_server_of_the_first_release_is_reused_and_stopped_but_not_restarted(cli):
    cli.publish()
    cli.run("pull", cli.id, "--with-weights")
    command = cli.run("serve", "--profile", "p150", "--print", "--json").json["command"]
    newer_labels = [f"{LABEL}.{name}=" for name in ("request", "revision", "ready-line", "kind")]
    lines = [line for line in command.split("\n") if not any(label in line for label in newer_labels)]
    cli.run("-c", "\n".join(lines).replace(" run", " run -d", 1), program="sh")
    wait_until(lambda: cli.get_server_row()["state"] == "ready")
    assert "already running" in cli.run("serve").err
    assert "did not record its settings" in cli.run_expecting_failure("restart").err
    cli.run("stop")
    assert cli.list_containers() == []


@pytest.mark.parametrize("command_name", ["serve", "restart"])
def test_last_ready_settings_are_restored_after_a_detached_profile_change_fails(cli, command_name):
    cli.publish()
    cli.run("serve", cli.id, "--profile", "p150", "--env", "A=1")
    cli.run("restart", "--profile", "p150x2", "--detach", *FAILING_OPTIONS)
    wait_until(lambda: cli.get_server_row()["state"] == "exited")
    assert cli.run(command_name, "--json").json["profile"] == "p150"
    assert cli.inspect()["env"]["A"] == "1"
    assert len(cli.list_containers()) == 1
    inject_crash(cli)
    assert "crashed on request" in cli.run("logs", "--previous").out


def test_concurrent_commands_detect_a_restart_between_its_two_containers(cli):
    cli.publish()
    cli.run("serve", cli.id, "--profile", "p150", "--env", "STAND_IN_SIGTERM=0.5")

    def start_paused_restart(*options):
        restart_process = cli.start("restart", *options)
        restart_process.wait_for("Stop tt-model")
        time.sleep(0.1)
        os.kill(restart_process.pid, signal.SIGSTOP)
        wait_until(lambda: cli.list_containers()[0].status == "exited")
        return restart_process

    restart_process = start_paused_restart("--env", "A=2")
    serve_process = cli.start("serve")
    serve_process.wait_for("Waiting for a restart")
    assert "being restarted" in cli.run_expecting_failure("rm", cli.id).err
    assert "already being restarted" in cli.run_expecting_failure("restart").err
    os.kill(restart_process.pid, signal.SIGCONT)
    assert (restart_process.wait().code, serve_process.wait().code, cli.inspect()["env"]["A"]) == (0, 0, "2")

    restart_process = start_paused_restart()
    cli.run("stop")
    os.kill(restart_process.pid, signal.SIGCONT)
    assert restart_process.wait().code == 1
    assert cli.list_containers() == []


def test_update_that_becomes_ready_after_an_interrupt_is_installed(cli):
    cli.publish()
    chips = Chips(cli)
    cli.run("serve", cli.id)
    new = cli.publish(version=2)
    with chips.inject_startup_fault("slow"):
        restart_process = cli.start("restart", "--refresh")
        restart_process.wait_for(f"Start {cli.id}")
        wait_until(lambda: len(chips.read_events()) == 2)
        assert restart_process.interrupt().code == 130
    assert cli.run("serve", "--json").json["revision"] == new.commit


@pytest.mark.parametrize("in_stack", [False, True], ids=["restart", "up"])
def test_server_moves_off_a_device_that_another_tool_reserved(cli, in_stack):
    package = cli.publish()
    stack = Stack(cli).write(chat={})
    if in_stack:
        stack.run_up()
    else:
        cli.run("serve", cli.id, "--profile", "p150")
    label = {f"{LABEL}.devices": "0", f"{LABEL}.host-root": str(cli.host.root)}
    other = cli.engine.containers.run(package.image.tag, ["http-server"], detach=True, labels=label)
    try:
        if in_stack:
            stack.write(chat={"env": {"A": "2"}}).run_up()
        else:
            cli.run("restart", "--device-id", 1)
        assert [server["devices"] for server in cli.run("ps", "--json").json if server["package"] == cli.id] == [[1]]
    finally:
        other.remove(force=True)

"""Serves on Docker's containerd store and on Podman."""

import os
import re
import time

import pytest
from support.fake_server import RESPONSE_TEXT
from support.processes import wait_until
from support.pulls import pull_package
from support.stacks import Stack

from ttmodel.engine import containers
from ttmodel.engine.client import ContainerEngine
from ttmodel.settings import Settings


def is_podman(cli):
    return "CONTAINERS_CONF" in cli.env


def test_server_gets_devices_port_and_mounts_and_supports_ps_logs_and_stop(private_engine_cli):
    private_engine_cli.publish(env={"STAND_IN_SIGTERM": 0.2})
    server = private_engine_cli.run(
        "serve", private_engine_cli.id, "--profile", "p150x2", "--device-id", "2,3", "--port", 21000, "--json"
    ).json
    assert (server["state"], server["endpoint"]) == ("ready", "http://127.0.0.1:21000")
    server_info = private_engine_cli.inspect()
    assert (server_info["nodes"], server_info["uid"], server_info["boots"]) == ([2, 3], os.getuid(), 1)
    assert private_engine_cli.get_container().ports["21000/tcp"] == [{"HostIp": "127.0.0.1", "HostPort": "21000"}]
    config = private_engine_cli.inspect(
        f"/hf/hub/{private_engine_cli.snapshot.parents[1].name}/snapshots/{private_engine_cli.weights.pin}/config.json"
    )
    assert (config["read"], config["write"]) == (True, False)

    [row] = private_engine_cli.run("ps", "--json").json
    assert (row["package"], row["state"], row["devices"]) == (private_engine_cli.id, "ready", [2, 3])
    assert "Application startup complete" in private_engine_cli.run("logs").out
    assert RESPONSE_TEXT in private_engine_cli.run("curl", "Hello").out
    second_result = private_engine_cli.run(
        "serve", private_engine_cli.id, "--profile", "p150x2", "--device-id", "2,3", "--port", 21000
    )
    assert "already running" in second_result.err
    assert (
        "21000 is in use"
        in private_engine_cli.run_expecting_failure(
            "serve", private_engine_cli.id, "--profile", "p150", "--port", 21000
        ).err
    )
    private_engine_cli.run_expecting_failure("rm", private_engine_cli.id)

    logs_process = private_engine_cli.start("logs", "--follow")
    logs_process.wait_for("Application startup complete")
    [stopped] = private_engine_cli.run("stop", "--json").json
    assert (stopped["killed"], stopped["reset"]) == (False, [])
    assert logs_process.wait().code == 0
    assert private_engine_cli.list_containers() == []


def test_a_cpu_server_gets_shared_memory_and_a_restart_policy(private_engine_cli):
    private_engine_cli.publish(kind="vllm")
    private_engine_cli.run("serve", private_engine_cli.id, "--restart")
    host_config = private_engine_cli.get_container().attrs["HostConfig"]
    assert (host_config["ShmSize"], host_config["RestartPolicy"]["Name"]) == (1 << 30, "unless-stopped")
    private_engine_cli.run("stop")
    assert private_engine_cli.list_containers() == []


@pytest.mark.parametrize("flags", [[], ["--restart"]], ids=["once", "restart"])
def test_failed_startup_reports_its_cause_keeps_its_log_and_allows_a_retry(private_engine_cli, flags):
    private_engine_cli.publish()
    cause = "ValueError: no room for the KV cache"
    assert (
        cause
        in private_engine_cli.run_expecting_failure(
            "serve", private_engine_cli.id, *flags, "--env", f"STAND_IN_CRASH={cause}"
        ).err
    )
    log = private_engine_cli.run("logs", private_engine_cli.id)
    assert cause in log.out
    assert private_engine_cli.run("serve", private_engine_cli.id, "--json").json["state"] == "ready"


def test_fatal_log_line_stops_a_container_that_is_still_running(private_engine_cli):
    private_engine_cli.publish(
        env={"STAND_IN_HANG": "Waiting for lock 'CHIP_IN_USE_0_PCIe' which is currently held by TID: 7"}
    )
    assert "CHIP_IN_USE" in private_engine_cli.run_expecting_failure("serve", private_engine_cli.id).err
    assert [container.status for container in private_engine_cli.list_containers()] in (["exited"], ["stopped"])


def test_six_concurrent_serves_on_four_chips_start_four_servers_and_reject_two(private_engine_cli):
    private_engine_cli.publish()
    pull_package(private_engine_cli)
    processes = [
        private_engine_cli.start("serve", private_engine_cli.id, "--profile", "p150", "--name", f"n{index}", "--json")
        for index in range(6)
    ]
    results = [process.wait() for process in processes]
    assert sorted(result.code for result in results) == [0, 0, 0, 0, 1, 1], "\n".join(map(str, results))
    for failure in (result for result in results if result.code):
        assert "device 0: held by container" in failure.err, str(failure)
    assert sorted(
        private_engine_cli.inspect(container=container)["nodes"] for container in private_engine_cli.list_containers()
    ) == [[0], [1], [2], [3]]
    assert len({result.json["endpoint"] for result in results if not result.code}) == 4


def test_unmanaged_container_reserves_its_mounted_device_nodes(private_engine_cli):
    """Use a mount: Podman reports `--device` nodes by device number, and all fake nodes have that of /dev/null."""
    package = private_engine_cli.publish()
    pull_package(private_engine_cli)
    options = {
        "volumes": [f"{private_engine_cli.host.get_path('/dev/tenstorrent')}:/dev/tenstorrent"],
        "ipc_mode": "host",
    }
    private_engine_cli.engine.containers.run(
        package.image.tag, ["http-server"], name=private_engine_cli.name, detach=True, **options
    )
    assert (
        f"container {private_engine_cli.name}"
        in private_engine_cli.run_expecting_failure("serve", private_engine_cli.id, "--profile", "p150x4").err
    )


def test_a_killed_server_has_its_boards_reset(private_engine_cli):
    private_engine_cli.publish(env={"STAND_IN_SIGTERM": "ignore"})
    private_engine_cli.run("serve", private_engine_cli.id, "--profile", "p150x2")
    [stopped] = private_engine_cli.run("stop", "--timeout", 1, "--json").json
    assert (stopped["killed"], stopped["reset"]) == (True, [0, 1])
    assert private_engine_cli.engine.api.containers(all=True) == []


def test_doctor_reports_the_engine(private_engine_cli):
    checks = private_engine_cli.run("doctor", "--json").json["checks"]
    assert re.match(
        r"podman 5\." if is_podman(private_engine_cli) else r"docker .*containerd store", checks[0]["detail"]
    )
    assert [check for check in checks if check["state"] == "problem"] == []
    assert any(private_engine_cli.engine.info()["DockerRootDir"] in check["detail"] for check in checks)


@pytest.mark.parametrize("home", ["plain", """a b, 'e' "f" ü""", "c:d"], ids=["plain", "comma", "colon"])
def test_printed_command_runs_with_the_native_engine_client(private_engine_cli, home):
    private_engine_cli.env["HOME"] = str(private_engine_cli.home / home)
    (private_engine_cli.home / home).mkdir()
    private_engine_cli.publish()
    command = private_engine_cli.run("serve", private_engine_cli.id, "--print", "--profile", "p150x2").out
    assert command.split()[:2] == ["podman" if is_podman(private_engine_cli) else "docker", "run"]
    pull_package(private_engine_cli)
    private_engine_cli.start("-c", command, program="sh").wait_for("Application startup complete")
    assert (private_engine_cli.inspect()["nodes"], private_engine_cli.inspect()["boots"]) == ([0, 1], 1)
    assert [server["package"] for server in private_engine_cli.run("stop", "--json").json] == [private_engine_cli.id]
    private_engine_cli.run("serve", private_engine_cli.id, "--profile", "p150x2")
    assert private_engine_cli.inspect()["boots"] == 2
    config = private_engine_cli.inspect(
        f"/hf/hub/{private_engine_cli.snapshot.parents[1].name}/snapshots/{private_engine_cli.weights.pin}/config.json"
    )
    assert (config["read"], config["write"]) == (True, False)


def test_mount_path_that_podman_would_misparse_is_rejected(podman, tmp_path):
    with podman.open_cli(tmp_path) as cli:
        cli.publish()
        result = cli.run_expecting_failure("serve", cli.id, env={"HF_HUB_CACHE": cli.home / "a:b,c"})
        assert "Podman cannot mount" in result.err
        assert cli.list_containers() == []


def test_container_stopped_between_podman_restarts_stays_stopped(podman, tmp_path):
    with podman.open_cli(tmp_path) as cli:
        cli.publish()
        pull_package(cli)
        engine = ContainerEngine(Settings(cli.env))
        (image,) = cli.list_images()
        for _ in range(5):
            failing_command = ["python3", "-c", "raise SystemExit(1)"]
            container = cli.engine.containers.run(
                image, failing_command, detach=True, restart_policy={"Name": "always"}
            )
            container_info = containers.inspect_container(engine, container.id)
            wait_until(
                lambda container_info=container_info: (
                    not containers.inspect_container(engine, container_info.id).is_active
                ),
                timeout=120,
            )
            containers.stop_container(engine, container_info, 5)
            start_time = containers.inspect_container(engine, container.id).started
            time.sleep(0.5)
            assert containers.inspect_container(engine, container.id).started == start_time
            container.remove()


def test_restart_and_stack_reserve_chips_and_roll_back_after_a_failed_startup(private_engine_cli):
    private_engine_cli.publish()
    crash_env = {"STAND_IN_CRASH": "ValueError: on purpose"}
    private_engine_cli.run("serve", private_engine_cli.id, "--profile", "p150x2", "--restart", "--env", "A=1")
    assert (
        "running again" in private_engine_cli.run_expecting_failure("restart", "--env", "STAND_IN_CRASH=ValueError").err
    )
    private_engine_cli.run("restart", "--env", "B=2")
    assert [private_engine_cli.inspect()["env"][name] for name in "AB"] == ["1", "2"]

    stack = Stack(private_engine_cli).write(chat={"profile": "p150x2"})
    stack.run_up()
    assert "serving again" in stack.write(chat={"profile": "p150x2", "env": crash_env}).run_up_expecting_failure().err
    stack.list_replicas("chat")[0].kill()
    wait_until(lambda: stack.is_responding("chat"), timeout=60)
    private_engine_cli.run("stop", "--all")
    assert private_engine_cli.engine.containers.list(all=True) == []
    assert not [image for image in private_engine_cli.engine.images.list() if "reservation" in str(image.tags)]

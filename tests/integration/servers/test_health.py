"""The states that `ps` and `doctor` report for long-running servers."""

import json

import pytest
from support.manifests import LABEL
from support.processes import wait_until
from support.stacks import Chips, Stack, inject_fault
from support.users import create_user


@pytest.mark.smoke
def test_previously_ready_server_that_stops_responding_is_unhealthy(cli):
    cli.publish()
    cli.run("serve", cli.id, "--detach")
    container = cli.get_container()
    host_config = container.attrs["HostConfig"]
    assert host_config["Init"]
    assert "max-size" in host_config["LogConfig"]["Config"]
    wait_until(lambda: b"startup complete" in container.logs())
    inject_fault(cli.get_endpoint(), "sicken")
    assert cli.get_server_row()["state"] == "unhealthy"


def test_repeated_startup_failures_are_a_crash_loop_but_one_crash_is_not(cli):
    cli.publish()
    chips = Chips(cli)
    cli.run("serve", cli.id, "--restart")
    with chips.inject_startup_fault("slow"):
        inject_fault(cli.get_endpoint(), "crash")
        wait_until(lambda: chips.read_events() == ["boot", "boot"])
        assert (cli.get_server_row()["state"], cli.get_server_row()["restarts"]) == ("starting", 1)
        assert cli.run("logs", "--previous").out.endswith("crashed on request, with the key None\n")
        (chips.directory / "broken").touch()
    wait_until(lambda: len(chips.read_events()) > 3)
    with chips.inject_startup_fault("slow"):
        (chips.directory / "broken").unlink()
        assert cli.get_server_row()["state"] == "crash-looping"
        assert cli.get_server_row()["reason"]
    wait_until(lambda: cli.get_server_row()["state"] == "ready")


def test_stopped_auto_restart_server_reserves_devices_only_if_it_was_ready(cli):
    cli.publish()
    cli.run_expecting_failure("serve", cli.id, "--restart", "--name", "broken", "--env", "STAND_IN_CRASH=ValueError")
    cli.run("serve", "--restart")
    cli.get_container().stop()
    assert "a restart pending" in cli.run_expecting_failure("serve", "--profile", "p150", "--name", "other").err
    cli.run("serve")
    assert cli.get_container().attrs["HostConfig"]["RestartPolicy"]["Name"] == "unless-stopped"


def test_doctor_fails_if_a_device_is_reserved_twice(cli):
    package = cli.publish()
    cli.run("serve", cli.id, "--profile", "p150")

    def list_reservation_problems():
        checks = json.loads(cli.start("doctor", "--json").wait().out)["checks"]
        return [check["detail"] for check in checks if check["name"] == "reservations" and check["state"] == "problem"]

    assert list_reservation_problems() == []
    device = f"{cli.host.root}/dev/tenstorrent/0:/dev/tenstorrent/0"
    cli.engine.containers.run(package.image.tag, ["http-server"], devices=[device], detach=True, name=f"{cli.name}-x")
    (problem,) = list_reservation_problems()
    assert problem.startswith("device 0 is booked by")
    assert f"{cli.name}-x" in problem


def test_ps_and_stop_all_distinguish_server_owners(multi_user_cli):
    multi_user_cli.publish()
    owner = create_user(multi_user_cli, 61236)
    other_user = create_user(multi_user_cli, 61237)
    assert "no servers" in multi_user_cli.run_expecting_failure("ps", "--check", **owner).err
    stack = Stack(multi_user_cli).write(chat={})
    stack.file.parent.chmod(0o777)
    multi_user_cli.run("up", "-f", stack.file, **owner)
    for user in (owner, other_user):
        multi_user_cli.run("serve", multi_user_cli.id, "--profile", "p150", **user)
    multi_user_cli.run("ps", "--check", **owner)
    rows = [
        server
        for server in multi_user_cli.run("ps", "--all-users", "--json", **owner).json
        if server["package"] == multi_user_cli.id
    ]
    assert [(row["owner"], bool(row["model"])) for row in rows] == [
        ("61236", True),
        ("61236", True),
        ("61237", False),
    ]

    inject_fault(rows[1]["endpoint"], "sicken")
    assert "--profile p150: unhealthy" in multi_user_cli.run_expecting_failure("ps", "--check", **owner).err
    assert "no longer responds" in multi_user_cli.run_expecting_failure("serve", multi_user_cli.id, **owner).err
    assert len(multi_user_cli.run("stop", "--all", "--json", **owner).json) == 2
    assert multi_user_cli.run("ps", "--json", **owner).json == []
    assert not stack.is_listening()
    assert [container.labels[f"{LABEL}.owner"] for container in multi_user_cli.list_containers()] == ["61237"]


def test_failed_serve_or_restart_keeps_the_restart_policy(cli):
    cli.publish()
    chips = Chips(cli)
    cli.run("serve", cli.id, "--restart")
    with chips.inject_startup_fault("broken"):
        inject_fault(cli.get_endpoint(), "crash")
        cli.run_expecting_failure("serve")
        assert "did not start either" in cli.run_expecting_failure("restart").err
    wait_until(lambda: cli.get_server_row()["state"] == "ready")

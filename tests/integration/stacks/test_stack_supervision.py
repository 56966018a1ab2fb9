"""The gateway restarts failed replicas."""

import socket
import time

import pytest
from support.processes import wait_until
from support.stacks import Chips, Stack, inject_fault


@pytest.fixture
def chips(cli):
    cli.create_host("p150", 1)
    cli.publish()
    return Chips(cli)


def test_killed_replica_restarts_after_a_reset_and_gets_no_traffic_meanwhile(cli, chips):
    stack = Stack(cli).write(chat={"env": {"A": "1"}})
    stack.run_up()
    port = int(cli.get_endpoint().rpartition(":")[2])
    stack.write(chat={"env": {"A": "an edit that was never brought up"}})
    with chips.inject_startup_fault("slow"):
        replica = cli.get_container()
        replica.kill()
        replica.wait()
        with socket.create_server(("127.0.0.1", port)) as listener:
            response = stack.post("chat")
            listener.setblocking(False)
            with pytest.raises(BlockingIOError):
                listener.accept()
        assert response.status_code == 503
        assert response.headers["Retry-After"]
    wait_until(lambda: stack.is_responding("chat"))
    assert chips.read_events() == ["boot", "reset", "boot"]
    assert stack.get_env_values("chat", "A") == ["1"]
    assert stack.list_rows()[0]["restarts"] == 1
    assert 'tt_model_restarts_total{model="chat"} 1.0' in stack.client.get(f"{stack.url}/metrics").text


def test_unresponsive_replica_is_restarted_only_after_unhealthy_after(cli, chips):
    stack = Stack(cli).write({"unhealthy_after": 600}, chat={})
    stack.run_up()
    inject_fault(cli.get_endpoint(), "sicken")
    wait_until(lambda: not stack.is_responding("chat"))
    time.sleep(1)
    assert chips.read_events() == ["boot"]
    stack.write({"unhealthy_after": 1}, chat={}).run_up()
    assert chips.read_events() == ["boot", "boot"]
    assert stack.is_responding("chat")
    assert "did not respond to its health check" in cli.run("logs", stack.name).out


def test_crash_loop_backs_off_keeps_its_device_and_is_reported(cli, chips):
    stack = Stack(cli).write(chat={})
    stack.run_up()
    with chips.inject_startup_fault("broken"):
        inject_fault(cli.get_endpoint(), "crash")
        wait_until(lambda: "started again in 2.0s" in cli.run("logs", stack.name).out)
        assert len(chips.read_events()) == 3
        assert stack.list_rows()[0]["state"] == "crash-looping"
        assert "the chip is broken" in stack.list_rows()[0]["reason"]
        assert "held by" in cli.run_expecting_failure("serve", cli.id, "--profile", "p150").err
        assert "the chip is broken" in stack.run_up_expecting_failure().err
    stack.run_up()
    assert stack.is_responding("chat")


def test_next_up_restarts_replicas_that_exited_with_the_gateway(cli, chips):
    stack = Stack(cli).write(chat={})
    stack.run_up()
    stack.kill_gateway()
    cli.get_container().kill()
    stack.run_up()
    assert stack.is_responding("chat")
    assert chips.read_events() == ["boot", "reset", "boot"]


def test_replica_restarts_on_another_port_if_its_port_is_in_use(cli, chips):
    stack = Stack(cli).write(chat={})
    stack.run_up()
    port = int(cli.get_endpoint().rpartition(":")[2])
    stack.kill_gateway()
    cli.get_container().stop()
    with socket.create_server(("127.0.0.1", port)):
        stack.run_up()
    assert stack.is_responding("chat")
    assert len(cli.list_containers()) == 1


def test_replica_of_an_interrupted_up_is_supervised_and_reserves_its_device_once(cli, chips):
    stack = Stack(cli).write(chat={})
    stack.run_up()
    with chips.inject_startup_fault("slow"):
        process = cli.start("up", "-f", stack.write(chat={"env": {"A": "1"}}).file)
        wait_until(lambda: len(chips.read_events()) == 2)
        stack.kill_gateway()
        wait_until(stack.is_listening)
        assert "keep running" in process.interrupt().err
    wait_until(lambda: stack.is_responding("chat"))
    assert "is booked by" not in cli.start("doctor").wait().out
    cli.get_container().kill()
    wait_until(lambda: len(chips.read_events()) == 4 and stack.is_responding("chat"))
    assert chips.read_events() == ["boot", "boot", "reset", "boot"]
    assert stack.get_env_values("chat", "A") == ["1"]


def test_startup_timeout_terminates_the_replica_and_resets_its_device(cli, chips):
    stack = Stack(cli).write(chat={"env": {"STAND_IN_SIGTERM": "die"}})
    cli.run("up", "-f", stack.file, env={"TT_MODEL_READY_TIMEOUT": 8})
    with chips.inject_startup_fault("slow"):
        inject_fault(cli.get_endpoint(), "crash")
        wait_until(lambda: len(chips.read_events()) > 2, timeout=60)
    wait_until(lambda: stack.is_responding("chat"))
    assert chips.read_events() == ["boot", "boot", "reset", "boot"]

"""`up` and `down`, with a real gateway and engine."""

import os
import shutil
import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.disks import mount_small_disk
from support.engine_proxy import run_engine_proxy
from support.processes import wait_until
from support.stacks import Chips, Stack, find_free_port

from ttmodel.utils.resources import DEFAULT_STARTER

FAILING_ENV = {"STAND_IN_CRASH": "ValueError: the pool is too small"}


def get_sorted_ids(containers):
    return sorted(container.id for container in containers)


@pytest.mark.smoke
def test_gateway_routes_by_model_name_until_the_stack_is_down(cli):
    package = cli.publish()
    stack = Stack(cli).write({"api_keys": "keys.txt"}, chat={}, embed={"args": ["--served-model-name", "bge"]})
    stack.file.with_name("keys.txt").write_text("sesame\n")
    cli.run("up", "-f", stack.file, env={"TT_MODEL_API_KEY": "sesame"})
    response_models = [stack.post(name, "sesame").json()["model"] for name in ("chat", "embed", "bge")]
    assert response_models == [cli.weights.id, "bge", "bge"]
    assert stack.post("chat").status_code == 401
    assert stack.get_env_values("chat", "VLLM_API_KEY") != ["sesame"]
    assert package.commit in stack.lock.read_text()
    assert [(row["profile"], row["state"]) for row in stack.list_rows()] == [
        *[("p150", "ready")] * 2,
        ("gateway", "ready"),
    ]
    assert "gateway listens" in cli.run("logs", stack.name).out
    assert "startup complete" in cli.run("logs", stack.name, "--name", "embed").out
    for command in ("stop", "restart", "rm"):
        assert f"tt-model down {stack.name}" in cli.run_expecting_failure(command, cli.id).err

    stack.file.unlink()
    assert len(cli.run("down", "-f", stack.file, "--json").json) == 2
    assert cli.list_containers() == []
    assert not stack.is_listening()
    assert "is not up" in cli.run("down", stack.name).out


@pytest.mark.smoke
def test_unsatisfiable_stack_downloads_and_starts_nothing(cli):
    cli.publish()
    stack = Stack(cli)
    assert "needs 5 chips" in stack.write(chat={"replicas": 5}).run_up_expecting_failure().err
    assert "Model chat: " in stack.write(chat={"profile": "p15"}).run_up_expecting_failure().err
    assert "keys.txt cannot be read" in stack.write({"api_keys": "keys.txt"}, chat={}).run_up_expecting_failure().err
    with socket.create_server(("127.0.0.1", stack.port)):
        assert f"Port {stack.port} is in use" in stack.write(chat={}).run_up_expecting_failure().err
    assert (
        "needs 5 chips"
        in stack.write(chat={"replicas": 5}, tiny={"package": DEFAULT_STARTER}).run_up_expecting_failure().err
    )
    cli.host.write("/sys/kernel/mm/hugepages/hugepages-1048576kB/nr_hugepages", 2)
    assert (
        "has 2 hugepages of 1 GiB, but needs 3"
        in stack.write(chat={"replicas": 2}, embed={}).run_up_expecting_failure().err
    )
    plan = stack.write(chat={"replicas": 2}).run_up("--dry-run", "--json").json
    assert [(step["action"], step["devices"]) for step in plan["steps"]] == [("start", [0]), ("start", [1])]
    assert plan["bytes_to_fetch"] > 500_000
    assert cli.list_images() == []
    assert not (cli.snapshot.exists() or stack.lock.exists() or stack.is_listening())


def test_engine_must_have_free_space_for_all_images_together(cli):
    names = [f"{cli.id}-{number}" for number in range(2)]
    for name in names:
        cli.publish(id=name, top={"/large": os.urandom(20_000_000)})
    disk = cli.directory / "engine"
    disk.mkdir()
    with mount_small_disk(disk) as mounted, run_engine_proxy(cli, DockerRootDir=str(disk)) as proxy:
        if not mounted:
            pytest.skip("needs root, to mount a small disk")
        cli.env["DOCKER_HOST"] = proxy.url
        stack = Stack(cli)
        stack.write(a={"package": names[0]}).run_up("--dry-run")
        message = (
            stack.write(a={"package": names[0]}, b={"package": names[1]}).run_up_expecting_failure("--dry-run").err
        )
    assert f"Not enough disk space on {disk}" in " ".join(message.split())


def test_a_first_up_that_fails_leaves_nothing_running_and_keeps_the_log(cli):
    cli.publish()
    stack = Stack(cli).write(chat={"env": FAILING_ENV})
    result = stack.run_up_expecting_failure()
    assert result.code == 1
    assert "Model chat: The server failed to start: ValueError: the pool" in result.err
    assert "Traceback" in cli.run(result.err.split()[-1], program="cat").out
    assert cli.list_containers() == []
    assert not stack.is_listening()
    assert not stack.lock.exists()


def test_second_up_replaces_only_changed_models_and_no_request_fails(cli):
    cli.create_host("p150", 3)
    cli.publish()
    stack = Stack(cli).write(same={}, edited={"env": {"A": "1"}}, gone={})
    stack.run_up()
    unchanged_ids = get_sorted_ids(stack.list_replicas("same"))
    assert "Nothing has changed" in stack.run_up().out
    with stack.generate_traffic("edited") as statuses, ThreadPoolExecutor() as pool:
        slow_request = pool.submit(stack.post, "edited", pause=5)
        stack.write(same={}, edited={"env": {"A": "2"}}).run_up()
        assert slow_request.result().status_code == 200
        stack.write(same={}, edited={"env": {"A": "2"}, "replicas": 2}).run_up()
        stack.write(same={}, edited={"env": {"MY_KEY": "3"}, "replicas": 2}).run_up()
        stack.write(same={}, edited={"env": {"MY_KEY": "4"}, "replicas": 2}).run_up()
    assert set(statuses) == {200}
    assert stack.get_env_values("edited", "MY_KEY") == ["4", "4"]
    assert get_sorted_ids(stack.list_replicas("same")) == unchanged_ids
    assert stack.post("gone").status_code == 404


def test_failed_update_rolls_back_every_model_to_the_locked_version(cli):
    cli.create_host("p150", 2)
    working_package = cli.publish()
    other = cli.publish(id=f"{cli.id}-b")
    stack = Stack(cli).write(chat={}, embed={"package": other.id})
    stack.run_up()
    lock = stack.lock.read_bytes()
    cli.publish(version=2, env=FAILING_ENV)
    cli.publish(version=2, id=other.id)
    result = stack.run_up_expecting_failure("--update")
    assert "The old replica is serving again" in result.err
    assert stack.lock.read_bytes() == lock
    assert {row["revision"] for row in stack.list_rows()} == {working_package.commit, other.commit, None}
    assert stack.is_responding("chat")
    assert stack.is_responding("embed")
    assert "Nothing has changed" in stack.run_up().out
    assert {package["revision"] for package in cli.run("list", "--json").json} == {working_package.commit, other.commit}


def test_failed_up_also_rolls_back_revisions_named_in_the_file(cli):
    cli.create_host("p150", 2)
    working_package = cli.publish()
    other = cli.publish(id=f"{cli.id}-b")
    stack = Stack(cli).write(chat={}, embed={"package": other.id})
    stack.run_up()
    failing_package = cli.publish(version=2, env=FAILING_ENV)
    newer = cli.publish(version=2, id=other.id)
    stack.write(chat={"package": f"{cli.id}@{failing_package.commit}"}, embed={"package": f"{other.id}@{newer.commit}"})
    stack.run_up_expecting_failure()
    assert {row["revision"] for row in stack.list_rows()} == {working_package.commit, other.commit, None}


def test_lock_selects_its_version_offline_regardless_of_the_installed_one(cli):
    first = cli.publish()
    stack = Stack(cli).write(chat={})
    stack.run_up()
    for version in (2, 3):
        newest = cli.publish(version=version)
        cli.run("pull", cli.id)
    cli.run("cache", "prune", "--include-weights")
    cli.hub.stop()
    stack.list_replicas()[0].remove(force=True)
    wait_until(lambda: stack.is_responding("chat"))
    stack.write(chat={"replicas": 2}).run_up()
    assert [row["revision"] for row in stack.list_rows()] == [first.commit, first.commit, None]
    (installed_package,) = cli.run("list", "--json").json
    assert (installed_package["revision"], installed_package["pin"]) == (newest.commit, None)


def test_another_machine_gets_the_locked_version_until_an_update(cli):
    first = cli.publish()
    stack = Stack(cli).write(chat={})
    stack.run_up()
    cli.run("down", stack.name)
    second = cli.publish(version=2)
    other_stack = Stack(cli, "elsewhere").write(chat={})
    shutil.copy(stack.lock, other_stack.lock)
    cli.create_home()
    assert other_stack.run_up("--json").json["models"][0]["revision"] == first.commit
    assert other_stack.run_up("--update", "--json").json["models"][0]["revision"] == second.commit
    (installed_package,) = cli.run("list", "--json").json
    assert (installed_package["revision"], installed_package["pin"]) == (second.commit, None)
    assert second.commit in other_stack.lock.read_text()


def test_lock_resolves_a_short_name_on_another_machine(cli):
    first = cli.publish()
    cli.run("pull", cli.id)
    stack = Stack(cli).write(chat={"package": cli.name})
    stack.run_up()
    cli.run("down", stack.name)
    second = cli.publish(version=2)
    lock = stack.lock.read_bytes()
    cli.create_home()
    assert stack.run_up("--dry-run", "--update", "--json").json["models"][0]["revision"] == second.commit
    assert stack.run_up("--json").json["models"][0]["revision"] == first.commit
    assert stack.lock.read_bytes() == lock


def test_name_and_address_stay_reserved_after_the_gateway_exits(cli):
    cli.publish()
    stack = Stack(cli).write(chat={})
    other = Stack(cli, "other")
    stack.run_up()
    replicas = get_sorted_ids(stack.list_replicas())
    stack.kill_gateway()
    assert [row["state"] for row in stack.list_rows()] == ["ready", "exited"]
    assert f"from the file {stack.file}" in other.write(chat={}).run_up_expecting_failure().err
    assert "from another file" in cli.run_expecting_failure("down", "-f", other.file).err
    other.name = f"{stack.name}-2"
    other.port = stack.port
    assert f"belongs to the stack {stack.name}" in other.write(chat={}).run_up_expecting_failure().err

    stack.run_up()
    assert stack.is_responding("chat")
    assert get_sorted_ids(stack.list_replicas()) == replicas
    os.kill(stack.gateway_pid, signal.SIGSTOP)
    stack.run_up()
    assert stack.is_responding("chat")
    previous_port = stack.port
    stack.port = find_free_port()
    stack.url = f"http://127.0.0.1:{stack.port}"
    stack.write(chat={}).run_up()
    assert stack.is_responding("chat")
    assert get_sorted_ids(stack.list_replicas()) == replicas
    socket.create_server(("127.0.0.1", previous_port)).close()


@pytest.mark.parametrize("board_count", [1, 2])
def test_next_up_completes_the_startup_of_a_killed_up(cli, board_count):
    cli.create_host("p150", board_count)
    cli.publish()
    chips = Chips(cli)
    stack = Stack(cli).write(chat={"env": {"A": "1"}})
    stack.run_up()
    with chips.inject_startup_fault("slow"):
        killed_process = cli.start("up", "-f", stack.write(chat={"env": {"A": "2"}}).file)
        wait_until(lambda: len(chips.read_events()) == 2)
        killed_process.kill()
        retry_process = cli.start("up", "-f", stack.file)
        retry_process.wait_for("Start")
        assert stack.is_responding("chat") == (board_count == 2)
    assert retry_process.wait().code == 0
    assert stack.get_env_values("chat", "A") == ["2"]
    assert chips.read_events() == ["boot", "boot"]
    assert len(cli.list_containers()) == 1


def test_foreground_restarts_a_killed_gateway_and_stops_on_a_signal(cli):
    cli.publish()
    stack = Stack(cli).write(chat={})
    service = cli.start("up", "-f", stack.file, "--foreground")
    service.wait_for("is up")
    os.kill(stack.gateway_pid, signal.SIGKILL)
    service.wait_for("starting it again")
    wait_until(lambda: stack.is_responding("chat"))
    assert service.interrupt().code == 130
    assert cli.list_containers() == []
    assert not stack.is_listening()


@pytest.mark.parametrize("board_count", [1, 2])
def test_removed_model_is_kept_or_restored_if_the_new_one_fails(cli, board_count):
    cli.create_host("p150", board_count)
    cli.publish()
    chips = Chips(cli)
    stack = Stack(cli).write(old={})
    stack.run_up()
    stack.write(new={"env": FAILING_ENV}).run_up_expecting_failure()
    assert len(chips.read_events()) == (3 if board_count == 1 else 2)
    assert stack.is_responding("old")
    assert stack.post("new").status_code == 404


def test_requests_on_a_replaced_gateway_finish_before_their_replica_stops(cli):
    cli.publish()
    stack = Stack(cli).write(chat={})
    stack.run_up()
    with ThreadPoolExecutor() as pool:
        slow_request = pool.submit(stack.post, "chat", pause=8)
        stack.port = find_free_port()
        stack.write(chat={"env": {"A": "1"}}).run_up()
        assert slow_request.result().status_code == 200

"""Logic shared by `serve`, `restart`, `up` and the supervisor: reservations, pending updates and cold retries."""

import os
import signal
import sys
import time
from pathlib import Path

import httpx2
import pytest
from support.distribution import (
    allow_push,
    generate_key,
    populate_cache,
    publish_signed,
    publish_unsigned,
    switch_to_new_machine,
)
from support.engine_proxy import run_engine_proxy
from support.manifests import LABEL
from support.processes import wait_until
from support.stacks import Chips, Stack

BROKEN_ENV = {"STAND_IN_CRASH": "ValueError: the pool is too small"}


def get_installed_revision(cli):
    (package,) = cli.run("list", "--json").json
    return package["revision"]


def is_responding(endpoint):
    try:
        return httpx2.get(f"{endpoint}/health", trust_env=False).status_code == 200
    except httpx2.TransportError:
        return False


def publish_bad_cache(cli, **stage_options):
    """Publish a version whose compile cache crashes the server, and switch to an empty machine."""
    package = publish_unsigned(allow_push(cli), **stage_options)
    populate_cache(cli, "--profile", "p150", files={"/cache/poison": b""})
    cli.run("push", cli.id, "--with-cache")
    switch_to_new_machine(cli)
    return package


def run_program(cli, source, **options):
    prologue = f"import json\nfrom ttmodel.client import Client\nclient = Client()\npackage_id = {cli.id!r}\n"
    return cli.run("-c", prologue + source, program=sys.executable, **options)


# Reservations


def test_reservation_persists_with_a_slow_engine_until_its_command_exits(cli):
    cli.publish()
    cli.run("pull", cli.id, "--with-weights")
    with run_engine_proxy(cli) as proxy:
        proxy.hangs_at = "/start"
        suspended_process = cli.start("serve", "--profile", "p150x4", env={"DOCKER_HOST": proxy.url})
        wait_until(lambda: any(request.endswith("/start") for request in proxy.requests))
        os.kill(suspended_process.pid, signal.SIGSTOP)
        time.sleep(31)  # Earlier releases ignored a container that had not started after 30 seconds.
        assert (
            "could not be started within" in cli.run_expecting_failure("serve", "--name", "other", "--timeout", "1").err
        )
        suspended_process.kill()
    assert cli.run("serve", "--name", "other", "--timeout", "20", "--json").json["state"] == "ready"


def test_timeout_bounds_the_wait_for_a_restart(cli):
    cli.publish()
    cli.run("serve", cli.id, "--profile", "p150")
    with run_engine_proxy(cli) as proxy:
        proxy.hangs_at = "/rename"
        restart = cli.start("restart", env={"DOCKER_HOST": proxy.url})
        wait_until(lambda: any(request.endswith("/rename") for request in proxy.requests))
        assert "it is being restarted" in cli.run_expecting_failure("serve", "--timeout", "0.5").err
        restart.kill()


@pytest.mark.parametrize("is_cache_warm", [True, False], ids=["warm", "cold"])
def test_the_replicas_of_one_up_create_one_container_each(cli, is_cache_warm):
    cli.publish()
    if is_cache_warm:
        populate_cache(cli, "--profile", "p150")
    stack = Stack(cli).write(chat={"replicas": 4})
    with run_engine_proxy(cli) as proxy:
        cli.run("up", "-f", stack.file, env={"DOCKER_HOST": proxy.url})
        server_configs = [config for config in proxy.created if config["HostConfig"].get("PortBindings")]
        cli.run("down", stack.name)
    assert len(server_configs) == 4


# Pending updates


@pytest.mark.parametrize("exit_mode", ["detach", "hang-up"])
def test_an_update_that_fails_after_restart_has_ended_is_not_installed(cli, exit_mode):
    old = cli.publish()
    chips = Chips(cli)
    cli.run("serve", cli.id)
    cli.publish(version=2, env=BROKEN_ENV)
    with chips.inject_startup_fault("slow"):
        if exit_mode == "detach":
            cli.run("restart", "--refresh", "--detach")
        else:
            restart = cli.start("restart", "--refresh")
            restart.wait_for(f"Start {cli.id}")
            os.kill(restart.pid, signal.SIGHUP)
            assert restart.wait().code == 130
        assert get_installed_revision(cli) == old.commit
    wait_until(lambda: cli.get_server_row()["state"] == "exited")
    assert cli.run("serve", "--json").json["revision"] == old.commit
    assert get_installed_revision(cli) == old.commit


@pytest.mark.parametrize("command", ["ps", "serve", "stop", "list"])
def test_a_detached_update_is_installed_by_the_next_command_once_it_is_ready(cli, command):
    old = cli.publish()
    chips = Chips(cli)
    cli.run("serve", cli.id)
    new = cli.publish(version=2)
    with chips.inject_startup_fault("slow"):
        endpoint = cli.run("restart", "--refresh", "--detach", "--json").json["endpoint"]
        assert get_installed_revision(cli) == old.commit
    wait_until(lambda: is_responding(endpoint))
    cli.run(command)
    assert new.commit in (cli.home / ".cache/tt-model/installed.json").read_text()
    (package,) = cli.run("list", "--json").json
    assert (package["revision"], package["previous_revision"]) == (new.commit, old.commit)


def test_a_detached_update_does_not_replace_a_version_that_was_pulled_since(cli):
    cli.publish()
    chips = Chips(cli)
    cli.run("serve", cli.id)
    cli.publish(version=2)
    with chips.inject_startup_fault("slow"):
        cli.run("restart", "--refresh", "--detach")
        newest = cli.publish(version=3)
        cli.run("pull", cli.id)
    wait_until(lambda: cli.get_server_row()["state"] == "ready")
    assert get_installed_revision(cli) == newest.commit


def test_prune_keeps_the_files_of_a_pending_update(cli):
    cli.publish()
    chips = Chips(cli)
    cli.run("serve", cli.id)
    new = cli.publish(version=2)
    with chips.inject_startup_fault("slow"):
        cli.run("restart", "--refresh", "--detach")
        cli.run("cache", "prune")
    wait_until(lambda: cli.get_server_row()["state"] == "ready")
    assert get_installed_revision(cli) == new.commit
    cli.run("verify", cli.id)


# Cold retries


def test_restart_retries_from_cold_after_a_bad_published_cache(cli):
    old = publish_unsigned(allow_push(cli))
    new = publish_bad_cache(cli, version=2)
    cli.run("serve", f"{cli.id}@{old.commit}", "--profile", "p150")
    assert "tried again from cold" in cli.run("restart", f"{new.id}@main", "--refresh").err
    assert cli.inspect()["boots"] == 1
    assert len(cli.list_containers()) == 1


@pytest.mark.parametrize("replica_count", [1, 3])
def test_up_retries_every_replica_from_cold_after_a_bad_published_cache(cli, replica_count):
    publish_bad_cache(cli)
    stack = Stack(cli).write(chat={"replicas": replica_count})
    assert "tried again from cold" in stack.run_up().err
    assert len(stack.list_replicas()) == len(cli.list_containers()) == replica_count


def test_the_supervisor_retries_from_cold_after_a_bad_published_cache(cli):
    publish_bad_cache(cli)
    stack = Stack(cli).write(chat={})
    stack.run_up()
    (replica,) = stack.list_replicas()
    cache_directory = Path(replica.labels[f"{LABEL}.cache"])
    cache_directory.rename(cli.directory / "removed-cache")  # The new container gets the published cache again.
    replica.remove(force=True)
    wait_until(lambda: stack.is_responding("chat"), timeout=90)
    assert "cached kernel is not valid" in cli.run("logs", stack.name).out
    wait_until(lambda: len(cli.list_containers()) == 1)


# Recovery and rollback


def test_the_supervisor_recreates_a_replica_that_a_failed_recovery_has_renamed(cli):
    cli.publish()
    stack = Stack(cli).write(chat={})
    stack.run_up()
    (replica,) = stack.list_replicas()
    name = replica.name
    os.kill(stack.gateway_pid, signal.SIGSTOP)
    try:
        replica.stop()
        replica.rename(f"{name}--{replica.id[:6]}")
    finally:
        os.kill(stack.gateway_pid, signal.SIGCONT)
    wait_until(lambda: [container.name for container in cli.list_containers()] == [name], timeout=60)
    wait_until(lambda: stack.is_responding("chat"), timeout=60)


def test_a_rollback_restores_the_other_models_if_the_policy_rejects_one(cli):
    unsigned = publish_unsigned(allow_push(cli))
    key = generate_key(cli, "publisher")
    publish_signed(cli, key, version=2)
    signed_model = {"package": f"{cli.id}@main"}
    stack = Stack(cli).write(rejected={"package": f"{cli.id}@{unsigned.commit}"}, allowed=signed_model)
    stack.run_up()
    cli.run("trust", "add", key.public, "--for", "acme/*")
    publish_signed(cli, key, version=3, env={"NOTE": "updated"})
    stack.write(rejected=signed_model, allowed=signed_model, broken={**signed_model, "env": BROKEN_ENV})
    stderr = stack.run_up_expecting_failure("--update").err
    assert "The rollback failed too. Model rejected" in stderr, stderr
    assert "previous state of allowed" in stderr, stderr
    assert stack.get_env_values("allowed", "NOTE") == [None]


# The Python API


def test_a_with_block_stops_the_replacement_of_an_interrupted_restart(cli):
    cli.publish()
    source = """
from ttmodel import ContainerStartedEvent
container_ids = []

def interrupt_second_startup(event):
    if isinstance(event, ContainerStartedEvent):
        container_ids.append(event.container)
        if len(container_ids) == 2:
            raise KeyboardInterrupt

client = Client(on_event=interrupt_second_startup)
try:
    with client.serve(package_id, profile="p150"):
        client.restart(package_id)
except KeyboardInterrupt:
    print("interrupted")
"""
    assert run_program(cli, source).out.strip() == "interrupted"
    assert cli.list_containers() == []


@pytest.mark.smoke
def test_each_call_of_a_client_reads_the_engine_configuration_again(cli):
    source = """
client.services.engine.runtime
client.list_packages()
client.services.engine.runtime
"""
    with run_engine_proxy(cli) as proxy:
        run_program(cli, source, env={"DOCKER_HOST": proxy.url})
        assert sum(request.endswith("/info") for request in proxy.requests) == 2


def test_a_with_block_stops_only_a_server_that_it_started(cli):
    cli.publish()
    source = """
try:
    with client.serve(package_id, profile="p150") as server:
        client.restart(package_id, env={"A": "1"})
        with client.serve(package_id) as reused_server:
            pass
        states = [status.state for status in client.list_servers() if status.package == package_id]
        raise ZeroDivisionError
except ZeroDivisionError:
    print(json.dumps([states, server.endpoint == reused_server.endpoint]))
"""
    assert run_program(cli, source).json == [["ready"], True]
    assert cli.list_containers() == []


def test_failures_of_serve_and_restart_raise_specific_exceptions(cli):
    cli.publish()
    source = f"""
from ttmodel import errors
server = client.serve(package_id, profile="p150")
port = int(server.endpoint.rpartition(":")[2])
calls = [
    (errors.DeviceBusyError, lambda: client.serve(package_id, profile="p150x4")),
    (errors.PortInUseError, lambda: client.serve(package_id, profile="p150", name="other", port=port)),
    (errors.ServerStateError, lambda: client.restart(package_id, name="absent")),
    (errors.StartupError, lambda: client.restart(package_id, env={BROKEN_ENV!r})),
]
for error_type, call in calls:
    try:
        call()
    except error_type:
        print(error_type.__name__)
"""
    assert len(run_program(cli, source).out.split()) == 4
    assert cli.get_server_row()["state"] == "ready"

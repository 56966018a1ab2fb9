"""A stack limits the impact of a crashing request, of a moved installation and of an interrupted update."""

import re
import shlex
import shutil
import sysconfig
import venv
from pathlib import Path

import pytest
from support.processes import wait_until
from support.stacks import Chips, Stack, inject_fault

import ttmodel
from ttmodel.utils import resources


@pytest.fixture
def environment(tmp_path):
    """A virtual environment with the layout of a wheel. Its libraries are unreachable once it is moved."""
    directory = tmp_path / "environment"
    venv.create(directory, symlinks=True)
    (site_directory,) = directory.glob("lib/*/site-packages")
    (directory / "libraries").symlink_to(sysconfig.get_path("purelib"))
    (site_directory / "libraries.pth").write_text(str(directory / "libraries"))
    shutil.copytree(Path(ttmodel.__file__).parent, site_directory / "ttmodel")
    for name in ("schemas", "images"):
        shutil.copytree(resources.get_resource_directory(name), site_directory / "ttmodel/data" / name)
    return directory


def start_from_environment(cli, environment, *arguments):
    return cli.start(Path(sysconfig.get_path("scripts"), "tt-model"), *arguments, program=environment / "bin/python")


@pytest.mark.parametrize("failure", ["crashed", "killed", "removed"])
def test_replica_restarts_after_the_environment_was_moved(cli, environment, failure):
    cli.publish()
    stack = Stack(cli).write({"api_keys": "keys.txt"}, chat={})
    stack.file.with_name("keys.txt").write_text("client-key\n")
    assert start_from_environment(cli, environment, "up", "-f", stack.file).wait().code == 0
    environment.rename(environment.with_name("moved"))
    if failure == "crashed":
        inject_fault(cli.get_endpoint(), "crash")
    elif failure == "killed":
        cli.get_container().kill()
    else:
        cli.get_container().remove(force=True)
    (log_file,) = cli.home.rglob("gateway.log")
    wait_until(lambda: log_file.read_text().count("is ready") == 2 or "Traceback" in log_file.read_text())
    assert "Traceback" not in log_file.read_text()
    wait_until(lambda: stack.post("chat", "client-key").status_code == 200)


def test_foreground_takes_the_stack_down_after_the_environment_was_moved(cli, environment):
    cli.publish()
    stack = Stack(cli).write(chat={"env": {"STAND_IN_SIGTERM": "die"}})
    service = start_from_environment(cli, environment, "up", "-f", stack.file, "--foreground")
    service.wait_for("is up")
    environment.rename(environment.with_name("moved"))
    assert service.interrupt().code == 130
    assert cli.list_containers() == []


def test_a_request_that_crashes_a_replica_reaches_no_other(forking_cli):
    forking_cli.publish()
    stack = Stack(forking_cli).write(chat={"replicas": 2})
    stack.run_up()
    assert stack.post("chat", crash=True).status_code == 502
    assert stack.is_responding("chat")


def test_no_request_fails_if_a_server_stops_listening_behind_the_port_proxy(forking_cli):
    forking_cli.publish()
    stack = Stack(forking_cli).write(chat={"replicas": 2})
    stack.run_up()
    inject_fault(forking_cli.get_endpoint(stack.list_replicas()[0]), "stop-listening")
    assert [stack.post("chat").status_code for _ in range(20)] == [200] * 20


def test_the_command_that_an_interrupted_update_suggests_finishes_it(forking_cli):
    forking_cli.publish()
    chips = Chips(forking_cli)
    stack = Stack(forking_cli, "with space").write(chat={})
    stack.run_up()
    new_package = forking_cli.publish(version=2)
    with chips.inject_startup_fault("slow"):
        process = forking_cli.start("up", "-f", stack.file, "--update")
        wait_until(lambda: len(chips.read_events()) == 2)
        message = process.interrupt().err
    forking_cli.run(*shlex.split(re.search(r"`tt-model (up.*?)`", message)[1]))
    assert [row["revision"] for row in stack.list_rows()] == [new_package.commit, None]
    assert new_package.commit in stack.lock.read_text()

"""Streams that are closed or full, and a terminal that hangs up."""

import os
import signal
import subprocess

import pytest
from support.cli_environment import CLI_PATH
from support.processes import wait_until


@pytest.fixture
def closed_pipe():
    reader, writer = os.pipe()
    os.close(reader)
    yield writer
    os.close(writer)


@pytest.fixture
def full_disk():
    descriptor = os.open("/dev/full", os.O_WRONLY)
    yield descriptor
    os.close(descriptor)


def run_with_streams(cli, *args, stdout=subprocess.PIPE, stderr=subprocess.PIPE):
    result = subprocess.run([CLI_PATH, *args], env=cli.env, stdout=stdout, stderr=stderr, text=True, check=False)
    return result.returncode, result.stderr


@pytest.mark.smoke
def test_stdout_write_failure_is_an_error_and_stderr_write_failure_is_ignored(cli, closed_pipe, full_disk):
    for args in (["--version"], ["version", "--help"]):
        assert run_with_streams(cli, *args, stdout=closed_pipe) == (1, "")
        exit_code, message = run_with_streams(cli, *args, stdout=full_disk)
        assert (exit_code, len(message.splitlines())) == (1, 2)
        assert "standard output: No space left" in message
    assert run_with_streams(cli, "version", "--no-such-flag", stderr=full_disk)[0] == 2
    cli.publish()
    assert run_with_streams(cli, "pull", cli.id, stderr=closed_pipe)[0] == 0


@pytest.mark.parametrize(("signal_option", "exit_code"), [("--default-signal=HUP", 130), ("--ignore-signal=HUP", 0)])
def test_sighup_interrupts_unless_it_is_ignored(cli, signal_option, exit_code):
    cli.publish(env={"STAND_IN_DELAY": 2})
    process = cli.start(signal_option, CLI_PATH, "serve", cli.id, program="env")
    wait_until(cli.list_containers)
    os.kill(process.pid, signal.SIGHUP)
    assert process.wait().code == exit_code

"""Programs that a test starts with mounts, processes and a network of their own."""

import contextlib
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

# The first process of the namespaces. When it ends, the kernel ends the others and drops their mounts.
# It ends with its input, so also when pytest is killed.
INIT = """
set -e
for folder in /run /dev/shm /var/lib/containers; do mkdir -p $folder; mount -t tmpfs tmpfs $folder; done
ip link set lo up
"$@" </dev/null &
read -r
"""
UNSHARE = ["unshare", "--net", "--mount", "--ipc", "--uts", "--pid", "--mount-proc", "--fork", "--kill-child"]


@contextlib.contextmanager
def create_short_directory():
    """Yield a temporary directory. The paths of pytest can be too long for a socket."""
    if os.geteuid():
        pytest.skip("Starting a program in namespaces of its own needs root")
    directory = Path(tempfile.mkdtemp(prefix="engine-"))
    try:
        yield directory
    finally:
        shutil.rmtree(directory)


@contextlib.contextmanager
def run_isolated(directory, command, env):
    """Yield the id of a process in the new namespaces. The command's output goes to `directory/log`."""
    with (directory / "log").open("w") as log:
        process = subprocess.Popen(
            [*UNSHARE, "bash", "-c", INIT, "init", *command],
            env=env | {"HOME": str(directory)},
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
    try:
        yield process.pid
    finally:
        try:
            process.communicate(b"\n", timeout=60)
        finally:
            process.kill()


@contextlib.contextmanager
def enter_network(pid):
    """Move the calling thread to the network namespace of `pid`, with the threads and processes that it starts."""
    with (
        Path("/proc/thread-self/ns/net").open() as original_network,
        Path(f"/proc/{pid}/ns/net").open() as target_network,
    ):
        os.setns(target_network)
        try:
            yield
        finally:
            os.setns(original_network)


def make_search_path(*first):
    return os.pathsep.join([*map(str, first), os.environ["PATH"], "/usr/sbin", "/sbin"])

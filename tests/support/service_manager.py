"""A real systemd that runs one system unit, in namespaces and a control group of its own."""

import contextlib
import os
import secrets
import subprocess
from dataclasses import dataclass
from pathlib import Path

import pytest

from support.processes import wait_until

# It is a user instance, because a system instance would mount filesystems and change the machine's settings.
# As root, it still obeys User= and Group=.
SCRIPT = """
set -e
mount -t cgroup2 none /sys/fs/cgroup
touch engine && mount --bind "$ENGINE" engine
mount -t tmpfs none /run
touch /run/docker.sock && mount --bind engine /run/docker.sock
mkdir -p /run/systemd/system "$XDG_RUNTIME_DIR"
/lib/systemd/systemd --user --log-target=console </dev/null &
read -r
"""
STUB = "[Service]\nType=oneshot\nRemainAfterExit=yes\nExecStart=/bin/true\n"


@dataclass(frozen=True)
class ServiceManager:
    pid: int
    env: dict

    def run_systemctl(self, *arguments):
        enter = ["nsenter", f"--mount=/proc/{self.pid}/ns/mnt", f"--pid=/proc/{self.pid}/ns/pid_for_children"]
        result = subprocess.run(
            [*enter, "systemctl", "--user", *arguments], env=self.env, capture_output=True, text=True
        )
        return result.stdout.strip() if result.returncode == 0 else None


@contextlib.contextmanager
def run_service_manager(directory, units, engine_socket):
    """`units` is {name: text}. They are started as a boot would start them."""
    if os.geteuid():
        pytest.skip("Starting systemd in namespaces of its own needs root")
    (directory / "units").mkdir(parents=True)
    boot = {"default.target": f"[Unit]\nWants={' '.join(units)}\n", "docker.service": STUB}
    others = {f"{name}.target": "[Unit]\n" for name in ("basic", "shutdown")}
    for name, text in (boot | others | units).items():
        (directory / "units" / name).write_text(text)
    env = {
        "PATH": os.environ["PATH"],
        "HOME": str(directory),
        "ENGINE": engine_socket,
        "XDG_RUNTIME_DIR": "/run/user/0",
        "SYSTEMD_UNIT_PATH": str(directory / "units"),
        "SYSTEMD_GENERATOR_PATH": "/nonexistent",
        "SYSTEMD_ENVIRONMENT_GENERATOR_PATH": "/nonexistent",
    }
    with _create_control_group() as group, (directory / "log").open("w") as log:
        unshare = ["unshare", "--mount", "--cgroup", "--pid", "--fork", "--kill-child", "--mount-proc"]
        join = ["sh", "-c", 'echo $$ > "$0/cgroup.procs" && exec "$@"', group]
        command = [*join, *unshare, "bash", "-c", SCRIPT]
        process = subprocess.Popen(command, cwd=directory, env=env, stdin=subprocess.PIPE, stdout=log, stderr=log)
        try:
            manager = ServiceManager(process.pid, env)
            wait_until(lambda: process.poll() is not None or manager.run_systemctl("is-active", "docker.service"))
            assert process.poll() is None, (directory / "log").read_text()
            yield manager
        finally:
            process.communicate(b"\n", timeout=60)


@contextlib.contextmanager
def _create_control_group():
    mounts = (line.split() for line in Path("/proc/mounts").read_text().splitlines())
    group = Path(
        next(fields[1] for fields in mounts if fields[2] == "cgroup2"), f"tt-model-test-{secrets.token_hex(4)}"
    )
    group.mkdir()
    try:
        yield group
    finally:
        wait_until(lambda: "populated 0" in (group / "cgroup.events").read_text())
        for inner in sorted((path for path in group.rglob("*") if path.is_dir()), reverse=True):
            inner.rmdir()
        group.rmdir()

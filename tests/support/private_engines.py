"""Engines that a test starts for itself, each with its own data, mounts, processes and network."""

import contextlib
import json
import os
import shlex
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

import docker
import pytest

from support import tools
from support.cli_environment import CliEnvironment
from support.namespaces import create_short_directory, enter_network, make_search_path, run_isolated
from support.processes import wait_until

ROOTLESS_UID = 4321
# The account, its subordinate ids and its access to /dev/net/tun exist only in these namespaces.
AS_ROOTLESS_USER = f"""
set -e
for name in passwd group subuid subgid; do mount --bind "$HOME/etc/$name" "/etc/$name"; done
mount -t tmpfs tmpfs /dev/net && mknod -m 666 /dev/net/tun c 10 200
install -d -m 700 -o {ROOTLESS_UID} "$XDG_RUNTIME_DIR"
exec "$@"
"""
SWITCH_USER_SCRIPT = f"""
import os, sys
sys.path.append({str(Path(__file__).parents[1])!r})
from support.users import switch_user
switch_user({ROOTLESS_UID}, [], os.environ["HOME"], os.path.dirname(os.path.dirname(sys.argv[1])))
os.execv(sys.argv[1], sys.argv[1:])
"""


@dataclass(frozen=True)
class PrivateEngine:
    """A running engine. `env` selects it, and puts its command-line client on PATH."""

    client: docker.DockerClient
    env: dict
    pid: int

    @contextlib.contextmanager
    def open_cli(self, directory, kind=CliEnvironment):
        """Yield a CLI environment in the engine's network, which has only a loopback and the published ports."""
        with enter_network(self.pid), contextlib.closing(kind(directory, self.client, self.env)) as cli:
            yield cli


@contextlib.contextmanager
def run_containerd_docker():
    """Docker 26 with the containerd image store."""
    with create_short_directory() as directory:
        root = tools.install_docker_26()
        settings = {
            "features": {"containerd-snapshotter": True},
            "data-root": str(directory / "data"),
            "hosts": [f"unix://{directory}/socket"],
            "iptables": False,
        }
        (directory / "daemon.json").write_text(json.dumps(settings))
        (directory / "cli-plugins").symlink_to(root / "usr/libexec/docker/cli-plugins")
        env = {"PATH": make_search_path(root / "usr/bin", root / "usr/sbin"), "DOCKER_CONFIG": str(directory)}
        with _start_engine(directory, ["dockerd", "--config-file", directory / "daemon.json"], env) as engine:
            yield engine


@contextlib.contextmanager
def run_podman():
    """Podman 5's service, as root."""
    with create_short_directory() as directory:
        program, env = _configure_podman(directory, "overlay", "/run")
        (directory / "bin").mkdir()
        env["PATH"] = make_search_path(directory / "bin")
        with _start_engine(
            directory, [program, "system", "service", "--time=0", f"unix://{directory}/socket"], env
        ) as engine:
            # Podman's client does the work itself, so it has to run where the service does.
            namespaces = {"mount": "mnt", "pid": "pid_for_children"}
            enter = ["nsenter", *(f"--{flag}=/proc/{engine.pid}/ns/{name}" for flag, name in namespaces.items())]
            (directory / "bin/podman").write_text(f'#!/bin/sh\nexec {shlex.join([*enter, str(program)])} "$@"\n')
            (directory / "bin/podman").chmod(0o755)
            yield engine


@contextlib.contextmanager
def run_rootless_podman():
    """Podman 5's service, as the user ROOTLESS_UID."""
    with create_short_directory() as directory:
        uid, runtime = ROOTLESS_UID, f"/run/user/{ROOTLESS_UID}"
        program, env = _configure_podman(directory, "vfs", runtime)
        accounts = {
            "passwd": f"root:x:0:0::/root:/bin/sh\ntester:x:{uid}:{uid}::{directory}:/bin/sh\n",
            "group": f"root:x:0:\ntester:x:{uid}:\n",
            "subuid": "tester:300000:65536\n",
            "subgid": "tester:300000:65536\n",
        }
        (directory / "etc").mkdir()
        for name, text in accounts.items():
            (directory / "etc" / name).write_text(text)
        for path in (directory, *directory.rglob("*")):
            os.chown(path, uid, uid)
        service = [program, "system", "service", "--time=0", f"unix://{directory}/socket"]
        runtime_variable = f"XDG_RUNTIME_DIR={runtime}"
        command = [
            "env",
            runtime_variable,
            "bash",
            "-c",
            AS_ROOTLESS_USER,
            "-",
            sys.executable,
            "-c",
            SWITCH_USER_SCRIPT,
            *service,
        ]
        with _start_engine(directory, command, env | {"PATH": make_search_path()}) as engine:
            yield engine


def _configure_podman(directory, driver, runtime):
    """Return the program, and the variables that select its configuration."""
    prefix = tools.install_podman_and_skopeo()
    (directory / "containers.conf").write_text(
        f"""
        [containers]
        log_driver = "k8s-file"
        default_ulimits = []
        seccomp_profile = "{prefix}/share/containers/seccomp.json"
        [network]
        network_backend = "netavark"
        network_config_dir = "{directory}/networks"
        firewall_driver = "iptables"
        default_rootless_network_cmd = "slirp4netns"
        [engine]
        cgroup_manager = "cgroupfs"
        events_logger = "file"
        runtime = "{prefix}/bin/runc"
        conmon_path = ["{prefix}/bin/conmon"]
        helper_binaries_dir = ["{prefix}/lib/podman", "{prefix}/libexec/podman", "{prefix}/bin"]
        image_copy_tmp_dir = "{directory}"
        """
    )
    (directory / "storage.conf").write_text(
        f'[storage]\ndriver = "{driver}"\ngraphroot = "{directory}/data"\nrunroot = "{runtime}/storage"\n'
    )
    (directory / ".config/containers").mkdir(parents=True)
    shutil.copy(prefix / "etc/containers/policy.json", directory / ".config/containers")
    files = {"CONTAINERS_CONF": "containers.conf", "CONTAINERS_STORAGE_CONF": "storage.conf"}
    return prefix / "bin/podman", {variable: str(directory / name) for variable, name in files.items()}


@contextlib.contextmanager
def _start_engine(directory, command, env):
    address = f"unix://{directory}/socket"
    with run_isolated(directory, command, env) as pid:
        try:
            client = wait_until(lambda: _try_connect(address), timeout=60)
        except AssertionError:
            pytest.fail(f"The engine did not start:\n{(directory / 'log').read_text()}", pytrace=False)
        with contextlib.closing(client):
            yield PrivateEngine(client, env | {"DOCKER_HOST": address}, pid)


def _try_connect(address):
    with contextlib.suppress(docker.errors.DockerException):
        return docker.DockerClient(address, version="auto")

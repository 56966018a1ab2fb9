"""Third-party programs, installed once into the checkout's .tools/ for the slow tests."""

import hashlib
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from filelock import FileLock

TOOLS = Path(__file__).parents[2] / ".tools"
DEBIAN_13 = "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] http://deb.debian.org/debian trixie main"


def install_docker_26():
    """Return the root of Debian 13's engine, client and buildx, unpacked and not installed."""
    return _install_once("docker", _unpack_debian, "docker.io", "containerd", "docker-cli", "docker-buildx")


def install_podman_and_skopeo():
    """Return the prefix that contains both, and runc, slirp4netns and the CNI plugins."""
    return _install_once("podman", _install_from_conda_forge, "podman=5", "skopeo")


def install_oras():
    return _install_once("oras", _install_from_conda_forge, "oras") / "bin/oras"


def install_cosign():
    return _install_once("cosign", _install_from_conda_forge, "cosign>=3") / "bin/cosign"


def install_kubernetes():
    """Return the directory that contains the control plane, the kubelet, kubectl and etcd."""
    parts = (f"kubernetes-{part}=1.34" for part in ("server", "node", "client"))
    return _install_once("kubernetes", _install_from_conda_forge, *parts, "etcd") / "bin"


def install_catatonit():
    """Return the init program of a Podman pod."""
    return _install_once("catatonit", _unpack_debian, "catatonit") / "usr/bin/catatonit"


def install_compose():
    """Return the plugin of the `docker` client."""
    return next(_install_once("compose", _install_from_conda_forge, "docker-compose>=2").rglob("docker-compose"))


def install_tt():
    """Return the path of `tt`, which fails to import with typer 0.29."""
    return _install_once("tt", _install_from_pypi, "tenstorrent==1.2.1", "typer<0.29") / "bin/tt"


def _install_once(name, install, *packages):
    """An installation cannot be moved, so a marker file distinguishes a complete one from a partial one."""
    TOOLS.mkdir(exist_ok=True)
    directory = TOOLS / name
    marker = directory / f".installed-{hashlib.sha256(repr((directory, packages)).encode()).hexdigest()[:12]}"
    with FileLock(TOOLS / f"{name}.lock"):
        if not marker.exists():
            shutil.rmtree(directory, ignore_errors=True)
            install(directory, packages)
            marker.touch()
    return directory


def _unpack_debian(directory, packages):
    """Unpack `packages`, with separate apt lists and cache so that the system's are unchanged."""
    _require_program("apt-get", "Run these tests on Debian or Ubuntu, with debian-archive-keyring installed")
    apt = directory / "apt"
    (apt / "lists/partial").mkdir(parents=True)
    (apt / "sources.list").write_text(DEBIAN_13)
    (apt / "status").touch()
    settings = {
        "Dir::Etc::sourcelist": apt / "sources.list",
        "Dir::Etc::sourceparts": "-",
        "Dir::State::lists": apt / "lists",
        "Dir::State::status": apt / "status",
        "Dir::Cache": apt,
        "Acquire::Languages": "none",
    }
    command = ["apt-get", "-qq", *(f"-o{name}={value}" for name, value in settings.items())]
    _run_command(*command, "update", "--error-on=any")
    _run_command(*command, "download", *packages, cwd=apt)
    for archive in apt.glob("*.deb"):
        _run_command("dpkg", "-x", archive, directory)
    shutil.rmtree(apt)


def _install_from_conda_forge(directory, packages):
    _require_program("micromamba", "Install it (https://mamba.readthedocs.io) and put it on PATH")
    prefix_options = ["--root-prefix", TOOLS / "mamba", "--prefix", directory]
    _run_command(
        "micromamba",
        "create",
        "--yes",
        "--quiet",
        *prefix_options,
        "--override-channels",
        "-c",
        "conda-forge",
        *packages,
    )


def _install_from_pypi(directory, packages):
    _run_command(sys.executable, "-m", "venv", directory)
    _run_command(directory / "bin/python", "-m", "pip", "install", "--quiet", *packages)


def _require_program(program, fix):
    if not shutil.which(program):
        pytest.fail(f"This test installs its tools with {program}, which is missing. {fix}.", pytrace=False)


def _run_command(*command, cwd=None):
    result = subprocess.run(command, cwd=cwd, capture_output=True, text=True, check=False)
    if result.returncode:
        pytest.fail(f"{' '.join(map(str, command))} failed:\n{result.stdout}{result.stderr}", pytrace=False)

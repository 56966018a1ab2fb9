"""The time and disk usage of `scripts/demo` against `scripts/demo --vllm`, with an engine and empty caches."""

import ipaddress
import json
import os
import secrets
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from support.processes import wait_until

from benchmarks.measure import ResultRow, make_ratio_row, read_output, run_interleaved
from ttmodel.builder.host_settings import read_pip_settings

CHECKOUT = Path(__file__).parents[2]
GB = 1_000_000_000
BENCHMARK_NETWORK = ipaddress.ip_network("198.18.0.0/15")
"""RFC 2544 reserves these addresses for benchmarks."""
EXCLUDED_ENV_PREFIXES = ("XDG_", "DOCKER_", "BUILDX_", "TT_MODEL_", "HF_HOME", "HF_HUB_CACHE", "HF_XET_CACHE", "PYTHON")

# Process 1 of the engine's namespaces. It exits when stdin is closed, and the kernel then kills the other processes and
# releases their mounts. The tmpfs mounts hide the containerd and the plugins of the host's engine.
INIT_SCRIPT = """
set -e
for directory in /run/docker /run/containerd; do mkdir -p $directory; mount -t tmpfs tmpfs $directory; done
dockerd --config-file "$1" </dev/null &
read -r || true
kill $!
wait
"""


@dataclass(frozen=True)
class DemoResult:
    """The time and disk usage of one run of the demo."""

    seconds: float
    final_bytes: int
    """The size of the clone, its virtual environment, the home and the engine, once the model has responded."""
    peak_bytes: int
    """The largest growth of the whole file system, which includes what other programs wrote."""


def measure_demo(rounds):
    """Yield the results for the last commit of this checkout. This needs root."""
    pairs = run_interleaved(rounds, _run_demo, lambda: _run_demo("--vllm"))
    times = [(default.seconds, vllm.seconds) for default, vllm in pairs]
    yield make_ratio_row("The demo, against `--vllm`", times, 0.35)
    for case, field in (("Its disk at the end", "final_bytes"), ("Its disk at the peak", "peak_bytes")):
        default_gb = max(getattr(default, field) for default, _ in pairs) / GB
        vllm_gb = max(getattr(vllm, field) for _, vllm in pairs) / GB
        yield ResultRow(case, f"{default_gb:.2f} GB against {vllm_gb:.2f} GB", default_gb, 2, " GB")


def _run_demo(*arguments):
    if os.geteuid():
        sys.exit("The group `demo` starts a separate engine, which needs root. Run it with sudo.")
    with tempfile.TemporaryDirectory(prefix="demo-") as name:
        directory = Path(name)
        read_output("git", "clone", "--quiet", "--depth=1", CHECKOUT.resolve().as_uri(), directory / "clone")
        env = _create_environment(directory)
        with _create_bridge() as bridge, _start_engine(directory, bridge, env):
            seconds, peak_bytes = _run_and_sample_disk([directory / "clone/scripts/demo", *arguments], directory, env)
            final_bytes = int(read_output("du", "-sxB1", directory).split()[0])
            return DemoResult(seconds, final_bytes, peak_bytes)


def _create_environment(directory):
    """Return variables with the caller's proxies, certificates and indexes, but without the caller's caches."""
    env = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(EXCLUDED_ENV_PREFIXES) or name == "TT_MODEL_TORCH_INDEX"
    }
    for key, value in read_pip_settings(os.environ).items():
        env["PIP_" + key.upper().replace("-", "_")] = value
    for name in ("home/.docker", "tmp"):
        (directory / name).mkdir(parents=True)
    plugins = Path(os.environ.get("DOCKER_CONFIG") or Path.home() / ".docker", "cli-plugins")
    if plugins.is_dir():
        (directory / "home/.docker/cli-plugins").symlink_to(plugins)
    search_path = [entry for entry in env["PATH"].split(os.pathsep) if Path(entry) != Path(sys.executable).parent]
    return env | {
        "PATH": os.pathsep.join([*search_path, "/usr/sbin", "/sbin"]),
        "HOME": str(directory / "home"),
        "TMPDIR": str(directory / "tmp"),
        "DOCKER_HOST": f"unix://{directory}/socket",
        "PIP_NO_CACHE_DIR": "1",
    }


def _run_and_sample_disk(command, directory, env):
    """Return the duration of `command`, and the peak growth of the file system. Walking files would slow it down."""
    os.sync()
    initial_bytes = shutil.disk_usage(directory).used
    peak_bytes = initial_bytes
    log_path = directory / "demo.log"
    start_time = time.monotonic()
    with (
        log_path.open("w") as log,
        subprocess.Popen(command, env=env, cwd=directory, stdin=subprocess.DEVNULL, stdout=log, stderr=log) as process,
    ):
        while process.poll() is None:
            peak_bytes = max(peak_bytes, shutil.disk_usage(directory).used)
            time.sleep(0.1)
    seconds = time.monotonic() - start_time
    if process.returncode:
        sys.exit(f"{command} exited {process.returncode}:\n{log_path.read_text()}")
    return seconds, peak_bytes - initial_bytes


@contextmanager
def _create_bridge():
    """Yield the name of a new bridge. By default an engine takes over docker0, and with `none` it deletes docker0."""
    subnet = _find_free_subnet()
    name = f"demo-{secrets.token_hex(4)}"
    read_output("ip", "link", "add", name, "type", "bridge")
    try:
        read_output("ip", "address", "add", f"{subnet[1]}/24", "dev", name)
        read_output("ip", "link", "set", name, "up")
        yield name
    finally:
        read_output("ip", "link", "delete", name)


def _find_free_subnet():
    routes = json.loads(read_output("ip", "-4", "-json", "route"))
    used_networks = [ipaddress.ip_network(route["dst"]) for route in routes if route["dst"] != "default"]
    for subnet in BENCHMARK_NETWORK.subnets(new_prefix=24):
        if not any(map(subnet.overlaps, used_networks)):
            return subnet
    sys.exit(f"The group `demo` needs a free subnet of {BENCHMARK_NETWORK}. Remove the routes that cover it.")


@contextmanager
def _start_engine(directory, bridge, env):
    """Run an empty engine in the host's network, which builds use. It does not modify the firewall."""
    settings = {
        "hosts": [env["DOCKER_HOST"]],
        "data-root": str(directory / "data"),
        "pidfile": str(directory / "pid"),
        "exec-opts": ["native.cgroupdriver=cgroupfs"],
        "bridge": bridge,
        **dict.fromkeys(("iptables", "ip6tables", "ip-masq", "ip-forward"), False),
    }
    (directory / "daemon.json").write_text(json.dumps(settings))
    unshare = ("unshare", "--mount", "--pid", "--mount-proc", "--fork", "--kill-child")
    command = [*unshare, "bash", "-c", INIT_SCRIPT, "init", directory / "daemon.json"]
    log_path = directory / "engine.log"

    def is_responding():
        return subprocess.run(["docker", "version"], env=env, capture_output=True).returncode == 0

    with (
        log_path.open("w") as log,
        subprocess.Popen(command, env=env, stdin=subprocess.PIPE, stdout=log, stderr=log, start_new_session=True),
    ):
        try:
            wait_until(is_responding, timeout=60)
        except AssertionError:
            sys.exit(f"The benchmark's engine did not start:\n{log_path.read_text()}")
        yield

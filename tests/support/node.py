"""A Kubernetes cluster of one real node, in namespaces and control groups of its own.

It has a kubelet, containerd, a scheduler and the controllers. It has no DNS, no kube-proxy and no route to elsewhere.
"""

import contextlib
import json
import secrets
import subprocess
import tarfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import pytest

from support import tools
from support.cluster import run_api_server
from support.images import PLATFORM
from support.layers import make_layer
from support.namespaces import create_short_directory, enter_network, make_search_path, run_isolated
from support.processes import wait_until

ADDRESS, POD_NETWORK = "192.0.2.1", "198.51.100.0/24"
PAUSE = "localhost/pause:1"
# The kubelet requires these machine-wide values, so files that contain them are mounted over /proc/sys.
KERNEL_SETTINGS = {
    "vm/overcommit_memory": 1,
    "vm/panic_on_oom": 0,
    "kernel/panic": 10,
    "kernel/panic_on_oops": 1,
    "kernel/keys/root_maxkeys": 1_000_000,
    "kernel/keys/root_maxbytes": 25_000_000,
}
# Its arguments are control groups. Each replaces the root of its hierarchy.
ENTER_GROUPS = """
set -e
for group; do echo $$ > "$group/cgroup.procs"; mount --bind "$group" "${group%/*}"; done
exec unshare --cgroup bash "$HOME/start"
"""
START = f"""
set -e
cd "$HOME"
if [[ -e /sys/fs/cgroup/cgroup.controllers ]]; then
    # In version 2, a group that hands controllers down cannot hold processes.
    mkdir /sys/fs/cgroup/node && echo $$ > /sys/fs/cgroup/node/cgroup.procs
    for name in $(< /sys/fs/cgroup/cgroup.controllers); do echo "+$name" > /sys/fs/cgroup/cgroup.subtree_control; done
fi
for file in kernel-settings/*; do
    name=${{file#*/}}
    [[ ! -e /proc/sys/${{name//.//}} ]] || mount --bind "$file" "/proc/sys/${{name//.//}}"
done
for name in lib log; do mkdir -p var/$name; mount --bind var/$name /var/$name; done
mount --make-rshared /
ip address add {ADDRESS}/32 dev lo
touch has-network
containerd --config containerd.toml &
until [[ -e has-api ]]; do sleep 0.1; done
ctr --namespace k8s.io images import pause.tar
common=(--kubeconfig api/kubeconfig --leader-elect=false --secure-port=0)
kube-controller-manager "${{common[@]}}" --flex-volume-plugin-dir /run/plugins &
kube-scheduler "${{common[@]}}" &
exec kubelet --kubeconfig api/kubeconfig --config kubelet.json --hostname-override localhost --node-ip {ADDRESS}
"""
KUBELET = {
    "apiVersion": "kubelet.config.k8s.io/v1beta1",
    "kind": "KubeletConfiguration",
    "address": "127.0.0.1",
    "authentication": {"anonymous": {"enabled": True}, "webhook": {"enabled": False}},
    "authorization": {"mode": "AlwaysAllow"},
    "cgroupsPerQOS": False,
    "enforceNodeAllocatable": [],
    "evictionHard": {"memory.available": "1Mi"},
    "failSwapOn": False,
    "imageGCHighThresholdPercent": 100,
    "makeIPTablesUtilChains": False,
    "nodeStatusUpdateFrequency": "1s",
    "oomScoreAdj": 0,
    "protectKernelDefaults": True,  # It fails rather than change a setting.
    "resolvConf": "",
    "volumePluginDir": "/run/plugins",
}


@dataclass(frozen=True)
class Node:
    """`tls` is a certificate and its key for a registry at ADDRESS. `volume` is the directory of the claim `shared`."""

    run_kubectl: Callable
    tls: tuple
    volume: Path

    def check_kubectl(self, *arguments, stdin=""):
        result = self.run_kubectl(*arguments, stdin=stdin)
        assert result.returncode == 0, result.stderr
        return result.stdout

    def apply(self, *objects):
        """Apply `objects`, which are dicts or YAML texts."""
        texts = (resource if isinstance(resource, str) else json.dumps(resource) for resource in objects)
        self.check_kubectl("apply", "-f-", stdin="".join(f"---\n{text}\n" for text in texts))

    def wait_for_rollout(self, deployment):
        """Wait for the deployment, and returns the address of each of its pods by name."""
        if self.run_kubectl("rollout", "status", f"deployment/{deployment}", "--timeout=120s").returncode:
            logs = self.run_kubectl("logs", f"deployment/{deployment}", "--all-pods", "--ignore-errors").stdout
            pytest.fail(
                f"{deployment} did not become ready:\n{self.check_kubectl('describe', 'pods')}{logs}", pytrace=False
            )
        pods = json.loads(self.check_kubectl("get", "pods", "-ojson", f"-lapp.kubernetes.io/instance={deployment}"))[
            "items"
        ]
        current = (pod for pod in pods if "deletionTimestamp" not in pod["metadata"])
        return {pod["metadata"]["name"]: pod["status"]["podIP"] for pod in current}


@contextlib.contextmanager
def run_cluster_node():
    """Yield the Node. Meanwhile the calling thread is in its network."""
    with contextlib.ExitStack() as stack:
        directory = stack.enter_context(create_short_directory())
        tls = _configure_node(directory)
        groups = [stack.enter_context(_create_control_group(root)) for root in _list_cgroup_hierarchies()]
        programs = (
            tools.install_kubernetes(),
            tools.install_docker_26() / "usr/bin",
            tools.install_podman_and_skopeo() / "bin",
        )
        env = {"PATH": make_search_path(*programs), "SSL_CERT_FILE": str(tls[0])}
        pid = stack.enter_context(run_isolated(directory, ["bash", "-c", ENTER_GROUPS, "-", *groups], env))
        _wait_for_node(directory, (directory / "has-network").exists)
        stack.enter_context(enter_network(pid))
        node = Node(stack.enter_context(run_api_server(directory / "api")), tls, directory / "volume")
        (directory / "has-api").touch()
        node.apply(*_make_volume_claim(node.volume))
        _wait_for_node(
            directory, lambda: not node.run_kubectl("wait", "node/localhost", "--for=condition=Ready").returncode
        )
        yield node


def _wait_for_node(directory, condition):
    try:
        wait_until(condition, timeout=120)
    except AssertionError:
        pytest.fail(f"The node did not start:\n{(directory / 'log').read_text()[-8000:]}", pytrace=False)


def _configure_node(directory):
    """Return the paths of the certificate and its key."""
    for name in ("api", "kernel-settings", "networks", "volume"):
        (directory / name).mkdir()
    (directory / "volume").chmod(0o777)
    (directory / "start").write_text(START)
    (directory / "kubelet.json").write_text(json.dumps(KUBELET))
    for name, value in KERNEL_SETTINGS.items():
        (directory / "kernel-settings" / name.replace("/", ".")).write_text(f"{value}\n")
    bridge = {"type": "bridge", "isDefaultGateway": True, "ipam": {"type": "host-local", "subnet": POD_NETWORK}}
    (directory / "networks/pods.conf").write_text(json.dumps({"cniVersion": "0.4.0", "name": "pods", **bridge}))
    (directory / "containerd.toml").write_text(
        f"""
        version = 2
        disabled_plugins = ["io.containerd.internal.v1.opt"]
        [plugins."io.containerd.grpc.v1.cri"]
        sandbox_image = "{PAUSE}"
        disable_apparmor = true
        restrict_oom_score_adj = true
        cni = {{ bin_dir = "{tools.install_podman_and_skopeo()}/lib/cni", conf_dir = "{directory}/networks" }}
        """
    )
    _write_pause_image(directory)
    certificate, key = directory / "registry.crt", directory / "registry.key"
    request = (
        f"openssl req -x509 -newkey rsa:2048 -nodes -days 2 -subj /CN=registry -addext subjectAltName=IP:{ADDRESS}"
    )
    subprocess.run([*request.split(), "-out", certificate, "-keyout", key], check=True, capture_output=True)
    return certificate, key


def _write_pause_image(directory):
    """The image of the process that holds a pod's namespaces, as `docker save` would write it."""
    layer = make_layer(image := directory / "pause", {"/pause": tools.install_catatonit()})
    rootfs = {"type": "layers", "diff_ids": [layer.diff_id]}
    config = PLATFORM | {"config": {"Entrypoint": ["/pause", "-P"]}, "rootfs": rootfs}
    (image / "config.json").write_text(json.dumps(config))
    listing = [{"Config": "config.json", "RepoTags": [PAUSE], "Layers": [layer.tar.name]}]
    (image / "manifest.json").write_text(json.dumps(listing))
    with tarfile.open(directory / "pause.tar", "w") as archive:
        for name in ("manifest.json", "config.json", layer.tar.name):
            archive.add(image / name, name)


def _make_volume_claim(directory):
    common, size = {"accessModes": ["ReadWriteMany"], "storageClassName": ""}, {"storage": "1Gi"}
    specs = {
        "PersistentVolume": common | {"capacity": size, "hostPath": {"path": str(directory)}},
        "PersistentVolumeClaim": common | {"resources": {"requests": size}},
    }
    return [
        {"apiVersion": "v1", "kind": kind, "metadata": {"name": "shared"}, "spec": spec} for kind, spec in specs.items()
    ]


def _list_cgroup_hierarchies():
    mounts = (line.split() for line in Path("/proc/mounts").read_text().splitlines())
    return [
        Path(fields[1]) for fields in mounts if fields[2] in ("cgroup", "cgroup2") and fields[1].startswith("/sys/")
    ]


@contextlib.contextmanager
def _create_control_group(root):
    (group := root / f"tt-model-test-{secrets.token_hex(4)}").mkdir()
    try:
        if (root / "cpuset.mems").exists():  # In version 1, a new group has no processors and no memory.
            for name in ("cpuset.cpus", "cpuset.mems"):
                (group / name).write_text((root / name).read_text())
        yield group
    finally:
        wait_until(lambda: _try_remove_group(group))


def _try_remove_group(group):
    with contextlib.suppress(OSError):  # A group is busy until its last process has ended.
        for subgroup in sorted((path for path in (group, *group.rglob("*")) if path.is_dir()), reverse=True):
            subgroup.rmdir()
    return not group.exists()

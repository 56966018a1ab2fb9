"""A real Kubernetes API server on the loopback interface. It has no nodes, so it only validates objects."""

import contextlib
import json
import secrets
import socket
import subprocess

from support import tools
from support.processes import wait_until


@contextlib.contextmanager
def run_api_server(directory):
    """Yield `kubectl(*arguments, stdin="")`, which uses only this server and returns a CompletedProcess."""
    programs, token = tools.install_kubernetes(), secrets.token_hex(16)
    with contextlib.ExitStack() as stack:
        listeners = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(3)]
        port, client_port, peer_port = (listener.getsockname()[1] for listener in listeners)
    (directory / "tokens").write_text(f"{token},admin,1,system:masters\n")
    subprocess.run(["openssl", "genrsa", "-out", directory / "key", "2048"], check=True, capture_output=True)
    cluster = {"server": f"https://127.0.0.1:{port}", "certificate-authority": str(directory / "apiserver.crt")}
    config = {
        "clusters": [{"name": "test", "cluster": cluster}],
        "users": [{"name": "test", "user": {"token": token}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        "current-context": "test",
    }
    (directory / "kubeconfig").write_text(json.dumps(config))
    settings = {
        "etcd": {
            "data-dir": directory / "data",
            "unsafe-no-fsync": "true",
            "listen-client-urls": f"http://127.0.0.1:{client_port}",
            "advertise-client-urls": f"http://127.0.0.1:{client_port}",
            "listen-peer-urls": f"http://127.0.0.1:{peer_port}",
        },
        "kube-apiserver": {
            "etcd-servers": f"http://127.0.0.1:{client_port}",
            "bind-address": "127.0.0.1",
            "advertise-address": "127.0.0.1",
            "endpoint-reconciler-type": "none",
            "secure-port": port,
            "cert-dir": directory,
            "token-auth-file": directory / "tokens",
            "service-cluster-ip-range": "10.0.0.0/16",
            "service-account-issuer": "https://127.0.0.1",
            "service-account-key-file": directory / "key",
            "service-account-signing-key-file": directory / "key",
            "disable-admission-plugins": "ServiceAccount",  # No controller creates the accounts.
        },
    }

    def kubectl(*arguments, stdin=""):
        command = [programs / "kubectl", "--kubeconfig", directory / "kubeconfig", *arguments]
        return subprocess.run(
            command, input=stdin, env={"HOME": directory}, capture_output=True, text=True, check=False
        )

    with contextlib.ExitStack() as stack:
        log = stack.enter_context((directory / "log").open("w"))
        for name, flags in settings.items():
            command = [programs / name, *(f"--{flag}={value}" for flag, value in flags.items())]
            stack.callback(stack.enter_context(subprocess.Popen(command, env={}, stdout=log, stderr=log)).kill)
        wait_until(lambda: kubectl("get", "--raw", "/readyz").returncode == 0, timeout=180)
        yield kubectl

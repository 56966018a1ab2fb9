"""An exported package under a real kubelet, in a network that has a registry and no Hub."""

import json
import os
from pathlib import Path

import httpx2
import yaml
from support.layers import make_standard_library_layer
from support.node import ADDRESS, run_cluster_node
from support.pulls import SHARD, compute_sha256, make_pin_edit, read_files
from support.registry import Registry

from ttmodel.export.formats.kubernetes import USER


def inspect_server(address, **query):
    return httpx2.get(f"http://{address}:8000/inspect", params=query, trust_env=False).json()


def test_replicas_start_warm_from_a_registry_and_updates_evict_the_oldest_version(cli, tmp_path):
    library = make_standard_library_layer(tmp_path / "library")
    shards = [cli.weights.files[SHARD], b"second", b"third"]
    commits = [cli.weights.pin]
    commits += [cli.weights.repo.commit(cli.weights.files | {SHARD: shard}) for shard in shards[1:]]
    cli.run("trust", "keygen", "site")
    # The pods compare the cache's processor features with those of the real processor.
    cli.host.write("/proc/cpuinfo", Path("/proc/cpuinfo").read_text())
    with Registry(tmp_path / "upload") as upload_registry:
        for version, commit in enumerate(commits):
            cli.publish(kind="vllm", layers=[library], edit=make_pin_edit(commit))
            cli.run("pull", cli.id, "--with-weights")
            cache_flags = []
            if version == 0:
                cache_flags = ["--with-cache"]
                cli.run("serve")
                cli.run("stop")
            destination = f"oci://{upload_registry.host}/{cli.id}:v{version}"
            cli.run("push", cli.id, "--repo", destination, "--sign", "site.key", "--with-weights", *cache_flags)
    cli.hub.stop()
    cli.create_home()
    cli.run("trust", "add", "site.pub", "--for", "*")

    with run_cluster_node() as node, Registry(tmp_path / "site", "password", ADDRESS, node.tls) as registry:
        (tmp_path / "upload/data").rename(tmp_path / "site/data")
        cli.env |= {"SSL_CERT_FILE": str(node.tls[0]), "DOCKER_CONFIG": str(registry.write_docker_config())}
        (node.volume / "ca.crt").write_text(node.tls[0].read_text())
        login = {".dockerconfigjson": (registry.write_docker_config() / "config.json").read_text()}
        secret = {"metadata": {"name": "login"}, "type": "kubernetes.io/dockerconfigjson", "stringData": login}
        node.apply({"apiVersion": "v1", "kind": "Secret", **secret})

        def export_objects(version, name, replicas):
            options = ["--name", name, "--replicas", replicas, "--volume-claim", "shared", "--pull-secret", "login"]
            options += ["--env", "SSL_CERT_FILE=/@tt-model/volume/ca.crt"]
            text = cli.run("export", "kubernetes", f"oci://{registry.host}/{cli.id}:v{version}", *options).out
            # The node may have few cores, and the test would spend most of its time between two probes.
            return text.replace('cpu: "1"', "cpu: 100m").replace("periodSeconds: 10", "periodSeconds: 1")

        def deploy_version(version):
            """Deploy and check the weights. Return each server's start count, and the fetch containers' log."""
            node.apply(export_objects(version, "chat", 2))
            pods = node.wait_for_rollout("chat")
            snapshot = f"/hf/hub/{cli.snapshot.parents[1].name}/snapshots/{commits[version]}"
            for address in pods.values():
                for name, data in (cli.weights.files | {SHARD: shards[version]}).items():
                    file_info = inspect_server(address, path=f"{snapshot}/{name}")
                    assert (file_info["sha256"], file_info["write"]) == (compute_sha256(data), False)
            log = "".join(node.check_kubectl("logs", pod, "-c", "fetch") for pod in pods)
            return sorted(inspect_server(address)["boots"] for address in pods.values()), log

        start_counts, log = deploy_version(0)
        assert start_counts == [2, 3]
        assert log.count("starts from a published compile cache") == 1
        assert log.count("fetching") == len(cli.weights.files) + 1
        [first_cache] = (node.volume / "caches").iterdir()

        start_counts, log = deploy_version(1)
        assert start_counts == [1, 2]
        assert log.count("fetching") == 1
        assert first_cache.exists()

        _, log = deploy_version(2)
        assert not first_cache.exists(), log
        assert len(list((node.volume / "caches").iterdir())) == 2, log
        assert set(shards) & set(read_files(node.volume / "hub").values()) == set(shards[1:])

        # Without a policy, a second deployment migrates the cache of the first release.
        cli.create_home()
        exported = export_objects(2, "other", 1)
        [legacy_cache] = json.loads(next(yaml.safe_load_all(exported))["data"]["plan.json"])["earlier_caches"]
        for name, text in {"boot/lock": "", "boot/warm": "", "cache/boots": "." * 6}.items():
            path = node.volume / legacy_cache / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text)
            for entry in (path, path.parent, node.volume / legacy_cache):
                os.chown(entry, USER, USER)
        node.apply(exported)
        [(pod, address)] = node.wait_for_rollout("other").items()
        assert inspect_server(address)["boots"] == 7
        assert "fetching" not in node.check_kubectl("logs", pod, "-c", "fetch")

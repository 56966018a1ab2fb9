"""Exported packages, served by Compose, by the commands of a systemd unit, and by `podman kube play`."""

import json
import subprocess
from pathlib import Path

import httpx2
import pytest
import yaml
from support import manifests, tools
from support.factories import SPECIAL_CHARACTER_TEXT
from support.fake_server import RESPONSE_TEXT
from support.layers import make_standard_library_layer
from support.processes import wait_until
from support.pulls import compute_sha256
from support.registry import LOGIN, Registry
from support.units import parse_unit_commands

from ttmodel.utils import resources

VOCABULARY = b"hello 0\nworld 1\n"
VOCABULARY_PATH = "/opt/encodings/vocabulary"
SIDE_FILE = {"path": VOCABULARY_PATH, "digest": f"sha256:{compute_sha256(VOCABULARY)}", "size": len(VOCABULARY)}
CHAT_REQUEST = {"messages": [{"role": "user", "content": "Hello"}]}


def publish_package(cli, **options):
    """Publish a package with a side file, a persistent directory and auxiliary weights."""
    auxiliary_repo = cli.hub.ensure_repo("lab/draft")
    auxiliary = manifests.make_weights_entry(auxiliary_repo.id, auxiliary_repo.commit({"draft.json": b"[]"}))
    extensions = {"version": 1, "side_files": [SIDE_FILE], "persistent": ["/var/recipes"]}
    package = cli.publish(
        edit=lambda manifest: manifest.update(extensions=extensions, auxiliary_weights=[auxiliary]), **options
    )
    package.repo.commit({f"image/blobs/sha256/{compute_sha256(VOCABULARY)}": VOCABULARY})
    return package


def connect_to_server(port):
    """Wait for the server on `port`, and return a function that requests a route and returns its JSON."""

    def request_json(route="inspect", body=None, key="", **query):
        url = f"http://127.0.0.1:{port}/{route}"
        headers = {"Authorization": f"Bearer {key or 'none'}"}
        return httpx2.request(
            "POST" if body else "GET", url, json=body, params=query, headers=headers, trust_env=False
        ).json()

    def probe_server():
        try:
            return request_json()
        except httpx2.TransportError:
            return None

    wait_until(probe_server, timeout=90)
    return request_json


def check_server(cli, request_json):
    assert request_json("v1/chat/completions", CHAT_REQUEST) == {"error": "Unauthorized"}
    assert (
        request_json("v1/chat/completions", CHAT_REQUEST, "sesame")["choices"][0]["message"]["content"] == RESPONSE_TEXT
    )
    repo = f"/hf/hub/{cli.snapshot.parents[1].name}"
    pin = cli.weights.pin
    files = {f"{repo}/snapshots/{pin}/{path}": data for path, data in cli.weights.files.items()}
    auxiliary_path = (
        f"/hf/hub/models--lab--draft/snapshots/{cli.hub.ensure_repo('lab/draft').resolve('main')}/draft.json"
    )
    for path, data in (files | {VOCABULARY_PATH: VOCABULARY, auxiliary_path: b"[]"}).items():
        assert (request_json(path=path)["sha256"], request_json(path=path)["write"]) == (compute_sha256(data), False), (
            path
        )
    assert request_json(path=f"{repo}/refs/main")["sha256"] == compute_sha256(pin.encode())
    assert not request_json(path=f"{repo}/snapshots/{pin}/{cli.weights.ignored}")["exists"]
    assert all(request_json(path=path)["write"] for path in ("/hf", "/cache", "/home/tt", "/var/recipes", "/dev/shm"))
    assert "HF_TOKEN" not in request_json()["env"]
    assert {"--shutdown-timeout", "tt_model_key.RequireKey"} <= set(request_json()["argv"])


def test_compose_starts_a_server_that_tt_model_recognizes(docker26, tmp_path):
    plugins = tmp_path / "docker/cli-plugins"
    plugins.mkdir(parents=True)
    (plugins / "docker-compose").symlink_to(tools.install_compose())
    with docker26.open_cli(tmp_path / "a $b, 'c'") as cli:
        cli.env["DOCKER_CONFIG"] = str(plugins.parent)
        publish_package(cli, env={"NOTE": SPECIAL_CHARACTER_TEXT, "STAND_IN_SIGTERM": 0.2})
        cli.run("pull", cli.id, "--with-weights")
        key = {"TT_MODEL_API_KEY": "sesame"}
        exported = cli.run(
            "export", "compose", "--profile", "p150x2", "--port", 21000, "--", SPECIAL_CHARACTER_TEXT, env=key
        )
        assert exported.err == ""
        (cli.cwd / "compose.yaml").write_text(exported.out)
        cli.hub.stop()
        assert "TT_MODEL_API_KEY" in cli.run_expecting_failure("compose", "up", "--detach", program="docker").err
        cli.run("compose", "up", "--detach", program="docker", env=key)

        request_json = connect_to_server(21000)
        check_server(cli, request_json)
        assert (request_json()["env"]["NOTE"], request_json()["argv"][-1], request_json()["nodes"]) == (
            SPECIAL_CHARACTER_TEXT,
            SPECIAL_CHARACTER_TEXT,
            [0, 1],
        )
        assert cli.get_container().attrs["Config"]["StopTimeout"] == 120
        assert [(row["package"], row["state"]) for row in cli.run("ps", "--json").json] == [(cli.id, "ready")]
        assert "held by" in cli.run_expecting_failure("serve", "--profile", "p150x4").err
        cli.run("compose", "down", program="docker", env=key)
        assert cli.list_containers() == []


def test_unit_commands_replace_a_running_server_and_stop_cleanly(private_engine_cli):
    publish_package(private_engine_cli, env={"NOTE": SPECIAL_CHARACTER_TEXT, "STAND_IN_SIGTERM": 0.2})
    private_engine_cli.run("pull", private_engine_cli.id, "--with-weights")
    unit = private_engine_cli.run("export", "systemd", "--port", 21000, env={"TT_MODEL_API_KEY": "sesame"}).out
    private_engine_cli.run("serve")

    def start_command(program, *arguments):
        return private_engine_cli.start(*arguments, program=program, env={"VLLM_API_KEY": "sesame"})

    for program, *arguments in parse_unit_commands(unit, "ExecStartPre"):
        assert start_command(program.removeprefix("-"), *arguments).wait().code == 0
    service = start_command(*parse_unit_commands(unit, "ExecStart")[0])
    request_json = connect_to_server(21000)
    check_server(private_engine_cli, request_json)
    assert (request_json()["env"]["NOTE"], request_json()["boots"]) == (SPECIAL_CHARACTER_TEXT, 2)
    [[program, *arguments]] = parse_unit_commands(unit, "ExecStop")
    start_command(program.removeprefix("-"), *arguments).wait()
    assert (service.wait().code, service.out.splitlines()[-1]) == (0, "Devices closed")


def test_podman_runs_the_pod_from_a_mirror_and_restarts_warm_and_offline(podman, tmp_path):
    text = (
        SPECIAL_CHARACTER_TEXT.replace("$(", "(").replace("$$", "").replace("$ü", "")
    )  # Remove the sequences that the kubelet would unescape.
    catatonit = tools.install_catatonit()
    with podman.open_cli(tmp_path / "environment") as cli, Registry(tmp_path / "registry", "token") as registry:
        publish_package(
            cli, kind="vllm", env={"NOTE": text}, layers=[make_standard_library_layer(tmp_path / "library")]
        )
        cli.env["PATH"] += f":{catatonit.parent}"
        (cli.home / ".config").symlink_to(Path(cli.env["CONTAINERS_CONF"]).with_name(".config"))
        logins = json.dumps({"auths": {registry.host: {"auth": LOGIN}}})
        config = cli.home / ".docker/config.json"
        config.parent.mkdir()
        config.write_text(logins)
        cli.run("pull", cli.id)
        cli.run("push", cli.id, "--repo", f"oci://{registry.host}/models/tiny:v1")
        options = ("--image", f"{registry.host}/models/tiny:v1", "--secret", "credentials", "--pull-secret", "login")
        exported = cli.run("export", "kubernetes", cli.id, *options, env={"TT_MODEL_API_KEY": "sesame"}).out
        cli.run("rm", cli.id)
        del cli.hub.repos[cli.id]

        cli.weights.repo.gated = True
        token = cli.hub.create_token()
        cli.weights.repo.allowed.add(token)
        secrets = {"credentials": {"HF_TOKEN": token, "VLLM_API_KEY": "sesame"}, "login": {".dockerconfigjson": logins}}
        objects = [
            {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": name}, "stringData": values}
            for name, values in secrets.items()
        ]
        file = cli.cwd / "pod.yaml"
        file.write_text(f"{yaml.safe_dump_all(objects)}---\n{exported}")
        play_arguments = ("kube", "play", "--network=host", "--tls-verify=false", "--authfile", config, file)
        try:
            cli.run(*play_arguments, program="podman")
            request_json = connect_to_server(8000)
            check_server(cli, request_json)
            assert (request_json()["env"]["NOTE"], request_json()["uid"], request_json()["boots"]) == (text, 1000, 1)
            wait_until(lambda: request_json(path="/@tt-model/boot/warm")["exists"])
            cli.run("kube", "down", file, program="podman")
            cli.hub.stop()
            cli.run(*play_arguments, program="podman")
            assert connect_to_server(8000)()["boots"] == 2
        finally:
            cli.run("kube", "down", "--force", file, program="podman")


@pytest.mark.parametrize("auth", [None, "password"])
def test_a_side_file_comes_from_the_hub_if_the_registry_has_only_the_image(cli, tmp_path, auth):
    publish_package(cli)
    with Registry(tmp_path / "registry", auth) as registry:
        exported = cli.run("export", "kubernetes", cli.id, "--image", f"{registry.host}/tiny@sha256:{'1' * 64}")
        (tmp_path / "plan").write_text(next(yaml.safe_load_all(exported.out))["data"]["plan.json"])
        prepare_command = [
            "/usr/bin/python3",
            "-B",
            resources.get_resource_directory("images") / "in_pod",
            "prepare",
            "plan",
            "volume",
            "hf",
        ]
        subprocess.run(prepare_command, cwd=tmp_path, env={"HF_ENDPOINT": cli.hub.url}, check=True)
    assert (tmp_path / f"volume/hub/blobs/sha256-{compute_sha256(VOCABULARY)}").read_bytes() == VOCABULARY

import hashlib
import os
import re
import shutil
import socket
from pathlib import Path

import httpx2
import pytest
from support.fake_server import RESPONSE_TEXT
from support.processes import wait_until


def get_container_repo_path(cli):
    return f"/hf/hub/{cli.snapshot.parents[1].name}"


def compute_digest(content):
    return hashlib.sha256(content).hexdigest()


def get_mount_source(container, target):
    return next(Path(mount["Source"]) for mount in container.attrs["Mounts"] if mount["Destination"] == target)


@pytest.mark.smoke
def test_follow_pulls_shows_the_log_and_prints_a_working_request(cli):
    cli.publish(env={"STAND_IN_PRINT": r"undecodable \xff byte"})
    result = cli.run("serve", cli.id, "--profile", "p150x4", "--follow")
    assert re.search("Opening user mode device driver.*undecodable.*Application startup complete", result.err, re.S)
    assert "Open the devices" not in result.err
    assert re.search(rf"Endpoint +{cli.get_endpoint()}/v1\n +Model +{cli.weights.id}\n", result.out)
    assert RESPONSE_TEXT in cli.run("-c", result.out.partition("Try it:")[2], program="sh").out

    inspection = cli.inspect()
    container = cli.get_container()
    assert (inspection["uid"], inspection["gid"], inspection["nodes"]) == (os.getuid(), os.getgid(), [0, 1, 2, 3])
    ((binding,),) = container.ports.values()
    assert binding["HostIp"] == "127.0.0.1"
    assert int(binding["HostPort"]) >= 20000
    assert not container.attrs["HostConfig"]["Privileged"]
    assert [cli.inspect(path)["write"] for path in ("/cache", "/weight-cache", "/tensor-cache")] == [True] * 3


@pytest.mark.smoke
def test_phases_are_shown_and_the_second_startup_is_warm_and_offline(cli):
    cli.publish()
    phases = cli.run("serve", cli.id).err
    for label in ("Start vLLM", "Open the devices", "Load the weights", "Allocate the KV cache", "warm up"):
        assert re.search(rf"✓ .*{label} +\d", phases), phases
    assert "Opening user mode" not in phases
    assert "cold compile cache" in phases
    cli.run("stop")
    cli.hub.stop()
    assert "warm compile cache" in cli.run("serve").err
    assert cli.inspect()["boots"] == 2

    first = cli.get_container().id
    assert "already running" in cli.run("serve").err
    assert "other settings" in cli.run_expecting_failure("serve", cli.id, "--seed", "1").err
    assert cli.get_container().id == first


@pytest.mark.smoke
def test_the_profile_is_merged_and_unknown_flags_reach_the_server(cli):
    def edit_manifest(manifest):
        container = manifest["container"]
        container["serve"] |= {"args": ["--base"], "additional_config": {"tt": {"a": 1, "b": 2}}}
        container["serve_profiles"][1] |= {
            "name": "pair",
            "args": [["--own", 3]],
            "env": {"B": "profile"},
            "additional_config": {"tt": {"b": 3}},
            "capabilities": {"tool_parser": "hermes", "reasoning_parser": "qwen3"},
        }

    cli.publish(env={"A": "base", "B": "base"}, edit=edit_manifest)
    cli.run("serve", cli.id, "--seed", "7", "--profile", "p150x2", "--env", "C=user", "--", "--follow", "a b")
    inspection = cli.inspect()
    assert inspection["argv"] == [
        *("serve", cli.weights.id, "--revision", cli.weights.pin),
        *("--max-model-len", "4096", "--max-num-seqs", "16", "--block-size", "64"),
        *("--additional-config", '{"tt": {"a": 1, "b": 3}}'),
        *("--enable-auto-tool-choice", "--tool-call-parser", "hermes", "--reasoning_parser", "qwen3"),
        *("--shutdown-timeout", "100", "--allowed-origins", "[]"),
        *("--own", "3", "--port", cli.get_endpoint().rpartition(":")[2], "--seed", "7", "--follow", "a b"),
    ]
    env = {"A": "base", "B": "profile", "C": "user", "MESH_DEVICE": "P150x2", "HF_MODEL": cli.weights.id}
    assert env.items() <= inspection["env"].items()
    assert inspection["nodes"] == [0, 1]


LAUNCH_CONTRACTS = {
    "vllm": (
        "vllm serve {model} --revision {pin} --max-model-len 4096 --max-num-seqs 32 --block-size 64"
        " --shutdown-timeout 100 --allowed-origins [] --port {port}",
        {"HF_HUB_OFFLINE": "1", "VLLM_CACHE_ROOT": "/cache/vllm", "MESH_DEVICE": None},
    ),
    "vllm-fork": (
        "run_vllm_server --stages serve --model-dir models/demos/tiny --hf-model {model} --mesh-device (1, 4)"
        " --max-num-seqs 32 --max-model-len 4096 --block-size 64 --port {port}"
        " --additional-server-args --revision {pin} --shutdown-timeout 100 --allowed-origins '[]'",
        {"HF_HUB_OFFLINE": "1", "HF_MODEL": "{model}", "PYTHONUNBUFFERED": "1", "TT_METAL_CACHE": "/cache"},
    ),
    "tt-dit-server": (
        "uvicorn --host 0.0.0.0 --port {port} --lifespan on models.tiny.server:app",
        {"HF_HUB_OFFLINE": None, "FLUX2_MESH_SHAPE": "1x4", "TT_MODEL_WEIGHTS_REVISION": "{pin}"},
    ),
    "http-server": (
        "http-server --host 0.0.0.0 --port={port}",
        {"HF_HUB_OFFLINE": None, "TT_MODEL_WEIGHTS_REVISION": "{pin}"},
    ),
}


@pytest.mark.parametrize("kind", LAUNCH_CONTRACTS)
def test_each_kind_is_started_by_its_contract(cli, kind):
    cli.publish(kind=kind)
    server = cli.run("serve", cli.id, "--json").json
    assert (server["state"], server["endpoint"]) == ("ready", cli.get_endpoint())
    inspection = cli.inspect()
    (command, env) = LAUNCH_CONTRACTS[kind]
    placeholders = {"model": cli.weights.id, "pin": cli.weights.pin, "port": cli.get_endpoint().rpartition(":")[2]}
    assert " ".join([inspection["program"], *inspection["argv"]]) == command.format(**placeholders)
    assert {name: inspection["env"].get(name) for name in env} == {
        name: value and value.format(**placeholders) for name, value in env.items()
    }
    assert inspection["nodes"] == server["devices"] == ([] if kind == "vllm" else [0, 1, 2, 3])


def test_interrupt_leaves_the_server_starting_and_prints_the_stop_command(cli):
    cli.publish(env={"STAND_IN_DELAY": "inf"})
    process = cli.start("serve", cli.id)
    process.wait_for("Compile and warm up")
    result = process.interrupt()
    assert result.code == 130
    assert "Traceback" not in result.err
    assert cli.get_container()
    cli.run(*re.search(r"Stop it: +tt-model (.*)", result.err)[1].split())
    assert cli.list_containers() == []


def test_ready_line_without_a_response_is_not_ready(cli):
    cli.publish(env={"STAND_IN_DEAF": 1, "STAND_IN_DELAY": 1})
    assert cli.run("serve", cli.id, "--detach", "--json").json["state"] == "starting"
    wait_until(lambda: b"startup complete" in cli.get_container().logs())
    assert "no longer responds" in cli.run_expecting_failure("serve", env={"TT_MODEL_READY_TIMEOUT": 1}).err
    assert cli.get_container()


def test_failed_startup_reports_its_cause_keeps_its_log_and_allows_a_retry(cli):
    cli.publish()
    cause = "ValueError: no room for the KV cache"
    result = cli.run_expecting_failure("serve", cli.id, "--env", f"STAND_IN_CRASH={cause}")
    assert (result.code, result.out) == (1, "")
    assert f"error: The server failed to start: {cause}" in result.err
    assert "wrapper.py" not in result.err
    assert cause in cli.run(*re.search(r"tt-model (logs .*)", result.err)[1].split()).out

    assert "--no-such-flag" in cli.run_expecting_failure("serve", cli.id, "--no-such-flag").err
    missing_repo = "STAND_IN_CRASH=huggingface_hub.errors.LocalEntryNotFoundError: offline"
    assert "--online" in cli.run_expecting_failure("serve", "--env", missing_repo).err
    assert "cold compile cache" in cli.run("serve").err
    assert len(cli.list_containers()) == 1


def test_startup_fails_immediately_if_a_device_is_locked(cli):
    cli.publish(env={"STAND_IN_HANG": "Waiting for lock 'CHIP_IN_USE_0_PCIe'"})
    assert "another process holds a chip" in cli.run_expecting_failure("serve", cli.id).err
    assert [container.status for container in cli.list_containers()] == ["exited"]


def test_container_gets_only_the_pinned_weights_read_only_and_no_token(cli):
    cli.publish()
    hub_cache = cli.snapshot.parents[2]
    user_ref = cli.snapshot.parents[1] / "refs/main"
    token = cli.hub.create_token()
    for file, text in {
        user_ref: "f" * 40,
        hub_cache / "models--me--private/secret": "",
        hub_cache.parent / "token": token,
    }.items():
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)
    cli.run("serve", cli.id, env={"HF_TOKEN": token})

    for path, content in cli.weights.files.items():
        inspection = cli.inspect(f"{get_container_repo_path(cli)}/snapshots/{cli.weights.pin}/{path}")
        assert (inspection["sha256"], inspection["write"]) == (compute_digest(content), False)
    assert cli.inspect(f"{get_container_repo_path(cli)}/refs/main")["sha256"] == compute_digest(
        cli.weights.pin.encode()
    )
    assert user_ref.read_text() == "f" * 40
    assert cli.inspect("/hf")["write"]
    assert cli.inspect("/hf")["entries"] == ["hub"]
    container = cli.get_container()
    assert token not in str(container.attrs)
    shared = [mount for mount in container.attrs["Mounts"] if "huggingface" in mount["Source"]]
    assert [(mount["Source"], mount["RW"]) for mount in shared] == [(str(cli.snapshot.parents[1]), False)]


def test_symlinks_in_container_directories_are_not_followed(cli):
    cli.publish()
    cli.run("serve", cli.id)
    view, cache = (get_mount_source(cli.get_container(), target) for target in ("/hf", "/cache"))
    cli.run("stop")
    outside = cli.directory / "outside"
    outside.mkdir()
    (outside / "key").write_text("mine")
    repo = view / "hub" / cli.snapshot.parents[1].name
    shutil.rmtree(repo / "snapshots")
    (repo / "refs/main").unlink()
    for link, target in {repo / "snapshots": "", repo / "refs/main": "key", cache / "out": ""}.items():
        link.symlink_to(outside / target)

    cli.run("serve")
    assert cli.inspect(f"{get_container_repo_path(cli)}/snapshots/{cli.weights.pin}/config.json")["read"]
    cli.run("stop")
    cli.run("rm", "--include-weights")
    assert {file.name: file.read_text() for file in outside.iterdir()} == {"key": "mine"}


def test_weights_in_a_cache_wide_blob_store_are_served_without_a_download(cli):
    cli.publish()
    hub_cache = cli.directory / "other disk"
    listing = cli.weights.repo.list_files(cli.weights.pin)
    repo = hub_cache / cli.snapshot.parents[1].name
    for path, content in cli.weights.files.items():
        blob = listing[path]
        shared_blob = hub_cache / "blobs" / blob.sha256[:2] / blob.sha256
        repo_blob = repo / "blobs" / blob.etag
        snapshot_file = repo / "snapshots" / cli.weights.pin / path
        for file in (shared_blob, repo_blob, snapshot_file):
            file.parent.mkdir(parents=True, exist_ok=True)
        shared_blob.write_bytes(content)
        repo_blob.symlink_to(os.path.relpath(shared_blob, repo_blob.parent))
        snapshot_file.symlink_to(os.path.relpath(repo_blob, snapshot_file.parent))

    cli.run("serve", cli.id, env={"HF_HUB_CACHE": hub_cache})
    for path, content in cli.weights.files.items():
        inspection = cli.inspect(f"{get_container_repo_path(cli)}/snapshots/{cli.weights.pin}/{path}")
        assert inspection["sha256"] == compute_digest(content)
        assert inspection["write"] is False
        assert cli.hub.sent_bytes[compute_digest(content)] == 0


def test_token_and_api_key_reach_the_server_and_are_never_printed(cli):
    secrets = {"HF_TOKEN": cli.hub.create_token(), "TT_MODEL_API_KEY": "open-sesame"}
    cli.publish(env={"STAND_IN_PRINT": "the key is open-sesame"})
    flags = ("--with-token", "--online", "--follow", "--host", "127.0.0.2")
    result = cli.run("serve", cli.id, *flags, env=secrets)
    output = result.out + result.err + cli.run("logs").out
    assert not any(secret in output for secret in secrets.values())

    url = cli.get_endpoint().replace("127.0.0.1", "127.0.0.2")
    assert f"{url}/v1" in result.out
    assert httpx2.get(f"{url}/v1/models", trust_env=False).status_code == 401
    assert RESPONSE_TEXT in cli.run("-c", result.out.partition("Try it:")[2], program="sh", env=secrets).out
    env = httpx2.get(f"{url}/inspect", trust_env=False).json()["env"]
    assert (env["HF_TOKEN"], env["HF_HUB_OFFLINE"]) == (secrets["HF_TOKEN"], "0")


def test_kind_without_authentication_rejects_a_key_and_warns_of_an_open_port(cli):
    cli.publish(kind="http-server")
    assert "does not check a key" in cli.run_expecting_failure("serve", cli.id, env={"TT_MODEL_API_KEY": "key"}).err
    assert "lets anyone" in cli.run("serve", cli.id, "--host", "0.0.0.0").err
    assert [binding[0]["HostIp"] for binding in cli.get_container().ports.values()] == ["0.0.0.0"]


def test_unsatisfiable_request_is_rejected_before_any_download(cli):
    cli.publish()
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = str(listener.getsockname()[1])
        for flags, code, expected_message in (
            (["--port", port], 1, port),
            (["--profile", "p150x44"], 1, "Did you mean `p150x4`"),
            (["--with-token"], 1, "tt-model login"),
            (["--local-only"], 1, f"tt-model pull {cli.id}"),
            (["--name", "../up"], 2, "not a valid name"),
            (["--", "--port", "1"], 2, "--port"),
            (["p150"], 2, "--profile"),
        ):
            result = cli.run_expecting_failure("serve", cli.id, *flags)
            assert (result.code, expected_message in result.err, "hint: " in result.err) == (code, True, True), str(
                result
            )
    assert cli.list_images() == cli.list_containers() == []
    assert not cli.snapshot.exists()

    cli.run("serve", cli.id, "--port", port, "--no-weights", "--no-update-check", "--arch", "blackhole")
    assert cli.get_endpoint() == f"http://127.0.0.1:{port}"
    assert not cli.snapshot.exists()

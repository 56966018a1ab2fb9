import itertools
import json
import shlex
import socket

import pytest
from support.manifests import MANIFEST

SPECIAL_CHARACTERS = """a b, c:d 'e' "f" $HOME `id` ü"""


def split_command(command):
    return shlex.split(command.replace("\\\n", ""))


def get_option_values(argv, option):
    return [value for name, value in itertools.pairwise(argv) if name == option]


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@pytest.mark.parametrize("home", ["plain", SPECIAL_CHARACTERS], ids=["plain", "special-characters"])
def test_print_changes_nothing_and_its_command_runs_after_a_pull(cli, home):
    cli.env["HOME"] = str(cli.home / home)
    (cli.home / home).mkdir()
    value = SPECIAL_CHARACTERS + "\nnext \\\nline"
    package = cli.publish(env={"NOTE": value}, edit=lambda manifest: manifest["weights"].update(revision=None))
    command = cli.run(
        "serve", cli.id, "--print", "--profile", "p150x2", "--port", find_free_port(), "--", SPECIAL_CHARACTERS
    ).out
    assert list((cli.home / home).iterdir()) == []
    assert cli.list_images() == cli.list_containers() == []
    assert not any(cli.hub.sent_bytes[digest.removeprefix("sha256:")] for digest in package.image.layers)

    cli.run("pull", cli.id, "--with-weights")
    cli.start("-c", command, program="sh").wait_for("Application startup complete")
    inspection = cli.inspect()
    assert inspection["env"]["NOTE"] == value
    assert inspection["argv"][-1] == SPECIAL_CHARACTERS
    assert inspection["nodes"] == [0, 1]
    assert inspection["boots"] == 1
    config = cli.inspect(f"/hf/hub/{cli.snapshot.parents[1].name}/snapshots/{inspection['argv'][3]}/config.json")
    assert (config["read"], config["write"]) == (True, False)
    assert [stop_result["package"] for stop_result in cli.run("stop", "--json").json] == [cli.id]


@pytest.mark.smoke
def test_standalone_manifest_prints_without_a_device_engine_or_network(cli):
    def edit_manifest(manifest):
        container = manifest["container"]
        container["serve"] |= {"hardware": "p150x4", "mesh_device": "P150x4", "args": ["--config", '{"a":"b c"}']}
        container |= {"serve_profiles": [{"name": "default"}], "default_profile": None}

    package = cli.stage(edit=edit_manifest)
    (cli.cwd / "example.json").write_text((package.directory / MANIFEST).read_text())
    cli.create_host("cpu")
    cli.hub.stop()
    result = cli.run("serve", "example.json", "--print", env={"DOCKER_HOST": f"unix://{cli.directory}/none"})
    argv = split_command(result.out)
    assert argv[:2] == ["docker", "run"]
    assert "--detach" not in argv
    assert [device.rpartition(":")[2] for device in get_option_values(argv, "--device")] == [
        f"/dev/tenstorrent/{index}" for index in range(4)
    ]
    assert get_option_values(argv, "--ipc") == ["host"]
    assert any(mount.endswith("dst=/dev/hugepages-1G") for mount in get_option_values(argv, "--mount"))
    assert {"HF_HOME=/hf", "TT_METAL_CACHE=/cache", "MESH_DEVICE=P150x4"} <= set(get_option_values(argv, "--env"))
    assert argv[argv.index(package.image.tag) + 1 :][:3] == ["vllm", "serve", cli.weights.id]
    assert json.loads(*get_option_values(argv, "--config")) == {"a": "b c"}
    assert "for a host that has the required hardware" in result.err
    assert list(cli.home.iterdir()) == []


def test_secrets_are_printed_by_name_only(cli):
    cli.publish()
    secrets = {"HF_TOKEN": cli.hub.create_token(), "TT_MODEL_API_KEY": "open-sesame", "OTHER": "hush-hush"}
    result = cli.run("serve", cli.id, "--print", "--json", "--with-token", "--env", "OTHER", env=secrets)
    assert not any(secret in result.out + result.err for secret in secrets.values())
    argv = split_command(result.json["command"])
    assert argv[0] == "VLLM_API_KEY=$TT_MODEL_API_KEY"
    assert {"HF_TOKEN", "VLLM_API_KEY", "OTHER"} <= set(get_option_values(argv, "--env"))

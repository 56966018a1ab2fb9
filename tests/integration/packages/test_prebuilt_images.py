"""Images that define an entrypoint: vLLM's, llama.cpp's, and those of Tenstorrent's catalogue."""

import hashlib

import httpx2
import pytest
import yaml
from support import layers, manifests
from support.authors import Author
from support.catalogues import MODEL, apply_template, choose_catalogue_entry, make_entry, make_host_info
from support.units import parse_unit_commands
from support.users import create_user

from ttmodel.runtimes.template import ImageSettings

API_KEY_ENV = {"TT_MODEL_API_KEY": "sesame"}
BROKEN_ENTRYPOINT = {"/usr/local/bin/entrypoint": "#!/bin/sh\nexit 3\n"}
SPLIT_GGUF_FILES = {"Q8/chat-00001-of-00002.gguf": b"GGUF one", "Q8/chat-00002-of-00002.gguf": b"GGUF two"}


def get_status_code(cli, route, key="none"):
    headers = {"Authorization": f"Bearer {key}"}
    return httpx2.get(f"{cli.get_endpoint()}/{route}", headers=headers, trust_env=False).status_code


def get_option_value(flag, arguments):
    return arguments[arguments.index(flag) + 1]


def publish_llama(cli, files=SPLIT_GGUF_FILES, **options):
    repo = cli.hub.ensure_repo("lab/Chat-GGUF")
    weights = manifests.make_weights_entry(repo.id, repo.commit(files))
    return cli.publish(
        kind="llama-cpp", top=BROKEN_ENTRYPOINT, edit=lambda manifest: manifest.update(weights=weights), **options
    )


def test_every_launch_method_honours_replace_entrypoint(cli):
    cli.publish(
        kind="vllm",
        top=BROKEN_ENTRYPOINT,
        edit=lambda manifest: manifest.update(extensions={"replace_entrypoint": True}),
    )
    cli.run("serve", cli.id)
    assert cli.inspect()["argv"][:2] == ["serve", cli.weights.id]
    config = cli.get_container().attrs["Config"]
    started_command = [*config["Entrypoint"], *config["Cmd"]]
    service = yaml.safe_load(cli.run("export", "compose").out)["services"]["server"]
    assert service["entrypoint"] + service["command"] == started_command
    (unit,) = parse_unit_commands(cli.run("export", "systemd").out, "ExecStart")
    assert [get_option_value("--entrypoint", unit), *unit[-len(config["Cmd"]) :]] == started_command
    exported = cli.run("export", "kubernetes", "--image", f"registry.example/a@sha256:{'1' * 64}").out
    (deployment,) = (resource for resource in yaml.safe_load_all(exported) if resource["kind"] == "Deployment")
    pod = deployment["spec"]["template"]["spec"]
    assert [container["command"] for container in pod["initContainers"] + pod["containers"]] == [["python3"]] * 2


def test_llama_cpp_gets_the_first_part_and_keeps_its_key_over_a_restart(cli):
    publish_llama(cli, env={"STAND_IN_READY": "a line that no release has logged"})
    printed = cli.run("serve", cli.id, "--print", env=API_KEY_ENV).out
    assert printed.startswith('LLAMA_API_KEY="$TT_MODEL_API_KEY" docker run')
    assert "00001-of-00002.gguf" in printed
    assert "contains `,`" in cli.run_expecting_failure("serve", cli.id, env={"TT_MODEL_API_KEY": "a,b"}).err
    cli.run("serve", cli.id, env=API_KEY_ENV)
    cli.run("restart", cli.id)
    server_info = cli.inspect()
    assert (server_info["model"], "VLLM_API_KEY" in server_info["env"]) == ("lab/Chat-GGUF", False)
    assert cli.inspect(get_option_value("-m", server_info["argv"]))["sha256"] == hashlib.sha256(b"GGUF one").hexdigest()
    assert [get_status_code(cli, "v1/models"), get_status_code(cli, "v1/models", "sesame")] == [401, 200]
    cli.run("restart", cli.id, env={"TT_MODEL_API_KEY": "other"})
    assert [get_status_code(cli, "v1/models", "sesame"), get_status_code(cli, "v1/models", "other")] == [401, 200]


@pytest.mark.smoke
def test_several_ggufs_are_rejected_by_serve_and_by_package(cli, base_image):
    publish_llama(cli, {"a.gguf": b"GGUF a", "b.gguf": b"GGUF b"})
    assert "a.gguf, b.gguf" in cli.run_expecting_failure("serve", cli.id).err
    assert cli.list_containers() == []
    author = Author(cli, base_image)
    author.recipe |= {"kind": "llama-cpp", "weights": "lab/Chat-GGUF"}
    assert "a.gguf, b.gguf" in author.package_expecting_failure()
    assert not author.staged.exists()


def test_a_llama_cpp_recipe_finds_the_server_at_its_upstream_path(cli, base_image):
    cli.hub.ensure_repo("lab/Chat-GGUF").commit({"a.gguf": b"GGUF a", "b.gguf": b"GGUF b"})
    author = Author(cli, base_image)
    move_script = "import os; os.renames('/usr/local/bin/llama-server', '/app/llama-server')"
    author.recipe |= {
        "kind": "llama-cpp",
        "weights": {"repo": "lab/Chat-GGUF", "allow_patterns": ["b*"]},
        "extensions": {"build": [f'python3 -c "{move_script}"']},
    }
    author.package()
    cli.run("serve", author.staged)
    assert get_option_value("-m", cli.inspect()["argv"]).endswith("/b.gguf")


def test_remote_code_needs_the_users_consent_regardless_of_the_profile(cli):
    def edit_manifest(manifest):
        manifest["extensions"] = {"plain": {"model": cli.weights.id, "remote_code": True}}
        manifest["container"]["serve"]["args"] = ["--trust_remote_code"]

    cli.publish(kind="vllm", edit=edit_manifest)
    assert "-- --trust-remote-code" in cli.run_expecting_failure("serve", cli.id).err
    assert "--trust" not in cli.run("serve", cli.id, "--print", "--force").out
    for flag in ("--trust-remote-code", "--trust_remote_code"):
        assert flag in cli.run("serve", cli.id, "--print", "--", flag).out


def test_a_catalogue_image_supports_any_uid_authentication_and_device_reset(multi_user_cli):
    home = "/home/container_app_user"
    files = {
        f"{home}/tt-metal/python_env/bin/activate": "export ACTIVATED=1\n",
        f"{home}/start": '#!/bin/sh\nexec vllm serve unnamed "$@"\n',
        f"{home}/tt-smi/.venv/bin/tt-smi": "#!/bin/sh\n",
        "/usr/local/bin/tt-smi": "not a program",
    }
    template = choose_catalogue_entry({"P150": make_entry()}, make_host_info("p150a", 1)).make_template(
        ImageSettings((f"{home}/start",))
    )
    multi_user_cli.publish(
        layers=[layers.get_bash_files() | files | BROKEN_ENTRYPOINT],
        edit=lambda manifest: apply_template(template, manifest),
    )
    options = create_user(multi_user_cli, 54321)
    options["env"] |= API_KEY_ENV
    multi_user_cli.run("serve", multi_user_cli.id, "--env", "STAND_IN_SIGTERM=ignore", **options)

    server_info = multi_user_cli.inspect()
    assert (server_info["uid"], server_info["model"], server_info["env"]["ACTIVATED"]) == (
        54321,
        multi_user_cli.weights.id,
        "1",
    )
    assert get_option_value("--shutdown-timeout", server_info["argv"]) == "100"
    assert [
        get_status_code(multi_user_cli, "health"),
        get_status_code(multi_user_cli, "invocations"),
        get_status_code(multi_user_cli, "v1/models", "sesame"),
    ] == [200, 401, 200]
    lookup = multi_user_cli.get_container().exec_run(["/bin/bash", "-c", "echo $(</etc/passwd)"]).output
    assert b"tt:x:54321:54321:" in lookup
    writable_subpaths = ("cache_root", "logs", "tt-metal/build/profiler/build_wasm/traces")
    assert all(
        multi_user_cli.inspect(path)["write"]
        for path in (server_info["env"]["HOME"], *(f"{home}/{subpath}" for subpath in writable_subpaths))
    )
    catalogue_snapshot = f"/hf/hub/models--{MODEL.replace('/', '--')}/snapshots/{multi_user_cli.weights.pin}"
    for directory in (server_info["env"]["MODEL_WEIGHTS_DIR"], catalogue_snapshot):
        assert multi_user_cli.inspect(f"{directory}/config.json")["read"]
    assert multi_user_cli.run("stop", "--timeout", "0", "--json", **options).json[0]["reset"] == server_info["nodes"]

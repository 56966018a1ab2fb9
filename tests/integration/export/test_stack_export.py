import json
import re
import shlex

import yaml
from support.cli_environment import CLI_PATH
from support.factories import SPECIAL_CHARACTER_TEXT
from support.registry import Registry
from support.units import parse_unit_commands
from support.users import create_user

from ttmodel.stacks.spec.lockfile import LockEntry
from ttmodel.stacks.stack_file import read_stack_file


def write_stack_file(cli, models, **settings):
    directory = cli.cwd / "my $lab 100%"
    directory.mkdir(exist_ok=True)
    file = directory / "tt-stack.yaml"
    file.write_text(yaml.safe_dump({"name": "lab", **settings, "models": models}))
    return file


def test_the_unit_has_the_users_settings_and_no_secret(cli):
    file = write_stack_file(cli, {"chat": {"package": cli.id, "env": {"MINE": None, "MY_KEY": "sesame"}}})
    secrets = dict.fromkeys(("HF_TOKEN", "TT_MODEL_API_KEY", "MINE"), "sesame")
    proxies = {"https_proxy": "http://me:sesame@127.0.0.1:9", "HTTP_PROXY": "me:a/@sesame@127.0.0.1:9"}
    result = cli.run("export", "systemd", "-f", file.parent.name, env={**secrets, **proxies, "HF_HOME": "hf"})
    assert parse_unit_commands(result.out, "ExecStart") == [
        [str(CLI_PATH), "up", "-f", str(file), "--foreground", "--require-key"]
    ]
    assert dict(assignment.split("=", 1) for (assignment,) in parse_unit_commands(result.out, "Environment")) == {
        **{name: cli.env[name] for name in ("HOME", "HF_ENDPOINT", "DOCKER_HOST", "TT_MODEL_HOST_ROOT")},
        "HF_HOME": str(cli.cwd / "hf"),
        "https_proxy": "http://127.0.0.1:9",
        "HTTP_PROXY": "127.0.0.1:9",
    }
    assert "sesame" not in result.out + result.err
    assert "MINE, HF_TOKEN, https_proxy, HTTP_PROXY" in result.err
    assert not cli.hub.requests
    assert not list(cli.home.iterdir())


def test_user_without_a_passwd_entry_gets_the_engine_group(multi_user_cli):
    uid = 700_123
    options = create_user(multi_user_cli, uid)
    unit = multi_user_cli.run(
        "export", "systemd", "-f", write_stack_file(multi_user_cli, {"chat": {"package": multi_user_cli.id}}), **options
    ).out
    assert {f"User={uid}", f"Group={uid}", f"SupplementaryGroups={options['groups'][0]}"} <= set(unit.split("\n"))


def test_single_server_options_are_rejected(cli):
    file = write_stack_file(cli, {"chat": {"package": cli.id}})
    for export_format, options, expected_message in (
        ("compose", [], "gateway is not a container"),
        ("systemd", [cli.id], "A TARGET cannot"),
        ("systemd", ["--port", 1], "set `listen`"),
        ("kubernetes", ["--replicas", 1], "set `replicas`"),
        ("kubernetes", ["--", "--seed"], "`args`"),
    ):
        result = cli.run_expecting_failure("export", export_format, "-f", file, *options)
        assert (result.code, result.out) == (2, "")
        assert expected_message in result.err
    assert "no stack file" in cli.run_expecting_failure("export", "systemd", "-f", "absent.yaml").err


def test_kubernetes_export_uses_locked_versions_after_following_the_hint(cli, tmp_path):
    first = cli.publish(edit=lambda manifest: manifest["weights"].update(revision="main"))
    file = write_stack_file(cli, {"chat": {"package": cli.id}})
    read_stack_file(file).write_lock({cli.id: LockEntry(first.commit, {})})
    newer_package = cli.publish(version=2)
    message = cli.run_expecting_failure("export", "kubernetes", "-f", file).err
    assert "The model `chat`" in message
    with Registry(tmp_path / "registry") as registry:
        package = f"oci://{registry.host}/{cli.id}:v1"
        for command in re.search("`(tt-model pull .*?)`", message, re.DOTALL)[1].split("&&"):
            cli.run(*shlex.split(command.replace("oci://HOST/REPO:TAG", package))[1:])
        cli.run("pull", package)
        digest = json.loads((cli.home / ".cache/tt-model/installed.json").read_text())[package[:-3]]["revision"]
        weights = {"models--" + cli.weights.id.replace("/", "--"): cli.weights.pin}
        read_stack_file(file).write_lock({package: LockEntry(digest, weights)})
        cli.run("push", newer_package.directory, "--repo", package)
        cli.create_home()
        models = {
            "chat": {"replicas": 2},
            "Chat": {
                "args": ["--seed", 7],
                "env": {"NOTE": SPECIAL_CHARACTER_TEXT.replace("$", ""), "MINE": None, "MY_KEY": "sesame"},
            },
            "a/" + "b" * 99: {},
        }
        write_stack_file(
            cli, {name: {"package": package, **model} for name, model in models.items()}, api_keys="keys.txt"
        )
        options = ("--namespace", "models", "--storage-class", "nfs", "--runtime-class", "nvidia")
        result = cli.run("export", "kubernetes", "-f", file, *options)
    assert result.out.count("runtimeClassName") == len(models)
    objects = list(yaml.safe_load_all(result.out))
    assert len({(resource["kind"], resource["metadata"]["name"]) for resource in objects}) == len(objects)
    assert all(re.fullmatch("[a-z][a-z0-9-]{0,62}", resource["metadata"]["name"]) for resource in objects)
    assert {resource["metadata"]["namespace"] for resource in objects} == {"models"}
    deployments = {
        resource["metadata"]["annotations"]["org.tenstorrent.tt-model.stack-model"]: resource
        for resource in objects
        if resource["kind"] == "Deployment"
    }
    assert [deployments[name]["spec"]["replicas"] for name in models] == [2, 1, 1]
    assert deployments["chat"]["metadata"]["name"] == "lab-chat"
    (server,) = deployments["Chat"]["spec"]["template"]["spec"]["containers"]
    assert server["image"].endswith(first.image.manifest_digest)
    assert cli.weights.pin in server["args"]
    assert "--seed 7" in " ".join(server["args"])
    assert {"name": "NOTE", "value": SPECIAL_CHARACTER_TEXT.replace("$", "")} in server["env"]
    assert "sesame" not in result.out + result.err
    assert "do not use `api_keys`" in result.err
    assert not list(cli.home.iterdir())

import json
import subprocess
from hashlib import sha256

import pytest
from support import tools
from support.manifests import MANIFEST
from support.pulls import generate_random_bytes
from support.registry import IDENTITY_TOKEN, LOGIN, PASSWORD, USER, Registry, run_registry_proxy


@pytest.fixture
def registry(request, cli):
    with Registry(cli.directory / "registry", getattr(request, "param", "password")) as registry:
        cli.env["DOCKER_CONFIG"] = str(registry.write_docker_config())
        yield registry


def stage_with_side_file(cli, version=1):
    digest = f"sha256:{sha256(b'words').hexdigest()}"
    side_files = [{"path": "/data/vocabulary", "digest": digest, "size": 5}]
    staged = cli.stage(
        version=version,
        shape="containerd",
        edit=lambda manifest: manifest.update(extensions={"side_files": side_files}),
    )
    staged.image.get_blob_path(digest).write_bytes(b"words")
    return staged


@pytest.mark.parametrize("registry", ["password", "token"], indirect=True)
def test_registry_supports_the_full_package_lifecycle(cli, registry):
    package = f"oci://{registry.host}/{cli.id}"
    first = stage_with_side_file(cli)
    assert (
        "docker login"
        in cli.run_expecting_failure(
            "push", first.directory, "--repo", f"{package}:v1", env={"DOCKER_CONFIG": cli.cwd}
        ).err
    )
    pushed = cli.run("push", first.directory, "--repo", f"{package}:v1", "--json").json
    assert cli.run("push", first.directory, "--repo", f"{package}:v1", "--json").json == pushed | {"bytes_sent": 0}

    cli.run("serve", f"{package}:v1", "--profile", "p150")
    assert cli.inspect("/data/vocabulary")["sha256"] == sha256(b"words").hexdigest()
    cli.run("stop", cli.name)
    (installed_package,) = cli.run("list", "--json").json
    assert installed_package["id"] == package
    assert installed_package["pin"] == "v1"
    assert installed_package["revision"] == pushed["revision"]

    update = cli.run("push", stage_with_side_file(cli, 2).directory, "--repo", f"{package}:v1", "--json").json
    assert update["bytes_sent"] < 100_000
    assert cli.run("pull", package, "--json").json["revision"] == update["revision"]
    assert cli.run("pull", f"{package}@{pushed['revision']}", "--json").json["revision"] == pushed["revision"]
    assert "v2" in cli.run_expecting_failure("pull", f"{package}:v2").err
    cli.run("rm", package)
    assert not cli.list_images()


@pytest.mark.smoke
def test_docker_pulls_the_image_and_a_plain_image_is_not_a_package(cli, registry):
    staged = cli.stage()
    name = f"{registry.host}/tt-model/{cli.name}"
    cli.run("push", staged.directory, "--repo", f"oci://{name}")
    pulled = cli.engine.images.pull(name, "latest", auth_config={"username": USER, "password": PASSWORD})
    assert tuple(pulled.attrs["RootFS"]["Layers"]) == staged.image.diff_ids
    registry.push(staged.image, "plain", "latest")
    assert "not a package" in cli.run_expecting_failure("pull", f"oci://{registry.host}/plain").err


def test_hub_push_uploads_to_the_image_registry_without_changing_the_manifest(cli, registry):
    cli.env |= {"HF_TOKEN": cli.hub.create_token(), "HF_HUB_DISABLE_XET": "1"}
    staged = cli.stage(edit=lambda manifest: manifest["container"]["image"].update(registry=f"{registry.host}/acme"))
    assert "tt-model-manager cannot find this image" in cli.run("push", staged.directory).err
    assert (
        cli.hub.ensure_repo(cli.id).list_files()[MANIFEST].file.read_bytes()
        == (staged.directory / MANIFEST).read_bytes()
    )
    cli.hub.reset_log()
    assert "warning" not in cli.run("pull", cli.id).err
    assert len(cli.list_images()) == 1
    assert not [request for request in cli.hub.requests if "/image/" in request.path]


def test_the_oras_cli_reads_the_package(cli, registry):
    staged = stage_with_side_file(cli)
    name = f"{registry.host}/{cli.id}:v1"
    cli.run("push", staged.directory, "--repo", f"oci://{name}")
    subprocess.run([tools.install_oras(), "pull", "--plain-http", name], cwd=cli.cwd, env=cli.env, check=True)
    for path in (MANIFEST, "README.md", "requirements.lock", "code/model.py"):
        assert (cli.cwd / path).read_bytes() == (staged.directory / path).read_bytes()


@pytest.mark.parametrize("registry", ["token"], indirect=True)
def test_supported_credential_sources_work_and_invalid_ones_are_reported(cli, registry):
    staged = cli.stage()
    target = f"oci://{registry.host}/{cli.id}"
    del cli.env["DOCKER_CONFIG"]
    cli.env["XDG_RUNTIME_DIR"] = str(cli.home / "run")
    (cli.home / ".netrc").write_text("default login anonymous password wrong\n")

    def push_with_auth_config(path, config, run=cli.run, **env):
        file = cli.home / path
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(config if isinstance(config, str) else json.dumps(config), "utf-8-sig")
        result = run("push", staged.directory, "--repo", target, env=env)
        file.unlink()
        return result

    push_with_auth_config(
        ".docker/config.json", {"auths": {f"https://{registry.host}": {"identitytoken": IDENTITY_TOKEN}}}
    )
    by_namespace = {f"{registry.host}/other": {"auth": "YTpi"}, f"{registry.host}/acme": {"auth": LOGIN}}
    push_with_auth_config("run/containers/auth.json", {"auths": by_namespace})
    push_with_auth_config(
        "named.json", {"auths": {registry.host: {"auth": LOGIN}}}, REGISTRY_AUTH_FILE=cli.home / "named.json"
    )
    assert (
        "docker-credential-absent"
        in push_with_auth_config(".docker/config.json", {"credsStore": "absent"}, cli.run_expecting_failure).err
    )
    assert (
        "config.json cannot be read" in push_with_auth_config(".docker/config.json", "{", cli.run_expecting_failure).err
    )


@pytest.mark.parametrize("registry", [None], indirect=True)
def test_uploads_are_chunked_under_a_size_limit_and_denials_are_reported(cli, registry):
    staged = cli.stage(layers=[{"/large": generate_random_bytes(3_000_000)}])
    with run_registry_proxy(registry) as proxy:
        target = f"oci://{proxy.host}/{cli.id}"
        cli.run("push", staged.directory, "--repo", f"{target}-whole")
        assert "PATCH" not in proxy.methods
        proxy.max_body_size = 1_000_000
        cli.run("push", staged.directory, "--repo", target)
        cli.run("pull", target)
        proxy.denial = "the project is suspended"
        for command in (["pull", target], ["push", staged.directory, "--repo", target]):
            assert proxy.denial in cli.run_expecting_failure(*command).err

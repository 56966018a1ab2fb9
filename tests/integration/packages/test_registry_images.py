import json

import pytest
from support.pulls import get_blob_path
from support.registry import LOGIN, PASSWORD, USER, Registry


def publish_registry_package(cli, registry, digest="manifest_digest", keep_image_directory=False):
    """Publish a package whose manifest refers to `registry`, and return its image without pushing it."""
    image = cli.stage().image
    image_fields = {"registry": f"{registry.host}/acme", "digest": getattr(image, digest)}
    package = cli.publish(edit=lambda manifest: manifest["container"]["image"].update(image_fields))
    if not keep_image_directory:
        package.repo.commit({path: None for path in package.repo.list_files() if path.startswith("image/")})
    return image


def write_docker_config(cli, config):
    directory = cli.directory / "docker"
    directory.mkdir(exist_ok=True)
    (directory / "config.json").write_text(json.dumps(config))
    cli.env["DOCKER_CONFIG"] = str(directory)


def assert_installed(cli, image):
    [tag] = cli.list_images()
    assert cli.engine.api.inspect_image(tag)["Id"] in (image.config_digest, image.manifest_digest)


@pytest.fixture
def registry(tmp_path):
    with Registry(tmp_path / "registry") as registry:
        yield registry


@pytest.mark.parametrize("auth", ["password", "token"])
def test_an_image_is_pulled_by_digest_with_the_users_docker_login(cli, auth):
    cli.env["HF_TOKEN"] = cli.hub.create_token()
    with Registry(cli.directory / "registry", auth) as registry:
        image = publish_registry_package(cli, registry)
        registry.push(image, cli.id, "unrelated")
        assert f"docker login {registry.host}" in cli.run_expecting_failure("pull", cli.id).err
        write_docker_config(cli, {"auths": {registry.host: {"username": USER, "password": "wrong"}}})
        assert f"docker login {registry.host}" in cli.run_expecting_failure("pull", cli.id).err
        write_docker_config(cli, {"auths": {registry.host: {"auth": LOGIN}}})
        assert "warning" not in cli.run("pull", cli.id).err
    assert_installed(cli, image)
    assert not [request for request in cli.hub.requests if LOGIN in str(request.headers)]


@pytest.mark.smoke
def test_a_credential_helper_is_used_and_expired_tokens_deny_access(cli):
    helper = cli.directory / "docker-credential-test"
    helper.write_text(f"#!/bin/sh\ncat >/dev/null\necho '{json.dumps({'Username': USER, 'Secret': PASSWORD})}'\n")
    helper.chmod(0o755)
    cli.env["PATH"] += f":{cli.directory}"
    write_docker_config(cli, {"credsStore": "test"})
    with Registry(cli.directory / "registry", "token") as registry:
        image = publish_registry_package(cli, registry)
        registry.push(image, cli.id, "unrelated")
        registry.expired = True
        assert "gives you no access" in cli.run_expecting_failure("pull", cli.id).err
        registry.expired = False
        cli.run("pull", cli.id)
    assert_installed(cli, image)


def test_an_unknown_digest_falls_back_to_the_image_directory(cli, registry):
    image = publish_registry_package(cli, registry, "config_digest", keep_image_directory=True)
    assert "found the image elsewhere" in cli.run("pull", cli.id).err
    assert_installed(cli, image)


def test_an_unknown_digest_falls_back_to_a_tag_with_the_same_image(cli, registry):
    image = publish_registry_package(cli, registry, "config_digest")
    tag = image.tag.partition(":")[2]
    other_image = cli.stage(version=2).image
    registry.push(other_image, cli.id, tag)
    assert "but its manifest names" in cli.run_expecting_failure("pull", cli.id).err
    assert cli.list_images() == []
    registry.push(image, cli.id, tag)
    cli.run("pull", cli.id)
    assert_installed(cli, image)

    registry.push(other_image, cli.id, tag)
    get_blob_path(cli, image.layers[-1]).unlink()
    cli.run("verify", cli.id, "--repair")
    assert get_blob_path(cli, image.layers[-1]).exists()

"""The restrictions of hosted registries: pull limits, immutable tags and no empty blobs."""

import pytest
from support.distribution import allow_push, generate_key, switch_to_new_machine
from support.pulls import publish_with_weights, read_files
from support.registry import Registry, run_registry_proxy


@pytest.fixture
def registry(cli):
    with Registry(allow_push(cli).directory / "registry") as backend, run_registry_proxy(backend) as proxy:
        proxy.id = f"oci://{proxy.host}/{cli.id}"
        yield proxy


@pytest.mark.smoke
def test_a_pull_limit_is_explained_and_not_retried(cli, registry):
    registry.is_pull_limit_reached = True
    message = cli.run_expecting_failure("pull", registry.id).err
    assert "pull rate limit" in message
    assert f"docker login {registry.host}" in message
    assert "images:" in message
    assert registry.methods == ["GET"]


def test_immutable_latest_only_warns_after_the_release_is_pushed(cli, registry):
    registry.immutable_tags = ".*"
    cli.run("push", cli.stage().directory, "--repo", registry.id, "--tag", "1.0")
    result = cli.run("push", cli.stage(version=2).directory, "--repo", registry.id, "--tag", "1.1", "--json")
    assert "latest was not moved" in result.err
    assert "repository is immutable" in result.err
    assert cli.run("pull", f"{registry.id}:1.1", "--json").json["revision"] == result.json["revision"]


def test_a_push_to_immutable_tags_can_be_repeated(cli, registry):
    registry.immutable_tags = ".*"
    push = ("push", cli.stage().directory, "--repo", registry.id, "--tag", "1.0", "--with-weights")
    cli.run(*push)
    assert "warning" not in cli.run(*push).err.lower()


def test_push_fails_if_the_requested_tag_is_immutable(cli, registry):
    registry.immutable_tags = ".*"
    cli.run("push", cli.stage().directory, "--repo", registry.id)
    assert (
        "push under a new tag"
        in cli.run_expecting_failure("push", cli.stage(version=2).directory, "--repo", registry.id).err
    )


@pytest.mark.parametrize("is_signed", [False, True])
def test_empty_files_need_no_blob(cli, registry, is_signed):
    registry.refuses_empty_blobs = True
    key = generate_key(cli, "author")
    package, snapshot = publish_with_weights(cli, {"__init__.py": b""})
    (package.directory / "requirements.lock").write_bytes(b"")
    signing = ("--sign", key.private) if is_signed else ()
    cli.run("push", package.directory, "--repo", registry.id, "--with-weights", *signing)
    cli.hub.stop()
    switch_to_new_machine(cli, key if is_signed else None, "*")
    cli.run("pull", registry.id, "--with-weights")
    assert read_files(cli.snapshot.with_name(snapshot.name)) == cli.weights.files | {"__init__.py": b""}
    cli.run("verify")

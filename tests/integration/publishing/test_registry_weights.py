"""A registry package that contains its weights."""

import subprocess

import httpx2
import pytest
from support import tools
from support.distribution import allow_push, generate_key, switch_to_new_machine
from support.manifests import MANIFEST
from support.pulls import SHARD, compute_sha256, generate_random_bytes, publish_with_weights, pull_package, read_files
from support.registry import Registry

MODELPACK = "application/vnd.cncf.model"


@pytest.fixture
def registry(cli):
    with Registry(allow_push(cli).directory / "registry") as registry:
        registry.id = f"oci://{registry.host}/{cli.id}"
        yield registry


def fetch_manifest(cli, registry, tag):
    accept = {"Accept": "application/vnd.oci.image.manifest.v1+json"}
    return httpx2.get(f"http://{registry.host}/v2/{cli.id}/manifests/{tag}", headers=accept, trust_env=False).json()


@pytest.mark.smoke
def test_package_pulls_and_verifies_without_the_hub(cli, registry):
    cli.weights.repo.gated = True
    cli.weights.repo.allowed = {cli.env["HF_TOKEN"]}
    assert "is gated" in cli.run("push", cli.stage().directory, "--repo", f"{registry.id}:v1", "--with-weights").err
    layers = {
        layer["annotations"]["org.cncf.model.filepath"]: layer
        for layer in fetch_manifest(cli, registry, "v1-weights")["layers"]
    }
    assert {path: layer["digest"][7:] for path, layer in layers.items()} == {
        path: compute_sha256(data) for path, data in cli.weights.files.items()
    }
    assert layers[SHARD]["mediaType"] == f"{MODELPACK}.weight.v1.raw"
    cli.hub.stop()
    cli.run("pull", f"{registry.id}:v1", "--with-weights")
    assert read_files(cli.snapshot) == cli.weights.files
    (cli.snapshot / SHARD).write_bytes(generate_random_bytes(len(cli.weights.files[SHARD]), 1))
    cli.run("verify", "--repair")
    assert read_files(cli.snapshot) == cli.weights.files


def test_update_transfers_only_changed_files_and_adding_weights_needs_no_force(cli, registry):
    first_directory = cli.stage().directory
    cli.run("push", first_directory, "--repo", registry.id, "--tag", "1.0")
    cli.run("push", first_directory, "--repo", registry.id, "--tag", "1.0", "--with-weights")
    cli.run("push", first_directory, "--repo", registry.id, "--tag", "1.0")
    second, snapshot = publish_with_weights(cli, {"config.json": b"{}"})
    push_result = cli.run(
        "push", second.directory, "--repo", registry.id, "--tag", "1.1", "--with-weights", "--json"
    ).json
    assert push_result["bytes_sent"] < 100_000
    cli.hub.stop()
    cli.run("pull", f"{registry.id}:1.0", "--with-weights")
    cli.run("pull", f"{registry.id}:latest", "--with-weights")
    assert (snapshot / "config.json").read_bytes() == b"{}"
    assert (cli.directory / "registry/log").read_text().count(
        f'"GET /v2/{cli.id}/blobs/sha256:{compute_sha256(cli.weights.files[SHARD])}'
    ) == 1
    assert [version["tag"] for version in cli.run("versions", registry.id, "--json").json] == ["1.1", "1.0"]


def test_a_registry_cannot_replace_the_weights_that_another_package_uses(cli, registry):
    cli.publish()
    pull_package(cli)
    home = switch_to_new_machine(cli)
    commits = cli.weights.repo.commits
    commits[cli.weights.pin] = commits[cli.weights.repo.commit(cli.weights.files | {SHARD: b"other"}, replace=True)]
    cli.run("push", cli.stage().directory, "--repo", registry.id, "--with-weights")
    assert "differs" in cli.run_expecting_failure("pull", registry.id, "--with-weights", env={"HOME": home}).err
    assert [path.read_bytes() for path in home.glob(f"**/snapshots/*/{SHARD}") if path.exists()] == [
        cli.weights.files[SHARD]
    ]


def test_oras_and_docker_can_pull_the_package(cli, registry):
    cli.run("push", cli.stage().directory, "--repo", f"{registry.id}:v1", "--with-weights")
    name = f"{registry.host}/{cli.id}:v1"
    subprocess.run([tools.install_oras(), "pull", "--plain-http", name, "-o", cli.cwd / "out"], check=True)
    (snapshot,) = cli.cwd.glob("out/weights/*/*")
    assert read_files(snapshot) == cli.weights.files
    assert (cli.cwd / "out" / MANIFEST).is_file()
    cli.engine.images.pull(name)
    cli.engine.api.remove_image(name)


def test_with_weights_is_rejected_for_a_hub_destination(cli):
    assert (
        "needs a registry" in allow_push(cli).run_expecting_failure("push", cli.stage().directory, "--with-weights").err
    )


def test_later_tag_keeps_attachments_and_an_archive_keeps_the_weights_source(cli, registry):
    key = generate_key(cli, "author")
    directory = cli.stage().directory
    cli.run("push", directory, "--repo", registry.id, "--with-weights", "--sign", key.private)
    cli.run("push", directory, "--repo", registry.id, "--tag", "1.0")
    other_directory = cli.stage(version=2).directory
    cli.hub.stop()
    cli.run("save", registry.id, "-o", "it.tar")
    switch_to_new_machine(cli, key, "*")
    cli.run("load", "it.tar")
    cli.run("serve")
    assert "will need the Hub" in cli.run("push", other_directory, "--repo", registry.id).err

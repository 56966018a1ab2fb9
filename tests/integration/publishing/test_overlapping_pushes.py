"""A push that exits 0 loses no attachment, whichever other push overlaps it."""

import json
from functools import partial

import httpx2
import pytest
from support.distribution import allow_push, generate_key, get_signers, populate_cache, publish_signed, read_hub_files
from support.pulls import compute_sha256, read_files
from support.registry import Registry, RequestGate, run_registry_proxy

from ttmodel.oci.artifact import INDEX_TYPE, MANIFEST_TYPE, TITLE_ANNOTATION

UPLOAD_REQUEST = "^POST "
TAG_WRITE_REQUEST = "^PUT .*/manifests/latest$"
RECORD_WRITE_REQUEST = "^PUT .*/manifests/tt-model-push"
UNREADABLE_PATH = f"signatures/{compute_sha256(b'another key')}.sigstore.json"
UNREADABLE_BUNDLE = b'{"mediaType": "application/vnd.dev.sigstore.bundle.v9.0+json"}'


@pytest.fixture
def registry(cli):
    with Registry(allow_push(cli).directory / "registry") as backend, run_registry_proxy(backend) as proxy:
        proxy.id = f"oci://{proxy.host}/{cli.id}"
        with httpx2.Client(base_url=f"http://{backend.host}/v2/{cli.id}/", trust_env=False) as proxy.client:
            yield proxy


def run_overlapping(cli, registry, request_pattern, delayed_arguments, other_arguments):
    """Run the other push while the first waits at `request_pattern`, and return the first one's result."""
    start_push = partial(cli.start, "push", *delayed_arguments, "--repo", registry.id)
    with registry.request_gate.delay_request(request_pattern, start_push) as process:
        cli.run("push", *other_arguments, "--repo", registry.id)
    return process.wait()


def read_manifest(registry, reference):
    headers = {"Accept": f"{INDEX_TYPE}, {MANIFEST_TYPE}"}
    return registry.client.get(f"manifests/{reference}", headers=headers).raise_for_status().json()


def write_manifest(registry, manifest, tag=None):
    data = json.dumps(manifest).encode()
    digest = f"sha256:{compute_sha256(data)}"
    headers = {"Content-Type": manifest["mediaType"]}
    registry.client.put(f"manifests/{tag or digest}", content=data, headers=headers).raise_for_status()
    return {"mediaType": manifest["mediaType"], "digest": digest, "size": len(data)}


def read_layers(registry):
    artifact = read_manifest(registry, read_manifest(registry, "latest")["manifests"][1]["digest"])
    return {layer["annotations"][TITLE_ANNOTATION]: layer for layer in artifact["layers"]}


def add_layer(registry, path, data):
    """Add a file to the package at `latest`, as another tool would."""
    digest = f"sha256:{compute_sha256(data)}"
    location = registry.client.post("blobs/uploads/").headers["Location"]
    registry.client.put(f"{location}&digest={digest}", content=data).raise_for_status()
    layer = {
        "mediaType": "application/x-later",
        "digest": digest,
        "size": len(data),
        "annotations": {TITLE_ANNOTATION: path},
    }
    index = read_manifest(registry, "latest")
    artifact = read_manifest(registry, index["manifests"][1]["digest"])
    artifact["layers"].append(layer)
    index["manifests"][1] |= write_manifest(registry, artifact)
    write_manifest(registry, index, "latest")
    return layer


@pytest.mark.parametrize("request_pattern", [UPLOAD_REQUEST, TAG_WRITE_REQUEST, RECORD_WRITE_REQUEST])
def test_overlapping_pushes_keep_both_signatures(cli, registry, request_pattern):
    staged = cli.stage().directory
    keys = [generate_key(cli, name) for name in ("first", "second")]
    result = run_overlapping(cli, registry, request_pattern, *([staged, "--sign", key.private] for key in keys))
    assert result.code == 0, result
    assert get_signers(cli, "info", registry.id).keys() == {key.id for key in keys}


def test_simultaneous_pushes_keep_every_signature(cli, registry):
    staged = cli.stage().directory
    cli.run("push", staged, "--repo", registry.id)
    keys = [generate_key(cli, f"key{number}") for number in range(5)]
    processes = [cli.start("push", staged, "--repo", registry.id, "--sign", key.private) for key in keys]
    assert [process.wait().code for process in processes] == [0] * len(keys)
    assert get_signers(cli, "info", registry.id).keys() == {key.id for key in keys}


@pytest.mark.smoke
def test_a_delayed_tag_write_keeps_the_weights_of_another_push(cli, registry):
    staged = cli.stage().directory
    assert run_overlapping(cli, registry, TAG_WRITE_REQUEST, [staged], [staged, "--with-weights"]).code == 0
    cli.hub.stop()
    cli.run("pull", registry.id, "--with-weights")
    assert read_files(cli.snapshot) == cli.weights.files


def test_a_delayed_signature_keeps_the_cache_that_the_same_key_signed_meanwhile(cli, registry):
    key = generate_key(cli, "fleet")
    cli.run("push", cli.stage().directory, "--repo", registry.id)
    populate_cache(cli, target=registry.id)
    signing = [registry.id, "--sign", key.private]
    assert run_overlapping(cli, registry, TAG_WRITE_REQUEST, signing, [*signing, "--with-cache"]).code == 0
    cli.create_home()
    cli.run("trust", "add", key.public, "--for", "*")
    cli.run("serve", registry.id)
    assert cli.inspect()["boots"] == 2


@pytest.mark.parametrize("request_pattern", [UPLOAD_REQUEST, TAG_WRITE_REQUEST])
def test_a_delayed_push_does_not_undo_another_version(cli, registry, request_pattern):
    first = cli.stage().directory
    second = cli.stage(version=2).directory
    first_key = generate_key(cli, "first")
    second_key = generate_key(cli, "second")
    cli.run("push", first, "--repo", registry.id)
    arguments = [first, "--sign", first_key.private], [second, "--sign", second_key.private]
    result = run_overlapping(cli, registry, request_pattern, *arguments)
    assert result.code == 1
    assert "Another push" in result.err
    assert get_signers(cli, "info", registry.id).keys() == {second_key.id}


def test_signing_a_release_leaves_latest_at_a_release_that_was_pushed_meanwhile(cli, registry):
    first = cli.stage().directory
    key = generate_key(cli, "author")
    cli.run("push", first, "--repo", registry.id, "--tag", "1.0")
    arguments = [first, "--tag", "1.0", "--sign", key.private], [cli.stage(version=2).directory, "--tag", "1.1"]
    assert run_overlapping(cli, registry, TAG_WRITE_REQUEST, *arguments).code == 0
    assert read_manifest(registry, "latest") == read_manifest(registry, "1.1")
    assert get_signers(cli, "info", f"{registry.id}:1.0").keys() == {key.id}


def test_the_next_push_restores_a_signature_that_an_interrupted_push_overwrote(cli, registry):
    push = ("push", cli.stage().directory, "--repo", registry.id)
    key = generate_key(cli, "author")
    cli.run(*push)
    unsigned_index = read_manifest(registry, "latest")
    cli.run(*push, "--sign", key.private)
    write_manifest(registry, unsigned_index, "latest")
    cli.run(*push)
    assert get_signers(cli, "info", registry.id).keys() == {key.id}


@pytest.mark.parametrize("path", [UNREADABLE_PATH, "compile-caches/later.bin", "attestations/sbom.json", "sbom.json"])
def test_a_registry_keeps_a_file_that_this_release_cannot_read(cli, registry, path):
    push = ("push", cli.stage().directory, "--repo", registry.id)
    cli.run(*push)
    layer = add_layer(registry, path, UNREADABLE_BUNDLE)
    cli.run(*push, "--sign", generate_key(cli, "author").private)
    assert read_layers(registry)[path] == layer


def test_a_registry_keeps_an_index_entry_of_an_unknown_kind(cli, registry):
    push = ("push", cli.stage().directory, "--repo", registry.id)
    cli.run(*push)
    index = read_manifest(registry, "latest")
    manifest = read_manifest(registry, index["manifests"][1]["digest"]) | {"artifactType": "application/x-later"}
    entry = index["manifests"][1] | write_manifest(registry, manifest) | {"artifactType": "application/x-later"}
    write_manifest(registry, index | {"manifests": [*index["manifests"], entry]}, "latest")
    cli.run(*push, "--sign", generate_key(cli, "author").private)
    assert entry in read_manifest(registry, "latest")["manifests"]


def test_a_mirror_carries_an_unreadable_signature(cli, registry):
    cli.publish().repo.commit({UNREADABLE_PATH: UNREADABLE_BUNDLE})
    cli.run("pull", cli.id)
    cli.run("push", cli.id, "--repo", registry.id)
    assert read_layers(registry)[UNREADABLE_PATH]["digest"] == f"sha256:{compute_sha256(UNREADABLE_BUNDLE)}"


def test_the_hub_keeps_unreadable_signatures_even_of_the_signing_key(cli):
    key = generate_key(allow_push(cli), "author")
    publish_signed(cli, key)
    signing_key_bundle = UNREADABLE_BUNDLE + b"\n"
    bundles = {UNREADABLE_PATH: UNREADABLE_BUNDLE, f"signatures/{key.id}.sigstore.json": signing_key_bundle}
    cli.hub.ensure_repo(cli.id).commit(bundles)
    publish_signed(cli, key)
    assert read_hub_files(cli)[UNREADABLE_PATH] == UNREADABLE_BUNDLE
    assert signing_key_bundle in read_hub_files(cli).values()
    assert get_signers(cli, "info", cli.id).keys() == {key.id}


@pytest.mark.parametrize("has_main_moved", [False, True])
def test_a_delayed_move_of_a_tag_on_the_hub_keeps_both_signatures(cli, has_main_moved):
    push = ("push", allow_push(cli).stage().directory, "--tag", "1.0")
    cli.run(*push)
    if has_main_moved:
        cli.run("push", cli.stage(version=2).directory)
    first_key = generate_key(cli, "first")
    second_key = generate_key(cli, "second")
    gate = RequestGate()
    cli.hub.on_write = lambda request: gate.handle_request(request.method, request.path)
    with gate.delay_request("^DELETE .*/tag/", partial(cli.start, *push, "--sign", first_key.private)) as process:
        cli.run(*push, "--sign", second_key.private)
    assert process.wait().code == 0
    assert get_signers(cli, "info", f"{cli.id}@1.0").keys() == {first_key.id, second_key.id}


@pytest.mark.parametrize("destination", ["hub", "registry"])
def test_replacing_a_signed_version_with_an_unsigned_one_warns(cli, registry, destination):
    repo = ("--repo", registry.id if destination == "registry" else cli.id)
    first = cli.stage().directory
    key = generate_key(cli, "author")
    cli.run("push", first, *repo, "--sign", key.private)
    assert "--sign" not in cli.run("push", first, *repo).err
    assert f"is signed by {key.id[:12]}" in cli.run("push", cli.stage(version=2).directory, *repo).err

import json
import re

import pytest
from support.hub import BitFlip, Stall
from support.images import SHAPES
from support.manifests import MANIFEST, make_weights_entry
from support.processes import wait_until
from support.pulls import exclude_cache_lookups


def read_directory(directory):
    return {str(file.relative_to(directory)): file.read_bytes() for file in directory.rglob("*") if file.is_file()}


def make_image_edit(**fields):
    return lambda manifest: manifest["container"]["image"].update(fields)


@pytest.mark.parametrize("shape", SHAPES)
def test_each_layout_shape_is_loaded_and_pinned_weights_are_cached(cli, shape):
    package = cli.publish(shape=shape)
    pulled = cli.run("pull", cli.id, "--with-weights", "--json", env={"PATH": ""}).json
    assert pulled == {
        "id": cli.id,
        "revision": package.commit,
        "pin": None,
        "image": package.image.tag,
        "weights": "present",
        "changes": [],
    }
    assert cli.list_images() == [package.image.tag]
    assert cli.engine.images.get(package.image.tag).attrs["RootFS"]["Layers"] == list(package.image.diff_ids)
    assert read_directory(cli.snapshot) == cli.weights.files
    assert all(file.is_symlink() for file in cli.snapshot.glob("*.*"))
    assert not (cli.snapshot.parents[1] / "refs/main").exists()


@pytest.mark.smoke
def test_weights_are_fetched_on_request_and_the_index_has_upstream_keys(cli):
    package = cli.publish()
    first = cli.run("pull", cli.id, "--force", "--arch", "blackhole", "--models-dir", "unused")
    assert f"Pulled {cli.id}" in first.out
    assert f"(this downloads the weights first): tt-model serve {cli.id}" in first.out
    assert not cli.snapshot.exists()
    root = cli.home / ".cache/tt-model"
    manifest = root / "pulled" / cli.id.replace("/", "__") / MANIFEST
    assert manifest.read_bytes() == (package.directory / MANIFEST).read_bytes()
    entry = json.loads((root / "installed.json").read_text())[cli.id]
    expected = {"repo_id": cli.id, "container": True, "revision": package.commit, "manifest": str(manifest)}
    assert expected.items() <= entry.items()

    (listed,) = cli.run("list", "--json").json
    assert (listed["id"], listed["state"], listed["weights"]) == (cli.id, "installed", "absent")
    assert "Up to date" in cli.run("pull", "--with-weights").out
    assert read_directory(cli.snapshot) == cli.weights.files
    assert re.search(rf"{cli.id} +{package.commit[:7]}.* blackhole .* installed", cli.run("list").out)


@pytest.mark.smoke
def test_a_push_during_a_pull_does_not_mix_two_commits(cli):
    first = cli.publish()
    cli.hub.throttle(latency=0.05)
    pull = cli.start("pull", cli.id, "--json")
    wait_until(lambda: any(request.path.endswith(MANIFEST) for request in cli.hub.requests))
    cli.publish(version=2)
    pulled = pull.wait().json
    assert (pulled["revision"], pulled["image"]) == (first.commit, first.image.tag)


@pytest.mark.smoke
def test_image_and_weights_are_downloaded_concurrently(cli):
    package = cli.publish(layers=[{"/opt/big": cli.weights.files["model-00001-of-00002.safetensors"]}])
    layer = cli.hub.inject_fault(
        f"image/blobs/*/{package.image.get_blob_path(package.image.layers[-2]).name}", Stall(1000)
    )
    shard = cli.hub.inject_fault("*-00001-of-*", Stall(1000))
    pull = cli.start("pull", cli.id, "--with-weights")
    wait_until(lambda: layer.trigger_count and shard.trigger_count)
    assert pull.interrupt().code == 130
    assert cli.list_images() == []


@pytest.mark.smoke
def test_a_small_file_with_a_wrong_hash_is_not_installed(cli):
    cli.publish()
    cli.hub.inject_fault("tokenizer/vocab.json", BitFlip(3), times=100)
    assert "vocab.json" in cli.run_expecting_failure("pull", cli.id, "--with-weights").err
    assert not (cli.snapshot / "tokenizer/vocab.json").exists()


@pytest.mark.parametrize("revision", [None, "stable"])
def test_a_null_or_branch_revision_is_resolved_once_for_all_weights(cli, revision):
    branch = revision or "main"
    commit = cli.weights.repo.commit({"config.json": "pulled"}, branch=branch)
    auxiliary_repo = cli.hub.ensure_repo("lab/draft")
    auxiliary_commit = auxiliary_repo.commit({"draft.safetensors": "small", "notes.txt": "unwanted"}, branch=branch)

    def edit_manifest(manifest):
        manifest["weights"]["revision"] = revision
        manifest["auxiliary_weights"] = [
            make_weights_entry(auxiliary_repo.id, revision) | {"allow_patterns": ["*.safetensors"]}
        ]

    cli.publish(edit=edit_manifest)
    cli.run("pull", cli.id, "--with-weights")
    assert (cli.snapshot.with_name(commit) / "config.json").read_text() == "pulled"
    snapshot = cli.snapshot.parents[2] / "models--lab--draft/snapshots" / auxiliary_commit
    assert read_directory(snapshot) == {"draft.safetensors": b"small"}

    cli.weights.repo.commit({"config.json": "later"}, branch=branch)
    cli.hub.reset_log()
    cli.run("serve")
    server_info = cli.inspect()
    assert server_info["argv"][2:4] == ["--revision", commit]
    assert server_info["env"]["TT_AUXILIARY_WEIGHTS"] == f"lab/draft@{auxiliary_commit}"
    assert cli.inspect(f"/hf/hub/models--lab--draft/snapshots/{auxiliary_commit}/draft.safetensors")["read"]
    assert not exclude_cache_lookups(cli)


def test_an_old_package_without_a_digest_or_later_fields_is_served(cli):
    def edit_manifest(manifest):
        make_image_edit(digest=None, tag=f"tt-model/{cli.name}:47df3bd")(manifest)
        del manifest["auxiliary_weights"], manifest["container"]["card"], manifest["container"]["built"]

    cli.publish(shape="classic", edit=edit_manifest)
    assert cli.run("serve", cli.id, "--json").json["state"] == "ready"
    assert cli.inspect("/etc/version")["read"]


@pytest.mark.parametrize("shape", SHAPES)
def test_an_image_whose_digest_differs_from_the_manifest_is_rejected(cli, shape):
    cli.publish(shape=shape, edit=make_image_edit(digest="sha256:" + "ab" * 32))
    assert "its manifest names abababab" in cli.run_expecting_failure("pull", cli.id).err
    assert cli.list_images() == []
    assert not (cli.home / ".cache/tt-model/installed.json").exists()


def test_a_package_cannot_take_another_images_tag(cli):
    foreign_tag = f"ubuntu-{cli.name}:latest"
    package = cli.publish(shape="classic", edit=make_image_edit(tag=foreign_tag))
    saved = json.loads((package.directory / "image/manifest.json").read_text())
    package.repo.commit({"image/manifest.json": json.dumps([saved[0] | {"RepoTags": [foreign_tag]}])})
    tag = cli.run("pull", cli.id, "--json").json["image"]
    assert tag.startswith(f"tt-model/{cli.name}:")
    assert cli.engine.images.get(tag).tags == [tag]


def test_an_invalid_manifest_is_rejected_and_the_installed_version_is_unchanged(cli):
    package = cli.publish()
    cli.run("pull", cli.id)
    before = read_directory(cli.home / ".cache/tt-model")
    valid_manifest = package.manifest

    def dump_manifest(**fields):
        return json.dumps(valid_manifest | fields)

    def dump_with_container_fields(**fields):
        return dump_manifest(container=valid_manifest["container"] | fields)

    cases = {
        'schema `?"?4': dump_manifest(schema_version="4"),
        'schema `?"?5[^.]': dump_manifest(schema_version="5"),
        'schema `?"?6': dump_manifest(schema_version="6"),
        "not valid JSON.*line 1": dump_manifest()[:-1],
        r"container\.serve\.max_num_seqs": dump_with_container_fields(serve={"max_num_seqs": "many"}),
        r"container\.serve_profiles\[0\].*max_model_len": dump_with_container_fields(
            serve_profiles=[{"name": "a", "max_model_ln": 1}]
        ),
        r"name.*\.\./\.\./escape": dump_manifest(name="../../escape"),
        r"weights\.revision": dump_manifest(weights=valid_manifest["weights"] | {"revision": "../../../escape"}),
        "larger than 1 MB": dump_manifest(padding="x" * 1_100_000),
        "64 levels": "[" * 100_000,
    }
    for cause, text in cases.items():
        package.repo.commit({MANIFEST: text})
        message = cli.run_expecting_failure("pull", cli.id).err
        assert re.search(cause, message, re.DOTALL), message
        assert "hint: " in message
    assert read_directory(cli.home / ".cache/tt-model") == before
    assert cli.list_images() == [package.image.tag]


def test_a_weights_path_outside_its_directory_is_rejected(cli):
    commit = cli.weights.repo.commit({"../../../../escape": "out"})
    cli.publish(edit=lambda manifest: manifest["weights"].update(revision=commit))
    assert "outside its own directory" in cli.run_expecting_failure("pull", cli.id, "--with-weights").err
    assert list(cli.directory.rglob("escape")) == []

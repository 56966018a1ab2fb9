"""A home directory written by tt-model-manager: an index, a manifest, a loaded image, weights and a warm cache."""

import json

import pytest
from support.manifests import MANIFEST
from support.pulls import get_store_directory

PREVIOUS_START_COUNT = 5


def create_upstream_home(cli, package, **entry):
    package.image.load(cli.engine)
    manifest = get_store_directory(cli) / "pulled" / package.id.replace("/", "__") / MANIFEST
    manifest.parent.mkdir(parents=True)
    manifest.write_text(json.dumps(package.manifest))
    index = get_store_directory(cli) / "installed.json"
    entries = json.loads(index.read_text()) if index.exists() else {}
    entries[package.id] = {
        "repo_id": package.id,
        "container": True,
        "image": package.image.tag,
        "revision": package.commit,
        "manifest": str(manifest),
        "arch": "blackhole",
        "image_digest": package.image.digest,
        "image_loaded_id": package.image.digest,
        "profile": "p150x4",
        "profiles": ["p150", "p150x2", "p150x4"],
    } | entry
    index.write_text(json.dumps(entries))
    for name in ("cache", "weights", "tensors"):
        (get_store_directory(cli) / cli.name / name).mkdir(parents=True, exist_ok=True)
    (get_store_directory(cli) / cli.name / "cache/boots").write_text("." * PREVIOUS_START_COUNT)
    if not cli.snapshot.exists():
        download_script = "import sys, huggingface_hub as h; h.snapshot_download(sys.argv[1], revision=sys.argv[2], "
        download_script += "ignore_patterns=['original/*'])"
        cli.run("-c", download_script, cli.weights.id, cli.weights.pin, program="python")


def serve_and_check_warm(cli, *args):
    """Start a server, assert that `serve` reports the cache state correctly, and return whether it was warm."""
    is_reported_warm = "warm compile cache" in cli.run("serve", cli.id, *args).err
    is_adopted = cli.inspect()["boots"] > PREVIOUS_START_COUNT
    assert is_reported_warm == is_adopted
    cli.get_container().remove(force=True)
    return is_adopted


def list_download_paths(requests):
    return [request.path for request in requests if request.method == "GET" and "/api/" not in request.path]


@pytest.mark.parametrize("online", [True, False], ids=["online", "offline"])
def test_an_upstream_install_is_served_without_a_download_or_recompilation(cli, online):
    create_upstream_home(cli, cli.publish(shape="classic"))
    request_count = len(cli.hub.requests)
    if not online:
        cli.hub.stop()
    assert serve_and_check_warm(cli)
    assert serve_and_check_warm(cli, "--local-only")
    assert list_download_paths(cli.hub.requests[request_count:]) == []


@pytest.mark.parametrize("removed", [False, True], ids=["installed", "removed"])
def test_the_cache_of_a_same_name_package_is_not_adopted(cli, removed):
    create_upstream_home(cli, cli.publish(shape="classic"))
    create_upstream_home(cli, cli.publish(shape="classic", version=2, id=f"other/{cli.name}"))
    if removed:
        cli.run("rm", f"other/{cli.name}")
    assert not serve_and_check_warm(cli)


def test_the_cache_of_another_image_is_not_adopted(cli):
    create_upstream_home(cli, cli.publish(shape="classic"), image_digest="sha256:" + "0" * 64)
    assert not serve_and_check_warm(cli)


def test_an_update_starts_cold_a_rollback_warm_and_a_reinstall_cold(cli):
    old = cli.publish(shape="classic")
    create_upstream_home(cli, old)
    cli.publish(shape="classic", version=2)
    assert not serve_and_check_warm(cli, "--refresh")
    cli.run("rollback", cli.id)
    assert serve_and_check_warm(cli)
    cli.run("rm", cli.id)
    assert not (get_store_directory(cli) / cli.name).exists()
    cli.run("pull", f"{cli.id}@{old.commit}")
    assert not serve_and_check_warm(cli)


def test_an_update_can_reuse_an_upstream_cache_that_was_never_adopted(cli):
    create_upstream_home(cli, cli.publish(shape="classic"))
    cli.publish(shape="classic", version=2)
    assert serve_and_check_warm(cli, "--refresh", "--reuse-cache")


def test_branch_weights_stay_at_the_commit_of_the_upstream_cache(cli):
    create_upstream_home(
        cli, cli.publish(shape="classic", edit=lambda manifest: manifest["weights"].update(revision=None))
    )
    (cli.snapshot.parents[1] / "refs").mkdir(exist_ok=True)
    (cli.snapshot.parents[1] / "refs/main").write_text(cli.weights.pin)
    request_count = len(cli.hub.requests)
    assert serve_and_check_warm(cli)
    assert list_download_paths(cli.hub.requests[request_count:]) == []


def test_an_adopted_cache_is_exported_for_the_mesh_that_was_started(cli):
    create_upstream_home(cli, cli.publish(shape="classic"))
    assert serve_and_check_warm(cli)
    cli.run("cache", "export", "-o", "cache.tar")
    cli.create_home()
    cli.run("pull", cli.id)
    assert [cache["mesh"] for cache in cli.run("cache", "import", "cache.tar", "--json").json] == ["P150x4"]

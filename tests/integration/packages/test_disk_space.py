"""`df`, `cache prune --dry-run` and `rm --previous`."""

import json
import os
import shutil
from collections import Counter

import pytest
from support import disks
from support.hub import UNLIMITED, Status
from support.manifests import LABEL, MANIFEST
from support.pulls import (
    MB,
    SHARD,
    generate_random_bytes,
    get_hf_cache,
    get_list_row,
    get_store_directory,
    publish_with_weights,
    pull_package,
    read_files,
    read_index_entry,
)

from ttmodel.store.index import PackageIndex
from ttmodel.store.layout import StoreLayout
from ttmodel.utils.locking import acquire_lock

KINDS = ("images", "blobs", "caches", "weights")
UNIQUE_WEIGHTS_BYTES = 300_000
"""The first shard is the only file of the weights that the second version replaces."""


def install_two_versions(cli):
    """Install two versions. Their images share a layer of 1 MB, and each has a unique layer of 100 kB."""
    shared = [{"/shared": generate_random_bytes(MB, cli.name)}]
    first = cli.publish(layers=shared, top={"/own": generate_random_bytes(100_000, 1)})
    pull_package(cli)
    for cache in get_store_directory(cli).glob("_caches/*/cache"):
        (cache / "kernel").write_bytes(bytes(10_000))
    second, snapshot = publish_with_weights(
        cli, {SHARD: b"2"}, version=2, layers=shared, top={"/own": generate_random_bytes(100_000, 2)}
    )
    pull_package(cli)
    return first, second, snapshot


def get_usage(cli, state, **options):
    report = cli.run("df", "--json", **options).json
    assert report["total_bytes"] == sum(item["bytes"] for item in report["items"])
    assert all(item["current"] == (item["state"] == "current") for item in report["items"])
    bytes_by_kind = Counter()
    for item in report["items"]:
        bytes_by_kind[item["kind"]] += item["bytes"] * (item["state"] == state)
    return {kind: bytes_by_kind[kind] for kind in KINDS}


def run_and_get_freed_bytes(cli, *args):
    return cli.run(*args, "--json").json["freed_bytes"]


def capture_state(cli):
    stats = {path: path.lstat() for path in cli.home.rglob("*")}
    return {path: (stat.st_size, stat.st_ctime_ns) for path, stat in stats.items()}, cli.list_images()


@pytest.mark.smoke
def test_df_reports_what_removing_the_previous_version_frees(cli):
    _, second, snapshot = install_two_versions(cli)
    current = get_usage(cli, "current")
    previous = get_usage(cli, "previous")
    assert 100_000 <= previous["images"] < MB < current["images"]
    assert (previous["weights"], previous["caches"] > 10_000) == (UNIQUE_WEIGHTS_BYTES, True)
    assert (
        "is not the previous version" in cli.run_expecting_failure("rm", f"{cli.id}@{second.commit}", "--previous").err
    )

    assert run_and_get_freed_bytes(cli, "rm", cli.name, "--previous", "--include-weights") == previous
    assert (get_usage(cli, "current"), sum(get_usage(cli, "previous").values())) == (current, 0)
    assert (cli.list_images(), read_files(snapshot)) == ([second.image.tag], cli.weights.files | {SHARD: b"2"})
    for command in (["rollback"], ["rm", "--previous"]):
        assert "has no previous version" in cli.run_expecting_failure(*command).err
    assert cli.run("rm", "--all", "--previous").out == "No package has a previous version.\n"


def test_a_dry_run_changes_nothing_and_matches_the_prune(cli):
    first, _, _ = install_two_versions(cli)
    index = PackageIndex(StoreLayout(get_store_directory(cli)))
    with index.acquire_lease(index.get(cli.id).previous):
        assert "still in use" in cli.run("rm", "--previous", "--include-weights").err
        assert get_usage(cli, "in-use")["weights"] == UNIQUE_WEIGHTS_BYTES
        assert not any(run_and_get_freed_bytes(cli, "cache", "prune", "--dry-run", "--include-weights").values())
    kernel = next(get_store_directory(cli).glob("_caches/*/cache/kernel"))
    os.link(kernel, kernel.with_name("twin"))
    for leftover in ("_incoming/file", "_held/dead.0.lock", "_blobs/stray"):
        (get_store_directory(cli) / leftover).parent.mkdir(exist_ok=True)
        (get_store_directory(cli) / leftover).write_bytes(bytes(1000))

    before = capture_state(cli)
    unused = get_usage(cli, "unused")
    stdout = cli.run("cache", "prune", "--dry-run", "--include-weights").out
    estimate = cli.run("cache", "prune", "--dry-run", "--include-weights", "--json").json
    assert capture_state(cli) == before
    assert all(fragment in stdout for fragment in (first.image.tag, cli.weights.id, "Would free"))
    assert estimate == cli.run("cache", "prune", "--include-weights", "--json").json
    assert (estimate["freed_bytes"], all(unused.values())) == (unused, True)


def test_hard_linked_or_reused_weights_are_neither_counted_nor_freed(cli):
    cli.publish()
    pull_package(cli)
    os.link((cli.snapshot / SHARD).resolve(), cli.directory / "hard-link")
    publish_with_weights(cli, {SHARD: b"2"}, version=2)
    cli.run("pull", cli.id)
    shared = sum(map(len, cli.weights.files.values())) - UNIQUE_WEIGHTS_BYTES
    assert run_and_get_freed_bytes(cli, "rm", "--previous", "--include-weights", "--keep-cache")["weights"] == 0
    assert (get_usage(cli, "current")["weights"], get_usage(cli, "unused")["caches"] > 0) == (shared, True)


def test_df_counts_partial_pulls_and_tolerates_no_engine_and_corrupt_records(cli):
    assert cli.run("df", "--json").json["total_bytes"] == 0
    assert not list(cli.home.iterdir())
    cli.publish()
    cli.hub.inject_fault(SHARD, Status(503, retry_after=0), times=UNLIMITED)
    cli.run_expecting_failure("pull", cli.id, "--with-weights")
    assert get_usage(cli, "unfinished")["blobs"] > 0

    cli.run("pull", cli.id)
    current = get_usage(cli, "current")
    no_engine_env = {"DOCKER_HOST": f"unix://{cli.directory}/none.sock"}
    assert "images are not counted" in cli.run("df", env=no_engine_env).err
    assert get_usage(cli, "current", env=no_engine_env) == current | {"images": 0}
    for corrupt_path in (*get_store_directory(cli).glob("_versions/*"), get_store_directory(cli) / "installed.json"):
        corrupt_path.write_text("{")
        assert "is corrupt" in cli.run("df").err
        assert get_usage(cli, "unknown")["blobs"] == current["blobs"]
        assert "is corrupt" in cli.run_expecting_failure("cache", "prune", "--dry-run").err


def test_the_previous_version_is_removed_while_the_current_one_is_served(cli):
    _, second, snapshot = install_two_versions(cli)
    cli.run("serve", cli.id)
    assert "Add --yes" in cli.run_expecting_failure("rm", "--all", "--previous").err
    assert (
        run_and_get_freed_bytes(cli, "rm", "--all", "--previous", "--yes", "--include-weights")["weights"]
        == UNIQUE_WEIGHTS_BYTES
    )
    assert cli.list_images() == [second.image.tag]
    for path in cli.weights.files:
        assert cli.inspect(f"/hf/hub/{snapshot.relative_to(get_hf_cache(cli))}/{path}")["read"]


@pytest.mark.parametrize("user", ["other-user", "stack"])
def test_a_stopped_container_retains_the_files_of_the_previous_version(cli, user):
    first, _, _ = install_two_versions(cli)
    label = PackageIndex(StoreLayout(get_store_directory(cli))).get(cli.id).previous.content[:8]
    labels = {LABEL: cli.name, f"{LABEL}.profile": "p150", f"{LABEL}.settings": json.dumps({"version": label})}
    labels[f"{LABEL}.request"] = json.dumps({"format": 1})
    if user == "stack":
        options = {"labels": labels | {f"{LABEL}.owner": str(os.getuid()), f"{LABEL}.stack": "lab"}}
    else:
        options = {"labels": labels | {f"{LABEL}.owner": "54321"}, "volumes": [f"{cli.snapshot.parents[1]}:/w:ro"]}
    container = cli.engine.containers.create(first.image.tag, ["http-server"], **options)
    assert "still in use" in cli.run("rm", "--previous", "--include-weights").err
    assert (first.image.tag in cli.list_images(), read_files(cli.snapshot)) == (True, cli.weights.files)
    assert (get_list_row(cli)["previous_revision"], get_usage(cli, "in-use")["weights"]) == (None, UNIQUE_WEIGHTS_BYTES)
    container.remove()
    assert run_and_get_freed_bytes(cli, "cache", "prune", "--include-weights")["weights"] == UNIQUE_WEIGHTS_BYTES
    assert first.image.tag not in cli.list_images()


def test_rm_previous_resumes_after_a_kill(cli):
    _, second, _ = install_two_versions(cli)
    command = ("rm", cli.id, "--previous", "--include-weights")
    with acquire_lock(StoreLayout(get_store_directory(cli)).get_lock_path(cli.id)):
        assert "is being pulled" in cli.run_expecting_failure(*command).err
    steps = [("os.rename", "installed.json"), ("http.client.send", "DELETE")]
    steps += [("os.remove", part) for part in ("_blobs", "kernel", "/blobs/", "_versions")]
    for step in steps:
        assert cli.start(*command, die_at=step).wait().code == -9, step
        assert get_list_row(cli)["state"] == "installed"
    cli.run(*command)
    assert (cli.list_images(), len(list(get_store_directory(cli).glob("_versions/*")))) == ([second.image.tag], 1)
    assert not any(run_and_get_freed_bytes(cli, "cache", "prune", "--include-weights").values())
    assert cli.run("verify", cli.id, "--json").json["problems"] == []


def test_a_read_only_disk_is_measured_and_a_full_one_is_freed(cli):
    with disks.mount_small_disk(cli.home) as mounted:
        if not mounted:
            pytest.skip("this user cannot mount a disk")
        install_two_versions(cli)
        disks.remount_disk(cli.home, "ro")
        previous = get_usage(cli, "previous")
        assert "Would free 0 B" in cli.run("cache", "prune", "--dry-run").out
        assert "read-only file system" in cli.run_expecting_failure("rm", "--previous").err
        disks.remount_disk(cli.home, "rw")
        disks.fill_disk(cli.home)
        assert (
            get_usage(cli, "previous")
            == previous
            == run_and_get_freed_bytes(cli, "rm", "--previous", "--include-weights")
        )
        assert get_list_row(cli)["previous_revision"] is None


def test_a_previous_version_with_a_corrupt_record_can_be_removed(cli):
    first, _, _ = install_two_versions(cli)
    (get_store_directory(cli) / "_versions" / f"{read_index_entry(cli)['tt_model']['previous']}.json").write_text("{")
    assert "cache prune" in cli.run("rm", "--previous").err
    assert run_and_get_freed_bytes(cli, "cache", "prune")["blobs"] > 100_000
    assert get_list_row(cli)["revision"] != first.commit


def test_a_version_installed_by_tt_model_manager_is_retained(cli):
    cli.publish(shape="classic")
    pull_package(cli)
    upstream_package = cli.publish(shape="classic", version=2)
    upstream_package.image.load(cli.engine)
    entry_fields = {"revision": upstream_package.commit, "image": upstream_package.image.tag}
    entry_fields |= dict.fromkeys(("image_digest", "image_loaded_id"), upstream_package.image.digest)
    (get_store_directory(cli) / "installed.json").write_text(json.dumps({cli.id: read_index_entry(cli) | entry_fields}))
    shutil.copy(upstream_package.directory / MANIFEST, read_index_entry(cli)["manifest"])
    (get_store_directory(cli) / cli.name / "cache").mkdir(parents=True)
    (get_store_directory(cli) / cli.name / "cache/kernel").write_bytes(bytes(5000))

    current = get_usage(cli, "current")
    previous = get_usage(cli, "previous")
    assert (current["caches"] >= 5000, current["weights"]) == (True, sum(map(len, cli.weights.files.values())))
    assert run_and_get_freed_bytes(cli, "rm", "--previous", "--include-weights") == previous
    assert (get_usage(cli, "current"), cli.list_images()) == (current, [upstream_package.image.tag])
    assert (get_list_row(cli)["revision"], get_list_row(cli)["previous_revision"]) == (upstream_package.commit, None)

import pytest
from support.hub import UNLIMITED, Status
from support.pulls import (
    SHARD,
    get_hf_cache,
    get_list_row,
    get_store_directory,
    publish_with_weights,
    pull_package,
    read_files,
)


def run_and_get_freed_bytes(cli, *args):
    return cli.run(*args, "--json").json["freed_bytes"]


@pytest.mark.smoke
def test_rm_frees_unshared_files_and_reports_their_size(cli):
    cli.publish()
    other = cli.publish(id=f"{cli.id}-other")
    pull_package(cli)
    cli.run("pull", other.id, "--with-weights")
    assert "another package uses" in cli.run("rm", cli.id, "--include-weights").err
    assert cli.list_images() == []
    assert cli.run("verify", other.id, "--json").json["problems"] == []
    blobs = sum(map(len, read_files(get_store_directory(cli) / "_blobs").values()))
    result = run_and_get_freed_bytes(cli, "rm", other.id, "--include-weights")
    assert (result["blobs"], result["weights"]) == (blobs, sum(map(len, cli.weights.files.values())))
    assert not list(get_hf_cache(cli).glob("models--*"))
    assert not [
        path
        for directory in ("_blobs", "_versions", "_caches")
        for path in (get_store_directory(cli) / directory).iterdir()
    ]


def test_prune_frees_weights_that_two_removed_versions_shared(cli):
    cli.publish()
    pull_package(cli)
    publish_with_weights(cli, {"config.json": b"{}"}, version=2)
    pull_package(cli)
    assert run_and_get_freed_bytes(cli, "rm", cli.id)["weights"] == 0
    assert run_and_get_freed_bytes(cli, "cache", "prune")["weights"] == 0
    assert run_and_get_freed_bytes(cli, "cache", "prune", "--include-weights")["weights"] > 500_000
    assert not list(get_hf_cache(cli).glob("models--*"))


def test_a_file_that_the_user_downloaded_again_is_retained(cli):
    cli.publish()
    pull_package(cli)
    blob = (cli.snapshot / SHARD).resolve()
    blob.unlink()
    blob.write_bytes(cli.weights.files[SHARD])
    assert "Kept 1 file" in cli.run("rm", cli.id, "--include-weights").err
    assert read_files(cli.snapshot) == {SHARD: cli.weights.files[SHARD]}


def test_a_running_servers_files_survive_two_updates_and_a_prune(cli):
    first = cli.publish()
    cli.run("serve", cli.id)
    for number in (2, 3):
        publish_with_weights(cli, {SHARD: b"%d" % number}, version=number)
        pull_package(cli)
    assert "being served" in cli.run_expecting_failure("rm", cli.id).err
    cli.run("cache", "prune", "--include-weights")
    assert first.image.tag in cli.list_images()
    assert read_files(cli.snapshot) == cli.weights.files
    assert cli.inspect("/cache/boots")["exists"]
    cli.run("stop", cli.id)
    result = run_and_get_freed_bytes(cli, "cache", "prune", "--include-weights")
    assert (result["weights"], result["caches"] > 0) == (300_000, True)
    assert first.image.tag not in cli.list_images()
    assert cli.run("verify", cli.id, "--json").json["problems"] == []


def test_prune_retains_the_files_of_an_unfinished_pull(cli):
    cli.hub.inject_fault(SHARD, Status(503, retry_after=0), times=UNLIMITED)
    for number in (1, 2):
        publish_with_weights(cli, {"config.json": b"%d" % number})
        cli.run_expecting_failure("pull", cli.id, "--with-weights")
    before = get_list_row(cli)["unfinished_pull"], sorted(get_hf_cache(cli).glob(f"*/blobs/{'?' * 64}*"))
    cli.run("cache", "prune", "--include-weights")
    assert (get_list_row(cli)["unfinished_pull"], sorted(get_hf_cache(cli).glob(f"*/blobs/{'?' * 64}*"))) == before

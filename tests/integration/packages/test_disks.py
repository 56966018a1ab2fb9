"""Home directories that are full, read-only, without lock support or written by root, and shared caches."""

import os
import re
import shlex
import subprocess

import pytest
from support import disks
from support.hub import Stall
from support.processes import wait_until
from support.pulls import SHARD, get_hf_cache, get_store_directory, pull_package, read_files
from support.users import create_user

ALICE_UID = 123456
BOB_UID = 123457
TEAM_GID = 4444


@pytest.fixture
def small_home(cli):
    with disks.mount_small_disk(cli.home) as mounted:
        if not mounted:
            pytest.skip("needs root, to mount a small disk")
        yield cli.home


def test_a_full_or_read_only_home_is_reported_and_rm_frees_space(cli, small_home):
    staged = cli.publish()
    duplicate_repo = cli.hub.ensure_repo(f"other/{cli.name}")
    duplicate_repo.commit({str(path): data for path, data in read_files(staged.directory).items()})
    pull_package(cli)
    cli.run("pull", duplicate_repo.id)

    disks.remount_disk(small_home, "ro")
    for command in (["serve", cli.id], ["rm", cli.id], ["doctor"]):
        output = str(cli.run_expecting_failure(*command))
        assert f"{get_store_directory(cli)} is on a read-only file system" in output
        assert ("XDG_CACHE_HOME" in output, "chown" in output) == (True, False)
    disks.remount_disk(small_home, "rw")

    disks.fill_disk(small_home)
    assert f"No space left on device: {get_store_directory(cli)}/" in cli.run_expecting_failure("serve", cli.id).err
    # With this hard link, removing `duplicate_repo` frees no space for a new index.
    for copy in get_store_directory(cli).glob("pulled/other*/*"):
        os.link(copy, small_home / "copy")
    for view in get_store_directory(cli).glob("_views/*/hub/*/refs/main"):
        view.unlink()
    disks.fill_disk(small_home)
    cli.run("rm", duplicate_repo.id, "--keep-cache")
    assert [row["id"] for row in cli.run("list", "--json").json] == [cli.id]
    for command in (["rm", cli.id], ["cache", "prune", "--include-weights"]):
        disks.fill_disk(small_home)
        cli.run(*command)
    assert (
        cli.list_images()
        == list(get_hf_cache(cli).glob("models--*"))
        == list(get_store_directory(cli).glob("_blobs/*"))
        == []
    )


@pytest.mark.parametrize("error", disks.LOCK_UNSUPPORTED_ERRORS)
def test_commands_are_mutually_exclusive_on_a_filesystem_without_locks(cli, error):
    cli.publish()
    stalled = cli.hub.inject_fault(SHARD, Stall(1000))
    first = cli.start("pull", cli.id, "--with-weights", no_locks=error, env={"HF_HUB_DOWNLOAD_TIMEOUT": 120})
    wait_until(lambda: stalled.trigger_count or not first.running)
    assert "is being pulled" in cli.run_expecting_failure("rm", cli.id, no_locks=error).err
    second = cli.start("pull", cli.id, "--with-weights", no_locks=error)
    second.wait_for("Waiting for another pull")
    first.kill()
    assert second.wait().code == 0
    assert read_files(cli.snapshot) == cli.weights.files
    cli.run("rm", cli.id, "--include-weights", no_locks=error)
    assert not cli.snapshot.exists()


@pytest.mark.parametrize("initial_content", ["nothing", "an empty cache directory"])
def test_the_chown_hint_repairs_a_home_with_root_owned_files(multi_user_cli, initial_content):
    alice = create_user(multi_user_cli, ALICE_UID)
    cache = alice["env"]["HOME"] / ".cache"
    multi_user_cli.publish()
    if initial_content == "an empty cache directory":
        cache.mkdir()
        os.chown(cache, ALICE_UID, ALICE_UID)
    pull_package(multi_user_cli, env=alice["env"])
    multi_user_cli.publish(version=2)

    stderr = multi_user_cli.run_expecting_failure("serve", multi_user_cli.id, "--refresh", **alice).err
    assert "belongs to root" in stderr
    assert "XDG_CACHE_HOME" in stderr
    command = shlex.split(re.search("`sudo (chown [^`]*)`", stderr)[1])
    expected_tree = cache if initial_content == "nothing" else cache / "tt-model"
    assert command == ["chown", "-R", f"{ALICE_UID}:{ALICE_UID}", str(expected_tree)]
    subprocess.run(command, check=True)
    multi_user_cli.run("serve", multi_user_cli.id, "--refresh", **alice)
    multi_user_cli.run("stop", **alice)


def test_another_users_container_retains_shared_files_and_serve_restores_pruned_ones(multi_user_cli):
    shared = multi_user_cli.directory / "shared"
    shared.mkdir()
    os.chown(shared, 0, TEAM_GID)
    shared.chmod(0o2775)
    alice = create_user(multi_user_cli, ALICE_UID, TEAM_GID)
    bob = create_user(multi_user_cli, BOB_UID, TEAM_GID)
    for user in (alice, bob):
        user["env"]["HF_HUB_CACHE"] = shared
    snapshot = shared / multi_user_cli.snapshot.relative_to(get_hf_cache(multi_user_cli))
    multi_user_cli.publish()
    pull_package(multi_user_cli, **alice)
    multi_user_cli.run("serve", multi_user_cli.id, **bob)
    container = multi_user_cli.get_container()
    output = multi_user_cli.run("rm", multi_user_cli.id, "--include-weights", **alice).err
    assert output.count(f"container {container.name}") == 2, output
    container.stop()
    multi_user_cli.run("cache", "prune", "--include-weights", **alice)
    assert (read_files(snapshot), len(multi_user_cli.list_images())) == (multi_user_cli.weights.files, 1)

    container.remove()
    multi_user_cli.run("cache", "prune", "--include-weights", **alice)
    assert (snapshot.exists(), multi_user_cli.list_images()) == (False, [])
    multi_user_cli.run("serve", multi_user_cli.id, **bob)
    assert multi_user_cli.inspect(f"/hf/hub/{snapshot.relative_to(shared)}/{SHARD}")["read"]

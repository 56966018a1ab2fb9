import os
import shutil
import subprocess
from pathlib import Path

import pytest
from support.cli_environment import CLI_PATH
from support.hub import UNLIMITED, Stall, Status, Truncate
from support.processes import wait_until
from support.proxies import run_failing_engine
from support.pulls import (
    MB,
    SHARD,
    assert_only_verified_blobs,
    compute_sha256,
    flip_byte,
    generate_random_bytes,
    get_blob_path,
    get_hf_cache,
    get_list_row,
    publish_with_weights,
    pull_package,
    read_files,
    read_index_entry,
    serve_offline,
)

from ttmodel.transfer.partial import read_received_counts

LARGE_CONTENT = generate_random_bytes(6 * MB)


def start_stalled_pull(cli, part):
    """Start a pull that stalls after 4 MB of `part`. Return the process, the file's SHA-256 and the snapshot."""
    package, snapshot = publish_with_weights(
        cli,
        {SHARD: LARGE_CONTENT} if part == "weights" else {},
        layers=[{"/big": LARGE_CONTENT}] if part == "layer" else [],
    )
    digest = compute_sha256(LARGE_CONTENT) if part == "weights" else package.image.layers[-2].partition(":")[2]
    path = snapshot.parents[1] / "blobs" / digest if part == "weights" else get_blob_path(cli, digest)
    size = len(LARGE_CONTENT) if part == "weights" else package.image.get_blob_path(digest).stat().st_size
    cli.hub.inject_fault(SHARD if part == "weights" else f"*/{digest}", Stall(5 * MB))
    process = cli.start("pull", cli.id, "--with-weights", env={"HF_HUB_DOWNLOAD_TIMEOUT": 120})
    wait_until(lambda: sum(read_received_counts(path, size)) > 4 * MB)
    return process, digest, snapshot


@pytest.mark.parametrize("part", ["layer", "weights"])
@pytest.mark.parametrize(("stop_method", "code"), [("interrupt", 130), ("kill", -9)])
def test_an_interrupted_pull_is_listed_and_resumes_at_its_offset(cli, part, stop_method, code):
    process, digest, snapshot = start_stalled_pull(cli, part)
    result = getattr(process, stop_method)()
    assert (result.code, "Traceback" in result.err) == (code, False)
    row = get_list_row(cli)
    assert row["state"] == "partial"
    assert 4 * MB < row["unfinished_pull"]["done"] < row["unfinished_pull"]["total"]
    cli.hub.reset_log()
    pull_package(cli)
    assert 0 < cli.hub.sent_bytes[digest] < 2.1 * MB
    assert read_files(snapshot).keys() == cli.weights.files.keys()
    assert_only_verified_blobs(cli)


@pytest.mark.smoke
def test_rm_rejects_a_running_pull_and_removes_a_killed_one(cli):
    process, _, _ = start_stalled_pull(cli, "weights")
    assert "is being pulled" in cli.run_expecting_failure("rm", cli.id).err
    process.kill()
    assert cli.run("rm", cli.id, "--json").json["freed_bytes"]["weights"] >= len(LARGE_CONTENT)
    assert cli.run("list", "--json").json == []
    assert not list(cli.home.rglob("*.incomplete"))


def test_a_second_pull_waits_and_resumes_when_the_first_is_killed(cli):
    first, digest, snapshot = start_stalled_pull(cli, "weights")
    second = cli.start("pull", cli.id, "--with-weights")
    second.wait_for("Waiting for another pull")
    first.kill()
    assert second.wait().code == 0
    assert (snapshot / SHARD).read_bytes() == LARGE_CONTENT
    assert cli.hub.sent_bytes[digest] < len(LARGE_CONTENT) + 1.1 * MB


def test_the_engine_loads_the_image_during_the_weights_download(cli):
    process, _, _ = start_stalled_pull(cli, "weights")
    assert wait_until(cli.list_images)
    assert process.running
    assert get_list_row(cli)["state"] == "partial"


def test_the_next_pull_recovers_from_a_kill_after_the_index_write(cli):
    cli.publish()
    assert cli.start("pull", cli.id, die_at=("os.rename", "/pulled/")).wait().code == -9
    cli.run("pull", cli.id)
    assert get_list_row(cli)["unfinished_pull"] is None
    assert Path(read_index_entry(cli)["manifest"]).is_file()


def test_a_first_pull_survives_a_kill_at_every_step(cli):
    cli.publish()
    for step in range(0, 1000, 2):
        cli.create_home()
        if cli.start("pull", cli.id, "--with-weights", die_at=step).wait().code == 0:
            break
        assert_only_verified_blobs(cli)
        states = [row["state"] for row in cli.run("list", "--json").json]
        assert states in ([], ["partial"]) or read_files(cli.snapshot) == cli.weights.files
        pull_package(cli)
        assert read_files(cli.snapshot) == cli.weights.files
        assert get_list_row(cli)["unfinished_pull"] is None
        cli.run("rm", cli.id)
    assert step > 20


def test_a_partial_snapshot_is_rejected_when_the_hub_listing_fails(cli):
    process, _, snapshot = start_stalled_pull(cli, "weights")
    wait_until((snapshot / "model-00002-of-00002.safetensors").exists)
    process.kill()
    cli.hub.inject_fault("/api/*/tree/*", Status(503, retry_after=0), times=UNLIMITED)
    assert SHARD in cli.run_expecting_failure("pull", cli.id, "--with-weights").err
    assert get_list_row(cli)["state"] == "partial"


def test_a_config_only_snapshot_is_rejected_when_the_hub_listing_fails(cli):
    cli.publish()
    cli.snapshot.mkdir(parents=True)
    (cli.snapshot / "config.json").write_bytes(cli.weights.files["config.json"])
    cli.hub.inject_fault("/api/*/tree/*", Status(503, retry_after=0), times=UNLIMITED)
    assert "HTTP 503" in cli.run_expecting_failure("pull", cli.id, "--with-weights").err


def test_a_missing_shard_is_reported_or_fetched_before_the_launch(cli):
    cli.publish()
    pull_package(cli)
    blob = (cli.snapshot / SHARD).resolve()
    blob.rename(f"{blob}.incomplete")
    assert SHARD in cli.run_expecting_failure("serve", cli.id, "--local-only").err
    assert cli.list_containers() == []
    cli.run("serve", cli.id, "--detach")
    assert read_files(cli.snapshot) == cli.weights.files


def test_a_failed_write_names_the_directory_and_is_resumable(cli):
    _, snapshot = publish_with_weights(cli, {SHARD: generate_random_bytes(20 * MB)})
    cli.run("pull", cli.id)
    stderr = cli.run_expecting_failure("pull", cli.id, "--with-weights", file_limit=10 * MB).err
    assert str(get_hf_cache(cli)) in stderr
    assert "Free some space" in stderr
    pull_package(cli)
    assert (snapshot / SHARD).read_bytes() == generate_random_bytes(20 * MB)


@pytest.fixture
def small_disk(tmp_path):
    """The mount point of a 10 MiB tmpfs, the `nsenter` arguments for its namespace, and its path through /proc."""
    if os.getuid() or subprocess.run(["unshare", "--mount", "true"], check=False).returncode:
        pytest.skip("needs root, to mount a small disk")
    disk = tmp_path / "disk"
    disk.mkdir()
    script = 'mount -t tmpfs -o size=10m tmpfs "$0" && echo && read line'
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(["unshare", "--mount", "sh", "-c", script, disk], **pipes) as namespace_process:
        assert namespace_process.stdout.readline()
        yield disk, ["--mount", f"--target={namespace_process.pid}"], Path(f"/proc/{namespace_process.pid}/root{disk}")


def test_insufficient_space_fails_early_and_a_full_disk_is_resumable(cli, small_disk):
    disk, nsenter_arguments, proc_path = small_disk
    publish_with_weights(cli, {SHARD: LARGE_CONTENT})
    command = [*nsenter_arguments, CLI_PATH, "pull", cli.id, "--with-weights"]
    options = {"program": shutil.which("nsenter"), "env": {"HF_HUB_CACHE": disk / "hub"}}
    (proc_path / "filler").write_bytes(bytes(6 * MB))
    assert f"{disk}: 6.2 MB needed, 4.5 MB free" in cli.run_expecting_failure(*command, **options).err
    assert cli.hub.sent_bytes.total() < 100_000

    def fill_disk(blob, sent):
        if blob.sha256 == compute_sha256(LARGE_CONTENT) and not (proc_path / "filler").exists():
            (proc_path / "filler").write_bytes(bytes(6 * MB))

    (proc_path / "filler").unlink()
    cli.hub.on_send = fill_disk
    assert "No space left" in cli.run_expecting_failure(*command, **options).err
    cli.hub.on_send = None
    (proc_path / "filler").write_bytes(bytes(3 * MB))
    assert shutil.disk_usage(proc_path).free < len(LARGE_CONTENT)
    cli.hub.reset_log()
    cli.run(*command, **options)
    assert cli.hub.sent_bytes[compute_sha256(LARGE_CONTENT)] < 3 * MB


def test_a_full_or_read_only_cache_that_is_complete_needs_no_write(cli, small_disk):
    disk, nsenter_arguments, proc_path = small_disk
    cli.publish()
    pull_package(cli)
    shutil.copytree(get_hf_cache(cli), proc_path / "hub", symlinks=True)
    options = {"program": shutil.which("nsenter"), "env": {"HF_HUB_CACHE": disk / "hub"}}
    cli.run(*nsenter_arguments, "mount", "-o", "remount,ro", disk, **options)
    cli.create_home()
    assert (
        cli.run(*nsenter_arguments, CLI_PATH, "pull", cli.id, "--with-weights", "--json", **options).json["weights"]
        == "present"
    )
    assert "did not download" in cli.run(*nsenter_arguments, CLI_PATH, "rm", cli.id, "--include-weights", **options).err


def test_a_failed_image_load_creates_no_tag_and_keeps_the_blobs(cli):
    cli.publish(layers=[{"/big": LARGE_CONTENT}])
    with run_failing_engine(cli.env["DOCKER_HOST"], load_bytes=MB) as engine:
        assert "stopped responding" in cli.run_expecting_failure("pull", cli.id, env={"DOCKER_HOST": engine.url}).err
    assert cli.list_images() == []
    cli.hub.reset_log()
    cli.run("pull", cli.id)
    assert cli.hub.sent_bytes.total() < 20_000
    assert len(cli.list_images()) == 1


@pytest.mark.parametrize("part", ["layer", "config"])
def test_a_corrupt_stored_blob_is_fetched_again_and_creates_no_image(cli, part):
    image = cli.publish(layers=[{"/data": generate_random_bytes(50_000)}]).image
    cli.run("pull", cli.id)
    cli.engine.api.remove_image(image.tag)
    blob = get_blob_path(cli, image.layers[-2] if part == "layer" else image.config_digest)
    flip_byte(blob, blob.read_bytes().index(b"layer 0") if part == "config" else None)
    assert "was corrupt" in cli.run("pull", cli.id).err
    assert_only_verified_blobs(cli)
    images = cli.engine.api.images(filters={"label": f"tt-model.test.identity={cli.name}"})
    assert [summary["RepoTags"] for summary in images] == [[image.tag]]


def test_dropped_connections_resume_without_duplicate_bytes(cli):
    cli.publish()
    faults = [cli.hub.inject_fault(path, Truncate(100_000)) for path in (SHARD, "image/blobs/*")]
    pull_package(cli)
    assert all(fault.trigger_count for fault in faults)
    assert cli.hub.sent_bytes[compute_sha256(cli.weights.files[SHARD])] == 300_000
    assert serve_offline(cli) == (1, 1)


def test_a_transfer_that_always_stalls_fails_after_its_retries(cli):
    cli.publish()
    cli.hub.inject_fault(SHARD, Stall(1000), times=UNLIMITED)
    stderr = cli.run_expecting_failure("pull", cli.id, "--with-weights", env={"HF_HUB_DOWNLOAD_TIMEOUT": 1}).err
    assert "sent nothing for 1s, in 7 attempts" in stderr

"""`pull --xet`. The fake Hub does not serve these files over Xet, so the huggingface_hub subprocess uses HTTP."""

import pytest
from support.hub import BitFlip, Stall
from support.processes import wait_until
from support.pulls import MB, SHARD, compute_sha256, generate_random_bytes, publish_with_weights, pull_package

LARGE_CONTENT = generate_random_bytes(2 * MB)
XET_OPTIONS = ("--with-weights", "--xet")


def list_download_clients(cli):
    requests = (
        request
        for request in cli.hub.requests
        if request.is_cdn_request and compute_sha256(LARGE_CONTENT) in request.path
    )
    return ["tt-model" if request.headers["user-agent"].startswith("tt-model") else "library" for request in requests]


@pytest.mark.smoke
def test_xet_delegates_large_files_to_the_library(cli):
    _, snapshot = publish_with_weights(cli, {SHARD: LARGE_CONTENT})
    cli.run("pull", cli.id, *XET_OPTIONS)
    assert set(list_download_clients(cli)) == {"library"}
    assert (snapshot / SHARD).read_bytes() == LARGE_CONTENT
    assert not list(cli.home.rglob("*.xet"))


def test_a_corrupt_file_from_the_library_is_fetched_again_over_http(cli):
    _, snapshot = publish_with_weights(cli, {SHARD: LARGE_CONTENT})
    cli.hub.inject_fault(SHARD, BitFlip())
    assert "does not match its checksum; falling back to HTTP" in cli.run("pull", cli.id, *XET_OPTIONS).err
    assert list_download_clients(cli) == ["library", "tt-model"]
    assert (snapshot / SHARD).read_bytes() == LARGE_CONTENT


def test_a_stalled_xet_download_falls_back_to_http(cli):
    _, snapshot = publish_with_weights(cli, {SHARD: LARGE_CONTENT})
    cli.hub.inject_fault(SHARD, Stall(MB), times=99)
    process = cli.start("pull", cli.id, *XET_OPTIONS, env={"HF_HUB_DOWNLOAD_TIMEOUT": 2})
    process.wait_for("Xet wrote nothing for 8s; falling back to HTTP", timeout=60)
    cli.hub.faults.clear()
    assert process.wait().code == 0
    assert (snapshot / SHARD).read_bytes() == LARGE_CONTENT


def test_temporary_files_of_a_killed_xet_pull_are_removed(cli):
    publish_with_weights(cli, {SHARD: LARGE_CONTENT})
    stalled = cli.hub.inject_fault(SHARD, Stall(MB))
    process = cli.start("pull", cli.id, *XET_OPTIONS)
    wait_until(lambda: stalled.trigger_count)
    process.kill()
    assert list(cli.home.rglob("*.xet"))
    pull_package(cli)
    assert not list(cli.home.rglob("*.xet"))

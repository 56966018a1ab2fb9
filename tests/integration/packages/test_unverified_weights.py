import os

import pytest
from support.pulls import (
    MB,
    SHARD,
    compute_sha256,
    flip_byte,
    generate_random_bytes,
    publish_with_weights,
    pull_package,
    read_files,
)

OFFLINE_ENV = {"HF_HUB_OFFLINE": 1}


def corrupt_preserving_mtime(path):
    """Flip one byte of `path` and preserve its mtime, as a disk error does."""
    before = path.stat()
    flip_byte(path)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def serve_and_stop(cli, **options):
    stderr = cli.run("serve", cli.id, **options).err
    cli.run("stop")
    return stderr


def test_serve_hashes_only_changed_files_and_never_serves_known_corruption(cli):
    cli.publish()
    pull_package(cli)
    shard = cli.snapshot / SHARD
    os.utime(shard, (1, 1))
    assert "Hash 1 file" in serve_and_stop(cli, env=OFFLINE_ENV)
    assert "Hash" not in serve_and_stop(cli, env=OFFLINE_ENV)

    flip_byte(shard)
    cli.hub.reset_log()
    assert SHARD in serve_and_stop(cli)
    assert dict(cli.hub.sent_bytes) == {compute_sha256(cli.weights.files[SHARD]): 300_000}
    assert read_files(cli.snapshot) == cli.weights.files

    corrupt_preserving_mtime(shard)
    cli.run_expecting_failure("verify")
    serve_and_stop(cli)
    assert read_files(cli.snapshot) == cli.weights.files
    assert "Hash" not in serve_and_stop(cli, env=OFFLINE_ENV)


@pytest.mark.smoke
def test_unrepairable_corruption_fails_every_serve_and_modifies_no_file(cli):
    cli.publish()
    pull_package(cli)
    corrupt_preserving_mtime(cli.snapshot / SHARD)
    flip_byte(cli.snapshot / "config.json")
    before = read_files(cli.snapshot)
    stderr = cli.run_expecting_failure("serve", cli.id, env=OFFLINE_ENV).err
    assert "config.json" in stderr
    assert SHARD not in stderr
    cli.run_expecting_failure("verify")
    for _ in range(2):
        assert SHARD in cli.run_expecting_failure("serve", cli.id, env=OFFLINE_ENV).err
    assert read_files(cli.snapshot) == before
    assert not cli.list_containers()


def test_an_update_warns_only_when_it_leaves_the_machine_without_weights(cli):
    cli.publish()
    pull_package(cli)
    cli.publish(version=2)
    assert "--with-weights" not in cli.run("pull", cli.id).err
    publish_with_weights(cli, {SHARD: generate_random_bytes(2 * MB)}, version=2)
    for flags in (["--dry-run"], []):
        stderr = cli.run("pull", cli.id, *flags).err
        assert "--with-weights" in stderr
        assert "2.0 MB of 2.2 MB" in stderr
    publish_with_weights(cli, {SHARD: generate_random_bytes(MB)}, version=2)
    assert "--with-weights" not in cli.run("pull", cli.id, "--dry-run").err


def test_load_reports_missing_weights_without_suggesting_a_serve_flag(cli):
    cli.publish()
    del cli.hub.repos[cli.weights.id]
    cli.run("save", cli.id, "-o", "it.tar")
    cli.create_home()
    stderr = cli.run("load", "it.tar").err
    assert f"does not hold the weights {cli.weights.id}" in stderr
    assert "--local-only" not in stderr

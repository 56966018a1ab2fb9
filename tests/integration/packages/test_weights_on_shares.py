import pytest
from support.hub import Stall
from support.processes import wait_until
from support.pulls import (
    MB,
    SHARD,
    compute_sha256,
    flip_byte,
    generate_random_bytes,
    get_hf_cache,
    get_list_row,
    get_store_directory,
    publish_with_weights,
    pull_package,
    read_files,
)
from support.shares import LINKS, OWNERS, make_share

from ttmodel.transfer.partial import read_received_counts

LARGE_CONTENT = generate_random_bytes(3 * MB)
FILES = {SHARD: LARGE_CONTENT, "copy/of.safetensors": LARGE_CONTENT, "empty": b""}


def count_stored_bytes(cli):
    return sum(map(len, read_files(cli.snapshot.parents[1]).values()))


def create_cache_on_share(cli, error):
    get_hf_cache(cli).mkdir(parents=True)
    get_hf_cache(cli).chmod(0o775)
    make_share(cli, get_hf_cache(cli), [*LINKS, *OWNERS], error)


@pytest.mark.parametrize("error", ["EPERM", "ENOSYS"])
def test_without_links_or_owners_the_files_are_stored_once_and_removed(cli, error):
    create_cache_on_share(cli, error)
    _, snapshot = publish_with_weights(cli, FILES)
    pull_package(cli)
    assert read_files(snapshot) == cli.weights.files | FILES
    assert count_stored_bytes(cli) == sum(map(len, read_files(snapshot).values()))
    assert cli.hub.sent_bytes[compute_sha256(LARGE_CONTENT)] == len(LARGE_CONTENT)
    size = count_stored_bytes(cli)
    assert cli.run("rm", cli.id, "--include-weights", "--json").json["freed_bytes"]["weights"] == size
    assert not list(get_hf_cache(cli).glob("models--*"))


def test_without_links_weights_support_resume_serve_update_repair_and_save(cli):
    create_cache_on_share(cli, "EPERM")
    _, first = publish_with_weights(cli, FILES)
    cli.hub.inject_fault("*.safetensors", Stall(len(LARGE_CONTENT) - 100))
    process = cli.start("pull", cli.id, "--with-weights")
    small_paths = [first / path for path, data in (cli.weights.files | FILES).items() if data != LARGE_CONTENT]
    blob = first.parents[1] / "blobs" / compute_sha256(LARGE_CONTENT)
    wait_until(
        lambda: (
            sum(read_received_counts(blob, len(LARGE_CONTENT))) > 1.9 * MB
            and all(path.exists() for path in small_paths)
        )
    )
    process.kill()
    assert "Hash" not in pull_package(cli).err + cli.run("serve", cli.id).err
    assert cli.hub.sent_bytes[compute_sha256(LARGE_CONTENT)] < len(LARGE_CONTENT) + 1.1 * MB
    assert cli.inspect(f"/hf/hub/{first.relative_to(get_hf_cache(cli))}/{SHARD}")["sha256"] == compute_sha256(
        LARGE_CONTENT
    )
    cli.run("stop")

    _, second = publish_with_weights(cli, FILES | {"config.json": b'{"model_type": "next"}'}, version=2)
    cli.hub.reset_log()
    pull_package(cli)
    assert cli.hub.sent_bytes[compute_sha256(LARGE_CONTENT)] == 0
    assert read_files(first) == cli.weights.files | FILES
    expected_files = read_files(second)
    assert expected_files == read_files(first) | {"config.json": b'{"model_type": "next"}'}
    flip_byte(second / "config.json")
    cli.run_expecting_failure("verify")
    cli.run("verify", "--repair")
    cli.run("save", "-o", "it.tar", "--with-weights")
    cli.run("rm", cli.id, "--include-weights")
    assert not list(get_hf_cache(cli).glob("models--*"))

    cli.hub.stop()
    for _ in range(2):
        cli.run("load", "it.tar")
        assert read_files(second) == expected_files
        assert count_stored_bytes(cli) == sum(map(len, expected_files.values()))
        assert get_list_row(cli)["weights"] == "present"
        flip_byte(second / SHARD)
    cli.run("load", "it.tar")
    cli.run("rm", cli.id, "--include-weights")
    assert not list(get_hf_cache(cli).glob("models--*"))


@pytest.mark.smoke
def test_a_store_without_link_support_fails_and_suggests_xdg_cache_home(cli):
    cli.publish()
    make_share(cli, cli.home, LINKS, "ENOSYS")
    stderr = cli.run_expecting_failure("pull", cli.id, "--with-weights").err
    assert str(get_store_directory(cli)) in stderr
    assert "XDG_CACHE_HOME" in stderr
    pull_package(cli, env={"XDG_CACHE_HOME": cli.directory / "other", "HF_HUB_CACHE": get_hf_cache(cli)})

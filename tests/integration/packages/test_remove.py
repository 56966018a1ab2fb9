import pytest


def list_start_counters(cli):
    """Return the start counter files that the fake server wrote into compile caches."""
    return list(cli.home.rglob("boots"))


@pytest.mark.smoke
def test_rm_needs_a_stopped_server_and_frees_everything_except_weights(cli):
    package = cli.publish()
    cli.run("serve", cli.id)
    assert f"tt-model stop {cli.id}" in cli.run_expecting_failure("rm", cli.id).err
    cli.get_container().stop()
    assert list_start_counters(cli)

    removed = cli.run("rm", cli.name, "--json").json
    assert removed["removed"] == [cli.id]
    assert [kind for kind, count in removed["freed_bytes"].items() if count] == ["images", "blobs", "caches"]
    assert (
        cli.list_images() == cli.list_containers() == list_start_counters(cli) == cli.run("list", "--json").json == []
    )
    assert not list(cli.home.rglob(package.image.get_blob_path(package.image.layers[0]).name))
    assert (cli.snapshot / "config.json").is_file()
    assert "not installed" in cli.run_expecting_failure("rm", cli.id).err


def test_a_kept_cache_makes_the_next_install_warm(cli):
    cli.publish()
    cli.run("serve", cli.id)
    cli.run("stop")
    assert f"Removed {cli.id}" in cli.run("rm", "--keep-cache").out
    assert "warm compile cache" in cli.run("serve", cli.id).err
    assert cli.inspect()["boots"] == 2


def test_weights_are_removed_with_their_last_package_and_all_needs_yes(cli):
    other = cli.publish(id=f"{cli.id}-other")
    for package in (cli.publish(), other):
        cli.run("pull", package.id, "--with-weights")
    user_file = cli.snapshot.with_name("f" * 40) / "user.txt"
    user_file.parent.mkdir()
    user_file.write_text("user")
    assert "another package uses" in cli.run("rm", cli.id, "--include-weights").err
    assert (cli.snapshot / "config.json").is_file()

    result = cli.run_expecting_failure("rm", "--all", stdin="y\n")
    assert (result.code, "--yes" in result.err) == (2, True)
    assert f"Removed {other.id}" in cli.run("rm", "--all", "-y", "--include-weights").out
    assert [file for file in cli.snapshot.parents[1].rglob("*") if not file.is_dir()] == [user_file]

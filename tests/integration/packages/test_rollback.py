import pytest
from support.pulls import (
    flip_byte,
    generate_random_bytes,
    get_blob_path,
    get_list_row,
    publish_with_weights,
    pull_package,
    serve_offline,
)


@pytest.mark.smoke
def test_a_rollback_needs_no_network_and_finds_the_old_cache_warm(cli):
    first = cli.publish()
    pull_package(cli)
    assert serve_offline(cli) == (1, 1)
    second, _ = publish_with_weights(cli, {"config.json": b"{}"}, version=2)
    pull_package(cli)
    assert serve_offline(cli) == (2, 1)
    cli.hub.stop()
    cli.engine.api.remove_image(first.image.tag)
    restored = cli.run("rollback", cli.id, "--json").json
    assert (restored["revision"], restored["weights"]) == (first.commit, "present")
    assert serve_offline(cli) == (1, 2)
    assert cli.run("rollback", cli.id, "--json").json["revision"] == second.commit


def test_a_first_version_has_nothing_to_roll_back_to(cli):
    cli.publish()
    cli.run("pull", cli.id)
    assert "no previous version" in cli.run_expecting_failure("rollback", cli.id).err


def test_a_corrupt_previous_version_is_rejected_with_a_repair_hint(cli):
    first = cli.publish(layers=[{"/data": generate_random_bytes(50_000)}])
    cli.run("pull", cli.id)
    second = cli.publish(version=2)
    cli.run("pull", cli.id)
    cli.engine.api.remove_image(first.image.tag)
    flip_byte(get_blob_path(cli, first.image.layers[-2]))
    assert f"tt-model pull {cli.id}@{first.commit}" in cli.run_expecting_failure("rollback", cli.id).err
    assert get_list_row(cli)["revision"] == second.commit
    cli.run("pull", f"{cli.id}@{first.commit}")
    assert first.image.tag in cli.list_images()

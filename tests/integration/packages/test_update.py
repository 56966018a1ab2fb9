import pytest
from support.hub import collect_files
from support.proxies import run_failing_engine
from support.pulls import (
    MB,
    SHARD,
    generate_random_bytes,
    get_blob_path,
    get_hf_cache,
    get_list_row,
    publish_with_weights,
    pull_package,
    read_files,
)


@pytest.mark.smoke
def test_an_update_transfers_and_reports_only_the_changes(cli):
    layers = [{"/big": generate_random_bytes(2 * MB)}]
    cli.publish(layers=layers)
    pull_package(cli)
    publish_with_weights(cli, {"config.json": b"{}"}, version=2, layers=layers, env={"MODE": "new"})
    cli.hub.reset_log()
    with run_failing_engine(cli.env["DOCKER_HOST"]) as engine:
        stdout = pull_package(cli, env={"DOCKER_HOST": engine.url}).out
    assert cli.hub.sent_bytes.total() < 20_000
    assert 0 < engine.loaded < 50_000
    assert all(text in stdout for text in ("Updated", "image: ", f"weights {cli.weights.id}: ", "MODE: none -> new"))
    cli.hub.reset_log()
    assert "Up to date" in pull_package(cli).out
    assert len(cli.hub.requests) <= 3


def test_two_versions_are_retained_and_a_new_readme_evicts_neither(cli):
    packages = []
    for number in (1, 2, 3):
        packages.append(cli.publish(version=number))
        cli.run("pull", cli.id)
    newest = packages[2].repo.commit({"README.md": "# Better\n"})
    assert cli.run("pull", cli.id, "--json").json["changes"] == []
    row = get_list_row(cli)
    assert (row["revision"], row["previous_revision"]) == (newest, packages[1].commit)
    assert cli.list_images() == sorted(package.image.tag for package in packages[1:])
    assert [get_blob_path(cli, package.image.layers[-1]).exists() for package in packages] == [False, True, True]


@pytest.mark.parametrize("kind", ["commit", "tag"])
def test_a_pin_persists_until_main_is_requested(cli, kind):
    first = cli.publish()
    second = cli.publish(version=2)
    first.repo.tag("v1", first.commit)
    pin = first.commit if kind == "commit" else "v1"
    cli.run("pull", f"{cli.id}@{pin}")
    assert cli.run("pull", cli.id, "--json").json["revision"] == first.commit
    row = get_list_row(cli)
    assert (row["pin"], row["weights"]) == (pin, "absent")
    assert row["weights_bytes"] == sum(map(len, cli.weights.files.values()))
    assert row["image_bytes"] > MB
    unpinned = cli.run("pull", f"{cli.id}@main", "--json").json
    assert (unpinned["revision"], unpinned["pin"]) == (second.commit, None)


def test_weights_without_a_revision_are_resolved_once(cli):
    cli.publish(edit=lambda manifest: manifest["weights"].update(revision=None))
    resolved = cli.weights.repo.resolve("main")
    cli.run("pull", cli.id)
    cli.weights.repo.commit({SHARD: b"later"})
    pull_package(cli)
    assert [path.name for path in cli.snapshot.parent.iterdir()] == [resolved]


def test_weights_in_the_package_repo_exclude_its_image_and_code(cli):
    staged = cli.stage(edit=lambda manifest: manifest["weights"].update(repo_id=cli.id, revision=None))
    commit = cli.hub.ensure_repo(cli.id).commit(collect_files(staged.directory) | {SHARD: b"tensors"})
    pull_package(cli)
    files = read_files(get_hf_cache(cli) / f"models--acme--{cli.name}" / "snapshots" / commit)
    assert files[SHARD] == b"tensors"
    assert not [path for path in files if path.startswith(("image/", "code/"))]

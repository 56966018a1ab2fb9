"""Data retention after SIGKILL, with corrupt records, and while `serve --wait` is blocked."""

import json
import shutil

import pytest
from support.manifests import LABEL
from support.proxies import run_failing_engine
from support.pulls import (
    SHARD,
    get_hf_cache,
    get_list_row,
    get_store_directory,
    publish_with_weights,
    pull_package,
    read_files,
    read_index_entry,
)

from ttmodel.utils.resources import DEFAULT_STARTER


def assert_store_is_empty(cli):
    files = [path for path in cli.home.rglob("*") if not path.is_dir() and path.suffix != ".lock"]
    files = [path for path in files if path.parent.name != "_boots"]
    assert files == [get_store_directory(cli) / "installed.json"]
    assert json.loads(files[0].read_text()) == {}
    assert cli.list_images() == list(get_hf_cache(cli).glob("models--*")) == []


def get_record_path(cli, slot):
    return get_store_directory(cli) / "_versions" / f"{read_index_entry(cli)['tt_model'][slot]}.json"


def list_record_problems(cli):
    checks = cli.start("doctor", "--json").wait().json["checks"]
    return [
        f"{check['detail']} {check['fix']}" for check in checks if check["name"] == "records" and check["state"] != "ok"
    ]


def make_card_edit(text):
    def edit_manifest(manifest):
        manifest["container"]["card"] = {"description": text}
        manifest["producer"]["created_at"] = manifest["container"]["built"]["created_at"] = f"2026-02-0{len(text)}"

    return edit_manifest


def test_rm_can_be_run_again_after_a_kill_at_any_step(cli):
    cli.publish()
    command = ("rm", cli.id, "--include-weights")
    for step in range(0, 1000, 3):
        pull_package(cli)
        if cli.start(*command, die_at=step).wait().code == 0:
            break
        assert not cli.run("list", "--json").json or read_files(cli.snapshot) == cli.weights.files
        cli.run(*command)
        assert_store_is_empty(cli)
    assert step > 20


@pytest.mark.smoke
def test_rm_can_be_repeated_after_an_engine_failure_or_an_index_write(cli):
    cli.publish()
    pull_package(cli)
    command = ("rm", cli.id, "--include-weights")
    with run_failing_engine(cli.env["DOCKER_HOST"]) as engine:
        engine.dead = True
        cli.run_expecting_failure(*command, env={"DOCKER_HOST": engine.url})
    for step in (("os.rename", "installed.json"), ("http.client.send", "DELETE"), ("os.remove", "_versions")):
        assert cli.start(*command, die_at=step).wait().code == -9
    cli.run(*command)
    assert_store_is_empty(cli)
    assert "not installed" in cli.run_expecting_failure(*command).err


def test_the_next_command_removes_the_temporary_files_of_a_killed_one(cli):
    cli.publish()
    cli.run("pull", cli.id)
    assert cli.start("pull", f"{cli.id}@{get_list_row(cli)['revision']}", die_at=("os.rename", "_versions")).wait().code
    temporary_paths = [*get_store_directory(cli).glob("_versions/.*.tmp")]
    assert temporary_paths
    builds = (f"_builds/{DEFAULT_STARTER}/image/blob", f"_builds/.{DEFAULT_STARTER}.work/new/blob")
    for path in ("_incoming/blob", ".0123456789ab.tmp", *builds):
        temporary_paths.append(get_store_directory(cli) / path)
        temporary_paths[-1].parent.mkdir(parents=True, exist_ok=True)
        temporary_paths[-1].touch()
    cli.run("pull", cli.id)
    assert [path for path in temporary_paths if path.exists()] == []


@pytest.mark.parametrize(("slot", "corruption"), [("current", "wrong-digest"), ("previous", "missing")])
def test_a_corrupt_record_is_reported_blocks_pruning_and_affects_no_other_version(cli, slot, corruption):
    first = cli.publish()
    cli.run("pull", cli.id)
    second = cli.publish(version=2)
    pull_package(cli)
    cli.run("pull", cli.publish(id=f"{cli.id}-other").id)
    path = get_record_path(cli, slot)
    digest = second.image.layers[-1]
    if corruption == "missing":
        path.unlink()
    else:
        path.write_text(path.read_text().replace(digest, f"sha256:{'0' * 64}"))
    blobs = set(get_store_directory(cli).glob("_blobs/*"))

    (problem,) = list_record_problems(cli)
    assert str(path) in problem
    assert f"tt-model pull {cli.id}" in cli.run_expecting_failure("cache", "prune", "--include-weights").err
    assert "Nothing is freed" in cli.run("rm", f"{cli.id}-other", "--include-weights").err
    assert (set(get_store_directory(cli).glob("_blobs/*")), read_files(cli.snapshot)) == (blobs, cli.weights.files)

    cli.run("pull", cli.id)
    assert cli.run("cache", "prune", "--json").json["freed_bytes"]["blobs"]
    assert list_record_problems(cli) == []
    assert get_list_row(cli)["previous_revision"] == (first.commit if slot == "current" else None)


def test_serve_repairs_a_corrupt_record_and_rm_tolerates_it(cli):
    first = cli.publish()
    pull_package(cli)
    cli.publish(version=2)
    get_record_path(cli, "current").write_text("")
    cli.run("serve", cli.id)
    cli.run("stop")
    assert (get_list_row(cli)["revision"], get_list_row(cli)["pin"], list_record_problems(cli)) == (
        first.commit,
        None,
        [],
    )

    index = get_store_directory(cli) / "installed.json"
    valid_text = index.read_text()
    for text in ("", "{}", json.dumps({cli.id: None})):
        index.write_text(text)
        assert str(index) in list_record_problems(cli)[0]
        cli.run_expecting_failure("cache", "prune")
    index.write_text(valid_text)
    get_record_path(cli, "current").write_text("")
    cli.run("rm", cli.id)
    cli.run("cache", "prune", "--include-weights")
    assert_store_is_empty(cli)


def test_a_waiting_serve_leases_its_version_and_revalidates_it_before_starting(cli):
    first = cli.publish()
    pull_package(cli)
    cli.host.record_device_user(0, pid=71)
    killed, waiter = (cli.start("serve", cli.id, "--wait", "--name", name) for name in "ab")
    for process in (killed, waiter):
        process.wait_for("Wait for chips")
    killed.kill()
    assert "is waiting to start it" in cli.run_expecting_failure("rm", cli.id).err
    for number in (2, 3):
        newest, _ = publish_with_weights(cli, {SHARD: b"%d" % number}, version=number)
        pull_package(cli)
    cli.run("cache", "prune", "--include-weights")
    assert (first.image.tag in cli.list_images(), read_files(cli.snapshot)) == (True, cli.weights.files)

    cli.engine.api.remove_image(first.image.tag)  # Another user's `rm` cannot see the waiting process.
    shutil.rmtree(cli.snapshot)
    shutil.rmtree(cli.host.get_path("/proc/71"))
    cli.host.get_path("/proc/driver/tenstorrent/0/pids").write_text("")
    result = waiter.wait()
    assert result.code == 0, result
    assert cli.get_container().image.tags == [first.image.tag]
    assert (read_files(cli.snapshot), get_list_row(cli)["revision"]) == (cli.weights.files, newest.commit)
    cli.run("stop", cli.id, "--name", "b")
    cli.run("rm", cli.id)
    assert cli.list_images() == list(get_store_directory(cli).glob("_held/*")) == []


def test_a_new_card_or_build_time_preserves_the_rollback_target(cli):
    first = cli.publish(edit=make_card_edit("a"))
    cli.run("pull", cli.id)
    for text in ("ab", "abc"):
        newest = cli.publish(version=2, edit=make_card_edit(text))
        cli.run("pull", cli.id)
    row = get_list_row(cli)
    assert (row["revision"], row["previous_revision"]) == (newest.commit, first.commit)


def test_a_server_with_legacy_labels_is_reused_after_a_card_change(cli):
    cli.publish(edit=make_card_edit("a"))
    cli.run("serve", cli.id)
    container = cli.get_container()
    config = container.attrs["Config"]
    del config["Labels"][f"{LABEL}.request"]
    config["Labels"][f"{LABEL}.settings"] = json.dumps({"version": "01234567"})
    container.remove(force=True)
    started = cli.engine.api.create_container_from_config(
        config | {"HostConfig": container.attrs["HostConfig"]}, container.name
    )
    cli.engine.api.start(started["Id"])
    assert "is already" in cli.run("serve", cli.id).err
    cli.publish(edit=make_card_edit("ab"))
    cli.run("pull", cli.id)
    assert "is already running" in cli.run("serve", cli.id).err
    assert "did not record" in cli.run_expecting_failure("restart", cli.id).err
    cli.run("stop", cli.id)
    assert cli.list_containers() == []

"""`outdated`, `pull --all`, and the changes that they report."""

import json

import pytest
from support.hub import collect_files
from support.manifests import MANIFEST
from support.pulls import SHARD, generate_random_bytes, publish_with_weights, pull_package
from support.registry import Registry


def get_installed_revisions(cli):
    return {row["id"]: row["revision"] for row in cli.run("list", "--json").json}


@pytest.mark.smoke
def test_outdated_reports_the_changes_and_the_download_size(cli):
    old = cli.publish().repo.commit({"code/same.py": "", "code/gone.py": ""})
    pull_package(cli)
    weights = cli.weights.repo.commit(cli.weights.files | {SHARD: generate_random_bytes(400_000)}, replace=True)
    new = cli.publish(
        version=2, edit=lambda manifest: manifest["weights"].update(revision=weights, ignore_patterns=["*.pth"])
    )
    code = {f"code/new/{number:02}.py": "" for number in range(20)} | {"code/same.py": ""}
    latest = new.repo.commit(code | {"requirements.lock": "# Pins\nStand_In==2.0 \\\n  --hash=sha256:00\nextra==1\n"})
    [row] = cli.run("outdated", "--json", env={"DOCKER_HOST": f"unix://{cli.directory}/no-engine"}).json
    assert (row["id"], row["revision"], row["latest"]) == (cli.id, old, latest)
    assert row["changes"][2:7] == [
        f"weights {cli.weights.id} ignore_patterns: original/* -> *.pth",
        "dependency extra: none -> 1",
        "dependency stand-in: 1.0 -> 2.0",
        "code gone.py: removed",
        "code model.py: changed",
    ]
    assert "same.py" not in str(row)
    assert "and 12 more code files" in cli.run("outdated").out
    [preview] = cli.run("pull", "--all", "--dry-run", "--json").json
    assert 400_000 < row["bytes_to_fetch"] == sum(part["bytes_to_fetch"] for part in preview["parts"])
    assert get_installed_revisions(cli) == {cli.id: old}
    [pulled] = cli.run("pull", "--all", "--json").json
    assert (pulled["revision"], pulled["weights"], pulled["changes"]) == (latest, "present", row["changes"])
    assert cli.run("outdated").out == "1 package is up to date.\n"


def test_outdated_and_pull_all_skip_failures_pins_and_local_builds(cli):
    deleted_id, emptied_id, updatable_id, pinned_id, local_id = (f"{cli.id}-{name}" for name in "abcde")
    for package_id in (deleted_id, emptied_id, updatable_id):
        cli.run("pull", cli.publish(id=package_id).id)
    cli.run("pull", f"{pinned_id}@{cli.publish(id=pinned_id).commit}")
    cli.run("pull", cli.stage(id=local_id).directory)
    before = get_installed_revisions(cli)
    newer = {
        package_id: cli.publish(id=package_id, version=2).commit for package_id in (updatable_id, pinned_id, local_id)
    }
    del cli.hub.repos[deleted_id]
    cli.hub.ensure_repo(emptied_id).commit({MANIFEST: None})
    outdated_result = cli.run("outdated", "--json")
    assert [row["id"] for row in outdated_result.json] == [updatable_id]
    assert deleted_id in outdated_result.err
    assert emptied_id in outdated_result.err
    pull_result = cli.run_expecting_failure("pull", "--all")
    assert pull_result.code == 1
    assert deleted_id in pull_result.err
    assert emptied_id in pull_result.err
    assert f"{pinned_id}, because it is pinned" in pull_result.out
    assert f"{local_id}, because it is a local build" in pull_result.out
    assert get_installed_revisions(cli) == before | {updatable_id: newer[updatable_id]}
    assert not cli.snapshot.exists()
    assert cli.run_expecting_failure("pull", "--all", updatable_id).code == 2


def test_a_package_from_an_archive_follows_its_repo(cli):
    cli.publish()
    cli.run("save", cli.id, "-o", "it.tar")
    cli.create_home()
    cli.run("load", "it.tar")
    assert cli.run("outdated", "--json").json == []
    newer, _ = publish_with_weights(cli, {}, version=2)
    assert "code model.py: changed" in cli.run("pull", "--all").out
    assert get_installed_revisions(cli) == {cli.id: newer.commit}


def test_a_plain_model_keeps_its_image(cli, tmp_path):
    cli.create_host("cpu")
    repo = cli.hub.ensure_repo(cli.id)
    config = json.dumps({"architectures": ["LlamaForCausalLM"], "model_type": "llama"})
    repo.commit({"config.json": config, "tokenizer.json": "{}", "model.safetensors": generate_random_bytes(1000)})
    with Registry(tmp_path / "registry") as registry:
        registry.push(cli.stage().image, cli.name, "1")
        first = cli.run("pull", cli.id, "--with-weights", "--image", f"{registry.host}/{cli.name}:1", "--json")
    assert cli.run("outdated", "--json").json == []
    latest = repo.commit({"model.safetensors": generate_random_bytes(2000)})
    [row] = cli.run("outdated", "--json").json
    assert (row["latest"], row["bytes_to_fetch"]) == (latest, 2000)
    [pulled] = cli.run("pull", "--all", "--json").json
    assert (pulled["revision"], pulled["image"], pulled["weights"]) == (latest, first.json["image"], "present")


def test_a_directory_package_is_compared_with_its_content_at_pull_time(cli):
    first = cli.stage()
    second = cli.stage(version=2)
    for package in (first, second):
        (package.directory / "code/large.bin").write_bytes(generate_random_bytes(100))
    cli.run("pull", first.directory)
    (first.directory / "code/model.py").unlink()
    cli.hub.ensure_repo(cli.id).commit(collect_files(second.directory))
    changes = cli.run("pull", cli.id, "--json").json["changes"]
    assert [change for change in changes if change.startswith("code")] == ["code model.py: changed"]

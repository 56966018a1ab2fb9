import shutil

import pytest
from support.manifests import MANIFEST


@pytest.mark.smoke
def test_a_staged_package_installs_under_its_repo_and_outlives_its_directory(cli):
    package = cli.stage()
    directory = package.directory.rename(cli.cwd / "my build")
    assert cli.run("serve", "my build", "--json").json["package"] == cli.id
    assert "startup complete" in cli.run("logs", directory / MANIFEST).out
    assert cli.run("stop", "./my build/").out == f"Stopped {cli.id}\n"
    shutil.rmtree(directory)
    cli.engine.api.remove_image(package.image.tag)
    cli.hub.stop()
    assert cli.run("serve", cli.name, "--json").json["state"] == "ready"


def test_pulling_a_directory_package_again_reads_that_directory(cli):
    directory = cli.stage().directory
    cli.run("pull", directory)
    assert cli.run("pull", cli.name, "--with-weights", "--json").json["weights"] == "present"
    shutil.rmtree(directory)
    assert cli.run("pull", "--with-weights", "--json").json["weights"] == "present"
    published = cli.publish(version=2)
    assert cli.run("pull", cli.id, "--json").json["revision"] == published.commit


def test_a_bare_name_or_no_target_must_match_one_package(cli):
    no_target_result = cli.run_expecting_failure("serve")
    assert (no_target_result.code, "ORG/NAME" in no_target_result.err) == (2, True)
    cli.publish()
    cli.run("pull", cli.id.upper())
    assert cli.run("info", "--json").json["id"] == cli.id
    assert f"Did you mean `{cli.name}`" in cli.run_expecting_failure("serve", cli.name[:-1]).err

    same_name_package = cli.publish(id=f"other/{cli.name}")
    cli.run("pull", same_name_package.id)
    for target in ([], [cli.name]):
        ambiguous_result = cli.run_expecting_failure("serve", *target)
        assert ambiguous_result.code == 2
        assert cli.id in ambiguous_result.err
        assert same_name_package.id in ambiguous_result.err


def test_a_tag_a_branch_or_a_commit_selects_the_revision(cli):
    first = cli.publish()
    first.repo.tag("v1")
    preview = cli.publish(version=2, branch="next/preview")
    cli.publish(version=3)
    for revision, package in {"v1": first, "next/preview": preview, first.commit[:8]: first}.items():
        assert cli.run("info", f"{cli.id}@{revision}", "--json").json["revision"] == package.commit


def test_an_invalid_target_reports_its_cause_and_writes_nothing(cli):
    cli.publish().repo.tag("v1.0")
    (cli.cwd / "tt-model.yaml").write_text("")
    for target, code, expected_message in (
        (cli.id[:-1], 1, f"Did you mean `{cli.id}`"),
        (f"{cli.id}@v1.1", 1, "Did you mean `v1.0`"),
        (cli.weights.id, 1, "No known image serves"),
        ("acme/../escape", 2, "not a package's name"),
        (f"{cli.id}@../../escape", 2, "not a revision"),
        ("./missing", 1, "does not exist"),
        ("tt-model.yaml", 2, "tt-model package"),
        (".", 2, "tt-model package"),
        (f"https://huggingface.co/datasets/{cli.id}", 2, "one of the Hub's datasets"),
        (f"https://127.0.0.1:9/{cli.id}", 2, "not the page of a model"),
        ("x" * 5000, 2, "not a package's name"),
    ):
        result = cli.run_expecting_failure("pull", target)
        assert result.code == code, str(result)
        assert expected_message in result.err, str(result)
        assert "hint: " in result.err, str(result)
    assert list(cli.home.iterdir()) == []


def test_a_command_on_the_installed_version_rejects_another_revision(cli):
    old = cli.publish()
    new = cli.publish(version=2)
    cli.run("pull", cli.id)
    for command in (
        ["rm"],
        ["verify"],
        ["rollback"],
        ["push", "--repo", "acme/mirror"],
        ["cache", "export", "-o", "x"],
    ):
        assert "not the installed version" in cli.run_expecting_failure(*command, f"{cli.id}@{old.commit}").err
    for revision in ("main", new.commit, new.commit[:8]):
        cli.run("verify", f"{cli.id}@{revision}")


def test_a_package_cannot_overwrite_the_tag_of_a_same_name_package(cli):
    def set_victim_digest(manifest):
        actual_digest = manifest["container"]["image"]["digest"]
        manifest["container"]["image"]["digest"] = victim.image.digest
        manifest["extensions"] = {"image": {"config_digest": actual_digest}}

    victim = cli.stage()
    cli.run("pull", victim.directory)
    cli.run("pull", cli.stage(version=2, id=f"other/{cli.name}", edit=set_victim_digest).directory)
    assert cli.engine.api.inspect_image(victim.image.tag)["Id"] in (victim.image.digest, victim.image.manifest_digest)


def test_a_partial_name_or_a_docker_tag_gets_a_suggestion(cli):
    cli.publish()
    cli.run("pull", cli.id)
    assert f"Did you mean `{cli.name}`?" in cli.run_expecting_failure("serve", "tiny").err
    assert f"Did you mean `{cli.id}`?" in cli.run_expecting_failure("pull", f"{cli.id}:latest").err
    assert f"Did you mean `{cli.name}@v2`?" in cli.run_expecting_failure("serve", f"{cli.name}:v2").err

"""`push --tag` and `versions`, on the Hub and in a registry."""

import pytest
from support.authors import Author
from support.hub_routes import HubHttpError
from support.manifests import MANIFEST
from support.registry import Registry, run_registry_proxy

RELEASE_FILE = "tt-model-release.json"


@pytest.fixture
def cli(cli):
    cli.env |= {"HF_TOKEN": cli.hub.create_token(), "HF_HUB_DISABLE_XET": "1"}
    return cli


@pytest.fixture
def registry(tmp_path):
    with Registry(tmp_path / "registry") as backend, run_registry_proxy(backend) as proxy:
        yield proxy


def push_package(cli, package, *options):
    return cli.run("push", package.directory, *options, "--json").json["revision"]


def read_published_file(cli, path, repo=None):
    return cli.hub.ensure_repo(repo or cli.id).list_files()[path].file.read_bytes()


def list_versions(cli, target, *keys):
    return [tuple(row[key] for key in keys) for row in cli.run("versions", target, "--json").json]


@pytest.mark.smoke
def test_hub_tag_push_is_idempotent_and_moving_it_requires_force(cli):
    first_package = cli.stage()
    second_package = cli.stage(version=2)
    first = push_package(cli, first_package, "--tag", "1.0", "-m", "Größe")
    assert "Größe" in read_published_file(cli, "README.md").decode()
    assert read_published_file(cli, MANIFEST) == (first_package.directory / MANIFEST).read_bytes()
    assert push_package(cli, first_package) == first
    second = push_package(cli, second_package, "--tag", "2.0")
    repo = cli.hub.ensure_repo(cli.id)
    assert (
        push_package(cli, first_package, "--tag", "1.0", "-m", "Größe")
        == push_package(cli, first_package, "--tag", "1.0")
        == first
    )
    cli.hub.reset_log()
    for arguments in ([second_package.directory, "--public"], [first_package.directory, "-m", "Other notes"]):
        assert "--force" in cli.run_expecting_failure("push", *arguments, "--tag", "1.0").err
    assert {request.method for request in cli.hub.requests} == {"GET"}
    assert (repo.tags, repo.resolve("main"), repo.private) == ({"1.0": first, "2.0": second}, second, True)
    assert push_package(cli, second_package, "--tag", "1.0", "--force") == repo.tags["1.0"] != first


def test_push_interrupted_before_tagging_resumes_without_another_commit(cli):
    def reject_tags(request):
        if "/tag/" in request.path:
            raise HubHttpError(400, "Not now")

    package = cli.stage()
    cli.hub.on_write = reject_tags
    assert (
        "create the tag 1.0" in cli.run_expecting_failure("push", package.directory, "--tag", "1.0", "-m", "Notes").err
    )
    head = cli.hub.ensure_repo(cli.id).resolve("main")
    cli.hub.on_write = None
    assert push_package(cli, package, "--tag", "1.0", "-m", "Notes") == head == cli.hub.ensure_repo(cli.id).tags["1.0"]


def test_repeating_a_release_can_publish_it(cli):
    package = cli.stage(edit=lambda manifest: manifest["container"].pop("card", None))
    first = push_package(cli, package, "--tag", "1.0")
    assert push_package(cli, package, "--tag", "1.0", "--publish") == first
    assert not cli.hub.ensure_repo(cli.id).private
    assert b"tt-model-catalog" in read_published_file(cli, "README.md")


def test_versions_are_ordered_by_history_and_include_manual_tags(cli):
    first = push_package(cli, cli.stage(), "--tag", "z", "-m", "First\n\nMore")
    repo = cli.hub.ensure_repo(cli.id)
    edited_commit = repo.commit({"README.md": "# Edited\n"})
    repo.tag("by-hand", annotated=True)
    last = push_package(cli, cli.stage(version=2))
    assert RELEASE_FILE not in repo.list_files()
    repo.tag("a")
    side_commit = repo.commit({"x": "y"}, branch="side")
    repo.tag("on-a-branch", "side")
    repo.dates[side_commit] = "2100-01-01T00:00:00.000Z"
    cli.hub.page_size = 2
    cli.run("pull", f"{cli.id}@z")
    assert list_versions(cli, cli.name, "tag", "revision", "notes", "installed") == [
        ("on-a-branch", side_commit, None, False),
        ("a", last, None, False),
        ("by-hand", edited_commit, None, False),
        ("z", first, "First\n\nMore", True),
    ]
    assert "2100-01-01" in cli.run("versions", cli.id).out
    assert "has a branch" in cli.run_expecting_failure("push", cli.stage().directory, "--tag", "side", "--force").err


def test_a_registry_keeps_releases_and_latest_follows_the_newest(cli, registry):
    target = f"oci://{registry.host}/{cli.id}"
    registry.tags_per_page = 2
    first_package = cli.stage()
    second_package = cli.stage(version=2)
    repo_options = ("--repo", target)
    first = push_package(cli, first_package, *repo_options, "--tag", "1.9", "-m", "One")
    second = push_package(cli, second_package, *repo_options, "--tag", "1.10", "-m", "Two")
    assert push_package(cli, first_package, *repo_options, "--tag", "1.9", "-m", "One") == first
    registry.methods.clear()
    assert "--force" in cli.run_expecting_failure("push", second_package.directory, *repo_options, "--tag", "1.9").err
    assert set(registry.methods) == {"GET"}
    push_package(cli, first_package, "--repo", f"{target}:dev")
    dev = push_package(cli, second_package, "--repo", f"{target}:dev")
    assert cli.run("pull", target, "--json").json["revision"] == second
    expected = [("1.10", second, "Two"), ("1.9", first, "One"), ("dev", dev, None)]
    assert list_versions(cli, target, "tag", "revision", "notes") == expected
    moved = push_package(cli, first_package, *repo_options, "--tag", "1.10", "--force")
    [row] = cli.run("outdated", "--json").json
    assert row["latest"] == moved
    assert "code model.py: changed" in row["changes"]
    assert f"has no {registry.host}/{cli.id}-x " in cli.run_expecting_failure("versions", f"{target}-x").err


def test_release_is_preserved_through_an_archive_a_registry_and_a_mirror(cli, registry):
    push_package(cli, cli.stage(), "--tag", "1.0", "-m", "Travels")
    cli.run("save", cli.id, "-o", "it.tar")
    cli.create_home()
    assert "(release 1.0)" in cli.run("load", "it.tar").out
    target = f"oci://{registry.host}/{cli.id}"
    cli.run("push", cli.id, "--repo", target)
    cli.create_home()
    assert "(release 1.0)" in cli.run("pull", target).out
    mirror = f"site/{cli.name}"
    cli.run("push", target, "--repo", mirror, "--tag", "1.0")
    assert all(
        read_published_file(cli, path, mirror) == read_published_file(cli, path) for path in (MANIFEST, RELEASE_FILE)
    )
    assert b"Travels" in read_published_file(cli, "README.md", mirror)
    assert "1.0" in cli.hub.ensure_repo(mirror).tags


def test_a_release_that_serve_installed_keeps_its_notes(cli):
    push_package(cli, cli.stage(), "--tag", "1.0", "-m", "Served")
    cli.run("serve", f"{cli.id}@1.0", "--profile", "p150")
    mirror = f"site/{cli.name}"
    cli.run("push", cli.id, "--repo", mirror)
    assert read_published_file(cli, RELEASE_FILE, mirror) == read_published_file(cli, RELEASE_FILE)


def test_unreadable_release_file_does_not_fail_a_pull(cli):
    cli.publish().repo.commit({RELEASE_FILE: '{"format": 2}'})
    assert "Upgrade tt-model" in cli.run("pull", cli.id).err


@pytest.mark.parametrize("options", [["--tag", "1..0"], ["--tag", ""], ["-m", "No tag"]])
def test_invalid_options_are_rejected_before_any_request(cli, options):
    assert cli.run_expecting_failure("push", cli.stage().directory, *options).code == 2
    assert not cli.hub.requests


def test_push_defaults_to_the_package_staged_by_the_local_recipe(cli, base_image):
    assert "no tt-model.yaml" in cli.run_expecting_failure("push").err
    cli.cwd = Author(cli, base_image).save().parent
    assert "tt-model package" in cli.run_expecting_failure("push").err
    (cli.cwd / "build").mkdir()
    cli.stage().directory.rename(cli.cwd / "build" / cli.name)
    assert cli.run("push", "--json").json["revision"] == cli.hub.ensure_repo(cli.id).resolve("main")

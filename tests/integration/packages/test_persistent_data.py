"""The directories of `extensions.persistent`, and their migration out of the compile caches of earlier releases."""

import shlex
import shutil
import tarfile
from pathlib import Path

import pytest
import yaml
from support.distribution import allow_push, generate_key, publish_signed
from support.pulls import get_store_directory, pull_package

from ttmodel.store.layout import hash_to_filename

DATA_PATH = "/data"


@pytest.fixture
def cli(forking_cli):
    return forking_cli


def make_persistent_edit(*paths):
    return lambda manifest: manifest.update(extensions={"version": 1, "persistent": list(paths)})


def install_version(cli, version=1, paths=(DATA_PATH,)):
    cli.publish(version=version, edit=make_persistent_edit(*paths))
    cli.run("pull", cli.id)


def get_mount_source(cli, target=DATA_PATH, package=None, profile="p150"):
    """Return the host directory that `serve` mounts at `target`."""
    command = cli.run("serve", package or cli.id, "--profile", profile, "--print").out
    (volume,) = (argument for argument in shlex.split(command) if argument.endswith(f":{target}"))
    return Path(volume.removesuffix(f":{target}"))


def write_file(directory, name="notes", text="user"):
    directory.mkdir(parents=True, exist_ok=True)
    (directory / name).write_text(text)


def read_files(directory):
    return {path.name: path.read_text() for path in directory.iterdir()}


def get_legacy_directory(cli, profile="p150"):
    return get_mount_source(cli, "/cache", profile=profile).parent / "persistent" / hash_to_filename(DATA_PATH)


def restore_legacy_layout(cli, texts):
    """Replace the store's data by the directories of an earlier release. `texts` maps each to its file's content."""
    shutil.rmtree(get_store_directory(cli) / "_data")
    for directory, text in texts.items():
        directory.mkdir(parents=True)
        if text:
            write_file(directory, text=text)


def list_older_copies(cli):
    return sorted(path.read_text() for path in get_store_directory(cli).glob("_data/*/older/*/notes"))


@pytest.mark.smoke
def test_data_survives_updates_a_rollback_and_every_cleanup(cli):
    install_version(cli, paths=(DATA_PATH, "/other"))
    write_file(get_mount_source(cli))
    install_version(cli, 2, paths=("/other", DATA_PATH))
    assert read_files(get_mount_source(cli)) == {"notes": "user"}
    install_version(cli, 3, paths=(DATA_PATH,))
    install_version(cli, 4, paths=())
    cli.run("cache", "prune")
    cli.run("rollback", cli.id)
    cli.run("rm", cli.id, "--previous")
    assert read_files(get_mount_source(cli)) == {"notes": "user"}


def test_all_profiles_share_the_directory(cli):
    install_version(cli)
    assert get_mount_source(cli, profile="p150") == get_mount_source(cli, profile="p150x2")


def test_data_survives_a_new_trust_policy(cli):
    key = generate_key(allow_push(cli), "author")
    publish_signed(cli, key, edit=make_persistent_edit(DATA_PATH))
    cli.run("pull", cli.id)
    write_file(get_mount_source(cli))
    cli.run("trust", "add", key.public, "--for", "acme/*")
    assert read_files(get_mount_source(cli)) == {"notes": "user"}


def test_the_pods_of_two_versions_mount_the_same_directory(cli):
    def get_subpath(version):
        install_version(cli, version)
        export = cli.run("export", "kubernetes", cli.id, "--image", f"registry.example/tiny@sha256:{str(version) * 64}")
        (deployment,) = (resource for resource in yaml.safe_load_all(export.out) if resource["kind"] == "Deployment")
        mounts = deployment["spec"]["template"]["spec"]["containers"][0]["volumeMounts"]
        return next(mount["subPath"] for mount in mounts if mount["mountPath"] == DATA_PATH)

    assert get_subpath(1) == get_subpath(2)


def test_rm_deletes_the_data_and_reports_it(cli):
    install_version(cli)
    write_file(get_mount_source(cli))
    assert f"Deleted the persistent data of {cli.id} (4 B)" in cli.run("rm", cli.id).out
    assert not list(get_store_directory(cli).glob("_data/*"))


def test_data_retained_by_keep_cache_is_deleted_only_by_another_rm(cli):
    install_version(cli)
    directory = get_mount_source(cli)
    write_file(directory)
    expected = {"package": cli.id, "path": str(directory.parent), "bytes": 4, "deleted": False}
    assert cli.run("rm", cli.id, "--keep-cache", "--json").json["persistent_data"] == [expected]
    cli.run("cache", "prune")
    assert cli.run("rm", "--all", "--yes", "--json").json["persistent_data"] == [expected | {"deleted": True}]
    assert not directory.exists()


def test_df_counts_the_data(cli):
    install_version(cli)
    write_file(get_mount_source(cli))
    items = [item for item in cli.run("df", "--json").json["items"] if item["kind"] == "data"]
    assert items == [{"package": cli.id, "kind": "data", "current": True, "bytes": 4, "state": "current"}]


def test_the_current_versions_directory_is_migrated_and_other_copies_are_kept(cli):
    install_version(cli)
    previous = get_legacy_directory(cli)
    install_version(cli, 2)
    current = get_legacy_directory(cli)
    unused = get_legacy_directory(cli, "p150x2")
    restore_legacy_layout(cli, {previous: "previous", current: "current", unused: None})
    messages = cli.run("rm", cli.id, "--previous").err
    assert read_files(get_mount_source(cli)) == {"notes": "current"}
    assert list_older_copies(cli) == ["previous"]
    assert str(next(get_store_directory(cli).glob("_data/*/older/*"))) in messages


def test_the_previous_versions_directory_is_used_if_the_current_one_is_empty(cli):
    install_version(cli)
    previous = get_legacy_directory(cli)
    install_version(cli, 2)
    restore_legacy_layout(cli, {previous: "previous", get_legacy_directory(cli): None})
    install_version(cli, 3)
    assert read_files(get_mount_source(cli)) == {"notes": "previous"}


def test_prune_migrates_the_data_of_a_package_that_is_not_installed(cli):
    install_version(cli)
    legacy_directory = get_legacy_directory(cli)
    cli.run("rm", cli.id, "--keep-cache")
    write_file(legacy_directory)
    estimate = cli.run("cache", "prune", "--dry-run", "--json").json
    assert cli.run("cache", "prune", "--json").json == estimate
    install_version(cli)
    assert read_files(get_mount_source(cli)) == {"notes": "user"}


def test_an_interrupted_migration_restores_the_legacy_path(cli):
    install_version(cli)
    directory = get_mount_source(cli)
    legacy_directory = get_legacy_directory(cli)
    write_file(directory)
    legacy_directory.parent.mkdir()
    legacy_directory.with_suffix(".link").symlink_to(directory)
    cli.run("cache", "prune")
    assert read_files(legacy_directory) == {"notes": "user"}


def test_a_cache_is_not_freed_while_its_data_cannot_be_migrated(cli):
    install_version(cli)
    legacy_directory = get_legacy_directory(cli)
    install_version(cli, 2)
    restore_legacy_layout(cli, {legacy_directory: "user"})
    (get_store_directory(cli) / "_data").touch()
    assert "contains persistent data" in cli.run("rm", cli.id, "--previous").err
    assert read_files(legacy_directory) == {"notes": "user"}


def publish_duplicate(cli, package):
    """Publish `package` under a second id. Both have the same compile cache key."""
    duplicate_id = f"other/{cli.name}"
    files = {path: blob.file.read_bytes() for path, blob in package.repo.list_files("main").items()}
    cli.hub.ensure_repo(duplicate_id).commit(files)
    return duplicate_id


def test_packages_that_shared_a_legacy_directory_each_get_their_own_copy(cli):
    duplicate_id = publish_duplicate(cli, cli.publish(edit=make_persistent_edit(DATA_PATH)))
    for package_id in (cli.id, duplicate_id):
        cli.run("pull", package_id)
    restore_legacy_layout(cli, {get_legacy_directory(cli): "shared"})
    cli.run("rm", duplicate_id, "--keep-cache")
    cli.run("pull", duplicate_id)
    assert read_files(get_mount_source(cli, package=duplicate_id)) == {"notes": "shared"}
    cli.run("rm", duplicate_id)
    assert read_files(get_mount_source(cli)) == {"notes": "shared"}


def test_a_new_package_with_the_same_cache_key_gets_none_of_the_data(cli):
    duplicate_id = publish_duplicate(cli, cli.publish(edit=make_persistent_edit(DATA_PATH)))
    cli.run("pull", cli.id)
    restore_legacy_layout(cli, {get_legacy_directory(cli): "user"})
    assert not get_mount_source(cli, package=duplicate_id).exists()
    cli.run("pull", duplicate_id)
    assert read_files(get_mount_source(cli, package=duplicate_id)) == {}


def test_a_container_on_the_legacy_directory_keeps_its_data_after_migration(cli):
    cli.publish(edit=make_persistent_edit(DATA_PATH))
    pull_package(cli)
    restore_legacy_layout(cli, {get_legacy_directory(cli): None})
    command = cli.run("serve", cli.id, "--profile", "p150", "--print").out
    cli.run("-c", command.replace("docker run", "docker run --detach", 1), program="/bin/sh")
    container = cli.get_container()
    cli.run("cache", "prune")
    assert container.exec_run(["/bin/sh", "-c", f"echo running > {DATA_PATH}/first"]).exit_code == 0
    container.restart(timeout=0)
    assert container.exec_run(["/bin/sh", "-c", f"echo restarted > {DATA_PATH}/second"]).exit_code == 0
    assert read_files(get_mount_source(cli)) == {"first": "running\n", "second": "restarted\n"}


@pytest.fixture
def warm_cli(cli):
    """An environment with a warm compile cache whose legacy directory has a file, exported to `cache.tar`."""
    cli.publish(edit=make_persistent_edit(DATA_PATH))
    cli.run("serve", cli.id, "--profile", "p150")
    cli.run("stop")
    restore_legacy_layout(cli, {get_legacy_directory(cli): "private text"})
    cli.run("cache", "export", "-o", "cache.tar")
    return cli


def test_an_exported_cache_contains_no_data(warm_cli):
    with tarfile.open(warm_cli.cwd / "cache.tar") as archive:
        names = archive.getnames()
    assert any("/cache/" in name for name in names)
    assert not [name for name in names if "persistent" in name]


def test_a_forced_import_keeps_the_data(warm_cli):
    warm_cli.run("cache", "import", "cache.tar", "--force")
    assert read_files(get_mount_source(warm_cli)) == {"notes": "private text"}

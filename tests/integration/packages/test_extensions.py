import pytest
from support.pulls import compute_sha256, flip_byte, get_blob_path
from support.users import create_user

VOCABULARY = b"hello 0\nworld 1\n"
PATH = "/opt/encodings/vocabulary"
DIGEST = f"sha256:{compute_sha256(VOCABULARY)}"


def make_extensions_edit(**extensions):
    return lambda manifest: manifest.update(extensions={"version": 1, **extensions})


WITH_SIDE_FILE = make_extensions_edit(side_files=[{"path": PATH, "digest": DIGEST, "size": len(VOCABULARY)}])


@pytest.mark.parametrize("content", [None, VOCABULARY[:5]], ids=["omitted", "truncated"])
def test_a_missing_or_truncated_side_file_fails_without_a_retry(cli, content):
    package = cli.stage(edit=WITH_SIDE_FILE)
    if content:
        package.image.get_blob_path(DIGEST).write_bytes(content)
    stderr = cli.run_expecting_failure("serve", package.directory).err
    assert cli.list_containers() == []
    assert PATH in stderr
    assert "retry" not in stderr


@pytest.mark.smoke
def test_a_side_file_is_verified_before_every_start_and_mounted_read_only(cli):
    package = cli.stage(edit=WITH_SIDE_FILE)
    package.image.get_blob_path(DIGEST).write_bytes(VOCABULARY)
    cli.run("pull", package.directory)
    get_blob_path(cli, DIGEST).chmod(0o644)
    flip_byte(get_blob_path(cli, DIGEST))
    assert f"{PATH} is corrupt" in cli.run("serve", cli.id).err
    assert (cli.inspect(PATH)["sha256"], cli.inspect(PATH)["write"]) == (compute_sha256(VOCABULARY), False)


def test_a_persistent_directory_outlives_its_container(cli):
    cli.publish(edit=make_extensions_edit(persistent=["/var/recipes"]))
    cli.run("serve", cli.id)
    assert cli.get_container().exec_run(["/bin/sh", "-c", ": > /var/recipes/graph"]).exit_code == 0
    cli.get_container().remove(force=True)
    cli.run("serve", cli.id)
    assert cli.inspect("/var/recipes")["entries"] == ["graph"]


def test_driver_ranges_and_guards_fail_before_the_download_unless_forced(cli):
    guard = {"env": "NATIVE", "values": ["0"], "reason": "That kernel faults."}
    cli.publish(edit=make_extensions_edit(driver={"min": "2.11"}, guards=[guard]))
    assert "driver 2.11 or later, but this host has 2.10.0" in cli.run_expecting_failure("serve", cli.id).err
    for mode in ("--detach", "--print"):
        assert "That kernel faults." in cli.run_expecting_failure("serve", cli.id, "--env", "NATIVE=0", mode).err
    assert cli.list_images() == []
    cli.run("serve", cli.id, "--env", "NATIVE=0", "--force")
    assert cli.inspect()["env"]["NATIVE"] == "0"


def test_reuse_cache_needs_an_idle_previous_cache_of_the_same_mesh(cli):
    cli.publish()
    cli.run("serve", cli.id, "--profile", "p150")
    cli.publish(version=2)
    cli.run("pull", cli.id)
    reuse = ("serve", cli.id, "--reuse-cache", "--name", "new", "--profile")
    assert "A running server uses" in cli.run_expecting_failure(*reuse, "p150").err
    cli.get_container().remove(force=True)
    assert "No previous version" in cli.run_expecting_failure(*reuse, "p150x2").err
    assert "warm compile cache" in cli.run(*reuse, "p150").err
    assert (cli.inspect()["boots"], cli.inspect("/etc/version")["sha256"]) == (2, compute_sha256(b"2"))


def test_a_nested_mount_creates_no_root_owned_directory(multi_user_cli):
    side_file = {"path": "/home/tt/.cache/words/all", "digest": DIGEST, "size": len(VOCABULARY)}
    package = multi_user_cli.stage(
        kind="vllm", edit=make_extensions_edit(side_files=[side_file], persistent=["/cache/deep/er"])
    )
    package.image.get_blob_path(DIGEST).write_bytes(VOCABULARY)
    user_options = create_user(multi_user_cli, 4321)
    for _ in range(2):
        multi_user_cli.run("serve", package.directory, **user_options)
        assert multi_user_cli.inspect("/home/tt/.cache")["write"]
        assert multi_user_cli.inspect("/cache/deep")["write"]
        multi_user_cli.run("stop", **user_options)
    assert "sudo" not in multi_user_cli.run("rm", **user_options).err

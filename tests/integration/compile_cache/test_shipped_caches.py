import os
from pathlib import Path

import pytest
from support.processes import wait_until


def get_cache_directory(cli):
    (cache,) = cli.run("cache", "list", "--json").json
    return Path(cache["path"], "cache")


def test_a_shipped_cache_makes_the_first_start_warm_and_follows_no_link(cli):
    cli.publish()
    cli.run("serve", cli.id)
    cli.run("stop")
    (cli.home / "key").write_text("top secret")
    directory = get_cache_directory(cli)
    (directory / "bin").mkdir()
    (directory / "bin/kernel").write_text("code")
    (directory / "bin/kernel").chmod(0o4755)
    os.utime(directory / "bin/kernel", (1e9, 1e9))
    for name, target in {
        "near": "bin/kernel",
        "far": "/cache/bin",
        "key": cli.home / "key",
        "up": "../..",
        "home": cli.home,
    }.items():
        (directory / name).symlink_to(target)
    os.mkfifo(directory / "pipe")
    assert "3 links" in cli.run("cache", "export", "-o", "cache.tar").err
    assert b"top secret" not in (cli.cwd / "cache.tar").read_bytes()
    cli.run("save", "-o", "all.tar", "--with-weights", "--with-cache")

    cli.create_home()
    assert "not installed" in cli.run_expecting_failure("cache", "import", "cache.tar").err
    assert "cache import" in cli.run_expecting_failure("load", "cache.tar").err
    assert "--with-cache" in cli.run("load", "all.tar").err
    assert cli.run("cache", "list", "--json").json == []
    cli.run("cache", "import", "cache.tar")
    directory = get_cache_directory(cli)
    status = (directory / "near").stat()
    assert (status.st_mode & 0o7100, status.st_mtime) == (0o100, 1e9)
    assert {path.name for path in directory.iterdir() if path.is_symlink()} == {"near", "far"}
    assert "warm compile cache" in cli.run("serve").err
    assert cli.inspect()["boots"] == 2

    assert "Kept" in cli.run("cache", "import", "cache.tar").out
    assert "Stop it first" in cli.run_expecting_failure("cache", "import", "cache.tar", "--force").err
    cli.run("stop")
    (directory / "user-file").touch()
    cli.run("cache", "import", "cache.tar", "--force")
    assert not (directory / "user-file").exists()


def test_an_incompatible_cache_is_rejected_with_the_differing_field(cli):
    def change_mesh(manifest):
        manifest["container"]["serve_profiles"][-1].update(hardware="p300x2", mesh_device="P300x2")

    cli.publish()
    cli.run("serve", cli.id)
    cli.run("stop")
    cli.run("cache", "export", "-o", "cache.tar")
    later_commit = cli.weights.repo.resolve("main")
    for part, change in {
        "image": {"version": 2},
        "weights commit": {"edit": lambda manifest: manifest["weights"].update(revision=later_commit)},
        "mesh": {"edit": change_mesh},
    }.items():
        cli.create_home()
        cli.run("pull", cli.stage(**change).directory)
        assert f"made for another {part}\n" in cli.run_expecting_failure("cache", "import", "cache.tar").err


def test_only_a_cache_that_reached_readiness_is_exported_even_when_detached(cli):
    cli.publish()
    cli.run_expecting_failure("serve", cli.id, "--env", "STAND_IN_CRASH=ValueError: no")
    assert "no warm compile cache" in cli.run_expecting_failure("cache", "export", "-o", "cache.tar").err
    cli.run("serve", "--detach", "--env", "STAND_IN_DELAY=inf")
    assert "no warm compile cache" in cli.run_expecting_failure("save", "-o", "cache.tar", "--with-cache").err
    assert not list(cli.cwd.iterdir())
    cli.run("stop")

    for profile, should_stop in (("p150", True), ("p150x2", False)):
        cli.run("serve", "--detach", "--profile", profile, "--env", "STAND_IN_DELAY=0.3")
        wait_until(lambda: b"startup complete" in cli.get_container().logs())
        if should_stop:
            cli.get_container().stop()
        assert len(cli.run("cache", "export", "--profile", profile, "-o", "cache.tar", "--json").json["caches"]) == 1


@pytest.mark.smoke
def test_a_server_that_responds_before_its_ready_line_is_not_ready(cli):
    def add_ready_line(manifest):
        manifest["container"]["runtime"]["ready_line"] = "all compiled"

    cli.publish(kind="http-server", env={"STAND_IN_READY": "still compiling"}, edit=add_ready_line)
    cli.run("serve", cli.id, "--detach")
    wait_until(lambda: b"still compiling" in cli.get_container().logs())
    assert cli.inspect()["boots"] == 1
    assert "not ready after" in cli.run_expecting_failure("serve", cli.id, "--timeout", "0.5").err
    assert "no warm compile cache" in cli.run_expecting_failure("cache", "export", "-o", "cache.tar").err


def test_a_reused_cache_is_exported_only_after_a_successful_start(cli):
    cli.publish()
    cli.run("serve", cli.id)
    cli.run("stop")
    cli.publish(version=2, env={"STAND_IN_CRASH": "RuntimeError: stale kernel"})
    assert "stale kernel" in cli.run_expecting_failure("serve", cli.id, "--refresh", "--reuse-cache").err
    assert "no warm compile cache" in cli.run_expecting_failure("cache", "export", "-o", "cache.tar").err


def test_a_cache_of_a_newer_format_is_neither_served_nor_replaced_but_can_be_removed(cli):
    cli.publish()
    cli.run("serve", cli.id)
    cli.run("stop")
    cli.run("cache", "export", "-o", "cache.tar")
    metadata_path = get_cache_directory(cli).with_name("tt-model-cache.json")
    metadata_path.write_text('{"format": 2, "warm": true}')
    for command in (["serve", cli.id], ["cache", "import", "cache.tar"]):
        assert "Upgrade tt-model" in cli.run_expecting_failure(*command).err
    assert metadata_path.read_text() == '{"format": 2, "warm": true}'
    cli.run("rm", cli.id)
    assert not metadata_path.exists()

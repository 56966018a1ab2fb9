"""A user without privileges, whose engine is rootless Podman."""

import pytest
from support.forked import ForkingCliEnvironment
from support.namespaces import create_short_directory
from support.private_engines import ROOTLESS_UID, run_rootless_podman
from support.pulls import compute_sha256
from support.registry import Registry
from support.users import create_user


@pytest.fixture
def rootless_cli():
    """A CLI environment in a directory that the engine's user can reach."""
    with (
        create_short_directory() as directory,
        run_rootless_podman() as engine,
        engine.open_cli(directory / "environment", ForkingCliEnvironment) as cli,
    ):
        directory.chmod(0o755)
        yield cli


def test_a_signed_registry_package_starts_warm_under_a_policy_with_no_hub(rootless_cli):
    cli = rootless_cli
    assert "name=rootless" in cli.engine.info()["SecurityOptions"]
    user_options = create_user(cli, ROOTLESS_UID)
    home = user_options["env"]["HOME"]
    private_key = home / "site.key"
    public_key = home / "site.pub"
    cli.publish(kind="vllm")
    with Registry(cli.directory / "registry") as registry:
        package = f"oci://{registry.host}/{cli.id}"
        cli.run("trust", "keygen", home / "site", **user_options)
        for command in ("serve", "stop"):
            cli.run(command, cli.id, **user_options)
        cli.run("push", cli.id, "--repo", f"{package}-unsigned:v1", "--with-weights", **user_options)
        cli.run(
            "push",
            cli.id,
            "--repo",
            f"{package}:v1",
            "--sign",
            private_key,
            "--with-weights",
            "--with-cache",
            **user_options,
        )
        cli.run("rm", cli.id, **user_options)
        assert cli.list_images() == []
        cli.hub.stop()

        user_options["env"]["HOME"] = home / "second"
        cli.run("trust", "add", public_key, "--for", "oci://*", **user_options)
        assert "is not signed" in cli.run_expecting_failure("pull", f"{package}-unsigned:v1", **user_options).err
        cli.run("pull", f"{package}:v1", "--with-weights", **user_options)

    cli.run("serve", package, **user_options)
    assert cli.inspect()["boots"] == 2
    for name, data in cli.weights.files.items():
        file_info = cli.inspect(f"/hf/hub/{cli.snapshot.parents[1].name}/snapshots/{cli.weights.pin}/{name}")
        assert (file_info["sha256"], file_info["write"]) == (compute_sha256(data), False)
    assert [(row["package"], row["state"]) for row in cli.run("ps", "--json", **user_options).json] == [
        (package, "ready")
    ]
    cli.run("stop", **user_options)
    assert cli.run("ps", "--json", **user_options).json == []
    assert {path.lstat().st_uid for path in home.rglob("*")} == {ROOTLESS_UID}

"""Package signing and trust policy enforcement."""

import json
import subprocess

import pytest
import yaml
from support import tools
from support.distribution import (
    allow_push,
    count_boots,
    generate_key,
    get_signers,
    hash_cached_weights,
    populate_cache,
    publish_signed,
    publish_unsigned,
    read_hub_files,
    switch_home,
    switch_to_new_machine,
)
from support.manifests import MANIFEST
from support.processes import wait_until
from support.pulls import SHARD, compute_sha256, flip_byte, generate_random_bytes, make_pin_edit, pull_package
from support.registry import Registry
from support.stacks import find_free_port
from support.users import create_user


@pytest.fixture
def author(cli):
    return generate_key(allow_push(cli), "author")


def strip_signatures(files):
    return {path: data for path, data in files.items() if not path.startswith("signatures/")}


def replace_repo(cli, files, repo=None):
    return cli.hub.ensure_repo(repo or cli.id).commit(files, replace=True)


def inspect_container_shard(cli):
    return cli.inspect(f"/hf/hub/{cli.snapshot.relative_to(cli.snapshot.parents[2])}/{SHARD}")


@pytest.mark.smoke
def test_a_policy_accepts_only_a_valid_signature_by_a_trusted_key(cli, author):
    signed = publish_signed(cli, author)
    path = f"signatures/{author.id}.sigstore.json"
    assert not cli.hub.sent_bytes[compute_sha256(cli.weights.files[SHARD])]
    untrusted_key = generate_key(cli, "untrusted")
    forged = publish_signed(cli, untrusted_key)[f"signatures/{untrusted_key.id}.sigstore.json"]
    switch_to_new_machine(cli, author)
    for files, expected_message in (
        (strip_signatures(signed), "is not signed"),
        (signed | {path: forged}, "is not valid"),
    ):
        replace_repo(cli, files)
        assert expected_message in cli.run_expecting_failure("serve", cli.id, "--force").err
        assert not (cli.list_images() or hash_cached_weights(cli))
    replace_repo(cli, signed)
    pull_package(cli)
    assert get_signers(cli, "verify", cli.id) == {author.id: True}


def test_cosign_accepts_the_manifest_and_each_weights_file(cli, author):
    files = publish_signed(cli, author)
    bundle = cli.cwd / "bundle.json"
    bundle.write_bytes(files[f"signatures/{author.id}.sigstore.json"])

    def is_accepted(data, key=author):
        (cli.cwd / "file").write_bytes(data)
        options = ["--key", key.public, "--insecure-ignore-tlog", "--bundle", bundle, cli.cwd / "file"]
        offline = {"HOME": str(cli.home), "HTTPS_PROXY": "http://127.0.0.1:9"}
        return not subprocess.run(
            [tools.install_cosign(), "verify-blob", *options], env=offline, capture_output=True
        ).returncode

    assert all(map(is_accepted, (files[MANIFEST], *cli.weights.files.values())))
    assert not is_accepted(files[MANIFEST] + b" ")
    assert not is_accepted(files[MANIFEST], generate_key(cli, "untrusted"))


def test_start_and_export_commands_reject_a_previously_installed_unsigned_package(cli, author):
    publish_unsigned(cli)
    pull_package(cli)
    directory = publish_unsigned(cli, version=2).directory
    cli.run("serve", cli.id, "--refresh")
    assert cli.id in cli.run("trust", "add", author.public, "--for", "acme/*").err
    (cli.cwd / "tt-stack.yaml").write_text(yaml.safe_dump({"name": cli.name, "models": {"a": {"package": cli.id}}}))
    cli.hub.stop()
    for command in (
        ("serve", "--name", "second", "--local-only"),
        ("serve", "--print"),
        ("serve", directory),
        ("restart", "--force"),
        ("rollback",),
        ("verify",),
        ("up",),
        ("export", "compose"),
        ("export", "kubernetes", "--image", f"lab/x@sha256:{'0' * 64}"),
        ("save", "-o", "it.tar"),
        ("cache", "export", "-o", "it.tar"),
        ("push", cli.id, "--repo", "other/place"),
    ):
        assert "is not signed" in cli.run_expecting_failure(*command).err, command
    assert cli.inspect()["boots"] == 1
    assert len(cli.list_containers()) == 1
    assert get_signers(cli, "info", cli.id) == {}
    cli.run("stop")
    cli.run("rm", cli.id)


@pytest.mark.smoke
def test_a_later_signature_is_pulled_and_preserves_the_rollback_target(cli, author):
    publish_unsigned(cli)
    pull_package(cli)
    cli.run("push", cli.stage(version=2).directory, "--tag", "2.0")
    pull_package(cli)
    before = read_hub_files(cli)
    previous = cli.run("list", "--json").json[0]["previous_revision"]
    cli.run("push", cli.id, "--sign", author.private)
    assert strip_signatures(read_hub_files(cli)) == before
    assert read_hub_files(cli, revision="2.0") == read_hub_files(cli)
    cli.run("trust", "add", author.public, "--for", "*")
    cli.run("pull", cli.id)
    assert get_signers(cli, "info", cli.id) == {author.id: True}
    assert cli.run("list", "--json").json[0]["previous_revision"] == previous


def test_an_old_release_is_signed_without_moving_main(cli, author):
    first = cli.stage().directory
    cli.run("push", first, "--tag", "1.0")
    pull_package(cli)
    cli.run("push", cli.stage(version=2).directory, "--tag", "2.0")
    repo = cli.hub.ensure_repo(cli.id)
    newest = cli.hub.ensure_repo(cli.id).resolve("main")
    assert "another version" in cli.run_expecting_failure("push", cli.id, "--sign", author.private).err
    cli.run("push", cli.id, "--sign", author.private, "--tag", "1.0")
    lab = generate_key(cli, "lab")
    cli.run("push", first, "--sign", lab.private, "--tag", "1.0")
    assert repo.branches == {"main": newest}
    switch_to_new_machine(cli, author)
    assert get_signers(cli, "info", f"{cli.id}@1.0") == {author.id: True, lab.id: False}


def test_an_unpinned_pull_rejects_an_older_signature(cli, author):
    first = publish_signed(cli, author)
    publish_signed(cli, author, version=2)
    switch_to_new_machine(cli, author)
    cli.run("pull", cli.id)
    old = replace_repo(cli, first)
    assert "older" in cli.run_expecting_failure("pull", cli.id).err
    assert "older" in cli.run_expecting_failure("pull", "--all").err
    cli.run("pull", f"{cli.id}@{old}")
    cli.run("rollback")
    publish_signed(cli, author)
    cli.run("pull", f"{cli.id}@main")


def test_a_signature_binds_the_hub_id_but_only_the_name_in_registries(cli, author):
    signed = publish_signed(cli, author)
    copy = f"{cli.id}-copy"
    replace_repo(cli, signed, copy)
    switch_to_new_machine(cli, author, "*")
    assert f"is for {cli.id}." in cli.run_expecting_failure("pull", copy).err
    cli.run("pull", cli.id)
    with Registry(cli.directory / "registry") as registry:
        for name in (cli.name, "renamed"):
            cli.run("push", cli.id, "--repo", f"oci://{registry.host}/mirror/{name}")
        assert "is for" in cli.run_expecting_failure("pull", f"oci://{registry.host}/mirror/renamed").err
        mirror = f"oci://{registry.host}/mirror/{cli.name}"
        cli.run("pull", mirror)
        cli.run("save", mirror, "-o", "it", "--with-weights")
    switch_to_new_machine(cli, author, "*")
    assert get_signers(cli, "verify", "it") == get_signers(cli, "info", "it") == {author.id: True}
    assert not (cli.list_images() or hash_cached_weights(cli))
    cli.run("load", "it")


def test_every_pattern_and_the_machines_policy_must_be_satisfied(cli, author):
    publish_signed(cli, author)
    switch_to_new_machine(cli, author)
    site = generate_key(cli, "site")
    cli.run("trust", "add", site.public, "--for", "*", env={"XDG_CONFIG_HOME": cli.host.get_path("/etc")})
    assert "/etc/tt-model/trust.json" in cli.run_expecting_failure("pull", cli.id).err
    assert [rule["pattern"] for rule in cli.run("trust", "list", "--json").json] == ["acme/*", "*"]
    assert "administrator" in cli.run_expecting_failure("trust", "remove", "site").err
    publish_signed(cli, site)
    cli.run("pull", cli.id)
    cli.run("trust", "remove", author.id[:12])
    assert "has no keys left" in cli.run_expecting_failure("pull", cli.id).err
    cli.run("trust", "remove", "--for", "ACME/*")
    cli.run("pull", cli.id)
    (cli.home / ".config/tt-model/trust.json").write_text("")
    assert "trust.json" in cli.run_expecting_failure("serve", cli.id).err
    assert not any(get_signers(cli, "info", cli.id).values())


@pytest.mark.parametrize("policy", [True, False])
def test_weights_tampered_with_by_another_package_are_never_served(cli, author, policy):
    publish_signed(cli, author)
    original_commit = dict(cli.weights.repo.commits[cli.weights.pin])
    tampered_commit = cli.weights.repo.commit(
        cli.weights.files | {SHARD: generate_random_bytes(len(cli.weights.files[SHARD]), 1)}
    )
    cli.weights.repo.commits[cli.weights.pin] = cli.weights.repo.commits[tampered_commit]
    cli.run("save", cli.stage(id=f"evil/{cli.name}").directory, "-o", "evil.tar", "--with-weights")
    cli.weights.repo.commits[cli.weights.pin] = original_commit
    switch_to_new_machine(cli, author if policy else None)
    cli.run("load", "evil.tar")
    cli.run("verify", f"evil/{cli.name}")
    if policy:
        cli.run("serve", cli.id, "--no-weights")
        assert not inspect_container_shard(cli)["exists"]
        cli.run("stop", cli.id)
    cli.run("serve", cli.id)
    assert inspect_container_shard(cli)["sha256"] == compute_sha256(cli.weights.files[SHARD])


def test_a_package_under_a_policy_has_a_separate_compile_cache(cli, author):
    publish_signed(cli, author)
    duplicate_id = f"other/{cli.name}"
    replace_repo(cli, read_hub_files(cli), duplicate_id)
    populate_cache(cli, target=duplicate_id)
    assert count_boots(cli) == 2
    cli.run("trust", "add", author.public, "--for", "acme/*")
    assert count_boots(cli) == 1
    assert count_boots(cli, target=duplicate_id) == 3
    assert count_boots(cli) == 2
    cli.run("rm", duplicate_id)
    cli.run("cache", "prune")
    cli.run("trust", "remove", "--for", "acme/*")
    assert count_boots(cli) == 4


def test_a_shipped_cache_needs_a_signature_over_its_files(cli, author):
    publish_signed(cli, author)
    populate_cache(cli, files={"/cache/kernel": b"compiled"})
    for name, signing in {"unsigned": (), "signed": ("--sign", author.private)}.items():
        cli.run("save", "-o", f"{name}.tar", "--with-cache", *signing)
        cli.run("cache", "export", "-o", f"{name}-cache.tar", *signing)
    home = switch_to_new_machine(cli, author)
    assert "signed the compile cache" in cli.run_expecting_failure("load", "unsigned.tar", "--with-cache").err
    assert not cli.list_images()
    cli.run("load", "unsigned.tar")
    assert (
        "signed the compile cache" in cli.run_expecting_failure("cache", "import", "unsigned-cache.tar", "--force").err
    )
    cli.run("cache", "import", "signed-cache.tar")
    assert count_boots(cli) == 2
    switch_to_new_machine(cli, author)
    cli.run("load", "signed.tar", "--with-cache")
    assert count_boots(cli) == 2

    switch_home(cli, home)
    cli.run("push", cli.id, "--with-cache", "--sign", author.private)
    cli.run("pull", cli.id)
    populate_cache(cli, files={"/cache/kernel": b"changed"})
    cli.run("save", "-o", "changed.tar", "--with-cache")
    switch_to_new_machine(cli, author)
    assert "signed the compile cache" in cli.run_expecting_failure("load", "changed.tar", "--with-cache").err


def test_signing_pins_weights_that_follow_a_branch(cli, author):
    commit = cli.weights.repo.commit(cli.weights.files, replace=True)
    directory = cli.stage(edit=make_pin_edit(None)).directory
    cli.run("push", directory, "--tag", "1.0")
    cli.run("push", directory, "--tag", "1.0", "--sign", author.private)
    cli.weights.repo.commit({SHARD: b"later"})
    assert list(json.loads(read_hub_files(cli)["tt-model-pins.json"])["weights"].values()) == [commit]
    switch_to_new_machine(cli, author)
    pull_package(cli)
    assert (cli.snapshot.with_name(commit) / SHARD).read_bytes() == cli.weights.files[SHARD]
    cli.run("push", directory, "--sign", generate_key(cli, "site").private)
    cli.run("push", directory)
    cli.run("pull", cli.id)
    assert len(get_signers(cli, "info", cli.id)) == 2


def test_signing_a_version_that_was_pulled_by_digest_does_not_move_latest(cli, author):
    with Registry(cli.directory / "registry") as registry:
        name = f"oci://{registry.host}/{cli.id}"
        first = cli.run("push", cli.stage().directory, "--repo", name, "--tag", "1.0", "--json").json["revision"]
        cli.run("push", cli.stage(version=2).directory, "--repo", name, "--tag", "2.0")
        cli.run("pull", f"{name}@{first}")
        assert "another version" in cli.run_expecting_failure("push", name, "--sign", author.private).err


def test_a_changed_file_is_not_mounted_under_a_policy(cli, author):
    publish_signed(cli, author)
    switch_to_new_machine(cli, author)
    pull_package(cli)
    flip_byte(cli.snapshot / SHARD)
    cli.run("serve", "--no-weights")
    assert not inspect_container_shard(cli)["exists"]


def test_a_stack_follows_the_policy_in_updates_and_restarts(cli, author):
    stack = {"name": cli.name, "listen": f"127.0.0.1:{find_free_port()}", "models": {"a": {"package": cli.id}}}
    (cli.cwd / "tt-stack.yaml").write_text(yaml.safe_dump(stack))
    first = replace_repo(cli, publish_signed(cli, author))
    publish_unsigned(cli, version=2)
    cli.run("pull", f"{cli.id}@{first}")
    cli.run("pull", f"{cli.id}@main")
    cli.run("up")
    cli.run("push", cli.id, "--sign", author.private)
    cli.run("trust", "add", author.public, "--for", "*")
    assert "up --update" in cli.run_expecting_failure("up").err
    cli.run("pull", cli.id)
    cli.run("up", "--update")
    old = cli.get_container()
    old.kill()
    wait_until(
        lambda: [
            container for container in cli.list_containers() if container.status == "running" and container.id != old.id
        ]
    )
    cli.hub.ensure_repo(cli.id).branches["main"] = first
    assert "older" in cli.run_expecting_failure("up", "--update").err
    cli.run("down")


def test_a_fine_tune_needs_the_signature_of_its_base_runtime(cli, author):
    config = b'{"model_type": "llama", "architectures": ["LlamaForCausalLM"], "hidden_size": 8}'
    files = {"config.json": config, "model.safetensors": generate_random_bytes(1000)}
    base = cli.weights.repo.commit(files, replace=True)
    tuned = f"lab/{cli.name}-tuned"
    cli.hub.ensure_repo(tuned).commit(files)
    publish_unsigned(cli, edit=make_pin_edit(base))
    cli.run("trust", "add", author.public, "--for", "acme/*")
    assert f"{cli.id} is not signed" in cli.run_expecting_failure("pull", tuned, "--runtime", cli.id).err
    publish_signed(cli, author, edit=make_pin_edit(base))
    cli.run("pull", tuned, "--runtime", cli.id, "--with-weights")
    cli.hub.stop()
    cli.run("verify", tuned)
    cli.run("trust", "remove", "author")
    assert f"runs the image of {cli.id}" in cli.run_expecting_failure("serve", tuned).err
    archive_path = cli.directory / "tuned.tar"
    result = cli.run_expecting_failure("save", tuned, "-o", archive_path, "--sign", author.private)
    assert f"runs the image of {cli.id}" in result.err


def test_an_unreadable_key_is_reported_as_a_permission_error(multi_user_cli):
    key = generate_key(multi_user_cli, "author")
    key.public.chmod(0o600)
    result = multi_user_cli.run_expecting_failure(
        "trust", "add", key.public, "--for", "acme/*", **create_user(multi_user_cli, 61238)
    )
    assert "Check its owner and mode" in result.err

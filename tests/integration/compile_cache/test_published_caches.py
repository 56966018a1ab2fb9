"""Compile caches that `push --with-cache` attaches to a package."""

import gzip
import io
import json
import socket
import tarfile

import pytest
from support.distribution import (
    allow_push,
    count_boots,
    generate_key,
    list_published_caches,
    populate_cache,
    publish_signed,
    publish_unsigned,
    read_hub_files,
    switch_home,
    switch_to_new_machine,
)
from support.hub import BitFlip
from support.processes import wait_until
from support.pulls import compute_sha256, get_store_directory, pull_package
from support.registry import Registry

PRIVATE_PATHS = ("/home/tt/history", "/data/notes")
TENSOR_PATHS = ("/tensor-cache/a", "/weight-cache/b", "/cache/model/full/c")


@pytest.fixture
def cli(cli):
    return allow_push(cli)


def add_directory_extensions(manifest):
    manifest["extensions"] = {"version": 1, "persistent": ["/data"], "tensors": ["/cache/model"]}


def publish_cache(cli, *options, files=None, **staging):
    publish_unsigned(cli, **staging)
    populate_cache(cli, files=files)
    cli.run("push", cli.id, "--with-cache", *options)
    return switch_to_new_machine(cli)


def list_existing_paths(cli, paths):
    return [path for path in paths if cli.inspect(path)["exists"]]


@pytest.mark.smoke
def test_a_first_start_is_warm_from_compiled_output_alone(cli):
    paths = ("/cache/kernels/add.elf", "/cache/model.json", *PRIVATE_PATHS, *TENSOR_PATHS)
    publish_cache(cli, files=dict.fromkeys(paths, b"data"), edit=add_directory_extensions)
    assert "warm compile cache" in cli.run("serve", cli.id).err
    assert cli.inspect()["boots"] == 2
    assert list_existing_paths(cli, paths) == list(paths[:2])
    assert "code/model.py" in read_hub_files(cli)
    assert not list(get_store_directory(cli).glob("_scratch/*"))


def test_tensors_are_published_and_mirrored_only_with_the_weights(cli):
    key = generate_key(cli, "author")
    files = dict.fromkeys((*PRIVATE_PATHS, *TENSOR_PATHS), b"data")
    publish_cache(cli, "--with-weights", "--sign", key.private, files=files, edit=add_directory_extensions)
    cli.run("pull", cli.id)
    with Registry(cli.directory / "registry") as registry:
        mirror = f"oci://{registry.host}/{cli.id}"
        cli.run("push", cli.id, "--repo", f"{mirror}:light")
        cli.run("push", cli.id, "--repo", f"{mirror}:whole", "--with-weights")
        for tag, expected in (("light", ()), ("whole", TENSOR_PATHS)):
            switch_to_new_machine(cli, key, "*")
            cli.run("serve", f"{mirror}:{tag}")
            assert cli.inspect()["boots"] == 2
            assert list_existing_paths(cli, files) == list(expected)


def test_a_published_cache_is_optional_and_never_replaces_a_warm_one(cli):
    publish_unsigned(cli)
    pull_package(cli)
    first_home = switch_to_new_machine(cli)
    populate_cache(cli)
    assert count_boots(cli) == 2
    cli.run("push", cli.id, "--with-cache")
    switch_to_new_machine(cli)
    assert count_boots(cli, "--no-published-cache") == 1
    pull_package(cli)
    assert count_boots(cli) == 2
    switch_home(cli, first_home)
    assert count_boots(cli) == 3


def test_an_unresponsive_source_does_not_block_a_start(cli):
    publish_unsigned(cli)
    pull_package(cli)
    with socket.create_server(("127.0.0.1", 0)) as unresponsive_server:
        result = cli.run(
            "serve", cli.id, env={"HF_ENDPOINT": f"http://127.0.0.1:{unresponsive_server.getsockname()[1]}"}
        )
    assert "does not respond" in result.err
    assert "retry" not in result.err


def test_each_push_adds_and_signs_only_the_cache_of_its_mesh(cli):
    key = generate_key(cli, "author")
    publish_signed(cli, key)
    for profile, signing in (("p150", ("--sign", key.private)), ("p150x2", ()), ("p150x4", ("--sign", key.private))):
        switch_to_new_machine(cli)
        populate_cache(cli, "--profile", profile)
        cli.run("push", cli.id, "--with-cache", *signing)
    cli.run("push", cli.stage().directory)
    assert len(list_published_caches(cli)) == 3
    switch_to_new_machine(cli, key)
    assert "no trusted key has signed it" in pull_package(cli).err
    cli.hub.stop()
    assert [count_boots(cli, "--profile", profile) for profile in ("p150", "p150x2", "p150x4")] == [2, 1, 2]


def test_a_cache_is_discarded_when_its_signer_is_no_longer_trusted(cli):
    author = generate_key(cli, "author")
    builder = generate_key(cli, "builder")
    publish_signed(cli, author)
    populate_cache(cli)
    cli.run("push", cli.id, "--with-cache", "--sign", builder.private)
    switch_to_new_machine(cli, author)
    cli.run("trust", "add", builder.public, "--for", "acme/*")
    assert count_boots(cli) == 2
    cli.run("trust", "remove", builder.public)
    assert count_boots(cli) == 1


def test_a_cache_from_other_hardware_is_skipped_with_the_reason(cli):
    cli.host.write("/proc/cpuinfo", "flags : fpu avx2 amx_tile hypervisor\n")
    publish_cache(cli)
    for path, text, reason in (
        ("/proc/cpuinfo", "flags : fpu avx2\n", "amx_tile"),
        ("/proc/cpuinfo", "flags : avx2 avx512f amx_tile\n", None),
        ("tt_fw_bundle_ver", "1.2.3", "firmware"),
        ("tt_card_type", "p150z", "device"),
    ):
        cli.create_home()
        for host_file in cli.host.root.glob(path[1:] if "/" in path else f"sys/class/tenstorrent/*/{path}"):
            host_file.write_text(text)
        result = pull_package(cli)
        caches = cli.run("cache", "list", "--json").json
        if reason:
            assert reason in result.err
            assert not caches
        else:
            assert caches


@pytest.mark.parametrize("name", [None, "cache/../../escaped", "home/.bashrc", "cache/large"])
def test_a_corrupt_or_malicious_cache_is_skipped(cli, name):
    publish_cache(cli)
    if name:
        tar = io.BytesIO()
        with tarfile.open(fileobj=tar, mode="w") as archive:
            member = tarfile.TarInfo(name)
            member.size = 5_000_000 if "large" in name else 1
            archive.addfile(member, io.BytesIO(bytes(member.size)))
        (cache,) = list_published_caches(cli)
        data = gzip.compress(tar.getvalue())
        cache["compiled"] = {"digest": f"sha256:{compute_sha256(data)}", "size": len(data), "unpacked_size": 20_000}
        index = json.dumps({"format": 1, "caches": [cache]})
        cli.hub.ensure_repo(cli.id).commit(
            {"compile-caches/index.json": index, f"compile-caches/{compute_sha256(data)}.tar.gz": data}
        )
    else:
        cli.hub.inject_fault("compile-caches/*.tar.gz", BitFlip(20), times=100)
    assert "is skipped" in cli.run("serve", cli.id).err
    assert cli.inspect()["boots"] == 1
    assert not [path for path in cli.home.rglob("*") if path.name in ("escaped", ".bashrc", "large")]


@pytest.mark.parametrize("detach", [False, True])
def test_a_failed_start_from_a_published_cache_is_retried_cold(cli, detach):
    publish_cache(cli, files={"/cache/poison": b""}, edit=add_directory_extensions)
    if detach:
        cli.run("serve", cli.id, "--detach")
        wait_until(lambda: cli.list_containers()[0].status == "exited")
    assert "cold" in cli.run("serve", cli.id).err
    assert cli.inspect()["boots"] == 1


def test_a_stop_or_an_invalid_argument_does_not_discard_the_cache(cli):
    publish_cache(cli)
    process = cli.start("serve", cli.id, "--env", "STAND_IN_DELAY=inf")
    process.wait_for("warm compile cache")
    cli.run("stop", cli.id)
    assert process.wait().code == 1
    assert not cli.list_containers()
    assert "tried again from cold" in cli.run_expecting_failure("serve", cli.id, "--no-such-flag").err
    assert "warm compile cache" in cli.run("serve", cli.id).err


def test_a_mirror_gets_a_later_signed_cache_despite_an_unsigned_push(cli):
    key = generate_key(cli, "author")
    publish_signed(cli, key)
    cli.run("pull", cli.id)
    mirror_home = switch_to_new_machine(cli)
    for signing in (("--sign", key.private), ()):
        populate_cache(cli)
        cli.run("push", cli.id, "--with-cache", *signing)
    switch_home(cli, mirror_home)
    with Registry(cli.directory / "registry") as registry:
        mirror = f"oci://{registry.host}/{cli.id}"
        cli.run("push", cli.id, "--repo", mirror)
        switch_to_new_machine(cli, key, "*")
        assert count_boots(cli, target=mirror) == 2


def test_a_start_timeout_with_a_published_cache_makes_the_next_start_cold(cli):
    publish_cache(cli)
    cli.run_expecting_failure("serve", cli.id, "--env", "STAND_IN_DELAY=inf", "--timeout", "1")
    cli.run("stop")
    assert count_boots(cli) == 1

"""A signed package with one altered byte, from any source, is either rejected or installed unchanged.

The checksums of each source are recomputed, so that only the signature can detect the change.
"""

import hashlib
import io
import json
import random
import tarfile

import httpx2
import pytest
from support.distribution import (
    allow_push,
    generate_key,
    hash_cached_weights,
    populate_cache,
    read_hub_files,
    switch_to_new_machine,
)
from support.pulls import compute_sha256, get_hf_cache, get_store_directory
from support.registry import Registry

REPEAT_COUNT = 2
ACCEPT_HEADERS = {"Accept": "application/vnd.oci.image.index.v1+json, application/vnd.oci.image.manifest.v1+json"}


@pytest.fixture
def author(cli):
    key = generate_key(allow_push(cli), "author")
    cli.run("push", cli.stage(shape="containerd").directory, "--public", "--tag", "1.0")
    populate_cache(cli, files={"/cache/kernel": b"compiled" * 100})
    cli.run("push", cli.id, "--with-cache", "--sign", key.private)
    return key


def flip_random_bit(data, rng):
    offset = rng.randrange(len(data))
    return data[:offset] + bytes([data[offset] ^ 1 << rng.randrange(8)]) + data[offset + 1 :]


def try_install(cli, author, *command):
    """Run `command` on a new machine. Return the installed content, or None if the command fails."""
    switch_to_new_machine(cli)
    config = cli.home / ".config/tt-model"
    config.mkdir(parents=True)
    (config / "trust.json").write_bytes(cli.policy)
    result = cli.start(*command).wait()
    assert result.code in (0, 1), str(result)
    assert "Traceback" not in result.err, str(result)
    allowed_digests = cli.genuine_digests | hash_incomplete_files(cli)
    assert hash_cached_weights(cli) - {compute_sha256(b"")} <= allowed_digests, str(result)
    if result.code:
        assert not (get_store_directory(cli) / "installed.json").exists()
        return None
    [image] = {cli.engine.api.inspect_image(tag)["Id"] for tag in cli.list_images()}
    return {
        "image": image,
        "manifest": [path.read_bytes() for path in get_store_directory(cli).glob("pulled/*/*")],
        "weights": {
            str(path.relative_to(get_hf_cache(cli))): path.read_bytes()
            for path in get_hf_cache(cli).glob("*/snapshots/**/*")
            if path.is_file()
        },
        "kernels": {path.read_bytes() for path in get_store_directory(cli).glob("_caches/*/cache/kernel")},
    }


def hash_incomplete_files(cli):
    return {compute_sha256(path.read_bytes()) for path in get_hf_cache(cli).rglob("*.incomplete")}


def assert_alterations_are_detected(cli, author, command, alterations):
    """Run `command` after each change. `alterations` applies a change, yields, and then reverts it."""
    cli.run("trust", "add", author.public, "--for", "*")
    cli.policy = (cli.home / ".config/tt-model/trust.json").read_bytes()
    cli.genuine_digests = set(map(compute_sha256, cli.weights.files.values()))
    expected = try_install(cli, author, *command)
    rejected_count = 0
    assert len(expected["weights"]) == len(cli.weights.files)
    assert expected["kernels"] == {b"compiled" * 100}
    for alteration in alterations:
        actual = try_install(cli, author, *command)
        rejected_count += actual is None
        assert actual in (None, expected, expected | {"kernels": set()}), alteration
    assert rejected_count


def test_an_altered_byte_on_the_hub_is_detected(cli, author):
    rng = random.Random(1)
    repo = cli.hub.ensure_repo(cli.id)
    weights = cli.weights
    files = read_hub_files(cli)
    original_commit = weights.repo.commits[weights.pin]

    def iter_alterations():
        for path in sorted(filter(files.get, files)) * REPEAT_COUNT:
            repo.commit(files | {path: flip_random_bit(files[path], rng)}, replace=True)
            yield path
        repo.commit(files, replace=True)
        for path, data in weights.files.items():
            altered_commit = weights.repo.commit(weights.files | {path: flip_random_bit(data, rng)}, replace=True)
            weights.repo.commits[weights.pin] = weights.repo.commits[altered_commit]
            yield path
            weights.repo.commits[weights.pin] = original_commit

    assert_alterations_are_detected(cli, author, ("pull", cli.id, "--with-weights"), iter_alterations())


def test_an_altered_byte_in_a_directory_is_detected(cli, author):
    rng = random.Random(2)
    directory = cli.cwd / "downloaded"
    files = read_hub_files(cli)
    for path, data in files.items():
        (directory / path).parent.mkdir(parents=True, exist_ok=True)
        (directory / path).write_bytes(data)

    def iter_alterations():
        for path in sorted(filter(files.get, files)):
            (directory / path).write_bytes(flip_random_bit(files[path], rng))
            yield path
            (directory / path).write_bytes(files[path])

    assert_alterations_are_detected(cli, author, ("pull", directory, "--with-weights"), iter_alterations())


def test_an_altered_byte_in_an_archive_is_detected(cli, author):
    rng = random.Random(3)
    path = cli.cwd / "it.tar"
    cli.run("save", "-o", path, "--with-weights", "--with-cache", "--sign", author.private)
    original_bytes = path.read_bytes()
    with tarfile.open(fileobj=io.BytesIO(original_bytes)) as archive:
        *members, checksum_member = archive.getmembers()
    bodies = [range(member.offset_data, member.offset_data + member.size) for member in members if member.size]
    excluded_ranges = [
        body
        for member, body in zip((member for member in members if member.size), bodies, strict=True)
        if member.name.startswith(("image/", "weights/"))
    ]

    def update_checksum(data):
        starts = [0, *(body.stop for body in excluded_ranges)]
        ends = [*(body.start for body in excluded_ranges), checksum_member.offset_data]
        checksum = hashlib.sha256(b"".join(data[start:end] for start, end in zip(starts, ends, strict=True)))
        return (
            data[: checksum_member.offset_data]
            + checksum.hexdigest().encode()
            + data[checksum_member.offset_data + 64 :]
        )

    assert update_checksum(original_bytes) == original_bytes

    def iter_alterations():
        for span in (
            *bodies,
            *[bodies[0]] * 10,
            *(range(member.offset, member.offset_data) for member in members[::3]),
        ):
            path.write_bytes(
                update_checksum(
                    original_bytes[: span.start]
                    + flip_random_bit(original_bytes[span.start : span.stop], rng)
                    + original_bytes[span.stop :]
                )
            )
            yield span

    assert_alterations_are_detected(cli, author, ("load", path, "--with-cache"), iter_alterations())


def test_an_altered_byte_in_a_registry_is_detected(cli, author):
    rng = random.Random(4)
    with (
        Registry(cli.directory / "registry") as registry,
        httpx2.Client(headers=ACCEPT_HEADERS, trust_env=False) as client,
    ):
        target = f"oci://{registry.host}/{cli.id}"
        base = f"http://{registry.host}/v2/{cli.id}"
        cli.run("push", cli.id, "--repo", target, "--with-weights", "--with-cache", "--sign", author.private)
        index = client.get(f"{base}/manifests/latest").json()

        def put_manifest(document, tag=None):
            data = json.dumps(document).encode()
            headers = {"Content-Type": document["mediaType"]}
            client.put(
                f"{base}/manifests/{tag or f'sha256:{compute_sha256(data)}'}", content=data, headers=headers
            ).raise_for_status()
            return {"digest": f"sha256:{compute_sha256(data)}", "size": len(data)}

        def iter_alterations():
            for position, entry in enumerate(index["manifests"]):
                manifest = client.get(f"{base}/manifests/{entry['digest']}").json()
                for descriptor in (manifest["config"], *manifest["layers"]):
                    digest = descriptor["digest"]
                    data = flip_random_bit(client.get(f"{base}/blobs/{digest}").content, rng)
                    upload = client.post(f"{base}/blobs/uploads/").headers["Location"]
                    descriptor["digest"] = f"sha256:{compute_sha256(data)}"
                    client.put(f"{upload}&digest={descriptor['digest']}", content=data).raise_for_status()
                    entries = [
                        *index["manifests"][:position],
                        entry | put_manifest(manifest),
                        *index["manifests"][position + 1 :],
                    ]
                    put_manifest(index | {"manifests": entries}, "latest")
                    yield descriptor
                    descriptor["digest"] = digest

        assert_alterations_are_detected(cli, author, ("pull", target, "--with-weights"), iter_alterations())

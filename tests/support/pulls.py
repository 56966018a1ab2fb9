"""Helpers that inspect the store and the Hugging Face cache after a pull."""

import hashlib
import json
import random
import re

MB = 1_000_000
SHARD = "model-00001-of-00002.safetensors"


def generate_random_bytes(size, seed=0):
    return random.Random(seed).randbytes(size)


def compute_sha256(data):
    return hashlib.sha256(data).hexdigest()


def flip_byte(path, offset=None):
    data = bytearray(path.read_bytes())
    data[len(data) // 2 if offset is None else offset] ^= 1
    path.write_bytes(data)


def get_store_directory(cli):
    return cli.home / ".cache/tt-model"


def get_blob_path(cli, digest):
    return get_store_directory(cli) / "_blobs" / digest.removeprefix("sha256:")


def get_hf_cache(cli):
    return cli.snapshot.parents[2]


def read_index_entry(cli):
    return json.loads((get_store_directory(cli) / "installed.json").read_text())[cli.id]


def get_list_row(cli):
    [row] = cli.run("list", "--json").json
    return row


def read_files(directory):
    return {str(path.relative_to(directory)): path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def pull_package(cli, **options):
    return cli.run("pull", cli.id, "--with-weights", **options)


def make_pin_edit(commit):
    """Return an `edit` for `stage` that pins the weights to `commit`."""
    return lambda manifest: manifest["weights"].update(revision=commit)


def publish_with_weights(cli, files, **options):
    """Publish a package with `files` added to the default weights. Return it and its snapshot directory."""
    commit = cli.weights.repo.commit(cli.weights.files | files, replace=True)
    return cli.publish(edit=make_pin_edit(commit), **options), cli.snapshot.with_name(commit)


def exclude_cache_lookups(cli, requests=None):
    """Return the requests other than a cold start's lookups of a published compile cache."""
    lookup = re.compile(rf"/api/models/{cli.id}/revision/|/{cli.id}/resolve/\w+/compile-caches/index\.json$")
    return [
        request for request in (cli.hub.requests if requests is None else requests) if not lookup.search(request.path)
    ]


def serve_offline(cli, *args):
    """Serve without the Hub, stop, and return the image's version number and the cache's startup count."""
    request_count = len(cli.hub.requests)
    cli.run("serve", cli.id, *args, env={"HF_ENDPOINT": f"{cli.hub.url}/absent"})
    absent = [request for request in cli.hub.requests[request_count:] if request.path.startswith("/absent")]
    assert not exclude_cache_lookups(cli, absent)
    version, boots = cli.inspect("/etc/version")["sha256"], cli.inspect()["boots"]
    cli.run("stop", cli.id)
    return next(number for number in range(100) if compute_sha256(b"%d" % number) == version), boots


def assert_only_verified_blobs(cli):
    for blob in (*get_store_directory(cli).glob("_blobs/*"), *get_hf_cache(cli).glob("*/blobs/*")):
        if "." not in blob.name:
            data = blob.read_bytes()
            assert blob.name in (compute_sha256(data), hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()), blob

"""Helpers for tests of signatures and published caches: keys, other machines, and warm caches."""

import json
from dataclasses import dataclass
from pathlib import Path

from support.engine import remove_test_resources
from support.pulls import compute_sha256, get_hf_cache
from ttmodel.trust.keys import generate_key_pair


@dataclass(frozen=True)
class Key:
    private: Path
    public: Path
    id: str


def generate_key(cli, name):
    private, public = cli.cwd / f"{name}.key", cli.cwd / f"{name}.pub"
    return Key(private, public, generate_key_pair(private, public, lambda: None).id)


def allow_push(cli):
    cli.env |= {"HF_TOKEN": cli.hub.create_token(), "HF_HUB_DISABLE_XET": "1"}
    return cli


def publish_signed(cli, key, *options, **staging):
    """Push a signed package, and return the files of the repo, as {path: bytes}."""
    cli.run("push", cli.stage(**staging).directory, "--public", "--sign", key.private, *options)
    return read_hub_files(cli)


def read_hub_files(cli, repo=None, revision="main"):
    return {
        path: blob.file.read_bytes() for path, blob in cli.hub.ensure_repo(repo or cli.id).list_files(revision).items()
    }


def switch_to_new_machine(cli, trusted_key=None, pattern="acme/*"):
    """Simulate another machine, with no server, no image and an empty home. Return the previous home."""
    previous_home = cli.home
    remove_test_resources(cli.engine, cli.name)
    cli.create_home()
    if trusted_key:
        cli.run("trust", "add", trusted_key.public, "--for", pattern)
    return previous_home


def switch_home(cli, home):
    cli.home, cli.env["HOME"] = home, str(home)


def get_signers(cli, command, target):
    return {
        signature["key_id"]: signature["trusted"] for signature in cli.run(command, target, "--json").json["signatures"]
    }


def hash_cached_weights(cli):
    return {compute_sha256(path.read_bytes()) for path in get_hf_cache(cli).glob("models--*/**/*") if path.is_file()}


def count_boots(cli, *options, target=None):
    """Start and stop the server, and return its cache's startup count, which is 1 for a cold start."""
    cli.run("serve", target or cli.id, *options)
    count = cli.inspect()["boots"]
    cli.run("stop", target or cli.id)
    return count


def populate_cache(cli, *options, files=None, target=None):
    """Start the server once, and write `files` to its mounts as if the server had written them."""
    cli.run("serve", target or cli.id, *options)
    mounts = {
        mount_point["Destination"]: Path(mount_point["Source"]) for mount_point in cli.get_container().attrs["Mounts"]
    }
    for path, data in (files or {}).items():
        mount = max((mount_point for mount_point in mounts if path.startswith(f"{mount_point}/")), key=len)
        (host_path := mounts[mount] / path.removeprefix(f"{mount}/")).parent.mkdir(parents=True, exist_ok=True)
        host_path.write_bytes(data)
    cli.run("stop", target or cli.id)


def list_published_caches(cli, revision="main"):
    return json.loads(read_hub_files(cli, revision=revision)["compile-caches/index.json"])["caches"]


def publish_unsigned(cli, **staging):
    """Publish as upstream's tool does, to a repo that HF_TOKEN may write."""
    package = cli.publish(**staging)
    package.repo.allowed.add(cli.env["HF_TOKEN"])
    return package

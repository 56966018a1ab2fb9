"""Files from release 4626c86 load completely, verify, and produce the same names, labels and cache keys.

That release wrote every file in `release_4626c86/`, so never regenerate them. Only absolute paths and a boot id were
replaced. The image has no program, so its compile cache was filled and marked as warm by hand before the push.
"""

import hashlib
import itertools
import json
import os
import shlex
import shutil
import tarfile
import tempfile
from contextlib import closing
from pathlib import Path

import pytest
import yaml
from filelock import FileLock
from support.forked import ForkingCliEnvironment
from support.stacks import Stack

FIXTURES = Path(__file__).with_name("release_4626c86")
EXPECTED = json.loads((FIXTURES / "expected.json").read_text())
PACKAGE = "acme/golden-package"
WEIGHTS = {"config.json": b'{"model_type": "tiny"}', "model.safetensors": b"weights"}
SERVE_OPTIONS = shlex.split(
    "--profile p150 --name first --port 28080 --device-id 0 --force --env MODE=fast --online --restart"
    " --no-weights --no-published-cache --print --seed 7"
)


@pytest.fixture
def cli(tmp_path, engine, engine_variables):
    """A CLI environment for PACKAGE. Its image has a fixed tag, so only one test at a time may use the engine."""
    lock_path = Path(tempfile.gettempdir(), f"tt-model-golden-{os.getuid()}.lock")
    with FileLock(lock_path), closing(ForkingCliEnvironment(tmp_path, engine, engine_variables)) as cli:
        cli.name = "golden-package"
        yield cli


def restore_home(cli):
    with tarfile.open(FIXTURES / "home.tar.gz") as archive:
        archive.extractall(cli.home, filter="tar")
    index = cli.home / ".cache/tt-model/installed.json"
    index.write_text(index.read_text().replace("/home/user", str(cli.home)))


def set_main_commit(repo, commit):
    """Give the head of `repo` the hash `commit`."""
    head = repo.branches["main"]
    for table in (repo.commits, repo.parents, repo.dates):
        table[commit] = table[head]
    repo.branches["main"] = commit


def restore_repository(cli):
    with tarfile.open(FIXTURES / "repository.tar.gz") as archive:
        files = {member.name: archive.extractfile(member).read() for member in archive if member.isfile()}
    cli.hub.ensure_repo(PACKAGE).commit(files)
    weights_repo = cli.hub.ensure_repo("lab/golden-weights")
    weights_repo.commit(WEIGHTS)
    set_main_commit(weights_repo, EXPECTED["weights_commit"])


def add_trusted_key(cli):
    cli.run("trust", "add", FIXTURES / "author.pub", "--for", "acme/*")


def select_expected_keys(actual, expected):
    """Drop the keys of `actual` that `expected` lacks, at any depth."""
    if isinstance(actual, dict) and isinstance(expected, dict):
        return {key: select_expected_keys(value, expected[key]) for key, value in actual.items() if key in expected}
    if isinstance(actual, list) and isinstance(expected, list) and len(actual) == len(expected):
        return list(map(select_expected_keys, actual, expected, strict=True))
    return actual


def assert_contains(actual, expected):
    assert select_expected_keys(actual, expected) == expected


def assert_launch_matches(cli, expected):
    output = cli.run("serve", PACKAGE, *SERVE_OPTIONS).out
    output = output.replace("\\\n", " ").replace(str(cli.home), "~").replace(str(cli.host.root), "HOST_ROOT")
    pairs = list(itertools.pairwise(shlex.split(output)))
    assert ("--name", expected["name"].format(uid=os.getuid())) in pairs
    labels = dict(value.split("=", 1) for option, value in pairs if option == "--label")
    assert_contains(parse_json_labels(labels), parse_json_labels(expected["labels"]))
    assert set(expected["volumes"]) <= {value for option, value in pairs if option == "--volume"}


def parse_json_labels(labels):
    return {name: json.loads(value) if value.startswith("{") else value for name, value in labels.items()}


def read_cached_kernels(cli):
    warm_caches = [cache for cache in cli.run("cache", "list", "--json").json if cache["warm"]]
    return [Path(cache["path"], "cache/kernel").read_text() for cache in warm_caches]


@pytest.mark.smoke
def test_home_opens_with_both_versions_its_policy_and_its_cache(cli):
    restore_home(cli)
    assert_contains(cli.run("list", "--json").json, EXPECTED["list"])
    assert_contains(cli.run("trust", "list", "--json").json[0]["keys"], EXPECTED["trust_keys"])
    assert read_cached_kernels(cli) == ["compiled"]
    assert_launch_matches(cli, EXPECTED["launch"]["with_policy"])

    cli.run("rollback")
    assert cli.run("list", "--json").json[0]["revision"] == EXPECTED["list"][0]["previous_revision"]
    cli.run("rollback")
    assert_contains(cli.run("verify", "--json").json, EXPECTED["verify"])


def test_archive_gives_the_same_launch_without_a_policy(cli):
    cli.run("load", FIXTURES / "archive.tar")
    assert_launch_matches(cli, EXPECTED["launch"]["without_policy"])


def test_signed_archive_loads_with_its_cache_under_a_policy(cli):
    add_trusted_key(cli)
    cli.run("load", FIXTURES / "archive.tar", "--with-cache")
    assert read_cached_kernels(cli) == ["compiled"]
    verification = cli.run("verify", "--json").json
    assert verification["files"] == EXPECTED["verify"]["files"]
    assert [signature["trusted"] for signature in verification["signatures"]] == [True]


def test_signed_cache_export_imports_under_a_policy(cli):
    add_trusted_key(cli)
    cli.run("load", FIXTURES / "archive.tar")
    assert read_cached_kernels(cli) == []
    cli.run("cache", "import", FIXTURES / "cache.tar")
    assert read_cached_kernels(cli) == ["compiled"]


def test_signed_package_pulls_with_its_published_cache_under_a_policy(cli):
    restore_repository(cli)
    add_trusted_key(cli)
    cli.run("pull", PACKAGE, "--with-weights")
    assert_contains(cli.run("verify", "--json").json, EXPECTED["verify"])
    assert read_cached_kernels(cli) == ["compiled"]


def test_stack_lock_selects_its_revision_and_not_a_newer_one(cli):
    cli.name = "golden-stack"
    cli.id = "acme/golden-stack"
    lock = yaml.safe_load((FIXTURES / "stack/tt-stack.lock").read_text())
    entry = lock["stacks"]["tt-stack.yaml"][cli.id]
    (weights_commit,) = entry["weights"].values()
    set_main_commit(cli.weights.repo, weights_commit)
    package = cli.publish(edit=lambda manifest: manifest["weights"].update(revision=weights_commit))
    set_main_commit(package.repo, entry["revision"])
    package.repo.commit({"README.md": "A newer commit"})
    stack = Stack(cli).write(chat={})
    shutil.copy(FIXTURES / "stack/tt-stack.lock", stack.lock)

    (model,) = stack.run_up("--dry-run", "--json").json["models"]
    assert model["revision"] == entry["revision"]


def test_stack_state_is_listed(cli):
    machine_id = Path("/etc/machine-id")
    identity = machine_id.read_text().strip() if machine_id.exists() else ""
    machine = hashlib.sha256((identity or os.uname().nodename).encode()).hexdigest()[:12]
    directory = cli.home / ".cache/tt-model/_machines" / machine / "stacks/of-golden-stack"
    shutil.copytree(FIXTURES / "stack", directory, ignore=shutil.ignore_patterns("*.lock"))
    port = json.loads((directory / "state.json").read_text())["port"]

    rows = [row for row in cli.run("ps", "--json").json if row["stack"] == "of-golden-stack"]
    assert [row["endpoint"] for row in rows if row["profile"] == "gateway"] == [f"http://127.0.0.1:{port}"]

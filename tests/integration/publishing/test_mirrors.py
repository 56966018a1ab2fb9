"""A mirror keeps the manifest's bytes, and stores its weights pins in a separate file."""

import itertools
import json

import pytest
from support.hub import Status, collect_files
from support.manifests import MANIFEST
from support.pulls import SHARD, compute_sha256, make_pin_edit
from support.registry import Registry

PINS_FILE = "tt-model-pins.json"


@pytest.fixture
def cli(cli):
    cli.env |= {"HF_TOKEN": cli.hub.create_token(), "HF_HUB_DISABLE_XET": "1"}
    return cli


def read_published_file(cli, repo, path=MANIFEST):
    return cli.hub.ensure_repo(repo).list_files()[path].file.read_bytes()


def reset_machine(cli):
    cli.create_home()
    for tag in cli.list_images():
        cli.engine.api.remove_image(tag)


def publish_unpinned(cli, shape="containerd", encoding="utf-8"):
    """Publish and pull a package that follows `main`, then advance `main`. Return the manifest and the commit."""
    commit = cli.weights.repo.commit(cli.weights.files, replace=True)
    staged = cli.stage(shape=shape, edit=make_pin_edit(None))
    manifest = f"{json.dumps(staged.manifest, indent=5)}\r\n".encode(encoding)
    (staged.directory / MANIFEST).write_bytes(manifest)
    cli.hub.ensure_repo(cli.id, allowed=[cli.env["HF_TOKEN"]]).commit(collect_files(staged.directory))
    cli.run("pull", cli.id)
    cli.weights.repo.commit({SHARD: b"later"})
    return manifest, commit


def assert_serves(cli, target, commit):
    reset_machine(cli)
    cli.run("serve", target)
    shard = f"/hf/hub/models--{cli.weights.id.replace('/', '--')}/snapshots/{commit}/{SHARD}"
    assert cli.inspect(shard)["sha256"] == compute_sha256(cli.weights.files[SHARD])


ORDERS = list(itertools.permutations(("hub", "registry", "archive")))
CASES = list(zip(ORDERS, itertools.cycle(("containerd", "skopeo")), itertools.cycle(("utf-8-sig", "utf-8", "utf-16"))))


@pytest.mark.parametrize("case", CASES)
def test_manifest_and_weights_commit_are_preserved_in_any_transfer_order(cli, case):
    order, shape, encoding = case
    manifest, commit = publish_unpinned(cli, shape, encoding)
    package = cli.id
    final_repo = f"last/{cli.name}"
    del cli.hub.repos[cli.id]
    with Registry(cli.directory / "registry") as registry:
        for transfer in order:
            if transfer == "archive":
                cli.run("save", package, "-o", "it.tar")
                reset_machine(cli)
                cli.run("load", "it.tar")
                continue
            mirror = f"mirror/{cli.name}" if transfer == "hub" else f"oci://{registry.host}/{cli.id}"
            cli.run("push", package, "--repo", mirror)
            reset_machine(cli)
            package = mirror
            cli.run("pull", package)
        cli.run("push", package, "--repo", final_repo)
    assert read_published_file(cli, final_repo) == manifest
    assert_serves(cli, final_repo, commit)


@pytest.mark.smoke
def test_mirror_serves_its_image_copy_if_the_original_registry_is_unavailable(cli):
    with Registry(cli.directory / "registry") as registry:
        staged = cli.stage(
            edit=lambda manifest: manifest["container"]["image"].update(registry=f"{registry.host}/acme")
        )
        cli.run("push", staged.directory)
        cli.run("pull", cli.id)
    mirror = f"mirror/{cli.name}"
    cli.run("push", cli.id, "--repo", mirror)
    assert read_published_file(cli, mirror) == (staged.directory / MANIFEST).read_bytes()
    reset_machine(cli)
    assert "warning" not in cli.run("pull", mirror).err
    assert "--repo oci://" in cli.run_expecting_failure("export", "kubernetes", mirror).err


def test_pins_apply_only_to_their_manifest_and_are_removed_with_it(cli):
    publish_unpinned(cli)
    cli.run("push", cli.id, "--repo", cli.id)
    pins = json.loads(read_published_file(cli, cli.id, PINS_FILE))
    cli.hub.ensure_repo(cli.id).commit({PINS_FILE: json.dumps(pins | {"format": 3})})
    assert "Upgrade" in cli.run_expecting_failure("pull", cli.id).err
    cli.hub.ensure_repo(cli.id).commit({PINS_FILE: json.dumps(pins | {"weights": {"a": "../b"}})})
    assert "must be a commit" in cli.run_expecting_failure("pull", cli.id).err

    cli.hub.ensure_repo(cli.id).commit({PINS_FILE: json.dumps(pins)})
    cli.hub.inject_fault(PINS_FILE, Status(404))
    cli.run_expecting_failure("pull", cli.id)
    update = cli.stage(version=2, edit=make_pin_edit(None))
    cli.hub.ensure_repo(cli.id).commit(collect_files(update.directory))
    cli.run("pull", cli.id, "--with-weights")
    assert (cli.snapshot.with_name(cli.weights.repo.resolve("main")) / SHARD).read_bytes() == b"later"
    cli.run("push", update.directory)
    assert PINS_FILE not in cli.hub.ensure_repo(cli.id).list_files()

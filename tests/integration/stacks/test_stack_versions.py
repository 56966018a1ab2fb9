import json
import sys

from support.registry import Registry

# huggingface_hub reads its environment variables once, so each CLI environment needs a separate process.
RESOLVE_PROGRAM = """
import json, sys
from ttmodel.client import Client
from ttmodel.errors import Error
from ttmodel.stacks.spec.lockfile import LockEntry
from ttmodel.stacks.spec.reader import ModelSpec
from ttmodel.stacks.stack_file import read_stack_file
from ttmodel.stacks.versions import create_lock_entry

for name, lock_fields, update in json.loads(sys.argv[1]):
    lock_entry = LockEntry(*lock_fields) if lock_fields else None
    resolver = Client().services.stack_version_resolver
    try:
        package = resolver.resolve(read_stack_file(None), ModelSpec("m", name), lock_entry, update=update)
    except Error as error:
        print(json.dumps(str(error)))
        continue
    entry = create_lock_entry(package.version)
    is_recorded = package.installed_version == package.version
    print(json.dumps([entry and [entry.revision, entry.weights], package.version.pin, is_recorded]))
"""


def resolve_versions(cli, *cases):
    """Resolve each (package, lock entry, update) case to its lock entry, its pin and whether it is recorded."""
    (cli.cwd / "tt-stack.yaml").write_text("models: {m: {package: a/b}}")
    before = {path: path.stat().st_mtime_ns for path in cli.home.rglob("*")}
    lines = cli.run("-c", RESOLVE_PROGRAM, json.dumps(cases), program=sys.executable).out.splitlines()
    assert before == {path: path.stat().st_mtime_ns for path in cli.home.rglob("*")}
    return list(map(json.loads, lines))


def make_lock_entry(cli, revision, weights=None):
    return [revision, {"models--" + cli.weights.id.replace("/", "--"): weights or cli.weights.pin}]


def set_weights_to_main(manifest):
    manifest["weights"]["revision"] = "main"


def test_new_machine_gets_the_locked_revision_and_weights(cli):
    floating_commit = cli.publish(edit=set_weights_to_main).commit
    pinned_commit = cli.publish(version=2).commit
    staged = cli.stage(version=3).directory
    locked, newest, updated, from_directory, missing_revision_error, weights_mismatch_error = resolve_versions(
        cli,
        (cli.id, make_lock_entry(cli, floating_commit), False),
        (f"{cli.id}@{pinned_commit}", None, False),
        (cli.id, make_lock_entry(cli, floating_commit), True),
        (str(staged), make_lock_entry(cli, floating_commit), False),
        (cli.id, make_lock_entry(cli, "0" * 40), False),
        (cli.id, make_lock_entry(cli, pinned_commit, "0" * 40), False),
    )
    assert locked == [make_lock_entry(cli, floating_commit), None, False]
    assert newest == updated == [make_lock_entry(cli, pinned_commit), None, False]
    assert from_directory == [None, None, False]
    assert "tt-model up --update" in missing_revision_error
    assert "names other weights" in weights_mismatch_error


def test_recorded_versions_resolve_offline_and_an_update_ignores_the_user_pin(cli):
    first = cli.publish().commit
    cli.run("pull", cli.id)
    second = cli.publish(version=2).commit
    cli.run("pull", f"{cli.id}@{second}")
    third = cli.publish(version=3).commit
    assert (
        resolve_versions(cli, (cli.id, None, True), (f"{cli.id}@main", None, False))
        == [[make_lock_entry(cli, third), None, False]] * 2
    )
    request_count = len(cli.hub.requests)
    previous = [make_lock_entry(cli, first), None, True]
    current = [make_lock_entry(cli, second), second, True]
    cases = [(name, resolution[0], False) for name in (cli.id, cli.name) for resolution in (previous, current)]
    assert resolve_versions(cli, *cases, (cli.id, None, False)) == [previous, current, previous, current, current]

    index = cli.home / ".cache/tt-model/installed.json"
    index.write_text("{}")
    assert resolve_versions(cli, *cases[:2]) == [previous, current]
    assert len(cli.hub.requests) == request_count
    assert index.read_text() == "{}"


def test_an_update_follows_the_branch_of_the_weights_and_a_lock_does_not(cli):
    commit = cli.publish(edit=set_weights_to_main).commit
    cli.run("pull", cli.id)
    pulled = make_lock_entry(cli, commit, cli.weights.repo.resolve("main"))
    assert resolve_versions(cli, (cli.id, pulled, True)) == [[pulled, None, True]]
    moved = make_lock_entry(cli, commit, cli.weights.repo.commit({"config.json": "{}"}))
    resolutions = resolve_versions(cli, (cli.id, pulled, False), (cli.id, pulled, True), (cli.id, moved, False))
    assert resolutions == [[pulled, None, True], [moved, None, False], [moved, None, False]]


def test_a_tag_in_a_registry_is_locked_by_its_digest(cli, tmp_path):
    with Registry(tmp_path / "registry") as registry:
        package = f"oci://{registry.host}/{cli.id}:v1"
        cli.run("push", cli.stage().directory, "--repo", package)
        [(first, pin, _)] = resolve_versions(cli, (package, None, False))
        cli.run("push", cli.stage(version=2).directory, "--repo", package)
        locked, updated = resolve_versions(cli, (package, first, False), (package, first, True))
    assert first[0].startswith("sha256:")
    assert pin is None
    assert locked == [first, None, False]
    assert updated[0] != first

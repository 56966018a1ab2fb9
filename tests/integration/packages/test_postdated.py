"""Signatures and releases from a machine whose clock is ahead."""

import json
import os
from datetime import UTC, datetime, timedelta

import pytest
from support.distribution import allow_push, generate_key, publish_signed, switch_to_new_machine
from support.manifests import MANIFEST
from support.registry import Registry

from ttmodel.manifest.release import RELEASE_FILE, make_release
from ttmodel.manifest.signature import parse_signature
from ttmodel.trust.keys import read_private_key

ONE_YEAR = timedelta(days=365)


@pytest.fixture
def author(cli):
    return generate_key(allow_push(cli), "author")


def shift_signature(files, key, offset):
    """Return `files` with the signature that `key` would make if its clock were off by `offset`."""
    path = f"signatures/{key.id}.sigstore.json"
    statement = parse_signature(path, files[path]).statement
    time = (datetime.fromisoformat(statement.time) + offset).isoformat(timespec="microseconds")
    payload = json.loads(parse_signature(path, files[path]).envelope[0])
    payload["predicate"]["time"] = time
    signature = read_private_key(key.private, lambda: None).sign(json.dumps(payload).encode())
    return files | {path: signature.text.encode()}


def publish_files(cli, files):
    return cli.hub.ensure_repo(cli.id).commit(files, replace=True)


def install_files(cli, files):
    revision = publish_files(cli, files)
    assert cli.run("pull", f"{cli.id}@main", "--json").json["revision"] == revision


def install_postdated(cli, files, key):
    """Install `files` with a postdated signature by naming their revision. Only `@main` removes that pin."""
    revision = publish_files(cli, shift_signature(files, key, ONE_YEAR))
    cli.run("pull", f"{cli.id}@{revision}")


@pytest.mark.smoke
def test_a_first_install_rejects_a_postdated_signature(cli, author):
    publish_files(cli, shift_signature(publish_signed(cli, author), author, ONE_YEAR))
    switch_to_new_machine(cli, author)
    assert "dated in the future" in cli.run_expecting_failure("pull", cli.id).err


def test_outdated_warns_that_pull_will_reject_an_update(cli, author):
    first, second = (publish_signed(cli, author, version=number) for number in (1, 2))
    switch_to_new_machine(cli, author)
    install_files(cli, first)
    publish_files(cli, shift_signature(second, author, ONE_YEAR))
    assert "will reject this update" in cli.run("outdated").err


def test_an_installed_postdated_signature_blocks_no_update(cli, author):
    first, second = (publish_signed(cli, author, version=number) for number in (1, 2))
    switch_to_new_machine(cli, author)
    install_postdated(cli, first, author)
    install_files(cli, second)


def test_a_postdated_signature_blocks_no_update_after_its_date_has_passed(cli, author):
    first, second = (publish_signed(cli, author, version=number) for number in (1, 2))
    switch_to_new_machine(cli, author)
    install_files(cli, first)
    install_time = (datetime.now(UTC) - timedelta(hours=3)).timestamp()
    for record in cli.home.glob(".cache/tt-model/_versions/*.json"):
        os.utime(record, (install_time, install_time))
    install_files(cli, shift_signature(second, author, -timedelta(hours=2)))


def test_a_postdated_signature_cannot_cause_a_downgrade(cli, author):
    first, second = (publish_signed(cli, author, version=number) for number in (1, 2))
    switch_to_new_machine(cli, author)
    install_files(cli, second)
    publish_files(cli, shift_signature(first, author, ONE_YEAR))
    assert "dated in the future" in cli.run_expecting_failure("pull", cli.id).err


def test_the_predecessor_of_a_postdated_version_is_still_rejected(cli, author):
    first, second = (publish_signed(cli, author, version=number) for number in (1, 2))
    switch_to_new_machine(cli, author)
    install_files(cli, first)
    install_postdated(cli, second, author)
    publish_files(cli, first)
    assert "older" in cli.run_expecting_failure("pull", f"{cli.id}@main").err


def test_a_signature_older_than_a_postdated_versions_build_is_rejected(cli, author):
    first, second = (publish_signed(cli, author, version=number) for number in (1, 2))
    switch_to_new_machine(cli, author)
    install_postdated(cli, second, author)
    publish_files(cli, shift_signature(first, author, -10 * ONE_YEAR))
    assert "older" in cli.run_expecting_failure("pull", f"{cli.id}@main").err


def test_a_postdated_release_neither_sorts_first_nor_reverts_latest(cli, author):
    first = cli.stage().directory
    date = (datetime.now(UTC) + ONE_YEAR).isoformat(timespec="milliseconds")
    (first / RELEASE_FILE).write_text(make_release("1.0", date, "", (first / MANIFEST).read_bytes()).text)
    with Registry(cli.directory / "registry") as registry:
        package = f"oci://{registry.host}/{cli.id}"
        cli.run("push", first, "--repo", package, "--tag", "1.0")
        pushed = cli.run("push", cli.stage(version=2).directory, "--repo", package, "--tag", "1.1", "--json").json
        cli.run("push", first, "--repo", package, "--tag", "1.0")
        assert cli.run("pull", package, "--json").json["revision"] == pushed["revision"]
        assert [row["tag"] for row in cli.run("versions", package, "--json").json] == ["1.1", "1.0"]

"""A stack's lock and a pinned revision also decide which published compile cache runs."""

import pytest
from support.distribution import allow_push, populate_cache, publish_unsigned, switch_to_new_machine
from support.pulls import pull_package
from support.registry import Registry
from support.stacks import Stack

KERNEL = "/cache/kernel.so"


@pytest.fixture
def cli(cli):
    return allow_push(cli)


def publish_cache(cli, package):
    populate_cache(cli, "--profile", "p150", files={KERNEL: b"code"}, target=package)
    cli.run("push", package, "--with-cache")


def test_a_stack_runs_a_published_cache_only_once_its_locked_revision_lists_it(cli):
    publish_unsigned(cli)
    stack = Stack(cli).write(chat={})
    stack.run_up()
    cli.run("down", "-f", stack.file)
    publish_cache(cli, cli.id)
    switch_to_new_machine(cli)
    stack.run_up()
    assert not cli.inspect(KERNEL)["exists"]
    cli.run("down", "-f", stack.file)
    switch_to_new_machine(cli)
    stack.run_up("--update")
    assert cli.inspect(KERNEL)["exists"]


def test_a_stack_that_names_a_registry_tag_runs_no_later_cache(cli):
    with Registry(cli.directory / "registry") as registry:
        package = f"oci://{registry.host}/{cli.id}"
        cli.run("push", cli.stage().directory, "--repo", package)
        stack = Stack(cli).write(chat={"package": package})
        stack.run_up()
        cli.run("down", "-f", stack.file)
        publish_cache(cli, package)
        switch_to_new_machine(cli)
        assert '"published": null' in cli.run("export", "kubernetes", "-f", stack.file).out
        stack.run_up()
        assert not cli.inspect(KERNEL)["exists"]


@pytest.fixture
def older_revision(cli):
    """The target of a revision without a published cache, on a machine that has fetched the cache of a later one."""
    commit = publish_unsigned(cli).commit
    publish_cache(cli, cli.id)
    switch_to_new_machine(cli)
    pull_package(cli)
    return f"{cli.id}@{commit}"


def test_a_pinned_server_drops_a_cache_that_was_fetched_for_a_later_revision(cli, older_revision):
    assert "so it is dropped" in cli.run("serve", older_revision, "--profile", "p150").err
    assert not cli.inspect(KERNEL)["exists"]


def test_a_pinned_server_does_not_share_a_later_cache_with_a_running_server(cli, older_revision):
    cli.run("serve", cli.id, "--profile", "p150")
    result = cli.run_expecting_failure("serve", older_revision, "--profile", "p150", "--name", "pinned")
    assert "a running server uses it" in result.err

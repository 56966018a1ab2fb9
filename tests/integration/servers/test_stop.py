import pytest


@pytest.mark.smoke
def test_stop_waits_for_graceful_shutdown_and_is_idempotent(cli):
    cli.publish(env={"STAND_IN_SIGTERM": 0.5})
    server = cli.run("serve", cli.id, "--json").json
    stopped = cli.run("stop", cli.id, "--json").json
    assert stopped == [{"package": cli.id, "container": server["container"], "killed": False, "reset": []}]
    assert cli.list_containers() == []
    assert cli.run("stop", cli.id).out == "Nothing is running.\n"


def test_stop_filters_by_profile_or_name(cli):
    cli.publish()
    for flags in (["p150"], ["p150", "--name", "second"], ["p150x2"]):
        cli.run("serve", cli.id, "--profile", *flags)
    unnamed_container, _, two_device_container = cli.list_containers()
    assert "Did you mean `p150x2`" in cli.run_expecting_failure("stop", "--profile", "p150x22").err
    assert "No such server" in cli.run("stop", "--name", "third").out
    assert cli.id in cli.run_expecting_failure("stop", cli.id + "x").err

    cli.run("stop", "--name", "second")
    assert cli.list_containers() == [unnamed_container, two_device_container]
    assert cli.run("stop", "--profile", "p150").out == f"Stopped {cli.id}\n"
    assert cli.list_containers() == [two_device_container]


def test_a_server_that_ignores_the_signal_is_killed_after_the_timeout(cli):
    cli.publish(kind="vllm", env={"STAND_IN_SIGTERM": "ignore"})
    cli.run("serve", cli.id)
    assert "had to be killed" in cli.run("stop", "--timeout", "0").err
    assert cli.list_containers() == []

import contextlib
import socket

import pytest
from support.manifests import LABEL
from support.pulls import pull_package
from support.users import create_user


def build_serve_arguments(cli, name, *args):
    return "serve", cli.id, "--profile", "p150", "--name", name, "--json", *args


@contextlib.contextmanager
def run_unmanaged_container(cli, image, **options):
    container = cli.engine.containers.run(image, ["http-server"], detach=True, **options)
    try:
        yield container
    finally:
        container.remove(force=True)


def assert_four_succeed_and_four_fail(cli, processes):
    results = [process.wait() for process in processes]
    assert sorted(result.code for result in results) == [0] * 4 + [1] * 4, "\n".join(map(str, results))
    servers = [result.json for result in results if result.code == 0]
    assert sorted(server["devices"] for server in servers) == [[0], [1], [2], [3]]
    assert len({server["endpoint"] for server in servers}) == 4
    assert sorted(container.name for container in cli.list_containers()) == sorted(
        server["container"] for server in servers
    )
    for result in (result for result in results if result.code):
        assert all(f"held by container {server['container']}" in result.err for server in servers), str(result)
        assert "--wait" in result.err
    return results


def test_eight_concurrent_serves_on_four_devices_start_four_servers_one_cold(cli):
    cli.publish()
    results = assert_four_succeed_and_four_fail(
        cli, [cli.start(*build_serve_arguments(cli, index)) for index in range(8)]
    )
    assert sum("cold compile cache" in result.err for result in results) == 1


def test_concurrent_users_get_distinct_devices_and_manage_only_their_servers(multi_user_cli):
    multi_user_cli.publish()
    users = [create_user(multi_user_cli, 123456), create_user(multi_user_cli, 123457)]
    for user in users:
        pull_package(multi_user_cli, **user)
    processes = [
        multi_user_cli.start(*build_serve_arguments(multi_user_cli, index // 2), **users[index % 2])
        for index in range(8)
    ]
    results = assert_four_succeed_and_four_fail(multi_user_cli, processes)
    second_user_containers = sorted(result.json["container"] for result in results[1::2] if result.code == 0)
    assert (
        sorted(server["container"] for server in multi_user_cli.run("ps", "--json", **users[1]).json)
        == second_user_containers
    )
    multi_user_cli.run("stop", multi_user_cli.id, **users[0])
    assert sorted(container.name for container in multi_user_cli.list_containers()) == second_user_containers


@pytest.mark.smoke
def test_identical_concurrent_serves_share_one_server(cli):
    cli.publish()
    results = [process.wait() for process in [cli.start("serve", cli.id, "--json") for _ in range(3)]]
    assert [result.code for result in results] == [0] * 3, "\n".join(map(str, results))
    assert {result.json["endpoint"] for result in results} == {cli.get_endpoint()}


def test_busy_devices_are_reported_skipped_and_awaited(cli, base_image):
    host = cli.create_host("quietbox2", interleaved=True)
    cli.publish()
    host.record_device_user(1, pid=70, name="tt-smi")
    host.record_device_user(2, pid=71, name="pytest")
    with run_unmanaged_container(
        cli, base_image, devices=[f"{host.get_path('/dev/tenstorrent/3')}:/dev/chip"]
    ) as unmanaged_container:
        message = cli.run_expecting_failure("serve", cli.id, "--profile", "p150x2").err
        assert "not on whole boards" in message
        assert "device 2: held by process 71 (pytest" in message
        assert f"device 3: held by container {unmanaged_container.name}" in message
        assert "tt-smi" not in message
        assert "process 71" in cli.run_expecting_failure("serve", cli.id, "--device-id", "2").err
        assert cli.list_images() == []
        assert "could not be started" in cli.run_expecting_failure("serve", cli.id, "--wait", "--timeout", "0.1").err
        waiting_process = cli.start("serve", cli.id, "--profile", "p150x2", "--wait")
        waiting_process.wait_for("Wait for chips")
        assert cli.list_containers() == []
    assert waiting_process.wait().code == 0
    assert cli.inspect()["nodes"] == [1, 3]


def test_second_startup_waits_until_the_first_populates_the_shared_cache(cli):
    cli.publish()
    first = cli.run(*build_serve_arguments(cli, "first", "--detach", "--env", "STAND_IN_DELAY=inf")).json
    second = cli.start(*build_serve_arguments(cli, "second"))
    second.wait_for(f"{first['container']} is filling it")
    assert len(cli.list_containers()) == 1
    cli.run("stop", cli.id, "--name", "first")
    assert "cold compile cache" in second.wait().err
    assert cli.inspect()["boots"] == 2


def test_serve_reuses_a_running_server_and_lists_conflicting_settings(cli):
    cli.publish()
    options = ("--device-id", "1,2", "--restart", "--env", "A=1")
    server = cli.run("serve", cli.id, "--json", *options).json
    assert (server["profile"], cli.inspect()["nodes"]) == ("p150x2", [1, 2])
    assert cli.get_container().attrs["HostConfig"]["RestartPolicy"]["Name"] == "unless-stopped"
    for equivalent_options in (options, ()):
        assert cli.run("serve", cli.id, "--json", *equivalent_options).json == server
    conflicting_options = ("--device-id", "0,3", "--env", "A=2", "--port", "9", "--online", "--seed", "1")
    message = cli.run_expecting_failure(
        "serve", cli.id, *conflicting_options, env={"TT_MODEL_API_KEY": "hush-hush"}
    ).err
    for fragment in (server["endpoint"], "--device-id", "--env", "--port", "--online", "server arguments", "API_KEY"):
        assert fragment in message
    assert "hush-hush" not in message

    port = server["endpoint"].rpartition(":")[2]
    assert (
        f"in use by container {server['container']}"
        in cli.run_expecting_failure(*build_serve_arguments(cli, "b", "--port", port)).err
    )
    with socket.create_server(("127.0.0.1", 0)) as listener:
        assert (
            "another program"
            in cli.run_expecting_failure(*build_serve_arguments(cli, "b", "--port", listener.getsockname()[1])).err
        )
    assert (
        f"`tt-model stop {cli.id} --profile p150x2` frees"
        in cli.run_expecting_failure("serve", cli.id, "--name", "b").err
    )
    assert len(cli.list_containers()) == 1


def test_created_container_reserves_its_devices_until_it_is_removed(cli, base_image):
    cli.publish()
    label_values = {"format": "1", "devices": "0", "host-root": str(cli.host.root)}
    labels = {LABEL: cli.name} | {f"{LABEL}.{key}": value for key, value in label_values.items()}
    pull_package(cli)
    reservation = cli.engine.containers.create(base_image, ["http-server"], labels=labels)
    assert cli.run(*build_serve_arguments(cli, "a")).json["devices"] == [1]
    reservation.remove()
    assert cli.run(*build_serve_arguments(cli, "b")).json["devices"] == [0]

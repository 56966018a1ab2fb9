"""An API key persists after a crash, regardless of the options of the next `serve`."""

import httpx2
import pytest
from support.manifests import make_http_server_edit
from support.model_server import AS_VLLM
from support.processes import wait_until
from support.stacks import find_free_port

API_KEY = "open-sesame"
WITH_KEY = {"TT_MODEL_API_KEY": API_KEY}
FAILING_OPTIONS = ("--env", "STAND_IN_CRASH=ValueError: the pool is too small")


def kill_server(cli):
    container = cli.get_container()
    container.kill()
    wait_until(lambda: cli.engine.containers.get(container.id).status == "exited")


def get_status(cli, api_key=None):
    headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
    return httpx2.get(f"{cli.get_endpoint()}/v1/models", headers=headers, trust_env=False).status_code


@pytest.fixture
def crashed_cli(cli):
    """A CLI environment whose server had `API_KEY` and has been killed."""
    cli.publish()
    cli.run("serve", cli.id, "--profile", "p150", env=WITH_KEY)
    kill_server(cli)
    return cli


@pytest.mark.parametrize("options", [("--env", "A=1", "--", "--seed", "7"), ("--profile", "p150x2")], ids=str)
def test_serve_with_other_options_keeps_the_key(crashed_cli, options):
    crashed_cli.run("serve", crashed_cli.id, *options)
    assert [get_status(crashed_cli), get_status(crashed_cli, API_KEY)] == [401, 200]


def test_new_key_replaces_the_saved_key(crashed_cli):
    crashed_cli.run("serve", "--env", "A=1", env={"TT_MODEL_API_KEY": "new-key"})
    assert [get_status(crashed_cli, API_KEY), get_status(crashed_cli, "new-key")] == [401, 200]


def test_stop_discards_the_key(crashed_cli):
    crashed_cli.run("stop")
    crashed_cli.run("serve", "--env", "A=1")
    assert get_status(crashed_cli) == 200


def test_printed_command_passes_the_saved_key_by_name(crashed_cli):
    command = crashed_cli.run("serve", "--print", "--port", find_free_port()).out
    assert "--env VLLM_API_KEY \\" in command
    assert API_KEY not in command


def test_key_of_a_never_ready_server_persists_after_further_failures(cli):
    cli.publish()
    cli.run_expecting_failure("serve", cli.id, *FAILING_OPTIONS, env=WITH_KEY)
    cli.run_expecting_failure("serve", "--port", cli.hub.url.rpartition(":")[2])
    for _ in range(2):
        cli.run_expecting_failure("serve", *FAILING_OPTIONS)
    assert len(cli.list_containers()) == 2
    cli.run("serve")
    assert get_status(cli) == 401
    assert len(cli.list_containers()) == 1


@pytest.mark.smoke
def test_a_custom_server_keeps_its_secrets(cli):
    cli.publish(kind="http-server", edit=make_http_server_edit(health="/health"))
    cli.run("serve", cli.id, "--env", f"APP_KEY={API_KEY}", "--env", "A=1")
    kill_server(cli)
    cli.run("serve", "--port", find_free_port())
    server_env = cli.inspect()["env"]
    assert server_env["APP_KEY"] == API_KEY
    assert "A" not in server_env


def test_benchmark_after_a_crash_keeps_the_key(cli):
    cli.publish(top=AS_VLLM)
    cli.run("serve", cli.id, "--profile", "p150", env=WITH_KEY)
    kill_server(cli)
    cli.run("bench", cli.id, "--isl", "8", "--osl", "2", "--users", "1")
    assert [container.status for container in cli.list_containers()] == ["exited"]
    cli.run("serve")
    assert f"VLLM_API_KEY={API_KEY}" in cli.get_container().attrs["Config"]["Env"]


def test_ps_shows_the_listen_address(cli):
    cli.publish()
    port = find_free_port()
    cli.run("serve", cli.id, "--host", "0.0.0.0", "--port", port, env=WITH_KEY)
    server = cli.get_server_row()
    assert (server["address"], server["endpoint"]) == ("0.0.0.0", f"http://127.0.0.1:{port}")
    assert f"http://0.0.0.0:{port}" in cli.run("ps").out

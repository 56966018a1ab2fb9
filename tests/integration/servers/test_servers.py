import getpass
import json
import re
import time

import pytest
from support.fake_server import RESPONSE_TEXT
from support.processes import wait_until
from support.pulls import get_store_directory


@pytest.mark.smoke
def test_ps_distinguishes_ready_starting_and_exited_servers(cli):
    package = cli.publish()
    ready = cli.run("serve", cli.id, "--profile", "p150x2", "--json").json
    container = cli.get_container()
    assert ready == {
        "address": "127.0.0.1",
        "package": cli.id,
        "profile": "p150x2",
        "name": None,
        "container": container.name,
        "state": "ready",
        "endpoint": cli.get_endpoint(),
        "model": cli.weights.id,
        "devices": [0, 1],
        "started_at": pytest.approx(time.time(), abs=60),
        "restarts": 0,
        "revision": package.commit,
        "reason": None,
        "owner": getpass.getuser(),
        "stack": None,
    }
    cli.run_expecting_failure("serve", "--profile", "p150", "--name", "broken", "--env", "STAND_IN_CRASH=ValueError")
    detached = cli.run("serve", "--profile", "p150", "--name", "slow", "--env", "STAND_IN_DELAY=inf", "--detach")
    assert f"{cli.id} is starting" in detached.out
    wait_until(lambda: [container.status for container in cli.list_containers()] == ["running", "exited", "running"])

    servers = {server["name"]: server for server in cli.run("ps", "--json").json if server["package"] == cli.id}
    assert servers[None] == ready
    assert (servers["broken"]["state"], servers["slow"]["state"]) == ("exited", "starting")
    table = cli.run("ps").out
    assert re.search(
        rf"{cli.id} +p150x2 .*ready +\S+s +0 +{package.commit[:7]} +{ready['endpoint']} +0,1 +{cli.weights.id}\n",
        table,
    )
    assert re.search(rf"{cli.id} +p150 +broken +exited +- .*exit code 1: ValueError\n", table)


def test_ps_logs_curl_and_stop_need_no_index(cli):
    package = cli.publish()
    cli.run("serve", cli.id)
    index = get_store_directory(cli) / "installed.json"
    newer_index = json.loads(index.read_text())
    newer_index[cli.id]["tt_model"]["format"] = 99
    for text, target in ((json.dumps(newer_index), [cli.name]), (None, []), ("{", [package.directory])):
        index.unlink(missing_ok=True)
        if text:
            index.write_text(text)
        assert [server["state"] for server in cli.run("ps", "--json").json if server["package"] == cli.id] == ["ready"]
        assert "Application startup complete" in cli.run("logs", *target).out
    (cli.cwd / cli.name).mkdir()
    (cli.cwd / cli.name / "tt-model.yaml").touch()
    assert "Application startup complete" in cli.run("logs", cli.name).out
    assert RESPONSE_TEXT in cli.run("curl").out
    assert cli.run("stop", env={"XDG_CACHE_HOME": cli.cwd}).out == "Nothing is running.\n"
    assert cli.run("stop").out == f"Stopped {cli.id}\n"
    assert cli.run("stop", cli.id).out == "Nothing is running.\n"
    assert index.read_text() == "{"


def test_curl_sends_no_request_without_a_managed_server(cli):
    for env in ({}, {"DOCKER_HOST": f"unix://{cli.cwd}/none"}):
        result = cli.start("--verbose", "curl", env=env).wait()
        print_result = cli.run("--verbose", "curl", "--print", env=env)
        assert result.code == 1
        assert "--base-url" in result.err
        assert '"model": "MODEL"' in print_result.out
        assert "/v1/models" not in result.err + print_result.err
    assert "/v1/models" in cli.start("--verbose", "curl", "--base-url", cli.hub.url).wait().err

"""Queries change nothing, and hints select exactly one server."""

import re
import shlex

import pytest
from support.processes import wait_until

from ttmodel.events import Reporter
from ttmodel.services import Services
from ttmodel.settings import Settings


def remove_extra_profiles(manifest):
    container = manifest["container"]
    container["serve_profiles"] = [container["serve_profiles"][0] | {"name": "default"}]
    container["default_profile"] = "default"


def find_stop_arguments(result):
    return shlex.split(re.search(r"tt-model (stop .*)", result.out.replace(" \\\n", " "))[1])


@pytest.mark.smoke
def test_a_hint_omits_the_only_profile_unless_it_selects_the_server(cli):
    cli.publish(edit=remove_extra_profiles)
    assert find_stop_arguments(cli.run("serve", cli.id)) == ["stop", cli.id]
    assert find_stop_arguments(cli.run("serve", cli.id, "--name", "b")) == ["stop", cli.id, "--name", "b"]

    stop_arguments = find_stop_arguments(cli.run("serve", cli.id))
    assert stop_arguments == ["stop", cli.id, "--profile", "default"]
    cli.run(*stop_arguments)
    assert cli.get_server_row()["name"] == "b"


def test_queries_do_not_record_readiness_but_curl_does(cli, monkeypatch):
    cli.publish()
    cli.run("serve", cli.id, "--detach")
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    for name, value in cli.env.items():
        monkeypatch.setenv(name, value)
    services = Services(settings=Settings(), reporter=Reporter())
    (server,) = services.server_repository.list_user_servers(package_id=cli.id)
    wait_until(lambda: services.status_reader.get_status(server).state == "ready")
    assert not services.readiness.is_recorded_ready(server)

    cli.run("curl", "Hello")
    assert services.readiness.is_recorded_ready(server)

import sys

import pytest

import ttmodel

PROGRAM = """
import dataclasses, json, pathlib, sys, urllib.request
import ttmodel

package = ttmodel.pull(pathlib.Path(sys.argv[1]), with_weights=True)
server = ttmodel.serve(package.id, profile="p150", name="api", args=["--seed", "7"], env={"NOTE": "hello"})
server_info = json.load(urllib.request.urlopen(server.endpoint + "/inspect"))
try:
    ttmodel.serve(package.id, profile="p15")
except ttmodel.Error as error:
    fix = error.fix
stopped = ttmodel.stop(package.id)
json.dump([dataclasses.asdict(package), dataclasses.asdict(server), server_info, fix, stopped], sys.stdout)
"""


@pytest.mark.smoke
def test_a_program_pulls_serves_and_stops_and_the_calls_print_nothing(cli):
    result = cli.run("-c", PROGRAM, cli.stage().directory, program=sys.executable)
    package, server, server_info, fix, stopped = result.json
    assert result.err == ""
    assert package == {"id": cli.id, "revision": None, "profiles": ["p150", "p150x2", "p150x4"]}
    assert (server["state"], server["name"], server["model"]) == ("ready", "api", cli.weights.id)
    assert (server_info["argv"][-2:], server_info["env"]["NOTE"]) == (["--seed", "7"], "hello")
    assert "p150" in fix
    assert stopped == [server["container"]]
    assert cli.list_containers() == []


def test_every_public_name_exists_and_unknown_names_do_not():
    assert {"pull", "serve", "stop", "Error"} <= {name for name in ttmodel.__all__ if getattr(ttmodel, name)}
    assert not hasattr(ttmodel, "Request")

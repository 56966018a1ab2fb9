import json
import re

import pytest
from support.hub import UNLIMITED, Status

import ttmodel


@pytest.mark.smoke
def test_info_and_profiles_read_only_the_manifest_of_an_uninstalled_package(cli):
    package = cli.publish()
    cli.create_host("p150", 2)
    cli.env["DOCKER_HOST"] = f"unix://{cli.directory}/none"
    assert cli.run("info", cli.id, "--json").json == {
        "id": cli.id,
        "revision": package.commit,
        "installed": False,
        "signatures": [],
        "fitting_profiles": ["p150", "p150x2"],
        "results": [
            {"profile": name, "qualified": False, "qualify": None, "bench": None}
            for name in ("p150", "p150x2", "p150x4")
        ],
        "manifest": package.manifest,
    }
    text = cli.run("info", cli.id, "--arch", "wormhole_b0").out
    assert json.JSONDecoder().raw_decode(text)[0] == package.manifest
    assert "no profile fits wormhole_b0" in text

    profiles = cli.run("profiles", cli.id, "--json").json
    assert [
        (profile["name"], profile["max_num_seqs"], profile["default"], profile["fits"]) for profile in profiles
    ] == [
        ("p150", 8, False, True),
        ("p150x2", 16, False, True),
        ("p150x4", 32, True, False),
    ]
    assert re.search(r"p150x4 \(default\) +p150x4 +4096 +32 +no", cli.run("profiles", cli.id).out)
    assert not any("/image/" in request.path for request in cli.hub.requests)
    assert list(cli.home.iterdir()) == []


def test_version_command_and_flag_print_the_same_version(cli):
    assert cli.run("version").out == cli.run("--version").out == f"tt-model {ttmodel.__version__}\n"
    assert cli.run("version", "--json").json == {"version": ttmodel.__version__}


def test_on_a_terminal_info_is_a_summary_with_sizes(cli, run_in_terminal, capture_screen):
    def edit_manifest(manifest):
        manifest["container"]["card"] = {"description": "A tiny model.\n\nIts long story."}
        side_file = {"path": "/opt/table.bin", "digest": f"sha256:{'1' * 64}", "size": 3_000_000}
        manifest["extensions"] = {"version": 1, "side_files": [side_file]}

    package = cli.publish(edit=edit_manifest)
    cli.create_host("p150", 2)
    output = capture_screen("info", cli.id)
    for expected in (
        r"Description +A tiny model\.\n",
        r"Image +[\d.]+ MB",
        rf"Weights +500 kB, {cli.weights.id} at {cli.weights.pin[:12]}",
        r"Side files +3\.0 MB, 1 file",
        r"p150x2 .* yes\np150x4 \(default\) .* no\n",
        "is not installed",
    ):
        assert re.search(expected, output), expected
    assert "schema_version" not in output
    assert "long story" not in output
    assert list(cli.home.iterdir()) == []
    assert json.loads(run_in_terminal("info", cli.id, "--manifest")) == package.manifest
    assert cli.run_expecting_failure("info", cli.id, "--manifest", "--json").code == 2


def test_size_is_unknown_if_its_lookup_fails(cli, capture_screen):
    cli.publish()
    cli.weights.repo.private = True
    cli.hub.inject_fault("image/index.json", Status(403), times=UNLIMITED)
    assert re.search(r"Image +size unknown\nWeights +size unknown", capture_screen("info", cli.id))

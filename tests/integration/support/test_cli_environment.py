import json
import signal
import sys
from pathlib import Path

import jsonschema
import pytest
from support.cli_environment import CliEnvironment
from support.manifests import MANIFEST, RUNTIMES

SCHEMA = Path(__file__).parents[3] / "schemas" / "manifest.schema.json"


def test_published_manifests_match_the_schema(cli):
    validator = jsonschema.Draft202012Validator(json.loads(SCHEMA.read_text()))
    for kind in RUNTIMES:
        published = cli.publish(kind=kind).repo.list_files()[MANIFEST].file.read_text()
        assert [error.message for error in validator.iter_errors(json.loads(published))] == []


def test_a_new_version_changes_only_the_top_layer(cli):
    old = cli.publish()
    new = cli.publish(version=2)
    assert old.image.layers[:-1] == new.image.layers[:-1]
    assert old.image.layers[-1] != new.image.layers[-1]
    assert new.repo.resolve("main") == new.commit != old.commit


def test_commands_use_the_hub_and_home_of_the_environment(cli):
    script = "import sys, huggingface_hub as hf; hf.snapshot_download(sys.argv[1], revision=sys.argv[2])"
    cli.run("-c", script, cli.weights.id, cli.weights.pin, program=sys.executable)
    assert {path: (cli.snapshot / path).read_bytes() for path in cli.weights.files} == cli.weights.files


def test_a_traceback_is_not_an_expected_failure(cli):
    assert cli.run_expecting_failure("-c", "exit('no')", program=sys.executable).err == "no\n"
    with pytest.raises(AssertionError, match="ZeroDivisionError"):
        cli.run_expecting_failure("-c", "1 / 0", program=sys.executable)


def test_a_started_command_can_be_watched_and_interrupted(cli):
    process = cli.start("-uc", "import time; print('up'); time.sleep(60)", program=sys.executable)
    process.wait_for("up")
    assert process.interrupt().code == -signal.SIGINT


def test_close_removes_only_the_resources_of_its_environment(cli, engine_variables):
    other = CliEnvironment(cli.directory / "other", cli.engine, engine_variables)
    for environment in (cli, other):
        image = environment.stage(shape="classic").image
        image.load(environment.engine)
        environment.engine.containers.create(image.tag, "vllm")
    other.close()
    assert (len(other.list_containers()), len(other.list_images())) == (0, 0)
    assert (len(cli.list_containers()), len(cli.list_images())) == (1, 1)

"""--verbose shows log records in every display, and the displays separate the steps of different packages."""

import json
import sys

import pytest

SETUP_SCRIPT = """
import logging
from ttmodel.cli.app import run_app
from ttmodel.cli.session import open_client
from ttmodel.events import StepEvent
log = logging.getLogger("ttmodel.example")
try:
    run_app(["--verbose", "version"])
except SystemExit:
    pass
"""
SECRETS_SCRIPT = """
log.debug("GET %s 200", "https://me:secret@127.0.0.1/file?Signature=secret&a='secret'")
with open_client():
    log.debug("No answer from url: /file?token=secret (Bearer secret)")
log.debug("oci://127.0.0.1:5000/org/name@sha256:1", exc_info=OSError("http://127.0.0.1/x?secret"))
"""
TWO_PACKAGES_SCRIPT = """
with open_client() as client:
    emit = client.services.reporter.emit
    emit(StepEvent("image", "start", "Pull first", package="org/first"))
    emit(StepEvent("image", "start", "Pull second", package="org/second"))
    emit(StepEvent("image", "done", "Pulled second", package="org/second"))
    log.debug("meanwhile")
    emit(StepEvent("image", "fail", "Lost first", package="org/first"))
"""


def parse_events(text):
    return [json.loads(line) for line in text.splitlines()]


@pytest.mark.smoke
def test_an_ignored_error_and_a_traceback_are_shown_only_with_verbose(cli):
    cli.env["HF_HUB_DOWNLOAD_TIMEOUT"] = "soon"
    assert "debug:" not in cli.run_expecting_failure("info", cli.id).err
    output = cli.start("--verbose", "info", cli.id).wait().err
    assert "debug: Ignored ValueError" in output
    assert "Traceback" in output


def test_a_command_without_a_session_logs_and_its_stderr_stays_json(cli):
    result = cli.start("--verbose", "validate", "none.yaml", env={"TT_MODEL_PROGRESS": "ndjson"}).wait()
    *_, log, error = parse_events(result.err)
    assert (log["event"], log["package"], error["event"], error["package"]) == ("log", None, "error", None)
    assert "Traceback" in log["text"]


@pytest.mark.parametrize("progress", ["", "ndjson"])
def test_no_record_shows_a_password_a_query_or_a_token(cli, progress):
    output = cli.run(
        "-c", SETUP_SCRIPT + SECRETS_SCRIPT, program=sys.executable, env={"TT_MODEL_PROGRESS": progress}
    ).err
    assert "secret" not in output
    for fragment in ("GET https://127.0.0.1/file 200", "url: /file (", "org/name@sha256:1", "http://127.0.0.1/x"):
        assert fragment in output


def test_verbose_continues_if_stderr_is_a_closed_pipe(cli):
    closed_pipe = "import os\nreader, writer = os.pipe()\nos.close(reader)\nos.dup2(writer, 2)\n"
    script = f"{SETUP_SCRIPT}{closed_pipe}log.debug('lost')\nprint('continued', flush=True)\nos._exit(0)"
    assert cli.run("-c", script, program=sys.executable).out.endswith("continued\n")


def test_the_steps_of_two_packages_do_not_overwrite_each_other(cli, run_in_terminal):
    json_output = cli.run(
        "-c", SETUP_SCRIPT + TWO_PACKAGES_SCRIPT, program=sys.executable, env={"TT_MODEL_PROGRESS": "ndjson"}
    ).err
    assert [(event["package"], event["state"]) for event in parse_events(json_output) if event["event"] == "step"] == [
        ("org/first", "start"),
        ("org/first", "fail"),
        ("org/second", "start"),
        ("org/second", "done"),
    ]
    plain_output = cli.run("-c", SETUP_SCRIPT + TWO_PACKAGES_SCRIPT, program=sys.executable).err
    assert "✓ Pulled second  0." in plain_output
    assert "✗ Lost first  0." in plain_output
    terminal_output = run_in_terminal("-c", SETUP_SCRIPT + TWO_PACKAGES_SCRIPT, program=[sys.executable])
    assert "\x1b[2Kdebug: meanwhile\n" in terminal_output, "the record must erase the open steps first"


def test_verbose_shows_the_requests_of_a_push_and_a_pull_without_their_secrets(cli):
    token = cli.env["HF_TOKEN"] = cli.hub.create_token()
    staged = cli.stage(layers=[{"/large": bytes(range(256)) * 9000}])
    push_output = cli.run("--verbose", "push", staged.directory, env={"HF_HUB_DISABLE_XET": "1"}).err
    output = push_output + cli.run("--verbose", "pull", cli.id, "--with-weights").err
    assert any(request.path.endswith("/commit/main") for request in cli.hub.requests)
    assert [request.path for request in cli.hub.requests if f"{request.path} " not in output] == []
    assert token not in output
    assert "signature=" not in output


def test_every_step_of_a_package_names_it(cli):
    cli.publish()
    cli.env |= {"TT_MODEL_PROGRESS": "ndjson", "HF_TOKEN": cli.hub.create_token(), "HF_HUB_DISABLE_XET": "1"}
    mirror_command = ["push", cli.id, "--repo", f"{cli.id}-mirror"]
    for command in (
        ["serve", cli.id],
        ["stop"],
        ["verify"],
        ["save", "-o", "it.tar"],
        ["load", "it.tar"],
        mirror_command,
    ):
        events = [json.loads(line) for line in cli.run(*command).err.splitlines()]
        assert {event["package"] for event in events if event["event"] == "step"} == {cli.id}, command

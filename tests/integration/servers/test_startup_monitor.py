import json
import re
import shutil
import sys
from pathlib import Path

import pytest
from support.manifests import make_profile
from support.pulls import get_store_directory, pull_package

FATAL_LINE_HINTS = {
    "Waiting for lock 'CHIP_IN_USE_0_PCIe'": "tt-model doctor",
    "RuntimeError: Worker 0 device init failed": "tt-smi -r",
    "TT_THROW: Out of Memory: Not enough space to allocate 5 B\nEngineCore failed to start.": "--max-model-len",
}


def build_script_options(**script):
    return [argument for name, value in script.items() for argument in ("--env", f"STAND_IN_{name}={value}")]


def test_fatal_log_line_stops_the_container_gracefully_and_keeps_it(cli):
    cli.publish()
    for line, hint in FATAL_LINE_HINTS.items():
        message = cli.run_expecting_failure("serve", cli.id, *build_script_options(HANG=line)).err
        assert line.splitlines()[0] in message
        assert hint in message
        (container,) = cli.list_containers()
        assert (container.status, container.logs().endswith(b"Devices closed\n")) == ("exited", True)
    assert line in cli.run("logs").out


def test_startup_crash_does_not_cause_a_restart_loop(cli):
    cli.publish()
    assert (
        "ValueError: bad"
        in cli.run_expecting_failure("serve", cli.id, "--restart", *build_script_options(CRASH="ValueError: bad")).err
    )
    assert [container.status for container in cli.list_containers()] == ["exited"]


@pytest.mark.smoke
def test_timeout_names_the_phase_and_a_later_serve_attaches(cli):
    cli.publish()
    assert "positive number" in cli.run_expecting_failure("serve", cli.id, env={"TT_MODEL_READY_TIMEOUT": "-1"}).err
    message = cli.run_expecting_failure("serve", cli.id, "--timeout", "0.2", *build_script_options(DELAY="inf")).err
    assert "its phase is" in message
    container_id = cli.get_container().id
    second_message = cli.run_expecting_failure("serve", cli.id, env={"TT_MODEL_READY_TIMEOUT": "0.2"}).err
    assert "is already starting" in second_message
    assert cli.get_container().id == container_id


def test_remaining_time_is_estimated_from_the_last_startup_with_that_cache_state(cli):
    cli.publish()
    assert " left" not in cli.run("serve", cli.id).err
    cli.get_container().remove(force=True)
    (record,) = get_store_directory(cli).glob("_boots/*")
    assert set(json.loads(record.read_text())) == {"format", "cold", "cold_of"}
    record.write_text(json.dumps({"format": 1, "cold": 7200, "warm": 630}))
    warm_output = cli.run("serve", cli.id).err
    assert "warm compile cache; the last warm startup here took 10" in warm_output
    assert " left)" in warm_output
    assert json.loads(record.read_text())["cold"] == 7200


def test_heartbeat_reports_only_an_idle_server_as_stalled(cli):
    cli.publish()
    pull_package(cli)
    idle = cli.start("serve", cli.id, "--profile", "p150", *build_script_options(DELAY="inf"))
    growing = cli.start("serve", cli.id, "--profile", "p150x2", *build_script_options(DELAY="inf", BUSY="cache"))
    idle.wait_for("it may have stalled", timeout=90)
    growing.wait_for("cache grew by", timeout=90)
    assert "stalled" not in growing.err
    assert (idle.running, growing.running) == (True, True)


def test_cold_startup_warns_of_insufficient_disk_space(cli):
    cli.publish()
    assert "disk space" not in cli.run("serve", cli.id, "--profile", "p150").err
    (counter_file,) = get_store_directory(cli).glob("_caches/*/cache/boots")
    with counter_file.with_name("sparse").open("wb") as tensors:
        tensors.truncate(2 * shutil.disk_usage(cli.home).total)
    assert "This cold startup may write" in cli.run("serve", cli.id, "--profile", "p150x2", "--detach").err


def test_secret_is_redacted_even_if_the_ready_line_contains_it(cli):
    cli.publish(env={"STAND_IN_PRINT": "the key is hush-hush"})
    secrets = {"TT_MODEL_API_KEY": "hush-hush", "MODE": "complete"}
    served = cli.run("serve", cli.id, "--follow", "--env", "MODE", env=secrets)
    assert "the key is [hidden]" in served.err
    attrs = cli.get_container().attrs
    assert "hush-hush" not in f"{served} {cli.run('logs')} {attrs['Args']} {attrs['Config']['Labels']}"
    assert "HTTP header" in cli.run_expecting_failure("serve", cli.id, env={"TT_MODEL_API_KEY": "hush\n"}).err


def test_first_startup_of_a_profile_is_timed_as_cold_despite_a_shared_cache(cli):
    duplicate_profile = make_profile("twin", hardware="p150", mesh_device="P150")
    cli.publish(edit=lambda manifest: manifest["container"]["serve_profiles"].append(duplicate_profile))
    outputs = []
    for name in ("p150", "twin", "twin"):
        outputs.append(cli.run("serve", cli.id, "--profile", name).err)
        cli.run("stop")
    assert "warm only from other profiles" in outputs[1]
    assert "warm compile cache" in outputs[2]
    assert "the last" not in outputs[2]


def test_the_events_of_serve_and_stop_name_their_package(cli):
    cli.publish()
    pull_package(cli)
    program = f"""
from ttmodel.client import Client
client = Client(on_event=lambda event: print(getattr(event, "key", "-"), event.package))
client.serve({cli.id!r})
client.stop()
"""
    keys, packages = zip(*map(str.split, cli.run("-c", program, program=sys.executable).out.splitlines()), strict=True)
    assert {"container", "load", "stop"} <= set(keys)
    assert set(packages) == {cli.id}


def test_commands_import_only_the_http_clients_that_they_need(cli):
    cli.publish()
    cli.run("serve", cli.id)
    cli.run("stop", cli.id)
    script = str(Path(sys.executable).with_name("tt-model"))

    def capture_import_log(*command):
        return cli.run("-X", "importtime", script, *command, program=sys.executable).err

    before_start, after_start = capture_import_log("serve", cli.id).split(f"Start {cli.id}", 1)
    assert "httpx2" not in before_start
    assert "httpx2" in after_start
    assert "aiohttp" not in before_start + after_start + capture_import_log("ps")
    assert not re.search("httpx2|aiohttp", capture_import_log("list"))


def test_crash_cause_is_detected_even_if_a_progress_line_follows_it(cli):
    cli.publish()
    message = cli.run_expecting_failure(
        "serve", cli.id, *build_script_options(CRASH=r"ValueError: bad\nINFO Starting vLLM API server")
    ).err
    assert "failed to start: ValueError: bad" in message

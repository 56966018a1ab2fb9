import json
import shutil
import time

import pytest
from support.hosts import make_hardware_edit
from support.images import write_image
from support.manifests import LABEL, MANIFEST

IGNORE_SIGTERM_OPTIONS = ("--env", "STAND_IN_SIGTERM=ignore")


def kill_server(cli, *args):
    return cli.run("stop", cli.id, "--timeout", "0", "--json", *args)


@pytest.mark.smoke
def test_kill_resets_only_the_affected_board(cli):
    cli.create_host("quietbox2", interleaved=True)
    cli.publish()
    cli.run("serve", cli.id, "--device-id", "1", *IGNORE_SIGTERM_OPTIONS)
    start_time = time.time()
    (stopped,) = kill_server(cli).json
    assert (stopped["killed"], stopped["reset"]) == (True, [1, 3])
    events = cli.engine.events(since=start_time, until=time.time(), filters={"event": "start"}, decode=True)
    started_containers = [event["Actor"]["Attributes"] for event in events]
    (reset,) = (attributes for attributes in started_containers if cli.name in attributes["name"])
    assert reset["org.tenstorrent.tt-model.devices"] == "1,3"
    assert cli.list_containers() == []


def test_board_in_use_by_another_process_is_not_reset(cli):
    host = cli.create_host("quietbox2")
    cli.publish()
    cli.run("serve", cli.id, "--device-id", "1,2", *IGNORE_SIGTERM_OPTIONS)
    host.record_device_user(0, pid=71)
    host.record_device_user(3, pid=72, name="tt-smi")
    result = kill_server(cli)
    assert result.json[0]["reset"] == [2, 3]
    assert "Devices 0, 1 are not reset, because process 71" in result.err


def test_galaxy_is_not_reset_while_another_process_uses_a_device(cli):
    host = cli.create_host("galaxy")
    cli.publish(edit=make_hardware_edit("wormhole_b0", "n150"))
    host.record_device_user(17)
    cli.run("serve", cli.id, *IGNORE_SIGTERM_OPTIONS)
    result = kill_server(cli)
    assert result.json[0]["reset"] == []
    assert "holds device 17" in result.err


def test_shared_board_is_reset_after_both_servers_stop(cli):
    cli.create_host("p300")
    cli.publish()
    for name in ("crashed", "sibling"):
        cli.run("serve", cli.id, "--profile", "p150", "--name", name)
    cli.list_containers()[0].kill()
    stopped = cli.run("stop", "--json").json
    assert [(stop_result["killed"], stop_result["reset"]) for stop_result in stopped] == [(True, [0, 1]), (False, [])]


def test_failed_reset_suggests_the_manual_command(cli):
    cli.publish(layers=[{"/usr/local/bin/tt-smi": "not a program"}])
    cli.run("serve", cli.id, *IGNORE_SIGTERM_OPTIONS)
    result = kill_server(cli)
    assert (result.json[0]["reset"], cli.list_containers()) == ([], [])
    assert "Run `tt-smi -r`" in result.err


def test_image_label_neither_reserves_nor_resets_devices(cli):
    staged = cli.stage(kind="vllm")
    shutil.rmtree(staged.directory / "image")
    image = write_image(staged.directory / "image", cli.name, labels={f"{LABEL}.devices": "0,1,2,3"})
    staged.manifest["container"]["image"] |= {"tag": image.tag, "digest": image.digest}
    (staged.directory / MANIFEST).write_text(json.dumps(staged.manifest))
    assert cli.run("serve", staged.directory, *IGNORE_SIGTERM_OPTIONS, "--json").json["devices"] == []
    assert [(stop_result["killed"], stop_result["reset"]) for stop_result in kill_server(cli).json] == [(True, [])]

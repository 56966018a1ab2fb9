"""The exported unit of a stack, under a real systemd."""

import json

from support.processes import wait_until
from support.service_manager import run_service_manager
from support.stacks import Stack


def test_the_stack_starts_at_boot_outlives_its_main_process_and_stops_with_the_unit(cli, tmp_path):
    cli.publish()
    stack = Stack(cli, "100% a $tack").write(chat={})
    unit = cli.run("export", "systemd", "-f", stack.file).out
    engine_socket = cli.env["DOCKER_HOST"].removeprefix("unix://")
    with run_service_manager(tmp_path / "systemd", {"stack.service": unit}, engine_socket) as systemd:

        def get_unit_property(name):
            return systemd.run_systemctl("show", "--value", f"--property={name}", "stack")

        wait_until(lambda: stack.is_responding("chat") and stack.lock.exists(), timeout=90)
        replicas = stack.list_replicas()
        (state_file,) = cli.home.glob(".cache/tt-model/_machines/*/stacks/*/state.json")
        with stack.generate_traffic("chat") as statuses:
            first_command = json.loads(state_file.read_text())["command"]
            systemd.run_systemctl("kill", "--kill-whom=main", "--signal=KILL", "stack")
            wait_until(lambda: json.loads(state_file.read_text())["command"] != first_command, timeout=60)
        assert set(statuses) == {200}
        assert stack.list_replicas() == replicas

        systemd.run_systemctl("stop", "stack")
        assert (get_unit_property("Result"), get_unit_property("ExecMainStatus")) == ("success", "130")
        assert cli.list_containers() == []
        assert not stack.is_listening()

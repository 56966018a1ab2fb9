"""The overhead of a stack's gateway, and the time of an `up` that changes nothing."""

from pathlib import Path

from support.layers import make_standard_library_layer
from support.stacks import Stack

from benchmarks.gateway_load import measure_gateway
from benchmarks.measure import PROGRAM, create_cli, make_ratio_row, measure_command, run_interleaved

TTFT_SECONDS = 0.02
TPOT_SECONDS = 0.02


def measure_stack(rounds):
    with create_cli() as cli:
        library_layer = make_standard_library_layer(cli.directory / "library")
        server_layer = {"/opt/timed_server.py": Path(__file__).with_name("timed_server.py").read_text()}
        cli.publish(kind="http-server", layers=[library_layer, server_layer], edit=_use_timed_server)
        stack = Stack(cli).write(timed={"profile": None})
        stack.run_up()
        try:
            yield from measure_gateway(cli.get_endpoint(), stack.url, "timed", stack.gateway_pid, rounds)
            pairs = run_interleaved(
                3 * rounds,
                lambda: measure_command(cli, PROGRAM, "up", "-f", stack.file).seconds,
                lambda: measure_command(cli, PROGRAM, "ps").seconds,
            )
            yield make_ratio_row("An `up` with nothing to do, against `ps`", pairs, 2, "{:.2f} s")
        finally:
            cli.run("down", stack.name)


def _use_timed_server(manifest):
    command = ["python3", "/opt/timed_server.py", str(TTFT_SECONDS), str(TPOT_SECONDS), "{port}"]
    manifest["container"]["runtime"] |= {"command": command, "ready_line": "listening"}

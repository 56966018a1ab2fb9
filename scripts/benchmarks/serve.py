"""The overhead of `serve` over the startup of the server."""

import http.client
import os
import re
import subprocess
import time
from contextlib import closing, suppress
from datetime import datetime

from support.distribution import switch_home

from benchmarks.measure import (
    MB,
    PROGRAM,
    ResultRow,
    compute_median_difference,
    create_cli,
    format_medians,
    make_ratio_row,
    measure_command,
    run_interleaved,
)

READY_TIMEOUT_SECONDS = 60


def measure_serve(rounds):
    with create_cli() as cli:
        cli.publish(env={"STAND_IN_DELAY": 1})
        cli.run("pull", cli.id, "--with-weights")
        docker_command = cli.run("serve", cli.id, "--print").out
        _, *pairs = run_interleaved(
            3 * rounds + 1, lambda: _run_serve(cli).seconds, lambda: _measure_docker_run(cli, docker_command)
        )
        case = "Ready, later than `docker run -d` and a poll"
        yield ResultRow(case, format_medians(pairs, "{:.2f} s"), compute_median_difference(pairs), 0.7, " s")

        delays = [_measure_failure_delay(cli) for _ in range(3 * rounds)]
        yield ResultRow("A failed startup is reported after", f"the slowest of {len(delays)}", max(delays), 1, " s")

        small_log_mb = _measure_follow_memory(cli, MB) / MB
        large_log_mb = _measure_follow_memory(cli, 1000 * MB) / MB
        case = "Peak memory following a 1 GB log, against 1 MB"
        yield make_ratio_row(case, [(large_log_mb, small_log_mb)], 1.1, "{:.0f} MB")


def measure_start_seconds(cli, home, target, *options):
    """Return the seconds that `serve` takes for `target` in `home`, and stop the server."""
    switch_home(cli, home)
    seconds = measure_command(cli, PROGRAM, "serve", target, *options).seconds
    cli.run("stop", target)
    return seconds


def _run_serve(cli, *arguments, **options):
    _remove_containers(cli)
    return measure_command(cli, PROGRAM, "serve", cli.id, *arguments, **options)


def _measure_docker_run(cli, docker_command):
    _remove_containers(cli)
    port = int(re.search(r"--publish \S+:(\d+)", docker_command)[1])
    detached_command = docker_command.replace(" run", " run -d", 1)
    os.sync()
    start_time = time.monotonic()
    subprocess.run(["sh", "-c", detached_command], env=cli.env, check=True, stdout=subprocess.DEVNULL)
    while time.monotonic() - start_time < READY_TIMEOUT_SECONDS:
        with (
            suppress(OSError, http.client.HTTPException),
            closing(http.client.HTTPConnection("127.0.0.1", port, timeout=1)) as connection,
        ):
            connection.request("GET", "/health")
            connection.getresponse()
            return time.monotonic() - start_time
        time.sleep(0.01)
    raise TimeoutError(f"the container of `docker run` did not respond within {READY_TIMEOUT_SECONDS} s")


def _measure_failure_delay(cli):
    """Return the seconds from the exit of a crashing server to the exit of `serve`."""
    usage = _run_serve(cli, "--env=STAND_IN_CRASH=ValueError: on purpose", expected_code=1)
    (container,) = cli.list_containers()
    return usage.exit_time - datetime.fromisoformat(container.attrs["State"]["FinishedAt"]).timestamp()


def _measure_follow_memory(cli, log_size):
    return _run_serve(cli, "--follow", f"--env=STAND_IN_FLOOD={log_size}", discard_stderr=True).peak_memory_bytes


def _remove_containers(cli):
    for container in cli.list_containers():
        container.remove(force=True)

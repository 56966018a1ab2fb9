"""The CPU time of short commands, against `ramalama --help`."""

import subprocess
import sys
from functools import partial

from benchmarks.measure import PROGRAM, create_cli, make_ratio_row, measure_command, run_interleaved


def measure_startup(rounds):
    with create_cli() as cli:
        baseline_venv = cli.directory / "ramalama"
        subprocess.run([sys.executable, "-m", "venv", baseline_venv], check=True)
        subprocess.run([baseline_venv / "bin/pip", "install", "-qq", "ramalama"], check=True)
        cli.publish()
        cli.run("pull", cli.id, "--with-weights")
        for argument, limit in (("--version", 0.6), ("list", 1.2)):
            _, *pairs = run_interleaved(
                3 * rounds + 1,
                partial(_measure_cpu_ms, cli, PROGRAM, argument),
                partial(_measure_cpu_ms, cli, baseline_venv / "bin/ramalama", "--help"),
            )
            case = f"CPU time of `tt-model {argument}`, against `ramalama --help`"
            yield make_ratio_row(case, pairs, limit, "{:.0f} ms")


def _measure_cpu_ms(cli, *argv):
    return 1000 * measure_command(cli, *argv).cpu_seconds

"""Measures commands in an isolated environment, and compares the results."""

import json
import os
import subprocess
import sys
import tempfile
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from statistics import median

import docker
from support.cli_environment import CLI_PATH, CliEnvironment
from support.engine import get_engine_env

MB = 1_000_000
PROGRAM = Path(os.environ.get("TT_MODEL_BIN") or CLI_PATH).absolute()
"""The tt-model that is measured. TT_MODEL_BIN selects another installation, such as the last release."""

# A child's peak memory starts at its parent's, so the command is started by this small intermediate process.
MEASUREMENT_SCRIPT = """
import json, resource, subprocess, sys, time
start_time = time.monotonic()
exit_code = subprocess.call(sys.argv[1:], stdout=subprocess.DEVNULL)
seconds = time.monotonic() - start_time
usage = resource.getrusage(resource.RUSAGE_CHILDREN)
print(json.dumps([exit_code, seconds, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024, time.time()]))
"""


@dataclass(frozen=True)
class ResourceUsage:
    """The time and memory that one command used."""

    seconds: float
    cpu_seconds: float
    peak_memory_bytes: int
    exit_time: float
    """A Unix timestamp."""


@dataclass(frozen=True)
class ResultRow:
    """One row of the table. The target is met if `value` does not exceed `limit`."""

    case: str
    details: str
    value: float
    limit: float
    unit: str = ""

    @property
    def is_within_limit(self):
        return self.value <= self.limit

    def __str__(self):
        status = "met" if self.is_within_limit else "**missed**"
        return f"| {self.case} | {self.details} | {self.value:.3g}{self.unit} | {self.limit:g}{self.unit} | {status} |"


@contextmanager
def create_cli(base_class=CliEnvironment):
    """Yield a temporary `base_class` environment in which the setup commands also run `PROGRAM`."""

    class BenchmarkEnvironment(base_class):
        def start(self, *arguments, program=PROGRAM, **options):
            return super().start(*arguments, program=program, **options)

    env = get_engine_env()
    with (
        tempfile.TemporaryDirectory() as directory,
        closing(BenchmarkEnvironment(Path(directory), docker.from_env(environment=env), env)) as cli,
    ):
        yield cli


def measure_command(cli, *argv, expected_code=0, discard_stderr=False):
    """Run `argv` in the environment `cli`, and return its `ResourceUsage`. Exits unless it returns `expected_code`."""
    os.sync()  # The write-back of a previous run must not be counted in this one.
    stderr = subprocess.DEVNULL if discard_stderr else subprocess.PIPE
    command = [sys.executable, "-S", "-c", MEASUREMENT_SCRIPT, *map(str, argv)]
    result = subprocess.run(command, env=cli.env, cwd=cli.cwd, stdout=subprocess.PIPE, stderr=stderr, check=True)
    exit_code, *values = json.loads(result.stdout)
    if exit_code != expected_code:
        sys.exit(f"{argv} exited {exit_code}:\n{(result.stderr or b'').decode()}")
    return ResourceUsage(*values)


def read_output(*argv):
    """Run `argv` in the caller's environment, and return its stdout. Exits if it fails."""
    result = subprocess.run(list(map(str, argv)), capture_output=True, text=True)
    if result.returncode:
        sys.exit(f"{argv} exited {result.returncode}:\n{result.stderr}")
    return result.stdout


def run_interleaved(rounds, run_subject, run_baseline):
    """Return a (subject, baseline) pair of results for each round. The order alternates, to cancel out drift."""
    pairs = []
    for index in range(rounds):
        if index % 2:
            subject = run_subject()
            baseline = run_baseline()
        else:
            baseline = run_baseline()
            subject = run_subject()
        pairs.append((subject, baseline))
    return pairs


def format_medians(pairs, template):
    """Return the median of the subject and that of the baseline, each formatted with `template`."""
    return " against ".join(template.format(median(column)) for column in zip(*pairs, strict=True))


def compute_median_difference(pairs):
    return median(subject - baseline for subject, baseline in pairs)


def compute_median_ratio(pairs):
    return median(subject / baseline for subject, baseline in pairs)


def make_ratio_row(case, pairs, limit, template="{:.1f} s"):
    return ResultRow(case, format_medians(pairs, template), compute_median_ratio(pairs), limit)

"""The accuracy of `tt-model bench`, against a server with known timing and against `vllm bench serve`."""

import json
import os
import random
import subprocess
import sys
from functools import partial
from pathlib import Path
from statistics import median
from typing import NamedTuple

from support.starter import STARTER

from benchmarks.measure import PROGRAM, ResultRow, read_output, run_interleaved


class Shape(NamedTuple):
    """The input length, output length, concurrency and request count of one run."""

    isl: int
    osl: int
    user_count: int
    request_count: int


STREAM_COUNT = 256
TIMINGS = ((400, 20), (200, 50))
"""TTFT and TPOT in ms."""
TIMED_SHAPE = Shape(128, 64, STREAM_COUNT, 4 * STREAM_COUNT)
STARTER_SHAPES = (Shape(64, 16, 1, 4), Shape(64, 16, 4, 8))
VLLM_KEYS = {"ttft_ms": "mean_ttft_ms", "tpot_ms": "mean_tpot_ms", "output_tok_s": "output_throughput"}
LABELS = {"ttft_ms": "TTFT (ms)", "tpot_ms": "TPOT (ms)", "output_tok_s": "Out (tok/s)"}


def compare_with_timed_server(rounds):
    """Yield the errors of TTFT and TPOT. The client and the server are pinned to different cores."""
    client_core, server_core, *_ = map(str, sorted(os.sched_getaffinity(0)))
    for ttft, tpot in TIMINGS:
        program = [sys.executable, Path(__file__).with_name("timed_server.py"), str(ttft / 1000), str(tpot / 1000)]
        with subprocess.Popen(["taskset", "-c", server_core, *program], stdout=subprocess.PIPE) as server:
            try:
                url = f"127.0.0.1:{int(server.stdout.readline())}"
                command = ("taskset", "-c", client_core, PROGRAM, "bench", "--base-url", url)
                rows = [_run_bench(command, TIMED_SHAPE) for _ in range(rounds)]
            finally:
                server.kill()
        for key, expected in (("ttft_ms", ttft), ("tpot_ms", tpot)):
            deviation, worst = max((abs(row[key] - expected), row[key]) for row in rows)
            case = f"{LABELS[key]} at {STREAM_COUNT} streams, {ttft} ms then {tpot} ms a token"
            yield ResultRow(case, f"{worst:.2f}, the worst of {rounds}", 100 * deviation / expected, 3, "%")


def compare_with_vllm(rounds):
    """Yield the differences from vLLM's client, which runs in the server's container.

    This serves the starter from the user's store, and builds it if necessary.
    """
    selector = (STARTER, "--name", "benchmark")
    server = json.loads(read_output(PROGRAM, "serve", *selector, "--json"))
    try:
        for shape in STARTER_SHAPES:
            run_bench = partial(_run_bench, (PROGRAM, "bench", *selector), shape)
            pairs = run_interleaved(rounds, run_bench, partial(_run_vllm_bench, server, shape))
            for key, vllm_key in VLLM_KEYS.items():
                actual = median(row[key] for row, _ in pairs)
                expected = median(vllm_result[vllm_key] for _, vllm_result in pairs)
                case = f"{LABELS[key]} at ISL {shape.isl}, OSL {shape.osl}, users {shape.user_count}"
                yield ResultRow(case, f"{actual:.1f} against {expected:.1f}", abs(actual / expected - 1) * 100, 10, "%")
    finally:
        read_output(PROGRAM, "stop", *selector)


def _run_bench(command, shape):
    options = ["--isl", shape.isl, "--osl", shape.osl, "--users", shape.user_count, "--requests", shape.request_count]
    (row,) = json.loads(read_output(*command, *options, "--json"))["rows"]
    assert not row["faults"], row
    return row


def _run_vllm_bench(server, shape):
    docker_exec = ("docker", "exec", server["container"])
    result_path = "/tmp/result.json"
    seed = random.getrandbits(31)  # With the default seed, a second run would hit the prefix cache.
    read_output(
        *(*docker_exec, "vllm", "bench", "serve", "--base-url", server["endpoint"], "--model", server["model"]),
        *("--dataset-name", "random", "--random-input-len", shape.isl, "--random-output-len", shape.osl),
        *("--max-concurrency", shape.user_count, "--num-prompts", shape.request_count),
        *("--ignore-eos", "--temperature", 0, "--seed", seed, "--save-result", "--result-filename", result_path),
    )
    result = json.loads(read_output(*docker_exec, "cat", result_path))
    assert result["completed"] == shape.request_count, result
    return result

"""Runs the selected groups, prints a Markdown table, and exits with 1 if a result exceeds its limit."""

import argparse
import sys

from benchmarks import bench, demo, fleet, loop, move, pull, remove, serve, stack, startup, throughput

GROUPS = {
    "pull": pull.measure_pull_times,
    "throughput": throughput.measure_throughput,
    "memory": pull.measure_peak_memory,
    "startup": startup.measure_startup,
    "serve": serve.measure_serve,
    "loop": loop.measure_edit_loop,
    "stack": stack.measure_stack,
    "timing": bench.compare_with_timed_server,
    "vllm": bench.compare_with_vllm,
    "move": move.measure_archives,
    "shipped-cache": move.measure_imported_cache,
    "signatures": fleet.measure_signatures,
    "registry": fleet.measure_registry_weights,
    "published-cache": fleet.measure_published_cache,
    "remove": remove.measure_remove_all,
    "demo": demo.measure_demo,
}


def main():
    parser = argparse.ArgumentParser(prog="scripts/benchmark")
    parser.add_argument(
        "--rounds",
        type=int,
        default=3,
        help="interleaved rounds of each pull and demo; short cases run more",
    )
    parser.add_argument("groups", nargs="*", help=f"any of: {', '.join(GROUPS)}")
    options = parser.parse_args()
    unknown_groups = set(options.groups) - set(GROUPS)
    if unknown_groups:
        parser.error(f"no such group: {', '.join(unknown_groups)}")

    print("| Case | Measured | Result | Target | |\n|---|---|---|---|---|", flush=True)
    exit_code = 0
    for group in options.groups or GROUPS:
        for row in GROUPS[group](options.rounds):
            print(row, flush=True)
            if not row.is_within_limit:
                exit_code = 1
    return exit_code


sys.exit(main())

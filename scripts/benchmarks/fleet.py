"""The overhead of signatures, weights from a registry, and a first start from a published compile cache."""

import shutil
from pathlib import Path

from support.distribution import allow_push, generate_key
from support.pulls import get_store_directory
from support.registry import Registry
from support.starter import publish_starter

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
from benchmarks.pull import NETWORK_LIMITS, PullScenario
from benchmarks.serve import measure_start_seconds


def measure_signatures(rounds):
    """Yield the overhead against the same package under another id, with no signature and no policy."""
    with create_cli() as cli:
        _authorize_push(cli)
        scenario = PullScenario(cli)
        key = generate_key(cli, "author")
        unsigned_id = f"other/{cli.name}"
        scenario.publish_weights(16, 30 * MB)
        scenario.publish_package()
        cli.run("pull", cli.id)
        cli.run("push", cli.id, "--repo", unsigned_id, "--public")
        cli.run("push", cli.id, "--sign", key.private)

        def measure_pull(target):
            scenario.clear_local_state()
            if target == cli.id:
                cli.run("trust", "add", key.public, "--for", "acme/*")
            return measure_command(cli, PROGRAM, "pull", target, "--with-weights").seconds

        cli.hub.throttle(**NETWORK_LIMITS)
        pairs = run_interleaved(rounds, lambda: measure_pull(cli.id), lambda: measure_pull(unsigned_id))
        yield make_ratio_row("A cold pull under a policy, against an unsigned one", pairs, 1.03, "{:.2f} s")

        cli.hub.throttle()
        measure_pull(cli.id)
        signed_home = cli.home
        unsigned_home = cli.create_home()
        _, *pairs = run_interleaved(
            10 * rounds + 1,
            lambda: measure_start_seconds(cli, signed_home, cli.id),
            lambda: measure_start_seconds(cli, unsigned_home, unsigned_id),
        )
        overhead_ms = 1000 * compute_median_difference(pairs)
        case = "A warm `serve` under a policy, later by"
        yield ResultRow(case, format_medians(pairs, "{:.3f} s"), overhead_ms, 50, " ms")


def measure_registry_weights(rounds):
    """Yield the time against the Hub's. Both are unthrottled, on loopback, and the image is installed beforehand."""
    with create_cli() as cli, Registry(cli.directory / "registry") as registry:
        scenario = PullScenario(cli)
        mirror = f"oci://{registry.host}/{cli.id}"
        scenario.layers = []
        scenario.publish_weights(16, 125 * MB)
        scenario.publish_package()
        cli.run("pull", cli.id)
        measure_command(cli, PROGRAM, "push", cli.id, "--repo", mirror, "--with-weights")

        def measure_pull(target):
            scenario.clear_local_state()
            cli.run("pull", target)
            return measure_command(cli, PROGRAM, "pull", target, "--with-weights").seconds

        pairs = run_interleaved(3 * rounds, lambda: measure_pull(mirror), lambda: measure_pull(cli.id))
        yield make_ratio_row("2 GB of weights from a registry, against the Hub", pairs, round(1 / 0.9, 2))


def measure_published_cache(rounds):
    """Yield the time against a warm start. This builds the starter, so it needs a package index and the Hub."""
    with create_cli() as cli:
        _authorize_push(cli)
        publish_starter(cli)
        cli.create_host("cpu").write("/proc/cpuinfo", Path("/proc/cpuinfo").read_text())

        def measure_start(home):
            return measure_start_seconds(cli, home, cli.id, "--profile", "compiled")

        def measure_start_in_new_home():
            home = cli.create_home()
            measure_command(cli, PROGRAM, "pull", cli.id, "--with-weights")
            shutil.rmtree(get_store_directory(cli) / "_caches")  # The pull has downloaded the cache too.
            return measure_start(home)

        author_home = cli.home
        measure_command(cli, PROGRAM, "pull", cli.id, "--with-weights")
        cold_seconds = measure_start(author_home)
        measure_command(cli, PROGRAM, "push", cli.id, "--with-cache")
        cli.hub.throttle(**NETWORK_LIMITS)
        pairs = run_interleaved(rounds, measure_start_in_new_home, lambda: measure_start(author_home))
        case = f"A first start from a published cache, against a warm one (cold: {cold_seconds:.0f} s)"
        yield make_ratio_row(case, pairs, 1.15)


def _authorize_push(cli):
    allow_push(cli)
    cli.hub.ensure_repo(cli.id).allowed.add(cli.env["HF_TOKEN"])

"""Checks that the time of `rm --all` is linear in the number of packages."""

from support.forked import ForkingCliEnvironment

from benchmarks.measure import PROGRAM, create_cli, make_ratio_row, measure_command

SMALL_COUNT = 15
LARGE_COUNT = 60


def measure_remove_all(rounds):
    """Yield the CPU times of one round, regardless of `rounds`: installing takes far longer than removing."""
    with create_cli(ForkingCliEnvironment) as cli:
        package_ids = [cli.publish(id=f"{cli.id}-{index}").id for index in range(LARGE_COUNT)]
        idle_seconds = min(measure_command(cli, PROGRAM, "cache", "prune").cpu_seconds for _ in range(3))

        def measure_removal(package_count):
            for package_id in package_ids[:package_count]:
                cli.run("pull", package_id)
            return measure_command(cli, PROGRAM, "rm", "--all", "--yes").cpu_seconds

        small_seconds = measure_removal(SMALL_COUNT)
        large_seconds = measure_removal(LARGE_COUNT)
    small_ms_per_package = 1000 * (small_seconds - idle_seconds) / SMALL_COUNT
    large_ms_per_package = 1000 * (large_seconds - idle_seconds) / LARGE_COUNT
    case = f"CPU time of `rm --all` for each of {LARGE_COUNT} packages, against {SMALL_COUNT}"
    yield make_ratio_row(case, [(large_ms_per_package, small_ms_per_package)], 1.5, "{:.0f} ms")
    case = f"The same for all {LARGE_COUNT}, against a prune of an empty store"
    yield make_ratio_row(case, [(large_seconds, idle_seconds)], 10, "{:.2f} s")

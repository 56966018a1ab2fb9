"""`save` and `load` against docker and tar, and a first start from a compile cache in an archive."""

import shlex

from support.starter import publish_starter

from benchmarks.measure import MB, PROGRAM, ResultRow, create_cli, make_ratio_row, measure_command, run_interleaved
from benchmarks.pull import PullScenario
from benchmarks.serve import measure_start_seconds


def measure_archives(rounds):
    with create_cli() as cli:
        scenario = PullScenario(cli)
        scenario.publish_weights(16, 125 * MB)
        scenario.publish_package()
        scenario.run_pull()
        (tag,) = cli.list_images()
        (snapshot,) = cli.home.glob(".cache/huggingface/hub/*/snapshots/*")
        baseline_save = f"docker save -o image.tar {tag} && tar -chf weights.tar -C {shlex.quote(str(snapshot))} ."
        baseline_save += " && sha256sum *.tar > sums"
        baseline_load = "sha256sum -c sums && docker load -i image.tar && tar -xf weights.tar -C ~"
        archive_name = "package"  # It has no .tar suffix, so that the baseline does not hash it.

        def measure_save(output_names, *command):
            for name in output_names:
                (cli.cwd / name).unlink(missing_ok=True)
            return measure_command(cli, *command)

        def measure_load(*command):
            scenario.clear_local_state()
            return measure_command(cli, *command)

        save_pairs = run_interleaved(
            rounds,
            lambda: measure_save([archive_name], PROGRAM, "save", cli.id, "-o", archive_name, "--with-weights"),
            lambda: measure_save(["image.tar", "weights.tar"], "sh", "-c", baseline_save),
        )
        load_pairs = run_interleaved(
            rounds, lambda: measure_load(PROGRAM, "load", archive_name), lambda: measure_load("sh", "-c", baseline_load)
        )
    for command_name, pairs in (("save", save_pairs), ("load", load_pairs)):
        times = [(subject.seconds, baseline.seconds) for subject, baseline in pairs]
        yield make_ratio_row(f"`{command_name}`", times, 1.3)
        peak_bytes = max(subject.peak_memory_bytes for subject, _ in pairs)
        yield ResultRow(f"Peak memory of `{command_name}`", "the largest", peak_bytes / MB, 150, " MB")


def measure_imported_cache(rounds):
    """Yield the time against a warm start. This builds the starter, so it needs a package index and the Hub."""
    with create_cli() as cli:
        publish_starter(cli)
        cli.create_host("cpu")

        def measure_start(home):
            return measure_start_seconds(cli, home, cli.id, "--profile", "compiled")

        def measure_start_in_new_home():
            home = cli.create_home()
            measure_command(cli, PROGRAM, "load", "starter.tar", "--with-cache")
            return measure_start(home)

        author_home = cli.home
        measure_command(cli, PROGRAM, "pull", cli.id, "--with-weights")
        cold_seconds = measure_start(author_home)
        measure_command(cli, PROGRAM, "save", cli.id, "-o", "starter.tar", "--with-weights", "--with-cache")
        pairs = run_interleaved(rounds, measure_start_in_new_home, lambda: measure_start(author_home))
        case = f"A first start from an imported cache, against a warm one (cold: {cold_seconds:.0f} s)"
        yield make_ratio_row(case, pairs, 1.15)

"""Pulls against the baseline, over a throttled and an unthrottled loopback connection."""

import os
import random
import shutil
import sys
from pathlib import Path
from statistics import median
from typing import NamedTuple

from support.engine import remove_test_resources
from support.layers import make_layer
from support.manifests import make_weights_entry
from support.processes import wait_until
from support.registry import Registry

from benchmarks.measure import MB, PROGRAM, ResultRow, create_cli, make_ratio_row, measure_command, run_interleaved

NETWORK_LIMITS = {"total": 50 * MB, "connection": 15 * MB, "latency": 0.03}
BASELINE_SCRIPT = Path(__file__).with_name("baseline_pull.py")
LAYER_SIZES = (300 * MB, 190 * MB, 96 * MB)
"""With the test image's three layers and a top layer of 2 MB, the total is 600 MB in 7 layers."""


class UpdateResult(NamedTuple):
    """The duration of an update, and the bytes that the Hub sent."""

    seconds: float
    sent_bytes: int


class PullScenario:
    """A large package on the loopback Hub of `cli`. `scale` multiplies the size of its image."""

    def __init__(self, cli, scale=1):
        self.cli = cli
        self._scale = scale
        self._directory = cli.directory / "generated"
        self._directory.mkdir()
        self._weights_entry = None
        self.weights_bytes = 0
        self.layers = [self._make_layer(index, size * scale) for index, size in enumerate(LAYER_SIZES)]

    def publish_weights(self, shard_count, shard_size):
        """Commit random weights, which the next `publish_package` pins."""
        files = {"config.json": b"{}"}
        for index in range(shard_count):
            files[f"model-{index:05}.safetensors"] = self._write_random_file(f"shard-{index}", shard_size)
        repo = self.cli.hub.ensure_repo(f"lab/{shard_count}-shards")
        self._weights_entry = make_weights_entry(repo.id, repo.commit(files))
        self.weights_bytes = shard_count * shard_size

    def publish_package(self, version=1):
        """Publish `version`, and return the size of each layer of its image, from the bottom."""
        package = self.cli.publish(
            version=version,
            shape="containerd",
            layers=self.layers,
            top={"/opt/model/code": random.Random(version).randbytes(2 * MB)},
            edit=lambda manifest: manifest.update(weights=self._weights_entry),
        )
        return [package.image.get_blob_path(layer).stat().st_size for layer in package.image.layers]

    def clear_local_state(self):
        shutil.rmtree(self.cli.home)
        self.cli.create_home()
        remove_test_resources(self.cli.engine, self.cli.name)

    def run_pull(self):
        self.cli.hub.reset_log()
        return measure_command(self.cli, PROGRAM, "pull", self.cli.id, "--with-weights")

    def run_baseline(self):
        return measure_command(self.cli, sys.executable, BASELINE_SCRIPT, self.cli.id)

    def measure_cold_pull(self, pull):
        """Return the seconds that the function `pull` takes with nothing installed."""
        self.clear_local_state()
        return pull().seconds

    def compare_cold_pulls(self, rounds):
        return run_interleaved(
            rounds, lambda: self.measure_cold_pull(self.run_pull), lambda: self.measure_cold_pull(self.run_baseline)
        )

    def measure_update(self, pull):
        """Return the `UpdateResult` of the function `pull` from version 1 to version 2."""
        self.clear_local_state()
        self.cli.hub.throttle()
        self.publish_package(1)
        pull()
        self.publish_package(2)
        self.cli.hub.throttle(**NETWORK_LIMITS)
        seconds = pull().seconds
        return UpdateResult(seconds, sum(self.cli.hub.sent_bytes.values()))

    def _make_layer(self, index, size):
        """Return a layer whose files compress to 36%, as a Python environment does."""
        rng = random.Random(index)
        file_size = 64_000 * self._scale
        compressible_text = (b"def forward(self, x):\n" * file_size)[: file_size * 64 // 100]
        files = {}
        for number in range(size // file_size):
            content = rng.randbytes(file_size - len(compressible_text)) + compressible_text
            files[f"/opt/{index}/{number // 100}/{number}"] = content
        return make_layer(self._directory, files)

    def _write_random_file(self, name, size):
        path = self._directory / name
        with path.open("wb") as file:
            for _ in range(size // MB):
                file.write(os.urandom(MB))
        return path


def measure_pull_times(rounds):
    with create_cli() as cli:
        scenario = PullScenario(cli)
        scenario.publish_weights(1, 500 * MB)
        image_bytes = sum(scenario.publish_package())
        # The first run of each compiles its bytecode, which no round should include.
        scenario.measure_cold_pull(scenario.run_pull)
        scenario.measure_cold_pull(scenario.run_baseline)
        yield make_ratio_row("Unthrottled, one 500 MB file", scenario.compare_cold_pulls(rounds), 1.1)
        cli.hub.throttle(**NETWORK_LIMITS)
        yield make_ratio_row("Cold, one 500 MB file", scenario.compare_cold_pulls(rounds), 0.33)
        yield _measure_resume(scenario, image_bytes + scenario.weights_bytes)
        yield from _measure_updates(scenario, rounds)

        scenario.publish_weights(16, 125 * MB)
        scenario.publish_package()
        cli.hub.throttle()
        yield make_ratio_row("Unthrottled, 2 GB in 16 shards", scenario.compare_cold_pulls(rounds), 1.1)
        cli.hub.throttle(**NETWORK_LIMITS)
        min_seconds = (image_bytes + scenario.weights_bytes) / NETWORK_LIMITS["total"]
        pairs = [(scenario.measure_cold_pull(scenario.run_pull), min_seconds) for _ in range(rounds)]
        yield make_ratio_row("Cold, 2 GB in 16 shards, against the link's limit", pairs, 1.1)


def measure_peak_memory(rounds):
    """Yield the peak memory of a pull and of a push. Each runs once, regardless of `rounds`."""
    for scale in (1, 10):
        with create_cli() as cli:
            scenario = PullScenario(cli, scale)
            scenario.publish_weights(1, 500 * MB * scale)
            scenario.publish_package()
            usage = scenario.run_pull()
            case = f"Peak memory, {0.6 * scale:g} GB image and {0.5 * scale:g} GB of weights"
            yield ResultRow(case, "one unthrottled pull", usage.peak_memory_bytes / MB, 150, " MB")
            with Registry(cli.directory / "registry") as registry:
                usage = measure_command(cli, PROGRAM, "push", cli.id, "--repo", f"oci://{registry.host}/mirror")
            yield ResultRow("The same, pushing it to a registry", "one push", usage.peak_memory_bytes / MB, 150, " MB")


def _measure_updates(scenario, rounds):
    pairs = run_interleaved(
        rounds,
        lambda: scenario.measure_update(scenario.run_pull),
        lambda: scenario.measure_update(scenario.run_baseline),
    )
    times = [(subject.seconds, baseline.seconds) for subject, baseline in pairs]
    yield make_ratio_row("Update of the 2 MB top layer", times, 0.15, "{:.2f} s")
    sent_bytes = median(subject.sent_bytes for subject, _ in pairs)
    excess_bytes = sent_bytes - scenario.publish_package(2)[-1]
    case = "The same, bytes beyond the changed ones"
    yield ResultRow(case, f"{sent_bytes / MB:.3f} MB moved", excess_bytes / MB, 1, " MB")
    scenario.run_pull()
    scenario.run_pull()
    yield ResultRow("Nothing new", "requests", len(scenario.cli.hub.requests), 3)


def _measure_resume(scenario, total_bytes):
    cli = scenario.cli
    scenario.clear_local_state()
    cli.hub.reset_log()
    process = cli.start("pull", cli.id, "--with-weights")
    wait_until(lambda: sum(cli.hub.sent_bytes.values()) > 0.6 * total_bytes, timeout=120)
    process.kill()
    cli.run("pull", cli.id, "--with-weights")
    repeated_bytes = sum(cli.hub.sent_bytes.values()) - total_bytes
    return ResultRow("Fetched twice after kill -9", "killed at 60%", repeated_bytes / MB, 64, " MB")

"""Seeded fault schedules, each injected into one update. A chain of eight updates covers all `FAULT_KINDS`."""

import random
from contextlib import ExitStack

import pytest
from support.hub import UNLIMITED, BitFlip, Stall, Status, Truncate
from support.proxies import run_failing_engine
from support.pulls import (
    SHARD,
    assert_only_verified_blobs,
    generate_random_bytes,
    get_list_row,
    get_store_directory,
    publish_with_weights,
    pull_package,
    read_files,
    read_index_entry,
    serve_offline,
)
from support.schedules import IS_FULL_RUN

FAULT_KINDS = ("flip", "truncate", "stall", "status", "full disk", "kill", "two pulls", "engine dies")
CHAIN_COUNT = 25 if IS_FULL_RUN else 3


class FaultSchedule:
    def __init__(self, cli, rng, package):
        self.cli = cli
        self.rng = rng
        self.options = {"env": {"HF_HUB_DOWNLOAD_TIMEOUT": 1}}
        self.pull_count = 1
        self.load_bytes = float("inf")
        self.injected_faults = []
        self.files = [SHARD, "config.json", f"image/blobs/sha256/{package.image.layers[-2].partition(':')[2]}"]
        self.documents = ["tt_kernel_manifest.json", "image/index.json", "image/blobs/*"]

    def add(self, kind):
        rng = self.rng
        any_request = [*self.files, *self.documents, "/api/*/revision/*", "/api/*/tree/*"]
        match kind:
            case "flip":
                self._inject_fault(self.files + self.documents, BitFlip(), rng.choice([1, 2]))
            case "truncate":
                self._inject_fault(any_request, Truncate(), rng.choice([1, 1, 2]))
            case "stall":
                self._inject_fault(any_request, Stall(), 1)
            case "status":
                status = Status(rng.choice([429, 500, 502, 503, 504]), retry_after=0)
                self._inject_fault([*any_request, "/cdn/*"], status, rng.choice([1, 3, UNLIMITED]))
            case "full disk":
                self.options["file_limit"] = rng.choice([3000, 20_000, 250_000])
            case "kill":
                final_steps = [
                    ("os.rename", "installed.json"),
                    ("os.rename", "/pulled/"),
                    ("http.client.send", "/tag?"),
                ]
                self.options["die_at"] = rng.choice([*final_steps, *rng.sample(range(70), 9)])
            case "two pulls":
                self.pull_count = 2
            case "engine dies":
                self.load_bytes = rng.randrange(150_000)

    def run_pulls(self):
        cli = self.cli
        with ExitStack() as stack:
            if self.load_bytes != float("inf"):
                engine = stack.enter_context(run_failing_engine(cli.env["DOCKER_HOST"], self.load_bytes))
                self.options["env"]["DOCKER_HOST"] = engine.url
            processes = [cli.start("pull", cli.id, "--with-weights", **self.options) for _ in range(self.pull_count)]
            results = [process.wait() for process in processes]
        cli.hub.faults.clear()
        return results

    def _inject_fault(self, targets, fault, times):
        self.injected_faults.append(self.cli.hub.inject_fault(self.rng.choice(targets), fault, times=times))


@pytest.mark.parametrize("chain", range(CHAIN_COUNT))
def test_no_fault_installs_unverified_data_or_corrupts_the_installed_version(cli, chain):
    rng = random.Random(chain)
    images = {}

    def publish_version(number):
        files = {SHARD: generate_random_bytes(300_000, number), "config.json": b'{"number": %d}' % number}
        package, snapshot = publish_with_weights(
            cli, files, version=number, layers=[{"/data": generate_random_bytes(100_000, -number)}]
        )
        images[package.image.tag] = package.image
        return package, snapshot, cli.weights.files | files, number

    old = publish_version(1)
    pull_package(cli)
    for number, kind in enumerate(rng.sample(FAULT_KINDS, len(FAULT_KINDS)), start=2):
        new = publish_version(number)
        schedule = FaultSchedule(cli, rng, new[0])
        kinds = [kind, *rng.sample(FAULT_KINDS, rng.choice([0, 0, 1]))]
        for fault_kind in kinds:
            schedule.add(fault_kind)
        print(f"version {number}: {kinds}, {schedule.options}, {schedule.injected_faults}")

        results = schedule.run_pulls()

        for result in results:
            print(result)
            assert result.code in (0, 1, -9)
            assert "Traceback" not in result.err
            assert result.code != 1 or "hint:" in result.err
        assert len(kinds) > 1 or all(fault.trigger_count for fault in schedule.injected_faults)
        assert_only_verified_blobs(cli)
        for tag in cli.list_images():
            assert cli.engine.api.inspect_image(tag)["Id"] in (images[tag].config_digest, images[tag].manifest_digest)
        installed = {old[0].commit: old, new[0].commit: new}[read_index_entry(cli)["revision"]]
        assert installed is new or all(result.code for result in results)
        assert read_files(installed[1]) == installed[2]
        assert read_files(old[1]) == old[2]
        assert old[0].image.tag in cli.list_images()
        if all(result.code for result in results):
            assert serve_offline(cli)[0] == installed[3]

        pull_package(cli)

        row = get_list_row(cli)
        assert (row["revision"], row["previous_revision"]) == (new[0].commit, old[0].commit)
        assert row["unfinished_pull"] is None
        assert read_files(new[1]) == new[2]
        assert new[0].image.tag in cli.list_images()
        assert new[0].image.digest in next(get_store_directory(cli).glob("pulled/*/*.json")).read_text()
        assert not list(cli.home.rglob("*.incomplete"))
        assert_only_verified_blobs(cli)
        old = new

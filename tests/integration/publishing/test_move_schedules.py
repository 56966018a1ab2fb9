"""Seeded schedules of faults injected into save, rm, load and push. `test_fault_schedules` covers pull."""

import io
import itertools
import os
import random
from contextlib import ExitStack

import pytest
from support.hub_routes import HubHttpError
from support.manifests import MANIFEST
from support.proxies import run_failing_engine
from support.pulls import (
    SHARD,
    assert_only_verified_blobs,
    flip_byte,
    get_hf_cache,
    get_store_directory,
    pull_package,
    read_files,
)
from support.schedules import IS_FULL_RUN

from ttmodel.remotes.archive import ArchiveSource

SEED_COUNT = 10 if IS_FULL_RUN else 1
ROUND_COUNT = 20
"""Each round has four schedules."""


def inject_bit_rot(path):
    """Corrupt the file at `path` without changing its timestamps. A second call restores it."""
    status = path.stat()
    flip_byte(path)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


class FaultSchedule:
    def __init__(self, cli, seed):
        self.cli = cli
        self.rng = random.Random(seed)
        self.archive = cli.cwd / "it.tar"
        cli.env |= {"HF_TOKEN": cli.hub.create_token(), "HF_HUB_DISABLE_XET": "1"}
        self.package = cli.publish()
        pull_package(cli)

    def run_with_fault(self, fault, *command, step_count=0, limits=(), **options):
        """Run a command under a fault, and return whether it succeeded despite the fault."""
        with ExitStack() as exit_stack:
            if fault == "kill":
                options.setdefault("die_at", self.rng.randrange(step_count or 1))
            elif fault == "full disk":
                options["file_limit"] = self.rng.randrange(*limits)
            elif fault == "engine failure":
                engine = exit_stack.enter_context(
                    run_failing_engine(self.cli.env["DOCKER_HOST"], self.rng.randrange(20_000))
                )
                engine.dead = command[0] == "rm"
                options["env"] = {"DOCKER_HOST": engine.url}
            print(fault, options)
            processes = [self.cli.start(*command, **options) for _ in range(2 if fault == "concurrent" else 1)]
            results = [process.wait() for process in processes]
        for result in results:
            print(result)
            assert result.code in (0, 1, -9)
            assert "Traceback" not in result.err
            assert result.code != 1 or "hint:" in result.err
        return any(result.code == 0 for result in results)

    def is_installed(self):
        return self.cli.id in (get_store_directory(self.cli) / "installed.json").read_text()

    def save(self):
        command = ("save", self.cli.id, "-o", self.archive, "--with-weights")
        shard = self.cli.snapshot / SHARD
        fault = self.rng.choice(["kill", "full disk", "concurrent", "corrupt file"])
        self.archive.write_text("an earlier archive")
        if fault == "corrupt file":
            inject_bit_rot(shard)
        has_succeeded = self.run_with_fault(
            fault, *command, limits=(2000, 500_000), die_at=("os.rename", "it.tar") if fault == "kill" else None
        )
        if fault == "corrupt file":
            inject_bit_rot(shard)
        assert has_succeeded == (fault == "concurrent")
        if not has_succeeded:
            assert self.archive.read_text() == "an earlier archive"
            self.cli.run(*command)
        ArchiveSource(io.BytesIO(self.archive.read_bytes()), "it").finish()
        assert list(self.cli.cwd.iterdir()) == [self.archive]

    def remove(self):
        cli = self.cli
        fault = self.rng.choice(["kill", "kill", "kill", "full disk", "concurrent", "engine failure"])
        command = ("rm", cli.id, "--include-weights")
        if not self.run_with_fault(fault, *command, step_count=45, limits=(1000, 3000)):
            if self.is_installed():
                assert read_files(cli.snapshot) == cli.weights.files
                assert cli.list_images()
            retry_result = cli.start(*command).wait()
            assert retry_result.code == 0 or "is not installed" in retry_result.err, retry_result
        assert not self.is_installed()
        assert not cli.list_images()
        assert not [*get_store_directory(cli).glob("_blobs/*"), *get_hf_cache(cli).glob("models--*/blobs/*")]

    def load(self):
        cli = self.cli
        data = self.archive.read_bytes()
        fault = self.rng.choice(
            ["kill", "kill", "kill", "full disk", "concurrent", "engine failure", "truncated", "flipped"]
        )
        if fault == "truncated":
            self.archive.write_bytes(data[: self.rng.randrange(len(data))])
        elif fault == "flipped":
            flip_byte(self.archive, self.rng.randrange(len(data)))
        has_succeeded = self.run_with_fault(fault, "load", self.archive, step_count=70, limits=(2000, 300_000))
        assert_only_verified_blobs(cli)
        assert fault not in ("truncated", "flipped") or not (has_succeeded or self.is_installed() or cli.list_images())
        assert not self.is_installed() or (read_files(cli.snapshot) == cli.weights.files and cli.list_images())
        if not has_succeeded:
            self.archive.write_bytes(data)
            cli.run("load", self.archive)
        assert read_files(cli.snapshot) == cli.weights.files
        assert cli.list_images() == [self.package.image.tag]
        assert not [*cli.home.rglob("*.incomplete"), *get_hf_cache(cli).glob(".tt-model.incoming*")]

    def push(self):
        hub = self.cli.hub
        mirror = f"mirror/{self.cli.name}"
        write_counter = itertools.count()
        fault = self.rng.choice(["rejected", "outage", "timeout after the commit", "concurrent"])
        fault_index = self.rng.randrange(6)
        status = self.rng.choice([400, 401, 403, 429, 500, 503])
        hub.repos.pop(mirror, None)

        def reject_write(_):
            write_index = next(write_counter)
            if write_index == fault_index or (fault == "outage" and write_index > fault_index):
                raise HubHttpError(status, "Injected fault", **{"Retry-After": 0})

        def raise_timeout(_):
            raise HubHttpError(504, "Injected fault", **{"Retry-After": 0})

        hub.on_write = reject_write if fault in ("rejected", "outage") else None
        hub.after_commit = raise_timeout if fault == "timeout after the commit" else None
        has_succeeded = self.run_with_fault(fault, "push", self.cli.id, "--repo", mirror)
        hub.on_write = hub.after_commit = None
        assert has_succeeded or fault in ("rejected", "outage")
        if not has_succeeded:
            assert mirror not in hub.repos or set(hub.repos[mirror].list_files()) == {".gitattributes"}
            self.cli.run("push", self.cli.id, "--repo", mirror)
        image = self.package.image
        files = hub.repos[mirror].list_files()
        assert files[MANIFEST].file.read_bytes() == (self.package.directory / MANIFEST).read_bytes()
        assert {*image.layers, image.config_digest} <= {f"sha256:{blob.sha256}" for blob in files.values()}


@pytest.mark.parametrize("seed", range(SEED_COUNT))
def test_no_fault_loses_data_and_a_retry_completes_the_command(cli, seed):
    schedule = FaultSchedule(cli, seed)
    for _ in range(ROUND_COUNT):
        for run_step in (schedule.save, schedule.remove, schedule.load, schedule.push):
            run_step()
    cli.run("verify")

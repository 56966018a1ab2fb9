"""Weights that only a profile's `env` names."""

import json
import tarfile

import pytest
import yaml
from support.hub import UNLIMITED, BitFlip, Status
from support.pulls import (
    compute_sha256,
    flip_byte,
    generate_random_bytes,
    get_hf_cache,
    get_store_directory,
    pull_package,
    read_files,
    read_index_entry,
)

from ttmodel.utils import resources

SPECULATOR_FILES = {"config.json": b"{}", "draft.safetensors": generate_random_bytes(100_000, seed=7)}


class SpeculatorModel:
    def __init__(self, cli):
        self.cli = cli
        self.repo = cli.hub.ensure_repo("lab/Drafter")
        self.commit = self.repo.commit(SPECULATOR_FILES)
        self.repo.commit({"draft.safetensors": b"later"})
        self.snapshot_subpath = f"models--lab--Drafter/snapshots/{self.commit}"
        self.env = {"DRAFT_MODEL": f"lab/Drafter@{self.commit}"}

    @property
    def snapshot(self):
        return get_hf_cache(self.cli) / self.snapshot_subpath

    def is_served(self):
        file_info = self.cli.inspect(f"/hf/hub/{self.snapshot_subpath}/draft.safetensors")
        return file_info["exists"] and file_info["sha256"] == compute_sha256(SPECULATOR_FILES["draft.safetensors"])

    def list_requests(self):
        return [request for request in self.cli.hub.requests if "Drafter" in request.path]


@pytest.fixture
def speculator(cli):
    return SpeculatorModel(cli)


def test_inferred_weights_are_pulled_verified_and_removed(cli, speculator):
    declared = f"{cli.weights.id.upper()}@{cli.weights.repo.resolve('main')}"
    unrelated_env = {"SAME": declared, "BRANCH": "lab/plugin@main", "UP": f"../plugin@{'1' * 40}"}
    cli.publish(
        env=unrelated_env, edit=lambda manifest: manifest["container"]["serve_profiles"][-1].update(env=speculator.env)
    )
    parts = cli.run("pull", cli.id, "--with-weights", "--dry-run", "--json").json["parts"]
    assert [(part["name"], part["bytes_to_fetch"]) for part in parts[2:]] == [("weights lab/Drafter", 100_002)]
    assert "warning" not in pull_package(cli).err
    assert read_files(speculator.snapshot) == SPECULATOR_FILES
    assert len(list(get_hf_cache(cli).glob("*/snapshots/*"))) == 2
    cli.run("cache", "prune", "--include-weights")
    flip_byte(speculator.snapshot / "draft.safetensors")
    assert cli.run_expecting_failure("verify", "--json").json["problems"] == [
        "lab/Drafter/draft.safetensors is corrupt"
    ]
    cli.run_expecting_failure("verify", "--repair", env={"HF_HUB_OFFLINE": 1})
    cli.run("verify", "--repair")
    assert read_files(speculator.snapshot) == SPECULATOR_FILES
    cli.run("rm", cli.id, "--include-weights")
    assert not list(get_hf_cache(cli).glob("models--*"))


def test_only_an_archive_with_inferred_weights_has_format_2(cli, speculator):
    def save_and_get_format():
        cli.run("save", cli.id, "-o", "it.tar", "--with-weights")
        with tarfile.open(cli.cwd / "it.tar") as archive:
            return json.load(archive.extractfile(archive.next()))["format"]

    cli.publish(env=speculator.env)
    speculator.repo.gated = True
    assert save_and_get_format() == 1
    cli.create_home()
    stderr = cli.run("load", "it.tar").err
    assert "lab/Drafter" in stderr
    assert "--local-only" not in stderr
    speculator.repo.gated = False
    assert save_and_get_format() == 2
    cli.create_home()
    cli.hub.stop()
    cli.run("load", "it.tar")
    assert "warning" not in cli.run("serve", cli.id).err
    assert speculator.is_served()


def test_a_package_is_served_with_a_warning_while_inferred_weights_are_unavailable(cli, speculator):
    def serve_expecting_warning():
        stderr = cli.run("serve", cli.id).err
        assert "lab/Drafter, which cannot be fetched" in stderr
        assert not speculator.is_served()
        cli.run("stop")
        return stderr

    cli.publish(env=speculator.env)
    del cli.hub.repos["lab/drafter"]
    serve_expecting_warning()
    cli.hub.repos["lab/drafter"] = speculator.repo
    speculator.repo.gated = True
    assert "gated" in serve_expecting_warning()
    speculator.repo.gated = False
    cli.hub.inject_fault("draft.safetensors", BitFlip(), times=2)
    assert "checksum" in serve_expecting_warning()
    cli.hub.inject_fault("/*", Status(503), times=UNLIMITED)
    cli.hub.reset_log()
    assert "retry" not in serve_expecting_warning()
    assert len(cli.hub.requests) == 1
    cli.hub.faults.clear()
    cli.run("serve", cli.id)
    assert speculator.is_served()


def test_adding_inferred_weights_preserves_the_rollback_target_cache_and_environment(cli, speculator):
    first = cli.publish()
    pull_package(cli)
    cli.publish(version=2, env=speculator.env)
    del cli.hub.repos["lab/drafter"]
    cli.run("serve", cli.id, "--refresh")
    record = get_store_directory(cli) / "_versions" / f"{read_index_entry(cli)['tt_model']['current']}.json"
    assert "inferred_weights" not in json.loads(record.read_text()), "This is the record that earlier releases wrote."
    before = cli.inspect()
    views = set(get_store_directory(cli).glob("_views/*"))
    cli.run("stop")

    cli.hub.repos["lab/drafter"] = speculator.repo
    pull_package(cli)
    cli.hub.reset_log()
    cli.run("serve", cli.id)
    assert speculator.is_served()
    assert not speculator.list_requests()
    after = cli.inspect()
    assert after["boots"] == before["boots"] + 1
    assert set(after["env"]) == set(before["env"])
    assert "TT_AUXILIARY_WEIGHTS" not in after["env"]
    assert set(get_store_directory(cli).glob("_views/*")) == views
    cli.run("stop")
    assert cli.run("rollback", "--json").json["revision"] == first.commit


def test_a_pod_fetches_inferred_weights_and_only_warns_on_failure(cli, speculator):
    cli.publish(env=speculator.env)
    exported = cli.run("export", "kubernetes", cli.id, "--image", f"registry.example/a/b@sha256:{'1' * 64}").out
    [files] = (resource["data"] for resource in yaml.safe_load_all(exported) if resource["kind"] == "ConfigMap")
    plan = json.loads(files["plan.json"]) | {"mounted_at": str(cli.cwd / "volume/hub")}
    (cli.cwd / "plan.json").write_text(json.dumps(plan))
    prepare = ("-B", resources.get_resource_directory("images") / "in_pod", "prepare", "plan.json", "volume", "hf")
    speculator.repo.gated = True
    assert "warning" in cli.run(*prepare, program="python").err
    speculator.repo.gated = False
    cli.run(*prepare, program="python")
    assert read_files(cli.cwd / "hf/hub" / speculator.snapshot_subpath) == SPECULATOR_FILES

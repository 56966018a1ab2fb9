"""The Hub's SHA-256 repos and Xet V2 repos, as a package's repo and as weights."""

import json
from contextlib import suppress

import pytest
import yaml
from support.distribution import allow_push, generate_key, read_hub_files, switch_to_new_machine
from support.hub import UNLIMITED, BitFlip, Stall, Status, collect_files
from support.manifests import MANIFEST
from support.pods import Volume
from support.processes import wait_until
from support.pulls import (
    MB,
    SHARD,
    compute_sha256,
    flip_byte,
    generate_random_bytes,
    get_hf_cache,
    get_store_directory,
    publish_with_weights,
    pull_package,
    read_files,
)
from support.registry import Registry
from support.stacks import Stack

from ttmodel.manifest.cache_key import compute_fingerprint

SHA256_REPO = {"hash_algorithm": "sha256"}
XET_V2_REPO = {"storage_version": 2}
POD_IMAGE = f"registry.test/models/tiny@sha256:{'1' * 64}"
LIBRARY_DOWNLOAD_SCRIPT = """
import sys, huggingface_hub
huggingface_hub.snapshot_download(sys.argv[1], revision=sys.argv[2], ignore_patterns="original/*")
"""

for_all_formats = pytest.mark.parametrize("repo_format", [SHA256_REPO, XET_V2_REPO], ids=["sha256", "xet-v2"])
for_xet_v2 = pytest.mark.parametrize("repo_format", [XET_V2_REPO], ids=["xet-v2"])
for_sha256 = pytest.mark.parametrize("repo_format", [SHA256_REPO], ids=["sha256"])


@pytest.fixture
def cli(cli, repo_format):
    cli.hub.repo_defaults = repo_format
    cli.env |= {"HF_XET_DATA_DEFAULT_CAS_ENDPOINT": cli.hub.url, "HF_XET_TELEMETRY_ENABLED": "0"}
    return cli


def export_plan(cli, target):
    objects = yaml.safe_load_all(cli.run("export", "kubernetes", target, "--image", POD_IMAGE).out)
    [config_map] = (resource for resource in objects if resource["kind"] == "ConfigMap")
    return json.loads(config_map["data"]["plan.json"])


def write_format_1_record(cli, **weights_fields):
    """Rewrite the only version record as format 1, with `weights_fields` in its entry for the weights."""
    [record_path] = get_store_directory(cli).glob("_versions/*.json")
    record = json.loads(record_path.read_text()) | {"format": 1}
    record["weights"][0] |= weights_fields
    del record["checksum"]
    record_path.write_text(json.dumps(record | {"checksum": compute_fingerprint(record)}))


def read_record_formats(cli):
    return {json.loads(path.read_text())["format"] for path in get_store_directory(cli).glob("_versions/*.json")}


@for_all_formats
def test_a_pinned_package_is_served_with_xet_disabled(cli):
    cli.env["HF_HUB_DISABLE_XET"] = "1"
    commit = cli.publish().commit
    cli.publish(version=2)
    assert cli.run("pull", f"{cli.id}@{commit}", "--json").json["revision"] == commit
    cli.run("serve", cli.id)
    path_in_container = f"/hf/hub/{cli.snapshot.relative_to(get_hf_cache(cli))}/{SHARD}"
    assert cli.inspect(path_in_container)["sha256"] == compute_sha256(cli.weights.files[SHARD])


@for_sha256
def test_a_server_finds_a_commit_of_64_digits_as_a_ref(cli):
    """Older releases of huggingface_hub look such a revision up in `refs/`."""
    cli.publish()
    cli.run("serve", cli.id)
    ref_path = f"/hf/hub/{cli.snapshot.parents[1].name}/refs/{cli.weights.pin}"
    assert cli.inspect(ref_path)["sha256"] == compute_sha256(cli.weights.pin.encode())


@for_all_formats
def test_a_corrupted_download_is_not_installed(cli):
    cli.publish()
    for path in (SHARD, "config.json"):
        cli.hub.inject_fault(path, BitFlip(), times=UNLIMITED)
        assert f"{path} does not match its checksum" in cli.run_expecting_failure("pull", cli.id, "--with-weights").err
        assert not (cli.snapshot / path).exists()
        cli.hub.faults.clear()
        cli.create_home()


@for_all_formats
def test_a_corrupted_manifest_is_downloaded_again(cli):
    cli.publish()
    cli.hub.inject_fault(MANIFEST, BitFlip())
    assert "does not match its checksum; retry" in cli.run("info", cli.id).err


@for_all_formats
def test_verify_repairs_corrupted_files(cli):
    cli.publish()
    pull_package(cli)
    flip_byte(cli.snapshot / SHARD)
    flip_byte(cli.snapshot / "config.json")
    assert len(cli.run("verify", cli.id, "--repair", "--json").json["problems"]) == 2
    assert read_files(cli.snapshot) == cli.weights.files


@for_all_formats
def test_rm_removes_the_downloaded_weights(cli):
    cli.publish()
    pull_package(cli)
    cli.run("rm", cli.id, "--include-weights")
    assert not list(get_hf_cache(cli).glob("models--*/blobs/*"))


@for_all_formats
def test_blobs_of_huggingface_hub_are_reused(cli):
    cli.publish()
    arguments = ("-c", LIBRARY_DOWNLOAD_SCRIPT, cli.weights.id, cli.weights.pin)
    cli.run(*arguments, program="python", env={"HF_HUB_DISABLE_XET": 1})
    (cli.snapshot / SHARD).unlink()
    (cli.snapshot / "config.json").unlink()
    cli.hub.reset_log()
    pull_package(cli)
    assert read_files(cli.snapshot) == cli.weights.files
    assert not cli.hub.sent_bytes.keys() & set(map(compute_sha256, cli.weights.files.values()))


@for_xet_v2
def test_a_killed_download_resumes(cli):
    content = generate_random_bytes(4 * MB)
    _, snapshot = publish_with_weights(cli, {SHARD: content})
    cli.hub.inject_fault(SHARD, Stall(3 * MB))
    process = cli.start("pull", cli.id, "--with-weights")

    def has_second_megabyte():
        with suppress(FileNotFoundError):  # The other files are renamed as they complete.
            return any(content[MB : 2 * MB] in path.read_bytes() for path in cli.home.rglob("*.incomplete"))

    wait_until(has_second_megabyte)
    process.kill()
    cli.hub.reset_log()
    pull_package(cli)
    assert (snapshot / SHARD).read_bytes() == content
    assert cli.hub.sent_bytes[compute_sha256(content)] <= 2 * MB


@for_xet_v2
def test_more_files_than_connections_are_hashed_concurrently(cli):
    shards = {f"shard-{index}.safetensors": generate_random_bytes(200_000, index) for index in range(20)}
    _, snapshot = publish_with_weights(cli, shards)
    pull_package(cli)
    assert read_files(snapshot) == cli.weights.files | shards


@for_xet_v2
def test_a_download_over_xet_uses_no_http(cli):
    content = generate_random_bytes(2 * MB)
    _, snapshot = publish_with_weights(cli, {SHARD: content})
    cli.run("pull", cli.id, "--with-weights", "--xet")
    assert (snapshot / SHARD).read_bytes() == content
    assert compute_sha256(content) not in cli.hub.sent_bytes


@for_xet_v2
def test_a_download_whose_xet_token_is_rejected_falls_back_to_http(cli):
    content = generate_random_bytes(2 * MB)
    _, snapshot = publish_with_weights(cli, {SHARD: content})
    cli.hub.inject_fault("/api/models/*/xet-read-token/*", Status(401), times=UNLIMITED)
    assert "falling back to HTTP" in cli.run("pull", cli.id, "--with-weights", "--xet").err
    assert (snapshot / SHARD).read_bytes() == content


@for_xet_v2
def test_the_listing_that_an_earlier_release_recorded_is_corrected(cli):
    """Earlier releases recorded the Git id of each large file's pointer."""
    cli.publish()
    cli.run("pull", cli.id)
    blobs = cli.weights.repo.list_files(cli.weights.pin)
    files = [
        {"path": path, "digest": f"git-sha1:{blobs[path].oid}", "size": blobs[path].size} for path in cli.weights.files
    ]
    write_format_1_record(cli, files=files)
    pull_package(cli)
    assert read_files(cli.snapshot) == cli.weights.files


@pytest.mark.parametrize(("repo_format", "expected_format"), [({}, 1), (SHA256_REPO, 2), (XET_V2_REPO, 2)])
def test_only_records_with_the_new_hashes_have_a_later_format(cli, expected_format):
    cli.publish()
    cli.run("pull", cli.id)
    assert read_record_formats(cli) == {expected_format}


@for_all_formats
def test_a_signed_archive_loads_without_the_hub(cli):
    cli.publish()
    pull_package(cli)
    key = generate_key(cli, "author")
    cli.run("save", cli.id, "-o", "package.tar", "--with-weights", "--sign", key.private)
    assert b'"format": 3' in (cli.cwd / "package.tar").read_bytes()[:2048]
    cli.hub.stop()
    switch_to_new_machine(cli, key)
    cli.run("load", "package.tar")
    assert read_files(cli.snapshot) == cli.weights.files


@for_all_formats
def test_a_signed_push_is_pulled_under_a_policy(cli):
    allow_push(cli)
    del cli.env["HF_HUB_DISABLE_XET"]
    key = generate_key(cli, "author")
    cli.run(
        "push",
        cli.stage(layers=[{"/large": generate_random_bytes(2 * MB)}]).directory,
        "--public",
        "--sign",
        key.private,
    )
    switch_to_new_machine(cli, key)
    pull_package(cli)
    assert read_files(cli.snapshot) == cli.weights.files


@for_all_formats
def test_a_repeated_push_makes_no_commit(cli):
    cli.env["HF_TOKEN"] = cli.hub.create_token()
    staged = cli.stage(layers=[{"/large": generate_random_bytes(2 * MB)}])
    first_commit = cli.run("push", staged.directory, "--json").json["revision"]
    assert read_hub_files(cli).keys() >= collect_files(staged.directory).keys()
    repeated = cli.run("push", staged.directory, "--json").json
    assert (repeated["revision"], repeated["bytes_sent"]) == (first_commit, 0)


@for_all_formats
def test_weights_in_a_registry_keep_the_blob_names_of_the_hub(cli):
    with Registry(cli.directory / "registry") as registry:
        target = f"oci://{registry.host}/{cli.id}:v1"
        cli.run("push", cli.stage().directory, "--repo", target, "--with-weights")
        cli.hub.stop()
        cli.run("pull", target, "--with-weights")
    assert read_files(cli.snapshot) == cli.weights.files
    blobs = cli.weights.repo.list_files(cli.weights.pin)
    assert all((cli.snapshot / path).resolve().name == blobs[path].etag for path in cli.weights.files)


@for_xet_v2
def test_a_release_in_a_registry_gains_and_keeps_weights_without_force(cli):
    staged_directory = cli.stage().directory
    with Registry(cli.directory / "registry") as registry:
        repository = f"oci://{registry.host}/{cli.id}"
        for options in ((), ("--with-weights",), ()):
            cli.run("push", staged_directory, "--repo", repository, "--tag", "1.0", *options)
        cli.hub.stop()
        cli.run("pull", f"{repository}:1.0", "--with-weights")
    assert read_files(cli.snapshot) == cli.weights.files


@for_sha256
def test_a_legacy_archive_loads_without_the_commit_of_its_weights(cli):
    """Earlier releases took a revision of 64 digits for a branch that they could not resolve."""
    cli.publish()
    cli.run("pull", cli.id)
    write_format_1_record(cli, commit=None, files=None)
    cli.run("save", cli.id, "-o", "package.tar")
    switch_to_new_machine(cli)
    cli.run("load", "package.tar")
    pull_package(cli)
    assert read_files(cli.snapshot) == cli.weights.files


@for_all_formats
def test_a_pod_fetches_and_verifies_the_weights(cli, tmp_path):
    cli.publish()
    volume = Volume(tmp_path, cli.hub)
    volume.write_plan(export_plan(cli, cli.id) | {"mounted_at": str(volume.directory / "hub")})
    faults = [cli.hub.inject_fault(path, BitFlip()) for path in (SHARD, "config.json")]
    assert volume.prepare("pod").wait().code == 0
    assert volume.read_weights("pod") == cli.weights.files
    assert all(fault.trigger_count for fault in faults)


@pytest.mark.parametrize(
    ("repo_format", "expected_output"), [(SHA256_REPO, "all 4 files are in place"), (XET_V2_REPO, "Export again")]
)
def test_a_pod_lists_the_weights_itself_unless_they_have_xet_hashes(cli, tmp_path, expected_output):
    (cli.cwd / MANIFEST).write_text(json.dumps(cli.stage().manifest))
    cli.env["HF_HUB_OFFLINE"] = "1"
    volume = Volume(tmp_path, cli.hub)
    volume.write_plan(export_plan(cli, MANIFEST))
    assert expected_output in volume.prepare("pod").wait().err


@for_xet_v2
def test_the_sha256_of_a_file_is_computed_only_once(cli):
    cli.publish()
    first_plan = export_plan(cli, cli.id)
    cli.hub.reset_log()
    assert export_plan(cli, cli.id) == first_plan
    assert compute_sha256(cli.weights.files[SHARD]) not in cli.hub.sent_bytes


@for_sha256
def test_a_stack_lock_pins_commits_of_64_digits(cli):
    commit = cli.publish().commit
    stack = Stack(cli).write(chat={})
    stack.run_up()
    lock_text = stack.lock.read_text()
    assert commit in lock_text
    assert yaml.safe_load(lock_text)["format"] == 2
    cli.publish(version=2)
    stack.run_up()
    assert stack.lock.read_text() == lock_text
    cli.run("down", "-f", stack.file)


@pytest.mark.parametrize("repo_format", [SHA256_REPO | XET_V2_REPO], ids=["both"])
@pytest.mark.parametrize("weights_name", ["model.safetensors", "Chat-Q4_K_M.gguf"])
def test_a_plain_model_is_pulled(cli, weights_name):
    files = {weights_name: b"GGUF" + generate_random_bytes(1000)}
    if weights_name.endswith(".safetensors"):
        files["config.json"] = json.dumps({"architectures": ["LlamaForCausalLM"], "model_type": "llama"}).encode()
    commit = cli.hub.ensure_repo(cli.id).commit(files)
    cli.create_host("cpu")
    with Registry(cli.directory / "registry") as registry:
        registry.push(cli.stage().image, f"vendor/{cli.name}", "v1")
        cli.run("pull", f"{cli.id}@{commit}", "--with-weights", "--image", f"{registry.host}/vendor/{cli.name}:v1")
    [snapshot] = get_hf_cache(cli).glob(f"*/snapshots/{commit}")
    assert read_files(snapshot) == files

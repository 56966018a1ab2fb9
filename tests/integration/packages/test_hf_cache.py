import os
import shutil
import tempfile
from pathlib import Path

import pytest
from support.cli_environment import CLI_PATH
from support.hub import Hub, Stall, create_certificate
from support.processes import wait_until
from support.proxies import run_http_proxy
from support.pulls import (
    MB,
    SHARD,
    compute_sha256,
    exclude_cache_lookups,
    flip_byte,
    generate_random_bytes,
    get_hf_cache,
    publish_with_weights,
    pull_package,
    read_files,
)

ALICE_UID = 61001
BOB_UID = 61002
TEAM_GID = 61000
HF_CLI_PATH = CLI_PATH.with_name("hf")


def count_sent_weights_bytes(cli):
    return sum(cli.hub.sent_bytes[compute_sha256(data)] for data in cli.weights.files.values())


@pytest.mark.smoke
def test_cache_variables_have_the_same_precedence_as_in_huggingface_hub(cli):
    cli.publish()
    cache_subpaths = {
        "XDG_CACHE_HOME": "huggingface/hub",
        "HF_HOME": "hub",
        "HUGGINGFACE_HUB_CACHE": "",
        "HF_HUB_CACHE": "",
    }
    for variable, subpath in cache_subpaths.items():
        cli.env[variable] = str(cli.directory / variable)
        pull_package(cli)
        snapshot = cli.directory / variable / subpath / cli.snapshot.relative_to(get_hf_cache(cli))
        assert read_files(snapshot) == cli.weights.files


@pytest.mark.parametrize("variable", ["HF_HUB_DOWNLOAD_TIMEOUT", "HF_HUB_ETAG_TIMEOUT"])
def test_an_invalid_timeout_variable_is_reported(cli, variable):
    assert variable in cli.run_expecting_failure("pull", cli.id, env={variable: "2.5"}).err


def test_files_from_hf_download_are_reused_verified_and_never_removed(cli):
    cli.publish()
    cli.run("download", cli.weights.id, "--revision", cli.weights.pin, program=HF_CLI_PATH)
    cli.hub.reset_log()
    pull_package(cli)
    assert count_sent_weights_bytes(cli) == 0
    before = read_files(get_hf_cache(cli))
    assert "did not download" in cli.run("rm", cli.id, "--include-weights").err
    cli.run("cache", "prune", "--include-weights")
    assert read_files(get_hf_cache(cli)) == before

    flip_byte(cli.snapshot / SHARD)
    assert "does not match its checksum" in pull_package(cli).err
    assert count_sent_weights_bytes(cli) == 300_000
    assert (cli.snapshot / SHARD).read_bytes() == cli.weights.files[SHARD]


def test_hf_download_reuses_pulled_files(cli):
    cli.publish()
    pull_package(cli)
    cli.hub.reset_log()
    cli.run("download", cli.weights.id, "--revision", cli.weights.pin, "--exclude", "original/*", program=HF_CLI_PATH)
    assert cli.hub.sent_bytes.total() == 0


def test_the_same_file_in_another_repo_is_not_fetched_again(cli):
    content = generate_random_bytes(2 * MB)
    existing_blob = get_hf_cache(cli) / "models--lab--former" / "blobs" / compute_sha256(content)
    existing_blob.parent.mkdir(parents=True)
    existing_blob.write_bytes(content)
    _, snapshot = publish_with_weights(cli, {SHARD: content})
    pull_package(cli)
    assert (snapshot / SHARD).read_bytes() == content
    assert cli.hub.sent_bytes[compute_sha256(content)] == 0


def test_the_container_resolves_the_pinned_commit_regardless_of_the_users_refs(cli):
    cli.publish()
    pull_package(cli)
    ref = cli.snapshot.parents[1] / "refs/main"
    ref.parent.mkdir()
    ref.write_text(cli.weights.repo.resolve("main"))
    before = read_files(get_hf_cache(cli))
    cli.hub.reset_log()
    cli.run("serve", cli.id)
    repo = f"/hf/hub/{cli.snapshot.parents[1].name}"
    assert cli.inspect(f"{repo}/refs/main")["sha256"] == compute_sha256(cli.weights.pin.encode())
    for path, data in cli.weights.files.items():
        file_info = cli.inspect(f"{repo}/snapshots/{cli.weights.pin}/{path}")
        assert (file_info["sha256"], file_info["write"]) == (compute_sha256(data), False)
    assert cli.inspect()["env"]["HF_HUB_OFFLINE"] == "1"
    assert not exclude_cache_lookups(cli)
    assert read_files(get_hf_cache(cli)) == before


def test_a_private_ca_and_a_proxy_work(cli):
    cli.hub.stop()
    files = create_certificate(cli.directory)
    cli.hub = Hub(cli.directory / "hub", tls=files).start()
    cli.env["HF_ENDPOINT"] = cli.hub.url
    cli.publish()
    assert "SSL_CERT_FILE" in cli.run_expecting_failure("pull", cli.id).err
    cli.run("pull", cli.id, env={"REQUESTS_CA_BUNDLE": files[0]})
    port = int(cli.hub.url.rpartition(":")[2])
    with run_http_proxy(port) as server:
        pull_package(cli, env={"SSL_CERT_FILE": files[0], "HTTPS_PROXY": server.url})
        assert set(server.targets) == {f"127.0.0.1:{port}", f"localhost:{port}"}
        server.targets.clear()
        pull_package(cli, env={"SSL_CERT_FILE": files[0], "HTTPS_PROXY": server.url, "NO_PROXY": "127.0.0.1"})
        assert server.targets == []
    assert read_files(cli.snapshot) == cli.weights.files


class SharedCache:
    """A group-owned Hugging Face cache, and home directories for users with access to the engine socket."""

    def __init__(self, cli, directory):
        self.cli = cli
        self.directory = directory
        self.cache = directory / "cache"
        directory.chmod(0o755)
        self.cache.mkdir()
        os.chown(self.cache, 0, TEAM_GID)
        socket = Path(cli.env["DOCKER_HOST"].removeprefix("unix://"))
        self._groups = [TEAM_GID, *([socket.stat().st_gid] if socket.exists() else [])]

    def create_user_options(self, uid):
        home = self.directory / str(uid)
        home.mkdir(exist_ok=True)
        os.chown(home, uid, uid)
        env = {"HOME": home, "HF_HUB_CACHE": self.cache, "TT_MODEL_HOST_ROOT": home, "HF_HUB_DOWNLOAD_TIMEOUT": 120}
        return {"uid": uid, "groups": self._groups, "env": env}

    def start_pull(self, uid):
        return self.cli.start("pull", self.cli.id, "--with-weights", **self.create_user_options(uid))


@pytest.fixture
def shared(cli):
    if os.getuid():
        pytest.skip("needs root, to act as two users")
    checkout = Path(__file__).resolve()
    if not all(parent.stat().st_mode & 0o001 for path in (checkout, CLI_PATH) for parent in path.parents):
        pytest.skip("needs a checkout and a virtual environment that other users can read")
    with tempfile.TemporaryDirectory() as directory:
        yield SharedCache(cli, Path(directory))


@pytest.mark.parametrize("mode", [0o2775, 0o770], ids=oct)
def test_a_second_user_waits_and_resumes_the_first_users_download(cli, shared, mode):
    shared.cache.chmod(mode)
    content = generate_random_bytes(3 * MB)
    publish_with_weights(cli, {SHARD: content})
    stalled = cli.hub.inject_fault(SHARD, Stall(len(content) - 100))
    alice = shared.start_pull(ALICE_UID)
    wait_until(lambda: stalled.trigger_count or not alice.running)
    bob = shared.start_pull(BOB_UID)
    bob.wait_for(f"Waiting for another process that is fetching {SHARD}")
    alice.kill()
    result = bob.wait()
    assert result.code == 0, result
    assert cli.hub.sent_bytes[compute_sha256(content)] < len(content) + 1.1 * MB
    cli.hub.reset_log()
    pull_package(cli, **shared.create_user_options(ALICE_UID))
    assert cli.hub.sent_bytes[compute_sha256(content)] == 0


@pytest.mark.parametrize("lock_kind", ["file", "directory"])
def test_stale_locks_of_another_user_do_not_block_a_pull(cli, shared, lock_kind):
    shared.cache.chmod(0o1777)
    cli.publish()
    locks = shared.cache / ".locks"
    locks.mkdir(mode=0o755)
    if lock_kind == "file":
        locks = locks / cli.snapshot.parents[1].name
        locks.mkdir(mode=0o755)
        (locks / f"{compute_sha256(cli.weights.files[SHARD])}.lock").touch(mode=0o644)
    pull_package(cli, **shared.create_user_options(BOB_UID))
    assert read_files(shared.cache / cli.snapshot.relative_to(get_hf_cache(cli))) == cli.weights.files


def test_a_read_only_cache_works_if_complete_and_reports_missing_files(cli, shared):
    cli.publish()
    pull_package(cli, env={"HF_HUB_CACHE": shared.cache})
    shutil.rmtree(shared.cache / ".locks")
    cli.hub.reset_log()
    pull_package(cli, **shared.create_user_options(BOB_UID))
    assert count_sent_weights_bytes(cli) == 0
    next(shared.cache.glob(f"*/snapshots/*/{SHARD}")).unlink()
    stderr = cli.run_expecting_failure("pull", cli.id, "--with-weights", **shared.create_user_options(BOB_UID)).err
    assert SHARD in stderr
    assert "you cannot write" in stderr

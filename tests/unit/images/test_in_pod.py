"""The pod helper script, with local directories as its volumes."""

import shutil
from dataclasses import replace
from types import SimpleNamespace

import pytest
from huggingface_hub import hf_hub_download, snapshot_download
from support.hub import BitFlip, Status, Truncate
from support.pods import commit_pinned_weights
from support.processes import wait_until
from support.pulls import compute_sha256, flip_byte, generate_random_bytes, read_files

from ttmodel.manifest.file import File
from ttmodel.manifest.model import WeightsRef
from ttmodel.manifest.pins import PinnedWeights

FILES = {
    "config.json": b"{}",
    "model.safetensors": generate_random_bytes(3_000_000),
    "a b/ü#?.txt": b"text",
    "empty": b"",
}


@pytest.fixture
def pods(volume, hub):
    """`write_plan(listed)` pins two repos; `prepare(home)` starts the init container of a pod."""
    main = hub.ensure_repo("lab/main")
    other = hub.ensure_repo("lab/other")
    commits = main.commit(FILES | {"original/big.pth": b"no"}), other.commit({"a.json": b"[]", "b.bin": b"no"})
    main.commit({"config.json": b"later"})
    refs = WeightsRef(main.id, "v1/x", ignore_patterns=("original/",)), WeightsRef(other.id, allow_patterns=("*.json",))

    def write_plan(listed=True):
        pins = [PinnedWeights(ref.repo_id, "model", commit) for ref, commit in zip(refs, commits, strict=True)]
        if listed:
            files = (File.from_bytes(path, data) for path, data in FILES.items())
            pins[0] = replace(pins[0], files=tuple(files))
        volume.plan(weights=tuple(zip(refs, pins, strict=True)))

    write_plan()
    snapshot_path = f"hub/models--lab--main/snapshots/{commits[0]}"
    snapshot = volume.directory.parent / "home" / snapshot_path
    volume_snapshot = volume.directory / snapshot_path
    return SimpleNamespace(
        write_plan=write_plan,
        prepare=volume.prepare,
        repo=main,
        snapshot=snapshot,
        volume_snapshot=volume_snapshot,
        commit=commits[0],
    )


@pytest.mark.parametrize("listed", [True, False])
def test_replicas_download_each_file_once_and_the_pin_resolves_offline(pods, hub, tmp_path, listed):
    pods.write_plan(listed)
    hub.page_size = 2
    hub.throttle(latency=0.02)
    assert [process.wait().code for process in [pods.prepare(f"home-{index}") for index in range(3)]] == [0, 0, 0]
    assert hub.sent_bytes.total() == sum(map(len, FILES.values())) + len(b"[]")

    hub.stop()
    assert pods.prepare("home-0").wait().code == 0
    offline = {"cache_dir": tmp_path / "home-0/hub", "local_files_only": True}
    snapshot = offline["cache_dir"] / "models--lab--main/snapshots" / pods.commit
    assert read_files(snapshot) == FILES
    for revision in (None, "v1/x", pods.commit):
        assert snapshot_download("lab/main", revision=revision, **offline) == str(snapshot)
    assert read_files(tmp_path.joinpath(hf_hub_download("lab/other", "a.json", **offline)).parent) == {"a.json": b"[]"}


@pytest.mark.parametrize(
    ("fault", "ranges", "times_sent"),
    [
        (Truncate(2_000_000), True, 1),
        (Truncate(2_000_000), False, 5 / 3),
        (BitFlip(5), True, 2),
        (Status(503), True, 1),
    ],
)
def test_a_truncated_download_is_resumed_and_a_corrupt_one_is_retried(pods, hub, fault, ranges, times_sent):
    hub.ignore_range = not ranges
    injected_fault = hub.inject_fault("*.safetensors", fault)
    assert pods.prepare().wait().code == 0
    assert injected_fault.trigger_count
    assert read_files(pods.snapshot) == FILES
    assert hub.sent_bytes.total() == pytest.approx(3_000_000 * times_sent, rel=0.01)


def test_an_empty_file_is_created_without_a_request(pods, hub):
    """A registry has no blob for an empty file."""
    assert pods.prepare().wait().code == 0
    assert (pods.snapshot / "empty").read_bytes() == b""
    assert not [request for request in hub.requests if request.path.endswith("/empty")]


def test_files_copied_onto_the_volume_are_verified_and_kept(pods, hub, volume):
    pods.volume_snapshot.mkdir(parents=True)
    for name in ("config.json", "model.safetensors"):
        (pods.volume_snapshot / name).write_bytes(FILES[name])
    flip_byte(pods.volume_snapshot / "config.json")
    assert pods.prepare().wait().code == 0
    assert read_files(pods.snapshot) == FILES
    assert hub.sent_bytes.total() < 100
    assert (pods.volume_snapshot / "model.safetensors").samefile(pods.snapshot / "model.safetensors")
    shutil.rmtree(volume.directory / "hub/blobs")
    assert pods.prepare().wait().code == 0
    assert read_files(pods.snapshot) == FILES


@pytest.mark.parametrize("keeps_inode", [True, False])
def test_a_verified_file_is_verified_again_after_a_change(pods, keeps_inode):
    assert pods.prepare().wait().code == 0
    blob = (pods.snapshot / "config.json").resolve()
    if not keeps_inode:
        blob.unlink()
    blob.write_bytes(b"[]")
    assert pods.prepare().wait().code == 0
    assert read_files(pods.snapshot) == FILES


def test_different_content_for_the_same_commit_and_path_is_isolated(volume, hub):
    ref, pin = commit_pinned_weights(hub, {"config.json": b"good"})
    volume.plan(weights=((ref, pin),), policy_enforced=True)
    assert volume.prepare("first").wait().code == 0
    other_ref, other = commit_pinned_weights(hub, {"config.json": b"evil"})
    plan = volume.plan("other", weights=((other_ref, other),))
    plan["weights"][0]["commit"] = pin.commit
    volume.write_plan(plan)
    assert volume.prepare("second").wait().code == 0
    assert [volume.read_weights(home) for home in ("first", "second")] == [
        {"config.json": b"good"},
        {"config.json": b"evil"},
    ]


def test_a_compressed_listing_is_read_without_a_hub_api_request(volume, hub):
    files = {f"{'long/' * 150}{number}": b"same" for number in range(150)}
    assert isinstance(
        volume.plan(weights=(commit_pinned_weights(hub, files),), policy_enforced=True)["weights"][0]["files"], str
    )
    assert volume.prepare().wait().code == 0
    assert volume.read_weights() == files
    assert not [request for request in hub.requests if request.path.startswith("/api/")]


def test_a_gated_repo_requires_a_token_sent_only_to_the_hub(pods, hub):
    pods.repo.gated = True
    token = hub.create_token()
    pods.repo.allowed.add(token)
    failed_result = pods.prepare().wait()
    assert failed_result.code == 1
    assert "put HF_TOKEN into the Secret" in failed_result.err
    assert "Traceback" not in failed_result.err
    result = pods.prepare(HF_TOKEN=f"{token}\n").wait()
    assert result.code == 0
    assert token not in result.err
    assert {request.token for request in hub.requests if request.path.startswith("/cdn/")} == {None}


def test_a_cold_cache_admits_one_replica_until_it_responds_or_exits(volume):
    volume.plan(weights=())
    assert volume.prepare().wait().code == 0
    first = volume.start_server()
    first.wait_for("booting")
    second = volume.start_server()
    second.wait_for("waiting")
    assert second.out == ""
    first.kill()
    second.wait_for("booting")
    others = [volume.start_server() for _ in range(2)]
    wait_until(lambda: all("waiting" in server.err for server in others))
    assert volume.start_helper("answers", second.port).wait().code == 1
    assert [server.out for server in others] == ["", ""]
    second.listen()
    wait_until(lambda: all("booting" in server.out for server in others))
    assert volume.start_helper("answers", second.port).wait().code == 0
    assert volume.start_helper("answers", f"{second.port}/ready").wait().code == 1


def test_a_format_1_plan_keeps_its_files_at_their_mount_paths(volume, hub):
    files = {"config.json": b"{}"}
    commit = hub.ensure_repo("lab/old").commit(files)
    url = f"/lab/old/resolve/{commit}/"
    entry = [2, f"sha256:{compute_sha256(b'{}')}"]
    repo = {"folder": "models--lab--old", "commit": commit, "refs": [], "url": url, "files": [["config.json", *entry]]}
    side_file = {"place": "side-files/one", "size": entry[0], "digest": entry[1], "urls": [f"{url}config.json"]}
    plan = {"format": 1, "mounted_at": str(volume.directory / "hub"), "folders": ["caches/old/boot"]}
    volume.write_plan(plan | {"weights": [repo], "side_files": [side_file]})
    assert volume.prepare().wait().code == 0
    assert volume.read_weights() == read_files(volume.directory / "hub/models--lab--old/snapshots" / commit) == files
    assert (volume.directory / "side-files/one").read_bytes() == b"{}"
    assert (volume.directory / "caches/old/boot").is_dir()


@pytest.mark.slow
def test_retry_delays_from_the_hub_apply_to_every_download(pods, hub):
    pods.write_plan(listed=False)
    hub.inject_fault("/api/*", Status(429, headers={"RateLimit": '"api";r=0;t=0'}))
    hub.inject_fault("*.safetensors", Status(503, retry_after=1))
    result = pods.prepare().wait()
    assert result.code == 0
    assert "HF_TOKEN in the Secret raises" in result.err
    limited, following = hub.requests[:2]
    assert limited.status == 429
    assert following.time - limited.time >= 1
    unavailable_request = next(request for request in hub.requests if request.status == 503)
    downloads = [request for request in hub.requests if "safetensors" in request.path]
    assert downloads[-1].time - unavailable_request.time >= 1


def test_a_bad_request_is_not_attributed_to_the_token(pods, hub):
    hub.inject_fault("*.safetensors", Status(400))
    failed_result = pods.prepare().wait()
    assert failed_result.code == 1
    assert "HTTP 400" in failed_result.err
    assert "HF_TOKEN" not in failed_result.err


@pytest.mark.slow
def test_a_large_file_is_fetched_in_bounded_ranges(hub, volume):
    data = bytes(256 << 20) + b"end"
    commit = hub.ensure_repo("lab/large").commit({"large.bin": data})
    file = {"place": "large", "size": len(data), "digest": File.from_bytes("large", data).digest}
    side_files = [file | {"urls": [f"/lab/large/resolve/{commit}/large.bin"]}]
    volume.write_plan(volume.plan(weights=()) | {"side_files": side_files})
    assert volume.prepare().wait().code == 0
    ranges = [request.headers.get("range") for request in hub.requests if request.is_cdn_request]
    assert ranges == ["bytes=0-268435455", "bytes=268435456-268435458"]

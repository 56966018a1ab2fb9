import os
import ssl
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx2
import pytest
from huggingface_hub import HfApi, errors
from support.hub import UNLIMITED, BitFlip, Hub, Stall, Status, Truncate, collect_files, create_certificate

DATA = os.urandom(400_000)


@pytest.fixture
def repo(hub):
    repo = hub.ensure_repo("Lab/Tiny", labels=["a", "b"])
    repo.commit({"config.json": "{}", "deep/er/model.bin": DATA, "empty": b""})
    return repo


@pytest.fixture
def api(hub):
    return HfApi(endpoint=hub.url, token=False)


@pytest.fixture
def client(hub, repo):
    base = f"{hub.url}/{repo.id}/resolve/main/deep/er/"
    with httpx2.Client(base_url=base, follow_redirects=True, trust_env=False) as client:
        yield client


def test_the_real_client_logs_in_and_downloads_a_private_snapshot(hub, repo, tmp_path):
    token = hub.create_token("bob")
    repo.private = True
    repo.allowed = {token}
    hub.page_size = 2
    repo.commit({"config.json": "[]"}, branch="release/1")
    script = (
        "import sys, huggingface_hub as hf; hf.login(sys.argv[1]); print(hf.whoami()['name']);"
        "print(hf.snapshot_download('lab/tiny', revision='release/1'))"
    )
    env = {"HOME": str(tmp_path), "HF_ENDPOINT": hub.url}
    user, directory = subprocess.check_output([sys.executable, "-c", script, token], env=env, text=True).split()

    files = {path: file.read_bytes() for path, file in collect_files(Path(directory)).items()}
    assert user == "bob"
    assert files == {"config.json": b"[]", "deep/er/model.bin": DATA, "empty": b""}
    assert {request.token for request in hub.requests if request.is_cdn_request} == {None}
    assert hub.sent_bytes.total() == len(DATA) + 2


def test_metadata(hub, repo, api):
    first = repo.resolve("main")
    repo.tag("v1")
    repo.commit({"empty": None})
    hub.ensure_repo("lab/hidden", private=True, labels=["a"])

    info = api.model_info("lab/tiny", revision="v1", files_metadata=True)
    assert (info.id, info.sha) == ("Lab/Tiny", first)
    assert [sibling.size for sibling in info.siblings] == [2, len(DATA), 0]
    assert info.siblings[0].blob_id == "9e26dfeeb6e641a33dae4961196235bdb965b21b"
    assert [entry.path for entry in api.list_repo_tree(repo.id)] == ["deep", "config.json"]
    assert [(tag.name, tag.target_commit) for tag in api.list_repo_refs(repo.id).tags] == [("v1", first)]
    assert [model.id for model in api.list_models(author="lab", filter=["a"], search="i")] == ["Lab/Tiny"]
    assert list(api.list_models(filter=["a", "c"])) == []


def test_error_responses_raise_the_client_exception_types(hub, repo, api, tmp_path):
    with pytest.raises(errors.RepositoryNotFoundError):
        api.model_info("lab/none")
    with pytest.raises(errors.RevisionNotFoundError):
        api.model_info(repo.id, revision="none")
    with pytest.raises(errors.EntryNotFoundError):
        api.hf_hub_download(repo.id, "none", cache_dir=tmp_path)
    repo.gated = True
    assert api.model_info(repo.id).gated
    with pytest.raises(errors.GatedRepoError):
        api.hf_hub_download(repo.id, "config.json", cache_dir=tmp_path)
    repo.private = True
    with pytest.raises(errors.RepositoryNotFoundError):
        api.model_info(repo.id, token=hub.create_token())


def test_ranges(hub, client):
    assert client.get("model.bin", headers={"Range": "bytes=5-9"}).content == DATA[5:10]
    assert client.get("model.bin", headers={"Range": "bytes=-3"}).content == DATA[-3:]
    assert client.get("model.bin", headers={"Range": f"bytes={len(DATA)}-"}).status_code == 416
    hub.ignore_range = True
    assert client.get("model.bin", headers={"Range": "bytes=5-9"}).content == DATA


def test_links_expire(hub, client):
    link = client.head("model.bin").url
    hub.expire_links()
    assert link.host == "localhost"
    assert client.get(link).status_code == 403
    assert client.get("model.bin").content == DATA


def test_faults_trigger_in_order_and_expire(hub, repo, client):
    hub.inject_fault("*.bin", Status(429, retry_after=7))
    flip = hub.inject_fault(repo.list_files()["deep/er/model.bin"], BitFlip(at=10))
    hub.inject_fault("*.bin", Truncate())
    hub.inject_fault("*.bin", Stall())
    hub.inject_fault("/api/*", Status(503), times=UNLIMITED)

    assert client.get("model.bin").headers["Retry-After"] == "7"
    assert client.get("model.bin").content == DATA[:10] + bytes([DATA[10] ^ 1]) + DATA[11:]
    with pytest.raises(httpx2.RemoteProtocolError):
        client.get("model.bin")
    with pytest.raises(httpx2.ReadTimeout):
        client.get("model.bin", timeout=1)
    assert client.get("model.bin").content == DATA
    assert [client.get(f"{hub.url}/api/models").status_code for _ in range(2)] == [503, 503]
    assert flip.trigger_count == 1


def test_the_hook_runs_as_bytes_are_sent(hub, client):
    sent_counts = []
    hub.on_send = lambda blob, sent: sent_counts.append(sent)
    client.get("model.bin")
    assert sent_counts[:2] == [1 << 16, 1 << 17]


@pytest.mark.parametrize("limit", [{"total": 4_000_000}, {"connection": 2_000_000}, {"latency": 0.1}])
def test_throttle_limits_the_transfer_rate(hub, client, limit):
    hub.throttle(**limit)
    start_time = time.monotonic()
    with ThreadPoolExecutor() as pool:
        assert [reply.content for reply in pool.map(client.get, ["model.bin"] * 2)] == [DATA] * 2
    assert time.monotonic() - start_time > 0.17


def test_hub_restarts_at_the_same_address(hub, client):
    client.get("model.bin")
    hub.stop()
    with pytest.raises(httpx2.TransportError):
        client.get("model.bin")
    hub.start()
    assert client.get("model.bin").content == DATA


def test_tls(tmp_path):
    tls = create_certificate(tmp_path)
    with Hub(tmp_path / "blobs", tls=tls) as hub:
        hub.ensure_repo("lab/tiny").commit({"model.bin": DATA})
        url = f"{hub.url}/lab/tiny/resolve/main/model.bin"
        with pytest.raises(httpx2.ConnectError):
            httpx2.get(url, trust_env=False)
        ssl_context = ssl.create_default_context(cafile=tls[0])
        assert httpx2.get(url, verify=ssl_context, follow_redirects=True, trust_env=False).content == DATA

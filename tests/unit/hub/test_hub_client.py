import pytest
from support.hub import UNLIMITED, BitFlip, Status

from ttmodel.errors import Error, RemoteUnavailableError
from ttmodel.events import ignore_event
from ttmodel.hub.client import Commit, HubClient, NoSuchRepoError, NoSuchRevisionError
from ttmodel.hub.token import Token
from ttmodel.settings import Settings
from ttmodel.transfer.http import HttpClient
from ttmodel.transfer.network import Network


@pytest.fixture
def client(hub, monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    client = HubClient(HttpClient(Network(Settings()), ignore_event))
    client.endpoint = hub.url
    client.token = None
    return client


def test_a_name_in_any_case_resolves_to_the_hubs_spelling(hub, client):
    commit = hub.ensure_repo("Lab/Tiny").commit({"a": "1"}, branch="feature/x")
    assert client.resolve("lab/tiny", "feature/x") == Commit("Lab/Tiny", commit)


def test_a_mistyped_revision_gets_a_suggestion(hub, client):
    hub.ensure_repo("lab/tiny").commit({"a": "1"}, branch="stable")
    with pytest.raises(NoSuchRevisionError, match="Did you mean `stable`"):
        client.resolve("lab/tiny", "stabel")


def test_a_paginated_listing_includes_each_files_checksum(hub, client):
    repo = hub.ensure_repo("lab/tiny")
    hub.page_size = 2
    commit = repo.commit({"a.bin": "1", "b.json": "2", "c/d e#?.txt": "3", "empty": ""})
    files = {file.path: file.digest.partition(":")[2] for file in client.iter_files(Commit(repo.id, commit))}
    assert files == {path: blob.etag for path, blob in repo.list_files().items()}
    assert client.read(Commit(repo.id, commit), "c/d e#?.txt") == b"3"


def test_a_listing_with_path_traversal_is_rejected(hub, client):
    commit = hub.ensure_repo("lab/tiny").commit({"../a": "1"})
    with pytest.raises(Error, match="outside its own directory"):
        list(client.iter_files(Commit("lab/tiny", commit)))


@pytest.mark.parametrize("path", ["small.json", "large.bin"])
def test_a_document_with_a_flipped_bit_is_read_again(hub, client, path):
    commit = hub.ensure_repo("lab/tiny").commit({path: "some text"})
    fault = hub.inject_fault(path, BitFlip())
    assert client.read(Commit("lab/tiny", commit), path) == b"some text"
    assert fault.trigger_count


def test_an_access_error_reports_the_token_source_but_not_its_value(hub, client):
    hub.ensure_repo("lab/tiny", private=True).commit({"a": "1"})
    client.token = Token(hub.create_token(), "HF_TOKEN")
    with pytest.raises(NoSuchRepoError, match="came from HF_TOKEN") as exc_info:
        client.resolve("lab/tiny", None)
    assert client.token.value not in f"{exc_info.value} {client.token}"


@pytest.mark.parametrize("status", [200, 503])
def test_a_non_hub_response_means_the_remote_is_unavailable(hub, client, status):
    hub.inject_fault("/api/*", Status(status, retry_after=0), times=UNLIMITED)
    with pytest.raises(RemoteUnavailableError, match="HF_ENDPOINT"):
        client.resolve("lab/tiny", None)


def test_a_revoked_token_is_reported_once_and_hides_no_public_repo(hub, client):
    events = []
    client.token = Token("hf_revoked", "HF_TOKEN")
    client.http.report = events.append
    hub.revoked.add("hf_revoked")
    commit = hub.ensure_repo("lab/tiny").commit({"a": "1"})
    assert client.read(client.resolve("lab/tiny", commit), "a") == b"1"
    assert [event.text for event in events] == [
        "The Hub does not accept the token from HF_TOKEN; continuing without it"
    ]
    with pytest.raises(NoSuchRepoError, match="does not accept the token"):
        client.resolve("lab/private", None)


def test_no_token_is_sent_for_reads_if_implicit_tokens_are_disabled(hub, client, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    client.token = Token(hub.create_token(), "HF_TOKEN")
    with pytest.raises(NoSuchRepoError, match="HF_HUB_DISABLE_IMPLICIT_TOKEN"):
        client.resolve("lab/private", None)
    assert [request.token for request in hub.requests] == [None]


def test_an_exhausted_rate_limit_is_reported_and_retried_after_its_reset(hub, client):
    events = []
    client.http.report = events.append
    hub.inject_fault("/api/*", Status(429, headers={"RateLimit": '"api";r=0;t=0'}))
    client.search_packages()
    assert "rate limit is used up (`tt-model login` raises it)" in events[0].text
    assert hub.requests[1].time >= hub.requests[0].time + 1
    assert "sort=lastModified" in hub.requests[1].query


def test_a_password_in_the_endpoint_is_not_shown(hub, client):
    client.endpoint = hub.url.replace("//", "//me:s3cret@")
    hub.inject_fault("/api/*", Status(200))
    with pytest.raises(RemoteUnavailableError, match=hub.url) as exc_info:
        client.resolve("lab/tiny", None)
    assert "s3cret" not in str(exc_info.value)

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import replace
from email.utils import formatdate

import pytest
from support.hub import UNLIMITED, BitFlip, Stall, Status, Truncate
from support.processes import wait_until
from support.pulls import MB, compute_sha256, generate_random_bytes

from ttmodel.errors import Error, IntegrityError, RemoteUnavailableError
from ttmodel.events import MessageEvent, ProgressEvent
from ttmodel.manifest.file import File
from ttmodel.remotes.directory import DirectoryDestination
from ttmodel.settings import Settings
from ttmodel.transfer.copy import MAX_CONNECTIONS, MAX_OPEN_FILES, copy_files
from ttmodel.transfer.http import HttpClient
from ttmodel.transfer.network import Network
from ttmodel.transfer.partial import MIN_CHUNK_SIZE, get_partial_path, read_received_counts
from ttmodel.transfer.protocols import Source
from ttmodel.transfer.transfer import MAX_RETRIES
from ttmodel.utils.locking import try_acquire_lock

LARGE_DATA = generate_random_bytes(2 * MIN_CHUNK_SIZE + 12345)
SMALL_DATA = LARGE_DATA[:200_000]


class HubSource(Source):
    """A source and HTTP endpoint for the fake Hub, whose files are copied to `directory` over several connections."""

    def __init__(self, hub, directory):
        self.hub = hub
        self.url = hub.url
        self.directory = directory
        self.events = []
        self.http = HttpClient(Network(Settings()), self.events.append)
        self.interrupted = threading.Event()

    def get_auth_headers(self):
        return {"Authorization": "Bearer secret"}

    def create_http_error(self, response):
        return Error(f"rejected with {response.status_code}", "Check the request.")

    def open(self, file, start, end):
        return self.http.stream(self, f"{self.url}/lab/files/resolve/main/{file.path}", start, end, "HEAD")

    def publish_file(self, data, name="a.bin"):
        self.hub.ensure_repo("lab/files").commit({name: data})
        return File.from_bytes(name, data)

    def copy(self, *files):
        copy_files(
            dict.fromkeys(files, self), ConcurrentDestination(self.directory, self.interrupted), self.events.append
        )

    @contextmanager
    def copy_in_background(self, *files):
        """Copy in the background, and interrupt the copy at the end of the block."""
        with ThreadPoolExecutor(1) as pool:
            future = pool.submit(self.copy, *files)
            try:
                yield future
            finally:
                self.interrupted.set()
                with suppress(Exception):
                    future.result()
                self.interrupted = threading.Event()

    def read_content(self, file):
        return (self.directory / file.path).read_bytes()

    def count_missing_bytes(self, file):
        return file.size - sum(read_received_counts(self.directory / file.path, file.size))

    @property
    def messages(self):
        return "\n".join(event.text for event in self.events if isinstance(event, MessageEvent))


class ConcurrentDestination(DirectoryDestination):
    """A destination that, like the store, writes several files concurrently and locks each one."""

    sequential = False

    def __init__(self, directory, interrupted):
        super().__init__(directory)
        self.interrupted = interrupted

    def write(self, transfer):
        def cancel_on_interrupt():
            self.interrupted.wait()
            transfer.cancelled.set()

        threading.Thread(target=cancel_on_interrupt, daemon=True).start()
        path = self.directory / transfer.file.path
        lock = transfer.wait_for_lock(path.with_suffix(".lock"), path)
        if lock:
            with lock:
                transfer.save(path)


@pytest.fixture
def source(hub, tmp_path, monkeypatch):
    monkeypatch.delenv("HF_HUB_DOWNLOAD_TIMEOUT", raising=False)
    monkeypatch.setenv("no_proxy", "*")
    return HubSource(hub, tmp_path / "files")


@pytest.mark.parametrize("supports_ranges", [True, False])
def test_files_of_every_size_arrive_with_each_byte_sent_once(source, hub, supports_ranges):
    hub.ignore_range = not supports_ranges
    sizes = [0, 1, MIN_CHUNK_SIZE, MIN_CHUNK_SIZE + 1, len(LARGE_DATA)]
    files = [source.publish_file(LARGE_DATA[:size], f"{size}.bin") for size in sizes]
    source.copy(*files)
    assert all(source.read_content(file) == LARGE_DATA[: file.size] for file in files)
    assert hub.sent_bytes.total() == sum(sizes)
    assert source.messages == ""
    assert source.events[-1] == ProgressEvent(sum(sizes), sum(sizes))
    assert not list(source.directory.glob("*.incomplete"))


def test_existing_file_is_not_requested(source, hub):
    file = source.publish_file(SMALL_DATA)
    source.copy(file)
    hub.reset_log()
    source.copy(file)
    assert hub.requests == []


def test_the_token_never_reaches_the_cdn(source, hub):
    hub.inject_fault("a.bin", Truncate())
    source.copy(source.publish_file(LARGE_DATA))
    assert {(request.is_cdn_request, request.token) for request in hub.requests} == {(False, "secret"), (True, None)}


def test_files_share_the_connection_limit_and_start_in_order(source, hub):
    files = [
        source.publish_file(generate_random_bytes(1000, number), f"{number}.bin")
        for number in range(3 * MAX_CONNECTIONS)
    ]
    fault = hub.inject_fault("*.bin", Stall(), times=UNLIMITED)
    with source.copy_in_background(*files):
        wait_until(lambda: fault.trigger_count >= MAX_CONNECTIONS)
        time.sleep(0.3)
        assert {f"sha256:{digest}" for digest in hub.sent_bytes} <= {file.digest for file in files[:MAX_OPEN_FILES]}
        assert fault.trigger_count == MAX_CONNECTIONS


def test_dropped_connection_resumes_at_the_last_received_byte(source, hub):
    hub.inject_fault("a.bin", Truncate(), times=3)
    file = source.publish_file(LARGE_DATA)
    source.copy(file)
    assert source.read_content(file) == LARGE_DATA
    assert hub.sent_bytes.total() == len(LARGE_DATA)
    assert "broke; retry 1" in source.messages


def test_retry_limit_resets_when_the_transfer_progresses(source, hub):
    fault = hub.inject_fault("a.bin", Truncate(), times=MAX_RETRIES + 1)
    file = source.publish_file(SMALL_DATA)
    source.copy(file)
    assert source.read_content(file) == SMALL_DATA
    assert fault.trigger_count == MAX_RETRIES + 1


def test_dropped_connection_is_retried_if_ranges_are_ignored(source, hub):
    hub.ignore_range = True
    hub.inject_fault("a.bin", Truncate(MIN_CHUNK_SIZE + 5))
    file = source.publish_file(LARGE_DATA)
    source.copy(file)
    assert source.read_content(file) == LARGE_DATA


def test_a_server_may_stop_honouring_ranges_in_the_middle_of_a_file(source, hub):
    hub.on_send = lambda *_: setattr(hub, "ignore_range", True)
    hub.inject_fault("a.bin", Truncate(100_000))
    file = source.publish_file(LARGE_DATA)
    source.copy(file)
    assert source.read_content(file) == LARGE_DATA
    assert "checksum" not in source.messages


def test_a_silent_socket_times_out_and_the_retry_is_shown(source, hub, monkeypatch):
    monkeypatch.setenv("HF_HUB_DOWNLOAD_TIMEOUT", "0.5")
    source.http = HttpClient(Network(Settings()), source.events.append)
    hub.inject_fault("a.bin", Stall(MB))
    file = source.publish_file(LARGE_DATA[: 2 * MB])
    source.copy(file)
    assert source.read_content(file) == LARGE_DATA[: 2 * MB]
    assert "sent nothing for 0.5s; retry 1" in source.messages
    assert any(request.headers.get("range", "").startswith(f"bytes={MB}-") for request in hub.requests)


@pytest.mark.parametrize("value", ["soon", "0", "-1", "nan"])
def test_invalid_timeout_is_rejected(monkeypatch, value):
    monkeypatch.setenv("HF_HUB_DOWNLOAD_TIMEOUT", value)
    with pytest.raises(Error, match="HF_HUB_DOWNLOAD_TIMEOUT"):
        HttpClient(Network(Settings()), print)


def test_retry_after_is_respected(source, hub):
    hub.inject_fault("a.bin", Status(429, retry_after=1))
    source.copy(source.publish_file(SMALL_DATA))
    rejected_index = next(index for index, request in enumerate(hub.requests) if request.status == 429)
    assert hub.requests[rejected_index + 1].time >= hub.requests[rejected_index].time + 1
    assert "HTTP 429; retry 1 of 6 in 1.0s" in source.messages


def test_hub_rate_limit_is_respected(source, hub):
    hub.inject_fault("a.bin", Status(429, headers={"RateLimit": '"resolvers";r=0;t=0'}))
    source.copy(source.publish_file(SMALL_DATA))
    rejected_index = next(index for index, request in enumerate(hub.requests) if request.status == 429)
    assert hub.requests[rejected_index + 1].time >= hub.requests[rejected_index].time + 1


@pytest.mark.parametrize("header", ["soon", "-3", "Thu, 01 Jan 99999999999999999999 00:00:00 GMT"])
def test_malformed_retry_after_is_ignored(source, hub, header):
    hub.inject_fault("a.bin", Status(503, retry_after=header))
    source.copy(source.publish_file(SMALL_DATA))
    assert "in 0.2s" in source.messages


@pytest.mark.parametrize("header", [lambda: 7200, lambda: formatdate(time.time() + 7230, usegmt=True)])
def test_very_long_retry_after_fails_and_reports_the_delay(source, hub, header):
    hub.inject_fault("a.bin", Status(429, retry_after=header()))
    file = source.publish_file(SMALL_DATA)
    with pytest.raises(RemoteUnavailableError, match="pause of 2h00m"):
        source.copy(file)
    source.copy(file)
    assert source.read_content(file) == SMALL_DATA


@pytest.mark.parametrize("status", [403, 429, 500, 503])
def test_retries_are_bounded(source, hub, status):
    fault = hub.inject_fault("/cdn/*", Status(status, retry_after=0), times=UNLIMITED)
    file = source.publish_file(SMALL_DATA)
    with pytest.raises(RemoteUnavailableError, match=f"HTTP {status}"):
        source.copy(file)
    assert fault.trigger_count == MAX_RETRIES + 1
    assert not (source.directory / file.path).exists()


def test_http_403_from_the_origin_is_not_retried(source, hub):
    hub.inject_fault("/lab/*", Status(403), times=UNLIMITED)
    with pytest.raises(Error, match="rejected with 403"):
        source.copy(source.publish_file(SMALL_DATA))
    assert len(hub.requests) == 1


def test_an_expired_link_is_renewed(source, hub):
    hub.inject_fault("a.bin", Truncate(100))
    file = source.publish_file(SMALL_DATA)
    source.copy(file)
    (source.directory / file.path).unlink()
    hub.expire_links()
    source.copy(file)
    assert source.read_content(file) == SMALL_DATA
    assert [request.status for request in hub.requests[-3:]] == [403, 302, 206]


def test_a_flipped_bit_is_fetched_again(source, hub):
    hub.inject_fault("a.bin", BitFlip())
    file = source.publish_file(LARGE_DATA)
    source.copy(file)
    assert source.read_content(file) == LARGE_DATA
    assert "does not match its checksum" in source.messages


def test_persistent_checksum_mismatch_leaves_no_file(source, hub):
    hub.inject_fault("a.bin", BitFlip(), times=UNLIMITED)
    file = source.publish_file(SMALL_DATA)
    with pytest.raises(IntegrityError, match="does not match its checksum"):
        source.copy(file)
    assert not (source.directory / file.path).exists()
    assert not get_partial_path(source.directory / file.path).exists()


@pytest.mark.parametrize("supports_ranges", [True, False])
def test_oversized_response_is_truncated_to_the_declared_size(source, hub, supports_ranges):
    hub.ignore_range = not supports_ranges
    file = replace(source.publish_file(LARGE_DATA), size=len(SMALL_DATA), digest=f"sha256:{compute_sha256(SMALL_DATA)}")
    source.copy(file)
    assert source.read_content(file) == SMALL_DATA


def test_a_copy_that_was_interrupted_resumes(source, hub):
    file = source.publish_file(LARGE_DATA)
    hub.inject_fault("a.bin", Stall(MIN_CHUNK_SIZE + 3 * MB))
    with source.copy_in_background(file):
        wait_until(lambda: source.count_missing_bytes(file) <= MIN_CHUNK_SIZE - MB)
    missing = source.count_missing_bytes(file)
    hub.reset_log()
    source.copy(file)
    assert source.read_content(file) == LARGE_DATA
    assert hub.sent_bytes.total() <= missing


def test_complete_partial_file_is_renamed_without_a_download(source, hub):
    file = source.publish_file(LARGE_DATA)
    source.directory.mkdir()
    get_partial_path(source.directory / file.path).write_bytes(LARGE_DATA)
    source.copy(file)
    assert source.read_content(file) == LARGE_DATA
    assert hub.requests == []


@pytest.mark.parametrize("extra", [-1000, 0, 3, 8, 64])
def test_corrupt_partial_file_is_downloaded_again(source, extra):
    file = source.publish_file(SMALL_DATA)
    source.directory.mkdir()
    get_partial_path(source.directory / file.path).write_bytes(generate_random_bytes(len(SMALL_DATA) + extra, seed=1))
    source.copy(file)
    assert source.read_content(file) == SMALL_DATA


def test_symlink_at_the_partial_path_is_not_followed(source, tmp_path):
    file = source.publish_file(SMALL_DATA)
    other = tmp_path / "other"
    other.write_bytes(bytes(len(SMALL_DATA)))
    source.directory.mkdir()
    get_partial_path(source.directory / file.path).symlink_to(other)
    source.copy(file)
    assert source.read_content(file) == SMALL_DATA
    assert other.read_bytes() == bytes(len(SMALL_DATA))


def test_locked_file_is_awaited_while_other_files_are_copied(source, hub):
    locked_file = source.publish_file(SMALL_DATA)
    unlocked_file = source.publish_file(b"free", "b.bin")
    with try_acquire_lock(source.directory / "a.lock"), source.copy_in_background(locked_file, unlocked_file) as future:
        wait_until(lambda: (source.directory / unlocked_file.path).exists() and source.messages)
        assert not future.done()
        (source.directory / locked_file.path).write_bytes(SMALL_DATA)
        future.result(timeout=30)
    assert source.messages == "Waiting for another process that is fetching a.bin"
    assert hub.sent_bytes.total() == len(b"free")

import gzip
import logging
import zlib
from concurrent.futures import ThreadPoolExecutor

import pytest

HEAD = b"POST /v1/completions HTTP/1.1\r\nHost: gateway\r\n"


def make_body(size):
    return b'{"model": "chat", "prompt": "'.ljust(size - 2, b"x") + b'"}'


def test_no_other_route_of_a_server_is_reachable(gateway_client):
    server = gateway_client.serve()
    for path in (
        *("/", "/tokenize", "/v1", "/v1/", "/v1x/a", "/V1/a", "//v1/a", "/v1//a", "/v1/a/", "/v1/./a", "/v1/../a"),
        *("/v1/a/..", "/v1/%2e%2e/a", "/v1/..%2fa", "/v1/a%2f..%2f..%2fb", "/v1/a\\..\\..\\b", "/v1/..;/a", "/v1/a#b"),
        f"http://127.0.0.1:{server.server_port}/v1/a",
    ):
        assert gateway_client.send(path=path).error_status in (400, 404), path
    wrong_method_replies = [
        gateway_client.get("/v1/completions"),
        gateway_client.send(path="/v1/models"),
        gateway_client.send(path="/health"),
    ]
    assert [(reply.error_status, reply.headers["Allow"]) for reply in wrong_method_replies] == [
        (405, "POST"),
        *[(405, "GET, HEAD")] * 2,
    ]
    assert gateway_client.get("/v1/models/absent").error_status == 404
    assert not server.received
    assert gateway_client.send(path="/v1/responses/resp_1/cancel?a=b%26c&d=/../e").status == 200
    assert server.received[0].path == "/v1/responses/resp_1/cancel?a=b%26c&d=/../e"


def test_a_replica_receives_its_api_key_and_no_client_credentials(gateway_client, caplog):
    caplog.set_level(logging.INFO)
    server = gateway_client.start_backend(
        lambda exchange: exchange.send_body(headers={"Set-Cookie": "a=b", "X-Request-Id": "7"})
    )
    secrets = dict.fromkeys(("Authorization", "Cookie", "Api-Key", "X-Api-Key", "Proxy-Authorization"), "secret")
    for api_key in (None, "own"):
        gateway_client.routes.update({"chat": [server.make_replica(api_key=api_key)]})
        reply = gateway_client.send(headers=secrets | {"X-Request-Id": "7", "User-Agent": b"\xff"})
        assert reply.headers["X-Request-Id"] == "7"
        assert "Set-Cookie" not in reply.headers
    headers_without_key, headers_with_key = (request.headers for request in server.received)
    assert set(headers_without_key) == {"Host", "Accept", "Content-Type", "Content-Length", "X-Request-Id"}
    assert set(headers_with_key) - set(headers_without_key) == {"Authorization"}
    assert headers_with_key["Authorization"] == "Bearer own"
    assert not caplog.records


def test_proxy_variables_and_redirects_are_not_followed(start_gateway, monkeypatch):
    other = start_gateway().start_backend()
    monkeypatch.setenv("http_proxy", other.make_replica().url)
    monkeypatch.setenv("no_proxy", "")
    gateway_client = start_gateway()
    server = gateway_client.serve(
        lambda exchange: exchange.send_body(status=307, headers={"Location": other.make_replica().url})
    )
    assert gateway_client.request_model("chat").error_status == 502
    assert len(server.received) == 1
    assert not other.received


def test_malformed_http_gets_an_openai_error_and_is_not_logged(gateway_client, caplog):
    caplog.set_level(logging.DEBUG)
    for rest in (b"Authorization: Bearer secret\x1b\0\r\n\r\n", b"Transfer-Encoding: chunked\r\n\r\nsecret\r\n"):
        assert gateway_client.read_response(gateway_client.send_raw(HEAD + rest)).error_status == 400
    assert "secret" not in caplog.text


def test_an_internal_error_is_logged_and_returns_500(gateway_client, caplog):
    gateway_client.routes.update({"chat": [gateway_client.start_backend().make_replica(is_running=lambda: 1 / 0)]})
    assert gateway_client.request_model("chat").error_status == 500
    assert "ZeroDivisionError" in caplog.text


def test_a_body_over_64_mb_is_rejected_before_100_continue(gateway_client):
    server = gateway_client.serve()
    request_head = HEAD + b"Expect: 100-continue\r\nContent-Length: %d\r\n\r\n"
    assert gateway_client.send_raw(request_head % 64_000_001).recv(12) == b"HTTP/1.1 413"
    client = gateway_client.send_raw(request_head % 64_000_000)
    body = make_body(64_000_000)
    assert client.recv(100) == b"HTTP/1.1 100 Continue\r\n\r\n"
    client.sendall(body)
    assert gateway_client.read_response(client).status == 200
    assert server.received[0].body == body


@pytest.mark.parametrize(
    ("encode", "encoding"),
    [(lambda body: iter([body]), "identity"), (gzip.compress, "gzip"), (zlib.compress, "deflate")],
)
def test_chunked_and_compressed_bodies_have_the_same_limit(start_gateway, encode, encoding):
    gateway_client = start_gateway(body_bytes=2_000_000)
    headers = {"Content-Encoding": encoding}
    server = gateway_client.serve()
    assert gateway_client.send(encode(make_body(2_000_000)), headers=headers).status == 200
    assert gateway_client.send(encode(make_body(2_000_001)), headers=headers).error_status == 413
    (request,) = server.received
    assert request.body == make_body(2_000_000)
    assert "Content-Encoding" not in request.headers


def test_an_undecodable_body_is_rejected(gateway_client):
    server = gateway_client.serve()
    compressed = gzip.compress(make_body(100))
    for body, encoding in (
        (compressed[:-4], "gzip"),
        (compressed + b"x", "gzip"),
        (b"{}", "gzip"),
        (compressed, "br"),
        (b"{", ""),
    ):
        assert gateway_client.send(body, headers={"Content-Encoding": encoding}).error_status == 400
    assert not server.received


def test_large_bodies_are_queued_and_small_bodies_bypass_the_queue(start_gateway):
    gateway_client = start_gateway(memory_budget_bytes=5_000_000)
    slow_backend = gateway_client.start_backend(lambda exchange: (exchange.wait_for_resume(), exchange.send_body()))
    fast_backend = gateway_client.start_backend()
    gateway_client.routes.update({"chat": [slow_backend.make_replica()], "small": [fast_backend.make_replica()]})
    with ThreadPoolExecutor(6) as pool:
        replies = pool.map(gateway_client.send, [make_body(2_000_000)] * 6)
        gateway_client.wait_until(lambda: len(slow_backend.received) >= 2)
        assert gateway_client.request_model("small").status == 200
        assert len(slow_backend.received) == 2
        slow_backend.resume_event.set()
        assert [reply.status for reply in replies] == [200] * 6


def test_memory_is_reserved_until_the_response_starts_or_the_client_disconnects(start_gateway):
    gateway_client = start_gateway(memory_budget_bytes=3_000_000, memory_wait_seconds=0.1)
    large_body = make_body(2_000_000)
    server = gateway_client.serve(lambda exchange: exchange.wait_for_resume())
    pending_connection = gateway_client.start_request(large_body)
    gateway_client.wait_until(lambda: server.received)
    rejected_reply = gateway_client.send(large_body)
    assert rejected_reply.error_status == 503
    assert rejected_reply.headers["Retry-After"]
    pending_connection.close()
    assert server.disconnect_event.wait(10)
    gateway_client.serve(lambda exchange: exchange.stream())
    assert [gateway_client.start_request(large_body).getresponse().readline() for _ in range(3)] == [b"first\n"] * 3


@pytest.mark.parametrize("limit", ["read_timeout_seconds", "upload_seconds"])
def test_a_stalled_upload_times_out(start_gateway, limit):
    gateway_client = start_gateway(**{limit: 0.05})
    assert (
        gateway_client.read_response(gateway_client.send_raw(HEAD + b"Content-Length: 100\r\n\r\n{")).error_status
        == 408
    )

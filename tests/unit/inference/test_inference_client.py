import logging
import socketserver
import time
from contextlib import contextmanager

import pytest
from support.hub import Hub, create_certificate
from support.model_server import MODEL, ModelServer
from support.proxies import serve_in_thread

from ttmodel.errors import Error, UsageError
from ttmodel.inference.client import InferenceClient, InferenceRequest, build_chat_request
from ttmodel.inference.concurrent import send_concurrently
from ttmodel.servers.requests import PreparedRequest
from ttmodel.settings import Settings
from ttmodel.transfer.network import Network

QUESTION = "What is the capital of France? Answer briefly."
both_transports = pytest.mark.parametrize(
    "send",
    [InferenceClient.send, lambda client, request: send_concurrently(client, [request])[0]],
    ids=["single", "concurrent"],
)


def create_client(url, timeout=30, key=None, **environ):
    return InferenceClient.from_url(Network(Settings(environ)), url, key, timeout)


@contextmanager
def serve_responses(*responses):
    """Serve `responses` (status lines and headers) in order, repeating the last. Record the `request_lines`."""

    def handle_connection(connection, address, server):
        server.request_lines.append(connection.recv(1 << 14).partition(b"\r")[0].decode())
        response = responses[min(len(server.request_lines), len(responses)) - 1]
        connection.sendall(f"HTTP/1.1 {response}\r\nContent-Length: 0\r\n\r\n".encode())

    with serve_in_thread(socketserver.ThreadingTCPServer(("127.0.0.1", 0), handle_connection)) as server:
        server.url = f"http://127.0.0.1:{server.server_address[1]}"
        server.request_lines = []
        yield server


@pytest.mark.parametrize("url", ["127.0.0.2:1", "http://127.0.0.2:1/v1/", "127.0.0.2:1/v1/chat/completions"])
def test_url_is_reduced_to_its_base_and_loopback_uses_no_proxy(url):
    client = create_client(url)
    assert (client.base_url, client.use_proxy) == ("http://127.0.0.2:1", False)


@pytest.mark.parametrize("url", ["ftp://127.0.0.1", "127.0.0.1:port", "http://[::1", "127.0.0.1:0"])
def test_an_invalid_url_is_a_usage_error(url):
    with pytest.raises(UsageError, match="not a URL"):
        create_client(url)


def test_model_list_requires_the_api_key_but_the_health_check_does_not():
    with ModelServer(key="open-sesame") as server:
        assert create_client(server.url, key="open-sesame").list_models() == {MODEL: 4096}
        assert create_client(server.url, key="schlüssel").is_healthy()
        with pytest.raises(Error, match="requires a valid API key"):
            create_client(server.url, key="wrong").list_models()
    assert not create_client(server.url).is_healthy()


@both_transports
@pytest.mark.parametrize(("defect", "error"), [("http 500", "HTTP 500"), ("breaks off", "ended"), ("hangs", "silent")])
def test_a_failure_is_stored_in_the_reply(send, defect, error):
    with ModelServer(defect) as server:
        client = create_client(server.url, timeout=0.5 if defect == "hangs" else 30)
        assert error in send(client, build_chat_request(MODEL, QUESTION, {"max_tokens": 9, "stream": True})).error
    assert "cannot connect" in send(client, InferenceRequest("/v1/models")).error


@pytest.mark.parametrize("stream", [False, True])
def test_prepared_request_streams_only_the_reply_text(stream):
    with ModelServer() as server:
        client = create_client(server.url)
        request = build_chat_request(MODEL, QUESTION, {"max_tokens": 64, "stream": stream})
        text = "".join(PreparedRequest(client, request).stream_text())
        assert "Paris" in text
        assert text == client.send(request).text


def test_health_check_ignores_retry_after_and_logs_only_status_changes(caplog):
    caplog.set_level(logging.DEBUG, "ttmodel")
    with serve_responses(*["503 -\r\nRetry-After: 20"] * 3, "200 -") as server:
        client = create_client(server.url)
        start_time = time.monotonic()
        assert [client.is_healthy() for _ in range(5)] == [False, False, False, True, True]
        client.list_models()
    assert time.monotonic() - start_time < 20
    polls = [line for line in caplog.messages if "/health" in line]
    assert polls == [f"GET {server.url}/health 503", f"GET {server.url}/health 200"]


@both_transports
def test_each_request_is_logged_without_its_key_or_query(send, caplog):
    caplog.set_level(logging.DEBUG, "ttmodel")
    with serve_responses("404 -") as server:
        send(create_client(server.url, key="secret-value"), InferenceRequest("/v1/models?signature=secret-value"))
    assert f"GET {server.url}/v1/models 404" in caplog.messages
    assert "secret-value" not in caplog.text


@both_transports
@pytest.mark.parametrize(
    ("use_proxy", "no_proxy", "status"), [(True, "", 202), (True, "127.0.0.1", 200), (False, "", 200)]
)
def test_the_proxy_variables_apply(send, use_proxy, no_proxy, status, monkeypatch):
    with serve_responses("200 -") as server, serve_responses("202 -") as proxy:
        monkeypatch.setenv("http_proxy", proxy.url.removeprefix("http://"))
        monkeypatch.setenv("no_proxy", no_proxy)
        assert (
            send(
                InferenceClient(Network(Settings()), server.url, None, 30, use_proxy), InferenceRequest("/health")
            ).status
            == status
        )


@both_transports
def test_a_private_ca_is_trusted_only_if_it_is_configured(send, tmp_path):
    files = create_certificate(tmp_path)
    with Hub(tmp_path / "blobs", tls=files) as server:
        assert "CERTIFICATE_VERIFY_FAILED" in send(create_client(server.url), InferenceRequest("/health")).error
        assert (
            send(create_client(server.url, REQUESTS_CA_BUNDLE=str(files[0])), InferenceRequest("/health")).status == 404
        )

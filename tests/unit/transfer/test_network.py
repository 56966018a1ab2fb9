"""Proxy and certificate settings, and the errors that report their faults."""

import socket
import socketserver
import subprocess

import pytest
from support.hub import Hub, create_certificate
from support.proxies import run_http_proxy, serve_in_thread

from ttmodel.errors import Error, RemoteUnavailableError
from ttmodel.events import ignore_event
from ttmodel.settings import Settings
from ttmodel.transfer.http import HttpClient, PlainEndpoint
from ttmodel.transfer.network import Network
from ttmodel.transfer.proxies import find_proxy
from ttmodel.transfer.retry import RetryableError


@pytest.fixture(scope="module")
def tls_hub(tmp_path_factory):
    directory = tmp_path_factory.mktemp("secure")
    files = create_certificate(directory)
    with Hub(directory / "hub", tls=files) as hub:
        hub.files = files
        hub.port = int(hub.url.rpartition(":")[2])
        yield hub


def request_models(url, **environ):
    http = HttpClient(Network(Settings({name: str(value) for name, value in environ.items()})), ignore_event)
    return http.request(PlainEndpoint(url), f"{url}/api/models")[1]


@pytest.mark.parametrize(
    ("no_proxy", "url", "is_direct"),
    [
        ("*", "https://hub.lab", True),
        ("other, .LAB", "https://hub.lab", True),
        ("*.lab", "https://a.hub.lab", True),
        ("b.lab", "https://hub.lab", False),
        ("hub.lab:443", "https://hub.lab", True),
        ("hub.lab:5000", "https://hub.lab", False),
        ("https://hub.lab/", "https://hub.lab", True),
        ("10.0.0.0/8", "https://10.1.2.3:5000", True),
        ("10.0.0.0/8,fd00::/8,[::1],<local>,a/b", "https://hub.lab", False),
        ("fd00::/8", "https://[fd00::1]", True),
        ("[::1]:5000", "https://[::1]:5000", True),
    ],
)
def test_no_proxy_accepts_common_formats(no_proxy, url, is_direct):
    assert (find_proxy(url, Settings({"HTTPS_PROXY": "proxy.lab:3128", "NO_PROXY": no_proxy})) is None) == is_direct


@pytest.mark.parametrize("url_template", ["{}", "http://{}/", "socks5://{}", "socks5h://{}", "socks://{}"])
def test_every_common_proxy_url_format_works(tls_hub, url_template):
    with run_http_proxy(tls_hub.port) as server:
        address = url_template.format(server.url.removeprefix("http://"))
        assert request_models(tls_hub.url, all_proxy=address, CURL_CA_BUNDLE=tls_hub.files[0]) == b"[]"
        assert server.targets


def test_proxy_errors_are_reported_without_the_password(tls_hub, hub):
    ca_variables = {"REQUESTS_CA_BUNDLE": tls_hub.files[0]}
    with run_http_proxy(tls_hub.port, login="me:s3cr/t") as server, socket.socket() as unused_socket:
        address = server.url.removeprefix("http://")
        assert request_models(tls_hub.url, HTTPS_PROXY=f"me:s3cr%2Ft@{address}", **ca_variables) == b"[]"
        unused_socket.bind(("127.0.0.1", 0))
        for url, value, expected_message in (
            (tls_hub.url, f"me:s3crXt@{address}", "needs a login"),
            (hub.url, f"me:s3crXt@{address}", "needs a login"),
            (tls_hub.url, f"http://me:s3cr/t@{address}", "percent-encode"),
            (tls_hub.url, f"socks4://me:s3crXt@{address}", "SOCKS 5"),
            (tls_hub.url, f"socks5://me:s3crXt@{address}", "proxy"),
            (tls_hub.url, f"me:s3crXt@127.0.0.1:{unused_socket.getsockname()[1]}", "cannot connect to the proxy"),
        ):
            with pytest.raises((Error, RetryableError), match=expected_message) as exc_info:
                request_models(url, ALL_PROXY=value, **ca_variables)
            assert "ALL_PROXY" in str(exc_info.value)
            assert "s3cr" not in str(exc_info.value)


@pytest.mark.parametrize("status", [403, 503])
def test_http_error_without_tls_mentions_the_proxy(hub, status):
    def reject_request(connection, address, server):
        connection.recv(1 << 14)
        connection.sendall(b"HTTP/1.1 %d No\r\nContent-Length: 0\r\nConnection: close\r\n\r\n" % status)

    with serve_in_thread(socketserver.ThreadingTCPServer(("127.0.0.1", 0), reject_request)) as server:
        settings = Settings({"http_proxy": f"127.0.0.1:{server.server_address[1]}"})
        with pytest.raises(Error, match=r"may come from the proxy .*http_proxy.* add 127.0.0.1 to NO_PROXY"):
            HttpClient(Network(settings), ignore_event, retry_enabled=False).fetch(
                PlainEndpoint(hub.url), hub.url, "The Hub"
            )


def test_each_certificate_error_is_reported(tls_hub, hub, tmp_path):
    def sign_certificate(name, *options):
        command = ["openssl", "x509", "-in", tls_hub.files[0], "-signkey", tls_hub.files[1], "-out", tmp_path / name]
        subprocess.run([*command, *options], check=True, capture_output=True)
        return tmp_path / name

    with pytest.raises(RemoteUnavailableError, match="is not trusted"):
        request_models(tls_hub.url)
    with pytest.raises(Error, match=r"REQUESTS_CA_BUNDLE is .*absent"):
        request_models(tls_hub.url, REQUESTS_CA_BUNDLE=tmp_path / "absent")
    with pytest.raises(RemoteUnavailableError, match="does not respond with TLS"):
        request_models(hub.url.replace("http:", "https:"))
    for file, expected_message in (
        (sign_certificate("old", "-days", "-1"), "has expired"),
        (sign_certificate("other", "-clrext"), "another"),
    ):
        with (
            Hub(tmp_path / "hub", tls=(file, tls_hub.files[1])) as faulty_hub,
            pytest.raises(RemoteUnavailableError, match=expected_message),
        ):
            request_models(faulty_hub.url, REQUESTS_CA_BUNDLE=file)

import http.client
import socket

import pytest

BODY = b'{"model": "chat"}'
REQUEST = b"POST /v1/completions HTTP/%s\r\nHost: gateway\r\nConnection: keep-alive\r\nContent-Length: 17\r\n\r\n"


def is_listener_closed(gateway_client):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", gateway_client.port)) != 0


def test_a_server_error_is_forwarded_and_not_retried(gateway_client):
    servers = [
        gateway_client.start_backend(lambda exchange: exchange.send_body(b"busy", 503, {"Retry-After": 9}))
        for _ in range(2)
    ]
    gateway_client.routes.update({"chat": [server.make_replica() for server in servers]})
    reply = gateway_client.request_model("chat")
    assert (reply.status, reply.body, reply.headers["Retry-After"]) == (503, b"busy", "9")
    assert sum(len(server.received) for server in servers) == 1


@pytest.mark.parametrize("behaviour", ["wait_for_resume", "stream"])
def test_a_client_disconnect_is_propagated_before_and_after_the_first_byte(gateway_client, behaviour):
    server = gateway_client.serve(lambda exchange: getattr(exchange, behaviour)())
    connection = gateway_client.start_request()
    gateway_client.wait_until(lambda: server.received)
    if behaviour == "stream":
        assert connection.getresponse().readline() == b"first\n"
    connection.close()
    assert server.disconnect_event.wait(10)
    gateway_client.wait_until(lambda: gateway_client.routes.count_in_flight(server.name) == 0)
    assert gateway_client.read_metrics("chat")["tt_model_errors_total server"] == 0


@pytest.mark.parametrize("close_method", ["close", "reset"])
@pytest.mark.parametrize("headers", [None, {"Content-Length": 100}], ids=["chunked", "sized"])
@pytest.mark.parametrize("version", [b"1.0", b"1.1"])
def test_a_truncated_response_is_truncated_for_the_client(gateway_client, close_method, headers, version):
    def send_truncated_response(exchange):
        exchange.send_head(headers=headers)
        exchange.send_chunk(b"first\n")
        exchange.wait_for_resume()
        getattr(exchange, close_method)()

    server = gateway_client.serve(send_truncated_response)
    with http.client.HTTPResponse(gateway_client.send_raw(REQUEST % version + BODY)) as response:
        response.begin()
        server.resume_event.set()
        with pytest.raises((http.client.IncompleteRead, ConnectionResetError)):
            response.read()
    assert gateway_client.read_metrics("chat")["tt_model_errors_total server"] == 1
    assert len(server.received) == 1


def test_a_complete_stream_ends_for_an_http_1_0_client(gateway_client):
    gateway_client.serve(lambda exchange: exchange.stream()).resume_event.set()
    assert gateway_client.read_response(gateway_client.send_raw(REQUEST % b"1.0" + BODY)).body == b"first\nlast\n"


def test_connections_to_a_server_are_reused_and_then_closed(gateway_client):
    connections = []
    gateway_client.serve(lambda exchange: (connections.append(exchange.connection), exchange.send_body()))
    connection = gateway_client.start_request()
    assert connection.getresponse().read() == b"{}"
    connection.request("POST", "/v1/completions", BODY)
    assert connection.getresponse().read() == b"{}"
    assert connections[0] is connections[1]
    gateway_client.wait_until(lambda: connections[0].fileno() == -1)


def test_shutdown_closes_the_listener_and_idle_connections_and_drains_requests(gateway_client):
    server = gateway_client.serve(lambda exchange: exchange.stream())
    idle = gateway_client.send_raw(b"")
    uploading = gateway_client.send_raw(REQUEST % b"1.1" + BODY[:5])
    stream = gateway_client.start_request().getresponse()
    gateway_client.stop.set()
    gateway_client.wait_until(lambda: is_listener_closed(gateway_client))
    assert idle.recv(1) == b""
    assert gateway_client.thread.is_alive()
    uploading.sendall(BODY[5:])
    server.resume_event.set()
    late_response = gateway_client.read_response(uploading)
    assert stream.read() == late_response.body == b"first\nlast\n"
    assert late_response.headers["Connection"] == "close"
    gateway_client.wait_until(lambda: not gateway_client.thread.is_alive())


def test_a_request_that_exceeds_the_drain_timeout_is_aborted(start_gateway):
    gateway_client = start_gateway(drain_seconds=0.2)
    server = gateway_client.serve(lambda exchange: exchange.stream())
    stream = gateway_client.start_request().getresponse()
    gateway_client.stop.set()
    with pytest.raises(http.client.IncompleteRead):
        stream.read()
    gateway_client.wait_until(lambda: not gateway_client.thread.is_alive())
    assert server.disconnect_event.wait(10)
    assert gateway_client.routes.count_in_flight(server.name) == 0

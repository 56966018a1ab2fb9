import json
import socket
import socketserver
import threading
import time
from dataclasses import replace

import openai
import pytest


def test_a_model_is_resolved_by_its_key_or_a_unique_name(gateway_client):
    chat = gateway_client.start_backend()
    code = gateway_client.start_backend()
    embed = gateway_client.start_backend()
    table = {
        "chat": chat.make_replica("shared"),
        "code": code.make_replica("shared", "chat"),
        "embed": embed.make_replica("a", "bge"),
    }
    gateway_client.routes.update({model: [replica] for model, replica in table.items()})
    assert [gateway_client.request_model(name).status for name in ("chat", "code", "embed", "bge")] == [200] * 4
    requested_models = [
        [json.loads(request.body)["model"] for request in server.received] for server in (chat, code, embed)
    ]
    assert requested_models == [["shared"], ["shared"], ["a", "bge"]]
    assert [gateway_client.request_model(name).error_status for name in ("shared", "absent", "", "\ud800")] == [404] * 4


def test_a_model_without_a_ready_and_running_replica_is_unavailable(gateway_client):
    server = gateway_client.start_backend()
    for replicas in ([], [server.make_replica(ready=False)], [server.make_replica("own", is_running=lambda: False)]):
        gateway_client.routes.update({"chat": replicas})
        reply = gateway_client.request_model("chat")
        assert reply.error_status == 503
        assert int(reply.headers["Retry-After"]) > 0
    assert gateway_client.request_model("own").error_status == 503
    assert not server.received


def test_ties_are_balanced_despite_other_requests_and_table_updates(gateway_client):
    servers = [gateway_client.start_backend() for _ in range(3)]
    other = gateway_client.start_backend()
    for _ in range(9):
        gateway_client.routes.update(
            {"chat": [server.make_replica() for server in servers], "other": [other.make_replica()]}
        )
        assert [gateway_client.request_model(name).status for name in ("chat", "other", "other")] == [200] * 3
    assert [len(server.received) for server in servers] == [3, 3, 3]


def test_a_busy_replica_is_avoided_and_stays_counted_after_removal(gateway_client):
    busy = gateway_client.serve(lambda exchange: exchange.stream())
    idle = gateway_client.start_backend()
    stream = gateway_client.start_request().getresponse()
    assert stream.readline() == b"first\n"
    gateway_client.routes.update({"chat": [busy.make_replica(), idle.make_replica()]})
    assert [gateway_client.request_model("chat").status for _ in range(4)] == [200] * 4
    assert len(idle.received) == 4
    gateway_client.routes.update({})
    assert gateway_client.routes.count_in_flight(busy.name) == 1
    assert gateway_client.request_model("chat").error_status == 404
    busy.resume_event.set()
    assert stream.read() == b"last\n"
    gateway_client.wait_until(lambda: gateway_client.routes.count_in_flight(busy.name) == 0)
    assert not gateway_client.read_metrics("chat")


def test_a_replica_removed_during_selection_gets_no_request(gateway_client):
    old = gateway_client.start_backend()
    new = gateway_client.start_backend()

    def is_running():
        gateway_client.routes.update({"chat": [new.make_replica()]})
        return True

    gateway_client.routes.update({"chat": [old.make_replica(is_running=is_running)]})
    assert gateway_client.request_model("chat").status == 200
    assert (len(old.received), len(new.received)) == (0, 1)


def test_a_connection_failure_is_retried_with_the_next_replicas_model_name(gateway_client, caplog):
    server = gateway_client.start_backend()
    body = b'{"model": "ch\\u0061t", "n": 1}'
    with socket.socket() as bound_socket:
        bound_socket.bind(("127.0.0.1", 0))
        unreachable_replica = replace(
            server.make_replica("other"), name="dead", url=f"http://127.0.0.1:{bound_socket.getsockname()[1]}"
        )
        gateway_client.routes.update({"chat": [unreachable_replica, server.make_replica("chat")]})
        assert gateway_client.send(body).status == 200
        assert server.received[0].body == body
        gateway_client.routes.update({"chat": [unreachable_replica]})
        assert gateway_client.request_model("chat").error_status == 503
    assert "Replica dead of `chat` did not accept" in caplog.text
    assert gateway_client.routes.count_in_flight("dead") == 0


@pytest.mark.parametrize("failure", ["close", "reset"])
@pytest.mark.parametrize("size", [10, 3_000_000])
def test_a_request_that_a_replica_read_is_not_retried(gateway_client, failure, size):
    failing_backend = gateway_client.start_backend(lambda exchange: getattr(exchange, failure)())
    healthy_backend = gateway_client.start_backend()
    gateway_client.routes.update({"chat": [failing_backend.make_replica(), healthy_backend.make_replica()]})
    body = json.dumps({"model": "chat", "prompt": "x" * size}).encode()
    assert gateway_client.send(body).error_status == 502
    assert (len(failing_backend.received), len(healthy_backend.received)) == (1, 0)


def test_a_crash_on_a_pooled_connection_is_not_retried(gateway_client):
    def shutdown_server(exchange):
        exchange.server.socket.shutdown(socket.SHUT_RDWR)
        exchange.close()

    failing_backend = gateway_client.serve()
    healthy_backend = gateway_client.start_backend()
    assert gateway_client.request_model("chat").status == 200
    failing_backend.behaviour = shutdown_server
    gateway_client.routes.update({})  # This resets the order of the replicas.
    gateway_client.routes.update({"chat": [failing_backend.make_replica(), healthy_backend.make_replica()]})
    assert gateway_client.request_model("chat").error_status == 502
    assert not healthy_backend.received


@pytest.mark.parametrize("close_delay", [0, 0.01])
@pytest.mark.parametrize("size", [10, 3_000_000])
def test_a_request_dropped_unread_by_a_port_proxy_is_retried(gateway_client, close_delay, size):
    class ProxyWithoutServer(socketserver.TCPServer):
        def process_request(self, request, client_address):
            time.sleep(close_delay)
            request.close()

    healthy_backend = gateway_client.start_backend()
    body = json.dumps({"model": "chat", "prompt": "x" * size}).encode()
    with ProxyWithoutServer(("127.0.0.1", 0), None) as proxy:
        threading.Thread(target=proxy.serve_forever, args=(0.005,), daemon=True).start()
        unreachable_replica = replace(
            healthy_backend.make_replica(), name="dead", url=f"http://127.0.0.1:{proxy.server_address[1]}"
        )
        gateway_client.routes.update({"chat": [unreachable_replica, healthy_backend.make_replica()]})
        statuses = [gateway_client.send(body).status for _ in range(10)]
        proxy.shutdown()
    assert statuses == [200] * 10
    assert [message.body for message in healthy_backend.received] == [body] * 10


@pytest.mark.parametrize("failure", ["close", "reset"])
def test_a_single_replica_that_closes_reused_connections_serves_every_request(gateway_client, failure):
    def serve_one_request(exchange):
        exchange.send_body()
        exchange.connection.recv(1, socket.MSG_PEEK)  # Close only after the next request arrives.
        getattr(exchange, failure)()

    server = gateway_client.serve(serve_one_request)
    assert [gateway_client.request_model("chat").status for _ in range(6)] == [200] * 6
    assert len(server.received) == 6


def test_a_single_replica_that_closes_a_new_connection_is_not_retried(gateway_client):
    server = gateway_client.serve(lambda exchange: exchange.close())
    assert gateway_client.request_model("chat").error_status == 502
    assert len(server.received) == 1


@pytest.mark.parametrize(
    ("delay_seconds", "partial_response"), [(0.3, b""), (0, b"HTTP/1.1 200 OK\r\nContent-"), (0, b"nonsense\r\n\r\n")]
)
def test_a_partially_processed_request_is_not_retried(gateway_client, delay_seconds, partial_response):
    def close_after_delay(exchange):
        time.sleep(delay_seconds)
        exchange.wfile.write(partial_response)
        exchange.close()

    failing_backend = gateway_client.start_backend(close_after_delay)
    healthy_backend = gateway_client.start_backend()
    gateway_client.routes.update({"chat": [failing_backend.make_replica(), healthy_backend.make_replica()]})
    assert gateway_client.request_model("chat").error_status == 502
    assert not healthy_backend.received


def test_metrics_are_labeled_by_routing_table_key(gateway_client):
    statuses = iter([200, 200, 400, 500])
    server = gateway_client.serve(lambda exchange: exchange.send_body(status=next(statuses)), names=["own"])
    assert gateway_client.read_metrics("chat")["tt_model_errors_total server"] == 0
    assert [gateway_client.request_model(name).status for name in ("chat", "own", "own", "chat", "absent")] == [
        200,
        200,
        400,
        500,
        404,
    ]
    for model in ("chat", "absent"):
        gateway_client.gateway.metrics.count_restart(model)
    expected = {
        "tt_model_requests_total": 4,
        "tt_model_errors_total client": 1,
        "tt_model_errors_total server": 1,
        "tt_model_time_to_first_byte_seconds_count": 2,
        "tt_model_ready_replicas": 1,
        "tt_model_restarts_total": 1,
    }
    assert expected.items() <= gateway_client.read_metrics("chat").items()
    assert not gateway_client.read_metrics("own")
    assert not gateway_client.read_metrics("absent")
    gateway_client.routes.update({"chat": [server.make_replica(is_running=lambda: False)]})
    assert gateway_client.request_model("chat").error_status == 503
    metrics = gateway_client.read_metrics("chat")
    assert (metrics["tt_model_ready_replicas"], metrics["tt_model_errors_total server"]) == (0, 2)


def test_the_openai_client_lists_streams_uploads_and_parses_errors(gateway_client):
    def send_response(exchange):
        if "audio" in exchange.path:
            return exchange.send_body(b'{"text": "heard"}')
        exchange.send_head()
        for token in ("Hel", "lo"):
            exchange.send_chunk(b'data: {"choices": [{"index": 0, "delta": {"content": "%s"}}]}\n\n' % token.encode())
        exchange.send_chunk(b"data: [DONE]\n\n")
        return exchange.send_chunk(b"")

    server = gateway_client.start_backend(send_response)
    gateway_client.routes.update({"chat": [server.make_replica("own")], "acme/down": []})
    url = f"http://127.0.0.1:{gateway_client.port}/v1"
    http_client = openai.DefaultHttpxClient(trust_env=False)
    with openai.OpenAI(base_url=url, api_key="unused", max_retries=0, http_client=http_client) as client:
        assert [model.id for model in client.models.list()] == ["chat", "acme/down"]
        assert client.models.retrieve("acme/down").id == "acme/down"
        stream = client.chat.completions.create(model="chat", messages=[], stream=True)
        assert "".join(chunk.choices[0].delta.content for chunk in stream) == "Hello"
        assert client.audio.transcriptions.create(model="chat", file=("a.wav", b"RIFF")).text == "heard"
        assert b'name="model"\r\n\r\nown\r\n' in server.received[-1].body
        with pytest.raises(openai.NotFoundError) as exc_info:
            client.embeddings.create(model="absent", input="text")
        assert exc_info.value.code == "model_not_found"

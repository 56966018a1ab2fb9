import hashlib

import httpx2
import openai
import pytest
from support.fake_server import RESPONSE_TEXT
from support.processes import wait_until

VLLM_COMMAND = "vllm serve lab/tiny --port 9000"


@pytest.fixture
def start_server(cli):
    """A function that starts a container and waits until its log contains `until`."""
    image = cli.stage(shape="classic").image
    image.load(cli.engine)
    cache = cli.directory / "cache"
    cache.mkdir()
    cache.chmod(0o777)

    def start_container(command=VLLM_COMMAND, until=b"startup complete", **env):
        container = cli.engine.containers.run(
            image.tag,
            command,
            detach=True,
            user="123456:123456",
            environment=env,
            ports={9000: ("127.0.0.1", None)},
            volumes=[f"{cache}:/cache"],
            devices=[f"{cli.host.get_path('/dev/tenstorrent/2')}:/dev/tenstorrent/2"],
        )
        wait_until(lambda: until in container.logs())
        return container

    return start_container


def test_chat_works_with_the_openai_client_and_an_api_key(cli, start_server):
    start_server(VLLM_API_KEY="secret")
    url = f"{cli.get_endpoint()}/v1"
    client = openai.OpenAI(base_url=url, api_key="secret", http_client=openai.DefaultHttpxClient(trust_env=False))
    request_body = {"model": client.models.list().data[0].id, "messages": [{"role": "user", "content": "Hi"}]}

    reply = client.chat.completions.create(**request_body)
    chunks = client.chat.completions.create(**request_body, stream=True)
    assert (reply.model, reply.choices[0].message.content, reply.echo) == ("lab/tiny", RESPONSE_TEXT, request_body)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == RESPONSE_TEXT
    assert httpx2.get(f"{url}/models", trust_env=False).status_code == 401


def test_inspect_reports_the_process_and_its_files(cli, start_server):
    container = start_server()
    server_info = cli.inspect()
    version = cli.inspect("/etc/version")
    assert (server_info["argv"], server_info["uid"], server_info["nodes"], server_info["boots"]) == (
        VLLM_COMMAND.split()[1:],
        123456,
        [2],
        1,
    )
    assert (version["sha256"], version["write"]) == (hashlib.sha256(b"1").hexdigest(), False)
    assert cli.inspect("/cache")["write"]
    container.stop()
    assert container.wait()["StatusCode"] == 0
    start_server()
    assert cli.inspect()["boots"] == 2


@pytest.mark.parametrize(
    ("command", "ready_line"),
    [
        ("python -m uvicorn --host 0.0.0.0 --port 9000 a:app", b"Application startup complete"),
        ("python -m models.common.readiness_check.run_vllm_server --port 9000", b"Server ready after"),
        ("http-server --port=9000", b'"event": "ready"'),
    ],
)
def test_every_kind_becomes_ready(cli, start_server, command, ready_line):
    start_server(command, until=ready_line)
    assert httpx2.get(f"{cli.get_endpoint()}/health", trust_env=False).status_code == 200


def test_a_scripted_crash_writes_its_log_and_exits_with_1(start_server):
    script = {"STAND_IN_PRINT": r"odd \xff", "STAND_IN_FLOOD": 100_000, "STAND_IN_CRASH": "Out of memory"}
    container = start_server(until=b"See root cause", **script)
    assert container.wait()["StatusCode"] == 1
    assert b"odd \xff" in container.logs() or "odd \ufffd".encode() in container.logs()
    assert len(container.logs(stderr=False)) > 100_000
    assert container.logs().partition(b"Out of memory")[2].count(b"\n") > 250


def test_a_silent_startup_grows_the_cache_and_ignores_sigterm(cli, start_server):
    container = start_server(
        until=b"Warming up", STAND_IN_DELAY="inf", STAND_IN_BUSY="cache", STAND_IN_SIGTERM="ignore"
    )
    wait_until(lambda: sum(file.stat().st_size for file in (cli.directory / "cache").iterdir()) > 20_000)
    container.stop(timeout=1)
    assert container.wait()["StatusCode"] == 137


def test_an_unresponsive_server_logs_the_ready_line_and_never_responds(cli, start_server):
    start_server(STAND_IN_DEAF=1)
    with pytest.raises(httpx2.TransportError):
        cli.inspect()

"""The llama.cpp starter: real llama.cpp on the CPU, with real weights."""

import httpx2
from support.stacks import Stack
from support.starter import LLAMA_STARTER, RECIPES, STARTER_TIMEOUT_SECONDS, publish_starter

API_KEY = "open-sesame"
WEIGHTS = RECIPES[LLAMA_STARTER]["weights"]
QUESTION = "What is the capital of France?"
CONVERSION_MESSAGE = b"Converting the weights"


def test_the_starter_is_described_before_it_is_built(cli):
    info = cli.run("info", LLAMA_STARTER, "--json").json
    assert not info["installed"]
    assert info["manifest"]["weights"]["revision"] == WEIGHTS["revision"]
    assert cli.hub.requests == []


def start_server(cli, *args, **options):
    result = cli.start("serve", *args, "--json", **options).wait(STARTER_TIMEOUT_SECONDS)
    assert result.code == 0, str(result)
    assert result.json["state"] == "ready"
    return result.json


def request_completion(server, prompt, key=None):
    messages = [{"role": "user", "content": prompt}]
    return httpx2.post(
        f"{server['endpoint'].removesuffix('/v1')}/v1/chat/completions",
        json={"model": server["model"], "messages": messages, "max_tokens": 16, "temperature": 0},
        headers={"Authorization": f"Bearer {key}"} if key else {},
        trust_env=False,
        timeout=STARTER_TIMEOUT_SECONDS,
    )


def get_reply_text(response):
    return response.raise_for_status().json()["choices"][0]["message"]["content"]


def stop_server(cli):
    """Stop the server and return its complete log."""
    log = cli.get_container().logs(stream=True, follow=True)
    assert [server["killed"] for server in cli.start("stop", "--json").wait(STARTER_TIMEOUT_SECONDS).json] == [False]
    assert cli.list_containers() == []
    return b"".join(log)


def serve_stack(cli):
    """llama.cpp closes its connection after each stream, which races with the gateway's reuse of it."""
    stack = Stack(cli).write(chat={"profile": "default"})
    result = cli.start("up", "-f", stack.file).wait(STARTER_TIMEOUT_SECONDS)
    assert result.code == 0, str(result)
    request = {"model": "chat", "messages": [{"role": "user", "content": QUESTION}], "max_tokens": 2, "stream": True}
    with httpx2.Client(base_url=stack.url, trust_env=False, timeout=STARTER_TIMEOUT_SECONDS) as client:
        replies = [client.post("/v1/chat/completions", json=request) for _ in range(30)]
    assert {(reply.status_code, reply.text.split()[-1]) for reply in replies} == {(200, "[DONE]")}
    cli.run("down", stack.name)


def serve_plain_model(cli, gguf, image):
    """Use a new home directory, so that only the image comes from the starter."""
    model = f"lab/{cli.name}-gguf"
    cli.hub.ensure_repo(model).commit({"smollm2-135m-instruct-Q8_0.gguf": gguf.read_bytes()})
    cli.create_home()
    assert start_server(cli, model, "--image", image)["model"] == model
    # `chat` samples, and a model of this size does not always reply correctly.
    replies = (cli.run("chat", model, stdin=QUESTION).out for _ in range(5))
    assert any("Paris" in reply for reply in replies)
    assert [server["killed"] for server in cli.run("stop", model, "--json").json] == [False]


def test_starter_converts_weights_once_and_its_image_serves_a_plain_model(cli):
    publish_starter(cli, LLAMA_STARTER)
    home = cli.create_home()
    cli.create_host("cpu")

    server = start_server(cli, cli.id)
    assert server["model"] == WEIGHTS["repo"]
    assert "Paris" in get_reply_text(request_completion(server, QUESTION))
    origin = {"Origin": "https://example.com"}
    for method in ("OPTIONS", "GET"):
        response = httpx2.request(method, f"{server['endpoint']}/v1/models", headers=origin, trust_env=False)
        assert "Access-Control-Allow-Origin" not in response.headers
    # A long prompt is the first to load MKL's kernels.
    reply = request_completion(server, "The river runs past the old mill and the green fields. " * 125 + QUESTION)
    assert "Paris" in get_reply_text(reply)
    assert reply.json()["usage"]["prompt_tokens"] >= 1500
    sweep = cli.start("bench", "--isl", "16", "--osl", "4", "--users", "1,2", "--json").wait(STARTER_TIMEOUT_SECONDS)
    assert [row["failed"] for row in sweep.json["rows"]] == [0, 0], str(sweep)
    assert CONVERSION_MESSAGE in stop_server(cli)
    (gguf,) = (home / ".cache/tt-model").rglob("*.gguf")
    original_mtime = gguf.stat().st_mtime_ns

    server = start_server(cli, cli.id, env={"TT_MODEL_API_KEY": API_KEY})
    assert [request_completion(server, QUESTION, key).status_code for key in (None, "wrong")] == [401, 401]
    assert "Paris" in get_reply_text(request_completion(server, QUESTION, API_KEY))
    assert CONVERSION_MESSAGE not in stop_server(cli)
    assert gguf.stat().st_mtime_ns == original_mtime

    (image,) = cli.list_images()
    serve_stack(cli)
    serve_plain_model(cli, gguf, image)

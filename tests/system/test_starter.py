"""The starter package: real vLLM on the CPU, with real weights."""

import re

import httpx2
import pytest
from support.schedules import IS_FULL_RUN
from support.stacks import Stack
from support.starter import RECIPE, STARTER, STARTER_TIMEOUT_SECONDS, publish_starter

API_KEY = "open-sesame"


def test_the_starter_is_described_before_it_is_built(cli):
    profiles = cli.run("profiles", STARTER, "--json").json
    assert [(profile["name"], profile["default"]) for profile in profiles] == [("eager", True), ("compiled", False)]
    info = cli.run("info", STARTER, "--json").json
    assert not info["installed"]
    assert info["manifest"]["weights"]["revision"] == RECIPE["weights"]["revision"]
    assert cli.hub.requests == []


def test_invalid_request_is_rejected_before_the_starter_is_built(cli):
    assert "compiled" in cli.run_expecting_failure("serve", STARTER, "--profile", "compield").err
    assert f"tt-model pull {STARTER}" in cli.run_expecting_failure("serve", STARTER, "--print").err
    assert re.match("error: .*--local-only", cli.run_expecting_failure("serve", STARTER, "--local-only").err)
    assert "has no revisions" in cli.run_expecting_failure("pull", f"{STARTER}@v2").err
    assert STARTER in cli.run_expecting_failure("serve", "smollm2-135m").err


def run_chat_session(cli, *flags):
    """Start the server, send chat requests and stop it. Return the log that `--follow` showed."""
    from openai import DefaultHttpxClient, OpenAI

    served = cli.start("serve", cli.id, "--follow", *flags, env={"TT_MODEL_API_KEY": API_KEY}).wait(
        STARTER_TIMEOUT_SECONDS
    )
    assert served.code == 0, str(served)
    endpoint, model = (re.search(rf"{label} +(\S+)", served.out)[1] for label in ("Endpoint", "Model"))
    assert model == "HuggingFaceTB/SmolLM2-135M-Instruct"
    with OpenAI(base_url=endpoint, api_key=API_KEY, http_client=DefaultHttpxClient(trust_env=False)) as client:
        messages = [{"role": "user", "content": "What is the capital of France?"}]
        reply = client.chat.completions.create(model=model, messages=messages, max_tokens=16, temperature=0)
    assert "Paris" in reply.choices[0].message.content
    with httpx2.Client(
        base_url=endpoint.removesuffix("/v1"), trust_env=False, timeout=STARTER_TIMEOUT_SECONDS
    ) as client:
        body = {"model": model, "messages": messages, "max_tokens": 1}
        header_variants = ({}, {"Authorization": "Bearer wrong"}, {"Authorization": f"Bearer {API_KEY}"})
        assert [client.post("/invocations", json=body, headers=headers).status_code for headers in header_variants] == [
            401,
            401,
            200,
        ]
        assert [client.get(path).status_code for path in ("/health", "/metrics", "/version")] == [200, 200, 401]
    log = cli.get_container().logs(stream=True, follow=True)
    assert [server["killed"] for server in cli.start("stop", "--json").wait(STARTER_TIMEOUT_SECONDS).json] == [False]
    full_log = b"".join(log)
    assert b"'shutdown_timeout': 100" in full_log
    assert b"force killing" not in full_log
    assert cli.list_containers() == []
    return served.err


def run_qualification(cli):
    """Qualify with a tool parser that the model was not trained for, and few tokens, since a CPU is slow."""
    flags = ("--max-model-len", "512", "--enable-auto-tool-choice", "--tool-call-parser", "hermes")
    assert cli.start("serve", cli.id, *flags).wait(STARTER_TIMEOUT_SECONDS).code == 0
    result = cli.start("qualify", cli.id, "--max-tokens", "32", "--json").wait(STARTER_TIMEOUT_SECONDS)
    assert result.code == 1, str(result)
    assert not result.json["qualified"], str(result)
    outcomes = {check["name"]: check["outcome"] for check in result.json["checks"]}
    assert "error" not in outcomes.values(), str(result)
    assert "skipped" not in outcomes.values(), str(result)
    assert outcomes["tool-schemas"] != "passed"
    for name in ("chat", "streaming", "responses-api", "context-limit", "host-restored"):
        assert outcomes[name] == "passed", str(result)
    # A model of this size sometimes continues a random prompt by repeating it.
    [capacity] = [check for check in result.json["checks"] if check["name"] == "capacity"]
    assert capacity["outcome"] == "passed" or (capacity["outcome"] == "wrong" and "came back" in capacity["detail"])
    cli.run("stop")


def stream_through_gateway(cli):
    from openai import AuthenticationError, DefaultHttpxClient, OpenAI

    stack = Stack(cli).write({"api_keys": "keys.txt"}, chat={"profile": "eager"})
    stack.file.with_name("keys.txt").write_text(API_KEY)
    result = cli.start("up", "-f", stack.file).wait(STARTER_TIMEOUT_SECONDS)
    assert result.code == 0, str(result)
    with OpenAI(base_url=f"{stack.url}/v1", api_key=API_KEY, http_client=DefaultHttpxClient(trust_env=False)) as client:
        assert [model.id for model in client.models.list()] == ["chat"]
        messages = [{"role": "user", "content": "What is the capital of France?"}]
        chunks = client.chat.completions.create(
            model="chat", messages=messages, max_tokens=16, temperature=0, stream=True
        )
        deltas = [chunk.choices[0].delta.content for chunk in chunks if chunk.choices[0].delta.content]
        assert len(deltas) > 1
        assert "Paris" in "".join(deltas)
        with pytest.raises(AuthenticationError):
            client.with_options(api_key="wrong").models.list()
    assert [
        server["killed"] for server in cli.start("down", stack.name, "--json").wait(STARTER_TIMEOUT_SECONDS).json
    ] == [False]


def serve_plain_model(cli):
    """Serve the model in the starter's image, with none of the recipe's settings."""
    model = RECIPE["weights"]["repo"]
    (image,) = cli.list_images()
    try:
        served = cli.start("serve", model, "--image", image, "--name", cli.name).wait(STARTER_TIMEOUT_SECONDS)
        assert served.code == 0, str(served)
        assert "Paris" in cli.run("chat", model, stdin="What is the capital of France? Answer in one word.").out
    finally:
        cli.start("stop", model, "--name", cli.name).wait(STARTER_TIMEOUT_SECONDS)
        cli.start("rm", model).wait()
    assert cli.list_images() == [image]


def get_kernel_mtimes(home):
    """Return the modification time of each library in the compile cache."""
    return {file: file.stat().st_mtime_ns for file in (home / ".cache/tt-model").rglob("*.so")}


def test_the_starter_is_built_pulled_and_served(cli):
    """Each start of vLLM takes minutes, so only `scripts/test --full` goes on after the first one."""
    publish_starter(cli)
    home = cli.create_home()
    cli.create_host("cpu")
    assert cli.list_images() == []

    pulled = cli.start("pull", cli.id, "--with-weights", "--json").wait(STARTER_TIMEOUT_SECONDS)
    assert pulled.code == 0, str(pulled)
    assert pulled.json["weights"] == "present"
    if IS_FULL_RUN:
        serve_plain_model(cli)
    cli.hub.stop()
    assert "Application startup complete" in run_chat_session(cli)
    if IS_FULL_RUN:
        run_qualification(cli)
        stream_through_gateway(cli)
        assert_compiles_only_once(cli, home)


def assert_compiles_only_once(cli, home):
    before = get_kernel_mtimes(home)
    run_chat_session(cli, "--profile", "compiled")
    compiled = get_kernel_mtimes(home)
    assert compiled.keys() > before.keys()
    run_chat_session(cli, "--profile", "compiled")
    assert get_kernel_mtimes(home) == compiled

    cli.run("save", "-o", "starter.tar", "--with-weights", "--with-cache")
    home = cli.create_home()
    cli.run("load", "starter.tar", "--with-cache")
    (cli.cwd / "starter.tar").unlink()
    loaded = get_kernel_mtimes(home)
    assert "warm compile cache" in run_chat_session(cli, "--profile", "compiled")
    assert get_kernel_mtimes(home) == loaded
    assert len(loaded) == len(compiled)

import socket

import pytest
from support.fake_server import RESPONSE_TEXT
from support.scripted_server import ScriptedServer
from support.stacks import Stack


@pytest.mark.smoke
def test_curl_discovers_the_server_and_adds_unknown_flags_to_the_body(cli):
    cli.publish()
    cli.run("serve", cli.id, "--served-model-name", "alias", env={"TT_MODEL_API_KEY": "open-sesame"})
    response = cli.run("curl", "--temperature", "0.5", "It's a prompt", '--stop=["x"]', "--top-p", "1", "--json").json
    assert response["choices"][0]["message"]["content"] == RESPONSE_TEXT
    assert response["echo"] == {
        "model": "alias",
        "messages": [{"role": "user", "content": "It's a prompt"}],
        "max_tokens": 64,
        "temperature": 0.5,
        "stop": ["x"],
        "top_p": 1,
    }
    assert cli.run("curl", "--stream", "Hello there").out.split()[-1] == "[DONE]"

    command = cli.run("curl", "It's a prompt", "--print").out
    assert "open-sesame" not in command
    assert RESPONSE_TEXT in cli.run("-c", command, program="sh", env={"TT_MODEL_API_KEY": "open-sesame"}).out
    assert "does not exist" in cli.run_expecting_failure("curl", "--model", "other").err
    assert (
        "TT_MODEL_API_KEY"
        in cli.run_expecting_failure("curl", "--base-url", f"{cli.get_endpoint()}/v1/chat/completions").err
    )


def test_curl_reports_an_unreachable_or_starting_server(cli):
    with socket.socket() as unused_socket:
        unused_socket.bind(("127.0.0.1", 0))
        env = {"TT_MODEL_BASE_URL": f"127.0.0.1:{unused_socket.getsockname()[1]}"}
        assert (
            f"No server responds at http://{env['TT_MODEL_BASE_URL']}" in cli.run_expecting_failure("curl", env=env).err
        )
        assert cli.run_expecting_failure("curl", "two", "words", env=env).code == 2
        assert "TT_MODEL_API_KEY" in cli.run_expecting_failure("curl", env=env | {"TT_MODEL_API_KEY": "schlüssel"}).err
    cli.publish(env={"STAND_IN_DELAY": "inf"})
    cli.run("serve", cli.id, "--detach")
    assert "still starting" in cli.run_expecting_failure("curl").err


def test_a_server_is_chosen_by_its_model_name_or_profile(cli):
    def get_responding_model(*args):
        return cli.run("curl", *args).json["model"]

    cli.publish()
    cli.run("serve", cli.id, "--profile", "p150", "--served-model-name", "plain")
    assert get_responding_model("--model", cli.id) == get_responding_model("--model", cli.name) == "plain"
    cli.run("serve", cli.id, "--profile", "p150", "--name", "a", "--served-model-name", "named")
    cli.run("serve", cli.id, "--profile", "p150x2", "--served-model-name", "large")
    assert get_responding_model("--model", "named") == get_responding_model("--name", "a") == "named"
    assert get_responding_model("--profile", "p150") == "plain"
    assert get_responding_model("--model", cli.id, "--profile", "p150x2") == "large"
    for args, code in (([], 2), (["--model", cli.id], 2), (["--model", "other"], 1), (["--name", "b"], 1)):
        result = cli.run_expecting_failure("curl", *args)
        assert result.code == code
        assert "--model large" in result.err
    cli.env["TT_MODEL_BASE_URL"] = cli.hub.url
    assert get_responding_model("--name", "a") == "named"


def test_the_replicas_of_a_stacks_model_count_as_one_server(cli):
    cli.publish()
    Stack(cli).write(talk={"replicas": 2}, other={"args": ["--served-model-name", "second"]}).run_up()
    assert cli.run("curl", "--model", "other").json["model"] == "second"
    for flag in ("--model", "--name"):
        assert cli.run("curl", flag, "talk").json["model"] != "second"
    assert cli.run("chat", "--model", "talk", stdin="Hi").out == f"{RESPONSE_TEXT}\n"
    assert cli.run_expecting_failure("curl").code == 2


def test_custom_path_gets_only_the_model_and_the_fields(cli):
    with ScriptedServer({"data": [0.5]}) as server:
        fields = ("--input", "some text", "--", "--name", "n", "--profile", "p", "--path", "x")
        assert cli.run("curl", "--base-url", server.url, "--path", "/v1/embeddings", *fields).json == {"data": [0.5]}
    body = {"model": "rules", "input": "some text", "name": "n", "profile": "p", "path": "x"}
    assert server.requests[-1] == ("/v1/embeddings", body)


def test_a_path_cannot_change_the_host(cli):
    with ScriptedServer() as server:
        other_host = cli.hub.url.removeprefix("http://")
        for path in (f"@{other_host}/x", f"//{other_host}/x", cli.hub.url, ":1/x", "/a b", ""):
            assert cli.run_expecting_failure("curl", "--base-url", server.url, "--path", path).code == 2
        assert not server.requests
        assert not cli.hub.requests
        command = cli.run("curl", "--base-url", server.url, "--path", "v1/score", "--print").out
    assert f"{server.url}/v1/score " in command

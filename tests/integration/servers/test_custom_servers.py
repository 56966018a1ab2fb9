import json
import subprocess

import httpx2
import pytest
import yaml
from support.manifests import make_http_server_edit
from support.processes import wait_until
from support.stacks import Stack

POST_EXAMPLE = {"name": "embed", "path": "/echo", "body": {"input": 'a cat\'s "hat" $HOME', "size": 1}}
GET_EXAMPLE = {"name": "look up", "path": "/echo?ids=[1]"}


def publish_http_server(cli, *args, env=None, **options):
    return cli.publish(kind="http-server", env=env, edit=make_http_server_edit(*args, **options))


def list_states(cli):
    return [server["state"] for server in json.loads(cli.run("ps", "--json").out) if server["package"] == cli.id]


def inject_server_fault(cli, fault):
    def try_request():
        try:
            return httpx2.get(f"{cli.get_endpoint()}/misbehave?{fault}", trust_env=False).is_success
        except httpx2.TransportError:
            return False

    wait_until(try_request)


@pytest.mark.smoke
def test_fixed_port_is_mapped_to_a_host_port_and_weights_are_optional(cli):
    publish_http_server(cli, {"command": ["http-server", "--port", "8123"]}, weights=False, port=8123)
    cli.run("serve", cli.id)
    port = cli.get_endpoint().rpartition(":")[2]
    assert port != "8123"
    assert "TT_MODEL_WEIGHTS_DIR" not in cli.inspect()["env"]
    mapping = f"127.0.0.1:{port}:8123"
    assert mapping in cli.run("serve", cli.id, "--print").out
    assert mapping in cli.run("export", "systemd", cli.id).out
    assert yaml.safe_load(cli.run("export", "compose", cli.id).out)["services"]["server"]["ports"] == [mapping]


def test_readiness_requires_200_on_the_health_path_even_without_the_index(cli):
    publish_http_server(cli, {"ready_line": '"event": "ready"'}, health="/ready")
    message = cli.run_expecting_failure("serve", cli.id, "--timeout", "2").err
    assert "Waiting for a 200 on /ready" in message
    assert "/ready responds with HTTP 500" in message
    assert list_states(cli) == ["starting"]
    inject_server_fault(cli, "recover")
    cli.run("serve", cli.id)
    inject_server_fault(cli, "relapse")
    assert list_states(cli) == ["unhealthy"]
    cli.create_home()
    inject_server_fault(cli, "recover")
    assert list_states(cli) == ["ready"]


def test_health_200_means_ready_without_a_ready_line_and_weights_are_mounted(cli):
    publish_http_server(
        cli, {"command": ["http-server", "--port={port}", "{weights}"]}, env={"STAND_IN_READY": "listening"}
    )
    assert "Waiting for a 200 on /health or" in cli.run("serve", cli.id, "--timeout", "30").err
    inspection = cli.inspect()
    assert inspection["argv"][-1] == inspection["env"]["TT_MODEL_WEIGHTS_DIR"]
    assert "config.json" in cli.inspect(inspection["argv"][-1])["entries"]


def test_timeout_names_the_expected_port_if_the_server_uses_another(cli):
    publish_http_server(cli, {"command": ["http-server", "--port", "8123"]}, port=8124, health="/health")
    assert "Nothing responds on port 8124" in cli.run_expecting_failure("serve", cli.id, "--timeout", "1").err


def test_settings_are_saved_after_the_health_check_passes(cli):
    publish_http_server(cli, health="/health")
    cli.run("serve", cli.id, "--env", "COLOUR=red")
    cli.get_container().kill()
    wait_until(lambda: list_states(cli) == ["exited"])
    cli.run("serve", cli.id)
    cli.run("restart", cli.id)
    assert cli.inspect()["env"]["COLOUR"] == "red"


def test_serve_warns_when_it_discards_settings_that_were_never_ready(cli):
    publish_http_server(cli, health="/health")
    cli.run("serve", cli.id, "--detach", "--env", "STAND_IN_DELAY=inf")
    cli.get_container().kill()
    wait_until(lambda: cli.list_containers()[0].status == "exited")
    assert "was never seen ready" in cli.run("serve", cli.id).err


def test_health_request_includes_the_api_key(cli):
    cli.publish(kind="vllm", edit=lambda manifest: manifest.update(extensions={"version": 2, "health": "/v1/models"}))
    cli.run("serve", cli.id, "--timeout", "30", env={"TT_MODEL_API_KEY": "sesame"})
    assert list_states(cli) == ["ready"]


def test_examples_appear_in_the_hint_and_are_sent_by_name(cli):
    publish_http_server(cli, examples=[POST_EXAMPLE, GET_EXAMPLE])
    hint = cli.run("serve", cli.id).out
    assert "--example 'look up'" in hint
    assert "chat" not in hint

    def send_example(*args):
        return json.loads(cli.run("curl", "--example", *args).out)

    def run_in_shell(command):
        return json.loads(subprocess.run(["sh", "-c", command], env=cli.env, capture_output=True, check=True).stdout)

    assert (
        send_example("embed")["body"] == run_in_shell(hint.partition("with curl:")[2])["body"] == POST_EXAMPLE["body"]
    )
    assert send_example("embed", "--size", "2", "--base-url", cli.get_endpoint())["body"] == POST_EXAMPLE["body"] | {
        "size": 2
    }
    curl_command = cli.run("curl", "--example", "look up", "--print").out
    assert send_example("look up") == run_in_shell(curl_command) == {"method": "GET", "query": "ids=[1]", "body": None}
    assert "Did you mean `embed`" in cli.run_expecting_failure("curl", "--example", "embd").err
    assert "no fields" in cli.run_expecting_failure("curl", "--example", "look up", "--size", "2").err
    assert cli.run_expecting_failure("curl", "Hello", "--example", "embed").code == 2


def test_stack_routes_to_a_fixed_port_only_while_the_server_is_healthy(cli):
    publish_http_server(cli, weights=False, port=8123, health="/ready")
    stack = Stack(cli).write(chat={"profile": "cpu"})
    up_process = cli.start("up", "-f", stack.file)
    wait_until(lambda: stack.list_replicas())
    assert not stack.is_responding("chat")
    inject_server_fault(cli, "recover")
    assert up_process.wait().code == 0
    assert stack.is_responding("chat")
    inject_server_fault(cli, "relapse")
    wait_until(lambda: stack.post("chat").status_code == 503)


def test_export_reports_that_fetching_weights_in_a_pod_requires_python(cli):
    export_arguments = ("export", "kubernetes", "--image", f"127.0.0.1:9/tiny@sha256:{'1' * 64}")
    result = cli.run(*export_arguments, cli.stage(kind="http-server", edit=make_http_server_edit()).directory)
    assert "initContainers" in result.out
    assert "python3" in result.err
    assert (
        "python"
        not in cli.run(
            *export_arguments, cli.stage(kind="http-server", edit=make_http_server_edit(weights=False)).directory
        ).out
    )

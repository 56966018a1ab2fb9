"""Who can reach a stack's gateway and its replicas, after each kind of `up`."""

import json
import re
import shlex
import socket

import httpx2
import pytest
from support.processes import wait_until
from support.stacks import Chips, Stack, find_free_port, inject_fault

KEYS_FILE = {"api_keys": "keys.txt"}
BROKEN_MODEL = {"env": {"STAND_IN_CRASH": "ValueError: the pool is too small"}}


@pytest.fixture
def cli(forking_cli):
    return forking_cli


@pytest.fixture
def stack(cli):
    cli.publish()
    stack = Stack(cli)
    stack.file.with_name("keys.txt").write_text("client-key  # alice\n")
    return stack


def run_up_with_key(stack, api_key):
    return stack.cli.run("up", "-f", stack.file, env={"TT_MODEL_API_KEY": api_key})


def get_gateway_statuses(stack, *keys):
    return [stack.post("chat", key).status_code for key in keys]


def get_replica_statuses(stack):
    """Return the status of a request without a key on each replica's own port."""
    urls = [f"{stack.cli.get_endpoint(replica)}/v1/models" for replica in stack.list_replicas()]
    return [httpx2.get(url, trust_env=False).status_code for url in urls]


def find_files_containing(directory, text):
    return [path for path in directory.rglob("*") if path.is_file() and text.encode() in path.read_bytes()]


def test_adding_api_keys_replaces_each_open_replica_once(stack):
    stack.write(chat={"replicas": 2}).run_up()
    assert get_replica_statuses(stack) == [200, 200]
    stack.write(KEYS_FILE, chat={"replicas": 2}).run_up()
    assert get_replica_statuses(stack) == [401, 401]
    assert len(set(stack.get_env_values("chat", "VLLM_API_KEY"))) == 2
    assert get_gateway_statuses(stack, None, "client-key", "client-key") == [401, 200, 200]
    assert "Nothing has changed" in stack.run_up().out


def test_removing_api_keys_replaces_no_replica(stack):
    stack.write(KEYS_FILE, chat={}).run_up()
    assert "Nothing has changed" in stack.write(chat={}).run_up().out
    assert stack.is_responding("chat")


def test_a_llama_cpp_replica_gets_a_key(cli, stack):
    cli.publish(kind="llama-cpp", edit=lambda manifest: manifest["container"]["runtime"].update(model="/etc/version"))
    stack.write(KEYS_FILE, chat={"profile": "cpu"}).run_up()
    assert get_replica_statuses(stack) == [401]
    assert get_gateway_statuses(stack, "client-key") == [200]
    assert "Nothing has changed" in stack.run_up().out


def test_a_recreated_replica_keeps_its_key(stack):
    stack.write(KEYS_FILE, chat={}).run_up()
    stack.list_replicas()[0].remove(force=True)
    wait_until(lambda: stack.list_replicas() and get_gateway_statuses(stack, "client-key") == [200])
    assert get_replica_statuses(stack) == [401]


def test_a_generated_key_is_only_in_the_environment_of_its_container(cli, stack):
    up_result = stack.write(KEYS_FILE, chat={}).run_up()
    (generated_key,) = stack.get_env_values("chat", "VLLM_API_KEY")
    inject_fault(cli.get_endpoint(), "crash")  # The server logs its key.
    wait_until(lambda: stack.list_rows()[0]["restarts"] == 1 and stack.list_rows()[0]["state"] == "ready")
    attributes = cli.get_container().attrs
    del attributes["Config"]["Env"]
    outputs = [
        up_result.out + up_result.err,
        json.dumps(attributes),
        cli.run("ps", "--json").out,
        cli.run("logs", stack.name).out,
        cli.run("logs", stack.name, "--name", "chat", "--previous").out,
    ]
    assert [output for output in outputs if generated_key in output] == []
    assert find_files_containing(cli.home, generated_key) == []


def test_commands_reach_a_replica_with_its_generated_key(cli, stack):
    stack.write(KEYS_FILE, chat={}).run_up()
    environment = {"TT_MODEL_API_KEY": "client-key"}
    assert "Hello" in cli.run("curl", "Hi", env=environment).out
    assert "Hello" in cli.run("chat", cli.id, stdin="Hi", env=environment).out
    # The fake server has no /v1/completions. Without the right key, the status would be 401.
    assert "HTTP 404" in cli.run_expecting_failure("bench", cli.id, "--isl", 8, "--users", 1, env=environment).err


def test_a_printed_curl_command_works_with_a_client_key(cli, stack):
    stack.write(KEYS_FILE, chat={}).run_up()
    command = cli.run("curl", "Hi", "--print").out
    assert "Hello" in cli.run("-c", command, program="sh", env={"TT_MODEL_API_KEY": "client-key"}).out


def test_a_key_in_env_is_used_until_it_is_removed(stack):
    stack.write(KEYS_FILE, chat={"env": {"VLLM_API_KEY": "user-key"}}).run_up()
    assert stack.get_env_values("chat", "VLLM_API_KEY") == ["user-key"]
    assert "Nothing has changed" in stack.run_up().out
    stack.write(KEYS_FILE, chat={}).run_up()
    assert stack.get_env_values("chat", "VLLM_API_KEY") != ["user-key"]
    assert get_replica_statuses(stack) == [401]


def test_an_empty_key_in_env_is_rejected(cli, stack):
    cli.publish(kind="llama-cpp")
    stack.write(KEYS_FILE, chat={"profile": "cpu", "env": {"LLAMA_API_KEY": ""}})
    assert "LLAMA_API_KEY in `env` is empty" in stack.run_up_expecting_failure("--dry-run").err


def test_up_warns_of_a_kind_that_cannot_check_a_key(cli, stack):
    cli.publish(kind="http-server")
    assert "cannot be closed" not in stack.write(chat={}).run_up("--dry-run").err
    assert "The replicas of chat cannot be closed" in stack.write(KEYS_FILE, chat={}).run_up().err


def test_the_key_from_the_variable_closes_the_stack_and_reaches_no_file(cli, stack):
    run_up_with_key(stack.write(chat={}), "variable-key")
    assert get_gateway_statuses(stack, None, "other-key", "variable-key") == [401, 401, 200]
    assert get_replica_statuses(stack) == [401]
    assert "variable-key" not in json.dumps(cli.get_container().attrs)
    assert find_files_containing(cli.home, "variable-key") == []


@pytest.mark.parametrize("event", ["gateway killed", "state corrupt", "down"])
def test_an_up_without_the_variable_keeps_the_key(cli, stack, event):
    run_up_with_key(stack.write(chat={}), "variable-key")
    if event == "down":
        cli.run("down", stack.name)
    else:
        stack.kill_gateway()
    if event == "state corrupt":
        next(cli.home.rglob("state.json")).write_text("{")
    assert "keeps the API key" in stack.run_up().err
    assert get_gateway_statuses(stack, None, "variable-key") == [401, 200]
    assert get_replica_statuses(stack) == [401]


def test_another_value_of_the_variable_replaces_the_key(stack):
    run_up_with_key(stack.write(chat={}), "first-key")
    assert "Nothing has changed" in run_up_with_key(stack, "second-key").out
    stack.run_up()
    assert get_gateway_statuses(stack, "first-key", "second-key") == [401, 200]


def test_forget_key_removes_the_key(cli, stack):
    run_up_with_key(stack.write(chat={}), "variable-key")
    cli.run("down", stack.name, "--forget-key")
    stack.run_up()
    assert stack.is_responding("chat")


def test_a_unit_exported_with_the_variable_does_not_start_without_a_key(cli, stack):
    unit = cli.run("export", "systemd", "-f", stack.write(chat={}).file, env={"TT_MODEL_API_KEY": "variable-key"}).out
    assert "variable-key" not in unit
    arguments = shlex.split(re.search(r"^ExecStart=(.*)", unit, re.MULTILINE)[1])[1:]
    assert "has no API key" in cli.run_expecting_failure(*arguments).err
    assert not stack.is_listening()


def test_a_state_of_format_1_stays_in_force_during_a_failed_up(cli, stack):
    stack.write(KEYS_FILE, chat={}).run_up()
    stack.kill_gateway()
    state_file = next(cli.home.rglob("state.json"))
    state = json.loads(state_file.read_text())
    del state["key_digest"]
    state_file.write_text(json.dumps(state | {"format": 1}))
    stack.write(chat=BROKEN_MODEL).run_up_expecting_failure()
    assert get_gateway_statuses(stack, None, "client-key") == [401, 200]


def test_a_failed_up_keeps_the_previous_listen_and_keys(stack):
    stack.write(KEYS_FILE, chat={}).run_up()
    stack.port = find_free_port()
    assert "was not applied" in stack.write(chat=BROKEN_MODEL, added={}).run_up_expecting_failure().err
    assert get_gateway_statuses(stack, None, "client-key") == [401, 200]
    assert set(get_replica_statuses(stack)) == {401}
    assert not stack.is_listening()


def test_an_interrupted_up_keeps_the_previous_listen_and_keys(cli, stack):
    chips = Chips(cli)
    stack.write(KEYS_FILE, chat={}).run_up()
    stack.port = find_free_port()
    with chips.inject_startup_fault("slow"):
        process = cli.start("up", "-f", stack.write(chat={"env": {"A": "1"}}).file)
        wait_until(lambda: len(chips.read_events()) == 2)
        process.kill()
    assert get_gateway_statuses(stack, None, "client-key") == [401, 200]
    assert not stack.is_listening()


def test_listen_can_change_if_the_previous_port_was_taken(stack):
    stack.write(chat={}).run_up()
    stack.kill_gateway()
    with socket.create_server(("127.0.0.1", stack.port)):
        stack.port = find_free_port()
        stack.url = f"http://127.0.0.1:{stack.port}"
        stack.write(chat={}).run_up()
    assert stack.is_responding("chat")

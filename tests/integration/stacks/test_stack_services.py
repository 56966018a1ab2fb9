"""The stack services: the Python API, the hints of `ps`, and the costs of `up` and of an idle gateway."""

import json
import re
import subprocess
import sys
import time
from pathlib import Path

from support.distribution import allow_push, populate_cache, publish_unsigned, switch_to_new_machine
from support.engine_proxy import run_engine_proxy
from support.stacks import Stack

from ttmodel.stacks.replica_supervisor import MAX_BACKOFF_SECONDS, RestartBackoff

MAX_GATEWAY_KILOBYTES = 100_000
MAX_INSPECTIONS_PER_REPLICA = 10

CLIENT_PROGRAM = """
import json, signal, sys
from ttmodel.client import Client
from ttmodel.errors import StartupError

def get_handlers():
    return [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)]

stack_file, broken_file = sys.argv[1:]
initial_handlers = get_handlers()
client = Client()
report = {"plan": [step.action for step in client.up(file=stack_file, dry_run=True).steps]}
report["endpoint"] = client.up(file=stack_file).endpoint
report["profiles"] = [server.profile for server in client.list_servers() if server.stack == report_stack]
report["stopped"] = [result.package for result in client.down(file=stack_file)]
report["was_up"] = client.down(file=stack_file).was_up
try:
    client.up(file=broken_file)
except StartupError as error:
    report["cause"] = error.cause.partition(":")[0]
report["has_same_handlers"] = get_handlers() == initial_handlers
print(json.dumps(report))
"""

PRELOAD_PROGRAM = """
import json, sys
import ttmodel.daemon
from ttmodel.client import Client
ttmodel.daemon.preload_program()
preloaded_modules = set(sys.modules)
services = Client().services
services.replica_supervisor_factory
for name, provider in vars(services.server_manager).items():
    if name.startswith("_get_"):
        provider()
print(json.dumps([sorted(preloaded_modules), sorted(sys.modules.keys() - preloaded_modules)]))
"""


def count_inspections(requests):
    return sum(bool(re.search(r"/containers/[^/]+/json", request)) for request in requests)


def test_the_backoff_doubles_up_to_its_maximum():
    backoff = RestartBackoff()
    delays = [backoff.record_failure(now=0) for _ in range(40)]
    assert delays[:5] == [0, 1, 2, 4, 8]
    assert delays[-1] == MAX_BACKOFF_SECONDS
    backoff.reset()
    assert backoff.record_failure(now=0) == 0


def test_the_gateway_preloads_the_code_of_a_restart_and_no_other_feature():
    process = subprocess.run([sys.executable, "-c", PRELOAD_PROGRAM], capture_output=True, check=True)
    modules, late_modules = map(set, json.loads(process.stdout))
    assert late_modules == set()
    assert {"ttmodel.servers.manager", "ttmodel.packages.installer", "ttmodel.hub.client"} <= modules
    unused_modules = {
        "ttmodel.builder.packager",
        "ttmodel.evaluation.bench",
        "ttmodel.publishing",
        "ttmodel.hub.writer",
    }
    assert modules & unused_modules == set()


def test_the_client_starts_and_stops_a_stack_without_output_or_signal_handlers(cli):
    cli.publish()
    stack = Stack(cli).write(chat={})
    broken_stack = Stack(cli, "broken").write(chat={"env": {"STAND_IN_CRASH": "ValueError: no memory"}})
    program = CLIENT_PROGRAM.replace("report_stack", repr(stack.name))
    result = cli.run("-c", program, stack.file, broken_stack.file, program=sys.executable)
    assert result.err == ""
    assert json.loads(result.out) == {
        "plan": ["start"],
        "endpoint": stack.url,
        "profiles": ["p150", "gateway"],
        "stopped": [cli.id],
        "was_up": False,
        "cause": "Model chat",
        "has_same_handlers": True,
    }
    assert cli.list_containers() == []


def test_ps_names_the_stack_file_and_logs_accepts_any_stack_name(cli):
    cli.publish()
    stack = Stack(cli)
    stack.name += "--lab"  # This is not a valid package name.
    stack.write(chat={}).run_up()
    assert "gateway listens" in cli.run("logs", stack.name).out
    stack.kill_gateway()
    command = f"`tt-model up -f {stack.file}`"
    assert command in stack.list_rows()[-1]["reason"]
    assert f"{command} repairs the stack {stack.name}" in cli.run_expecting_failure("ps", "--check").err


def test_up_retries_from_cold_after_a_published_cache_fails(cli):
    publish_unsigned(allow_push(cli))
    populate_cache(cli, "--profile", "p150", files={"/cache/poison": b""})
    cli.run("push", cli.id, "--with-cache")
    switch_to_new_machine(cli)
    assert "cold" in Stack(cli).write(chat={}).run_up().err
    assert cli.inspect()["boots"] == 1


def test_the_inspections_of_up_are_linear_in_the_replica_count(cli):
    added_count = 8
    cli.publish(kind="vllm")
    stack = Stack(cli).write(chat={"profile": "cpu"})
    stack.run_up()  # This gateway does not use the proxy, so its requests are not counted.
    stack.write(chat={"profile": "cpu", "replicas": 1 + added_count})
    with run_engine_proxy(cli) as proxy:
        other_count = len(cli.engine.api.containers(all=True))
        cli.run("up", "-f", stack.file, env={"DOCKER_HOST": proxy.url})
    assert count_inspections(proxy.requests) <= MAX_INSPECTIONS_PER_REPLICA * added_count + 2 * other_count


def test_an_idle_gateway_is_small_and_rarely_inspects_its_replica(cli):
    cli.publish()
    stack = Stack(cli).write(chat={})
    with run_engine_proxy(cli) as proxy:
        cli.run("up", "-f", stack.file, env={"DOCKER_HOST": proxy.url})
        proxy.requests.clear()
        time.sleep(4)
        assert count_inspections(proxy.requests) <= 1
        process_status = Path(f"/proc/{stack.gateway_pid}/status").read_text()
        assert int(re.search(r"VmRSS:\s*(\d+)", process_status)[1]) < MAX_GATEWAY_KILOBYTES

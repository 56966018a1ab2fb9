"""The scripts that run before vLLM, and the middleware that one of them installs."""

import asyncio
import json
import runpy
import subprocess
import sys

import pytest
from support.factories import build_workload, make_document

from ttmodel.launch.vllm import unwrap_command
from ttmodel.utils import resources

KEY_ENV = {"VLLM_API_KEY": "sesame"}
PRINT_ARGUMENTS = "import json, sys\nprint(json.dumps(sys.argv[1:]))"


@pytest.fixture
def run_command(tmp_path):
    """Return a function that writes `files` and runs a workload's command. The fake server prints its arguments."""

    def run_workload(workload, files, **env):
        server = f"#!{sys.executable} -S\n{PRINT_ARGUMENTS}"
        programs = {"vllm": server, "python": server, "python3": f'#!/bin/sh\nexec {sys.executable} -S "$@"'}
        for path, text in ({f"bin/{name}": text for name, text in programs.items()} | files).items():
            (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / path).write_text(text)
            (tmp_path / path).chmod(0o755)
        env |= {"PATH": str(tmp_path / "bin"), "PYTHONPATH": str(tmp_path / "site")}
        return subprocess.run(workload.get_container_command(9), env=env, cwd=tmp_path, capture_output=True, text=True)

    return run_workload


@pytest.mark.parametrize(
    ("origin", "expects_flag", "expects_wrapper"),
    [
        ({"version": "0.18.0"}, True, False),
        ({"wheel": "/home/a/vllm-0.26.0.dev2+g53b3c0128-cp310-cp310-linux_x86_64.whl"}, True, False),
        ({"version": "0.17.1"}, False, False),
        ({"version": "0.9.2"}, False, False),
        ({"version": "0.18.0rc1"}, True, True),
        ({"wheel_name": "vllm-0.1.dev9+g1234567-py3-none-any.whl"}, True, True),
        ({"sha": "1" * 40}, True, True),
        ("0.26", True, True),
    ],
)
def test_the_version_is_checked_at_runtime_only_if_the_manifest_is_ambiguous(origin, expects_flag, expects_wrapper):
    document = make_document()
    document["container"]["runtime"]["vllm"] = origin
    workload = build_workload(document)
    assert ("--shutdown-timeout" in workload.get_server_command(9), bool(workload.wrapper)) == (
        expects_flag,
        expects_wrapper,
    )
    assert unwrap_command(workload.get_container_command(9)) == workload.get_server_command(9)


@pytest.mark.parametrize(
    ("kind", "version", "source", "is_supported"),
    [
        ("vllm", "0.18.0", "", True),
        ("vllm", "0.17.1", "--port", False),
        ("vllm", "0.1.dev9", "--shutdown-timeout", True),
        ("vllm-fork", "0.18.0.dev1", "--port", False),
    ],
)
def test_only_the_default_shutdown_flag_is_omitted_for_an_older_vllm(run_command, kind, version, source, is_supported):
    files = {f"vllm-{version}.dist-info/METADATA": "", "vllm/__init__.py": "", "vllm/engine/arg_utils.py": source}
    workload = build_workload(make_document(kind), args=("--shutdown-timeout", "7"))
    result = run_command(workload, {f"site/{path}": text for path, text in files.items()})
    args = json.loads(result.stdout.splitlines()[-1])
    expected = " ".join(workload.get_server_command(9)[1:])
    assert (
        " ".join(args).split() == (expected if is_supported else expected.replace("--shutdown-timeout 100", "")).split()
    )


def test_a_server_that_requires_a_key_does_not_start_without_it(run_command):
    for env in ({}, {"VLLM_API_KEY": ""}):
        result = run_command(build_workload(make_document(), secrets=KEY_ENV), {}, **env)
        assert (result.returncode, result.stdout) == (1, "")
        assert "VLLM_API_KEY is empty" in result.stderr


def test_a_frontend_without_middleware_does_not_start_with_a_key(run_command):
    for args, env in ((("--grpc",), {}), ((), {"VLLM_USE_RUST_FRONTEND": "1"})):
        result = run_command(build_workload(make_document(), secrets=KEY_ENV, args=args), {}, **KEY_ENV, **env)
        assert (result.returncode, result.stdout) == (1, "")
        assert "cannot guard every route" in result.stderr


def test_a_profile_key_is_enforced_and_a_user_key_overrides_it():
    document_with_flag = make_document(args=["--api_key", "a", "b", "--seed", "7"])
    for workload in (build_workload(document_with_flag), build_workload(make_document(env=KEY_ENV))):
        assert "--middleware" in workload.get_server_command(9)
        assert workload.wrapper
    assert "100 --seed 7 --middleware" in " ".join(
        build_workload(document_with_flag, secrets=KEY_ENV).get_server_command(9)
    )
    assert "--middleware" not in build_workload(make_document()).get_server_command(9)


def call_middleware(path="/invocations", authorization=None, kind="http", method="POST", headers=(), root_path=""):
    """Return the status or type of the middleware's first message, or "passed" if it calls the application."""
    messages = []

    async def run_app(scope, receive, send):
        messages.append("passed")

    async def record_message(message):
        messages.append(message.get("status", message["type"]))

    header_pairs = [
        *((name, b"x") for name in headers),
        *([(b"authorization", authorization)] if authorization else []),
    ]
    scope = {"type": kind, "method": method, "path": path, "root_path": root_path, "headers": header_pairs}
    middleware = runpy.run_path(resources.get_resource_directory("images") / "vllm/tt_model_key.py")["RequireKey"]
    asyncio.run(middleware(run_app)(scope, None, record_message))
    return messages[0]


def test_the_middleware_leaves_only_health_and_metrics_open(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["vllm", "serve"])
    monkeypatch.setenv("VLLM_API_KEY", "sesame")
    assert {call_middleware(path) for path in ("/invocations", "/", "/healthz", "/health/../ping", "/v1/metrics")} == {
        401
    }
    assert {
        call_middleware(authorization=authorization)
        for authorization in (b"sesame", b"Bearer sesam", b"Bearer ", b"Bearer \xff")
    } == {401}
    assert (
        call_middleware("/v1/realtime", kind="websocket")
        == call_middleware("/health", kind="websocket")
        == "websocket.close"
    )
    assert (
        call_middleware(method="OPTIONS")
        == call_middleware(headers=[b"origin", b"access-control-request-method"])
        == 401
    )
    assert {
        call_middleware("/health"),
        call_middleware("/api/metrics", root_path="/api"),
        call_middleware(authorization=b"Bearer sesame"),
        call_middleware(authorization=b"bearer sesame", kind="websocket"),
        call_middleware(method="OPTIONS", headers=[b"origin", b"access-control-request-method"]),
        call_middleware(kind="lifespan"),
    } == {"passed"}

    monkeypatch.setenv("VLLM_API_KEY", "")
    assert call_middleware(authorization=b"Bearer ") == 401
    monkeypatch.setattr(sys, "argv", ["vllm", "serve", "--api-key", "a", "b", "--port", "9"])
    assert [call_middleware(authorization=b"Bearer " + key) for key in (b"a", b"b", b"9")] == ["passed", "passed", 401]

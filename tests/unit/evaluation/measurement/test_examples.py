import json

import pytest
from support import factories
from support.model_server import ModelServer

from ttmodel.evaluation.measurement.capacity import parse_kv_capacity
from ttmodel.evaluation.measurement.checks.capabilities import (
    get_declared_capabilities,
    has_reasoning,
    is_chat_unsupported,
)
from ttmodel.evaluation.measurement.example_sweep import ExampleSweep
from ttmodel.evaluation.measurement.examples import find_example_fault
from ttmodel.evaluation.measurement.rows import Load
from ttmodel.inference.client import InferenceClient
from ttmodel.inference.replies import Reply
from ttmodel.manifest.examples import Example
from ttmodel.settings import Settings
from ttmodel.store.caches import get_container_startup_durations, record_startup_duration
from ttmodel.store.layout import StoreLayout
from ttmodel.transfer.network import Network

EMBED = Example("embed", "/v1/embeddings", {"input": "a"}, "384")


def make_reply(status, body):
    reply = Reply()
    reply.start(status, "", False)
    reply.receive(body if isinstance(body, bytes) else json.dumps(body).encode(), 1)
    reply.finish(1)
    return reply


def make_sweep(server, *examples):
    return ExampleSweep(InferenceClient(Network(Settings()), server.url, None, 30), examples)


@pytest.mark.parametrize(
    ("status", "body", "expect", "fault"),
    [
        (200, b"\x89PNG\xff\0", "PNG", None),
        (204, b"", None, None),
        (201, [{"label": "Größe"}], "Größe", None),
        (200, {"text": 'a "b"'}, 'a "b"', None),
        (200, b'{"n":3}', '"n":3', None),
        (200, {"error": 0.02}, None, None),
        (200, {"size": 12}, "384", "wrong"),
        (500, {"size": 384}, "384", "failed"),
        (307, b"", None, "failed"),
    ],
)
def test_a_reply_is_validated_by_its_status_and_text(status, body, expect, fault):
    actual = find_example_fault(Example("x", "/", None, expect), make_reply(status, body))
    assert (actual[0] if actual else actual) == fault


def test_a_row_maintains_its_concurrency_and_times_whole_replies():
    with ModelServer(ttft=0.1) as server:
        row = make_sweep(server, EMBED).measure(Load(4), requests=8)
    assert (server.max_concurrency, len(server.requests), row["failed"]) == (4, 9, 0)
    assert 0.1 <= row["p50_e2el_s"] <= row["p99_e2el_s"] < 1
    assert 4 < row["requests_s"] <= 40


def test_a_get_is_timed_and_faulty_replies_are_excluded_from_metrics():
    examples = EMBED, Example("health", "/health"), Example("gone", "/gone")
    with ModelServer("wrong answer", ttft=0.2) as server:
        row = make_sweep(server, *examples).measure(Load(1), requests=6)
    assert (row["wrong"], row["failed"]) == (2, 2)
    assert 0 < row["p99_e2el_s"] < 0.2
    assert row["faults"][0]["reason"].startswith("embed: the reply lacks")


@pytest.mark.parametrize(
    ("arguments", "expects_reasoning"),
    [
        (["--structured-outputs-config", '{"reasoning_parser":"openai_gptoss"}'], True),
        (["--structured-outputs-config", '{"reasoning_parser": ""}'], False),
        (["--additional-server-args", "--seed 1 --reasoning_parser=qwen3"], True),
        (["--tool-call-parser", "openai"], True),
        (["--tool-call-parser", "hermes"], False),
    ],
)
def test_reasoning_is_detected_from_flags(arguments, expects_reasoning):
    assert (
        get_declared_capabilities(
            factories.parse_document(factories.make_document()).default_profile, arguments
        ).reasoning
        == expects_reasoning
    )


def test_reasoning_and_a_missing_chat_route_are_detected_from_replies():
    messages = {"reasoning_content": "Hm."}, {"content": "<think>Hm"}, {"content": "Paris", "reasoning": "\n"}
    assert [has_reasoning(make_reply(200, {"choices": [{"message": message}]})) for message in messages] == [
        True,
        True,
        False,
    ]
    assert [is_chat_unsupported(make_reply(status, {}), False) for status in (404, 422, 200, 500)] == [
        True,
        True,
        True,
        False,
    ]
    assert [is_chat_unsupported(make_reply(status, {}), True) for status in (404, 400)] == [True, False]


@pytest.mark.parametrize(
    ("log", "expected"),
    [
        ("CPU KV cache size: 8,192 tokens, Maximum concurrency for 2,048 tokens per request: 4.00x", (8192, 4)),
        ("GPU KV cache size: 1,000,000 tokens\nMaximum concurrency for 800,000 tokens per request: 1.25x", (1e6, 1.25)),
        ("llama_context: n_ctx_seq = 512\nllama_context: n_ctx     = 2048", (2048,)),
        ("KV cache size: 5 GiB", ()),
    ],
)
def test_the_capacity_is_read_from_the_log(log, expected):
    assert tuple(parse_kv_capacity(log.splitlines()).values()) == expected


def test_startup_durations_of_other_versions_or_overrides_are_not_reported(tmp_path):
    layout = StoreLayout(tmp_path)
    record_startup_duration(layout, "a/b", "p", "cold", 90, "one")
    record_startup_duration(layout, "a/b", "p", "warm", 9, "other")
    assert get_container_startup_durations(layout, "a/b", "p", 0, "one") == {"cold": 90}
    assert get_container_startup_durations(layout, "a/b", "p", 0, None) == {}

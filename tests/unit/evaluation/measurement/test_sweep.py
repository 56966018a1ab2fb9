from dataclasses import replace

import pytest
from support.model_server import MODEL, ModelServer

from ttmodel.evaluation.measurement.rows import Shape
from ttmodel.evaluation.measurement.sweep import Sweep
from ttmodel.inference.client import InferenceClient, NoResponseError
from ttmodel.settings import Settings
from ttmodel.transfer.network import Network


def make_sweep(server, timeout=30):
    return Sweep(InferenceClient(Network(Settings()), server.url, None, timeout), MODEL)


def test_a_row_sends_distinct_exact_length_prompts_after_one_warm_up():
    with ModelServer(ttft=0.1) as server:
        sweep = make_sweep(server)
        row = sweep.measure(Shape(50, 6, 4), requests=6, passes=2)
        assert (len(server.list_completions()), server.max_concurrency) == (13, 4)
        sweep.measure(Shape(50, 6, 1), requests=1)
        make_sweep(server).measure(Shape(50, 6, 1), requests=1)
    bodies = server.list_completions()
    assert len({tuple(body["prompt"]) for body in bodies}) == len(bodies) == 16
    assert {(len(body["prompt"]), body["max_tokens"], body["ignore_eos"]) for body in bodies} == {(50, 6, True)}
    assert (row["requests"], row["passes"], row["faults"]) == (6, 2, [])
    assert row["p50_ttft_ms"] >= 100


@pytest.mark.parametrize(
    ("defect", "kind", "reason"),
    [
        ("http 500", "failed", "HTTP 500: the engine is busy"),
        ("breaks off", "failed", "the stream ended"),
        ("error event", "failed", "out of memory"),
        ("hangs", "failed", "silent"),
        ("ignores max_tokens", "failed", "more than 8"),
        ("short", "short", "fewer than 8"),
        ("echoes", "echoed", "prompt came back"),
        ("echoes slowly", "echoed", "prompt came back"),
    ],
)
def test_a_faulty_request_is_counted_and_excluded_from_metrics(defect, kind, reason):
    with ModelServer(fault=lambda number, _: defect if number == 3 else None) as server:
        row = make_sweep(server, timeout=1 if defect == "hangs" else 30).measure(Shape(40, 8, 1), requests=2)
    assert {key: row[key] for key in ("failed", "short", "echoed") if row[key]} == {kind: 1}
    assert reason in row["faults"][0]["reason"]
    assert row["p50_e2el_s"] == row["p99_e2el_s"] == row["e2el_s"]


def test_an_echo_is_detected_on_a_server_that_cannot_detokenize():
    with ModelServer("no detokenize") as server:
        row = make_sweep(server).measure(Shape(40, 8, 1))
    assert (row["echoed"], row["ttft_ms"], row["output_tok_s"]) == (4, None, None)


def test_closing_the_connection_after_each_stream_fails_no_request():
    with ModelServer("closes unannounced") as server:
        assert make_sweep(server).measure(Shape(40, 8, 2))["faults"] == []


def test_the_progress_of_a_row_counts_the_requests_of_every_fault():
    events = []
    with ModelServer(fault=lambda number, _: {2: "http 500", 3: "http 500", 4: "short"}.get(number)) as server:
        replace(make_sweep(server), on_event=events.append).measure(Shape(40, 8, 1))
    assert events[-1].detail.endswith("2 failed: HTTP 500: the engine is busy, 1 left out for other reasons")


def test_a_small_vocabulary_gets_small_ids():
    with ModelServer("small vocabulary") as server:
        assert make_sweep(server).measure(Shape(40, 8, 1))["faults"] == []


def test_a_stopped_server_aborts_the_sweep():
    with ModelServer() as server:
        sweep = make_sweep(server)
    with pytest.raises(NoResponseError):
        sweep.measure(Shape(40, 8, 1))

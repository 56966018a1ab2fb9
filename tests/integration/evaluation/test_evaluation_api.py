"""`Client.bench` and `Client.qualify`."""

import json
import sys
from dataclasses import asdict

import pytest
from support.model_server import AS_VLLM, ModelServer

from ttmodel.client import Client
from ttmodel.errors import Error, InferenceError, UsageError
from ttmodel.evaluation.options import BenchOptions, QualifyOptions

SMALL_SWEEP = {"isl": [40], "osl": [4], "users": [1]}


def run_program(cli, source):
    """Return the value that `source` assigns to `report`, and assert that the client has printed nothing."""
    prologue = f"import json\nfrom ttmodel.client import Client\nclient = Client()\npackage_id = {cli.id!r}\n"
    result = cli.run("-c", f"{prologue}{source}\nprint(json.dumps(report))", program=sys.executable)
    assert result.err == ""
    return result.json


def test_bench_result_has_the_fields_of_the_stored_json(tmp_path, capfd):
    with ModelServer() as server:
        result = Client().bench(base_url=server.url, isl=[40, 4093], osl=[4], users=[1, 2], out=tmp_path)
    document = json.loads((tmp_path / "bench.json").read_text())
    assert result.to_json() == document
    assert [(row.isl, row.osl, row.users) for row in result.rows] == [(40, 4, 1), (40, 4, 2)]
    assert document["rows"][0].items() <= asdict(result.rows[0]).items()
    assert [row.isl for row in result.skipped] == [4093, 4093]
    assert (result.package, result.complete) == (None, True)
    assert capfd.readouterr().out == ""


def test_bench_returns_a_regression(tmp_path):
    baseline_path = tmp_path / "baseline.json"
    with ModelServer() as server:
        baseline = Client().bench(base_url=server.url, **SMALL_SWEEP).to_json()
        baseline["rows"][0]["ttft_ms"] = 0.0001
        baseline_path.write_text(json.dumps(baseline))
        result = Client().bench(base_url=server.url, compare=baseline_path)
    assert "ttft_ms" in [change.metric for change in result.comparison.changes if change.regression]
    with pytest.raises(Error):
        result.raise_for_failure()


def test_bench_raises_if_nothing_is_measured():
    results = []
    with ModelServer() as server, pytest.raises(InferenceError):
        Client().bench(base_url=server.url, isl=[4093], osl=[4], users=[1], on_result=results.append)
    assert [len(result.skipped) for result in results] == [1]


@pytest.mark.parametrize(
    "options",
    [
        BenchOptions(isl=[0]),
        BenchOptions(isl=8),
        BenchOptions(osl="4"),
        BenchOptions(users=[10_001]),
        BenchOptions(users=[8], requests=2),
        BenchOptions(repeat=0),
        BenchOptions(timeout=0),
        QualifyOptions(max_tokens=0),
    ],
)
def test_invalid_options_are_rejected(options):
    with pytest.raises(UsageError):
        options.check()


def test_bench_measures_all_profiles_and_stops_their_servers(cli):
    cli.publish(top=AS_VLLM)
    source = f"""
results = client.bench(package_id, all_profiles=True, out="out", **{SMALL_SWEEP})
report = [[result.package.profile, len(result.host.devices)] for result in results]
"""
    assert run_program(cli, source) == [["p150", 1], ["p150x2", 2], ["p150x4", 4]]
    assert (cli.cwd / "out/p150x2/bench.json").exists()
    assert cli.list_containers() == []


@pytest.mark.parametrize(
    ("stage_options", "failed_check", "has_error"),
    [
        ({"top": AS_VLLM, "env": {"MODEL_DEFECT": "no limit"}}, "context-limit", False),
        ({"env": {"STAND_IN_CRASH": "ValueError: crash"}}, "start", True),
    ],
)
def test_qualify_returns_a_failure_and_writes_its_evidence(cli, stage_options, failed_check, has_error):
    cli.publish(**stage_options)
    source = """
result = client.qualify(package_id, out="evidence")
failed_checks = [check.name for check in result.checks if check.outcome != "passed"]
report = [result.qualified, failed_checks[0], bool(result.error), str(result.evidence_directory), result.to_json()]
"""
    *fields, document = run_program(cli, source)
    assert fields == [False, failed_check, has_error, "evidence"]
    assert document == json.loads((cli.cwd / "evidence/report.json").read_text())
    assert cli.list_containers() == []

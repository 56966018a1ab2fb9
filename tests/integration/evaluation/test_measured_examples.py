"""`bench` and `qualify` for servers without a chat endpoint, for all profiles, and for reasoning models."""

import csv
import json
import re

import pytest
from support.manifests import MANIFEST
from support.model_server import AS_VLLM

from ttmodel.builder.staged_results import read_staged_manifest
from ttmodel.cards.card import find_missing_catalog_fields, render_card
from ttmodel.validation import schema

EXAMPLES = [
    {"name": "embed", "path": "/v1/embeddings", "body": {"input": "a"}, "expect": "384"},
    {"name": "start", "path": "/health"},
]
KV_CACHE_LOG_LINE = "GPU KV cache size: 8,192 tokens, Maximum concurrency for 4,096 tokens per request: 2.00x"


def add_examples(manifest):
    manifest["extensions"] = {"version": 1, "examples": EXAMPLES}
    manifest["container"]["serve_profiles"][0]["env"] = {"MODEL_DEFECT": "wrong answer"}
    del manifest["container"]["serve_profiles"][1]


def test_examples_are_qualified_and_benchmarked_per_profile_and_reach_the_card(cli):
    staged = cli.stage(
        top=AS_VLLM, shape="containerd", edit=add_examples, env={"MODEL_PRINT": KV_CACHE_LOG_LINE}
    ).directory
    (staged / "README.md").write_text(render_card(read_staged_manifest(staged / MANIFEST)))
    qualification = cli.run_expecting_failure("qualify", staged, "--all-profiles", "--json")
    assert "p150: " in qualification.err
    assert "embed did not pass" in qualification.err
    assert cli.list_containers() == []
    assert [(report["format"], report["qualified"]) for report in qualification.json] == [(1, False), (1, True)]
    assert [check["name"] for check in qualification.json[1]["checks"]] == [
        "start",
        "embed",
        "example: start",
        "host-restored",
    ]
    assert schema.find_problems(qualification.json[1], "qualify") == []
    assert "card.performance" in find_missing_catalog_fields(read_staged_manifest(staged / MANIFEST))

    load_options = ("--users", "1,2", "--requests", "4")
    rows = csv.DictReader(
        cli.run("bench", staged, "--all-profiles", *load_options, "--csv", "--out", "out").out.splitlines()
    )
    assert [(row["profile"], row["wrong"]) for row in rows] == [("p150", "2")] * 2 + [("p150x4", "0")] * 2
    result = json.loads((cli.cwd / "out/p150x4/bench.json").read_text())
    assert result["format"] == 2
    assert schema.find_problems(result, "bench") == []
    assert "requests/s" in (cli.cwd / "out/p150x4/chart.svg").read_text()
    card = (staged / "README.md").read_text()
    assert re.search(r"\| p150x4 \| [\d.]+ s \| [\d.]+ s \| 8,192 \| 2.00 \| [\d.]+ \w+ \|", card)
    assert "See the [measured results]" in card
    assert "Requests/s" in card
    assert "TTFT" not in card
    assert find_missing_catalog_fields(read_staged_manifest(staged / MANIFEST)) == ["card.limitations"]
    assert "p99 (s)" in cli.run("info", staged).out

    cli.run("serve", staged)
    result["rows"][0]["p50_e2el_s"] = 1e-6
    (cli.cwd / "old.json").write_text(json.dumps(result))
    assert "users 1: p50 (s)" in cli.run_expecting_failure("bench", "--compare", "old.json", "--requests", "2").err
    assert cli.run_expecting_failure("bench", "--isl", "8").code == 2


def test_a_server_with_no_chat_and_no_examples_gets_no_verdict(cli):
    staged = cli.stage(top=AS_VLLM, shape="containerd", env={"MODEL_DEFECT": "no chat"}).directory
    result = cli.run_expecting_failure("qualify", staged)
    assert "extensions.examples" in result.err
    assert "not qualified" not in (result.err + result.out).lower()
    assert read_staged_manifest(staged / MANIFEST).extensions.measurements == ()
    assert cli.list_containers() == []


@pytest.mark.parametrize(("defect", "has_reasoning"), [("reasons only if asked", True), ("no reasoning", False)])
def test_response_with_reasoning_raises_max_tokens_and_adds_the_check(cli, defect, has_reasoning):
    cli.publish(top=AS_VLLM, env={"MODEL_DEFECT": defect})
    report = cli.run("qualify", cli.id, "--out", "evidence", "--json").json
    assert report["max_tokens"] == (1024 if has_reasoning else 256)
    assert ("reasoning" in [check["name"] for check in report["checks"]]) == has_reasoning

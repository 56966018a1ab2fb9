import pytest
from support.model_server import MODEL, ModelServer

from ttmodel.evaluation.measurement.checks.checker import Capabilities, Checker
from ttmodel.evaluation.measurement.checks.suite import CHECKS, NOT_REQUIRED, run_check, run_checks
from ttmodel.events import ignore_event
from ttmodel.inference.client import InferenceClient
from ttmodel.settings import Settings
from ttmodel.transfer.network import Network

ALL_CAPABILITIES = Capabilities(tools=True, reasoning=True, max_num_seqs=4)
NO_CAPABILITIES = Capabilities(tools=False, reasoning=False, max_num_seqs=None)
OPTIONS = ("stop", "temperature", "seed", "top_k", "top_p", "min_p", "logit_bias", "frequency_penalty", "min_tokens")
DEFECTS = [
    ("wrong answer", "chat", "wrong", "Lyon"),
    ("leaks markers", "chat", "wrong", "<|end|>"),
    ("echoes chat", "chat", "wrong", "prompt came back"),
    ("buffers", "streaming", "wrong", "one chunk"),
    ("not repeatable", "greedy-repeat", "wrong", "part at character"),
    ("ignores schemas", "structured-json", "wrong", "breaks the schema"),
    ("no reasoning", "reasoning", "wrong", "no reasoning"),
    ("no responses", "responses-api", "error", "404"),
    ("no reasoning item", "responses-api", "wrong", "reasoning item"),
    ("500 for one schema", "tool-schemas", "error", "3 of 4"),
    ("flattens arguments", "tool-schemas", "wrong", "place_order"),
    ("mixes up a batch", "tool-batch", "wrong", "19 of 20"),
    ("drops a delta", "tool-stream", "wrong", "not JSON"),
    ("ignores tool results", "tool-result", "wrong", "expected 27"),
    ("forgets the start", "needle", "wrong", "at 10%"),
    ("no limit", "context-limit", "wrong", "4,097 tokens needs HTTP 400"),
    ("500 past the limit", "context-limit", "error", "HTTP 500"),
    ("short context", "context-limit", "wrong", "4,095 tokens is refused"),
    ("stale cache", "repeated-prefix", "wrong", "another middle"),
    *((f"ignores {option}", "sampling", "wrong", f"9 of 10 options take effect; {option}") for option in OPTIONS),
    ("one at a time", "capacity", "error", "HTTP 500"),
]


def make_checker(server, capabilities=ALL_CAPABILITIES, **changes):
    settings = {"context_length": server.context, "token_budget": 64} | changes
    return Checker(
        InferenceClient(Network(Settings()), server.url, None, 30), MODEL, capabilities=capabilities, **settings
    )


def get_unpassed_results(server, capabilities=ALL_CAPABILITIES, **changes):
    results = run_checks(lambda _: make_checker(server, capabilities, **changes), ignore_event)
    return {result.name: result for result in results if result.outcome != "passed"}


def test_a_correct_server_passes_all_checks_and_each_has_a_defect():
    with ModelServer() as server:
        assert get_unpassed_results(server) == {}
    assert {check for _, check, _, _ in DEFECTS} == set(CHECKS)


@pytest.mark.parametrize(("defect", "check", "outcome", "detail"), DEFECTS)
def test_a_defect_fails_its_check(defect, check, outcome, detail):
    with ModelServer(defect) as server:
        result = run_check(check, make_checker(server))
    assert result.outcome == outcome
    assert detail in result.detail


@pytest.mark.slow
@pytest.mark.parametrize(("defect", "check"), [case[:2] for case in DEFECTS])
def test_a_defect_fails_no_other_check(defect, check):
    with ModelServer(defect) as server:
        assert list(get_unpassed_results(server)) == [check]


@pytest.mark.parametrize(
    ("defect", "check", "outcome"),
    [
        ("rambles", "chat", "exhausted"),
        ("rambles", "needle", "exhausted"),
        ("http 500", "chat", "error"),
        ("breaks off", "streaming", "error"),
        ("error event", "streaming", "error"),
        ("no [DONE]", "streaming", "wrong"),
        ("no [DONE]", "tool-stream", "wrong"),
        ("ignores max_tokens", "sampling", "wrong"),
        ("echoes", "capacity", "wrong"),
        ("short", "capacity", "wrong"),
    ],
)
def test_wrong_exhausted_and_error_outcomes_are_distinguished(defect, check, outcome):
    with ModelServer(defect) as server:
        assert run_check(check, make_checker(server)).outcome == outcome


def test_undeclared_capabilities_are_not_required_and_an_unknown_context_skips():
    with ModelServer("no responses") as server:
        outcomes = {
            name: result.outcome
            for name, result in get_unpassed_results(server, NO_CAPABILITIES, context_length=None).items()
        }
    not_required = ["reasoning", "responses-api", "tool-schemas", "tool-batch", "tool-stream", "tool-result"]
    skipped = ["needle", "context-limit", "repeated-prefix"]
    assert outcomes == dict.fromkeys(not_required, NOT_REQUIRED) | dict.fromkeys(skipped, "skipped")


@pytest.mark.parametrize("context", [512, 131072])
def test_the_needle_prompt_fills_the_context_in_server_tokens(context):
    with ModelServer(context=context) as server:
        assert run_check("needle", make_checker(server)).outcome == "passed"
        token_count = len(server.requests[-1][1]["messages"][0]["content"].split())
    assert context - 100 < token_count + 64 <= context

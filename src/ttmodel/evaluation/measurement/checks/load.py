"""Checks that sampling options take effect, and that the server can handle several users."""

from collections.abc import Callable
from functools import partial
from typing import Any

from ttmodel.cards.result_tables import FAULTS
from ttmodel.evaluation.measurement.checks.checker import (
    Checker,
    CheckFailedError,
    quote_text,
    require,
    require_finished,
    require_success,
    run_trials,
)
from ttmodel.evaluation.measurement.rows import Shape
from ttmodel.evaluation.measurement.sweep import Sweep
from ttmodel.inference.replies import Reply

# The most likely next token is never tied here, so limiting the choice to one token gives the greedy text.
COUNTING_PROMPT = "1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12,"
REPEATING_PROMPT = "la " * 24 + "la"
SHORT_RESPONSE_PROMPT = "What is the capital of Spain? Answer briefly."
HIGH_TEMPERATURE = 2.0
SEEDS = (1, 2, 3)
MAX_USERS = 8


def check_sampling(checker: Checker) -> str:
    """Check that each sampling option has its expected effect, because a server may accept one and ignore it."""
    trials = _SamplingTrials(checker)
    trials_by_option: dict[str, Callable[[], None]] = {
        "max_tokens": trials.check_max_tokens,
        "stop": trials.check_stop,
        "temperature": trials.check_temperature,
        "seed": trials.check_seed,
        "logit_bias": trials.check_logit_bias,
        "frequency_penalty": trials.check_frequency_penalty,
        "min_tokens": trials.check_min_tokens,
        "top_k": partial(trials.check_single_candidate, top_k=1),
        "top_p": partial(trials.check_single_candidate, top_p=0.0001),
        "min_p": partial(trials.check_single_candidate, min_p=0.99),
    }
    return run_trials("options take effect", trials_by_option.items())


class _SamplingTrials:
    """One trial for each sampling option. The constructor requests the greedy output that they compare with."""

    def __init__(self, checker: Checker) -> None:
        self._checker = checker
        self._greedy_text = self._complete_prompt().text

    def check_max_tokens(self) -> None:
        reply = self._complete_prompt(max_tokens=3, ignore_eos=True)
        require(
            (reply.token_count, reply.finish_reason) == (3, "length"), f"3 were allowed, and {reply.token_count} came"
        )

    def check_stop(self) -> None:
        midpoint = len(self._greedy_text) // 2
        stop = self._greedy_text[midpoint : midpoint + 2]
        detail = f"the output did not end at {quote_text(stop)}"
        require(stop, detail)
        require(self._complete_prompt(stop=[stop]).text == self._greedy_text.partition(stop)[0], detail)

    def check_temperature(self) -> None:
        has_effect = any(self._sample_text(seed) != self._greedy_text for seed in SEEDS)
        require(has_effect, f"at {HIGH_TEMPERATURE:g} the output is still the greedy one")

    def check_seed(self) -> None:
        require(self._sample_text(SEEDS[0]) == self._sample_text(SEEDS[0]), "one seed gave two outputs")

    def check_single_candidate(self, **option: float) -> None:
        is_greedy = all(self._sample_text(seed, **option) == self._greedy_text for seed in SEEDS)
        require(is_greedy, "tokens that it rules out were sampled")

    def check_logit_bias(self) -> None:
        biased = self._complete_prompt(logit_bias={"90": 100})
        require(biased.text != self._greedy_text, "a bias of 100 changed nothing")

    def check_frequency_penalty(self) -> None:
        baseline = self._complete_prompt(REPEATING_PROMPT, 24, ignore_eos=True, frequency_penalty=0)
        penalized = self._complete_prompt(REPEATING_PROMPT, 24, ignore_eos=True, frequency_penalty=2)
        require(baseline.text != penalized.text, "a penalty of 2 changed nothing in a repeating text")

    def check_min_tokens(self) -> None:
        min_tokens = require_finished(self._checker.send_chat(SHORT_RESPONSE_PROMPT)).token_count + 8
        token_count = self._checker.send_chat(
            SHORT_RESPONSE_PROMPT, min_tokens=min_tokens, max_tokens=min_tokens + 8
        ).token_count
        require(token_count >= min_tokens, f"{min_tokens} were asked for, and {token_count} came")

    def _complete_prompt(self, prompt: str = COUNTING_PROMPT, max_tokens: int = 12, **options: Any) -> Reply:
        request = self._checker.build_completion_request(prompt, max_tokens=max_tokens, **options)
        return require_success(self._checker.client.send(request))

    def _sample_text(self, seed: int, **options: Any) -> str:
        return self._complete_prompt(temperature=HIGH_TEMPERATURE, seed=seed, **{"top_p": 1, **options}).text


def check_capacity(checker: Checker) -> str:
    """Check that the server completes the requests of several concurrent users."""
    require_context_length = checker.context_length or 1024
    users = min(checker.capabilities.max_num_seqs or MAX_USERS, MAX_USERS)
    shape = Shape(min(128, require_context_length // 2), min(32, require_context_length // 4), users)
    row = Sweep(checker.client, checker.model).measure(shape, 2 * users)
    success_count = row["requests"] - sum(row[kind] for kind in FAULTS)
    summary = f"{success_count} of {row['requests']} requests, {users} at a time"
    if row["faults"]:
        raise CheckFailedError("error" if row["failed"] else "wrong", f"{summary}; {row['faults'][0]['reason']}")
    ttft = f"{row['p50_ttft_ms']:,.0f} / {row['p95_ttft_ms']:,.0f}"
    e2el = f"{row['p50_e2el_s']:,.2f} / {row['p95_e2el_s']:,.2f}"
    return f"{summary}; p50 / p95 of TTFT {ttft} ms, of E2EL {e2el} s"

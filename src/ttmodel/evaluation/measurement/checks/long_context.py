"""Checks with long prompts: finding a needle in a haystack, the context limit, and a repeated prefix."""

import random
from collections.abc import Callable
from functools import partial
from itertools import cycle, islice

from ttmodel.evaluation.measurement.checks.checker import (
    Checker,
    CheckFailedError,
    require,
    require_finished,
    require_success,
    require_word,
    run_trials,
)
from ttmodel.evaluation.measurement.sweep import BYTE_IDS
from ttmodel.inference.replies import Reply

SENTENCES = (
    "The river bends east below the old mill.",
    "Barley ripens late on the northern slopes.",
    "A ferry crosses the bay twice every day.",
    "Fog gathers in the valley before sunrise.",
    "The market closes early in the winter.",
    "Swallows nest under the roof of the barn.",
    "The coast road is mended every spring.",
    "Apples are stored in the cellar until March.",
)
NEEDLES = {0.1: "48213", 0.5: "70652", 0.9: "31879"}
"""The key is the needle's relative position in the prompt."""
PREFIX_TOKENS = (160, 8500)
"""One ends inside the first few blocks of the cache, and one beyond the usual prefill chunk."""
MARGIN_TOKENS = 16


def generate_filler(line_count: int) -> str:
    """Return `line_count` lines of text that contain no needle."""
    return "\n".join(islice(cycle(SENTENCES), line_count))


def check_needle(checker: Checker) -> str:
    """Check that the model retrieves a code from several depths of a prompt that fills the context."""
    available_tokens = checker.require_context_length() - checker.token_budget - MARGIN_TOKENS
    prompt_token_counts = []
    line_count = _create_line_estimator(checker)(available_tokens)

    def run_trial(depth: float, code: str) -> None:
        reply = checker.send_chat(_build_haystack(line_count, depth, code))
        tokens = _require_prompt_tokens(reply)
        prompt_token_counts.append(tokens)
        require(
            tokens >= 0.9 * available_tokens - MARGIN_TOKENS,
            f"the server counted {tokens:,} of about {available_tokens:,} tokens",
        )
        require_word(require_finished(reply).text, code)

    trials = ((f"at {depth:.0%}", partial(run_trial, depth, code)) for depth, code in NEEDLES.items())
    return f"{run_trials('needles found', trials)}, in prompts of {max(prompt_token_counts):,} tokens"


def check_context_limit(checker: Checker) -> str:
    """Check that the server accepts a prompt just below the context length, and rejects one above it."""
    limit = checker.require_context_length()

    def send_prompt(length: int) -> Reply:
        prompt = random.Random(length).choices(BYTE_IDS, k=length)
        return checker.client.send(checker.build_completion_request(prompt, max_tokens=1))

    below_limit = send_prompt(limit - 1)
    require(below_limit.status != 400, f"a prompt of {limit - 1:,} tokens is refused: {below_limit.error}")
    token_count = _require_prompt_tokens(require_success(below_limit))
    require(token_count == limit - 1, f"of {limit - 1:,} tokens {token_count} are counted")
    above_limit = send_prompt(limit + 1)
    if above_limit.status != 400:
        detail = f"a prompt of {limit + 1:,} tokens needs HTTP 400, and gets {above_limit.error or 'an answer'}"
        raise CheckFailedError("error" if above_limit.error else "wrong", detail)
    require_success(send_prompt(8))
    return f"{limit - 1:,} tokens are admitted, and {limit + 1:,} get HTTP 400"


def check_repeated_prefix(checker: Checker) -> str:
    """Check the prefix cache: send a prompt twice, then one that differs only in the middle."""
    available_tokens = checker.require_context_length() - checker.token_budget - MARGIN_TOKENS
    estimate_line_count = _create_line_estimator(checker)
    ttfts = []

    def run_trial(tokens: int) -> None:
        codes_by_stage = {"at first": "52904", "when repeated": "52904", "with another middle": "86137"}
        for stage, code in codes_by_stage.items():
            reply = checker.send_chat(_build_haystack(estimate_line_count(tokens), 0.55, code), stream=True)
            ttfts.append(reply.ttft)
            try:
                require_word(require_finished(reply).text, code)
            except CheckFailedError as failure:
                raise CheckFailedError(failure.outcome, f"{stage}, {failure.detail}") from None

    sizes = dict.fromkeys(min(tokens, available_tokens * 3 // 4) for tokens in PREFIX_TOKENS)
    summary = run_trials("prefixes correct", ((f"{tokens:,} tokens", partial(run_trial, tokens)) for tokens in sizes))
    return f"{summary}; TTFT of the longest {ttfts[-3]:.2f} s at first, {ttfts[-2]:.2f} s when repeated"


def _build_haystack(line_count: int, depth: float, code: str) -> str:
    sentences = generate_filler(line_count).split("\n")
    sentences.insert(round(line_count * depth), f"The code of the vault is {code}.")
    return "\n".join(
        ["Read these notes.", "", *sentences, "", "What is the code of the vault? Answer with the code alone."]
    )


def _create_line_estimator(checker: Checker) -> Callable[[int], int]:
    """Return a function from a token count to a line count, based on the server's counts for two short prompts."""
    period = len(SENTENCES)
    short_token_count = _require_prompt_tokens(checker.send_chat(_build_haystack(period, 0, "99999"), max_tokens=1))
    long_token_count = _require_prompt_tokens(checker.send_chat(_build_haystack(2 * period, 0, "99999"), max_tokens=1))
    if long_token_count <= short_token_count:
        raise CheckFailedError(
            "wrong", f"the server counts {short_token_count} tokens in a prompt, and {long_token_count} in a longer one"
        )
    return lambda tokens: max(
        1, period + (tokens - short_token_count) * period // (long_token_count - short_token_count)
    )


def _require_prompt_tokens(reply: Reply) -> int:
    if reply.prompt_tokens is None:
        raise CheckFailedError("error", "the reply reports no usage")
    return reply.prompt_tokens

"""Checks of basic responses: chat, streaming, repeatability, structured output, reasoning and the Responses API."""

from ttmodel.evaluation.measurement.checks.checker import (
    Checker,
    CheckFailedError,
    Outcome,
    RouteNotOfferedError,
    build_object_schema,
    quote_text,
    require,
    require_finished,
    require_no_marker,
    require_valid_json,
    require_word,
)
from ttmodel.inference.client import build_post_request

CAPITAL_PROMPT = "What is the capital of France? Answer briefly."
GREEDY_TOKENS = 64


def check_chat(checker: Checker) -> str:
    """Check that the model completes a simple chat request correctly."""
    text = require_finished(checker.send_chat(CAPITAL_PROMPT)).text
    require(CAPITAL_PROMPT not in text, "the prompt came back as the answer")
    require_word(text, "Paris")
    return f"answered {quote_text(text)}"


def check_streaming(checker: Checker) -> str:
    """Check that a stream has several chunks, and ends with the usage and `[DONE]`."""
    reply = require_finished(
        checker.send_chat("What is the capital of Italy? Answer in one full sentence.", stream=True)
    )
    chunk_count = sum(map(bool, reply.text_chunks))
    require_word(reply.text, "Rome")
    require(chunk_count > 1, "the whole answer came in one chunk")
    require(reply.done, "the stream did not end with [DONE]")
    require(reply.completion_tokens, "the stream did not report the usage that was asked for")
    return f"{chunk_count} chunks, then usage and [DONE]"


def check_greedy_repeat(checker: Checker) -> str:
    """Check that greedy decoding gives the same output twice. The outputs need not be complete."""
    max_tokens = checker.token_budget if checker.capabilities.reasoning else min(GREEDY_TOKENS, checker.token_budget)
    prompt = "Invent a short story about a lighthouse."
    first = checker.send_chat(prompt, max_tokens=max_tokens)
    second = checker.send_chat(prompt, max_tokens=max_tokens)
    require(first.text or first.reasoning, "the answer is empty")
    _require_equal(first.reasoning, second.reasoning)
    _require_equal(first.text, second.text)
    return f"the same {first.token_count} tokens twice"


def _require_equal(first: str, second: str) -> None:
    character_pairs = enumerate(zip(first, second, strict=False))
    offset = next((index for index, (left, right) in character_pairs if left != right), 0)
    difference = f"{quote_text(first[offset:])}, then {quote_text(second[offset:])}"
    require(first == second, f"the answers part at character {offset}: {difference}")


def check_structured_json(checker: Checker) -> str:
    """Check that the server enforces a JSON schema. The prompt names no key, so a model cannot guess them."""
    json_schema = build_object_schema(given_name={"type": "string"}, age_in_years={"type": "integer"})
    response_format = {"type": "json_schema", "json_schema": {"name": "person", "schema": json_schema, "strict": True}}
    reply = checker.send_chat("Mira is 34 years old. Describe her as JSON.", response_format=response_format)
    person = require_valid_json(require_finished(reply).text, json_schema)
    require_word(person["given_name"], "Mira")
    require(person["age_in_years"] == 34, f"expected the age 34, got {quote_text(reply.text)}")
    return "the answer follows the schema, and has the correct values"


def check_reasoning(checker: Checker) -> str:
    """Check that the reasoning is returned separately from the content."""
    reply = require_finished(
        checker.send_chat("A shelf holds 17 boxes of 23 pens. How many pens is that? Think it through.")
    )
    require(reply.reasoning.strip(), "the message has no reasoning beside its content")
    require(reply.reasoning.strip() != reply.text.strip(), "the reasoning is repeated as the answer")
    require_word(reply.text, "391")
    return f"{len(reply.reasoning)} characters of reasoning, apart from the answer"


def check_responses_api(checker: Checker) -> str:
    """Check `/v1/responses`. A reasoning model requires it, because no other API keeps reasoning across turns."""
    prompt = "What is the capital of Japan? Answer briefly."
    body = {"model": checker.model, "input": prompt, "max_output_tokens": checker.token_budget, "temperature": 0}
    reply = checker.client.send(build_post_request("/v1/responses", body))
    expects_reasoning = checker.capabilities.reasoning and checker.capabilities.has_parser
    if reply.status == 404 and not expects_reasoning:
        raise RouteNotOfferedError
    if reply.error:
        raise CheckFailedError("error", reply.error)
    try:
        status = reply.document["status"]
        items = reply.document["output"]
        item_types = [item["type"] for item in items]
        parts = [*item["content"] for item in items if item["type"] == "message"]
        text = "".join(part.get("text", "") for part in parts)
    except LookupError, TypeError, AttributeError:
        raise CheckFailedError("error", "the reply is not a response object") from None
    if status != "completed":
        outcome: Outcome = "exhausted" if status == "incomplete" else "error"
        raise CheckFailedError(outcome, f"the response is {status}: {quote_text(text)}")
    require_no_marker(text)
    require_word(text, "Tokyo")
    require("reasoning" in item_types or not expects_reasoning, "the output has no reasoning item beside its message")
    return "completed, with a reasoning item and a message" if expects_reasoning else "completed"

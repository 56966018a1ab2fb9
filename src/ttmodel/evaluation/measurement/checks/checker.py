"""Shared by all checks: sends requests, and distinguishes wrong output, exhausted token budgets and server errors."""

import json
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

lazy from jsonschema import Draft202012Validator

from ttmodel.inference.client import (
    STREAMING_FIELDS,
    InferenceClient,
    InferenceRequest,
    Messages,
    build_chat_request,
    build_post_request,
)
from ttmodel.inference.replies import Reply
from ttmodel.validation import schema

Outcome = Literal["error", "wrong", "exhausted", "skipped"]
OUTCOMES_BY_SEVERITY = ("error", "wrong", "exhausted", "skipped")
MARKER = re.compile(r"<\|[a-z_]+\|>|</?think>|</?tool_call>|\[TOOL_CALLS\]")
"""Special tokens of chat templates, which the server's parsers must remove."""
_MAX_LISTED_FAILURES = 8


class CheckFailedError(Exception):
    """A check did not pass. `outcome` classifies the failure, and `detail` describes it."""

    def __init__(self, outcome: Outcome, detail: str) -> None:
        super().__init__(outcome, detail)
        self.outcome = outcome
        self.detail = detail


class RouteNotOfferedError(Exception):
    """The server does not have a route, and its profile does not require it."""


@dataclass(frozen=True)
class Capabilities:
    """The optional features of a server, which determine the checks that are required."""

    tools: bool
    reasoning: bool
    max_num_seqs: int | None
    has_parser: bool = True
    """Whether a reasoning parser of vLLM is set. Without one, a model that reasons needs no Responses API."""


@dataclass(frozen=True)
class Checker:
    """Sends the requests of the checks to one model."""

    client: InferenceClient
    model: str
    context_length: int | None
    token_budget: int
    """The maximum number of tokens in a response, including its reasoning."""
    capabilities: Capabilities

    def build_chat_request(self, messages: Messages, **fields: Any) -> InferenceRequest:
        """Return a greedy chat request within the token budget. `fields` override the body's defaults."""
        stream_fields = STREAMING_FIELDS if fields.get("stream") else {}
        return build_chat_request(
            self.model, messages, {"max_tokens": self.token_budget, "temperature": 0, **stream_fields, **fields}
        )

    def send_chat(self, messages: Messages, **fields: Any) -> Reply:
        """Send a chat request and return its reply. Raises `CheckFailedError` if the request fails."""
        return require_success(self.client.send(self.build_chat_request(messages, **fields)))

    def build_completion_request(self, prompt: str | Sequence[int], **fields: Any) -> InferenceRequest:
        """Return a greedy completion request. `fields` override the body's defaults."""
        return build_post_request("/v1/completions", {"model": self.model, "prompt": prompt, "temperature": 0} | fields)

    def require_context_length(self) -> int:
        """Return the context length, or skip the check if it is unknown."""
        if not self.context_length:
            raise CheckFailedError("skipped", "neither the server nor the profile tells the context length")
        return self.context_length


def require_success(reply: Reply) -> Reply:
    """Return `reply`, or fail the check if it has an error or no choices."""
    if reply.error or not reply.text_chunks:
        raise CheckFailedError("error", reply.error or "the reply has no choices")
    return reply


def require_finished(reply: Reply, reason: str = "stop") -> Reply:
    """Return `reply`, or fail the check unless it ended with the finish reason `reason` and leaks no marker."""
    if require_success(reply).finish_reason == "length":
        location = "while reasoning" if reply.reasoning and not reply.text else f"in {quote_text(reply.text)}"
        raise CheckFailedError("exhausted", f"all {reply.token_count} tokens were spent {location}")
    for text in (reply.text, *(call.name + call.arguments for call in reply.tool_calls.values())):
        require_no_marker(text)
    if reason == "tool_calls":
        require(reply.tool_calls, f"no tool was called; the answer is {quote_text(reply.text)}")
    require(reply.finish_reason == reason, f"finish_reason is {reply.finish_reason}, not {reason}")
    return reply


def require_no_marker(text: str) -> None:
    """Fail the check if `text` contains a special token of a chat template."""
    marker = MARKER.search(text)
    if marker:
        raise CheckFailedError("wrong", f"the marker {marker[0]} leaked into the answer")


def require_word(text: str, expected: str) -> None:
    """Fail the check unless `text` contains `expected` as a whole word, ignoring case."""
    match = re.search(rf"(?<![^\W_]){re.escape(expected)}(?![^\W_])", text, re.IGNORECASE)
    require(match, f"expected {expected}, got {quote_text(text)}")


def require_valid_json(text: str, json_schema: Mapping[str, Any]) -> Any:
    """Return `text` parsed as JSON, or fail the check unless it matches `json_schema`."""
    try:
        value = json.loads(text)
    except ValueError, RecursionError:
        raise CheckFailedError("wrong", f"{quote_text(text)} is not JSON") from None
    problem = next(Draft202012Validator(json_schema).iter_errors(value), None)
    if problem:
        raise CheckFailedError("wrong", f"{schema.format_value(value)} breaks the schema: {problem.message[:100]}")
    return value


def require(condition: object, detail: str) -> None:
    """Fail the check with the outcome `wrong` and `detail` unless `condition` is true."""
    if not condition:
        raise CheckFailedError("wrong", detail)


def run_trials(description: str, trials: Iterable[tuple[str, Callable[[], object]]]) -> str:
    """Run all the named `trials` and return a summary. If any of them fail, raise the most severe failure."""
    failures = []
    trial_count = 0
    for name, run_trial in trials:
        trial_count += 1
        try:
            run_trial()
        except CheckFailedError as failure:
            failures.append((name, failure))
    summary = f"{trial_count - len(failures)} of {trial_count} {description}"
    if not failures:
        return summary
    worst_name, worst_failure = min(failures, key=lambda pair: OUTCOMES_BY_SEVERITY.index(pair[1].outcome))
    detail = f"{summary}; {worst_name}: {worst_failure.detail}"
    other_names = [name for name, _ in failures if name != worst_name]
    if 0 < len(other_names) <= _MAX_LISTED_FAILURES:
        detail += f"; also failed: {', '.join(other_names)}"
    raise CheckFailedError(worst_failure.outcome, detail)


def quote_text(text: str) -> str:
    """Return `text` stripped, quoted and truncated for a message."""
    return schema.format_value(text.strip())


def build_object_schema(**properties: Mapping[str, Any]) -> dict[str, Any]:
    """Return the JSON Schema of an object with exactly these properties."""
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}

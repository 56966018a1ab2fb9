"""The table of checks, and how they are run."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from ttmodel.cards.result_tables import OUTCOMES
from ttmodel.errors import Error
from ttmodel.evaluation.measurement.checks import load, long_context, responses, tools
from ttmodel.evaluation.measurement.checks.checker import Capabilities, Checker, CheckFailedError, RouteNotOfferedError
from ttmodel.events import EventHandler, StepEvent

CHECKS: dict[str, Callable[[Checker], str]] = {
    "chat": responses.check_chat,
    "streaming": responses.check_streaming,
    "greedy-repeat": responses.check_greedy_repeat,
    "structured-json": responses.check_structured_json,
    "reasoning": responses.check_reasoning,
    "responses-api": responses.check_responses_api,
    "tool-schemas": tools.check_tool_schemas,
    "tool-batch": tools.check_tool_batch,
    "tool-stream": tools.check_tool_stream,
    "tool-result": tools.check_tool_result,
    "needle": long_context.check_needle,
    "context-limit": long_context.check_context_limit,
    "repeated-prefix": long_context.check_repeated_prefix,
    "sampling": load.check_sampling,
    "capacity": load.check_capacity,
}
RESPONSE_TOKENS = 256
REASONING_TOKENS = 4096


@dataclass(frozen=True)
class CheckResult:
    """The outcome of one check."""

    name: str
    outcome: str
    """A key of `OUTCOMES`, or `NOT_REQUIRED`."""
    detail: str


NOT_REQUIRED = "not required"


def get_default_token_budget(capabilities: Capabilities, context: int | None) -> int:
    """Return the default maximum of tokens in a response, which is at most a quarter of the context length."""
    budget = REASONING_TOKENS if capabilities.reasoning else RESPONSE_TOKENS
    if not context:
        return budget
    return min(budget, max(context // 4, 1))


def get_not_required_result(name: str, capabilities: Capabilities) -> CheckResult | None:
    """Return the result of a check that the profile does not require, or None if it is required."""
    if name.startswith("tool-") and not capabilities.tools:
        return CheckResult(name, NOT_REQUIRED, "the profile has no tool parser")
    if name == "reasoning" and not capabilities.reasoning:
        return CheckResult(name, NOT_REQUIRED, "the profile has no reasoning parser, and no reply had reasoning")
    return None


def run_checks(get_checker: Callable[[str], Checker], on_event: EventHandler) -> Iterator[CheckResult]:
    """Run all checks and yield their results. Raises `InferenceError` if the server goes down."""
    for name in CHECKS:
        checker = get_checker(name)
        not_required_result = get_not_required_result(name, checker.capabilities)
        if not_required_result:
            yield not_required_result
            continue
        on_event(StepEvent("check", "start", f"Check {name}"))
        result = run_check(name, checker)
        failed = result.outcome not in ("passed", NOT_REQUIRED)
        outcome = OUTCOMES.get(result.outcome, result.outcome)
        on_event(StepEvent("check", "fail" if failed else "done", f"Check {name}", outcome))
        yield result
        if result.outcome == "error":
            checker.client.list_models()  # This raises if the server is down.


def run_check(name: str, checker: Checker) -> CheckResult:
    """Run the check `name`, and return its result instead of raising a failure."""
    try:
        return CheckResult(name, "passed", CHECKS[name](checker))
    except RouteNotOfferedError:
        return CheckResult(name, NOT_REQUIRED, "the server has no such route, and the profile no reasoning parser")
    except CheckFailedError as failure:
        return CheckResult(name, failure.outcome, failure.detail)
    except Error as error:
        return CheckResult(name, "error", error.cause)

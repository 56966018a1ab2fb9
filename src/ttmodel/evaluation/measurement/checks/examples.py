"""Checks a server with its package's examples."""

from collections.abc import Callable, Iterator, Sequence

from ttmodel.cards.result_tables import OUTCOMES
from ttmodel.evaluation.measurement.checks.suite import CheckResult
from ttmodel.evaluation.measurement.examples import build_example_request, find_example_fault
from ttmodel.events import EventHandler, StepEvent
from ttmodel.inference.client import InferenceClient
from ttmodel.manifest.examples import Example
from ttmodel.validation import schema

_RESERVED_CHECK_NAMES = ("start", "host-restored")


def get_check_name(example: Example) -> str:
    """Return the name of the check for `example`, with a prefix if a built-in check has that name."""
    if example.name in _RESERVED_CHECK_NAMES:
        return f"example: {example.name}"
    return example.name


def run_examples(
    examples: Sequence[Example], get_client: Callable[[str], InferenceClient], on_event: EventHandler
) -> Iterator[CheckResult]:
    """Send each example and yield its result. `get_client` returns the client for a check's name."""
    for example in examples:
        name = get_check_name(example)
        on_event(StepEvent("check", "start", f"Check {name}"))
        reply = get_client(name).send(build_example_request(example))
        fault = find_example_fault(example, reply)
        if fault:
            fault_kind, detail = fault
            result = CheckResult(name, "wrong" if fault_kind == "wrong" else "error", detail)
        else:
            detail = f"{example.method} {example.path} gave HTTP {reply.status}"
            if example.expect:
                detail += f", and the reply holds {schema.format_value(example.expect)}"
            result = CheckResult(name, "passed", detail)
        on_event(StepEvent("check", "fail" if fault else "done", f"Check {name}", OUTCOMES[result.outcome]))
        yield result

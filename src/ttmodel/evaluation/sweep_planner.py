"""Selects the rows that a sweep measures."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from functools import partial

from ttmodel.errors import UsageError
from ttmodel.evaluation.measurement.example_sweep import ExampleSweep
from ttmodel.evaluation.measurement.results import Result
from ttmodel.evaluation.measurement.rows import Load, Row, Shape, get_row_shape
from ttmodel.evaluation.measurement.sweep import DEFAULT_USER_COUNTS, Sweep, generate_shapes, get_skip_reason
from ttmodel.evaluation.session import ServerUnderTest, detect_model
from ttmodel.manifest.measurements import EXAMPLES_FORMAT
lazy from ttmodel.evaluation.options import BenchOptions
lazy from ttmodel.events import EventHandler
lazy from ttmodel.inference.client import InferenceClient


@dataclass(frozen=True)
class SweepPlan:
    """The rows of a sweep, before they are measured."""

    result_fields: Result
    """The fields of the result that depend on what is sent."""
    row_measurements: Sequence[Callable[[], Row]]
    """For every row, the function that measures it."""


def plan_sweep(
    client: InferenceClient,
    server: ServerUnderTest | None,
    options: BenchOptions,
    baseline: Result | None,
    on_event: EventHandler,
) -> SweepPlan:
    """Plan a sweep with the examples of `server`, or else with random prompts. It must be comparable to `baseline`."""
    uses_examples = bool(server and server.examples)
    if baseline and (baseline["format"] == EXAMPLES_FORMAT) != uses_examples:
        baseline_requests = "random prompts" if uses_examples else "a package's examples"
        raise UsageError(
            f"{options.baseline_path} was measured with {baseline_requests}, and this server would not be",
            "Compare with an earlier result of the same package.",
        )
    if server and uses_examples:
        return _plan_example_sweep(client, server, options, baseline, on_event)
    return _plan_prompt_sweep(client, server, options, baseline, on_event)


def _plan_prompt_sweep(
    client: InferenceClient,
    server: ServerUnderTest | None,
    options: BenchOptions,
    baseline: Result | None,
    on_event: EventHandler,
) -> SweepPlan:
    model, context_length = detect_model(client, options.model, server.profile if server else None)
    requested_shapes = generate_shapes(options.isl, options.osl, options.users, context_length)
    sweep = Sweep(client, model, on_event)
    skipped_rows = []
    row_measurements = []
    for shape in _select_shapes(requested_shapes, options, baseline):
        reason = get_skip_reason(shape, context_length)
        if reason:
            skipped_rows.append(asdict(shape) | {"reason": reason})
        else:
            row_measurements.append(partial(sweep.measure, shape, options.requests, options.repeat))
    return SweepPlan({"model": model, "context": context_length, "skipped": skipped_rows}, row_measurements)


def _plan_example_sweep(
    client: InferenceClient,
    server: ServerUnderTest,
    options: BenchOptions,
    baseline: Result | None,
    on_event: EventHandler,
) -> SweepPlan:
    if options.isl or options.osl or options.model:
        raise UsageError(
            f"{server.version.id} is measured with its examples, so --isl, --osl and --model do not apply",
            "Leave them out. --users and --requests set the load.",
        )
    requested_loads = [Load(user_count) for user_count in dict.fromkeys(options.users or DEFAULT_USER_COUNTS)]
    loads = _select_shapes(requested_loads, options, baseline)
    sweep = ExampleSweep(client, server.examples, on_event)
    result_fields = {
        "format": EXAMPLES_FORMAT,
        "model": None,
        "context": None,
        "examples": [example.name for example in server.examples],
        "skipped": [],
    }
    return SweepPlan(result_fields, [partial(sweep.measure, load, options.requests, options.repeat) for load in loads])


def _select_shapes[RowShape: (Shape, Load)](
    requested_shapes: list[RowShape], options: BenchOptions, baseline: Result | None
) -> list[RowShape]:
    """Return `requested_shapes`, or the rows of `baseline` if `options` selects no lengths and no users."""
    if not baseline:
        return requested_shapes
    distinct_shapes = dict.fromkeys(map(get_row_shape, baseline["rows"]))
    baseline_shapes = [shape for shape in distinct_shapes if isinstance(shape, type(requested_shapes[0]))]
    selected_shapes = baseline_shapes
    if options.isl or options.osl or options.users:
        selected_shapes = requested_shapes
    if set(selected_shapes).isdisjoint(baseline_shapes):
        raise UsageError(
            f"{options.baseline_path} has none of the rows that this sweep would measure",
            "Omit --isl, --osl and --users to repeat its rows.",
        )
    return selected_shapes

"""Measures a server under the load of its package's examples."""

import math
import time
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, replace
from itertools import cycle, islice

from ttmodel.evaluation.measurement.examples import build_example_request, find_example_fault
from ttmodel.evaluation.measurement.rows import Load, Pass, Row, make_example_row
from ttmodel.evaluation.measurement.sweep import measure_with_progress, monitor_cpu
from ttmodel.events import EventHandler, StepEvent, ignore_event
from ttmodel.inference.client import InferenceClient, InferenceRequest
from ttmodel.inference.concurrent import send_concurrently
from ttmodel.inference.replies import Reply
from ttmodel.manifest.examples import Example

REQUESTS_PER_USER = 4
FAST_SERVER_SECONDS = 2
FAST_SERVER_REQUESTS = 200
"""A fast server gets the requests that one user can send in this time, up to this number."""
_USER_FREE_SINCE: ContextVar[float] = ContextVar("user_free_since")


@dataclass
class ExampleSweep:
    """Measures a server with its package's examples as the requests."""

    client: InferenceClient
    examples: Sequence[Example]
    on_event: EventHandler = ignore_event
    _request_seconds: float | None = None

    def measure(self, load: Load, requests: int | None = None, passes: int = 1) -> Row:
        """Warm up if necessary, then return the row of `load` from `passes` passes of `requests` requests."""
        if not self._request_seconds:
            self._request_seconds = self._warm_up()
        request_count = requests or self._get_default_request_count(load, self._request_seconds)

        def run_passes(on_reply: Callable[[], None]) -> Row:
            return make_example_row(load, [self._run_pass(load, request_count, on_reply) for _ in range(passes)])

        return measure_with_progress(self.on_event, str(load), request_count * passes, run_passes)

    def _get_default_request_count(self, load: Load, request_seconds: float) -> int:
        """Return a request count that is a multiple of the number of examples."""
        min_count = max(
            REQUESTS_PER_USER * load.users, min(FAST_SERVER_REQUESTS, FAST_SERVER_SECONDS / request_seconds)
        )
        return math.ceil(min_count / len(self.examples)) * len(self.examples)

    def _warm_up(self) -> float:
        """Send each example once, and return the longest latency in seconds, or infinity if none succeeded."""
        label = "Warm up with the examples"
        self.on_event(StepEvent("warm-up", "start", label))
        warm_up_pass = self._run_pass(Load(1), len(self.examples), lambda: None)
        if warm_up_pass.faults:
            _, reason = warm_up_pass.faults[0]
            self.on_event(StepEvent("warm-up", "fail", label, reason))
        else:
            self.on_event(StepEvent("warm-up", "done", label))
        return max((e2el for _, e2el in warm_up_pass.timings), default=math.inf)

    def _run_pass(self, load: Load, request_count: int, on_reply: Callable[[], None]) -> Pass:
        example_calls = [(example, build_example_request(example)) for example in self.examples]
        scheduled = list(islice(cycle(example_calls), request_count))
        calls = [call for _, call in scheduled]
        latencies: dict[int, float] = {}

        def record_latency(_: InferenceRequest, reply: Reply) -> None:
            """Record the latency. A GET has no body and so no `send_time`: it starts when its user became idle."""
            now = time.perf_counter()
            latencies[id(reply)] = now - (reply.send_time or _USER_FREE_SINCE.get(start_time))
            _USER_FREE_SINCE.set(now)

        with monitor_cpu(self.on_event, str(load)):
            start_time = time.perf_counter()
            replies = send_concurrently(replace(self.client, on_exchange=record_latency), calls, load.users, on_reply)
            elapsed = time.perf_counter() - start_time
        if all(reply.status in (None, 401, 403) for reply in replies):
            self.client.list_models()  # This raises an error if the server is down, or if it rejects the key.
        timings = []
        faults = []
        for (example, _), reply in zip(scheduled, replies, strict=True):
            fault = find_example_fault(example, reply)
            if fault:
                kind, reason = fault
                faults.append((kind, f"{example.name}: {reason}"))
            else:
                latency = latencies[id(reply)]
                timings.append((latency, latency))
        return Pass(timings, faults, elapsed)

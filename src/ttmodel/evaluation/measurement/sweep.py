"""Chooses the rows of a sweep, and measures them."""

import random
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from ttmodel.cards.result_tables import get_fault_kinds
from ttmodel.errors import InferenceError
from ttmodel.evaluation.measurement.examples import EXAMPLES_FIX
from ttmodel.evaluation.measurement.rows import Pass, Row, Shape, find_reply_fault, make_row
from ttmodel.events import EventHandler, MessageEvent, StepEvent, ignore_event
from ttmodel.inference.client import STREAMING_FIELDS, InferenceClient, InferenceRequest, build_post_request
from ttmodel.inference.concurrent import send_concurrently

INPUT_LENGTHS = (128, 1024, 4096, 16384, 32768, 65536)
DEFAULT_USER_COUNTS = (1, 2, 4, 8, 16, 32)
DEFAULT_IDS = range(1000, 32000)
BYTE_IDS = range(32, 127)
"""The default ids are in the vocabulary of nearly every model, and do not include its special tokens."""
PREFIX_TOKENS = 32
PROGRESS_INTERVAL_SECONDS = 3
MAX_CLIENT_CPU_FRACTION = 0.85


def generate_shapes(isl: Sequence[int], osl: Sequence[int], users: Sequence[int], context: int | None) -> list[Shape]:
    """Return every combination of `isl`, `osl` and `users`. An empty argument selects its defaults.

    The default input lengths are those that fit the context length `context`, and one that fills it.
    """
    pairs = []
    for input_length in isl or INPUT_LENGTHS:
        pairs += [(input_length, length) for length in _get_output_lengths(osl, input_length)]
    if context and not isl:
        fitting_pairs = [pair for pair in pairs if sum(pair) <= context]
        fitting_pairs += [
            (context - length, length) for length in _get_output_lengths(osl, context) if length < context
        ]
        if fitting_pairs:
            pairs = fitting_pairs
    user_counts = users or DEFAULT_USER_COUNTS
    return list(dict.fromkeys(Shape(*pair, user_count) for pair in pairs for user_count in user_counts))


def _get_output_lengths(requested: Sequence[int], input_length: int) -> Sequence[int]:
    if requested:
        return requested
    return (128,) if input_length <= 128 else (256,)


def get_skip_reason(shape: Shape, context: int | None) -> str | None:
    """Return why `shape` does not fit the context length `context`, or None if it fits."""
    if context and shape.isl + shape.osl > context:
        return f"ISL + OSL is {shape.isl + shape.osl} tokens, and the context holds {context}"
    return None


def get_default_request_count(shape: Shape) -> int:
    """Return the default number of requests in one pass. Longer prompts get fewer."""
    if shape.isl <= 4096:
        return 4 * shape.users
    if shape.isl <= 16384:
        return 2 * shape.users
    return shape.users


@dataclass
class Sweep:
    """Measures a server's latency and throughput with prompts of random token ids."""

    client: InferenceClient
    model: str
    on_event: EventHandler = ignore_event
    _token_ids: range = DEFAULT_IDS
    _warmed_lengths: set[tuple[int, int]] = field(default_factory=set)

    def measure(self, shape: Shape, requests: int | None = None, passes: int = 1) -> Row:
        """Warm up if necessary, then return the row of `shape` from `passes` passes of `requests` requests."""
        self._warm_up(shape)
        request_count = requests or get_default_request_count(shape)

        def run_passes(on_reply: Callable[[], None]) -> Row:
            return make_row(shape, [self._run_pass(shape, request_count, on_reply) for _ in range(passes)])

        return measure_with_progress(self.on_event, str(shape), request_count * passes, run_passes)

    def generate_prompt(self, length: int) -> list[int]:
        """Return `length` random token ids. They are not seeded: a repeated prompt would hit the prefix cache."""
        return random.choices(self._token_ids, k=length)

    def _build_request(self, prompt: list[int], osl: int) -> InferenceRequest:
        body = {"model": self.model, "prompt": prompt, "max_tokens": osl, "ignore_eos": True, "temperature": 0}
        return build_post_request("/v1/completions", body | STREAMING_FIELDS)

    def _warm_up(self, shape: Shape) -> None:
        if (shape.isl, shape.osl) in self._warmed_lengths:
            return
        label = f"Warm up at ISL {shape.isl}, OSL {shape.osl}"
        self.on_event(StepEvent("warm-up", "start", label))
        # This goes through the load generator, so that it warms up the client too.
        (reply,) = send_concurrently(self.client, [self._build_request(self.generate_prompt(shape.isl), shape.osl)])
        if reply.status == 400 and "vocab" in str(reply.document) and self._token_ids == DEFAULT_IDS:
            self._token_ids = BYTE_IDS
            self._warm_up(shape)
            return
        self.on_event(StepEvent("warm-up", "fail" if reply.error else "done", label, reply.error or ""))
        if reply.status == 404:
            raise InferenceError(
                f"{self.client.base_url}/v1/completions responded with {reply.error}",
                "A sweep needs that route and a model that the server has. Choose the model with --model. "
                + EXAMPLES_FIX,
            )
        if reply.prompt_tokens not in (None, shape.isl):
            self.on_event(
                MessageEvent(f"The server counts {reply.prompt_tokens} tokens in a prompt of {shape.isl}", warning=True)
            )
        self._warmed_lengths.add((shape.isl, shape.osl))

    def _run_pass(self, shape: Shape, request_count: int, on_reply: Callable[[], None]) -> Pass:
        calls = []
        prefixes = []
        for _ in range(request_count):
            prompt = self.generate_prompt(shape.isl)
            calls.append(self._build_request(prompt, shape.osl))
            prefixes.append(prompt[:PREFIX_TOKENS])
        with monitor_cpu(self.on_event, str(shape)):
            start_time = time.perf_counter()
            replies = send_concurrently(self.client, calls, shape.users, on_reply)
            seconds = time.perf_counter() - start_time
        if all(reply.status in (None, 401, 403) for reply in replies):
            self.client.list_models()  # This raises an error if the server is down, or if it rejects the key.
        texts = self._decode_prefixes(prefixes)
        faults = [find_reply_fault(reply, shape, text) for reply, text in zip(replies, texts, strict=True)]
        timings = [(reply.ttft, reply.e2el) for reply, fault in zip(replies, faults, strict=True) if not fault]
        return Pass(timings, list(filter(None, faults)), seconds)

    def _decode_prefixes(self, prefixes: list[list[int]]) -> list[str]:
        """Return the text of each prefix, if known. Short prompts are skipped, since a model may repeat them."""
        if len(prefixes[0]) == PREFIX_TOKENS:
            first_texts = self._request_texts(prefixes[:1])
            if first_texts[0]:
                return first_texts + self._request_texts(prefixes[1:])
        return [""] * len(prefixes)

    def _request_texts(self, token_lists: list[list[int]]) -> list[str]:
        """Decode `token_lists` with vLLM's /detokenize. A failed request gives an empty string."""
        calls = [build_post_request("/detokenize", {"model": self.model, "tokens": tokens}) for tokens in token_lists]
        texts = []
        for reply in send_concurrently(self.client, calls, users=8):
            document = reply.document if isinstance(reply.document, dict) else {}
            texts.append(str(document.get("prompt") or "").strip())
        return texts


def measure_with_progress(
    on_event: EventHandler, label: str, requests: int, run_passes: Callable[[Callable[[], None]], Row]
) -> Row:
    """Return the row from `run_passes` and report its progress. It must call its argument after each request."""
    completed_count = 0
    next_report_time = time.monotonic() + PROGRESS_INTERVAL_SECONDS

    def on_reply() -> None:
        nonlocal completed_count, next_report_time
        completed_count += 1
        if completed_count < requests and time.monotonic() >= next_report_time:
            next_report_time = time.monotonic() + PROGRESS_INTERVAL_SECONDS
            on_event(StepEvent("row", "start", label, f"{completed_count} of {requests} requests"))

    on_event(StepEvent("row", "start", label, f"{requests} requests"))
    try:
        row = run_passes(on_reply)
    except BaseException:
        on_event(StepEvent("row", "fail", label))
        raise
    on_event(StepEvent("row", "fail" if row["faults"] else "done", label, _summarize_row(row)))
    return row


def _summarize_row(row: Row) -> str:
    parts = []
    if row["faults"]:
        most_common = row["faults"][0]
        parts.append(f"{most_common['count']} {most_common['kind']}: {most_common['reason']}")
        other_count = sum(row[kind] for kind in get_fault_kinds([row])) - most_common["count"]
        if other_count:
            parts.append(f"{other_count} left out for other reasons")
    if row.get("ttft_ms") is not None:
        parts.insert(0, f"TTFT {row['ttft_ms']:,.0f} ms, {row['output_tok_s']:,.1f} tok/s")
    elif row.get("requests_s") is not None:
        parts.insert(0, f"p50 {row['p50_e2el_s'] * 1000:,.1f} ms, {row['requests_s']:,.2f} requests/s")
    return ", ".join(parts)


@contextmanager
def monitor_cpu(on_event: EventHandler, label: str) -> Iterator[None]:
    """Warn if the block kept a CPU core busy, because the client may then have delayed the measured requests."""
    start_time = time.perf_counter()
    start_cpu_time = time.process_time()
    yield
    seconds = time.perf_counter() - start_time
    if seconds > 1 and time.process_time() - start_cpu_time > MAX_CLIENT_CPU_FRACTION * seconds:
        on_event(
            MessageEvent(f"{label}: reading the streams kept a core busy, so the times may be too high", warning=True)
        )

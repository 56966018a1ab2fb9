"""Calculates the metrics of a row from its replies. `schemas/bench.schema.json` describes a row."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from statistics import fmean, median, quantiles
from typing import Any

from ttmodel.cards.result_tables import EXAMPLE_FAULTS, FAULTS
from ttmodel.inference.replies import Reply
from ttmodel.utils.formatting import format_count

Row = dict[str, Any]
PERCENTILES = (50, 95, 99)
LATENCIES = ("ttft_ms", "tpot_ms", "e2el_s")


@dataclass(frozen=True)
class Shape:
    """The input length, output length and number of concurrent users of a row."""

    isl: int
    osl: int
    users: int

    def __str__(self) -> str:
        return f"ISL {self.isl}, OSL {self.osl}, {format_count(self.users, 'user')}"


@dataclass(frozen=True)
class Load:
    """The shape of a row of examples, which have no lengths to choose."""

    users: int

    def __str__(self) -> str:
        return format_count(self.users, "user")


def get_row_shape(row: Mapping[str, Any]) -> Shape | Load:
    """Return the shape that identifies `row`."""
    if "isl" not in row:
        return Load(int(row["users"]))
    return Shape(int(row["isl"]), int(row["osl"]), int(row["users"]))


@dataclass(frozen=True)
class Pass:
    """One run of a row."""

    timings: Sequence[tuple[float, float]]
    """The TTFT and E2EL of each successful request, in seconds."""
    faults: Sequence[tuple[str, str]]
    """For each other request, one of `FAULTS` and a description."""
    seconds: float


def find_reply_fault(reply: Reply, shape: Shape, prompt_prefix: str) -> tuple[str, str] | None:
    """Return the kind and description of the fault in `reply`, or None.

    `prompt_prefix` is the text with which the prompt begins, or empty if that is unknown.
    """
    if reply.error:
        return "failed", reply.error
    if (prompt_prefix and reply.text.lstrip().startswith(prompt_prefix)) or _has_oversized_chunk(reply, shape):
        return "echoed", "the prompt came back as output"
    if reply.token_count < shape.osl:
        return "short", f"fewer than {shape.osl} tokens came"
    if reply.completion_tokens and reply.completion_tokens > shape.osl:
        return "failed", f"more than {shape.osl} tokens came"
    return None


def _has_oversized_chunk(reply: Reply, shape: Shape) -> bool:
    """Return whether a chunk is as long as the prompt, and has far more words than it can have tokens."""
    longest_chunk = max(reply.text_chunks, key=len, default="")
    max_chunk_tokens = max(1, reply.token_count - sum(map(bool, reply.text_chunks)) + 1)
    return len(longest_chunk) >= shape.isl and len(longest_chunk.split()) > 4 * max_chunk_tokens + 4


def make_row(shape: Shape, passes: Sequence[Pass]) -> Row:
    """Return the row of `shape`. Each metric is its median over `passes`, and the faults are those of all passes."""
    medians = _compute_medians([_compute_metrics(shape, run) for run in passes])
    ttft = medians["ttft_ms"]
    tpot = medians["tpot_ms"]
    medians["prefill_tok_s_u"] = shape.isl / ttft * 1000 if ttft else None
    medians["decode_tok_s_u"] = 1000 / tpot if tpot else None
    return _build_row(shape, passes, medians, FAULTS, digits=4)


def make_example_row(load: Load, passes: Sequence[Pass]) -> Row:
    """Return the row of `load`. Each metric is its median over `passes`, and the faults are those of all passes."""
    medians = _compute_medians([_compute_example_metrics(run) for run in passes])
    return _build_row(load, passes, medians, EXAMPLE_FAULTS, digits=6)


def _compute_example_metrics(run: Pass) -> dict[str, float | None]:
    latencies = [e2el for _, e2el in run.timings]
    return {
        "e2el_s": fmean(latencies) if latencies else None,
        **{f"p{rank}_e2el_s": compute_percentile(latencies, rank) for rank in PERCENTILES},
        "requests_s": len(latencies) / run.seconds if latencies else None,
    }


def _build_row(
    shape: Shape | Load,
    passes: Sequence[Pass],
    medians: Mapping[str, float | None],
    fault_kinds: Sequence[str],
    digits: int,
) -> Row:
    faults = [*run.faults for run in passes]
    common_faults = Counter(faults).most_common(5)
    return {
        **asdict(shape),
        "requests": len(passes[0].timings) + len(passes[0].faults),
        "passes": len(passes),
        **{kind: sum(fault[0] == kind for fault in faults) for kind in fault_kinds},
        **{key: None if value is None else round(value, digits) for key, value in medians.items()},
        "faults": [{"kind": kind, "count": count, "reason": reason} for (kind, reason), count in common_faults],
    }


def _compute_metrics(shape: Shape, run: Pass) -> dict[str, float | None]:
    samples = {
        "ttft_ms": [ttft * 1000 for ttft, _ in run.timings],
        "tpot_ms": [(e2el - ttft) * 1000 / (shape.osl - 1) for ttft, e2el in run.timings if shape.osl > 1],
        "e2el_s": [e2el for _, e2el in run.timings],
    }
    return {
        **{key: fmean(values) if values else None for key, values in samples.items()},
        "output_tok_s": len(run.timings) * shape.osl / run.seconds if run.timings else None,
        **{f"p{rank}_{key}": compute_percentile(samples[key], rank) for key in LATENCIES for rank in PERCENTILES},
    }


def compute_percentile(values: Sequence[float], rank: int) -> float | None:
    """Return the percentile `rank` of `values`, interpolated linearly as numpy does by default."""
    if len(values) < 2:
        return values[0] if values else None
    return quantiles(values, n=100, method="inclusive")[rank - 1]


def _compute_medians(passes: Sequence[Mapping[str, float | None]]) -> dict[str, float | None]:
    medians = {}
    for key in passes[0]:
        samples = [metrics[key] for metrics in passes]
        values = [sample for sample in samples if sample is not None]
        medians[key] = median(values) if values else None
    return medians

"""Finds the metrics that changed between two sweeps."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict
from typing import Any

from ttmodel.cards.result_tables import get_fault_kinds
from ttmodel.evaluation.measurement.rows import Row, get_row_shape

THRESHOLD_PERCENT = 5
LATENCY_METRICS = ("ttft_ms", "p50_e2el_s")


def compare_results(old: Mapping[str, Any], new: Mapping[str, Any]) -> dict[str, Any]:
    """Return the `comparison` field of the result `new`, relative to the result `old`."""
    old_rows = {get_row_shape(row): row for row in old["rows"]}
    new_rows = [row for row in (*new["rows"], *new["skipped"]) if get_row_shape(row) in old_rows]
    return {
        "image": old["package"]["image"] if old.get("package") else None,
        "rows": len(new_rows),
        "changes": [*_iter_changes(old_rows[get_row_shape(row)], row) for row in new_rows],
    }


def _iter_changes(old: Row, new: Row) -> Iterator[dict[str, Any]]:
    """Yield the changes of one row: the decode rate for one user, else the total rate. A missing value is worse."""
    shape = asdict(get_row_shape(new))
    rate_metric = "decode_tok_s_u" if new["users"] == 1 else "output_tok_s"
    metrics = ("ttft_ms", rate_metric) if "isl" in new else ("p50_e2el_s", "requests_s")
    for metric in metrics:
        before = old.get(metric)
        after = new.get(metric)
        percent = round((after / before - 1) * 100, 6) if before and after else None
        if before and (percent is None or abs(percent) >= THRESHOLD_PERCENT):
            is_regression = percent is None or (percent > 0) == (metric in LATENCY_METRICS)
            yield shape | {
                "metric": metric,
                "before": before,
                "after": after,
                "percent": percent,
                "regression": is_regression,
            }
    if "requests" in new and _compute_fault_percent(new) != _compute_fault_percent(old):
        values = {"before": _compute_fault_percent(old), "after": _compute_fault_percent(new), "percent": None}
        yield shape | {
            "metric": "faulty_percent",
            **values,
            "regression": _compute_fault_percent(new) > _compute_fault_percent(old),
        }


def _compute_fault_percent(row: Row) -> float:
    fault_count = sum(row[kind] for kind in get_fault_kinds([row]))
    return float(round(100 * fault_count / (row["requests"] * row["passes"]), 2))

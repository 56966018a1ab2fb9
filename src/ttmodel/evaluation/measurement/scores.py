"""Task scores, from the results file of lm-evaluation-harness."""

import hashlib
import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ttmodel.errors import InvalidFileError, suppress_and_log
from ttmodel.utils.formatting import decode_text

FIX = "Give the results_*.json that `lm_eval --output_path DIR` wrote."
MAX_FILE_BYTES = 1 << 28
MAX_SCORES = 500


def read_scores(path: Path) -> dict[str, Any]:
    """Return the scores in the results file `path`. Nothing else is kept: it may identify a host or an API key."""
    if not path.is_file():
        raise InvalidFileError(f"There is no file {path}", FIX)
    if path.stat().st_size > MAX_FILE_BYTES:
        raise InvalidFileError(f"{path} is not a results file", FIX)
    data = path.read_bytes()
    tasks = []
    with suppress_and_log(ValueError, LookupError, TypeError, AttributeError, RecursionError, OverflowError):
        document = json.loads(decode_text(data))
        tasks = list(_iter_scores(document))
    if not tasks:
        raise InvalidFileError(f"{path} contains no scores from lm-evaluation-harness", FIX)
    if len(tasks) > MAX_SCORES:
        raise InvalidFileError(
            f"{path} contains {len(tasks)} scores, but the limit is {MAX_SCORES}", "Evaluate fewer tasks."
        )
    return {
        "harness": str(document.get("lm_eval_version") or "")[:100] or None,
        "model": str(document.get("model_name") or "")[:200] or None,
        "digest": f"sha256:{hashlib.sha256(data).hexdigest()}",
        "tasks": tasks,
    }


def _iter_scores(document: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Yield the scores, whose keys are `METRIC,FILTER`. If a group has scores itself, its subtasks are omitted."""
    subtasks = document.get("group_subtasks") or {}
    metrics_by_task = {}
    for task, values in document["results"].items():
        metrics_by_task[task] = {key: value for key, value in values.items() if "," in key and _is_number(value)}
    aggregated_tasks = set()
    for task, metrics in metrics_by_task.items():
        if metrics:
            aggregated_tasks |= {*subtasks.get(task, ()), *_list_leaf_tasks(task, subtasks)} - {task}
    counts_by_task = document.get("n-samples") or {}
    for task, metrics in metrics_by_task.items():
        if task not in aggregated_tasks:
            sample_counts = [counts_by_task.get(leaf, {}) for leaf in _list_leaf_tasks(task, subtasks)]
            yield from _iter_task_scores(task, metrics, sample_counts)


def _list_leaf_tasks(task: str, subtasks: dict[str, Any]) -> list[str]:
    children = subtasks.get(task)
    if not children:
        return [task]
    return [*_list_leaf_tasks(child, subtasks) for child in children]


def _iter_task_scores(
    task: str, metrics: dict[str, float], sample_counts: list[dict[str, Any]]
) -> Iterator[dict[str, Any]]:
    for key, value in metrics.items():
        metric, _, filter_name = key.partition(",")
        if metric.endswith("_stderr"):
            continue
        label = metric if filter_name == "none" else f"{metric} ({filter_name})"
        yield {
            "task": task[:200],
            "metric": label[:200],
            "value": value,
            "stderr": metrics.get(f"{metric}_stderr,{filter_name}"),
            "samples": sum(int(counts.get("effective", 0)) for counts in sample_counts) or None,
            "samples_in_task": sum(int(counts.get("original", 0)) for counts in sample_counts) or None,
        }


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value)

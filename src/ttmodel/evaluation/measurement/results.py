"""Reads a sweep's result from JSON, and writes it as JSON, CSV, Markdown and a chart."""

import csv
import io
import json
import shlex
from collections.abc import Mapping
from dataclasses import astuple
from pathlib import Path
from typing import Any

from ttmodel.cards import result_tables as tables
from ttmodel.cards.result_markdown import escape_markdown, render_result_table
from ttmodel.errors import InvalidFileError, UnsupportedFormatError
from ttmodel.evaluation.measurement.chart import render_chart
from ttmodel.evaluation.measurement.rows import LATENCIES, PERCENTILES, get_row_shape
from ttmodel.manifest.measurements import EXAMPLES_FORMAT
from ttmodel.utils.filesystem import read_limited
from ttmodel.validation import schema
from ttmodel.validation.json_parser import parse_json

Result = dict[str, Any]
BENCH_FILE = "bench.json"
CHART_FILE = "chart.svg"


def read_result(path: Path) -> Result:
    """Return the validated result in the file `path`, or in the `bench.json` of the directory `path`."""
    fix = "Give a file that `tt-model bench --json` printed, or a directory that its --out wrote."
    if path.is_dir():
        path /= BENCH_FILE
    if not path.exists():
        raise InvalidFileError(f"{path} does not exist", fix)
    result: Result = parse_json(read_limited(path), str(path), fix)
    format_version = result.get("format") if isinstance(result, dict) else None
    if isinstance(format_version, int) and format_version > EXAMPLES_FORMAT:
        raise UnsupportedFormatError(
            f"{path} has format {format_version}, but this tt-model reads only up to {EXAMPLES_FORMAT}",
            "Upgrade tt-model.",
        )
    schema.validate_document(result, "bench", str(path), fix)
    return result


def merge_results(old: Result, new: Result) -> Result:
    """Return `new` with the rows of `old` that it did not measure again."""
    new_shapes = {get_row_shape(row) for row in (*new["rows"], *new["skipped"])}
    result = dict(new)
    retained = {}
    for key in ("rows", "skipped"):
        retained[key] = [row for row in old[key] if get_row_shape(row) not in new_shapes]
        result[key] = sorted([*retained[key], *new[key]], key=lambda row: astuple(get_row_shape(row)))
    valid_old_comparison = old["comparison"] if retained["rows"] == old["rows"] else None
    result["comparison"] = new["comparison"] or valid_old_comparison
    return result


def summarize_result(result: Result) -> Result:
    """Return the part of `result` that is stored in the manifest. The rest is in the evidence directory."""
    package = {key: value for key, value in result["package"].items() if key not in ("launch", "revision")}
    stored = result | {"package": package}
    if "rows" in result:
        rows = result["rows"]
        keys = (*tables.get_columns(rows), "passes", *tables.get_fault_kinds(rows))
        stored["rows"] = [{key: row[key] for key in keys} for row in rows]
    return stored


def render_bench_files(result: Result) -> dict[str, bytes]:
    """Return `result` as JSON, CSV, Markdown and a chart, by file name."""
    package = result["package"]
    title = f"{package['id']}, profile {package['profile']}" if package else result["model"]
    svg = render_chart(result["rows"], title)
    texts = {
        BENCH_FILE: render_json(result),
        "bench.csv": render_csv(result),
        "bench.md": render_markdown(result, with_chart=bool(svg)),
    }
    if svg:
        texts[CHART_FILE] = svg
    return {name: text.encode(errors="replace") for name, text in texts.items()}


def render_json(value: object) -> str:
    """Return `value` as indented JSON with a final newline."""
    return json.dumps(value, indent=2) + "\n"


def render_csv(*results: Result, with_profile: bool = False) -> str:
    """Return the rows of `results` as CSV. They must be of one package, so that they have the same columns."""
    rows = []
    for result in results:
        for row in result["rows"]:
            profile_column = {"profile": result["package"]["profile"]} if with_profile else {}
            rows.append(row | profile_column)
    columns = ["profile"] if with_profile else []
    columns += tables.get_columns(rows)
    if not tables.has_example_rows(rows):
        columns += [f"p{rank}_{key}" for key in LATENCIES for rank in PERCENTILES]
    columns += ["passes", *tables.get_fault_kinds(rows)]
    output = io.StringIO()
    writer = csv.DictWriter(output, columns, extrasaction="ignore", lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    return output.getvalue()


def render_markdown(result: Result, with_chart: bool = False) -> str:
    """Return the sweep `result` as Markdown."""
    blocks = ["# Latency and throughput", render_identity(result), tables.get_method_text(result)]
    blocks += map(render_result_table, tables.build_sweep_tables(result["rows"]))
    blocks += map(escape_markdown, tables.iter_remarks(result))
    if with_chart:
        blocks.append(f"![Throughput against latency]({CHART_FILE})")
    comparison = result["comparison"]
    if comparison:
        blocks += ["## Changes", escape_markdown(tables.format_changes_caption(comparison))]
        if comparison["changes"]:
            blocks.append(render_result_table(tables.build_changes_table(comparison)))
    return "\n\n".join(blocks) + "\n"


def render_identity(result: Mapping[str, Any]) -> str:
    """Return a Markdown list that identifies what `result` measured."""
    rows = tables.build_identity_table(result)
    if result["package"]:
        rows.insert(-1, ["Command", shlex.join(result["package"]["launch"]["command"])])
    return "\n".join(f"- {name}: {escape_markdown(value)}" for name, value in rows)

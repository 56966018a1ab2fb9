"""The tables of results, shared by the terminal, reports and cards. The first row of a table is its heading."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from ttmodel.manifest.measurements import EXAMPLES_FORMAT, EvaluatedResult, ProfileResults
from ttmodel.utils.formatting import format_count, format_duration, format_list, format_size, shorten_digest

Record = Mapping[str, Any]
Table = list[list[str]]

# key: (heading, decimals)
COLUMNS = {
    "isl": ("ISL", 0),
    "osl": ("OSL", 0),
    "users": ("Users", 0),
    "requests": ("N", 0),
    "ttft_ms": ("TTFT (ms)", 0),
    "prefill_tok_s_u": ("Prefill (tok/s/u)", 0),
    "tpot_ms": ("TPOT (ms)", 1),
    "decode_tok_s_u": ("Decode (tok/s/u)", 1),
    "e2el_s": ("E2EL (s)", 2),
    "output_tok_s": ("Out (tok/s total)", 0),
}
EXAMPLE_COLUMNS = {
    "users": ("Users", 0),
    "requests": ("N", 0),
    "p50_e2el_s": ("p50 (s)", 4),
    "p95_e2el_s": ("p95 (s)", 4),
    "p99_e2el_s": ("p99 (s)", 4),
    "e2el_s": ("Mean (s)", 4),
    "requests_s": ("Requests/s", 2),
}
EXAMPLE_FAULTS = ("failed", "wrong")
SHAPE = ("isl", "osl", "users")
FAULTS = ("failed", "short", "echoed")
OUTCOMES = {
    "passed": "passed",
    "wrong": "wrong answer",
    "exhausted": "budget exhausted",
    "error": "server error",
    "skipped": "skipped",
}
METHOD = (
    "Each prompt has exactly ISL random tokens, and each output has OSL tokens. A row has N requests, and each user "
    "sends one at a time. TTFT is the mean time to the first streamed token, and E2EL is the mean time to the last. "
    "TPOT = (E2EL - TTFT) / (OSL - 1). For each user, prefill = ISL / TTFT and decode = 1 / TPOT. Out is the output "
    "of all users divided by the duration of the row."
)
EXAMPLE_METHOD = (
    "A row has N requests, which are the package's examples in turn, and each user sends one at a time. The times run "
    "from sending a request to the end of its reply. Requests/s is the number of correct replies divided by the "
    "duration of the row."
)


def get_method_text(result: Record) -> str:
    """Return the paragraph that explains how the sweep `result` was measured."""
    return EXAMPLE_METHOD if result["format"] == EXAMPLES_FORMAT else METHOD


def has_example_rows(rows: Sequence[Record]) -> bool:
    """Return whether `rows`, of a sweep or of a comparison's changes, measure the package's examples."""
    return any("isl" not in row for row in rows)


def get_columns(rows: Sequence[Record]) -> Mapping[str, tuple[str, int]]:
    """Return the heading and the number of decimals for each key of `rows`."""
    return EXAMPLE_COLUMNS if has_example_rows(rows) else COLUMNS


def get_fault_kinds(rows: Sequence[Record]) -> Sequence[str]:
    """Return the keys of `rows` that count faulty requests."""
    return EXAMPLE_FAULTS if has_example_rows(rows) else FAULTS


def get_shape_keys(rows: Sequence[Record]) -> Sequence[str]:
    """Return the keys that identify a row among `rows`."""
    return ("users",) if has_example_rows(rows) else SHAPE


def build_sweep_tables(rows: Sequence[Record]) -> list[Table]:
    """Return all the tables of a sweep."""
    if not rows:
        return []
    if has_example_rows(rows):
        return [build_latency_table(rows)]
    return [build_latency_table(rows), build_percentile_table(rows)]


def build_latency_table(rows: Sequence[Record]) -> Table:
    """Return the main table of a sweep. It has columns for faulty requests only if there were any."""
    columns = get_columns(rows)
    fault_kinds = get_fault_kinds(rows)
    if not any(row.get(kind) for row in rows for kind in fault_kinds):
        fault_kinds = ()
    titles = [title for title, _ in columns.values()]
    table = [[*titles, *map(str.capitalize, fault_kinds)]]
    for row in rows:
        table.append([_format_metric(key, row.get(key), columns) for key in (*columns, *fault_kinds)])
    return table


def build_percentile_table(rows: Sequence[Record]) -> Table:
    """Return the p50, p95 and p99 latencies of a sweep."""
    keys = ("ttft_ms", "tpot_ms", "e2el_s")

    def format_percentiles(row: Record, key: str) -> str:
        return " / ".join(_format_metric(key, row.get(f"p{rank}_{key}")) for rank in (50, 95, 99))

    heading = ["ISL", "OSL", "Users", *(f"{COLUMNS[key][0]} p50 / p95 / p99" for key in keys)]
    return [heading, *([*_format_shape_cells(row), *(format_percentiles(row, key) for key in keys)] for row in rows)]


def build_changes_table(comparison: Record) -> Table:
    """Return the metrics that changed in `comparison`, with their values before and after."""
    changes = comparison["changes"]
    columns = get_columns(changes)
    titles = {key: title for key, (title, _) in columns.items()}
    titles["faulty_percent"] = "Faulty requests (%)"
    table = [[*(titles[key] for key in get_shape_keys(changes)), "Figure", "Before", "After", "Change", "Verdict"]]
    for change in changes:
        metric = change["metric"]
        before = _format_metric(metric, change.get("before"), columns)
        after = _format_metric(metric, change.get("after"), columns)
        percent = "-" if change.get("percent") is None else f"{change['percent']:+.1f}%"
        direction = "worse" if change["regression"] else "better"
        table.append([*_format_shape_cells(change), titles.get(metric, metric), before, after, percent, direction])
    return table


def format_changes_caption(comparison: Record) -> str:
    """Return the sentence that introduces the table of changes."""
    baseline = f"image {shorten_digest(comparison['image'])}" if comparison.get("image") else "the earlier result"
    changed = "these figures" if comparison["changes"] else "nothing"
    return f"Compared with {baseline} on {format_count(comparison['rows'], 'row')}, {changed} changed by 5% or more."


def iter_remarks(result: Record) -> Iterator[str]:
    """Yield sentences about what the metrics of the sweep `result` include and omit."""
    if result.get("format") == EXAMPLES_FORMAT:
        yield f"The examples that were sent: {format_list(result['examples'])}."
    skipped = dict.fromkeys((shape["isl"], shape["osl"], shape["reason"]) for shape in result.get("skipped", ()))
    for isl, osl, reason in skipped:
        yield f"Skipped ISL {isl}, OSL {osl}: {reason}."
    for row in result["rows"]:
        row_label = format_count(row["users"], "user")
        if "isl" in row:
            row_label = f"ISL {row['isl']}, OSL {row['osl']}, {row_label}"
        for fault in row.get("faults", ()):
            yield f"Left out of {row_label}: {fault['count']} {fault['kind']}; {fault['reason']}"
    pass_count = max((row.get("passes", 1) for row in result["rows"]), default=1)
    if pass_count > 1:
        yield f"Figures are medians over {pass_count} passes."
    if not result.get("complete", True):
        yield "The sweep ended early. Only its finished rows are shown."


def build_checks_table(results: Sequence[Record]) -> Table:
    """Return the outcome of each check in `results`."""
    rows = ([check["name"], OUTCOMES[check["outcome"]], check["detail"]] for check in results)
    return [["Check", "Outcome", "Detail"], *rows]


def describe_not_required_checks(report: Record) -> Iterator[str]:
    """Yield one sentence for each reason why checks of `report` were not required."""
    checks = report.get("not_required", ())
    for reason in dict.fromkeys(check["reason"] for check in checks):
        names = format_list(check["name"] for check in checks if check["reason"] == reason)
        yield f"Not required, because {reason}: {names}."


def format_scores_caption(scores: Record) -> str:
    """Return the sentence that introduces the table of scores."""
    version = f" {scores['harness']}" if scores.get("harness") else ""
    return f"These scores are from a separate run of lm-evaluation-harness{version}. They do not affect qualification."


def build_scores_table(results: Sequence[Record], references: Sequence[Record] = ()) -> Table:
    """Return the scores in `results`, with columns for `references` if one is for a measured task and metric."""
    reference_cells = {
        (reference["task"], reference["metric"]): [f"{reference['value']:.4f}", reference["source"]]
        for reference in references
    }
    has_references = any((score["task"], score["metric"]) in reference_cells for score in results)
    heading = ["Task", "Metric", "Score", "Stderr", "Samples"]
    if has_references:
        heading += ["Published", "Source"]
    table = [heading]
    for score in results:
        stderr = "-" if score.get("stderr") is None else f"{score['stderr']:.4f}"
        row = [score["task"], score["metric"], f"{score['value']:.4f}", stderr, _format_sample_count(score)]
        if has_references:
            row += reference_cells.get((score["task"], score["metric"]), ["-", "-"])
        table.append(row)
    return table


def _format_sample_count(score: Record) -> str:
    sample_count = score.get("samples")
    total_count = score.get("samples_in_task")
    if sample_count and total_count and sample_count < total_count:
        return f"{sample_count} of {total_count}"
    return str(sample_count or "-")


def build_startup_table(profile_results: Sequence[ProfileResults]) -> Table:
    """Return each profile's startup times and capacity from its latest result that still applies. It may be empty."""
    rows = []
    for results in profile_results:
        valid_results = [
            evaluated.result
            for evaluated in (results.qualify, results.bench)
            if evaluated and not evaluated.stale_reasons
        ]
        latest = max(valid_results, key=lambda result: (result["measured_at"], len(result.get("boot", ()))), default={})
        cells = _format_startup_cells(latest.get("boot", {}))
        if any(cells):
            rows.append([results.profile, *cells])
    heading = ["Profile", "Cold start", "Warm start", "KV cache (tokens)", "Full contexts in it", "Weights"]
    columns = [column for column in zip(heading, *rows, strict=True) if any(column[1:])]
    return [[cell or "-" for cell in row] for row in zip(*columns, strict=True)]


def _format_startup_cells(startup: Record) -> list[str]:
    def format_seconds(value: float) -> str:
        return f"{value:.1f} s" if value < 60 else format_duration(value)

    formatters: dict[str, Callable[[Any], str]] = {
        "cold_s": format_seconds,
        "warm_s": format_seconds,
        "kv_tokens": "{:,.0f}".format,
        "kv_requests": "{:,.2f}".format,
        "weights_bytes": format_size,
    }
    return ["" if startup.get(key) is None else format_value(startup[key]) for key, format_value in formatters.items()]


def build_overview_table(profile_results: Sequence[ProfileResults]) -> Table:
    """Return whether each profile is qualified and measured."""
    table = [["Profile", "Qualification", "Speed"]]
    for results in profile_results:
        table.append([results.profile, _summarize_qualification(results), _summarize_speed(results.bench)])
    return table


def _summarize_qualification(results: ProfileResults) -> str:
    if not results.qualify:
        return "not checked"
    if results.qualify.stale_reasons:
        return f"stale: {format_list(results.qualify.stale_reasons)}"
    outcomes = [check["outcome"] for check in results.qualify.result["checks"]]
    status = "qualified" if results.is_qualified else "not qualified"
    return f"{status}: {outcomes.count('passed')} of {len(outcomes)} checks passed"


def _summarize_speed(bench: EvaluatedResult | None) -> str:
    if not bench:
        return "not measured"
    if bench.stale_reasons:
        return f"stale: {format_list(bench.stale_reasons)}"
    return f"measured: {format_count(len(bench.result['rows']), 'row')}"


def describe_origin(evaluated: EvaluatedResult) -> str:
    """Return a sentence with the date, image and hardware of a result, preceded by the reasons why it is stale."""
    result = evaluated.result
    verb = "Measured" if result["kind"] == "bench" else "Checked"
    image = shorten_digest(result["package"]["image"])
    stale = f"Stale, because {format_list(evaluated.stale_reasons)}. " if evaluated.stale_reasons else ""
    return f"{stale}{verb} on {result['measured_at'][:10]} with image {image}, on {describe_hardware(result['host'])}."


def describe_hardware(host: Record) -> str:
    """Return the devices, driver and firmware in a result's `host`, or its CPU if it has no devices."""
    devices = host.get("devices") or ()
    names = [device.get("card") or device["arch"] for device in devices]
    descriptions = [f"{names.count(name)} x {name}" for name in dict.fromkeys(names)]
    if host.get("driver"):
        descriptions.append(f"driver {host['driver']}")
    firmware_versions = dict.fromkeys(device["firmware"] for device in devices if device.get("firmware"))
    if firmware_versions:
        descriptions.append(f"firmware {format_list(firmware_versions)}")
    if not devices and host.get("cpu"):
        descriptions.append(f"{host['cpu']}, {format_count(host.get('cpus') or 1, 'core')}")
    return format_list(descriptions) or "unknown hardware"


def build_identity_table(result: Record) -> Table:
    """Return what `result` measured, as rows of a name and a value, without a heading."""
    rows = [["Model", str(result["model"] or "-")]]
    package = result["package"]
    if package:
        overridden = f", overridden by {format_list(package['overrides'])}" if package["overrides"] else ""
        rows = [
            ["Package", f"{package['id']}, profile {package['profile']}{overridden}"],
            ["Image", package["image"]],
            *(["Weights", weights] for weights in package["weights"]),
            ["Hardware", describe_hardware(result["host"])],
        ]
    return [*rows, ["Measured", f"{result['measured_at']} by tt-model {result['tt_model']}"]]


def _format_shape_cells(row: Record) -> list[str]:
    return [_format_metric(key, row[key]) for key in get_shape_keys([row])]


def _format_metric(key: str, value: float | None, columns: Mapping[str, tuple[str, int]] = COLUMNS) -> str:
    """Return `value` for the column `key`. A small value gets a decimal, so that a change of 5% is visible."""
    if value is None:
        return "-"
    if key in (*SHAPE, "requests", *FAULTS, *EXAMPLE_FAULTS):
        return f"{value:,.0f}"
    decimals = columns[key][1] if key in columns else 1
    if value < 20:
        decimals = max(decimals, 1)
    return f"{value:,.{decimals}f}"

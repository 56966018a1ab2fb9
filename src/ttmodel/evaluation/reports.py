"""The typed results of `bench` and `qualify`. Their fields are the keys of schemas/bench and schemas/qualify."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from ttmodel.errors import Error, InferenceError
from ttmodel.utils.formatting import format_count, format_list
lazy from ttmodel.cards import result_tables

type Document = dict[str, Any]
"""A result, or a part of one, as it is stored in JSON."""

MAX_REPORTED_REASONS = 5


@dataclass(frozen=True, kw_only=True)
class MeasuredLaunch:
    """The command and the environment of the measured container, with secrets redacted."""

    command: list[str]
    env: Mapping[str, str]


@dataclass(frozen=True, kw_only=True)
class MeasuredPackage:
    """The version and the profile that the server ran."""

    id: str
    revision: str | None
    profile: str
    image: str
    weights: list[str]
    profile_digest: str
    examples_digest: str | None = None
    overrides: list[str]
    launch: MeasuredLaunch


@dataclass(frozen=True, kw_only=True)
class MeasuredDevice:
    """An accelerator that the server used."""

    id: int
    arch: str
    card: str | None
    firmware: str | None


@dataclass(frozen=True, kw_only=True)
class MeasuredHost:
    """The machine that the server ran on."""

    devices: list[MeasuredDevice]
    driver: str | None
    cpu: str | None
    cpus: int | None
    engine: str


@dataclass(frozen=True, kw_only=True)
class StartupMetrics:
    """The startup times and memory sizes of the server. A value that was not measured is None."""

    cold_s: float | None = None
    warm_s: float | None = None
    kv_tokens: int | None = None
    kv_requests: float | None = None
    weights_bytes: int | None = None


@dataclass(frozen=True, kw_only=True)
class EvaluationResult:
    """The fields that the results of `bench` and `qualify` share."""

    format: int
    kind: str
    tt_model: str
    measured_at: str
    package: MeasuredPackage | None
    """None for a server that was selected by its URL, like `host` and `boot`."""
    host: MeasuredHost | None
    model: str | None
    context: int | None
    boot: StartupMetrics | None
    _document: Document = field(repr=False, compare=False)

    def to_json(self) -> Document:
        """Return the document that `--json` prints and that the result file contains."""
        return self._document


@dataclass(frozen=True, kw_only=True)
class RequestFault:
    """One reason for which requests of a row were not counted."""

    kind: str
    count: int
    reason: str


@dataclass(frozen=True, kw_only=True)
class BenchRow:
    """The metrics of one load. A metric is None if no request was counted, or if it does not apply.

    A row of a package's examples has `wrong` and `requests_s`, and neither lengths nor token metrics.
    """

    isl: int | None = None
    osl: int | None = None
    users: int
    requests: int
    passes: int
    failed: int
    short: int | None = None
    echoed: int | None = None
    wrong: int | None = None
    ttft_ms: float | None = None
    tpot_ms: float | None = None
    e2el_s: float | None
    output_tok_s: float | None = None
    prefill_tok_s_u: float | None = None
    decode_tok_s_u: float | None = None
    requests_s: float | None = None
    p50_ttft_ms: float | None = None
    p95_ttft_ms: float | None = None
    p99_ttft_ms: float | None = None
    p50_tpot_ms: float | None = None
    p95_tpot_ms: float | None = None
    p99_tpot_ms: float | None = None
    p50_e2el_s: float | None
    p95_e2el_s: float | None
    p99_e2el_s: float | None
    faults: list[RequestFault]


@dataclass(frozen=True, kw_only=True)
class SkippedRow:
    """A load that was not measured."""

    isl: int
    osl: int
    users: int
    reason: str


@dataclass(frozen=True, kw_only=True)
class MetricChange:
    """A metric of one row that differs from the baseline."""

    isl: int | None = None
    osl: int | None = None
    users: int
    metric: str
    before: float | None
    after: float | None
    percent: float | None
    regression: bool


@dataclass(frozen=True, kw_only=True)
class Comparison:
    """The differences from the baseline that `compare` names."""

    image: str | None
    """The image of the baseline."""
    rows: int
    """The number of rows that both results have."""
    changes: list[MetricChange]


@dataclass(frozen=True, kw_only=True)
class BenchResult(EvaluationResult):
    """The latency and throughput of a server under several loads."""

    examples: list[str] | None = None
    """The names of the examples that were sent, or None for random prompts."""
    complete: bool
    rows: list[BenchRow]
    skipped: list[SkippedRow]
    comparison: Comparison | None

    @classmethod
    def from_json(cls, document: Document) -> Self:
        """Return the typed form of the result `document`."""
        values = _decode_common_fields(document)
        values["rows"] = [_decode_row(row) for row in document["rows"]]
        values["skipped"] = [SkippedRow(**row) for row in document["skipped"]]
        comparison = document["comparison"]
        if comparison:
            changes = [MetricChange(**change) for change in comparison["changes"]]
            values["comparison"] = Comparison(**comparison | {"changes": changes})
        return cls(**values)

    @property
    def has_measurements(self) -> bool:
        """Whether any request was counted."""
        return any(row.e2el_s is not None for row in self.rows)

    def raise_for_failure(self) -> None:
        """Raise the error with which the command fails: for a regression, or if nothing was measured."""
        self._check_regressions()
        if not self.rows:
            raise InferenceError(f"No row fits the context of {self.context} tokens", "Use a smaller --isl or --osl.")
        if self.has_measurements:
            return
        reasons = dict.fromkeys(fault.reason for row in self.rows for fault in row.faults)
        fix = "The server must stream /v1/completions, accept token ids as a prompt, and obey `ignore_eos`."
        if self.examples is not None:
            fix = "Correct the server or its examples. `tt-model curl --example NAME` shows a reply."
        raise InferenceError("No request could be measured", fix, list(reasons)[:MAX_REPORTED_REASONS])

    def _check_regressions(self) -> None:
        if self.comparison is None:
            return
        regressions = [change for change in self._document["comparison"]["changes"] if change["regression"]]
        if not regressions:
            return
        _, *table_rows = result_tables.build_changes_table({"changes": regressions})
        evidence = []
        for *lengths, users, metric, before, after, change, _ in table_rows:
            line = f"users {users}: {metric} {before} -> {after} ({change})".removesuffix(" (-)")
            if lengths:
                line = f"ISL {lengths[0]}, OSL {lengths[1]}, {line}"
            evidence.append(line)
        fix = "If the host was busy, measure again with --repeat 3."
        raise Error(f"{format_count(len(regressions), 'figure')} got worse", fix, evidence)


@dataclass(frozen=True, kw_only=True)
class CheckOutcome:
    """The outcome of a required check."""

    name: str
    outcome: str
    """`passed`, `wrong`, `exhausted`, `error` or `skipped`."""
    detail: str


@dataclass(frozen=True, kw_only=True)
class OmittedCheck:
    """A check that the profile does not require."""

    name: str
    reason: str


@dataclass(frozen=True, kw_only=True)
class TaskScore:
    """One metric of a task of lm-evaluation-harness."""

    task: str
    metric: str
    value: float
    stderr: float | None
    samples: int | None
    samples_in_task: int | None


@dataclass(frozen=True, kw_only=True)
class HarnessScores:
    """The scores in a results file of lm-evaluation-harness."""

    harness: str | None
    model: str | None
    digest: str
    tasks: list[TaskScore]


@dataclass(frozen=True, kw_only=True)
class QualifyResult(EvaluationResult):
    """The outcome of a package's correctness checks."""

    package: MeasuredPackage
    host: MeasuredHost
    max_tokens: int | None
    qualified: bool
    checks: list[CheckOutcome]
    not_required: list[OmittedCheck]
    scores: HarnessScores | None
    evidence_directory: Path
    """The directory with the report, the server's log and all requests. It is not part of the JSON."""
    error: Error | None
    """What ended the checks early, such as a failed startup. It is not part of the JSON."""

    @classmethod
    def from_json(cls, document: Document, evidence_directory: Path, error: Error | None = None) -> Self:
        """Return the typed form of the report `document`."""
        values = _decode_common_fields(document)
        values["checks"] = [CheckOutcome(**check) for check in document["checks"]]
        values["not_required"] = [OmittedCheck(**check) for check in document["not_required"]]
        scores = document["scores"]
        if scores:
            tasks = [TaskScore(**task) for task in scores["tasks"]]
            values["scores"] = HarnessScores(**scores | {"tasks": tasks})
        return cls(**values, evidence_directory=evidence_directory, error=error)

    def raise_for_failure(self) -> None:
        """Raise the error with which the command fails, unless the package is qualified."""
        if self.error:
            fix = f"Read the server's log in {self.evidence_directory / 'server.log'}."
            raise Error(self.error.cause, fix, self.error.evidence) from self.error
        failed_checks = [check for check in self.checks if check.outcome != "passed"]
        if not failed_checks:
            return
        fix = f"{self.evidence_directory / 'exchanges.jsonl'} has each request and its reply."
        if any(check.outcome == "exhausted" for check in failed_checks):
            fix += " --max-tokens allows longer answers."
        names = format_list(check.name for check in failed_checks)
        raise Error(f"{self.package.id} is not qualified: {names} did not pass", fix)


def _decode_common_fields(document: Document) -> dict[str, Any]:
    """Return the keys of `document`, with typed values for those of `EvaluationResult`."""
    values = {**document, "boot": None, "_document": document}
    package = document["package"]
    if package:
        values["package"] = MeasuredPackage(**package | {"launch": MeasuredLaunch(**package["launch"])})
    host = document["host"]
    if host:
        devices = [MeasuredDevice(**device) for device in host["devices"]]
        values["host"] = MeasuredHost(**host | {"devices": devices})
    if "boot" in document:
        values["boot"] = StartupMetrics(**document["boot"])
    return values


def _decode_row(row: Document) -> BenchRow:
    values = dict(row)
    values["faults"] = [RequestFault(**fault) for fault in row["faults"]]
    return BenchRow(**values)

"""Measures the latency and throughput of a server, and records exactly what was measured."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from ttmodel.cards.result_tables import describe_hardware
from ttmodel.errors import Error, UsageError
from ttmodel.evaluation.measurement.compare import compare_results
from ttmodel.evaluation.measurement.results import CHART_FILE, Result, read_result, render_bench_files
from ttmodel.evaluation.profiles import (
    ProfileSelector,
    check_all_profiles_options,
    check_baseline_directory,
    get_profile_directory,
    run_for_profiles,
)
from ttmodel.evaluation.reports import BenchResult
from ttmodel.evaluation.sweep_planner import plan_sweep
from ttmodel.inference.client import InferenceClient
from ttmodel.manifest.measurements import has_metrics
from ttmodel.packages.targets import StagedTarget, Target, require_package_target
from ttmodel.utils.filesystem import check_output_directory, write_atomically
from ttmodel.utils.os_errors import convert_os_error
lazy from ttmodel.evaluation.options import BenchOptions
lazy from ttmodel.evaluation.provenance import ProvenanceCollector
lazy from ttmodel.evaluation.recorder import ResultRecorder
lazy from ttmodel.evaluation.session import EvaluationSession, ServerUnderTest
lazy from ttmodel.events import Reporter
lazy from ttmodel.servers.readiness import create_server_client
lazy from ttmodel.settings import Settings
lazy from ttmodel.transfer.network import Network


@dataclass
class _SweepOutcome:
    document: Result
    error: Error | KeyboardInterrupt | None = None
    """What failed after the first row. It is raised once the finished rows have been reported."""


class BenchmarkRunner:
    """Runs sweeps against a package's server or against a URL."""

    def __init__(
        self,
        *,
        create_session: Callable[[], EvaluationSession],
        profile_selector: ProfileSelector,
        provenance: ProvenanceCollector,
        recorder: ResultRecorder,
        network: Network,
        settings: Settings,
        reporter: Reporter,
    ) -> None:
        self._create_session = create_session
        self._profile_selector = profile_selector
        self._provenance = provenance
        self._recorder = recorder
        self._network = network
        self._settings = settings
        self._reporter = reporter

    def run(
        self, target: Target | None, options: BenchOptions, on_result: Callable[[BenchResult], None] | None = None
    ) -> BenchResult:
        """Measure the server of `target`, which is started and stopped if it is not running.

        It raises if the sweep ends early or measures nothing, but not for a regression. `on_result` receives the
        result before any such error, so it also receives the finished rows of an incomplete sweep.
        """
        options.check()
        outcome = self._measure(target, options)
        result = BenchResult.from_json(outcome.document)
        if on_result:
            on_result(result)
        if outcome.error:
            raise outcome.error
        if not result.has_measurements:
            result.raise_for_failure()
        return result

    def run_all_profiles(
        self, target: Target | None, options: BenchOptions, on_result: Callable[[BenchResult], None] | None = None
    ) -> list[BenchResult]:
        """Call `run` for every profile that this host can run, with a subdirectory for each in the options' paths."""
        options.check()
        check_all_profiles_options(profile=options.profile, base_url=options.base_url)
        check_baseline_directory(options.baseline_path)
        target, profiles = self._profile_selector.select_profiles(target)

        def run_profile(profile: str) -> BenchResult:
            profile_options = replace(
                options,
                profile=profile,
                baseline_path=get_profile_directory(options.baseline_path, profile),
                output_directory=get_profile_directory(options.output_directory, profile),
            )
            return self.run(target, profile_options, on_result)

        return run_for_profiles(profiles, run_profile, self._reporter.info)

    def _measure(self, target: Target | None, options: BenchOptions) -> _SweepOutcome:
        base_url = options.base_url
        if target or options.profile or options.name:
            if base_url:
                raise UsageError("--base-url cannot be combined with a package", "Give only one of them.")
        else:
            base_url = base_url or self._settings.base_url
        target = require_package_target(target)
        baseline = read_result(options.baseline_path) if options.baseline_path else None
        if options.output_directory:
            check_output_directory(options.output_directory)
            options.output_directory.mkdir(parents=True, exist_ok=True)
        if base_url:
            client = InferenceClient.from_url(self._network, base_url, self._settings.api_key, options.timeout)
            return self._run_sweep(client, None, options, baseline)
        return self._measure_package(target, options, baseline)

    def _measure_package(self, target: Target | None, options: BenchOptions, baseline: Result | None) -> _SweepOutcome:
        session = self._create_session()
        outcome = None
        try:
            server = session.acquire_server(target, options.profile, options.name, command="bench")
            client = create_server_client(self._network, server.instance, options.timeout)
            with self._reporter.scope(server.version.id):
                outcome = self._run_sweep(client, server, options, baseline)
        finally:
            _stop_server(session, outcome)
        if isinstance(target, StagedTarget) and has_metrics(outcome.document):
            try:
                with self._reporter.scope(server.version.id):
                    self._recorder.record_sweep(target.manifest_path, server.version, outcome.document)
            except Error as error:
                outcome.error = error
            except OSError as error:
                outcome.error = convert_os_error(error)
        return outcome

    def _run_sweep(
        self, client: InferenceClient, server: ServerUnderTest | None, options: BenchOptions, baseline: Result | None
    ) -> _SweepOutcome:
        plan = plan_sweep(client, server, options, baseline, self._reporter.emit)
        document = self._provenance.create_header("bench", server) | plan.result_fields
        document |= {"complete": False, "rows": [], "comparison": None}
        if server:
            document["boot"] = self._provenance.read_startup_metrics(server)
        if baseline:
            self._warn_of_different_conditions(document, baseline, options.baseline_path)
        redact = self._provenance.create_redactor(server)
        try:
            for measure_row in plan.row_measurements:
                row = measure_row()
                row["faults"] = [fault | {"reason": redact(fault["reason"])} for fault in row["faults"]]
                document["rows"].append(row)
                _save_progress(document, baseline, options.output_directory)
            document["complete"] = True
            _save_progress(document, baseline, options.output_directory)
        except (Error, OSError, KeyboardInterrupt) as error:
            if not document["rows"]:
                raise
            return _SweepOutcome(document, convert_os_error(error) if isinstance(error, OSError) else error)
        return _SweepOutcome(document)

    def _warn_of_different_conditions(self, document: Result, baseline: Result, baseline_path: Path | None) -> None:
        if "examples" in document and baseline["package"]["examples_digest"] != document["package"]["examples_digest"]:
            self._reporter.warn(f"{baseline_path} was measured with other examples")
        if baseline["host"] and document["host"]:
            baseline_hardware = describe_hardware(baseline["host"])
            if baseline_hardware != describe_hardware(document["host"]):
                self._reporter.warn(f"{baseline_path} was measured on other hardware: {baseline_hardware}")


def _stop_server(session: EvaluationSession, outcome: _SweepOutcome | None) -> None:
    """Stop the server that `session` started. One that has exited is kept for `logs`.

    If that fails after a sweep, the error is added to `outcome`, so that the rows are still reported.
    """
    try:
        if session.is_started_server_active():
            session.stop_started_server()
    except (Error, KeyboardInterrupt) as error:
        if outcome is None:
            raise
        outcome.error = outcome.error or error


def _save_progress(document: Result, baseline: Result | None, output_directory: Path | None) -> None:
    """Update the comparison in `document`, and write the result files, so that a kill loses at most one row."""
    if baseline:
        document["comparison"] = compare_results(baseline, document)
    if output_directory is None:
        return
    files = render_bench_files(document)
    for name, content in files.items():
        write_atomically(output_directory / name, content)
    if CHART_FILE not in files:
        (output_directory / CHART_FILE).unlink(missing_ok=True)

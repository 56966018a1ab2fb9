"""Qualifies a package: starts its server, runs the checks, restores the host, and saves the evidence."""

import time
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from ttmodel.cards.card_results import get_reference_scores
from ttmodel.errors import Error
from ttmodel.evaluation.check_runner import CheckRunner, NoApplicableChecksError
from ttmodel.evaluation.host_state import HostState, HostStateReader, iter_differences
from ttmodel.evaluation.measurement import evidence
from ttmodel.evaluation.measurement.checks.suite import NOT_REQUIRED, CheckResult
from ttmodel.evaluation.measurement.results import Result
from ttmodel.evaluation.measurement.scores import read_scores
from ttmodel.evaluation.profiles import (
    ProfileSelector,
    check_all_profiles_options,
    get_profile_directory,
    run_for_profiles,
)
from ttmodel.evaluation.reports import QualifyResult
from ttmodel.evaluation.session import EvaluationSession, ServerUnderTest
from ttmodel.packages.targets import StagedTarget, Target, require_package_target
from ttmodel.servers.readiness import create_server_client
from ttmodel.servers.stopper import StopResult
lazy from ttmodel.evaluation.options import QualifyOptions
lazy from ttmodel.evaluation.provenance import ProvenanceCollector
lazy from ttmodel.evaluation.recorder import ResultRecorder
lazy from ttmodel.events import Reporter
lazy from ttmodel.transfer.network import Network


@dataclass(frozen=True)
class _Observations:
    """Everything that one qualification has observed."""

    server: ServerUnderTest
    runner: CheckRunner
    error: Error | KeyboardInterrupt | None
    """What ended the startup or the checks early."""
    log: list[str]
    startup_metrics: dict[str, float]
    stop_result: StopResult | None
    """None if the server was already running."""
    host_before: HostState
    host_after: HostState


class Qualifier:
    """Checks that a package's server responds correctly, and writes the evidence."""

    def __init__(
        self,
        *,
        create_session: Callable[[], EvaluationSession],
        profile_selector: ProfileSelector,
        provenance: ProvenanceCollector,
        host_state_reader: HostStateReader,
        recorder: ResultRecorder,
        network: Network,
        reporter: Reporter,
    ) -> None:
        self._create_session = create_session
        self._profile_selector = profile_selector
        self._provenance = provenance
        self._host_state_reader = host_state_reader
        self._recorder = recorder
        self._network = network
        self._reporter = reporter

    def run(
        self, target: Target | None, options: QualifyOptions, on_result: Callable[[QualifyResult], None] | None = None
    ) -> QualifyResult:
        """Qualify the server of `target`, which is started and stopped if it is not running.

        Once a container has started, the evidence is always written, and a failure is returned and not raised.
        A `KeyboardInterrupt` is raised again after `on_result` has received the result.
        """
        options.check()
        scores = read_scores(options.scores_path) if options.scores_path else None
        evidence.check_output_directory(options.output_directory or _get_default_directory("", ""))
        target = require_package_target(target)
        observations = self._observe(target, options)
        with self._reporter.scope(observations.server.version.id):
            if scores:
                self._warn_of_unusable_scores(observations, scores, options.scores_path)
            report, files = self._create_report(observations, scores)
            manifest_path = self._select_manifest_path(target, observations)
            directory = self._save_evidence(observations.server, report, files, options.output_directory, manifest_path)
        error = observations.error
        result = QualifyResult.from_json(report, directory, error if isinstance(error, Error) else None)
        if on_result:
            on_result(result)
        if isinstance(error, KeyboardInterrupt):
            raise error
        return result

    def run_all_profiles(
        self, target: Target | None, options: QualifyOptions, on_result: Callable[[QualifyResult], None] | None = None
    ) -> list[QualifyResult]:
        """Call `run` for every profile that this host can run, with a subdirectory of the output for each."""
        options.check()
        check_all_profiles_options(profile=options.profile, scores=options.scores_path)
        target, profiles = self._profile_selector.select_profiles(target)

        def run_profile(profile: str) -> QualifyResult:
            output_directory = get_profile_directory(options.output_directory, profile)
            return self.run(target, replace(options, profile=profile, output_directory=output_directory), on_result)

        return run_for_profiles(profiles, run_profile, self._reporter.info)

    def _observe(self, target: Target | None, options: QualifyOptions) -> _Observations:
        host_before = self._host_state_reader.read_state()
        session = self._create_session()
        try:
            server, runner, error = self._run_checks(session, target, options)
            log = self._provenance.read_log(server)
            startup_metrics = self._provenance.read_startup_metrics(server)
        finally:
            stop_result = session.stop_started_server()
        host_after = self._host_state_reader.read_state(session.started_container_id)
        return _Observations(server, runner, error, log, startup_metrics, stop_result, host_before, host_after)

    def _run_checks(
        self, session: EvaluationSession, target: Target | None, options: QualifyOptions
    ) -> tuple[ServerUnderTest, CheckRunner, Error | KeyboardInterrupt | None]:
        """Acquire the server and check it. An error is returned if there is a container to report on."""
        try:
            server = session.acquire_server(target, options.profile, options.name, command="qualify")
        except (Error, KeyboardInterrupt) as error:
            failed_server = session.get_started_server()
            if failed_server is None:
                raise
            return failed_server, CheckRunner(failed_server, self._reporter), error
        runner = CheckRunner(server, self._reporter)
        try:
            with self._reporter.scope(server.version.id):
                runner.run(create_server_client(self._network, server.instance, options.timeout), options.max_tokens)
        except NoApplicableChecksError:
            raise
        except (Error, KeyboardInterrupt) as error:
            return server, runner, error
        return server, runner, None

    def _warn_of_unusable_scores(
        self, observations: _Observations, scores: Mapping[str, Any], scores_path: Path | None
    ) -> None:
        model = observations.runner.model
        if model and scores["model"] not in (None, model):
            self._reporter.warn(f"{scores_path} is for {scores['model']}, but this server has {model}")
        measured_metrics = {(score["task"], score["metric"]) for score in scores["tasks"]}
        for reference in get_reference_scores(observations.server.version.manifest):
            if (reference["task"], reference["metric"]) not in measured_metrics:
                self._reporter.warn(
                    f"The card will not show the published score of the task `{reference['task']}` "
                    f"with the metric `{reference['metric']}`, as it was not measured"
                )

    def _create_report(
        self, observations: _Observations, scores: dict[str, Any] | None
    ) -> tuple[Result, dict[str, bytes]]:
        """Return the report and the evidence files, both redacted."""
        runner = observations.runner
        redact = self._provenance.create_redactor(observations.server)
        checks = [*runner.list_results(observations.error), _check_host_restored(observations)]
        checks = [replace(check, detail=redact(check.detail)) for check in checks]
        required_checks = [check for check in checks if check.outcome != NOT_REQUIRED]
        omitted_checks = [check for check in checks if check.outcome == NOT_REQUIRED]
        if scores:
            scores = scores | {"model": redact(scores["model"])}
        report = self._provenance.create_header("qualify", observations.server) | {
            "model": runner.model,
            "context": runner.context_length,
            "max_tokens": runner.max_tokens,
            "qualified": all(check.outcome == "passed" for check in required_checks),
            "checks": [asdict(check) for check in required_checks],
            "not_required": [{"name": check.name, "reason": check.detail} for check in omitted_checks],
            "boot": observations.startup_metrics,
            "scores": scores,
        }
        host_states = {"before": observations.host_before.to_json(), "after": observations.host_after.to_json()}
        exchanges = map(redact, runner.exchanges)
        return report, evidence.render_evidence_files(report, host_states, exchanges, map(redact, observations.log))

    def _select_manifest_path(self, target: Target | None, observations: _Observations) -> Path | None:
        """Return the manifest of the staged package that keeps the result, if there is one."""
        if not isinstance(target, StagedTarget):
            return None
        # A run that was interrupted or had no server must not replace a previous result.
        if observations.runner.has_started and not isinstance(observations.error, KeyboardInterrupt):
            return target.manifest_path
        self._reporter.warn("The package does not keep this result, because some checks did not run")
        return None

    def _save_evidence(
        self,
        server: ServerUnderTest,
        report: Result,
        files: dict[str, bytes],
        output_directory: Path | None,
        manifest_path: Path | None,
    ) -> Path:
        """Write the evidence, and return its directory. If neither destination has it, a default directory does."""
        if output_directory:
            evidence.write_files(output_directory, files)
        recorded_directory = None
        try:
            if manifest_path:
                recorded_directory = self._recorder.record_result(manifest_path, server.version, report, files)
        finally:
            directory = output_directory or recorded_directory
            if directory is None:
                directory = _get_default_directory(server.version.manifest.name, server.profile.name)
                evidence.write_files(directory, files)
        return directory


def _check_host_restored(observations: _Observations) -> CheckResult:
    stop_result = observations.stop_result
    instance = observations.server.instance
    differences = list(iter_differences(observations.host_before, observations.host_after, instance, stop_result))
    if differences:
        return CheckResult("host-restored", "error", "; ".join(differences))
    if stop_result:
        return CheckResult("host-restored", "passed", "the server was stopped, and the host is as it was")
    return CheckResult("host-restored", "passed", "the server runs as it did before")


def _get_default_directory(package_name: str, profile: str) -> Path:
    timestamp = time.strftime("%Y%m%d-%H%M%S")
    return Path(f"{package_name}-{profile}-evidence-{timestamp}".replace(" ", "-"))

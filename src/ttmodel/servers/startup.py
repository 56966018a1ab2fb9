"""Watches a server's startup until it is ready, has failed, or has timed out."""

import contextvars
import threading
import time
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from ttmodel.engine.client import ContainerEngine
from ttmodel.engine.containers import SIGKILL_EXIT_CODE, Container, get_cpu_seconds
from ttmodel.engine.logs import LogStream
from ttmodel.engine.servers import ServerInstance, ServerRepository
from ttmodel.errors import Error, StartupError, suppress_and_log
from ttmodel.events import LogEvent, Reporter, StepEvent
from ttmodel.launch.startup_log import Diagnosis, StartupLogParser
from ttmodel.manifest.kinds.phases import Phase
from ttmodel.servers.hints import HintFormatter
from ttmodel.servers.readiness import ReadinessChecker
from ttmodel.storage import LocalStorage
from ttmodel.utils.filesystem import compute_tree_size
from ttmodel.utils.formatting import format_duration, format_size

POLL_INTERVAL_SECONDS = 0.03
PROBE_INTERVAL_SECONDS = 1
FAST_PROBE_INTERVAL_SECONDS = 0.1
FAST_PROBE_PERIOD_SECONDS = 5
"""For this long, a health path is probed at the fast interval, so that a quick startup is noticed at once."""
FATAL_LINE_DELAY_SECONDS = 0.3
"""The time that the server gets to print the reason after a fatal line."""
LOG_TAIL_SECONDS = 5
LOG_TAIL_LINES = 2000
FIRST_HEARTBEAT_SECONDS = 10
HEARTBEAT_INTERVAL_SECONDS = 30
MIN_BUSY_CPU_LOAD = 0.05


class StartupTimeoutError(StartupError):
    """The server was not ready in time. It is still running."""


class StartupFailedError(StartupError):
    """The server exited or logged a fatal error. `server` is its container now, or None if that was removed."""

    def __init__(
        self,
        cause: str,
        fix: str,
        evidence: Sequence[str] = (),
        *,
        server: ServerInstance | None = None,
        reason: str = "",
    ) -> None:
        super().__init__(cause, fix, evidence)
        self.server = server
        self.reason = reason


@dataclass(frozen=True)
class WatchOptions:
    """How long to wait for a startup, and what to report meanwhile."""

    timeout: float
    follow: bool = False
    previous_seconds: float | None = None
    """The duration of the previous startup, from which the remaining time is estimated."""
    log_hint: str | None = None
    """Where to find the log, if the caller removes a server whose startup fails."""


class StartupWatcher:
    """Follows a starting server's log and health path, and reports its phases. It changes nothing."""

    def __init__(
        self,
        *,
        engine: ContainerEngine,
        repository: ServerRepository,
        readiness: ReadinessChecker,
        hints: HintFormatter,
        storage: LocalStorage,
        reporter: Reporter,
    ) -> None:
        self._engine = engine
        self._repository = repository
        self._readiness = readiness
        self._hints = hints
        self._storage = storage
        self._reporter = reporter

    def wait_until_ready(self, server: ServerInstance, options: WatchOptions) -> None:
        """Return once `server` passes its readiness probe. Raises `StartupFailedError` or `StartupTimeoutError`."""
        self._reporter.info(f"Waiting for {_describe_probe(server)}")
        cache_directory = server.find_compile_cache_directory(self._storage.layout.root)
        heartbeat = _Heartbeat(self._engine, self._reporter, server, cache_directory)
        prober = _HealthProber(self._readiness, server)
        with closing(_LogFollower(self._engine, self._reporter, server, options)) as follower:
            deadline = time.monotonic() + options.timeout
            self._readiness.probe(server)  # The first request imports the HTTP client, while the server is starting.
            while not self._poll(server, follower, prober, options):
                if time.monotonic() > deadline:
                    raise self._create_timeout_error(server, follower.parser, options, prober.describe_response())
                heartbeat.report_if_due(time.monotonic() - follower.last_line_time)
                follower.wait_for_change(POLL_INTERVAL_SECONDS)
            follower.end_phase("done")

    def _poll(
        self, server: ServerInstance, follower: _LogFollower, prober: _HealthProber, options: WatchOptions
    ) -> bool:
        """Return whether the server is ready, or raise if its startup has failed."""
        has_log_ended = follower.has_ended
        if follower.error:
            raise follower.error
        if prober.is_ready(has_ready_line=follower.parser.is_ready) and self._is_same_run(server):
            return True
        is_fatal_delay_over = follower.measure_fatal_seconds() > FATAL_LINE_DELAY_SECONDS
        if has_log_ended or is_fatal_delay_over:
            if follower.parser.is_fatal or not self._is_same_run(server):
                raise self._create_failure_error(server, follower, options)
            if has_log_ended:
                follower.open_stream()
        return False

    def _is_same_run(self, server: ServerInstance) -> bool:
        current = self._repository.find(server.id)
        if current is None or current.state != "running":
            return False
        return current.container.started == server.container.started

    def _create_failure_error(self, server: ServerInstance, follower: _LogFollower, options: WatchOptions) -> Error:
        diagnosis = follower.diagnose()
        current = self._repository.find(server.id)
        follower.end_phase("fail")
        follower.close()
        if not current:
            return StartupFailedError("The server was stopped while it was starting", "Run the command again.")
        reason = diagnosis.cause or _describe_exit(current.container, has_fatal_line=follower.parser.is_fatal)
        fix = diagnosis.fix
        if current.container.out_of_memory:
            reason = "the kernel killed it for lack of memory"
            fix = "Free some of the host's memory."
        log_hint = options.log_hint or f"To see the full log, run: tt-model logs {self._hints.format_selector(server)}"
        return StartupFailedError(
            f"The server failed to start: {reason}",
            f"{fix} {log_hint}".strip(),
            diagnosis.evidence,
            server=current,
            reason=reason,
        )

    def _create_timeout_error(
        self, server: ServerInstance, parser: StartupLogParser, options: WatchOptions, response: str
    ) -> Error:
        evidence = [response]
        if parser.is_ready:
            progress = "it logged its ready line, but does not respond"
        else:
            progress = f"its phase is: {parser.phase.label}. The wait was for {_describe_probe(server)}"
            diagnosis = parser.diagnose()
            if diagnosis.cause:
                evidence = [f"An error in its log: {diagnosis.cause}", *diagnosis.evidence, response]
        fix = options.log_hint or (
            f"It is still running. Watch it with `tt-model logs -f {self._hints.format_selector(server)}`, "
            f"or stop it with `{self._hints.format_stop_command(server)}`."
        )
        cause = f"The server is not ready after {format_duration(options.timeout)}; {progress}"
        return StartupTimeoutError(cause, fix, evidence)


class _HealthProber:
    """Requests the server's health path, as often as its readiness probe requires."""

    def __init__(self, readiness: ReadinessChecker, server: ServerInstance) -> None:
        self._readiness = readiness
        self._server = server
        self._probe = server.readiness_probe
        self._start_time = time.monotonic()
        self._next_probe_time = self._start_time + (0 if self._probe.health_path else PROBE_INTERVAL_SECONDS)
        self._is_responding = False

    def is_ready(self, *, has_ready_line: bool) -> bool:
        """Return whether the server is ready. Without the ready line, it is probed only when a probe is due."""
        if has_ready_line:
            return self._readiness.is_responding(self._server)
        if time.monotonic() < self._next_probe_time:
            return False
        if self._probe.health_path:
            return self._check_health_path()
        return self._probe.kind.serves_openai and self._has_responded_twice()

    def describe_response(self) -> str:
        """Return a sentence about the server's response to one more probe."""
        status = self._readiness.probe(self._server)
        if status is not None:
            return f"{self._probe.path} responds with HTTP {status}"
        description = f"Nothing responds on port {self._server.container.inner_port} of the container"
        if self._probe.kind.is_custom:
            description += ". The server must listen there on 0.0.0.0; `extensions.port` names another port"
        return description

    def _check_health_path(self) -> bool:
        status = self._readiness.probe(self._server)
        now = time.monotonic()
        is_fast_period = now - self._start_time < FAST_PROBE_PERIOD_SECONDS
        self._next_probe_time = now + (FAST_PROBE_INTERVAL_SECONDS if is_fast_period else PROBE_INTERVAL_SECONDS)
        return self._probe.is_ready_status(status)

    def _has_responded_twice(self) -> bool:
        """A server of the OpenAI API is ready without its ready line once it has responded to two probes in a row."""
        was_responding = self._is_responding
        self._is_responding = self._readiness.is_responding(self._server)
        interval = self._probe.kind.ready_line_lag if self._is_responding else PROBE_INTERVAL_SECONDS
        self._next_probe_time = time.monotonic() + interval
        return was_responding and self._is_responding


class _LogFollower:
    """Feeds the log to a parser in a separate thread, so that an idle log does not block the checks."""

    def __init__(
        self, engine: ContainerEngine, reporter: Reporter, server: ServerInstance, options: WatchOptions
    ) -> None:
        self._engine = engine
        self._reporter = reporter
        self._server = server
        self._options = options
        probe = server.readiness_probe
        self._ready_line = server.redact(probe.ready_line) if probe.ready_line else None
        self.parser = StartupLogParser(probe.kind.phases, self._ready_line)
        self.has_ended = False
        self.error: Exception | None = None
        self.last_line_time = time.monotonic()
        self._changed = threading.Event()
        self._since = server.log_start
        self._fatal_time: float | None = None
        self._phase: Phase | None = None
        self._log: LogStream | None = None
        self._start_phase()
        self.open_stream()

    def open_stream(self) -> None:
        """Start reading. This is repeated if the engine ends the stream of a running container, as on log rotation."""
        if self._log:
            time.sleep(0.1)
        self.has_ended = False
        self._log = LogStream(self._engine, self._server.id, follow=True, since=self._since)
        context = contextvars.copy_context()  # It contains the reporter's scopes.
        threading.Thread(target=self._read_stream, args=(self._log,), daemon=True, context=context).start()

    def wait_for_change(self, timeout: float) -> None:
        """Wait until the ready line is logged, the stream ends, or `timeout` seconds have passed."""
        self._changed.wait(timeout)
        self._changed.clear()

    def measure_fatal_seconds(self) -> float:
        """Return the seconds since a call first saw the current fatal line, or 0 if there is none."""
        if not self.parser.is_fatal:
            self._fatal_time = None
            return 0
        if self._fatal_time is None:
            self._fatal_time = time.monotonic()
        return time.monotonic() - self._fatal_time

    def diagnose(self) -> Diagnosis:
        """Return the cause of the failure.

        The engine does not keep stdout and stderr in order, so a fatal error can seem to be followed by progress. If
        no cause was found, the last seconds of the log are therefore parsed again, without the phases.
        """
        diagnosis = self.parser.diagnose()
        if diagnosis.cause:
            return diagnosis
        tail_parser = StartupLogParser((), self._ready_line)
        since = max(self._server.log_start, time.time() - LOG_TAIL_SECONDS)
        with (
            suppress_and_log(Error),
            closing(LogStream(self._engine, self._server.id, follow=False, since=since, tail=LOG_TAIL_LINES)) as log,
        ):
            for line in log:
                tail_parser.feed(self._server.redact(line))
        tail_diagnosis = tail_parser.diagnose()
        return tail_diagnosis if tail_diagnosis.cause else diagnosis

    def end_phase(self, state: Literal["done", "fail"]) -> None:
        """Report the end of the current phase."""
        phase = self._phase
        self._phase = None
        if phase and not self._options.follow:
            self._reporter.emit(StepEvent(phase.key, state, phase.label))

    def close(self) -> None:
        """Stop reading the log and reporting phases."""
        self._phase = None
        if self._log:
            self._log.close()

    def _read_stream(self, log: LogStream) -> None:
        try:
            for line in log:
                self.last_line_time = time.monotonic()
                if not self.parser.is_ready:
                    self._process_line(self._server.redact(line))
        except Exception as error:
            self.error = error
        self._since = time.time() - 0.1
        self.has_ended = True
        self._changed.set()

    def _process_line(self, line: str) -> None:
        if self._options.follow:
            self._reporter.emit(LogEvent(line, is_requested=True))
        for segment in line.split("\r"):
            self.parser.feed(segment)
        if self._phase and self.parser.phase is not self._phase:
            self.end_phase("done")
            self._start_phase()
        if self.parser.is_ready:
            self._changed.set()

    def _start_phase(self) -> None:
        phase = self.parser.phase
        self._phase = phase
        if self._options.follow:
            return
        elapsed_seconds = time.time() - self._server.container.started
        remaining_seconds = (self._options.previous_seconds or 0) - elapsed_seconds
        detail = f"about {format_duration(remaining_seconds)} left" if remaining_seconds > 5 else ""
        self._reporter.emit(StepEvent(phase.key, "start", phase.label, detail))


@dataclass(frozen=True)
class _ActivitySample:
    monotonic_time: float
    cpu_seconds: float | None
    cache_bytes: int


class _Heartbeat:
    """While the log is idle, reports whether the server is still working or may have stalled."""

    def __init__(
        self, engine: ContainerEngine, reporter: Reporter, server: ServerInstance, cache_directory: Path | None
    ) -> None:
        self._engine = engine
        self._reporter = reporter
        self._server = server
        self._cache_directory = cache_directory
        self._sample: _ActivitySample | None = None
        self._next_report_seconds: float = FIRST_HEARTBEAT_SECONDS

    def report_if_due(self, idle_seconds: float) -> None:
        """Sample or report the server's activity, depending on the `idle_seconds` since its last log line."""
        if idle_seconds < FIRST_HEARTBEAT_SECONDS / 2:
            self._sample = None
            self._next_report_seconds = FIRST_HEARTBEAT_SECONDS
        elif not self._sample:
            self._sample = self._measure_activity()
        elif idle_seconds >= self._next_report_seconds:
            previous_sample = self._sample
            self._sample = self._measure_activity()
            self._report_activity(_describe_activity(previous_sample, self._sample), idle_seconds)
            self._next_report_seconds = idle_seconds + HEARTBEAT_INTERVAL_SECONDS

    def _report_activity(self, activity: str, idle_seconds: float) -> None:
        prefix = f"No output for {format_duration(idle_seconds)}"
        suffix = f"Waiting for {_describe_probe(self._server)}"
        if activity:
            self._reporter.info(f"{prefix}; still working: {activity}. {suffix}")
        else:
            self._reporter.warn(f"{prefix}; no CPU use and no cache growth: it may have stalled. {suffix}")

    def _measure_activity(self) -> _ActivitySample:
        cpu_seconds = get_cpu_seconds(self._engine, self._server.id)
        sample_time = time.monotonic()
        cache_bytes = compute_tree_size(self._cache_directory) if self._cache_directory else 0
        return _ActivitySample(sample_time, cpu_seconds, cache_bytes)


def _describe_activity(previous: _ActivitySample, current: _ActivitySample) -> str:
    descriptions = []
    if current.cpu_seconds and previous.cpu_seconds:
        cpu_load = (current.cpu_seconds - previous.cpu_seconds) / (current.monotonic_time - previous.monotonic_time)
        if cpu_load >= MIN_BUSY_CPU_LOAD:
            descriptions.append(f"CPU at {cpu_load:.0%}")
    if current.cache_bytes > previous.cache_bytes:
        descriptions.append(f"cache grew by {format_size(current.cache_bytes - previous.cache_bytes)}")
    return ", ".join(descriptions)


def _describe_probe(server: ServerInstance) -> str:
    return server.redact(server.readiness_probe.description)


def _describe_exit(container: Container, *, has_fatal_line: bool) -> str:
    if has_fatal_line:
        return "vLLM's engine did not start"
    if container.state == "running":
        return "it exited, and the engine started it again"
    suffix = " (killed)" if container.exit_code == SIGKILL_EXIT_CODE else ""
    return f"it exited with code {container.exit_code}{suffix}"

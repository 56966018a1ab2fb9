"""Parses a startup log line by line, in constant memory, to find the phase, readiness and the cause of a failure."""

import re
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

from ttmodel.manifest.kinds.phases import PROCESS, Phase

RESET_FIX = "When nobody else is using the boards, reset them with `tt-smi -r`. Then serve again."


@dataclass(frozen=True)
class FailurePattern:
    """A log line that explains a failed startup."""

    pattern: str
    cause: str
    fix: str
    as_warning: bool = False
    """Whether it also counts at the WARNING level, where servers usually log errors that they recover from."""
    fatal: bool = False
    """Whether the server never becomes ready after it, although its container may keep running.

    Few lines prove that. tt-metal logs each error as critical before it throws it, and some models then recover.
    """


FAILURE_PATTERNS = (
    FailurePattern(
        "Waiting for lock 'CHIP_IN_USE|Sysmem mapped at unexpected NOC address|stale process holding",
        "another process holds a chip",
        "Run `tt-model doctor` to find that process. Stop it, or choose other chips with --device-id.",
        as_warning=True,
        fatal=True,
    ),
    FailurePattern(
        "CUSTOM cluster type",
        "the chips do not form a known cluster",
        "Give the profile whole boards, or name a descriptor with --env TT_MESH_GRAPH_DESC_PATH=...",
    ),
    FailurePattern(
        r"Worker \d+ device init failed|Try resetting the board",
        "a device did not initialize",
        RESET_FIX,
        as_warning=True,
        fatal=True,
    ),
    FailurePattern(
        "Insufficient space in /dev/shm|unable to (allocate|write to).{0,30}(shared memory|</torch_)",
        "the container has too little shared memory",
        "Raise `extensions.shm_size` in the package. On a host with accelerators, enlarge the host's /dev/shm.",
    ),
    FailurePattern(
        r"Out of [Mm]emory\b|OutOfMemoryError|\bMemoryError\b|(CUDA|HPU) out of memory|std::bad_alloc",
        "it ran out of memory",
        "Choose a larger profile, or add `-- --max-model-len N --max-num-seqs N` to lower the limits.",
    ),
    FailurePattern(
        "unrecognized arguments|error: argument|[Nn]o such option",
        "the server rejected a flag",
        "tt-model passes unknown flags to the server. Check their spelling, and see `tt-model serve --help`.",
    ),
    FailurePattern(
        "LocalEntryNotFoundError|OfflineModeIsEnabled|IncompleteSnapshotError|couldn't find them in the cached files",
        "it needs files that are not in the weights cache",
        "If the package uses a repository that it does not declare, add --online. Otherwise, run `tt-model verify`.",
    ),
    FailurePattern(
        "GatedRepoError",
        "it downloads from a gated repository",
        "Accept that repository's license, run `tt-model login`, and serve with --online --with-token.",
    ),
    FailurePattern(
        "error: invalid argument: |error while handling (argument|environment variable)",
        "llama.cpp rejected a flag",
        "It takes neither vLLM's flags nor the form --flag=value. Check the flags against `llama-server --help`.",
    ),
    FailurePattern(
        "unknown model architecture|unknown pre-tokenizer type",
        "this build of llama.cpp does not know the model",
        "Use an image with a newer llama.cpp.",
    ),
    FailurePattern(
        r"failed to allocate (\w+ )?(buffer|compute \w+ buffers)|unable to allocate \w+ buffer",
        "it ran out of memory",
        "Choose a smaller quantisation, or add `-- --ctx-size N` to lower the context.",
    ),
    FailurePattern(
        "error loading model: |exiting due to model loading error",
        "llama.cpp could not load the model",
        "Check the file with `tt-model verify`. If it is intact, use an image with a newer llama.cpp.",
    ),
    FailurePattern(
        "Address already in use|couldn't bind HTTP server socket",
        "a port inside the container is already in use",
        "Check the server's flags for a second port, or serve with another --port.",
    ),
)

_COMPILED_FAILURE_PATTERNS = [(re.compile(failure.pattern), failure) for failure in FAILURE_PATTERNS]
_COLOR_PATTERN = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_PREFIX_PATTERN = re.compile(r"^(\([\w -]+ pid=\d+\) )*((ERROR|CRITICAL) [\d: -]+\[[^\]]*\] )?(\[rank\d+\]: )?")
_EXCEPTION_PATTERN = re.compile(r"([\w.]+\.)?\w*(Error|Exception)(: |$)")
_NATIVE_ERROR_PATTERN = re.compile("TT_(FATAL|THROW)|terminate called|Segmentation fault|Illegal instruction|Bus error")
_WRAPPER_ERROR_PATTERN = re.compile(
    "See root cause above|See stack trace for root cause|Engine core initialization failed"
)
_ENGINE_FAILED_PATTERN = re.compile(
    "EngineCore failed to start|Engine core initialization failed|exiting due to model loading error"
)
_LEVEL_PATTERN = re.compile(
    r"\b((?P<info>info|debug)|(?P<warning>\w*warn(ing)?)|\w*error|critical|fatal)\b", re.IGNORECASE
)


@dataclass(frozen=True)
class Diagnosis:
    """The probable cause of a failed startup. `cause` and `fix` are empty if they are unknown."""

    cause: str
    fix: str
    evidence: tuple[str, ...]


class StartupLogParser:
    """Tracks the state of one startup from its log."""

    def __init__(self, phases: Sequence[Phase], ready_line: str | None) -> None:
        self.phase = PROCESS
        self.is_ready = False
        self.is_fatal = False
        self._pending_phases = list(phases)
        self._ready_line = ready_line
        self._failure: FailurePattern | None = None
        self._failure_message = ""
        self._has_exception = False
        self._has_continued = False
        self._is_in_traceback = False
        self._errors: list[str] = []
        self._previous_errors: list[str] = []
        self._last_lines: deque[str] = deque(maxlen=8)

    def feed(self, line: str) -> None:
        """Update `phase`, `is_ready` and `is_fatal` from the next `line` of the log."""
        line = _COLOR_PATTERN.sub("", line).rstrip()
        if not line or self.is_ready:
            return
        self._last_lines.append(line[:400])
        message = _PREFIX_PATTERN.sub("", line, count=1)
        frame_prefix = "  " if self._is_in_traceback else '  File "'
        self._is_in_traceback = message.startswith(frame_prefix)
        if self._is_in_traceback:
            return  # A traceback quotes source code, which can match any pattern.
        if self._ready_line and self._ready_line in line:
            self.is_ready = True
            self.is_fatal = False
            return
        is_error = self._process_message(message[:2000])
        if not is_error and not self.is_fatal:
            self._advance_phase(line)

    def diagnose(self) -> Diagnosis:
        """Return the root cause of a failure, which is the first error after which the startup made no progress."""
        if self._failure:
            evidence = dict.fromkeys((self._failure_message, *self._errors[:2]))
            return Diagnosis(self._failure.cause, self._failure.fix, tuple(evidence))
        if self._errors:
            return Diagnosis(self._errors[0], "", tuple(self._errors[1:]))
        # The engine may reorder stdout and stderr, so progress that follows an error may have happened before it.
        evidence = dict.fromkeys((*self._previous_errors[:2], *self._last_lines))
        return Diagnosis("", "", tuple(evidence))

    def _process_message(self, message: str) -> bool:
        """Record `message` if it is an error or matches a failure pattern, and return whether it does."""
        is_exception = bool(_EXCEPTION_PATTERN.match(message))
        level = None if is_exception else _LEVEL_PATTERN.search(message, 0, 64)
        if level and level["info"]:
            self._has_continued = True
            return False
        is_warning = bool(level and level["warning"])
        is_error = not is_warning and (is_exception or bool(_NATIVE_ERROR_PATTERN.search(message)))
        if is_error and not _WRAPPER_ERROR_PATTERN.search(message):
            self._record_error(message[:600], is_exception=is_exception)
        if not is_warning and _ENGINE_FAILED_PATTERN.search(message):
            self.is_fatal = True
        is_known_failure = self._match_failure(message, is_warning=is_warning)
        return is_known_failure or is_error

    def _record_error(self, message: str, *, is_exception: bool) -> None:
        if is_exception:
            # If the startup continued after errors that were only logged, it has handled them.
            if self._has_continued and not self._has_exception:
                self._reset_errors()
            self._has_exception = True
        else:
            self._has_continued = False
        if message not in self._errors and len(self._errors) < 4:
            self._errors.append(message)

    def _match_failure(self, message: str, *, is_warning: bool) -> bool:
        """Return whether `message` matches a failure pattern. The first match is kept, unless a fatal one follows."""
        for pattern, failure in _COMPILED_FAILURE_PATTERNS:
            if is_warning and not failure.as_warning:
                continue
            if not pattern.search(message):
                continue
            if not self._failure or (failure.fatal and not self._failure.fatal):
                self._failure = failure
                self._failure_message = message[:600]
            if failure.fatal:
                self.is_fatal = True
            self._has_continued = False
            return True
        return False

    def _reset_errors(self) -> None:
        """Treat the errors so far as handled, except a fatal one. They remain available as evidence."""
        if self._errors:
            self._previous_errors = self._errors
        self._errors = []
        self._has_exception = False
        if self._failure and not self._failure.fatal:
            self._failure = None

    def _advance_phase(self, line: str) -> None:
        """Enter the phase that `line` begins, if any.

        Each phase occurs once, in any order. On the CPU, for example, vLLM warms up before it sizes the KV cache.
        """
        for phase in self._pending_phases:
            if phase.start_pattern.search(line):
                self._pending_phases.remove(phase)
                self.phase = phase
                self._reset_errors()
                return

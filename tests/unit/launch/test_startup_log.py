import pytest

from ttmodel.launch.startup_log import StartupLogParser
from ttmodel.manifest.kinds.phases import VLLM_PHASES

READY_LINE = "INFO:     Application startup complete."
HEALTHY_LINES = [
    "(APIServer pid=1) WARNING 01-02 03:04:05 [a.py:1] This can cause errors like `OSError: [Errno 24] Too many files`",
    "(EngineCore pid=9) INFO 01-02 03:04:05 [a.py:1] Initializing a V1 LLM engine with num_gpu_blocks_override=None",
    "set_mempolicy: Operation not permitted",
    "Loading safetensors checkpoint shards:   0% Completed",
    "(Worker pid=12) WARNING 01-02 03:04:05 [a.py:1] Failed to fuse, falling back. Exception: Out of memory in L1",
    "(Worker pid=12) INFO 01-02 03:04:05 [a.py:1] If you see CUDA out of memory, lower the batch size",
    "(Worker pid=12) INFO 01-02 03:04:05 [a.py:1] Warming up model for the compilation...",
    "(EngineCore pid=9) INFO 01-02 03:04:05 [a.py:1] Some processes are hanging or compiling",
    "(EngineCore pid=9) INFO 01-02 03:04:05 [a.py:1] CPU KV cache size: 4,096 tokens",
    "(APIServer pid=1) INFO 01-02 03:04:05 [a.py:1] Starting vLLM server on http://0.0.0.0:1",
]
WRAPPER_TRACEBACK = [
    "Traceback (most recent call last):",
    *['  File "a.py", line 1, in run', "    raise MemoryError('Application startup complete')"] * 200,
    "RuntimeError: Engine core initialization failed. See root cause above.",
]


def parse_lines(*lines):
    parser = StartupLogParser(VLLM_PHASES, "Application startup complete")
    for line in lines:
        parser.feed(line)
    return parser


def test_healthy_startup_passes_through_all_phases_without_a_fatal_error():
    phases = [parse_lines(*HEALTHY_LINES[:count]).phase.key for count in range(len(HEALTHY_LINES) + 1)]
    assert list(dict.fromkeys(phases)) == ["process", "engine", "load", "warm-up", "kv", "api"]
    assert not parse_lines(*HEALTHY_LINES).is_ready
    assert not parse_lines(*HEALTHY_LINES).is_fatal
    assert parse_lines(*HEALTHY_LINES, READY_LINE).is_ready


def test_root_cause_takes_precedence_over_later_tracebacks():
    prefix = "\x1b[36m(EngineCore pid=9)\x1b[0m ERROR 01-02 03:04:05 [core.py:1] "
    handled_error = "ImportError: an optional kernel is absent"
    crash = [f"{prefix}EngineCore failed to start.", f"{prefix}ValueError: the pool is too small"]
    parser = parse_lines(handled_error, *HEALTHY_LINES[:4], *crash, *WRAPPER_TRACEBACK, "AttributeError: at shutdown")
    assert parser.is_fatal
    assert not parser.is_ready
    assert parser.diagnose().cause == "ValueError: the pool is too small"


def test_a_ready_line_may_be_indented():
    assert parse_lines("{", f"  {READY_LINE}").is_ready


def test_without_an_error_the_last_lines_are_the_evidence():
    diagnosis = parse_lines(*map(str, range(100))).diagnose()
    assert not diagnosis.cause
    assert diagnosis.evidence[-2:] == ("98", "99")


@pytest.mark.parametrize(
    ("line", "fix"),
    [
        ("2026-01-02 03:04:05.678 | warning  | UMD | Waiting for lock 'CHIP_IN_USE_0_PCIe'", "doctor"),
        ("RuntimeError: Worker 0 device init failed", "tt-smi -r"),
        ("TT_FATAL: Out of Memory: Not enough space to allocate 1 B", "--max-model-len"),
        ("torch.OutOfMemoryError: CUDA out of memory.", "--max-model-len"),
        ("RuntimeError: Insufficient space in /dev/shm for shared-memory allocation", "shm_size"),
        ("vllm: error: unrecognized arguments: --info", "spelling"),
        ("huggingface_hub.errors.LocalEntryNotFoundError: Cannot find a snapshot", "--online"),
    ],
)
def test_a_fatal_line_is_quoted_with_its_fix(line, fix):
    parser = parse_lines(*HEALTHY_LINES[:2], "EngineCore failed to start.", line, *WRAPPER_TRACEBACK)
    assert fix in parser.diagnose().fix
    assert line in parser.diagnose().evidence


def test_logged_tt_metal_error_is_nonfatal_and_only_a_fallback_diagnosis():
    logged_error = (
        "2026-01-02 03:04:05.678 | critical | Always | TT_FATAL: Out of Memory: Not enough space (assert.hpp:104)"
    )
    recovered_lines = (*HEALTHY_LINES[:4], logged_error, "INFO Layer 1 is ready")
    assert not parse_lines(*recovered_lines).is_fatal
    assert not parse_lines(logged_error.replace("Out of Memory", "CUSTOM cluster type")).is_fatal
    assert parse_lines(*recovered_lines, *WRAPPER_TRACEBACK).is_fatal
    assert parse_lines(*recovered_lines, *WRAPPER_TRACEBACK).diagnose().cause == "it ran out of memory"
    assert parse_lines(*recovered_lines, "ValueError: bad", *WRAPPER_TRACEBACK).diagnose().cause == "ValueError: bad"
    raised = ("RuntimeError: TT_FATAL @ bank_manager.cpp:1", "Out of Memory: Not enough space")
    assert (
        parse_lines(*recovered_lines, *raised, "INFO Exiting", "OSError: at exit").diagnose().cause
        == "it ran out of memory"
    )
    assert (
        parse_lines(*recovered_lines, "Waiting for lock 'CHIP_IN_USE_0_PCIe'").diagnose().cause
        == "another process holds a chip"
    )


def test_error_followed_by_progress_is_still_in_the_evidence():
    diagnosis = parse_lines("RuntimeError: stale kernel", *HEALTHY_LINES[:4], *map(str, range(20))).diagnose()
    assert not diagnosis.cause
    assert diagnosis.evidence[0] == "RuntimeError: stale kernel"

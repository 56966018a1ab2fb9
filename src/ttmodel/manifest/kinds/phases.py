"""The phases of a server's startup, and the log lines with which each phase begins."""

import re
from dataclasses import dataclass


@dataclass(frozen=True)
class Phase:
    """A startup phase, which begins with a log line that matches `start_pattern`."""

    key: str
    label: str
    start_pattern: re.Pattern[str]


def _make_phase(key: str, label: str, *patterns: str) -> Phase:
    return Phase(key, label, re.compile("|".join(patterns)))


PROCESS = _make_phase("process", "Start the process", "(?!)")
VLLM = _make_phase(
    "engine",
    "Start vLLM",
    "Platform plugin tt is activated",
    r"Available plugins for group vllm\.platform_plugins",
    "Initializing a V1 LLM engine",
)
DEVICE = _make_phase(
    "device",
    "Open the devices",
    "Opening user mode device driver",
    "Attempting to open mesh device",
    "Starting devices in cluster",
)
WEIGHTS = _make_phase(
    "load",
    "Load the weights",
    "Checkpoint directory:",
    "Loading (checkpoint shards|safetensors|weights)",
    r"Fetching \d+ files",
    "Starting to load model",
)
KV_CACHE = _make_phase("kv", "Allocate the KV cache", "KV cache size", "Allocating TT kv caches", r"num_gpu_blocks\b")
WARM_UP = _make_phase(
    "warm-up",
    "Compile and warm up",
    "Warming up (prefill|decode|model)",
    "Starting decode warmup",
    "Done Compiling Model",
    "Capturing .{0,40}(trace|CUDA graph)",
)
API = _make_phase(
    "api",
    "Start the API server",
    "Starting vLLM (API )?server",
    "Warming up chat template",
    "Uvicorn running on",
    "Started server process",
)

VLLM_PHASES = (VLLM, DEVICE, WEIGHTS, KV_CACHE, WARM_UP, API)
LLAMA_PHASES = (
    _make_phase(WEIGHTS.key, WEIGHTS.label, ": loading model", "llama_model_loader: loaded meta data"),
    _make_phase(KV_CACHE.key, KV_CACHE.label, "constructing llama_context", "llama_kv_cache"),
    _make_phase(WARM_UP.key, "Warm up", "warming up the model"),
)
# Other servers start their API first, and load the model during its startup.
PLAIN_PHASES = (DEVICE, WEIGHTS, WARM_UP)

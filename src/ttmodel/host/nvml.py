"""Queries NVIDIA's management library, which reports each GPU's memory and the compute processes of all users."""

from dataclasses import dataclass
from typing import Any

lazy import pynvml  # type: ignore[import-untyped]

from ttmodel.errors import suppress_and_log


@dataclass(frozen=True)
class GpuStatus:
    """What NVML reports about one GPU."""

    index: int
    """The index that nvidia-smi shows."""
    memory_bytes: int | None
    pids: frozenset[int] | None
    """The processes that have a compute context on the GPU, or None if NVML cannot list them."""


def query_gpus() -> dict[str, GpuStatus]:
    """Return the status of each GPU by its UUID. A GPU that NVML cannot query is omitted, as are all without NVML."""
    statuses = {}
    with suppress_and_log(pynvml.NVMLError, pynvml.NVMLLibraryMismatchError):
        pynvml.nvmlInit()
        try:
            for index in range(pynvml.nvmlDeviceGetCount()):
                with suppress_and_log(pynvml.NVMLError):
                    handle = pynvml.nvmlDeviceGetHandleByIndex(index)
                    uuid = pynvml.nvmlDeviceGetUUID(handle)
                    statuses[uuid] = GpuStatus(index, _query_memory(handle), _query_pids(handle))
        finally:
            pynvml.nvmlShutdown()
    return statuses


def _query_memory(handle: Any) -> int | None:
    """Return the total memory in bytes. NVML does not report it for a GPU that shares the host's memory."""
    with suppress_and_log(pynvml.NVMLError):
        return int(pynvml.nvmlDeviceGetMemoryInfo(handle).total)
    return None


def _query_pids(handle: Any) -> frozenset[int] | None:
    with suppress_and_log(pynvml.NVMLError, pynvml.NVMLLibraryMismatchError):
        return frozenset(process.pid for process in pynvml.nvmlDeviceGetComputeRunningProcesses(handle))
    return None

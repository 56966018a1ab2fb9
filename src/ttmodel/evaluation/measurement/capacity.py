"""Reads the capacity of the KV cache from a server's startup log."""

import re
from collections.abc import Iterable

# vLLM logs its two figures on one line or on two, depending on the release. llama.cpp logs `n_ctx` for all its slots.
_TOKENS = re.compile(r"(?:KV cache size: (?=[\d,]+ tokens)|llama_context: +n_ctx += )(\d[\d,]{0,14})(?![\d,])")
_REQUESTS = re.compile(r"Maximum concurrency for [\d,]+ tokens per request: (\d{1,9}(?:\.\d+)?)x")


def parse_kv_capacity(log: Iterable[str]) -> dict[str, float]:
    """Return the `kv_tokens` and `kv_requests` that `log` reports. Of several engines, the first one counts."""
    capacity: dict[str, float] = {}
    for line in log:
        tokens = _TOKENS.search(line)
        if tokens:
            capacity.setdefault("kv_tokens", int(tokens[1].replace(",", "")))
        requests = _REQUESTS.search(line)
        if requests:
            capacity.setdefault("kv_requests", float(requests[1]))
    return capacity

"""The overhead of the gateway, against direct requests to the same server."""

import asyncio
import re
import time
from pathlib import Path
from statistics import median

import aiohttp

from benchmarks.measure import (
    MB,
    ResultRow,
    compute_median_difference,
    compute_median_ratio,
    format_medians,
    run_interleaved,
)

SEQUENTIAL_REQUEST_COUNT = 50
STREAM_COUNT = 256
TOKENS_PER_STREAM = 250


def measure_gateway(direct_url, gateway_url, model, gateway_pid, rounds):
    """Yield the added latency, the lost throughput and the peak memory of the gateway.

    Both URLs must accept `model` without a key, and the server must send 50 tokens/s, as timed_server.py can.
    The peak covers the lifetime of `gateway_pid`, so that process must not have handled large bodies before.
    """

    def compare_urls(measure):
        return run_interleaved(
            rounds, lambda: asyncio.run(measure(gateway_url, model)), lambda: asyncio.run(measure(direct_url, model))
        )

    times = compare_urls(_measure_ttft_ms)
    case = "Gateway: time added to the first token, at the median"
    yield ResultRow(case, format_medians(times, "{:.2f} ms"), compute_median_difference(times), 2, " ms")

    rates = compare_urls(_measure_tokens_per_second)
    load = f"{STREAM_COUNT} streams of 50 tokens/s"
    lost_percent = 100 * (1 - compute_median_ratio(rates))
    case = f"Gateway: throughput lost with {load}"
    yield ResultRow(case, format_medians(rates, "{:.0f} tokens/s"), lost_percent, 5, "%")

    status = Path(f"/proc/{gateway_pid}/status").read_text()
    peak_bytes = int(re.search(r"VmHWM:\s*(\d+) kB", status)[1]) * 1024
    yield ResultRow(f"Gateway: memory with {load}", "the peak resident size", peak_bytes / MB, 100, " MB")


async def _measure_ttft_ms(url, model):
    async with aiohttp.ClientSession() as session:
        await _stream_completion(session, url, model, 1)  # This opens the connections.
        times = [await _stream_completion(session, url, model, 1) for _ in range(SEQUENTIAL_REQUEST_COUNT)]
        return 1000 * median(times)


async def _measure_tokens_per_second(url, model):
    """Return the total rate. The time includes opening the connections, which all streams do concurrently."""
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        start_time = time.perf_counter()
        await asyncio.gather(*(_stream_completion(session, url, model, TOKENS_PER_STREAM) for _ in range(STREAM_COUNT)))
        return STREAM_COUNT * TOKENS_PER_STREAM / (time.perf_counter() - start_time)


async def _stream_completion(session, url, model, token_count):
    """Read a whole completion, and return the seconds to its first token."""
    request = {"model": model, "prompt": "word " * 128, "max_tokens": token_count, "stream": True, "ignore_eos": True}
    start_time = time.perf_counter()
    async with session.post(f"{url.rstrip('/').removesuffix('/v1')}/v1/completions", json=request) as response:
        chunks = [await response.content.readany()]
        seconds = time.perf_counter() - start_time
        chunks += [chunk async for chunk in response.content.iter_any()]
    events = b"".join(chunks)
    assert response.status == 200 and events.count(b"data:") > token_count and b"[DONE]" in events, events[-300:]
    return seconds

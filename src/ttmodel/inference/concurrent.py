"""Sends many requests concurrently, and times their replies.

This uses aiohttp, whose parser is compiled, because one core must read hundreds of streams without falling behind.
"""

import asyncio
import signal
import threading
from collections.abc import Callable, Coroutine, Sequence
from time import perf_counter
from typing import Any

import aiohttp

from ttmodel.errors import suppress_and_log
from ttmodel.inference.client import CONNECT_TIMEOUT_SECONDS, InferenceClient, InferenceRequest
from ttmodel.inference.replies import Reply
from ttmodel.transfer.network import log_request


def send_concurrently(
    client: InferenceClient,
    calls: Sequence[InferenceRequest],
    users: int = 1,
    on_reply: Callable[[], None] = lambda: None,
) -> list[Reply]:
    """Send `calls` from `users` concurrent users, and return the replies in the same order.

    Each user sends its next request when its previous one has ended. A failure is stored in its reply.
    """
    replies = [Reply(events=[] if client.on_exchange else None) for _ in calls]
    _run_interruptibly(_send_calls(client, calls, replies, min(users, len(calls)), on_reply))
    return replies


async def _send_calls(
    client: InferenceClient,
    calls: Sequence[InferenceRequest],
    replies: Sequence[Reply],
    users: int,
    on_reply: Callable[[], None],
) -> None:
    pending_calls = zip(calls, replies, strict=True)

    async def run_user() -> None:
        for call, reply in pending_calls:
            await _send_call(client, session, call, reply)
            log_request(call.method, client.base_url + call.path, reply.status or "failed")
            if client.on_exchange:
                client.on_exchange(call, reply)
            on_reply()

    # llama.cpp closes the connection after a stream without announcing it, so a request that reused it would fail.
    force_close = any(call.streamed for call in calls)
    ssl_context = client.network.get_ssl_context(client.base_url.partition(":")[0])
    tracing = aiohttp.TraceConfig()
    tracing.on_request_chunk_sent.append(_start_clock)
    proxy = client.network.find_proxy(client.base_url) if client.use_proxy else None
    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, ssl=ssl_context, force_close=force_close),
        timeout=aiohttp.ClientTimeout(sock_connect=CONNECT_TIMEOUT_SECONDS, sock_read=client.timeout),
        headers=client.headers,
        proxy=proxy.url if proxy else None,
        trace_configs=[tracing],
    ) as session:
        await asyncio.gather(*(run_user() for _ in range(users)))


async def _send_call(
    client: InferenceClient, session: aiohttp.ClientSession, call: InferenceRequest, reply: Reply
) -> None:
    try:
        async with session.request(
            call.method, client.base_url + call.path, data=call.body, allow_redirects=False, trace_request_ctx=reply
        ) as response:
            reply.start(response.status, response.content_type, call.streamed)
            async for data in response.content.iter_any():
                if not reply.receive(data, perf_counter()):
                    return
            reply.finish(perf_counter())
    except aiohttp.ClientConnectorError as error:
        reply.fail(client.describe_failure(error.os_error, timed_out=False, connected=False))
    except (TimeoutError, aiohttp.ClientError, OSError, ValueError) as error:
        reply.fail(client.describe_failure(error, isinstance(error, aiohttp.SocketTimeoutError), connected=True))


async def _start_clock(session: object, trace: Any, chunk: object) -> None:
    """Start timing when the request is written. Until then it waits for other users, and not for the server."""
    reply: Reply = trace.trace_request_ctx
    if not reply.send_time:
        reply.send_time = perf_counter()


def _run_interruptibly(coroutine: Coroutine[Any, Any, None]) -> None:
    """Run `coroutine`. An interrupt cancels it and is raised afterwards, so that no task is left unfinished."""
    signals = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    interrupt_signals = [
        signal_number for signal_number in signals if signal.getsignal(signal_number) is signal.default_int_handler
    ]
    interrupted = threading.Event()

    async def run_task() -> None:
        task = asyncio.ensure_future(coroutine)
        loop = asyncio.get_running_loop()

        def handle_interrupt(*_: object) -> None:
            interrupted.set()
            with suppress_and_log(RuntimeError):  # The loop has just closed.
                loop.call_soon_threadsafe(task.cancel)

        for signal_number in interrupt_signals:
            signal.signal(signal_number, handle_interrupt)
        with suppress_and_log(asyncio.CancelledError):
            await task

    try:
        asyncio.run(run_task())
    finally:
        for signal_number in interrupt_signals:
            signal.signal(signal_number, signal.default_int_handler)
    if interrupted.is_set():
        raise KeyboardInterrupt

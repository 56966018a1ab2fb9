"""Limits the time of a request whose result a command can do without."""

import threading
from collections.abc import Callable
from contextlib import closing
lazy from concurrent.futures import wait

from ttmodel.errors import RemoteUnavailableError, suppress_and_log
lazy from ttmodel.remotes.access import RemoteAccess
lazy from ttmodel.transfer.retry import RetryableError
lazy from ttmodel.utils.concurrency import PriorityThreadPool

LOOKUP_TIMEOUT_SECONDS = 2


def call_with_timeout[Result](
    remotes: RemoteAccess,
    remote_name: str,
    request: Callable[[RemoteAccess], Result],
    timeout: float = LOOKUP_TIMEOUT_SECONDS,
) -> Result:
    """Return the result of `request`, or raise `RemoteUnavailableError` after `timeout` seconds or a network failure.

    `request` receives an access that retries nothing and emits no event. It runs in a thread, because no socket
    timeout limits the lookup of a host name.
    """
    no_retry_remotes = remotes.copy_without_retries()
    results: list[Result] = []
    with (
        closing(PriorityThreadPool(1, threading.Event())) as pool,
        suppress_and_log(RetryableError, RemoteUnavailableError),
    ):
        future = pool.submit(lambda: results.append(request(no_retry_remotes)))
        if wait([future], timeout).done:
            future.result()
            return results[0]
    raise RemoteUnavailableError(f"{remote_name} does not respond", "Check the network, HTTPS_PROXY and HF_ENDPOINT.")

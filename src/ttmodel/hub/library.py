"""Makes huggingface_hub send its requests through an `HttpClient`."""

from functools import partial

import httpx2
from huggingface_hub import logging, set_client_factory
from huggingface_hub.utils import disable_progress_bars  # type: ignore[attr-defined]

from ttmodel.transfer.http import HttpClient


def configure_hub_library(http: HttpClient) -> None:
    """Route the library's requests through `http`, and disable its logging and its progress bars."""
    logging.set_verbosity_error()  # type: ignore[no-untyped-call]
    disable_progress_bars()
    timeout = http.get_timeout(writing=True)
    set_client_factory(lambda: httpx2.Client(transport=_Transport(http), timeout=timeout, follow_redirects=True))


class _Transport(httpx2.BaseTransport):
    def __init__(self, http: HttpClient) -> None:
        self._http = http

    def handle_request(self, request: httpx2.Request) -> httpx2.Response:
        if isinstance(request.stream, httpx2.ByteStream):
            return self._http.run_with_retries("The Hub", partial(self._http.send, request))
        # The body is a part of a file. Only the library can rewind it, so the library retries this request.
        return self._http.network.send(request)

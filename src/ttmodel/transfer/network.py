"""The one way to the network. It applies the proxy and CA settings, obeys rate limits, and logs each request.

httpx2 is imported on first use, because many commands send no request.
"""

import logging
import threading
import time
from pathlib import Path
from urllib.parse import urlsplit
lazy import ssl

lazy import httpx2

from ttmodel.errors import Error
from ttmodel.settings import Settings
from ttmodel.transfer.proxies import Proxy, find_proxy
from ttmodel.transfer.retry import MAX_RETRY_DELAY_SECONDS, parse_retry_delay
lazy from ttmodel.transfer.large_reads import DrainingSocket

CA_VARIABLES = ("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "SSL_CERT_FILE")
log = logging.getLogger(__name__)


class Network:
    """Sends the requests of all threads, so that a rate limit which one of them meets delays the others too."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self._clients: dict[tuple[str, Proxy | None], httpx2.Client] = {}
        self._ssl_contexts: dict[str, ssl.SSLContext] = {}
        self._lock = threading.Lock()
        self._resume_times: dict[str, float] = {}
        self._last_poll_outcomes: dict[str, int | str] = {}
        self.rejected_tokens: set[str] = set()
        """The tokens that the Hub has rejected as invalid. They are not sent again."""

    def send(self, request: httpx2.Request, use_proxy: bool = True, poll: bool = False) -> httpx2.Response:
        """Send one request, without following redirects. The caller reads the body and closes the response.

        A `poll` neither waits for a rate limit nor starts one, and it is logged only when its outcome changes.
        """
        url = request.url
        if not poll:
            time.sleep(max(0, self._resume_times.get(url.host, 0) - time.monotonic()))
        try:
            proxy = self.find_proxy(str(url)) if use_proxy else None
            response = self._get_client(url.scheme, proxy).send(request, stream=True)
        except Exception as error:
            self._log(request, f"failed: {type(error).__name__}", poll=poll)
            raise
        self._log(request, response.status_code, poll=poll)
        if response.status_code in (429, 503) and not poll:
            delay = parse_retry_delay(response.headers)
            if delay and delay <= MAX_RETRY_DELAY_SECONDS:
                self._resume_times[url.host] = time.monotonic() + delay
        return response

    def get_ssl_context(self, scheme: str) -> ssl.SSLContext:
        """Return the TLS context for `scheme`. That of plain HTTP has no CAs, which are slow to load."""
        if scheme not in self._ssl_contexts:
            context = self._load_ca_context() if scheme == "https" else ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
            context.sslsocket_class = DrainingSocket
            self._ssl_contexts[scheme] = context
        return self._ssl_contexts[scheme]

    def find_proxy(self, url: str) -> Proxy | None:
        """Return the proxy that the settings choose for `url`, or None."""
        return find_proxy(url, self.settings)

    def _load_ca_context(self) -> ssl.SSLContext:
        bundle = self.settings.get(*CA_VARIABLES)
        try:
            context = httpx2.create_ssl_context()
            if bundle and Path(bundle).is_dir():
                context.load_verify_locations(capath=bundle)
            elif bundle:
                context.load_verify_locations(cafile=bundle)
        except OSError as error:
            raise Error(
                f"The CA certificates cannot be read: {error.strerror}",
                "Set the variable to a file of PEM certificates, or unset it.",
                [f"{name} is {self.settings.get(name)}" for name in CA_VARIABLES if self.settings.get(name)],
            ) from error
        return context

    def _log(self, request: httpx2.Request, outcome: int | str, *, poll: bool) -> None:
        url = str(request.url)
        if not poll or self._last_poll_outcomes.get(url) != outcome:
            log_request(request.method, url, outcome)
        if poll:
            self._last_poll_outcomes[url] = outcome

    def _get_client(self, scheme: str, proxy: Proxy | None) -> httpx2.Client:
        with self._lock:
            if (scheme, proxy) not in self._clients:
                proxy_context = self.get_ssl_context("https") if proxy and proxy.url.startswith("https:") else None
                route = httpx2.Proxy(proxy.url, ssl_context=proxy_context) if proxy else None
                client = httpx2.Client(verify=self.get_ssl_context(scheme), proxy=route, trust_env=False)
                self._clients[scheme, proxy] = client
            return self._clients[scheme, proxy]


def log_request(method: str, url: str, outcome: int | str) -> None:
    """Log a request without its query, which may contain a signature, and without its user and password."""
    if log.isEnabledFor(logging.DEBUG):
        parts = urlsplit(url)
        log.debug("%s %s://%s%s %s", method, parts.scheme, parts.netloc.rpartition("@")[2], parts.path, outcome)

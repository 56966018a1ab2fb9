"""Requests to the Hub, to registries and to other servers: authentication, redirects, ranges and retries."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Literal, Protocol

import httpx2
from socksio import SOCKSError

from ttmodel import __version__
from ttmodel.errors import AuthenticationError, Error, RemoteNotFoundError, RemoteUnavailableError, suppress_and_log
from ttmodel.events import EventHandler
from ttmodel.transfer import failures
from ttmodel.transfer.checksums import BLOCK_SIZE
from ttmodel.transfer.network import Network
from ttmodel.transfer.protocols import Stream
from ttmodel.transfer.rate_limits import create_rate_limit_error
from ttmodel.transfer.retry import FIX, Retrier, RetryableError, parse_retry_delay
from ttmodel.validation.json_parser import MAX_BYTES

MAX_RETRIES = 4
MAX_REDIRECTS = 10
WRITE_TIMEOUT_SECONDS = 600
"""A server sends nothing while it hashes a large upload."""
RETRIED_STATUSES = (408, 425, 429, 500, 502, 503, 504, 520, 521, 522, 523, 524)
DEFAULT_HEADERS = {"User-Agent": f"tt-model/{__version__}", "Accept": "*/*", "Accept-Encoding": "identity"}
Body = bytes | Callable[[], Iterator[bytes]]
LinkFrom = Literal["GET", "HEAD"] | None
"""The request whose redirect is kept for further ranges. The Hub signs a link for the range that was requested, so
its link has to come from a HEAD without one. A registry's storage signs a link for the method instead."""


class HttpEndpoint(Protocol):
    """A server, with its authentication and the meaning of its error responses."""

    @property
    def url(self) -> str:
        """The credentials are only sent to this URL's scheme, host and port."""

    def get_auth_headers(self) -> Mapping[str, str]:
        """Return the headers for a request to `url`."""

    def create_http_error(self, response: httpx2.Response) -> Exception:
        """Return the exception for an unsuccessful `response`. A `RetryableError` repeats the request."""


@dataclass(frozen=True)
class PlainEndpoint:
    """A server with fixed headers, for which every error status means that the URL does not exist."""

    url: str
    headers: Mapping[str, str] = field(default=frozendict(), repr=False)

    def get_auth_headers(self) -> Mapping[str, str]:
        return self.headers

    def create_http_error(self, response: httpx2.Response) -> Exception:
        return RemoteNotFoundError(
            f"{response.url.host} responds with HTTP {response.status_code}", "Check the address."
        )


class HttpClient:
    """Sends requests through `network`, and reports each retry as a warning."""

    def __init__(self, network: Network, report: EventHandler, retry_enabled: bool = True) -> None:
        """Without `retry_enabled`, a request for a document is repeated only to authenticate."""
        self.network = network
        self.report = report
        self.idle_timeout = network.settings.download_timeout
        self._retry_enabled = retry_enabled
        self._redirect_links: dict[str, str] = {}

    def run_with_retries[T](self, label: str, action: Callable[[], T]) -> T:
        """Return `action()`, and repeat it after a `RetryableError`. Messages name it by `label`."""
        return Retrier(label, MAX_RETRIES, self.report, retry_enabled=self._retry_enabled).run(action)

    def fetch(
        self, endpoint: HttpEndpoint, url: str, label: str, limit: int = MAX_BYTES, method: str = "GET"
    ) -> tuple[httpx2.Response, bytes]:
        """Call `request`, with retries."""
        return self.run_with_retries(label, partial(self.request, endpoint, url, limit, method))

    def request(
        self, endpoint: HttpEndpoint, url: str, limit: int = MAX_BYTES, method: str = "GET"
    ) -> tuple[httpx2.Response, bytes]:
        """Return the response and the body of a small document. Reading stops one byte after `limit`."""
        with self.open(endpoint, url, method) as response:
            return response, read_body(response, limit)

    @contextmanager
    def stream(
        self, endpoint: HttpEndpoint, url: str, start: int, end: int, link_from: LinkFrom = "GET"
    ) -> Iterator[Stream]:
        """Open a range of a file. If the server redirects to a CDN, further ranges use that link until it fails."""
        try:
            if link_from == "HEAD" and url not in self._redirect_links:
                response, _ = self.request(endpoint, url, method="HEAD")
                self._redirect_links[url] = str(response.url.join(response.headers.get("Location", "")))
            headers = {"Range": f"bytes={start}-{end - 1}"}
            with self.open(endpoint, url, headers=headers, link=self._redirect_links.get(url)) as response:
                if link_from == "GET" and response.history:
                    self._redirect_links[url] = str(response.url)
                is_partial = response.status_code == 206
                if is_partial and not response.headers.get("Content-Range", "").startswith(f"bytes {start}-"):
                    raise RetryableError(f"{response.url.host} sent the wrong range")
                yield Stream(_iter_large_blocks(response), ignores_range=not is_partial)
        except RetryableError:
            self._redirect_links.pop(url, None)
            raise

    @contextmanager
    def open(
        self,
        endpoint: HttpEndpoint,
        url: str,
        method: str = "GET",
        headers: Mapping[str, str] | None = None,
        body: Body | None = None,
        link: str | None = None,
    ) -> Iterator[httpx2.Response]:
        """Yield a successful response for `url`, or for the `link` that a previous redirect of `url` led to.

        A HEAD request is not followed to another host, and yields the redirect itself.
        """
        extensions = {"timeout": self.get_timeout(writing=method not in ("GET", "HEAD")).as_dict()}
        history: list[httpx2.Response] = []
        with self._translate_errors(url):
            location = httpx2.URL(link or url)
            while len(history) < MAX_REDIRECTS:
                auth_headers = endpoint.get_auth_headers() if _is_same_origin(location, endpoint.url) else {}
                all_headers = {**DEFAULT_HEADERS, **auth_headers, **(headers or {})}
                content = body() if callable(body) else body
                request = httpx2.Request(method, location, headers=all_headers, content=content, extensions=extensions)
                with closing(self.send(request)) as response:
                    if response.has_redirect_location:
                        history.append(response)
                        location = location.join(response.headers["Location"])
                        # The body of a POST may contain a secret.
                        if method == "POST" and body and not _is_same_origin(location, url):
                            raise Error(f"{request.url.host} redirects to {location.host}", "Use that host instead.")
                        if method != "HEAD" or _is_same_origin(location, url):
                            read_body(response, MAX_BYTES)  # This frees the connection for the next request.
                            continue
                    elif not response.is_success:
                        if link not in (None, url) or not _is_same_origin(location, url):
                            raise RetryableError(f"{_describe_status(response)}, so its link is being renewed", delay=0)
                        raise self._create_status_error(endpoint, response)
                    response.history = history
                    yield response
                    return
            raise RemoteUnavailableError(f"{location.host} redirects in a loop", "Check HF_ENDPOINT and your proxy.")

    def send(self, request: httpx2.Request) -> httpx2.Response:
        """Send one request. Raises `RetryableError` for a failure or a status that another attempt may overcome."""
        with self._translate_errors(str(request.url)):
            response = self.network.send(request)
        proxy = self.network.find_proxy(str(request.url)) if response.status_code == 407 else None
        if proxy:
            response.close()
            raise failures.create_proxy_error(proxy, request.url.host, f"407 {response.reason_phrase}")
        if response.status_code in RETRIED_STATUSES:
            with closing(response):
                raise self._create_temporary_error(response)
        return response

    def convert_request_error(self, error: httpx2.RequestError) -> Exception:
        """Return the exception that names the cause of `error`, and the proxy if one was used."""
        return failures.convert_request_error(error, self.network.find_proxy(str(error.request.url)), self.idle_timeout)

    def get_timeout(self, writing: bool) -> httpx2.Timeout:
        """Return the timeouts of a request that reads, or of one that writes."""
        return httpx2.Timeout(WRITE_TIMEOUT_SECONDS if writing else self.idle_timeout, connect=self.idle_timeout)

    def supports_tls(self, host: str) -> bool:
        """Return whether `host` accepts TLS connections, even with an invalid certificate."""
        probe = httpx2.Request(
            "HEAD", f"https://{host}/", extensions={"timeout": self.get_timeout(writing=False).as_dict()}
        )
        try:
            self.network.send(probe).close()
        except httpx2.RequestError as error:
            return bool(failures.find_certificate_error(error))
        return True

    @contextmanager
    def _translate_errors(self, url: str) -> Iterator[None]:
        try:
            yield
        except (httpx2.InvalidURL, httpx2.UnsupportedProtocol) as error:
            raise Error(
                f"Cannot request {url.partition('?')[0]}: {error}", "Check that HF_ENDPOINT starts with https://."
            ) from error
        except httpx2.LocalProtocolError:
            # The exception's own text would quote the header, and with it the token.
            raise AuthenticationError(
                "The token contains a character that HTTP does not allow", "Copy the token again."
            ) from None
        except SOCKSError as error:
            proxy = self.network.find_proxy(url)
            raise RemoteUnavailableError(
                f"No SOCKS 5 response came from {proxy}", "Check the proxy's scheme and port."
            ) from error
        except httpx2.RequestError as error:
            raise self.convert_request_error(error) from error

    def _create_status_error(self, endpoint: HttpEndpoint, response: httpx2.Response) -> Exception:
        error = endpoint.create_http_error(response)
        if response.status_code == 403 and isinstance(error, Error):
            hint = self._get_proxy_hint(response)
            if hint:
                error.evidence += (hint,)
        return error

    def _create_temporary_error(self, response: httpx2.Response) -> Exception:
        if response.status_code == 429:
            body = b""
            with suppress_and_log(httpx2.RequestError):
                body = read_body(response, MAX_BYTES)
            failure = create_rate_limit_error(response, body)
            if failure:
                return failure
        return RetryableError(
            _describe_status(response), parse_retry_delay(response.headers), fix=self._get_proxy_hint(response) or FIX
        )

    def _get_proxy_hint(self, response: httpx2.Response) -> str | None:
        """Return a hint if the request used a proxy without TLS, whose responses look like the server's."""
        url = response.request.url
        proxy = self.network.find_proxy(str(url)) if url.scheme == "http" else None
        if not proxy:
            return None
        return f"This response may come from {proxy}. To bypass the proxy, add {url.host} to NO_PROXY."


def read_body(response: httpx2.Response, limit: int) -> bytes:
    """Return the body of `response`, truncated one byte after `limit`."""
    body = bytearray()
    for block in response.iter_bytes():
        body += block
        if len(body) > limit:
            break
    return bytes(body[: limit + 1])


def _iter_large_blocks(response: httpx2.Response) -> Iterator[bytes]:
    """Yield the body in large blocks, which cost less to write and to hash.

    Unlike `iter_bytes(BLOCK_SIZE)`, this also yields the bytes that arrived before a failure.
    """
    pieces = []
    size = 0
    try:
        for piece in response.iter_bytes():
            pieces.append(piece)
            size += len(piece)
            if size >= BLOCK_SIZE // 4:
                yield b"".join(pieces)
                pieces = []
                size = 0
    except httpx2.RequestError:
        yield b"".join(pieces)
        raise
    yield b"".join(pieces)


def _describe_status(response: httpx2.Response) -> str:
    return f"{response.url.host} responds with HTTP {response.status_code}"


def _is_same_origin(url: httpx2.URL, other_url: str) -> bool:
    parsed = httpx2.URL(other_url)
    return (url.scheme, url.host, url.port) == (parsed.scheme, parsed.host, parsed.port)

"""HTTP requests to the Hub and to registries: authentication, retries and rate limits."""

from __future__ import annotations

import base64
import errno
import http.client
import json
import os
import re
import ssl
import time
import urllib.request
from collections.abc import Callable, Sequence
from contextlib import suppress
from email.utils import parsedate_to_datetime
from functools import lru_cache
from typing import Any
from urllib.error import HTTPError
from urllib.parse import urlencode, urlsplit

from reporting import HelperError, log_message

RETRY_DELAYS = (0, 1, 4, 15, 40)
READ_TIMEOUT_SECONDS = 60
MAX_RATE_LIMIT_RETRIES = 12
MAX_RATE_LIMIT_SECONDS = 3600

resume_time_by_host: dict[str, float] = {}
"""The monotonic time before which no thread sends a request to a rate-limited host."""


def call_with_retries(
    action: Callable[[], Any],
    url: str,
    get_progress: Callable[[], int] = lambda: 0,
    retry_delays: Sequence[int] = RETRY_DELAYS,
) -> Any:
    """Return the result of `action`, which requests `url`. An increase of `get_progress()` resets the retry counts."""
    remaining_delays = list(retry_delays)
    rate_limit_count = 0
    max_progress = get_progress()
    while True:
        try:
            return action()
        except (OSError, http.client.HTTPException, ValueError) as error:
            raise_if_permanent(error, url)
            if get_progress() > max_progress:
                remaining_delays = list(retry_delays)
                rate_limit_count = 0
                max_progress = get_progress()
            if isinstance(error, HTTPError) and rate_limit_count < MAX_RATE_LIMIT_RETRIES:
                seconds = parse_retry_delay(error.headers)
                if seconds:
                    rate_limit_count += 1
                    pause_host(url, min(seconds, MAX_RATE_LIMIT_SECONDS), error.code)
                    continue
            if not remaining_delays:
                raise HelperError(f"{url} cannot be fetched: {error}") from None
            log_message(f"{url}: {error}; trying again")
            time.sleep(remaining_delays.pop(0))


def raise_if_permanent(error: Exception, url: str) -> None:
    """Raise `HelperError` if a retry cannot fix `error`."""
    if isinstance(error, HTTPError) and error.code < 500 and error.code not in (408, 429):
        if error.code not in (401, 403, 404):
            raise HelperError(f"{url} answers HTTP {error.code} ({error.reason})") from None
        fix = "put HF_TOKEN into the Secret" if is_hub_url(url) else "export with --pull-secret"
        raise HelperError(f"{url} answers HTTP {error.code}. If it is private or gated, {fix}") from None
    if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT):
        raise HelperError("the volume is full. Enlarge its claim, and the download will resume") from None


def parse_retry_delay(headers: Any) -> float:
    """Return the seconds to wait according to the Hub's `RateLimit` header or to `Retry-After`, or 0."""
    exhausted_limit = re.search(r"\br=0\s*;\s*t=(\d{1,9})\b", headers.get("RateLimit", ""))
    if exhausted_limit:
        return float(exhausted_limit[1]) + 1  # The Hub rounds the time down.
    retry_after = headers.get("Retry-After", "").strip()
    with suppress(TypeError, ValueError, OverflowError):
        if retry_after.isdecimal():
            return float(retry_after)
        return max(0, parsedate_to_datetime(retry_after).timestamp() - time.time())
    return 0


def pause_host(url: str, seconds: float, status: int) -> None:
    """Delay all requests to the host of `url` for `seconds`."""
    host = urlsplit(url).netloc
    resume_time_by_host[host] = max(resume_time_by_host.get(host, 0), time.monotonic() + seconds)
    message = f"{url} answers HTTP {status} and asks for a pause; waiting {seconds:.0f} s"
    if status == 429 and is_hub_url(url) and not get_hub_token():
        message += ". HF_TOKEN in the Secret raises the Hub's rate limit"
    log_message(message)


def resolve_url(url: str) -> str:
    """Return the absolute form of a plan's `url`. One that is only a path refers to the Hub."""
    if not url.startswith("/"):
        return url
    endpoint = os.environ.get("HF_ENDPOINT") or "https://huggingface.co"
    return endpoint.rstrip("/") + url


def is_hub_url(url: str) -> bool:
    return url.startswith(resolve_url("/"))


def get_hub_token() -> str:
    return os.environ.get("HF_TOKEN", "").strip()


def open_url(url: str, headers: dict[str, str]) -> Any:
    """Return the response to a GET request, authenticated for the Hub or for the registry of `url`."""
    if is_hub_url(url):
        token = get_hub_token()
        if not (token.isascii() and token.isprintable()):
            raise HelperError("HF_TOKEN in the Secret is not one line of ASCII")
        return send_request(url, headers, f"Bearer {token}" if token else None)
    try:
        return send_request(url, headers, None)
    except HTTPError as error:
        if error.code != 401:
            raise
        challenge = error.headers.get("WWW-Authenticate", "")
    return send_request(url, headers, authenticate_to_registry(url, headers, challenge))


def send_request(url: str, headers: dict[str, str], authorization: str | None) -> Any:
    while True:  # Another thread may extend the pause during the sleep.
        delay = resume_time_by_host.get(urlsplit(url).netloc, 0) - time.monotonic()
        if delay <= 0:
            break
        time.sleep(delay)
    if authorization:
        headers = {**headers, "Authorization": authorization}
    return get_opener().open(urllib.request.Request(url, headers=headers), timeout=READ_TIMEOUT_SECONDS)


def authenticate_to_registry(url: str, headers: dict[str, str], challenge: str) -> str | None:
    """Return the `Authorization` value that satisfies the `WWW-Authenticate` value `challenge`."""
    scheme, _, parameter_text = challenge.partition(" ")
    parameters = dict(re.findall(r'(\w+)="([^"]*)"', parameter_text))
    credentials = get_registry_credentials(urlsplit(url).netloc)
    realm = parameters.pop("realm", "")
    if scheme.lower() != "bearer" or urlsplit(realm).scheme not in ("https", urlsplit(url).scheme):
        return credentials
    separator = "&" if "?" in realm else "?"
    with send_request(realm + separator + urlencode(parameters), headers, credentials) as response:
        body = json.load(response)
    return f"Bearer {body.get('token') or body.get('access_token')}"


def get_registry_credentials(host: str) -> str | None:
    """Return the `Authorization` value for `host` from the image pull Secret, which contains Docker's config.json."""
    config = json.loads(os.environ.get("REGISTRY_LOGINS") or "{}")
    host_names = [host]
    if host == "registry-1.docker.io":
        host_names += ["docker.io", "index.docker.io"]
    for address, entry in config.get("auths", {}).items():
        if address.rpartition("://")[2].partition("/")[0] in host_names:
            credentials = f"{entry.get('username')}:{entry.get('password')}"
            return f"Basic {entry.get('auth') or base64.b64encode(credentials.encode()).decode()}"
    return None


class RedirectHandler(urllib.request.HTTPRedirectHandler):
    """Removes the credentials from a request that is redirected to another origin."""

    def redirect_request(self, request: urllib.request.Request, *arguments: Any) -> Any:
        redirected = super().redirect_request(request, *arguments)
        if redirected and urlsplit(redirected.full_url)[:2] != urlsplit(request.full_url)[:2]:
            redirected.remove_header("Authorization")
        return redirected


@lru_cache
def get_opener() -> urllib.request.OpenerDirector:
    ssl_context = ssl.create_default_context()
    with suppress(ImportError, OSError):  # A slim image may have no CA certificates except certifi's.
        import certifi

        ssl_context.load_verify_locations(certifi.where())
    return urllib.request.build_opener(RedirectHandler, urllib.request.HTTPSHandler(context=ssl_context))

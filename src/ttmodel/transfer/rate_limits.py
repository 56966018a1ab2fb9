"""Explains HTTP 429 from the Hub and from an OCI registry."""

import json
import re

import httpx2

from ttmodel.errors import RemoteUnavailableError, suppress_and_log
from ttmodel.transfer.retry import RetryableError, parse_retry_delay

MAX_REASON_LENGTH = 500
MAX_PULL_LIMIT_DELAY_SECONDS = 60
WAIT_FIX = "Wait a few minutes, then run the command again to resume."
DOCKER_HUB_HOST = "registry-1.docker.io"


def parse_registry_errors(body: bytes) -> list[str]:
    """Return the messages in an error response of the OCI distribution API, or [] if `body` has another format."""
    with suppress_and_log(ValueError, LookupError, TypeError, AttributeError, RecursionError):
        errors = json.loads(body)["errors"]
        return [str(error.get("message") or error["code"])[:MAX_REASON_LENGTH] for error in errors[:5]]
    return []


def create_rate_limit_error(response: httpx2.Response, body: bytes) -> Exception | None:
    """Return the failure for a response with status 429, or None if it comes from neither the Hub nor a registry."""
    summary = f"{response.url.host} responds with HTTP 429"
    delay = parse_retry_delay(response.headers)
    if "RateLimit" in response.headers:
        hint = "" if "Authorization" in response.request.headers else " (`tt-model login` raises it)"
        return RetryableError(f"{summary}, because its rate limit is used up{hint}", delay, fix=WAIT_FIX)
    if not response.url.path.startswith("/v2/"):
        return None

    reason = " ".join(parse_registry_errors(body))
    if not reason and "html" not in response.headers.get("Content-Type", ""):
        reason = " ".join(body.decode(errors="replace").split())[:MAX_REASON_LENGTH]
    if reason:
        summary += f" ({reason})"
    has_short_delay = delay is not None and delay <= MAX_PULL_LIMIT_DELAY_SECONDS
    if not _is_pull_limit(response, reason):
        return RetryableError(summary, delay, fix=WAIT_FIX)
    host = response.url.netloc.decode()
    login_command = "docker login" if host == DOCKER_HUB_HOST else f"docker login {host}"
    fix = (
        f"Run `{login_command}` for a higher pull limit, or wait until the limit resets. "
        "For a default image, you can also name a copy in another registry under `images:` in config.yaml."
    )
    return RetryableError(summary, delay, fix=fix) if has_short_delay else RemoteUnavailableError(summary, fix)


def _is_pull_limit(response: httpx2.Response, reason: str) -> bool:
    """Return whether a quota like Docker Hub's is exhausted. Its window is hours long, so no retry can succeed."""
    remaining_count = response.headers.get("RateLimit-Remaining", "").partition(";")[0].strip()
    return remaining_count == "0" or re.search(r"pull (rate )?limit", reason, re.IGNORECASE) is not None

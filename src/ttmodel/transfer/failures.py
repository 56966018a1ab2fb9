"""Names the cause of a request that got no response: the certificate, the proxy or the connection."""

import ssl
from collections.abc import Iterator

import httpx2

from ttmodel.errors import RemoteUnavailableError
from ttmodel.transfer.proxies import Proxy
from ttmodel.transfer.retry import RetryableError

_CLOCK_FIX = "Check this machine's clock. If it is right, the server's operator has to renew the certificate."
_HOST_NAME_FIX = "Use the host name that the certificate was issued for."
# These are keyed by OpenSSL's verification error codes.
_CERTIFICATE_PROBLEMS = {
    9: ("is not valid yet", _CLOCK_FIX),
    10: ("has expired", _CLOCK_FIX),
    62: ("was issued for another host name", _HOST_NAME_FIX),
    64: ("was issued for another address", _HOST_NAME_FIX),
}
_UNTRUSTED_PROBLEM = (
    "is not trusted",
    "For a private CA or a proxy that inspects TLS, set SSL_CERT_FILE to a bundle that contains its certificate.",
)


def convert_request_error(error: httpx2.RequestError, proxy: Proxy | None, idle_timeout: float) -> Exception:
    """Return a `RetryableError` if another attempt may succeed, and a `RemoteUnavailableError` otherwise."""
    host = error.request.url.host
    route = f"{host} through {proxy}" if proxy else host
    certificate_error = find_certificate_error(error)
    if certificate_error:
        problem, fix = _CERTIFICATE_PROBLEMS.get(certificate_error.verify_code, _UNTRUSTED_PROBLEM)
        return RemoteUnavailableError(f"The certificate of {route} {problem}: {certificate_error.verify_message}", fix)
    if any(isinstance(cause, ssl.SSLError) and cause.reason == "WRONG_VERSION_NUMBER" for cause in _iter_causes(error)):
        return RemoteUnavailableError(
            f"{route} does not respond with TLS", "Check whether its address should start with http://."
        )
    if proxy and isinstance(error, httpx2.ProxyError):
        # httpx2 gives an HTTP proxy's status, or a SOCKS proxy's rejection of a login, only as text.
        if str(error).startswith(("401", "403", "407", "Invalid username", "Requested")):
            return create_proxy_error(proxy, host, str(error))
        return RetryableError(f"{proxy} cannot reach {host} ({error})")
    if isinstance(error, (httpx2.ConnectError, httpx2.ConnectTimeout)):
        return RetryableError(f"cannot connect to {proxy or host} ({error})")
    if isinstance(error, httpx2.TimeoutException):
        return RetryableError(f"{route} sent nothing for {idle_timeout:g}s")
    return RetryableError(f"the connection to {route} broke")


def create_proxy_error(proxy: Proxy, host: str, reason: str) -> RemoteUnavailableError:
    """Return the error for a request to `host` that `proxy` rejected."""
    return RemoteUnavailableError(
        f"The request to {host} was refused by {proxy}: {reason}",
        f"If the proxy needs a login, set {proxy.variable} to http://USER:PASSWORD@HOST:PORT. "
        f"To bypass the proxy, add {host} to NO_PROXY.",
    )


def find_certificate_error(error: BaseException) -> ssl.SSLCertVerificationError | None:
    """Return the certificate error among the causes of `error`, or None."""
    return next((cause for cause in _iter_causes(error) if isinstance(cause, ssl.SSLCertVerificationError)), None)


def _iter_causes(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__ or error.__context__

"""A repository in an OCI registry: its address, its authentication, and the meaning of its error responses."""

import json
import re
from collections.abc import Mapping
from functools import cached_property, partial
from urllib.parse import urlencode

import httpx2
from oras.defaults import registry as registry_defaults

from ttmodel.errors import Error, RemoteNotFoundError, suppress_and_log
from ttmodel.manifest.file import File, compute_digest
from ttmodel.oci.artifact import MANIFEST_TYPES
from ttmodel.remotes.credentials import RegistryCredentials, find_saved_credentials
from ttmodel.transfer.http import Body, HttpClient, PlainEndpoint, read_body
from ttmodel.transfer.rate_limits import DOCKER_HUB_HOST, parse_registry_errors
from ttmodel.transfer.retry import RetryableError
from ttmodel.validation.json_parser import MAX_BYTES

TAG_PATTERN = r"\w[\w.-]{0,127}"
MAX_TAG_LIST_BYTES = 16_000_000
_READ_METHODS = ("GET", "HEAD")


class WriteRejectedError(Error):
    """The registry responds to a write with a client error."""


class RequestTooLargeError(WriteRejectedError):
    """The registry, or a proxy in front of it, rejects a request because of its size."""


class Repository:
    """The `HttpEndpoint` of the repository `name`, which is `HOST/PATH`, or only a path for Docker Hub."""

    def __init__(self, http: HttpClient, name: str, writing: bool = False) -> None:
        host, _, path = name.partition("/")
        if not re.search(r"[.:]|^localhost$", host):
            host = registry_defaults.index_name
            path = name
        self.http = http
        self.name = name
        self.host = host
        self._path = path.lower()
        self._writing = writing
        self._auth_headers: Mapping[str, str] = {}
        self._credential_errors: list[str] = []

    @cached_property
    def url(self) -> str:
        """The registry's base URL. As in Docker, plain HTTP is allowed only on loopback."""
        host = DOCKER_HUB_HOST if self.host == registry_defaults.index_name else self.host
        is_plain_http = _is_loopback(host.partition(":")[0]) and not self.http.supports_tls(host)
        return f"{'http' if is_plain_http else 'https'}://{host}/"

    @property
    def api_url(self) -> str:
        return f"{self.url}v2/{self._path}"

    def format_reference(self, reference: str) -> str:
        """Return the full name of a tag or a digest in this repository."""
        return f"{self.name}{'@' if ':' in reference else ':'}{reference}"

    def has_blob(self, file: File) -> bool:
        """Return whether the repository has `file`. It is False if access is denied.

        The upload that follows then gets the registry's reason, which a HEAD response lacks.
        """
        with suppress_and_log(RemoteNotFoundError):
            return bool(self.http.fetch(self, f"{self.api_url}/blobs/{file.strong_digest}", self.name, method="HEAD"))
        return False

    def list_tags(self) -> list[str]:
        """Return all tags. A registry may send them in pages, and sends null once the last tag has been deleted."""
        tags: list[str] = []
        queries = [""]
        for query in queries:
            response, body = self.http.fetch(self, f"{self.api_url}/tags/list{query}", self.name, MAX_TAG_LIST_BYTES)
            try:
                tags += [tag for tag in json.loads(body)["tags"] or () if re.fullmatch(TAG_PATTERN, tag, re.ASCII)]
            except ValueError, LookupError, TypeError, RecursionError:
                raise Error(f"{self.host} sent an invalid list of tags", "Check that it is an OCI registry.") from None
            next_query = "?" + response.links.get("next", {}).get("url", "").partition("?")[2]
            if next_query not in ("?", *queries):
                queries.append(next_query)
        return list(dict.fromkeys(tags))

    def write(
        self, method: str, url: str, body: Body, size: int, media_type: str, headers: Mapping[str, str] | None = None
    ) -> httpx2.Response:
        """Send one request with a body of `size` bytes, without retries."""
        headers = {"Content-Type": media_type, "Content-Length": str(size), **(headers or {})}
        with self.http.open(self, url, method, headers, body) as response:
            read_body(response, MAX_BYTES)
            return response

    def put_manifest(self, data: bytes, media_type: str, tag: str | None = None) -> None:
        """Write a manifest under `tag`, or else under its digest unless the registry has it."""
        url = f"{self.api_url}/manifests/{tag or compute_digest(data)}"
        if not tag:
            # Writing it again can hide it from an overlapping push for a moment.
            with suppress_and_log(RemoteNotFoundError):
                self.http.fetch(self, url, self.name, method="HEAD")
                return
        self.http.run_with_retries(
            f"The push to {self.name}", partial(self.write, "PUT", url, data, len(data), media_type)
        )

    def get_auth_headers(self) -> Mapping[str, str]:
        return {"Accept": ", ".join((*MANIFEST_TYPES, "*/*")), **self._auth_headers}

    def create_http_error(self, response: httpx2.Response) -> Exception:
        """Return the exception for `response`. After a challenge that can be met, it is a `RetryableError`."""
        if response.status_code in (401, 403):
            return self._create_access_error(response)
        status = response.status_code
        reasons = _read_error_messages(response)
        if response.request.method in _READ_METHODS:
            cause = f"{self.host} has no {self._describe_target(response.request)} (HTTP {status})"
            return RemoteNotFoundError(cause, "Check the name, or ask its author to push it.", reasons)
        error_type = RequestTooLargeError if status == 413 else WriteRejectedError
        error = error_type(f"{self.host} rejects the push with HTTP {status}", "Check the name and the quota.", reasons)
        # Distribution does not know a blob for a moment while an overlapping push links it again.
        if any("blob unknown" in reason for reason in reasons):
            return RetryableError("a blob is unknown", final_error=error)
        return error

    def _create_access_error(self, response: httpx2.Response) -> Exception:
        request = response.request
        reasons = _read_error_messages(response)
        can_retry = False
        if response.status_code == 401 and str(request.url).startswith(self.url):
            can_retry = self._authenticate(
                response.headers.get("WWW-Authenticate", ""), request.headers.get("Authorization")
            )
        reasons += self._credential_errors
        fix = f"Run `docker login {self.host}`, then try again."
        error: Error
        if request.method in _READ_METHODS:
            cause = f"{self.host} gives you no access to {self._describe_target(request)}"
            error = RemoteNotFoundError(cause, fix, reasons)
        else:
            error = WriteRejectedError(f"{self.host} does not let you write to {self.name}", fix, reasons)
        return RetryableError("logging in", delay=0, final_error=error) if can_retry else error

    def _describe_target(self, request: httpx2.Request) -> str:
        if request.url.path.endswith("/tags/list"):
            return self.name
        return self.format_reference(request.url.path.rpartition("/")[2])

    def _authenticate(self, challenge: str, rejected_header: str | None) -> bool:
        """Meet a `WWW-Authenticate` challenge. Return False if that gives no header but `rejected_header`."""
        scheme, _, parameter_text = challenge.partition(" ")
        parameters = dict(re.findall(r'(\w+)="([^"]*)"', parameter_text))
        credentials = RegistryCredentials()
        try:
            credentials = find_saved_credentials(self.http.network.settings, self.host, self._path) or credentials
        except Error as error:  # A public repository needs no login.
            self._credential_errors = [error.cause]
        authorization = credentials.basic
        if scheme.lower() == "bearer" and "realm" in parameters:
            if parameters.get("error") == "insufficient_scope":
                return False
            authorization = self._fetch_bearer_header(parameters, credentials)
        self._auth_headers = {"Authorization": authorization} if authorization else {}
        return authorization not in (None, rejected_header)

    def _fetch_bearer_header(self, challenge: Mapping[str, str], credentials: RegistryCredentials) -> str | None:
        realm = httpx2.URL(challenge["realm"])
        if realm.scheme != "https" and not (self.url.startswith("http:") and _is_loopback(realm.host)):
            return None
        scope = f"repository:{self._path}:{'pull,push' if self._writing else 'pull'}"
        token_query = {"service": challenge.get("service", ""), "scope": scope}
        service = PlainEndpoint(str(realm), {"Authorization": credentials.basic} if credentials.basic else {})

        def request_token() -> bytes:
            if not credentials.identity_token:
                return self.http.request(service, str(realm.copy_merge_params(token_query)))[1]
            form = token_query | {
                "grant_type": "refresh_token",
                "refresh_token": credentials.identity_token,
                "client_id": "tt-model",
            }
            form_headers = {"Content-Type": "application/x-www-form-urlencoded"}
            with self.http.open(service, str(realm), "POST", form_headers, urlencode(form).encode()) as response:
                return read_body(response, MAX_BYTES)

        with suppress_and_log(RemoteNotFoundError, ValueError, KeyError, AttributeError):
            document = json.loads(self.http.run_with_retries(self.host, request_token))
            return f"Bearer {document.get('token') or document['access_token']}"
        return None


def _read_error_messages(response: httpx2.Response) -> list[str]:
    """Return the registry's messages in an error response."""
    return [f"The registry says: {message}" for message in parse_registry_errors(read_body(response, MAX_BYTES))]


def _is_loopback(host: str) -> bool:
    return re.fullmatch(r"localhost|127(\.\d+){3}", host) is not None

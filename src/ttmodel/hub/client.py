"""Reads from the Hub: the commit of a revision, the list of its files, and their contents."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any
from urllib.parse import quote, urlencode

import httpx2

from ttmodel.errors import (
    AuthenticationError,
    Error,
    InvalidFileError,
    RemoteFileNotFoundError,
    RemoteNotFoundError,
    RemoteUnavailableError,
    format_suggestions,
    suppress_and_log,
)
from ttmodel.events import MessageEvent
from ttmodel.hub.checksums import get_listed_digest, matches_headers
from ttmodel.hub.settings import get_hub_settings
from ttmodel.hub.token import Token, find_token
from ttmodel.manifest.file import DIGEST_PATTERN, File, is_safe_relative_path
from ttmodel.manifest.model import PACKAGE_TAG, is_commit
from ttmodel.transfer.http import HttpClient, read_body
from ttmodel.transfer.protocols import Stream
from ttmodel.transfer.retry import RetryableError
from ttmodel.utils.formatting import shorten_digest
from ttmodel.validation.json_parser import MAX_BYTES, MAX_FILE_SIZE
from ttmodel.validation.schema import matches_definition

MAX_LISTING_BYTES = 64_000_000


class NoSuchRepoError(RemoteNotFoundError):
    """The Hub gives the same response for a repo that does not exist and for a private one."""


class NoSuchRevisionError(RemoteNotFoundError):
    """The repo has no such commit, branch or tag."""


@dataclass(frozen=True)
class Commit:
    """One commit of a repo, with the metadata that the Hub reported when it was resolved."""

    repo_id: str
    """It is spelled as on the Hub."""
    commit: str
    repo_type: str = "model"
    private: bool = field(default=False, compare=False)
    paths: frozenset[str] | None = field(default=None, compare=False, repr=False)
    """The paths of its files, if the Hub listed them."""
    task: str | None = field(default=None, compare=False)
    """The Hub infers one if the card names none."""
    gated: bool = field(default=False, compare=False)


@dataclass(frozen=True)
class Refs:
    """The names of a repo's branches and tags."""

    branches: list[str]
    tags: list[str]


class HubClient:
    """Reads metadata and files from the Hub's API, with the user's token."""

    def __init__(self, http: HttpClient) -> None:
        self.http = http
        self.endpoint = get_hub_settings().endpoint
        self._offline = get_hub_settings().offline
        self.needs_login = False
        """Whether the token is sent even if HF_HUB_DISABLE_IMPLICIT_TOKEN is set."""

    @cached_property
    def token(self) -> Token | None:
        return find_token(self.http.network.settings)

    def resolve(self, repo_id: str, revision: str | None, repo_type: str = "model") -> Commit:
        """Return the commit that `revision` names. The default is `main`."""
        url = f"{self.endpoint}/api/{repo_type}s/{repo_id}/revision/{quote(revision or 'main', safe='')}"
        try:
            document, _ = self._fetch_json(url, repo_id, dict)
        except NoSuchRevisionError:
            hint = format_suggestions(revision or "main", self._list_ref_names(repo_id, repo_type))
            raise NoSuchRevisionError(
                f"{repo_id} has no revision `{revision or 'main'}`",
                f"{hint}A revision is a commit, a branch or a tag of that repo.",
            ) from None
        if not is_commit(str(document.get("sha"))):
            raise self._create_invalid_response_error(repo_id)
        canonical_id = str(document.get("id"))
        if canonical_id.lower() == repo_id.lower():
            repo_id = canonical_id
        paths = None
        with suppress_and_log(KeyError, TypeError):
            paths = frozenset(sibling["rfilename"] for sibling in document["siblings"])
        return Commit(
            repo_id=repo_id,
            commit=document["sha"],
            repo_type=repo_type,
            private=bool(document.get("private")),
            paths=paths or None,
            task=document.get("pipeline_tag"),
            gated=bool(document.get("gated")),
        )

    def iter_files(self, commit: Commit) -> Iterator[File]:
        """Yield the files of `commit`, with their checksums and sizes."""
        url = (
            f"{self.endpoint}/api/{commit.repo_type}s/{commit.repo_id}/tree/{commit.commit}?recursive=true&expand=false"
        )
        try:
            for entry in self._iter_paged_entries(url, commit.repo_id):
                if entry.get("type") == "file":
                    yield self._parse_file_entry(commit, entry)
        except NoSuchRevisionError:
            raise NoSuchRevisionError(
                f"{commit.repo_id} has no revision {commit.commit}",
                "The package pins a commit that is gone. Ask its author for an update.",
            ) from None

    def list_refs(self, repo_id: str, repo_type: str = "model") -> Refs:
        """Return the names of the refs. Use `resolve` for a commit, because an annotated tag has a different hash."""
        refs = self._fetch_json(f"{self.endpoint}/api/{repo_type}s/{repo_id}/refs", repo_id, dict)[0]
        with suppress_and_log(KeyError, TypeError):
            branches = [str(ref["name"]) for ref in refs["branches"]]
            tags = [str(ref["name"]) for ref in refs["tags"]]
            return Refs(branches, tags)
        raise self._create_invalid_response_error(repo_id)

    def iter_commits(self, repo_id: str, revision: str) -> Iterator[tuple[str, str]]:
        """Yield each commit up to `revision` with its date, newest first. A page is fetched only when it is reached."""
        url = f"{self.endpoint}/api/models/{repo_id}/commits/{quote(revision, safe='')}"
        return ((str(entry.get("id")), str(entry.get("date"))) for entry in self._iter_paged_entries(url, repo_id))

    def read(self, commit: Commit, path: str, limit: int = MAX_BYTES) -> bytes:
        """Return a small file, verified against the checksum that the Hub gives as its ETag."""
        if commit.paths and path not in commit.paths:
            raise _create_missing_file_error(commit.repo_id, commit.commit, path)

        def read_once() -> bytes:
            response, body = self.http.request(
                self._create_endpoint(commit.repo_id), self._get_file_url(commit, path), limit
            )
            if len(body) <= limit and not matches_headers(response, body):
                raise RetryableError("it does not match its checksum")
            return body

        return self.http.run_with_retries(f"{commit.repo_id}/{path}", read_once)

    def stream(self, commit: Commit, file: File, start: int, end: int) -> AbstractContextManager[Stream]:
        """Open the bytes from `start` to `end` of `file`."""
        url = self._get_file_url(commit, file.path_in_repo)
        is_whole_file = end - start == file.size
        return self.http.stream(
            self._create_endpoint(commit.repo_id), url, start, end, None if is_whole_file else "HEAD"
        )

    def check_card(self, card: str) -> None:
        """Raise if the Hub rejects the model card. A commit would do so only after the large files were uploaded."""
        body = json.dumps({"content": card, "repoType": "model"}).encode()

        def send_card() -> None:
            endpoint = _CardValidationEndpoint(self, "README.md")
            url = f"{self.endpoint}/api/validate-yaml"
            with self.http.open(endpoint, url, "POST", {"Content-Type": "application/json"}, body) as response:
                read_body(response, MAX_BYTES)

        with suppress_and_log(RemoteNotFoundError):
            self.http.run_with_retries("README.md", send_card)

    def get_request_token(self) -> Token | None:
        """Return the token for requests, or None if the Hub has rejected it or the user has disabled it."""
        if get_hub_settings().no_implicit_token and not self.needs_login:
            return None
        if self.token and self.token.value in self.http.network.rejected_tokens:
            return None
        return self.token

    def check_online(self, subject: str) -> None:
        """Raise `RemoteUnavailableError`, naming `subject`, if HF_HUB_OFFLINE is set."""
        if self._offline:
            raise RemoteUnavailableError(
                f"{subject} is needed from the Hub, but HF_HUB_OFFLINE is set", "Unset HF_HUB_OFFLINE."
            )

    def check_access(self, commit: Commit, path: str) -> None:
        """Raise unless the user may download `path`. A gated repo lists its files for everyone."""
        self.http.fetch(
            self._create_endpoint(commit.repo_id), self._get_file_url(commit, path), commit.repo_id, method="HEAD"
        )

    def list_package_ids(self, owner: str) -> list[str]:
        """Return the ids of the packages of `owner` for suggestions. The list is empty after a failure."""
        with suppress_and_log(Error):
            return [summary["id"] for summary in self.search_packages(author=owner, limit=200)]
        return []

    def search_packages(self, tags: Sequence[str] = (), **query: object) -> list[dict[str, Any]]:
        """Return the Hub's summaries of the packages that have all `tags`, the most recently changed first."""
        expanded_fields = ["downloads", "lastModified", "private"]
        query |= {"filter": [PACKAGE_TAG, *tags], "sort": "lastModified", "expand": expanded_fields}
        url = f"{self.endpoint}/api/models?{urlencode(query, doseq=True)}"
        summaries, _ = self._fetch_json(url, "the list of packages", list)
        return [
            summary
            for summary in summaries
            if isinstance(summary, dict) and matches_definition("repo", str(summary.get("id")))
        ]

    def get_user_name(self) -> str:
        """Return the name of the token's account."""
        self.needs_login = True
        return str(self._fetch_json(f"{self.endpoint}/api/whoami-v2", "your account", dict)[0].get("name"))

    def _list_ref_names(self, repo_id: str, repo_type: str) -> list[str]:
        with suppress_and_log(Error):
            refs = self.list_refs(repo_id, repo_type)
            return [*refs.branches, *refs.tags]
        return ["main"]

    def _iter_paged_entries(self, first_url: str, repo_id: str) -> Iterator[dict[str, Any]]:
        url: str | None = first_url
        visited_urls = set()
        while url:
            entries, response = self._fetch_json(url, repo_id, list)
            if url in visited_urls or not all(isinstance(entry, dict) for entry in entries):
                raise self._create_invalid_response_error(repo_id)
            visited_urls.add(url)
            yield from entries
            next_url = response.links.get("next", {}).get("url")
            # A mirror may pass on the Hub's own link; the token must only go to the endpoint.
            url = f"{url.partition('?')[0]}?{next_url.partition('?')[2]}" if next_url else None

    def _parse_file_entry(self, commit: Commit, entry: Mapping[str, Any]) -> File:
        path = entry.get("path")
        size = entry.get("size")
        if not isinstance(path, str) or not is_safe_relative_path(path):
            raise Error(
                f"{commit.repo_id} lists a file outside its own directory: {path!r}", "Do not use this repo or mirror."
            )
        digest = get_listed_digest(entry)
        if not re.fullmatch(DIGEST_PATTERN, digest) or not isinstance(size, int) or not 0 <= size <= MAX_FILE_SIZE:
            self.check_access(commit, path)  # A gated repo hides its checksums from outsiders.
            raise self._create_invalid_response_error(commit.repo_id)
        return File(path, digest, size)

    def _fetch_json(self, url: str, subject: str, expected_type: type) -> tuple[Any, httpx2.Response]:
        response, body = self.http.fetch(self._create_endpoint(subject), url, subject, MAX_LISTING_BYTES)
        with suppress_and_log(ValueError, RecursionError):
            document = json.loads(body)
            if isinstance(document, expected_type):
                return document, response
        raise self._create_invalid_response_error(subject)

    def _get_file_url(self, commit: Commit, path: str) -> str:
        prefix = "" if commit.repo_type == "model" else f"{commit.repo_type}s/"
        return f"{self.endpoint}/{prefix}{commit.repo_id}/resolve/{commit.commit}/{quote(path)}"

    def _create_endpoint(self, repo_id: str) -> _RepoEndpoint:
        self.check_online(repo_id)
        return _RepoEndpoint(self, repo_id)

    def _create_invalid_response_error(self, subject: str) -> RemoteUnavailableError:
        return RemoteUnavailableError(
            f"{self.endpoint} does not respond like a Hub when asked about {subject}",
            "Check HF_ENDPOINT, and whether a proxy wants you to log in.",
        )


@dataclass(frozen=True)
class _RepoEndpoint:
    hub: HubClient
    repo_id: str

    @property
    def url(self) -> str:
        return self.hub.endpoint

    def get_auth_headers(self) -> Mapping[str, str]:
        token = self.hub.get_request_token()
        return {"Authorization": f"Bearer {token.value}"} if token else {}

    def create_http_error(self, response: httpx2.Response) -> Exception:
        status = response.status_code
        code = response.headers.get("X-Error-Code")
        message = response.headers.get("X-Error-Message", "")
        token = self.hub.token
        is_token_invalid = status == 401 and (not code or message.startswith("Invalid credentials"))
        if token and is_token_invalid and "Authorization" in response.request.headers:
            self._reject_token(token)
            final_error = AuthenticationError("The Hub rejects your token", "Run `tt-model login`.")
            return RetryableError("trying without the token", delay=0, final_error=final_error)
        token_hint = self._describe_token()
        page_url = f"{self.url}/{self.repo_id}" if matches_definition("repo", self.repo_id) else self.url
        if code == "GatedRepo":
            return AuthenticationError(
                f"{self.repo_id} is gated, and you have no access to its files",
                f"Accept its licence at {page_url}, then run `tt-model login` as that user. {token_hint}",
            )
        if code == "RevisionNotFound":
            return NoSuchRevisionError(f"{self.repo_id} has no such revision", "Pull the package again with @main.")
        if code == "EntryNotFound":
            commit, _, path = response.url.path.partition("/resolve/")[2].partition("/")
            return _create_missing_file_error(self.repo_id, commit, path)
        if code == "RepoNotFound" or status in (401, 404):
            return NoSuchRepoError(
                f"{self.repo_id} is not on the Hub, or is private",
                f"Check the name; for a private repo, run `tt-model login`. {token_hint}",
            )
        error_type = AuthenticationError if status == 403 else Error
        return error_type(
            f"The Hub rejects the request for {self.repo_id} with HTTP {status}: {message or response.reason_phrase}",
            f"Check your access at {page_url}. {token_hint}",
        )

    def _reject_token(self, token: Token) -> None:
        rejected_tokens = self.hub.http.network.rejected_tokens
        if token.value not in rejected_tokens:
            rejected_tokens.add(token.value)
            warning = f"The Hub does not accept the token from {token.source}; continuing without it"
            self.hub.http.report(MessageEvent(warning, warning=True))

    def _describe_token(self) -> str:
        token = self.hub.token
        if not token:
            return "No token was sent."
        if token.value in self.hub.http.network.rejected_tokens:
            return f"The Hub does not accept the token from {token.source}."
        if not self.hub.get_request_token():
            return "No token was sent, because HF_HUB_DISABLE_IMPLICIT_TOKEN is set."
        return f"The token came from {token.source}."


class _CardValidationEndpoint(_RepoEndpoint):
    def create_http_error(self, response: httpx2.Response) -> Exception:
        with suppress_and_log(ValueError, LookupError, TypeError):
            problems = [str(error["message"]) for error in json.loads(read_body(response, MAX_BYTES))["errors"]]
            fix = "Fix the recipe's `card` and package again, or fix the README.md itself."
            return InvalidFileError("The Hub rejects the front matter of README.md", fix, problems)
        return RemoteNotFoundError(f"{self.url} does not check cards", "The commit checks it.")


def _create_missing_file_error(repo_id: str, commit: str, path: str) -> RemoteFileNotFoundError:
    return RemoteFileNotFoundError(
        f"{repo_id} has no {path} at {shorten_digest(commit)}", "Ask its author to push it again."
    )

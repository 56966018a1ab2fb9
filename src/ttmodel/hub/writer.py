"""Writes to the Hub through huggingface_hub."""

from collections.abc import Callable, Collection, Iterable, Sequence
from pathlib import Path

import httpx2
from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, login
from huggingface_hub.errors import HfHubHTTPError, RevisionNotFoundError

from ttmodel.errors import (
    AuthenticationError,
    ConflictError,
    Error,
    RemoteUnavailableError,
    UploadError,
    suppress_and_log,
)
from ttmodel.hub import library
from ttmodel.hub.client import Commit, HubClient
from ttmodel.hub.token import HUB_TOKEN_VARIABLES, find_token
from ttmodel.hub.xet_uploads import XetUploads
from ttmodel.transfer.checksums import matches_file
from ttmodel.transfer.retry import RetryableError
from ttmodel.utils.formatting import format_count, shorten_digest

LARGE_FILE_BYTES = 1_000_000
MAX_FILES_PER_COMMIT = 250
FORBIDDEN_DIRECTORIES = {".cache", ".git"}


class OutdatedParentError(ConflictError):
    """The repo has a newer commit than the parent of the commit that was sent."""


def save_token(hub: HubClient, value: str) -> str:
    """Check a token with the Hub, store it where huggingface_hub does, and return the user's name."""
    hub.check_online("Your account")
    library.configure_hub_library(hub.http)
    try:
        name = str(HfApi(hub.endpoint).whoami(value)["name"])
        login(value, skip_if_logged_in=False)
    except HfHubHTTPError, ValueError:
        raise AuthenticationError(
            "The Hub does not accept this token", f"Create one at {hub.endpoint}/settings/tokens."
        ) from None
    return name


class HubWriter:
    """Creates one repo, and writes its files, commits and tags."""

    def __init__(self, hub: HubClient, repo_id: str, branch_point: str | None = None) -> None:
        """With `branch_point`, commits go to a temporary branch that all pushes onto that commit share."""
        if not hub.token:
            raise AuthenticationError(
                f"Writing to {repo_id} needs a Hub token", "Run `tt-model login`, or set HF_TOKEN."
            )
        self._hub = hub
        self._repo_id = repo_id
        self.branch = f"tt-model-{shorten_digest(branch_point)}" if branch_point else None
        self._branch_point = branch_point
        self._was_branch_created = False
        self._xet_uploads = XetUploads(repo_id)
        self._additions: list[CommitOperationAdd] = []
        self._contents: dict[str, Path | bytes] = {}
        self._token_was_accepted = False
        hub.needs_login = True
        library.configure_hub_library(hub.http)

    def check(self, paths: Iterable[str], card: str) -> None:
        """Raise now for what the Hub would otherwise reject after the repo is created and the image is uploaded."""
        forbidden_paths = [path for path in paths if FORBIDDEN_DIRECTORIES & set(path.split("/"))]
        if forbidden_paths:
            raise UploadError(
                "The Hub accepts no file in a directory named .cache or .git",
                "Remove that directory from the package, or run `tt-model package` again.",
                forbidden_paths[:5],
            )
        self._hub.check_card(card)

    def create(self, private: bool) -> None:
        """Create the repo unless it exists."""
        self._call("create the repo", lambda api: api.create_repo(self._repo_id, private=private, exist_ok=True))

    def set_private(self, private: bool) -> None:
        """Set the visibility of the repo."""
        self._call("change its visibility", lambda api: api.update_repo_settings(self._repo_id, private=private))

    def set_tag(self, tag: str, commit: str, replacing: bool) -> None:
        """Point `tag` at `commit`. The Hub cannot move a tag, so with `replacing` the old one is deleted first.

        Each request can be retried after it has succeeded.
        """

        def delete_old_tag(api: HfApi) -> None:
            with suppress_and_log(RevisionNotFoundError):
                api.delete_tag(self._repo_id, tag=tag)

        if replacing:
            self._call(f"delete the tag {tag}", delete_old_tag)
        self._call(
            f"create the tag {tag}", lambda api: api.create_tag(self._repo_id, tag=tag, revision=commit, exist_ok=True)
        )
        if self._hub.resolve(self._repo_id, tag).commit != commit:
            raise ConflictError(
                f"The files were pushed, but someone else has just created the tag {tag} in {self._repo_id}",
                "Push again with another tag, or add --force to move this one.",
            )

    def remove_branch(self) -> None:
        """Delete the temporary branch, if there is one. A failure is ignored."""
        branch = self.branch
        if branch:
            with suppress_and_log(Error):  # The push has succeeded, and the branch does no harm.
                self._call("delete a branch", lambda api: api.delete_branch(self._repo_id, branch=branch))

    def add(self, path: str, content: Path | bytes) -> None:
        """Add a file to the next commit. A large one is uploaded now, and the Hub keeps it even without a commit."""
        addition = CommitOperationAdd(path, content)
        self._additions.append(addition)
        self._contents[path] = content
        if addition.upload_info.size >= LARGE_FILE_BYTES:
            self._upload(f"upload {path}", [addition])

    def commit(self, message: str, parent: str, deleted: Collection[str] = ()) -> str:
        """Commit the added and the `deleted` files. Return the new commit, or `parent` if nothing has changed.

        The Hub gives a commit 60 seconds, so a large `code/`, which no pull reads, is sent first in separate commits.
        """
        if not self._additions and not deleted:
            return parent
        code_additions = [addition for addition in self._additions if addition.path_in_repo.startswith("code/")]
        other_additions = [addition for addition in self._additions if not addition.path_in_repo.startswith("code/")]
        while len(code_additions) > MAX_FILES_PER_COMMIT:
            parent = self._commit(f"{message} (part of the code)", parent, code_additions[:MAX_FILES_PER_COMMIT], ())
            del code_additions[:MAX_FILES_PER_COMMIT]
        return self._commit(message, parent, [*code_additions, *other_additions], deleted)

    def _ensure_branch(self) -> None:
        """Create the temporary branch, if this writer uses one and has not created it yet."""
        branch = self.branch
        if branch and not self._was_branch_created:
            self._call(
                "create a branch",
                lambda api: api.create_branch(self._repo_id, branch=branch, revision=self._branch_point, exist_ok=True),
            )
            self._was_branch_created = True

    def _upload(self, operation: str, additions: Sequence[CommitOperationAdd]) -> None:
        """Prepare `additions` for a commit, and upload the large ones.

        The library silently drops the files that the repo's .gitignore matches, so this sends one that matches none.
        It also drops those that `revision` already has, so that must be the branch which gets the commit.
        """

        def upload_files(api: HfApi) -> None:
            with self._xet_uploads.handle_failures(additions):
                api.preupload_lfs_files(
                    self._repo_id, additions, revision=self.branch, free_memory=False, gitignore_content="#"
                )

        self._ensure_branch()
        self._call(operation, upload_files, uses_links=True)

    def _commit(
        self, message: str, parent: str, additions: Sequence[CommitOperationAdd], deleted: Collection[str]
    ) -> str:
        self._upload("upload the files", additions)
        deletions = [CommitOperationDelete(path, is_folder=False) for path in deleted]
        operations: list[CommitOperationAdd | CommitOperationDelete] = [*additions, *deletions]
        try:
            new_commit = self._call(
                "commit",
                lambda api: api.create_commit(
                    self._repo_id, operations, commit_message=message, revision=self.branch, parent_commit=parent
                ),
            ).oid
        except OutdatedParentError, RemoteUnavailableError:
            # A commit may succeed although its request timed out. The retry then finds that the parent is outdated.
            new_commit = self._hub.resolve(self._repo_id, self.branch).commit
            if new_commit == parent or self._find_uncommitted_paths(new_commit, additions, deleted):
                raise
            return new_commit
        uncommitted_paths = self._find_uncommitted_paths(new_commit, additions, deleted)
        if uncommitted_paths:
            raise UploadError(
                f"The Hub did not commit {format_count(len(uncommitted_paths), 'file')} of the push to {self._repo_id}",
                "If the repo has a .gitignore that matches them, remove that rule. Then push again.",
                uncommitted_paths[:5],
            )
        return new_commit

    def _find_uncommitted_paths(
        self, commit: str, additions: Sequence[CommitOperationAdd], deleted: Collection[str]
    ) -> list[str]:
        remote_files = {file.path: file for file in self._hub.iter_files(Commit(self._repo_id, commit))}

        def is_committed(addition: CommitOperationAdd) -> bool:
            file = remote_files.get(addition.path_in_repo)
            if not file or file.size != addition.upload_info.size:
                return False
            if file.digest.startswith("sha256:"):
                return file.hex == addition.upload_info.sha256.hex()
            return matches_file(self._contents[file.path], file)

        missing_paths = [addition.path_in_repo for addition in additions if not is_committed(addition)]
        return missing_paths + sorted(remote_files.keys() & deleted)

    def _call[T](self, operation: str, action: Callable[[HfApi], T], *, uses_links: bool = False) -> T:
        """Run `action` with retries. Each attempt gets the token and upload links again, because both can expire."""

        def call_once() -> T:
            token = find_token(self._hub.http.network.settings)
            self._hub.token = token
            try:
                return action(HfApi(self._hub.endpoint, token=token.value if token else False))
            except (httpx2.HTTPError, RuntimeError, ValueError, ConnectionError) as error:
                is_renewable = uses_links or self._token_was_accepted
                token_source = token.source if token else "nowhere"
                raise self._convert_error(operation, error, token_source, is_renewable=is_renewable) from error

        result = self._hub.http.run_with_retries(f"{self._repo_id}: {operation}", call_once)
        self._token_was_accepted = True
        return result

    def _convert_error(
        self, operation: str, error: BaseException, token_source: str, *, is_renewable: bool
    ) -> Exception:
        """Convert an error of the library, which wraps a failed upload in a RuntimeError and a card in a ValueError."""
        while isinstance(error, RuntimeError) and error.__cause__:
            error = error.__cause__
        if isinstance(error, Error):
            return error
        if isinstance(error, httpx2.RequestError):
            return self._hub.http.convert_request_error(error)
        if isinstance(error, ValueError) and not isinstance(error, httpx2.HTTPError):
            return UploadError(
                f"The Hub refuses to {operation}: {error}", "Fix that in the recipe's `card`, and package again."
            )
        if not isinstance(error, (HfHubHTTPError, httpx2.HTTPStatusError)) or error.response.is_server_error:
            return RetryableError(f"the upload failed ({type(error).__name__})")
        status = error.response.status_code
        reason = getattr(error, "server_message", None) or error.response.reason_phrase
        if status == 412:
            return OutdatedParentError(
                f"Someone else has just changed {self._repo_id}", "Review their commit, then run this again."
            )
        if status not in (401, 403):
            return UploadError(
                f"The Hub refuses to {operation} (HTTP {status}): {reason}", "Fix that, then run this again."
            )
        if "storage limit" in reason:
            fix = "Free some storage in your Hub account, or push with --public."
            return UploadError(f"The Hub refuses to {operation} in {self._repo_id}: {reason}", fix)
        renewal_hint = "Set it to" if token_source in HUB_TOKEN_VARIABLES else "Run `tt-model login` with"
        access_error = AuthenticationError(
            f"The Hub does not let you {operation} in {self._repo_id} (HTTP {status}): {reason}",
            f"The token came from {token_source}. {renewal_hint} a token that can write there, and run this again.",
        )
        return RetryableError("renewing the credentials", final_error=access_error) if is_renewable else access_error

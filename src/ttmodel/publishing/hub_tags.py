"""Moves a tag on the Hub to a commit with new attachments, without undoing an overlapping push.

A commit is a compare-and-swap on its branch, but a tag is deleted and created unconditionally. Overlapping pushes
therefore commit to the same branch, and each of them checks that branch again after it has written the tag.
"""

from collections.abc import Collection

from ttmodel.errors import ConflictError, RemoteNotFoundError, suppress_and_log
from ttmodel.manifest.mirror import PINS_FILE
from ttmodel.remotes.attachments import is_attachment
from ttmodel.utils.formatting import shorten_digest
lazy from ttmodel.hub.client import Commit, HubClient
lazy from ttmodel.hub.writer import HubWriter
lazy from ttmodel.manifest.file import File


def find_commit(hub: HubClient, repo_id: str, revision: str) -> Commit | None:
    """Return the commit of a branch or a tag, or None if `revision` does not exist."""
    with suppress_and_log(RemoteNotFoundError):
        return hub.resolve(repo_id, revision)
    return None


def list_files_by_path(hub: HubClient, commit: Commit) -> dict[str, File]:
    """Return all files at `commit`."""
    return {file.path: file for file in hub.iter_files(commit)}


def is_same_version(hub: HubClient, first: Commit, second: Commit) -> bool:
    """Return whether two commits differ only in their attachments, and in the pins that the first attachment adds."""

    def list_content_files(commit: Commit) -> dict[str, File]:
        return {file.path: file for file in hub.iter_files(commit) if not is_attachment(file.path)}

    first_files = list_content_files(first)
    second_files = list_content_files(second)
    if PINS_FILE not in first_files or PINS_FILE not in second_files:
        first_files.pop(PINS_FILE, None)
        second_files.pop(PINS_FILE, None)
    return first_files == second_files


def advance_tag(hub: HubClient, writer: HubWriter, tag: str, target: Commit, merged_commits: Collection[str]) -> str:
    """Point `tag` at `target`, or at a later commit of its version on the writer's branch, and return that commit.

    `merged_commits` are those whose attachments `target` has. It raises if another push has moved `tag` elsewhere.
    """
    while True:
        tagged = find_commit(hub, target.repo_id, tag)
        if not tagged or tagged.commit != target.commit:
            if tagged and tagged.commit not in merged_commits:
                raise ConflictError(
                    f"Another push has just moved the tag {tag} of {target.repo_id} to {shorten_digest(tagged.commit)}",
                    "The tag keeps that push. Review it, then run this again.",
                )
            writer.set_tag(tag, target.commit, replacing=bool(tagged))
        head = find_commit(hub, target.repo_id, writer.branch or "main")
        if not head or head.commit == target.commit or not is_same_version(hub, target, head):
            return target.commit
        merged_commits = [*merged_commits, target.commit]
        target = head

"""Pins refs and fetches commits. Git runs on the host, so it can use the author's keys, which no build sees."""

import os
import re
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path

from ttmodel.builder.addresses import strip_credentials
from ttmodel.builder.recipe.sources import GitSource
from ttmodel.errors import BuildError, format_suggestions
from ttmodel.manifest.model import is_commit
from ttmodel.utils.filesystem import remove_tree

_REQUIREMENT = re.compile(r"\bgit\+(?P<repo>\w+://[^/\s]*/[^@#\s;]+)(?:@(?P<ref>[^#\s;]+))?")
# A hook or a `git bisect run` that calls tt-model has these set for its own repository.
_REPOSITORY_VARIABLES = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_OBJECT_DIRECTORY", "GIT_COMMON_DIR")
_ENVIRONMENT = ("GIT_TERMINAL_PROMPT=0", "GIT_OPTIONAL_LOCKS=0", "GIT_LITERAL_PATHSPECS=1")


def query_git(directory: Path, *arguments: str) -> str | None:
    """Run git and return its output, or None if it fails."""
    process = _run_git(directory, arguments)
    return None if process.returncode else os.fsdecode(process.stdout).removesuffix("\n")


def resolve_commit(source: GitSource, field: str) -> str:
    """Return the commit that the ref of `source` points to now. An abbreviated commit is returned unchanged."""
    if source.sha or is_commit(source.ref):
        return source.sha or source.ref
    ref_listing = _run_checked(Path(), ["ls-remote", "--", source.repo], source, field)
    commits = {}
    for line in ref_listing.splitlines():
        object_id, _, ref_name = line.partition("\t")
        commits[ref_name] = object_id
    for prefix in ("", "refs/", "refs/tags/", "refs/heads/"):  # The order in which git resolves a ref.
        commit = commits.get(f"{prefix}{source.ref}^{{}}") or commits.get(prefix + source.ref)
        if commit:
            return commit
    if re.fullmatch("[0-9a-f]{7,39}", source.ref):
        return source.ref
    names = (name.split("/", 2)[2] for name in commits if re.fullmatch("refs/(heads|tags)/[^^]+", name))
    suggestions = format_suggestions(source.ref, names)
    raise BuildError(
        f"{field}: {strip_credentials(source.repo)} has no branch or tag `{source.ref}`",
        f"{suggestions}A branch may be deleted after it is merged, but a commit id stays valid.",
    )


def pin_requirement(requirement: str, field: str) -> str:
    """Replace the branch in `NAME @ git+URL@BRANCH` with its commit, so that a cached step cannot keep an old one."""
    if requirement.lstrip().startswith("#") or "${" in requirement:
        return requirement

    def pin_match(match: re.Match[str]) -> str:
        source = GitSource(match["repo"], match["ref"] or "HEAD")
        return f"git+{source.repo}@{resolve_commit(source, field)}"

    return _REQUIREMENT.sub(pin_match, requirement)


def check_out(source: GitSource, field: str, directory: Path) -> None:
    """Check out the commit of `source` and its submodules in `directory`. An existing checkout is updated."""
    commit = resolve_commit(source, field)
    remote = str(Path(source.repo).resolve()) if Path(source.repo).exists() else source.repo
    # The marker is missing if a build was killed, which may have left git's locks or an incomplete submodule.
    marker = directory / ".git/tt-model-whole"
    if not marker.exists() or query_git(directory, "config", "remote.origin.url") != remote:
        remove_tree(directory)
        directory.mkdir(parents=True)
        _run_checked(directory, ["init", "--quiet"], source, field)
        _run_checked(directory, ["remote", "add", "--", "origin", remote], source, field)
    marker.unlink(missing_ok=True)
    try:
        _update_checkout(directory, commit, source, field)
    except BuildError:
        marker.touch()
        raise
    marker.touch()


def _update_checkout(directory: Path, commit: str, source: GitSource, field: str) -> None:
    def run_command(*arguments: str) -> None:
        _run_checked(directory, arguments, source, field)

    if not (query_git(directory, "rev-parse", "HEAD") or "").startswith(commit):
        # The history and its tags are needed for the version. File contents are fetched only for this commit.
        fetch_arguments = (
            "fetch",
            "--quiet",
            "--force",
            "--tags",
            "--no-recurse-submodules",
            "--filter=blob:none",
            "origin",
        )
        has_fetched = is_commit(commit) and query_git(directory, *fetch_arguments, commit) is not None
        if not has_fetched:
            run_command(*fetch_arguments)
        if query_git(directory, "rev-parse", "--verify", "--quiet", f"{commit}^{{commit}}") is None:
            raise BuildError(
                f"{field}: {strip_credentials(source.repo)} has no commit {commit}",
                "Push the commit to that repository. A squash or a rebase gives a commit a new id.",
            )
        run_command("checkout", "--quiet", "--force", "--detach", commit)
        run_command("clean", "--quiet", "-ffdx")
    run_command("submodule", "--quiet", "sync", "--recursive")
    run_command("submodule", "--quiet", "update", "--init", "--recursive", "--force")


def _run_checked(directory: Path, arguments: Sequence[str], source: GitSource, field: str) -> str:
    process = _run_git(directory, arguments)
    if process.returncode:
        output = strip_credentials(process.stderr.decode(errors="replace")).splitlines()
        raise BuildError(
            f"{field}: git cannot fetch {strip_credentials(source.repo)}",
            "Check the address, and that `git clone` of it works here without a prompt.",
            [line for line in output if line.strip()][-10:],
        )
    return os.fsdecode(process.stdout)


def _run_git(directory: Path, arguments: Sequence[str]) -> subprocess.CompletedProcess[bytes]:
    if not shutil.which("git"):
        raise BuildError("This recipe needs git, but git is not on PATH", "Install git.")
    env = ["/usr/bin/env", *(f"-u{name}" for name in _REPOSITORY_VARIABLES), *_ENVIRONMENT]
    command = [*env, "git", "-C", str(directory), *arguments]
    return subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, check=False)

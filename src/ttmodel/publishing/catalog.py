"""The catalog: the public repos on the Hub whose card has one tag."""

from dataclasses import dataclass

from ttmodel.cards.card import find_missing_catalog_fields
from ttmodel.cards.front_matter import CATALOG_TAG, decode_card, is_listed, set_catalog_tag
from ttmodel.errors import (
    InvalidFileError,
    RemoteFileNotFoundError,
    RemoteNotFoundError,
    UsageError,
    format_suggestions,
    suppress_and_log,
)
from ttmodel.manifest.hardware import VENDORS, parse_hardware
from ttmodel.manifest.model import CARD_FILE, MANIFEST_FILE, Manifest
from ttmodel.utils.formatting import format_list
lazy from ttmodel.events import Reporter
lazy from ttmodel.hub.client import Commit
lazy from ttmodel.manifest.reader import parse_manifest
lazy from ttmodel.packages.candidates import create_not_a_package_error
lazy from ttmodel.packages.targets import StagedTarget, Target, require_package_target
lazy from ttmodel.remotes.access import RemoteAccess
lazy from ttmodel.remotes.hub import HubSource


@dataclass(frozen=True)
class SearchResult:
    """A package on the Hub that matches a search."""

    id: str
    private: bool
    downloads: int
    last_modified: str | None


@dataclass(frozen=True)
class ListingResult:
    """The outcome of adding a repo to the catalog, or of removing it."""

    repo_id: str
    is_changed: bool


class Catalog:
    """Searches the Hub for packages, and adds repos to the catalog and removes them."""

    def __init__(self, *, remotes: RemoteAccess, reporter: Reporter) -> None:
        self._remotes = remotes
        self._reporter = reporter

    def search(self, query: str, *, limit: int, listed_only: bool, arch: str | None) -> list[SearchResult]:
        """Return at most `limit` packages whose id matches `query`. `arch` is an architecture or a hardware label."""
        tags = []
        if listed_only:
            tags.append(CATALOG_TAG)
        if arch:
            _check_arch(arch.lower())
            tags.append(arch.lower())
        return [
            SearchResult(
                id=repo["id"],
                private=bool(repo.get("private")),
                downloads=repo.get("downloads") or 0,
                last_modified=repo.get("lastModified"),
            )
            for repo in self._remotes.hub.search_packages(tags, search=query, limit=limit)
        ]

    def set_listing(self, target: Target, *, listed: bool) -> ListingResult:
        """Add the repo `target` to the catalog, or remove it. Adding a repo also makes it public."""
        repo_id = _require_hub_repo(target)
        writer = self._remotes.create_hub_writer(repo_id)
        head = self._remotes.hub.resolve(repo_id, None)
        if listed:
            check_listable(self.read_manifest(head))
        card = self._read_card(head)
        updated_card = set_catalog_tag(card, listed)
        is_changed = updated_card != card
        if is_changed:
            writer.add(CARD_FILE, updated_card.encode())
            writer.commit("List in the catalog" if listed else "Leave the catalog", head.commit)
        if listed and head.private:
            writer.set_private(False)
            self._reporter.info(f"{head.repo_id} is now public")
            is_changed = True
        return ListingResult(head.repo_id, is_changed)

    def is_listed(self, commit: Commit) -> bool:
        """Return whether the card at `commit` has the catalog's tag."""
        return is_listed(self._read_card(commit))

    def read_manifest(self, commit: Commit) -> Manifest:
        """Return the manifest at `commit`. It raises if the repo is not a package."""
        try:
            manifest_bytes = HubSource(self._remotes.hub, commit).read(MANIFEST_FILE)
        except RemoteFileNotFoundError:
            raise create_not_a_package_error(commit.repo_id) from None
        return parse_manifest(manifest_bytes, f"The manifest of {commit.repo_id}")

    def _read_card(self, commit: Commit) -> str:
        """Return the card at `commit`, or "" if it is absent. An unreadable card raises, so it is never overwritten."""
        with suppress_and_log(RemoteNotFoundError):
            return decode_card(self._remotes.hub.read(commit, CARD_FILE), f"The {CARD_FILE} of {commit.repo_id}")
        return ""


def check_listable(manifest: Manifest) -> None:
    """Raise unless `manifest` has the card fields that the catalog requires. One without a `card` key is exempt."""
    if "card" not in manifest.document["container"]:
        return
    missing_fields = " and ".join(find_missing_catalog_fields(manifest))
    if missing_fields:
        raise InvalidFileError(
            f"A listed package must describe its performance and limitations; this one lacks {missing_fields}",
            "Add that to the recipe, package again, and push. A package that is not listed does not need it.",
        )


def _check_arch(arch: str) -> None:
    if arch not in VENDORS and not parse_hardware(arch):
        raise UsageError(
            f"`{arch}` is not an architecture", f"{format_suggestions(arch, VENDORS)}Use one of {format_list(VENDORS)}."
        )


def _require_hub_repo(target: Target) -> str:
    package_target = require_package_target(target)
    if isinstance(package_target, StagedTarget):
        raise UsageError(f"{target} is a staged directory", "Use its ORG/NAME on the Hub, or push it with --publish.")
    reference = package_target.reference
    if reference.is_short_name or reference.is_registry or reference.revision:
        raise UsageError(f"{target} is not a repo on the Hub", "Use ORG/NAME.")
    return reference.name

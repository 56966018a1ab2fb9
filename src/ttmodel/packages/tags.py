"""`versions`: the tags of a package on the Hub or in a registry, with the newest first."""

from dataclasses import dataclass, replace

from ttmodel.errors import Error, RemoteNotFoundError, UsageError, suppress_and_log
from ttmodel.manifest.model import MANIFEST_FILE
from ttmodel.manifest.reader import parse_manifest
from ttmodel.manifest.reference import Reference
from ttmodel.manifest.release import Release, get_tag_sort_key
from ttmodel.packages.targets import STARTER_IDS, Target
from ttmodel.remotes.release import read_release
from ttmodel.transfer.copy import MAX_CONNECTIONS
from ttmodel.trust.timestamps import is_postdated, parse_timestamp
from ttmodel.utils.concurrency import map_concurrently
lazy from ttmodel.events import Reporter
lazy from ttmodel.packages.lookup import PackageLookup
lazy from ttmodel.remotes.access import RemoteAccess
lazy from ttmodel.remotes.hub import HubSource
lazy from ttmodel.remotes.registry import RegistrySource
lazy from ttmodel.remotes.repository import Repository
lazy from ttmodel.remotes.tag_journal import RECORD_PREFIX
lazy from ttmodel.storage import LocalStorage

type _Order = tuple[str, int]
"""A date, and a position among equal dates. It is larger for a newer revision."""


@dataclass(frozen=True)
class TagInfo:
    """One tag of a package, with the date and the notes of its release if it names one."""

    tag: str
    revision: str
    date: str | None
    notes: str | None
    installed: bool


@dataclass(frozen=True)
class _RemoteTag:
    name: str
    revision: str
    release: Release | None
    date: str | None = None
    """The date of the commit or of the build, for a tag that names no release."""
    order: _Order = ("", 0)


class TagLister:
    """Lists the tags of a package in its remote."""

    def __init__(
        self, *, reporter: Reporter, storage: LocalStorage, remotes: RemoteAccess, lookup: PackageLookup
    ) -> None:
        self._reporter = reporter
        self._storage = storage
        self._remotes = remotes
        self._lookup = lookup

    def list_tags(self, target: Target | None) -> tuple[str, list[TagInfo]]:
        """Return the id of the package that `target` names, and its tags with the newest first."""
        reference = self._lookup.get_reference(target)
        starter = STARTER_IDS.get(reference.name)
        if starter:
            raise UsageError(
                f"{starter} ships with tt-model, and has no releases", "Upgrade tt-model to get a newer one."
            )
        installed = self._storage.index.get_if_valid(reference.name)
        installed_revision = installed.current.revision if installed else None
        with self._reporter.scope(reference.name):
            tags = self._list_registry_tags(reference) if reference.is_registry else self._list_hub_tags(reference.name)
        revisions_by_tag = {tag.name: tag.revision for tag in tags}

        def describe_tag(tag: _RemoteTag) -> TagInfo:
            is_installed = tag.revision == installed_revision
            release = tag.release
            # A later commit may still contain the file of the release before it.
            if release and revisions_by_tag.get(release.tag, tag.revision) == tag.revision:
                return TagInfo(tag.name, tag.revision, release.date, release.notes or None, is_installed)
            return TagInfo(tag.name, tag.revision, tag.date, None, is_installed)

        return reference.name, [describe_tag(tag) for tag in sorted(tags, key=_get_sort_key, reverse=True)]

    def _list_hub_tags(self, repo_id: str) -> list[_RemoteTag]:
        """The order is that of the commits, because an author's clock and the Hub's may disagree."""
        hub = self._remotes.hub

        def read_tag(name: str) -> _RemoteTag:
            commit = hub.resolve(repo_id, name)
            release = read_release(HubSource(hub, commit), f"{repo_id}@{name}", self._reporter.emit)
            return _RemoteTag(name, commit.commit, release)

        tags = map_concurrently(read_tag, hub.list_refs(repo_id).tags, MAX_CONNECTIONS)
        orders = self._read_commit_orders(repo_id, {tag.revision for tag in tags})
        ordered_tags = []
        for tag in tags:
            order = orders.get(tag.revision, tag.order)
            ordered_tags.append(replace(tag, date=order[0] or None, order=order))
        return ordered_tags

    def _read_commit_orders(self, repo_id: str, commits: set[str]) -> dict[str, _Order]:
        """Git's dates are whole seconds, so the position in the history decides between equal ones."""
        orders: dict[str, _Order] = {}
        with suppress_and_log(Error):  # A mirror of the Hub may not serve histories.
            for start in ("main", *commits):
                if commits <= orders.keys() or start in orders:
                    continue
                for position, (commit, date) in enumerate(self._remotes.hub.iter_commits(repo_id, start)):
                    orders.setdefault(commit, (_normalize_date(date) or "", -position))
                    if commit == start or commits <= orders.keys():
                        break
        return orders

    def _list_registry_tags(self, reference: Reference) -> list[_RemoteTag]:
        """A registry stores no dates. `latest` is listed only if no other tag has its digest."""
        repository = Repository(self._remotes.http, reference.repository)

        def read_tag(name: str) -> _RemoteTag | None:
            return self._read_registry_tag(RegistrySource(repository, name), name, f"{reference.name}:{name}")

        names = [name for name in repository.list_tags() if not name.startswith(RECORD_PREFIX)]
        tags = list(filter(None, map_concurrently(read_tag, names, MAX_CONNECTIONS)))
        latest = reference.default_revision
        tagged_revisions = {tag.revision for tag in tags if tag.name != latest}
        return _reorder_postdated([tag for tag in tags if tag.name != latest or tag.revision not in tagged_revisions])

    def _read_registry_tag(self, source: RegistrySource, name: str, label: str) -> _RemoteTag | None:
        """Return None for a tag that names something other than a package, such as an image or a signature."""
        try:
            if MANIFEST_FILE not in source.files:
                return None
        except RemoteNotFoundError:  # A registry may still list a tag whose manifest was deleted.
            return None
        manifest_bytes = source.read(MANIFEST_FILE)
        release = read_release(source, label, self._reporter.emit, manifest_bytes)
        build_date = None
        with suppress_and_log(Error, KeyError, TypeError):
            build_date = _normalize_date(parse_manifest(manifest_bytes, label).document["producer"]["created_at"])
        date = release.date if release else build_date
        return _RemoteTag(name, source.digest, release, build_date, (date or "", 0))


def _reorder_postdated(tags: list[_RemoteTag]) -> list[_RemoteTag]:
    """Give each tag that is dated in the future the order of the tag whose name precedes it."""
    reordered_tags = []
    order = ("", 0)
    for tag in sorted(tags, key=lambda tag: get_tag_sort_key(tag.name)):
        if not (tag.order[0] and is_postdated(tag.order[0])):
            order = tag.order
        reordered_tags.append(replace(tag, order=order))
    return reordered_tags


def _get_sort_key(tag: _RemoteTag) -> tuple[_Order, str, str]:
    """Among tags of the same date, numbers are compared by value, so that 1.10 is newer than 1.9."""
    release_date = tag.release.date if tag.release else ""
    return tag.order, release_date, get_tag_sort_key(tag.name)


def _normalize_date(text: object) -> str | None:
    """Return the timestamp `text` in UTC, in the format of a release's date."""
    date = parse_timestamp(text)
    return date.isoformat("T", "milliseconds") if date else None

"""Compares the payload of a push with the commits of a repo on the Hub."""

from collections.abc import Sequence

from ttmodel.cards.front_matter import set_catalog_tag
from ttmodel.events import ignore_event
from ttmodel.manifest.measurements import get_result_key
from ttmodel.manifest.mirror import PINS_FILE
from ttmodel.manifest.model import Manifest, is_commit
from ttmodel.manifest.release import RELEASE_FILE, Release
from ttmodel.publishing.hub_tags import list_files_by_path
from ttmodel.publishing.package_files import add_release, list_hub_files
from ttmodel.remotes.release import read_release
from ttmodel.transfer.checksums import matches_file
from ttmodel.utils.formatting import format_list
lazy from ttmodel.hub.client import Commit, HubClient
lazy from ttmodel.manifest.file import File
lazy from ttmodel.manifest.version import PackageVersion
lazy from ttmodel.packages.metadata import MetadataResolver
lazy from ttmodel.publishing.catalog import Catalog
lazy from ttmodel.publishing.payload import PushPayload
lazy from ttmodel.remotes.hub import HubSource
lazy from ttmodel.transfer.local import LocalSource

MAX_REPORTED_PATHS = 5


class CommitMatcher:
    """Finds the commits that already contain the version of one push, and so get only its attachments."""

    def __init__(
        self, payload: PushPayload, *, hub: HubClient, catalog: Catalog, metadata_resolver: MetadataResolver
    ) -> None:
        self._payload = payload
        self._hub = hub
        self._catalog = catalog
        self._metadata_resolver = metadata_resolver
        self._results_by_commit: dict[Commit, bool] = {}

    def find_matches(self, head: Commit, tagged: Commit | None) -> dict[Commit, str | None]:
        """Return the matching commits, each with the tag that moves with it. `tagged` is the commit of `--tag`."""
        payload = self._payload
        tag = payload.release_options.tag
        if tag and not (tagged and self._is_match(tagged)):
            return {}
        if not tag and payload.is_attaching and (payload.version.pin or self._is_match(head)):
            tag = self._find_version_tag(head)
            if tag:
                tagged = self._hub.resolve(head.repo_id, tag)
        tags_by_commit: dict[Commit, str | None] = {}
        if tagged and self._is_match(tagged):
            tags_by_commit[tagged] = tag
        if payload.is_attaching and self._is_match(head):
            tags_by_commit.setdefault(head, None)
        return tags_by_commit

    def _find_version_tag(self, head: Commit) -> str | None:
        """Return the tag that the version was pulled by, or else that of its release."""
        version = self._payload.version
        release = read_published_release(self._hub, head, version)
        for name in (version.pin, release.tag if release else None):
            if name and not is_commit(name) and name in self._hub.list_refs(head.repo_id).tags:
                return name
        return None

    def _is_match(self, commit: Commit) -> bool:
        if commit not in self._results_by_commit:
            self._results_by_commit[commit] = self._is_attach_only(commit) or self._has_same_files(commit)
        return self._results_by_commit[commit]

    def _is_attach_only(self, commit: Commit) -> bool:
        payload = self._payload
        if payload.release_options.notes is not None:
            published_release = read_published_release(self._hub, commit, payload.version)
            if payload.release_options.select_release(payload.version, published_release) is not published_release:
                return False
        return payload.is_attach_only(commit.repo_id, HubSource(self._hub, commit), self._metadata_resolver)

    def _has_same_files(self, commit: Commit) -> bool:
        """Return whether a push on top of `commit` would change only the attachments and the catalog listing."""
        payload = self._payload
        version = payload.version
        release = payload.release_options.select_release(version, read_published_release(self._hub, commit, version))
        source = add_release(payload.source, set_catalog_tag(payload.card, self._catalog.is_listed(commit)), release)
        remote_files = list_files_by_path(self._hub, commit)
        replaced_prefixes = list_replaced_prefixes(version.manifest, source, version.manifest)
        # The first attachment pins the weights, so the pins file is compared only if both sides have it.
        for path in remote_files:
            if path.startswith(replaced_prefixes) and path not in source.contents and path != PINS_FILE:
                return False
        for file in list_hub_files(version, source):
            remote_file = remote_files.get(file.path)
            if remote_file is None and file.path == PINS_FILE:
                continue
            if remote_file is None or not _has_same_content(file, source, remote_file):
                return False
        return True


def read_published_release(hub: HubClient, commit: Commit, version: PackageVersion) -> Release | None:
    """Return the release at `commit`, if it is a release of the manifest of `version`."""
    return read_release(HubSource(hub, commit), commit.repo_id, ignore_event, version.manifest_bytes)


def list_replaced_prefixes(
    manifest: Manifest, source: LocalSource, published_manifest: Manifest | None
) -> tuple[str, ...]:
    """Return the prefixes of the paths that a push of `source` replaces in a repo with `published_manifest`."""
    prefixes = ["image/", PINS_FILE, RELEASE_FILE]
    # An installed package has no `code/`, so the repo's stays if it is the same.
    has_code = any(path.startswith("code/") for path in source.contents)
    if has_code or not published_manifest or _get_code_digest(published_manifest) != _get_code_digest(manifest):
        prefixes.append("code/")
    if published_manifest:
        # An author may keep other files in evidence/, so only those that the published manifest names are replaced.
        prefixes.extend(file.path for file in published_manifest.evidence)
    return tuple(prefixes)


def describe_lost_content(
    manifest: Manifest, published_manifest: Manifest | None, replaced_paths: Sequence[str]
) -> str:
    """Return what the author may not expect to lose: files of a repo that was no package, or previous results."""
    if not published_manifest:
        description = format_list(replaced_paths[:MAX_REPORTED_PATHS])
        if len(replaced_paths) > MAX_REPORTED_PATHS:
            description += " and more"
        return description
    pushed_keys = {get_result_key(measurement.result) for measurement in manifest.extensions.measurements}
    published_keys = {get_result_key(measurement.result) for measurement in published_manifest.extensions.measurements}
    lost_keys = [key for key in published_keys - pushed_keys if key]
    return format_list(sorted(f"the {key[0]} result of {key[1]}" for key in lost_keys))


def _has_same_content(file: File, source: LocalSource, remote_file: File) -> bool:
    """Compare `file` in `source` with `remote_file`, whose checksum may be of another kind."""
    if remote_file.size != file.size:
        return False
    return remote_file.digest == file.digest or matches_file(source.contents[file.path], remote_file)


def _get_code_digest(manifest: Manifest) -> object:
    build_record = manifest.document["container"].get("built") or {}
    return build_record.get("code_sha256")

"""Pushes a package to a repo on the Hub."""

from collections.abc import Mapping

from ttmodel.cards.front_matter import set_catalog_tag
from ttmodel.errors import ConflictError, Error, suppress_and_log
from ttmodel.manifest.model import CARD_FILE
from ttmodel.packages.targets import NameTarget
from ttmodel.publishing.attachments import warn_of_dropped_signatures
from ttmodel.publishing.catalog import Catalog, check_listable
from ttmodel.publishing.hub_commits import (
    CommitMatcher,
    describe_lost_content,
    list_replaced_prefixes,
    read_published_release,
)
from ttmodel.publishing.hub_tags import advance_tag, find_commit, is_same_version, list_files_by_path
from ttmodel.publishing.package_files import add_release, list_hub_files
from ttmodel.publishing.payload import PushPayload, PushResult, UploadResult, upload_files
from ttmodel.remotes.attachments import is_attachment
from ttmodel.utils.formatting import shorten_digest
lazy from ttmodel.events import Reporter
lazy from ttmodel.hub.client import Commit, NoSuchRepoError
lazy from ttmodel.hub.writer import HubWriter
lazy from ttmodel.manifest.file import File
lazy from ttmodel.packages.metadata import MetadataResolver
lazy from ttmodel.publishing.registry import RegistryPublisher
lazy from ttmodel.remotes.access import RemoteAccess
lazy from ttmodel.remotes.hub import HubDestination, HubSource
lazy from ttmodel.transfer.local import LocalSource
lazy from ttmodel.transfer.protocols import Source


class HubPublisher:
    """Commits a package, or only its attachments, to a repo on the Hub."""

    def __init__(
        self,
        *,
        remotes: RemoteAccess,
        catalog: Catalog,
        metadata_resolver: MetadataResolver,
        registry_publisher: RegistryPublisher,
        reporter: Reporter,
    ) -> None:
        self._remotes = remotes
        self._catalog = catalog
        self._metadata_resolver = metadata_resolver
        self._registry_publisher = registry_publisher
        self._reporter = reporter

    def push(self, payload: PushPayload, repo_id: str, *, private: bool | None, publish: bool) -> PushResult:
        """Push `payload` to `repo_id`, which is created if necessary. `private=None` keeps its visibility.

        All checks precede the first change. An existing repo becomes private before the upload, or public after it.
        """
        tag = payload.release_options.tag
        writer = self._remotes.create_hub_writer(repo_id)
        head = self._find_head(repo_id)
        was_listed = head is not None and self._catalog.is_listed(head)
        is_listed = publish or (was_listed and not private)
        if is_listed:
            check_listable(payload.version.manifest)
        tagged = None
        matching_commits: dict[Commit, str | None] = {}
        if head:
            tagged = self._find_tagged_commit(head, tag)
            matching_commits = self._find_matching_commits(payload, repo_id, head, tagged)
        source = self._prepare_source(payload, head, is_listed=is_listed)
        writer.check(source.contents, source.read(CARD_FILE).decode(errors="replace"))

        if head is None:
            head = self._create_repo(writer, repo_id, is_private=private is not False)
        elif private and not head.private:
            writer.set_private(True)
            self._reporter.info(f"{repo_id} is now private" + (", and leaves the catalog" if was_listed else ""))
        self._registry_publisher.push_image(payload.version, source)
        if matching_commits:
            upload = self._attach_to_commits(payload, matching_commits, head)
            if tagged and upload.revision == tagged.commit:
                self._reporter.info(f"{repo_id} already has the release {tag}")
            if is_listed != was_listed:
                self._catalog.set_listing(NameTarget.from_id(repo_id), listed=is_listed)
                head = self._remotes.hub.resolve(repo_id, None)
        else:
            upload = self._commit_package(payload, source, writer, head)
            self._set_tag(writer, tag, upload.revision, tagged)
        if private is False and head.private:
            writer.set_private(False)
            self._reporter.info(f"{repo_id} is now public")
        is_private = head.private if private is None else private
        return PushResult(head.repo_id, upload.revision, upload.bytes_sent, is_private, is_listed, tag)

    def _find_head(self, repo_id: str) -> Commit | None:
        with suppress_and_log(NoSuchRepoError):
            return self._remotes.hub.resolve(repo_id, None)
        return None

    def _find_tagged_commit(self, head: Commit, tag: str | None) -> Commit | None:
        if not tag:
            return None
        hub = self._remotes.hub
        refs = hub.list_refs(head.repo_id)
        if tag in refs.branches:
            raise ConflictError(
                f"{head.repo_id} has a branch named {tag}, so @{tag} would be ambiguous", "Choose another tag."
            )
        if tag not in refs.tags:
            return None
        return hub.resolve(head.repo_id, tag)

    def _find_matching_commits(
        self, payload: PushPayload, repo_id: str, head: Commit, tagged: Commit | None
    ) -> dict[Commit, str | None]:
        """Return the commits that already contain the version. Without any, check that the push may replace one."""
        matcher = CommitMatcher(
            payload, hub=self._remotes.hub, catalog=self._catalog, metadata_resolver=self._metadata_resolver
        )
        matching_commits = matcher.find_matches(head, tagged)
        if matching_commits:
            return matching_commits
        if tagged:
            payload.release_options.check_can_move_tag(repo_id, tagged.commit)
        elif not payload.release_options.tag:
            payload.check_can_replace(repo_id)
        return {}

    def _prepare_source(self, payload: PushPayload, head: Commit | None, *, is_listed: bool) -> LocalSource:
        published_release = None
        if head:
            published_release = read_published_release(self._remotes.hub, head, payload.version)
        release = payload.release_options.select_release(payload.version, published_release)
        return add_release(payload.source, set_catalog_tag(payload.card, is_listed), release)

    def _create_repo(self, writer: HubWriter, repo_id: str, *, is_private: bool) -> Commit:
        writer.create(private=is_private)  # Private storage has a quota, which a public push must not need.
        head = self._remotes.hub.resolve(repo_id, None)
        self._reporter.info(f"Created {repo_id} as a private repo" if is_private else f"Created {repo_id}")
        return head

    def _set_tag(self, writer: HubWriter, tag: str | None, revision: str, previous: Commit | None) -> None:
        if not tag:
            return
        writer.set_tag(tag, revision, replacing=bool(previous))
        if previous:
            self._reporter.info(
                f"Moved the tag {tag} from {shorten_digest(previous.commit)} to {shorten_digest(revision)}"
            )

    def _commit_package(
        self, payload: PushPayload, source: LocalSource, writer: HubWriter, head: Commit
    ) -> UploadResult:
        """Commit the files of `source` and the attachments on top of `head`."""
        hub = self._remotes.hub
        manifest = payload.version.manifest
        remote_files = list_files_by_path(hub, head)
        published_manifest = None
        with suppress_and_log(Error):
            published_manifest = self._catalog.read_manifest(head)
        replaced_prefixes = list_replaced_prefixes(manifest, source, published_manifest)
        replaced_paths = [path for path in remote_files if path.startswith((*replaced_prefixes, CARD_FILE))]
        lost_content = describe_lost_content(manifest, published_manifest, replaced_paths)
        if lost_content:
            self._reporter.warn(
                f"This push replaces {lost_content}; the commit {shorten_digest(head.commit)} keeps that"
            )

        files: dict[File, Source] = dict.fromkeys(list_hub_files(payload.version, source), source)
        files |= payload.attachments.merge(head.repo_id, [HubSource(hub, head)])
        warn_of_dropped_signatures(self._reporter, [HubSource(hub, head)], {file.path for file in files})
        message = f"Push {payload.release_options.tag or manifest.image.tag} with tt-model"
        removed_prefixes = (*replaced_prefixes, *filter(is_attachment, remote_files))
        destination = HubDestination(writer, head.commit, remote_files, removed_prefixes, message)
        return upload_files(files, destination, self._reporter, label=f"Push to {head.repo_id}")

    def _attach_to_commits(
        self, payload: PushPayload, tags_by_commit: Mapping[Commit, str | None], head: Commit
    ) -> UploadResult:
        """Add the attachments to every commit, and return the revision that follows the first of them."""
        # `main` is last in `tags_by_commit`, and is updated first: an overlapping push reads it after writing the tag.
        uploads = [self._attach(payload, commit, tag, head) for commit, tag in reversed(list(tags_by_commit.items()))]
        return UploadResult(uploads[-1].revision, sum(upload.bytes_sent for upload in uploads))

    def _attach(self, payload: PushPayload, base: Commit, tag: str | None, head: Commit) -> UploadResult:
        """Commit the attachments on top of `base`. If `main`, at `head`, has advanced, only `tag` keeps them."""
        hub = self._remotes.hub
        repo_id = base.repo_id
        writer = self._remotes.create_hub_writer(repo_id, None if base == head else base.commit)
        parent = base
        merged_commits = [base]
        if writer.branch and payload.is_attaching:
            # An overlapping or interrupted push may have committed to either branch, and not yet moved the tag.
            parent = find_commit(hub, repo_id, writer.branch) or base
            merged_commits = [head, parent] if is_same_version(hub, base, head) else [parent]
        files = payload.attachments.merge(repo_id, [HubSource(hub, commit) for commit in merged_commits])
        files |= payload.create_pins_update(HubSource(hub, parent))
        if not files:
            return UploadResult(base.commit, 0)

        remote_files = list_files_by_path(hub, parent)
        replaced_paths = tuple(filter(is_attachment, remote_files))
        destination = HubDestination(writer, parent.commit, remote_files, replaced_paths, "Attach files with tt-model")
        upload = upload_files(files, destination, self._reporter, label=f"Push to {repo_id}")
        if not tag or upload.revision == base.commit:
            return upload
        merged_revisions = [commit.commit for commit in (base, *merged_commits)]
        tagged_revision = advance_tag(hub, writer, tag, Commit(repo_id, upload.revision), merged_revisions)
        if parent.commit == base.commit:  # Otherwise the push that created the branch may still have to read it.
            writer.remove_branch()
        return UploadResult(tagged_revision, upload.bytes_sent)

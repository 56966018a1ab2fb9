"""Writes a package to the tags of a registry without losing the work of an overlapping push.

After each write, a push reads the journal and the tags again. It finishes only when a tag includes its package after
its record was written. A later write by an overlapping push is therefore followed by a read that finds this
record. That push then merges the attachments if the version is the same, and otherwise restores the tag.
"""

import random
import time
from collections.abc import Callable, Sequence
from functools import partial

from ttmodel.errors import ConflictError, read_if_valid
from ttmodel.manifest.published_cache import CACHES_PREFIX, PublishedCache
from ttmodel.remotes.attachments import read_caches, read_signatures
from ttmodel.remotes.registry import RegistrySource, find_source
from ttmodel.remotes.repository import Repository, WriteRejectedError
from ttmodel.remotes.tag_journal import TagJournal
from ttmodel.utils.formatting import shorten_digest
lazy from ttmodel.events import Reporter

MAX_ROUNDS = 40
MAX_BACKOFF_SECONDS = 1.0

type UploadPackage = Callable[[Sequence[RegistrySource]], RegistrySource]
"""Uploads the package by digest, with those attachments of the listed packages that match it."""


class TagWriter:
    """Writes the tags of one push. Create it before the push reads any tag."""

    def __init__(self, repository: Repository, reporter: Reporter) -> None:
        self._repository = repository
        self._reporter = reporter
        self._initial_journal = TagJournal(repository)
        self._initial_journal.refresh()
        self._journal = TagJournal(repository)
        self._initial_sources: dict[str, RegistrySource | None] = {}
        self._sources_by_digest: dict[str, RegistrySource | None] = {}
        self._uploaded_digests: set[str] = set()
        self._initial_packages: list[RegistrySource] = []
        self._recorded_digests: dict[str, str] = {}
        self._can_record = True
        self.replaced_packages: list[RegistrySource] = []
        """The packages that the tags have named before and during `write_tags`, oldest first."""

    def get_initial_source(self, tag: str) -> RegistrySource | None:
        """Return what `tag` named when this push first read it."""
        if tag not in self._initial_sources:
            self._initial_sources[tag] = find_source(self._repository, tag)
        return self._initial_sources[tag]

    def has_record(self, tag: str) -> bool:
        """Return whether a previous push has written and recorded `tag`."""
        return bool(self._initial_journal.get_records(tag))

    def write_tags(
        self, required_tags: Sequence[str], optional_tags: Sequence[str], upload_package: UploadPackage
    ) -> RegistrySource:
        """Upload the package, write the tags in order, and return the package that the first required tag names.

        An optional tag is not changed if the registry rejects the write, or if another version has been pushed to it.
        """
        tags = list(dict.fromkeys((*required_tags, *optional_tags)))
        for tag in tags:
            self._add_replaced_packages(self._get_initial_packages(tag))
        self._initial_packages = list(self.replaced_packages)
        package = self._upload(upload_package)
        write_count = 0
        for _ in range(MAX_ROUNDS):
            self._journal.refresh()
            current_sources = {tag: find_source(self._repository, tag) for tag in tags}
            conflicting_tags = self._resolve_conflicts(current_sources, package, required_tags)
            tags = [tag for tag in tags if tag not in conflicting_tags]
            concurrent_sources: list[RegistrySource | None] = []
            for tag in tags:
                concurrent_sources += [*self._get_new_sources(tag), current_sources[tag]]
            if self._add_replaced_packages(concurrent_sources):
                package = self._upload(upload_package)
                continue
            outdated_tags = [tag for tag in tags if not self._is_included(package, current_sources[tag])]
            if outdated_tags:
                rejected_tags = self._set_tags(outdated_tags, package, required_tags)
                tags = [tag for tag in tags if tag not in rejected_tags]
                write_count += 1
                if write_count > 1:
                    time.sleep(random.uniform(0, MAX_BACKOFF_SECONDS))
            elif not self._append_records({tag: current_sources[tag] or package for tag in tags}):
                return current_sources[tags[0]] or package
        raise ConflictError(
            f"{self._repository.format_reference(tags[0])} does not hold this push after {MAX_ROUNDS} attempts",
            "Other pushes keep overwriting the tag, or a proxy caches it. Run the command again.",
        )

    def _get_initial_packages(self, tag: str) -> list[RegistrySource | None]:
        """Return the package at `tag`, and the last recorded one if an interrupted push has overwritten that."""
        source = self.get_initial_source(tag)
        records = self._initial_journal.get_records(tag)
        if source and records and records[-1].digest != source.digest:
            recorded_source = self._find_by_digest(records[-1].digest)
            if recorded_source and recorded_source.is_same_version(source):
                return [recorded_source, source]
        return [source]

    def _get_new_sources(self, tag: str) -> list[RegistrySource]:
        """Return the packages that have been recorded for `tag` since this push started, oldest first."""
        initial_records = self._initial_journal.get_records(tag)
        new_records = [record for record in self._journal.get_records(tag) if record not in initial_records]
        sources = [self._find_by_digest(record.digest) for record in new_records]
        return [source for source in sources if source]

    def _find_by_digest(self, digest: str) -> RegistrySource | None:
        if not self._sources_by_digest.get(digest):
            self._sources_by_digest[digest] = find_source(self._repository, digest)
        return self._sources_by_digest[digest]

    def _add_replaced_packages(self, sources: Sequence[RegistrySource | None]) -> bool:
        """Add the packages among `sources` to `replaced_packages`, and return whether any of them was new."""
        previous_count = len(self.replaced_packages)
        for source in filter(None, sources):
            known_digests = self._uploaded_digests | {package.digest for package in self.replaced_packages}
            if source.digest not in known_digests and source.is_package:
                self.replaced_packages.append(source)
        return len(self.replaced_packages) > previous_count

    def _upload(self, upload_package: UploadPackage) -> RegistrySource:
        package = upload_package(self.replaced_packages)
        self._uploaded_digests.add(package.digest)
        return package

    def _resolve_conflicts(
        self, current_sources: dict[str, RegistrySource | None], package: RegistrySource, required_tags: Sequence[str]
    ) -> list[str]:
        """Return the optional tags to which another version has been pushed. For a required tag it raises."""
        conflicts: dict[str, RegistrySource] = {}
        for tag, current in current_sources.items():
            new_sources = self._get_new_sources(tag)
            if current and self._is_conflict(tag, current, package):
                conflicts[tag] = current
            elif new_sources and self._is_conflict(tag, new_sources[-1], package):
                conflicts[tag] = self._restore_tag(tag)
        for tag, other in conflicts.items():
            cause = f"Another push has just written other files to {self._repository.format_reference(tag)}"
            if tag in required_tags:
                raise ConflictError(
                    f"{cause}, at {shorten_digest(other.digest)}",
                    "The tag keeps that push. Review it with `tt-model info`, then run this again.",
                )
            self._reporter.warn(f"{cause}, so that tag stays at {shorten_digest(other.digest)}")
        return list(conflicts)

    def _is_conflict(self, tag: str, source: RegistrySource, package: RegistrySource) -> bool:
        """Return whether `source` is neither the version of `package` nor the version that this push replaces."""
        if source.is_same_version(package):
            return False
        initial_source = self.get_initial_source(tag)
        return initial_source is None or not source.is_same_version(initial_source)

    def _restore_tag(self, tag: str) -> RegistrySource:
        """Undo a delayed write to `tag`. This write can be delayed too, so the journal is read again after it."""
        while True:
            recorded_source = self._get_new_sources(tag)[-1]
            recorded_source.set_tag(tag)
            self._journal.refresh()
            new_sources = self._get_new_sources(tag)
            if not new_sources or new_sources[-1] == recorded_source:
                return recorded_source

    def _is_included(self, package: RegistrySource, source: RegistrySource | None) -> bool:
        """Return whether `source` is `package`, or a push of its version that has merged all of its attachments."""
        if source is None:
            return False
        if source.digest == package.digest:
            return True
        previous_digests = self._uploaded_digests | {initial.digest for initial in self._initial_packages}
        if source.digest in previous_digests or not source.is_same_version(package):
            return False
        # The other push may have replaced a cache or a signature that both pushes read at the start.
        initial_caches = {*_read_cache_set(initial) for initial in self._initial_packages}
        return (
            self._has_signatures(source, package)
            and _read_cache_set(package) - initial_caches <= _read_cache_set(source)
            and all(path in source.files for path in package.files if not path.startswith(CACHES_PREFIX))
            and all(pin in source.readable_weights for pin in package.readable_weights)
            and source.unknown_descriptors.includes(package.unknown_descriptors)
        )

    def _has_signatures(self, source: RegistrySource, package: RegistrySource) -> bool:
        """Return whether `source` has every signature of `package`, or a new one by its key that covers its caches."""
        initial_signatures = {*read_signatures(initial) for initial in self._initial_packages}
        signatures_by_key = {signature.key_id: signature for signature in read_signatures(source)}
        for signature in read_signatures(package):
            other = signatures_by_key.get(signature.key_id)
            if other == signature:
                continue
            if other is None or other in initial_signatures:
                return False
            if not set(signature.statement.caches) <= set(other.statement.caches):
                return False
        return True

    def _set_tags(self, tags: Sequence[str], package: RegistrySource, required_tags: Sequence[str]) -> list[str]:
        """Point `tags` at `package`, and return the optional tags that the registry rejects."""
        rejected_tags = []
        for tag in tags:
            try:
                package.set_tag(tag)
            except WriteRejectedError as error:
                name = self._repository.format_reference(tag)
                if tag not in required_tags:
                    self._reporter.warn(f"The tag {name} was not moved, and may be immutable. {_format_reason(error)}")
                    rejected_tags.append(tag)
                elif self.get_initial_source(tag):
                    fix = f"If the tag {name} is immutable, push under a new tag. Otherwise: {error.fix}"
                    raise ConflictError(error.cause, fix, error.evidence) from None
                else:
                    raise
        return rejected_tags

    def _append_records(self, sources: dict[str, RegistrySource]) -> bool:
        """Record each tag whose last record has another digest, and return whether any record was attempted."""
        unrecorded_tags = [tag for tag, source in sources.items() if not self._is_recorded(tag, source.digest)]
        if not (unrecorded_tags and self._can_record):
            return False
        try:
            for tag in unrecorded_tags:
                self._journal.append_record(tag, sources[tag].digest)
                self._recorded_digests[tag] = sources[tag].digest
        except WriteRejectedError as error:
            self._can_record = False
            self._reporter.warn(
                "The record of this push was rejected, so an overlapping push may overwrite it unnoticed. "
                + _format_reason(error)
            )
        return True

    def _is_recorded(self, tag: str, digest: str) -> bool:
        """Return whether the last record of `tag` has `digest`. The registry's list of tags may lag behind a write."""
        if self._recorded_digests.get(tag) == digest:
            return True
        records = self._journal.get_records(tag)
        return bool(records) and records[-1].digest == digest


def _read_cache_set(package: RegistrySource) -> set[PublishedCache]:
    return set(read_if_valid(partial(read_caches, package, "the registry")) or ())


def _format_reason(error: WriteRejectedError) -> str:
    return " ".join((f"{error.cause}.", *error.evidence))

"""Finds the compile caches that are published with a package, and decides whether a fetched one is still valid."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

from ttmodel.errors import Error, RemoteNotFoundError, suppress_and_log
from ttmodel.manifest.published_cache import CACHES_PREFIX, PublishedCache
from ttmodel.manifest.reference import Reference
from ttmodel.transfer.protocols import Source
lazy from ttmodel.manifest.cache_key import CacheKey
lazy from ttmodel.manifest.version import PackageVersion
lazy from ttmodel.packages.policy import TrustPolicy
lazy from ttmodel.packages.sources import SourceFactory
lazy from ttmodel.packages.timeouts import call_with_timeout
lazy from ttmodel.remotes.access import RemoteAccess
lazy from ttmodel.remotes.attachments import read_caches, read_signatures
lazy from ttmodel.store.caches import CompileCache

CACHE_LOOKUP_TIMEOUT_SECONDS = 3
MIN_COMMIT_PREFIX_LENGTH = 7


@dataclass(frozen=True)
class CacheCandidate:
    """A published cache, with the source from which it can be fetched."""

    cache: PublishedCache
    source: Source
    signers: list[str] | None
    """The trusted keys that signed it. None if the trust policy rejects it."""
    revisions: list[str] = field(default_factory=list)
    """The revisions of the package that are known to list it."""


class PublishedCacheFinder:
    """Reads the list of published caches at a package's source, and applies the trust policy to it."""

    def __init__(self, *, remotes: RemoteAccess, source_factory: SourceFactory, trust_policy: TrustPolicy) -> None:
        self._remotes = remotes
        self._source_factory = source_factory
        self._trust_policy = trust_policy

    def copy_with_remotes(self, remotes: RemoteAccess) -> PublishedCacheFinder:
        """Return a finder that sends its requests through `remotes`."""
        source_factory = self._source_factory.copy_with_remotes(remotes)
        return PublishedCacheFinder(remotes=remotes, source_factory=source_factory, trust_policy=self._trust_policy)

    def list_candidates(self, version: PackageVersion, origin: Source | None = None) -> list[CacheCandidate]:
        """Return the published caches for any profile of `version`, the newest first.

        If `version` was just resolved at `origin`, no other source is read.
        """
        keys = set(map(version.get_cache_key, version.manifest.profiles))
        sources = [(origin, version.revision)] if origin else self._iter_sources(version)
        candidates: dict[PublishedCache, CacheCandidate] = {}
        for source, revision in sources:
            caches = [cache for cache in reversed(read_caches(source, version.id)) if cache.key in keys]
            signatures = []
            if caches and version.policy_enforced:
                signatures = [*read_signatures(source), *version.signatures]
            for cache in caches:
                signers = self._trust_policy.get_cache_signers(version, signatures, cache.digest)
                candidate = candidates.setdefault(cache, CacheCandidate(cache, source, signers))
                if revision:
                    candidate.revisions.append(revision)
        return list(candidates.values())

    def list_reachable_candidates(self, version: PackageVersion, key: CacheKey) -> list[CacheCandidate]:
        """Return the published caches for `key`. Raises `RemoteUnavailableError` if the source is slow."""

        def request_candidates(remotes: RemoteAccess) -> list[CacheCandidate]:
            all_candidates = self.copy_with_remotes(remotes).list_candidates(version)
            candidates = [candidate for candidate in all_candidates if candidate.cache.key == key]
            if candidates:
                _read_first_byte(candidates[0])  # The files may be on another host than their list.
            return candidates

        return call_with_timeout(self._remotes, version.id, request_candidates, CACHE_LOOKUP_TIMEOUT_SECONDS)

    def is_distrusted(self, version: PackageVersion, cache: CompileCache) -> bool:
        """Return whether `cache` was accepted on the signature of a key that has since left the trust policy."""
        signers = cache.metadata.get("signed_by")
        if not version.policy_enforced or not signers:
            return False
        return not self._trust_policy.are_keys_trusted(version, signers)

    def confirm_pinned_revision(self, version: PackageVersion, cache: CompileCache) -> bool:
        """Return False if `version` is pinned to a revision that does not list the published cache in `cache`.

        Revisions with the same cache key share `cache`, so a command for another revision may have fetched it. A
        revision that does list it is added to the metadata of `cache`, so that the source is read only once.
        """
        digest = cache.metadata.get("published")
        known_revisions = cache.metadata.get("published_revisions") or []
        if not digest or not _is_pinned_to_revision(version) or not may_have_published_caches(version):
            return True
        if version.revision in known_revisions:
            return True

        def request_caches(remotes: RemoteAccess) -> list[PublishedCache]:
            source = self._source_factory.copy_with_remotes(remotes).create_package_source(version)
            return read_caches(source, version.id)

        # If the source cannot be read, only a cache of an earlier release is accepted, which records no revisions.
        is_listed = not known_revisions
        if not self._remotes.is_offline:
            with suppress_and_log(Error):
                listed_caches = call_with_timeout(
                    self._remotes, version.id, request_caches, CACHE_LOOKUP_TIMEOUT_SECONDS
                )
                is_listed = any(listed_cache.digest == digest for listed_cache in listed_caches)
                if is_listed:
                    cache.update_metadata(published_revisions=[*known_revisions, version.revision])
        return is_listed

    def _iter_sources(self, version: PackageVersion) -> Iterator[tuple[Source, str | None]]:
        """Yield each source with its revision. Unless `version` is pinned, the newest revision comes first."""
        if not version.manifest_path and not _is_pinned_to_revision(version):
            with suppress_and_log(RemoteNotFoundError):
                newest_source, revision = self._source_factory.resolve_reference(Reference(version.id, version.pin))
                yield newest_source, revision
                if revision == version.revision:
                    return
        with suppress_and_log(RemoteNotFoundError):
            yield self._source_factory.create_package_source(version), version.revision


def may_have_published_caches(version: PackageVersion) -> bool:
    """Return whether `version` has a source to which compile caches can be attached."""
    if version.manifest_path:
        return Path(version.manifest_path).with_name(CACHES_PREFIX.rstrip("/")).is_dir()
    return bool(version.revision) and not (version.plain or version.from_archive)


def pin_to_revision(version: PackageVersion) -> PackageVersion:
    """Return `version` pinned to its revision, so that only the caches that this revision lists are candidates."""
    return replace(version, pin=version.revision)


def _is_pinned_to_revision(version: PackageVersion) -> bool:
    """Return whether `version.pin` is its commit or digest. A branch or a tag can move."""
    if not version.pin or len(version.pin) < MIN_COMMIT_PREFIX_LENGTH:
        return False
    return str(version.revision).startswith(version.pin)


def _read_first_byte(candidate: CacheCandidate) -> None:
    first_segment = next(iter(candidate.cache.segments))
    with candidate.source.open(first_segment, 0, 1) as stream:
        next(stream.blocks, b"")

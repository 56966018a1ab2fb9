"""Merges the signatures and compile caches of a push with those that its destination already has."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

from ttmodel.errors import ConflictError, read_if_valid
from ttmodel.events import Reporter, ignore_event
from ttmodel.manifest.cache_key import CacheKey
from ttmodel.manifest.file import File, compute_digest
from ttmodel.manifest.model import MANIFEST_FILE
from ttmodel.manifest.published_cache import CACHES_FILE, CACHES_PREFIX, PublishedCache, serialize_caches
from ttmodel.manifest.signature import MAX_SIGNATURES, SIGNATURE_PATH_PATTERN, Signature
from ttmodel.manifest.version import PackageVersion
from ttmodel.publishing.options import AttachmentOptions
from ttmodel.publishing.signing import get_key_id, sign_version
from ttmodel.remotes.attachments import find_unreadable_attachments, read_caches, read_signatures
from ttmodel.transfer.local import LocalSource
from ttmodel.transfer.protocols import Source
from ttmodel.transfer.transfer import Transfer
from ttmodel.trust.timestamps import is_postdated
from ttmodel.utils.formatting import format_list, shorten_digest
lazy from ttmodel.remotes.hub import HubSource
lazy from ttmodel.remotes.registry import RegistrySource


@dataclass(frozen=True)
class Attachments:
    """The attachments that come from this machine and from the origin of `version`."""

    version: PackageVersion
    options: AttachmentOptions
    local_caches: Mapping[PublishedCache, Source] = frozendict()
    forwarded_caches: Mapping[PublishedCache, Source] = frozendict()
    """The caches that others have published at the origin. They are copied, and not signed."""
    signatures: Sequence[Signature] = ()
    """The signatures of the version, and the later ones that its origin has."""
    unreadable_signatures: Mapping[str, bytes] = frozendict()
    """The signatures at the origin that this release cannot parse, by path. A mirror gets them unchanged."""

    def merge(self, package_id: str, replaced_revisions: Sequence[Source]) -> dict[File, Source]:
        """Return all attachment files that `package_id` has after a push that replaces `replaced_revisions`."""
        signatures = list(self.signatures)
        for revision in replaced_revisions:
            signatures.extend(read_signatures(revision))
        caches = self._merge_caches(package_id, replaced_revisions, signatures)

        selected_signatures = self._select_signatures(package_id, signatures)
        contents = {signature.path: signature.text.encode() for signature in selected_signatures}
        if caches:
            contents[CACHES_FILE] = serialize_caches(caches)
        files: dict[File, Source] = {}
        for path, content in contents.items():
            files[File.from_bytes(path, content)] = LocalSource(contents)
        for cache, source in caches.items():
            files |= dict.fromkeys(cache.segments, source)
        for file, source in self._iter_unreadable_files(replaced_revisions):
            files |= _resolve_path_conflict(file, source, files)

        signature_count = sum(1 for file in files if SIGNATURE_PATH_PATTERN.fullmatch(file.path))
        if signature_count > MAX_SIGNATURES:
            raise ConflictError(f"A package can have at most {MAX_SIGNATURES} signatures", "Sign with one of its keys.")
        return files

    def _merge_caches(
        self, package_id: str, replaced_revisions: Sequence[Source], signatures: Sequence[Signature]
    ) -> dict[PublishedCache, Source]:
        previous_caches = dict(self.forwarded_caches)
        for revision in replaced_revisions:
            previous_caches |= dict.fromkeys(self._list_usable_caches(revision, package_id), revision)
        retained_caches = {
            cache: source for cache, source in previous_caches.items() if not self._is_superseded(cache, signatures)
        }
        return retained_caches | dict(self.local_caches)

    def _list_usable_caches(self, revision: Source, package_id: str) -> list[PublishedCache]:
        """Return the caches in `revision` that are complete and were compiled for this version."""
        caches = read_if_valid(partial(read_caches, revision, package_id))
        if not caches:
            return []
        paths = set(revision.list_paths(CACHES_PREFIX))
        complete_caches = [cache for cache in caches if all(file.path in paths for file in cache.segments)]
        return [cache for cache in complete_caches if _matches_cache_key(self.version, cache.key)]

    def _is_superseded(self, cache: PublishedCache, signatures: Sequence[Signature]) -> bool:
        """Return whether a local cache is as good as `cache` for every machine, whichever keys that machine trusts."""
        signer_ids = {signature.key_id for signature in signatures if cache.digest in signature.statement.caches}
        if signer_ids - {get_key_id(self.options.signing_key)}:
            return False
        return any(_can_replace_cache(local_cache, cache) for local_cache in self.local_caches)

    def _select_signatures(self, package_id: str, signatures: Sequence[Signature]) -> list[Signature]:
        """Return one signature for each key: preferably one that names `package_id`, then the newest not postdated."""

        def get_rank(signature: Signature) -> tuple[bool, bool, str]:
            statement = signature.statement
            return statement.matches_id(package_id), not is_postdated(statement.time), statement.time

        signatures_by_key = {}
        for signature in sorted(signatures, key=get_rank):
            if self.version.matches_signature(signature):
                signatures_by_key[signature.key_id] = signature
        signing_key = self.options.signing_key
        if signing_key:
            cache_digests = []
            for cache in self.local_caches:
                cache_digests += [cache.digest, cache.without_tensors.digest]
            new_signature = sign_version(signing_key, self.version, package_id, cache_digests, signatures)
            signatures_by_key[signing_key.public.id] = new_signature
        return sorted(signatures_by_key.values(), key=lambda signature: signature.key_id)

    def _iter_unreadable_files(self, replaced_revisions: Sequence[Source]) -> Iterator[tuple[File, Source]]:
        """Yield the attachments that cannot be parsed. Such a signature may match any version, so it always stays."""
        for revision in reversed(replaced_revisions):
            is_same_manifest = read_if_valid(partial(revision.read, MANIFEST_FILE)) == self.version.manifest_bytes
            for file in describe_remote_files(revision, find_unreadable_attachments(revision, is_same_manifest)):
                yield file, revision
        for path, content in self.unreadable_signatures.items():
            yield File.from_bytes(path, content), LocalSource({path: content})


def warn_of_dropped_signatures(
    reporter: Reporter, replaced_revisions: Sequence[Source], pushed_paths: Collection[str]
) -> None:
    """Name the keys that have signed one of `replaced_revisions`, and have no signature among `pushed_paths`."""
    key_ids = set()
    for revision in replaced_revisions:
        for signature in read_signatures(revision):
            if signature.path not in pushed_paths:
                key_ids.add(shorten_digest(signature.key_id))
    if key_ids:
        reporter.warn(
            f"The version that this push replaces is signed by {format_list(sorted(key_ids))}, and this one is not. "
            "A machine that trusts no other signer will reject it until it is pushed with --sign"
        )


def describe_remote_files(source: Source, paths: Collection[str]) -> list[File]:
    """Return the files at `paths` in a Hub repo or a registry, with their checksums."""
    if paths and isinstance(source, HubSource):
        return [file for file in source.hub.iter_files(source.commit) if file.path in paths]
    if paths and isinstance(source, RegistrySource):
        return [replace(source.files[path], path=path) for path in paths]
    return []


def _resolve_path_conflict(file: File, source: Source, pushed_files: Collection[File]) -> dict[File, Source]:
    """Return `file` under a path that no other content in `pushed_files` has, if necessary with a digest suffix."""
    conflicting_file = next((pushed_file for pushed_file in pushed_files if pushed_file.path == file.path), None)
    if conflicting_file is None:
        return {file: source}
    if conflicting_file.digest == file.digest:
        return {}
    content = Transfer(file, source, ignore_event).read()
    digest = compute_digest(content)
    if digest == conflicting_file.digest:
        return {}
    path = f"{file.path}.{shorten_digest(digest)}"
    return {File.from_bytes(path, content): LocalSource({path: content})}


def _can_replace_cache(cache: PublishedCache, other: PublishedCache) -> bool:
    """Return whether `cache` is for the same key and hardware as `other`, and has its profiles and tensors."""
    if cache.key != other.key or cache.hardware != other.hardware:
        return False
    if other.tensors and not cache.tensors:
        return False
    return set(other.profiles) <= set(cache.profiles)


def _matches_cache_key(version: PackageVersion, key: CacheKey) -> bool:
    """Return whether `key` is for `version`. One that names only a branch of its weights matches any commit."""
    version_keys = set(map(version.get_cache_key, version.manifest.profiles))
    if key in version_keys:
        return True
    if all(pin.commit for pin in version.weights):
        return False
    return any(replace(key, weights=version_key.weights) == version_key for version_key in version_keys)

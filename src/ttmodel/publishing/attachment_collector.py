"""Collects the attachments of a push: this machine's compile caches, and what the version's origin has."""

import gzip
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path

from ttmodel.compile_cache.candidates import CacheCandidate, PublishedCacheFinder, may_have_published_caches
from ttmodel.errors import Error, RemoteNotFoundError, suppress_and_log
from ttmodel.events import Reporter, StepEvent, ignore_event
from ttmodel.host.disk import SpaceRequirement, check_space
from ttmodel.manifest.published_cache import CacheSegment, PublishedCache
from ttmodel.manifest.signature import MAX_BYTES, MAX_SIGNATURES, Signature
from ttmodel.packages.local_files import FREE_SPACE_HINT
from ttmodel.packages.timeouts import call_with_timeout
from ttmodel.publishing.attachments import Attachments, describe_remote_files
from ttmodel.remotes.attachments import find_unreadable_attachments, read_signatures
from ttmodel.store.cache_files import CacheFiles, is_tensor
from ttmodel.transfer.checksums import hash_file
from ttmodel.transfer.local import LocalSource
from ttmodel.transfer.transfer import Transfer
from ttmodel.utils.formatting import format_size
from ttmodel.utils.os_errors import annotate_error_path
lazy from ttmodel.compile_cache.archives import CacheExporter
lazy from ttmodel.host.inspector import HostInspector
lazy from ttmodel.manifest.version import PackageVersion
lazy from ttmodel.packages.sources import SourceFactory
lazy from ttmodel.publishing.options import AttachmentOptions
lazy from ttmodel.remotes.access import RemoteAccess
lazy from ttmodel.remotes.archive_contents import ArchivedCache
lazy from ttmodel.store.temporary import TemporaryFiles
lazy from ttmodel.transfer.protocols import Source

END_OF_TAR = bytes(1024)
GZIP_LEVEL = 3
ORIGIN_TIMEOUT_SECONDS = 10


@dataclass(frozen=True)
class _OriginAttachments:
    caches: Sequence[CacheCandidate] = ()
    """The published caches, the newest first."""
    signatures: Sequence[Signature] = ()
    unreadable_signatures: Mapping[str, bytes] = frozendict()


class CachePacker:
    """Packs this machine's warm compile caches into the files that a push attaches."""

    def __init__(
        self, *, cache_exporter: CacheExporter, temporary_files: TemporaryFiles, host: HostInspector, reporter: Reporter
    ) -> None:
        self._cache_exporter = cache_exporter
        self._temporary_files = temporary_files
        self._host = host
        self._reporter = reporter

    @contextmanager
    def pack(self, version: PackageVersion, *, with_tensors: bool) -> Iterator[dict[PublishedCache, Source]]:
        """Yield the packed caches of `version`. Their files are removed when the block ends."""
        with self._temporary_files.create_directory() as directory:
            warm_caches = self._cache_exporter.select_warm_caches(version, None, compiled_only=True)
            packed_caches = {}
            for warm_cache, files in warm_caches.items():
                cache, source = self._pack_cache(version, warm_cache, files, directory, with_tensors=with_tensors)
                packed_caches[cache] = source
            self._cache_exporter.warn_of_skipped_links(warm_caches.values())
            yield packed_caches

    def _pack_cache(
        self,
        version: PackageVersion,
        warm_cache: ArchivedCache,
        files: CacheFiles,
        directory: Path,
        *,
        with_tensors: bool,
    ) -> tuple[PublishedCache, Source]:
        key = warm_cache.key
        host_info = self._host.info
        required_bytes = warm_cache.bytes if with_tensors else 0
        check_space([SpaceRequirement("the packed compile cache", directory, required_bytes)], FREE_SPACE_HINT)
        label = f"Pack the compile cache for {key.mesh}"
        self._reporter.emit(StepEvent("cache", "start", label))

        compiled_path = directory / f"{key.name}.tar.gz"
        compiled = _write_segment(compiled_path, files.pack(include=lambda name: not is_tensor(version, name)))
        tensors_path = directory / f"{key.name}.tar"
        tensors = None
        if with_tensors:
            segment = _write_segment(tensors_path, files.pack(include=lambda name: is_tensor(version, name)))
            if segment.unpacked_size > len(END_OF_TAR):
                tensors = segment

        hardware = files.cache.hardware or host_info.get_hardware_info(host_info.get_nodes(key.arch))
        cache = PublishedCache(key, warm_cache.profiles, hardware, compiled, tensors)
        self._reporter.emit(StepEvent("cache", "done", label, format_size(sum(file.size for file in cache.segments))))
        paths = (compiled_path, tensors_path)
        return cache, LocalSource({file.path: path for file, path in zip(cache.segments, paths, strict=False)})


class AttachmentCollector:
    """Collects the attachments of a push from this machine and from the version's origin."""

    def __init__(
        self,
        *,
        cache_packer: CachePacker,
        cache_finder: PublishedCacheFinder,
        source_factory: SourceFactory,
        remotes: RemoteAccess,
        reporter: Reporter,
    ) -> None:
        self._cache_packer = cache_packer
        self._cache_finder = cache_finder
        self._source_factory = source_factory
        self._remotes = remotes
        self._reporter = reporter

    @contextmanager
    def collect(
        self, version: PackageVersion, options: AttachmentOptions, destination_id: str
    ) -> Iterator[Attachments]:
        """Yield the attachments for a push of `version` to `destination_id`. They are valid until the block ends."""
        with ExitStack() as exit_stack:
            local_caches = {}
            if options.with_cache:
                packer = self._cache_packer.pack(version, with_tensors=options.with_weights)
                local_caches = exit_stack.enter_context(packer)
            origin = _OriginAttachments()
            is_other_location = bool(version.manifest_path) or destination_id.lower() != version.id.lower()
            if is_other_location and may_have_published_caches(version):
                origin = self._try_read_origin(version)
            yield Attachments(
                version=version,
                options=options,
                local_caches=local_caches,
                forwarded_caches=self._select_forwarded_caches(origin.caches, with_tensors=options.with_weights),
                signatures=[*version.signatures, *origin.signatures],
                unreadable_signatures=origin.unreadable_signatures,
            )

    def _select_forwarded_caches(
        self, candidates: Sequence[CacheCandidate], *, with_tensors: bool
    ) -> dict[PublishedCache, Source]:
        if with_tensors:
            return {candidate.cache: candidate.source for candidate in reversed(candidates)}
        if any(candidate.cache.tensors for candidate in candidates):
            self._reporter.info("The converted tensors of the published caches are only copied with --with-weights")
        return {candidate.cache.without_tensors: candidate.source for candidate in reversed(candidates)}

    def _try_read_origin(self, version: PackageVersion) -> _OriginAttachments:
        """Return the attachments at the origin of `version`, or none, because a mirror needs no reachable origin."""
        request = partial(self._read_origin, version)
        try:
            return call_with_timeout(self._remotes, f"The source of {version.id}", request, ORIGIN_TIMEOUT_SECONDS)
        except Error as error:
            self._reporter.info(f"{error.cause}, so compile caches that are published there are not copied")
            return _OriginAttachments()

    def _read_origin(self, version: PackageVersion, remotes: RemoteAccess) -> _OriginAttachments:
        candidates = self._cache_finder.copy_with_remotes(remotes).list_candidates(version)
        distinct_sources = {id(candidate.source): candidate.source for candidate in candidates}
        signatures: list[Signature] = []
        for source in distinct_sources.values():
            signatures.extend(read_signatures(source))
        unreadable_signatures = _read_unreadable_signatures(self._source_factory.copy_with_remotes(remotes), version)
        return _OriginAttachments(candidates, signatures, unreadable_signatures)


def _read_unreadable_signatures(source_factory: SourceFactory, version: PackageVersion) -> dict[str, bytes]:
    """Read the signatures at the origin of `version` that were not installed, because they cannot be parsed."""
    with suppress_and_log(RemoteNotFoundError):
        origin = source_factory.create_package_source(version)
        paths = find_unreadable_attachments(origin, include_caches=False)[:MAX_SIGNATURES]
        files = [file for file in describe_remote_files(origin, paths) if file.size <= MAX_BYTES]
        return {file.path: Transfer(file, origin, ignore_event).read() for file in files}
    return {}


def _write_segment(path: Path, blocks: Iterator[bytes]) -> CacheSegment:
    """Write the tar `blocks` to `path`. The output is reproducible, so an unchanged cache is not uploaded again."""
    with annotate_error_path(path), path.open("wb") as file, ExitStack() as exit_stack:
        write = file.write
        if path.suffix == ".gz":
            write = exit_stack.enter_context(gzip.GzipFile("", "wb", GZIP_LEVEL, file, mtime=0)).write
        unpacked_size = sum(map(write, chain(blocks, [END_OF_TAR])))
    packed_file = hash_file(path.name, path)
    return CacheSegment(packed_file.digest, packed_file.size, unpacked_size)

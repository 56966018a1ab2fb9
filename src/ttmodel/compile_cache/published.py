"""Fetches the compile cache that is published with a package, so that a first start is warm."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
lazy import gzip
lazy import tarfile
lazy import zlib

from ttmodel.compile_cache.candidates import CacheCandidate, PublishedCacheFinder, may_have_published_caches
from ttmodel.errors import Error, IntegrityError, RemoteUnavailableError
from ttmodel.events import Reporter, StepEvent
from ttmodel.host.disk import SpaceRequirement, check_space
from ttmodel.launch.scheduling import can_run_profile
from ttmodel.launch.workload import CACHE_MOUNT_POINTS
from ttmodel.manifest.published_cache import FIX, CacheSegment, PublishedCache
from ttmodel.packages.local_files import FREE_SPACE_HINT
from ttmodel.store.caches import CompileCache, get_compile_cache
from ttmodel.transfer.checksums import BLOCK_SIZE
from ttmodel.utils.filesystem import remove_tree
from ttmodel.utils.formatting import format_size
from ttmodel.utils.locking import acquire_lock
from ttmodel.utils.os_errors import translate_os_errors
lazy from ttmodel.compile_cache.usage import CacheUsageTracker
lazy from ttmodel.host.inspector import HostInspector
lazy from ttmodel.manifest.profiles import Profile
lazy from ttmodel.manifest.version import PackageVersion
lazy from ttmodel.remotes.directory import DirectoryDestination
lazy from ttmodel.storage import LocalStorage
lazy from ttmodel.store.cache_files import CacheFiles
lazy from ttmodel.store.temporary import TemporaryFiles
lazy from ttmodel.transfer.copy import copy_files
lazy from ttmodel.transfer.protocols import Source


class PublishedCacheFetcher:
    """Downloads and installs published caches. A cache that cannot be fetched is a warning, never an error."""

    def __init__(
        self,
        *,
        storage: LocalStorage,
        host: HostInspector,
        reporter: Reporter,
        temporary_files: TemporaryFiles,
        finder: PublishedCacheFinder,
        usage: CacheUsageTracker,
    ) -> None:
        self._storage = storage
        self._host = host
        self._reporter = reporter
        self._temporary_files = temporary_files
        self._finder = finder
        self._usage = usage

    def fetch_for_profile(self, version: PackageVersion, profile: Profile) -> None:
        """Fetch the cache of a profile that is about to be served. An unavailable source delays that by seconds."""
        if not may_have_published_caches(version) or not self._needs_cache(version, profile):
            return
        try:
            candidates = self._finder.list_reachable_candidates(version, version.get_cache_key(profile))
        except RemoteUnavailableError:
            self._reporter.info(f"The source of {version.id} does not respond, so no published cache is fetched")
        except Error as error:
            self._warn_of_skipped_cache(error.cause)
        else:
            self._install_best_candidate(version, profile, candidates)

    def fetch_for_host(self, version: PackageVersion, origin: Source | None) -> bool:
        """Fetch the cache of each profile that fits this host, and return whether `version` lists any cache."""
        if not may_have_published_caches(version):
            return False
        manifest = version.manifest
        profiles = [
            profile
            for profile in (manifest.default_profile, *manifest.profiles)
            if can_run_profile(self._host.info, manifest.arch, profile)
        ]
        if all(get_compile_cache(self._storage.layout, version, profile).is_warm for profile in profiles):
            return False
        try:
            candidates = self._finder.list_candidates(version, origin)
        except Error as error:
            self._warn_of_skipped_cache(error.cause)
            return False
        # Of the profiles that share a key, the first one is kept.
        profiles_by_key = {version.get_cache_key(profile): profile for profile in reversed(profiles)}
        for key, profile in profiles_by_key.items():
            matching_candidates = [candidate for candidate in candidates if candidate.cache.key == key]
            if matching_candidates and self._needs_cache(version, profile):
                self._install_best_candidate(version, profile, matching_candidates)
        return bool(candidates)

    def _needs_cache(self, version: PackageVersion, profile: Profile) -> bool:
        cache = get_compile_cache(self._storage.layout, version, profile)
        if not self._is_replaceable(cache):
            return False
        self._usage.update_warm_state(version.id)
        return not cache.is_warm

    def _is_replaceable(self, cache: CompileCache) -> bool:
        return not (cache.is_warm or cache.metadata.get("declined") or self._usage.is_mounted(cache))

    def _install_best_candidate(
        self, version: PackageVersion, profile: Profile, candidates: Sequence[CacheCandidate]
    ) -> None:
        """Try the caches that are warm for `profile` first, and among equal ones those that contain tensors."""
        host_info = self._host.info
        hardware = host_info.get_hardware_info(host_info.get_nodes(version.manifest.arch))

        def get_priority(candidate: CacheCandidate) -> tuple[bool, bool]:
            return profile.name not in candidate.cache.profiles, not candidate.cache.tensors

        reasons = []
        for candidate in sorted(candidates, key=get_priority):
            if candidate.signers is None:
                reasons.append("no trusted key has signed it")
                continue
            incompatibility = candidate.cache.hardware.find_incompatibility(hardware)
            if incompatibility:
                reasons.append(incompatibility)
                continue
            try:
                with translate_os_errors():
                    self._install_candidate(version, profile, candidate)
            except Error as error:
                self._reporter.emit(StepEvent("cache", "fail", _format_label(candidate.cache)))
                reasons.append(error.cause)
            else:
                return
        if reasons:
            self._warn_of_skipped_cache(reasons[0])

    def _install_candidate(self, version: PackageVersion, profile: Profile, candidate: CacheCandidate) -> None:
        """Verify the segments, unpack them, and mark the cache as warm only when all files have been moved into it."""
        layout = self._storage.layout
        published_cache = candidate.cache
        cache = get_compile_cache(layout, version, profile)
        label = _format_label(published_cache)

        def on_wait() -> None:
            self._reporter.info("Waiting for another process that is fetching the compile cache")

        with (
            acquire_lock(layout.get_lock_path(str(cache.directory)), on_wait),
            self._temporary_files.create_directory() as temp_directory,
        ):
            if cache.is_warm:
                return
            required_bytes = sum(segment.size + segment.unpacked_size for segment in published_cache.segments.values())
            check_space([SpaceRequirement("the compile cache", layout.root, required_bytes)], FREE_SPACE_HINT)
            self._reporter.emit(StepEvent("cache", "start", label))
            sources = dict.fromkeys(published_cache.segments, candidate.source)
            copy_files(sources, DirectoryDestination(temp_directory), self._reporter.emit)
            staged_cache = _unpack_segments(version, published_cache, temp_directory)
            self._usage.update_warm_state(version.id)  # A server may have filled the cache during the download.
            with self._storage.index.lock():
                if self._is_replaceable(cache):
                    _replace_contents(cache, staged_cache, version, candidate)
            downloaded_bytes = sum(file.size for file in published_cache.segments)
            self._reporter.emit(StepEvent("cache", "done", label, format_size(downloaded_bytes)))

    def _warn_of_skipped_cache(self, reason: str) -> None:
        self._reporter.warn(f"The published compile cache is skipped: {reason}")


def _unpack_segments(version: PackageVersion, published_cache: PublishedCache, directory: Path) -> CompileCache:
    """Unpack the downloaded segments in `directory` into a new cache inside it, and delete them."""
    staged_cache = CompileCache(directory / "cache")
    staged_cache.prepare(version, published_cache.key)
    cache_files = CacheFiles(staged_cache, version, compiled_only=True)
    for file, segment in published_cache.segments.items():
        try:
            cache_files.unpack(_read_segment(directory / file.path, segment))
        except tarfile.TarError, zlib.error, EOFError, gzip.BadGzipFile, ValueError, OverflowError, RecursionError:
            raise IntegrityError(f"{file.label} is not a valid archive", FIX) from None
        remove_tree(directory / file.path)
    return staged_cache


def _read_segment(path: Path, segment: CacheSegment) -> Iterator[bytes]:
    """Yield the decompressed blocks, up to `segment.unpacked_size`, for which the free space was checked."""
    with gzip.open(path) if path.suffix == ".gz" else path.open("rb") as file:
        while block := file.read(BLOCK_SIZE):
            if file.tell() > segment.unpacked_size:
                raise IntegrityError("It is larger than its list says", FIX)
            yield block


def _replace_contents(
    cache: CompileCache, staged_cache: CompileCache, version: PackageVersion, candidate: CacheCandidate
) -> None:
    published_cache = candidate.cache
    cache.prepare(version, published_cache.key)
    cache.clear()
    for name in CACHE_MOUNT_POINTS:
        (staged_cache.directory / name).rename(cache.directory / name)
    cache.update_metadata(
        warm=True,
        profiles=published_cache.profiles,
        published=published_cache.digest,
        hardware=asdict(published_cache.hardware),
        signed_by=candidate.signers or None,
        fetched=time.time(),
        published_revisions=candidate.revisions,
    )


def _format_label(published_cache: PublishedCache) -> str:
    return f"Compile cache for {published_cache.key.mesh}"

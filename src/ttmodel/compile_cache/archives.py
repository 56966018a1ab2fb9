"""Selects the compile caches that go into an archive, and installs those that come out of one."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from ttmodel.engine.client import EngineConnectionError
from ttmodel.errors import ConflictError, Error, NotInstalledError, TrustPolicyError, suppress_and_log
from ttmodel.manifest.signature import Signature
from ttmodel.manifest.version import PackageVersion
from ttmodel.remotes.archive_contents import ArchivedCache
from ttmodel.store.cache_files import CacheFiles
from ttmodel.store.caches import CompileCache, get_compile_cache
from ttmodel.utils.filesystem import compute_tree_size, remove_tree
from ttmodel.utils.formatting import format_count, format_list, shorten_digest
lazy from ttmodel.compile_cache.candidates import PublishedCacheFinder
lazy from ttmodel.compile_cache.usage import CacheUsageTracker
lazy from ttmodel.events import Reporter
lazy from ttmodel.manifest.cache_key import CacheKey
lazy from ttmodel.manifest.profiles import Profile
lazy from ttmodel.packages.persistent_data import PersistentDataManager
lazy from ttmodel.packages.policy import TrustPolicy
lazy from ttmodel.packages.resolver import Resolver
lazy from ttmodel.storage import LocalStorage

MAX_LISTED_LINKS = 3


@dataclass(frozen=True)
class CacheImport:
    """The plan for one cache of an archive."""

    archived_cache: ArchivedCache
    version: PackageVersion
    cache: CompileCache
    """The cache on this machine that it would replace."""
    is_accepted: bool
    signatures: Sequence[Signature]


@dataclass(frozen=True)
class CacheImportResult:
    """The outcome for one cache of an archive."""

    package: str
    key: str
    mesh: str
    profiles: list[str]
    imported: bool
    """False if the cache on this machine was kept."""


class CacheExporter:
    """Selects the caches that may be copied to another machine."""

    def __init__(
        self, *, storage: LocalStorage, reporter: Reporter, finder: PublishedCacheFinder, usage: CacheUsageTracker
    ) -> None:
        self._storage = storage
        self._reporter = reporter
        self._finder = finder
        self._usage = usage

    def select_warm_caches(
        self, version: PackageVersion, profile_name: str | None, *, compiled_only: bool = False
    ) -> dict[ArchivedCache, CacheFiles]:
        """Return the caches with which `profile_name`, or any profile, has become ready on this machine.

        Raises `NotInstalledError` if there is none. It works without an engine.
        """
        with suppress_and_log(EngineConnectionError):
            self._usage.update_warm_state(version.id)
        manifest = version.manifest
        profiles = [manifest.get_profile(profile_name)] if profile_name else manifest.profiles
        caches_by_key = {}
        for profile in profiles:
            cache = get_compile_cache(self._storage.layout, version, profile)
            if profile.name not in cache.profiles or cache.is_unverified or self._finder.is_distrusted(version, cache):
                continue
            caches_by_key[version.get_cache_key(profile)] = cache
        if not caches_by_key:
            selector = f"{version.id} --profile {profile_name}" if profile_name else version.id
            raise NotInstalledError(
                f"{selector} has no warm compile cache: this version has never become ready on this machine",
                f"Run `tt-model serve {selector}` until it is ready, then try again.",
            )
        return {
            _describe_cache(version, key, cache): CacheFiles(cache, version, compiled_only=compiled_only)
            for key, cache in caches_by_key.items()
        }

    def warn_of_skipped_links(self, caches: Iterable[CacheFiles]) -> None:
        """Warn of the symlinks that packing `caches` has left out, because they point outside the cache."""
        links = sorted(link for cache_files in caches for link in cache_files.skipped_links)
        if links:
            examples = format_list(links[:MAX_LISTED_LINKS])
            self._reporter.warn(f"Left out {format_count(len(links), 'link')} to outside the cache: {examples}")


class CacheImporter:
    """Installs the caches of an archive: `plan` before it is unpacked, then `check_signature` and `apply`."""

    def __init__(
        self,
        *,
        storage: LocalStorage,
        reporter: Reporter,
        resolver: Resolver,
        trust_policy: TrustPolicy,
        usage: CacheUsageTracker,
        persistent_data: PersistentDataManager,
    ) -> None:
        self._storage = storage
        self._reporter = reporter
        self._resolver = resolver
        self._trust_policy = trust_policy
        self._usage = usage
        self._persistent_data = persistent_data

    def plan(
        self,
        archived_cache: ArchivedCache,
        candidates: Sequence[PackageVersion],
        signatures: Sequence[Signature],
        *,
        force: bool,
    ) -> CacheImport:
        """Find the version among `candidates` that `archived_cache` was made for, and decide whether to import it.

        Without `force`, a warm cache is replaced only by one that is warm for more profiles.
        """
        version, profile = _find_matching_profile(archived_cache, candidates)
        version = self._resolver.resolve_installed(version).version
        if version.policy_enforced and not any(signature.statement.caches for signature in signatures):
            raise _create_unsigned_error(version)
        cache = get_compile_cache(self._storage.layout, version, profile)
        cache.check_format()
        has_more_profiles = bool(cache.profiles) and set(archived_cache.profiles) > set(cache.profiles)
        is_accepted = force or has_more_profiles or not cache.is_warm
        cache_import = CacheImport(archived_cache, version, cache, is_accepted, signatures)
        if is_accepted:
            self._check_not_mounted(cache_import)
        return cache_import

    def check_signature(self, cache_import: CacheImport, staged_files: CacheFiles) -> None:
        """Apply the trust policy to the unpacked cache. Its signature covers the checksum of its files."""
        version = cache_import.version
        if not version.policy_enforced:
            return
        digest = cache_import.archived_cache.compute_digest(staged_files.compute_checksum())
        signers = self._trust_policy.get_cache_signers(version, cache_import.signatures, digest)
        if signers is None:
            raise _create_unsigned_error(version)
        staged_files.cache.update_metadata(signed_by=signers)

    def apply(self, cache_import: CacheImport, staging_directory: Path) -> CacheImportResult:
        """Move an accepted cache from `staging_directory` into the store."""
        archived_cache = cache_import.archived_cache
        cache = cache_import.cache
        if cache_import.is_accepted:
            self._replace_cache(cache_import, staging_directory)
        elif cache.profiles:
            other_profiles = sorted(set(archived_cache.profiles) - set(cache.profiles))
            if other_profiles:
                self._reporter.warn(
                    f"The shipped cache is also warm for {format_list(other_profiles)}. "
                    "`tt-model cache import --force` replaces this machine's cache"
                )
        return CacheImportResult(
            package=cache_import.version.id,
            key=archived_cache.key.name,
            mesh=archived_cache.key.mesh,
            profiles=cache.profiles,
            imported=cache_import.is_accepted,
        )

    def _replace_cache(self, cache_import: CacheImport, staging_directory: Path) -> None:
        cache = cache_import.cache
        staged_cache = CompileCache(staging_directory / cache_import.archived_cache.key.name)
        staged_cache.update_metadata(warm=True, profiles=cache_import.archived_cache.profiles)
        replaced_directory = staging_directory / "replaced"
        self._persistent_data.migrate(required_caches=[cache])
        with self._storage.index.lock():
            self._check_not_mounted(cache_import)
            cache.directory.parent.mkdir(exist_ok=True)
            if cache.directory.exists():
                cache.directory.rename(replaced_directory)
            staged_cache.directory.rename(cache.directory)
        remove_tree(replaced_directory)
        self._persistent_data.migrate()  # An archive of an earlier release may contain persistent data.

    def _check_not_mounted(self, cache_import: CacheImport) -> None:
        if self._usage.is_mounted(cache_import.cache):
            raise ConflictError(
                "A running server uses the compile cache that this one would replace",
                f"Stop it first: tt-model stop {cache_import.version.id}",
            )


def _describe_cache(version: PackageVersion, key: CacheKey, cache: CompileCache) -> ArchivedCache:
    warm_profiles = tuple(
        profile.name
        for profile in version.manifest.profiles
        if profile.name in cache.profiles and version.get_cache_key(profile) == key
    )
    return ArchivedCache(version.id, key, warm_profiles, compute_tree_size(cache.directory))


def _find_matching_profile(
    archived_cache: ArchivedCache, candidates: Sequence[PackageVersion]
) -> tuple[PackageVersion, Profile]:
    """Return a version and profile with the cache's key. The same id is preferred, but a mirror has another id."""
    package_id = archived_cache.package.lower()
    for version in sorted(candidates, key=lambda candidate: candidate.id.lower() != package_id):
        for profile in version.manifest.profiles:
            if version.get_cache_key(profile) == archived_cache.key:
                return version, profile
    raise _create_mismatch_error(archived_cache, candidates)


def _create_unsigned_error(version: PackageVersion) -> TrustPolicyError:
    return TrustPolicyError(
        f"No trusted key has signed the compile cache for {version.id}",
        "Nothing was installed. Write the archive with --sign KEY, or do without its cache.",
    )


def _create_mismatch_error(archived_cache: ArchivedCache, candidates: Sequence[PackageVersion]) -> Error:
    """Return an error that compares the cache's key with the closest key of a package with its name or image."""
    name = _get_short_name(archived_cache.package)
    comparisons = []
    for version in candidates:
        if _get_short_name(version.id) == name or version.image_digest == archived_cache.key.image:
            for profile in version.manifest.profiles:
                comparisons.append((version, _compare_keys(archived_cache.key, version.get_cache_key(profile))))
    if not comparisons:
        return NotInstalledError(
            f"This compile cache is for {archived_cache.package}, which is not installed",
            "Pull or load that package first, then import the cache again.",
        )
    version, differences = min(comparisons, key=lambda comparison: len(comparison[1]))
    return NotInstalledError(
        f"This compile cache does not fit {version.id}: it was made for another {' and '.join(differences)}",
        "Install the same version on both machines, and export the cache from that.",
        [f"{field}: {archived} in the cache, {local} here" for field, (archived, local) in differences.items()],
    )


def _get_short_name(package_id: str) -> str:
    return package_id.rpartition("/")[2].lower()


def _compare_keys(archived_key: CacheKey, local_key: CacheKey) -> dict[str, tuple[str, str]]:
    """Return the archived and the local value of each field that differs."""
    differences = {}
    if archived_key.image != local_key.image:
        differences["image"] = (shorten_digest(archived_key.image), shorten_digest(local_key.image))
    if archived_key.weights != local_key.weights:
        differences["weights commit"] = (format_list(archived_key.weights), format_list(local_key.weights))
    if archived_key.arch != local_key.arch:
        differences["architecture"] = (archived_key.arch, local_key.arch)
    if archived_key.mesh != local_key.mesh:
        differences["mesh"] = (archived_key.mesh, local_key.mesh)
    return differences

"""Chooses the compile cache of a startup, and gives up a published cache if the startup fails."""

from dataclasses import replace

from ttmodel.compile_cache.candidates import PublishedCacheFinder, pin_to_revision
from ttmodel.errors import ConflictError, NotInstalledError, TrustPolicyError, suppress_and_log
from ttmodel.host.disk import get_free_bytes
from ttmodel.manifest.kinds import KINDS
from ttmodel.store.caches import CompileCache, get_compile_cache, iter_all_compile_caches
from ttmodel.utils.filesystem import compute_tree_size, remove_tree
from ttmodel.utils.formatting import format_size, shorten_digest
lazy from ttmodel.compile_cache.published import PublishedCacheFetcher
lazy from ttmodel.compile_cache.usage import CacheUsageTracker
lazy from ttmodel.engine.servers import ServerInstance
lazy from ttmodel.events import Reporter
lazy from ttmodel.manifest.cache_key import CacheKey
lazy from ttmodel.manifest.profiles import Profile
lazy from ttmodel.manifest.version import PackageVersion
lazy from ttmodel.packages.persistent_data import PersistentDataManager
lazy from ttmodel.remotes.access import RemoteAccess
lazy from ttmodel.storage import LocalStorage


class CompileCacheManager:
    """Prepares a compile cache for a startup, and records a failed one.

    A successful startup is recorded by `StartupFinalizer`, because any later command may be the first to observe it.
    """

    def __init__(
        self,
        *,
        storage: LocalStorage,
        remotes: RemoteAccess,
        reporter: Reporter,
        finder: PublishedCacheFinder,
        fetcher: PublishedCacheFetcher,
        usage: CacheUsageTracker,
        persistent_data: PersistentDataManager,
    ) -> None:
        self._storage = storage
        self._remotes = remotes
        self._reporter = reporter
        self._finder = finder
        self._fetcher = fetcher
        self._usage = usage
        self._persistent_data = persistent_data

    def prepare(
        self, version: PackageVersion, profile: Profile, *, allow_published: bool, stack_name: str | None = None
    ) -> CompileCache:
        """Return the cache of `profile`, after dropping contents that must not run and fetching a published cache.

        A replica of the stack `stack_name` uses only the caches that its locked revision lists.
        """
        if stack_name:
            version = pin_to_revision(version)
        cache = get_compile_cache(self._storage.layout, version, profile)
        if not self._finder.confirm_pinned_revision(version, cache):
            self._drop_unlisted_cache(version, cache, stack_name)
        if self._finder.is_distrusted(version, cache):
            self._drop_distrusted_cache(version, cache)
        if cache.is_unverified and self._usage.has_failed_startup(version.id, cache) and self._decline_cache(cache):
            self._reporter.warn("The last startup from the published compile cache failed, so this one is cold")
        if cache.is_unverified and not allow_published:
            self._usage.clear_if_unused(cache)
        if version.policy_enforced and not cache.metadata.get("last_used"):
            self._report_cache_outside_policy(version, profile)
        if allow_published and not self._remotes.is_offline:
            self._fetcher.fetch_for_profile(version, profile)
        return cache

    def record_failure(self, cache: CompileCache, server: ServerInstance) -> bool:
        """Record that `server` failed to start, and return whether a cold retry may succeed.

        That is so if it started from an unverified published cache, which is cleared and declined. If the cold startup
        fails too, that cache was not the cause, and it may be fetched again.
        """
        with suppress_and_log(OSError):
            if cache.is_unverified:
                if self._usage.was_stopped(server):
                    return False
                # After a timeout the server still mounts the cache, so only a later startup can drop it.
                cache.update_metadata(failed=True)
                return self._decline_cache(cache)
            if cache.metadata.get("declined"):
                cache.update_metadata(declined=False)
        return False

    def warn_if_space_is_low(self, version: PackageVersion, cache: CompileCache) -> None:
        """Warn if a cold startup may fill the disk. The estimate is another cache of the package, or the weights."""
        if cache.is_warm:
            return
        warm_cache_sizes = [
            compute_tree_size(other_cache.directory)
            for other_cache in iter_all_compile_caches(self._storage.layout)
            if other_cache.is_warm and other_cache.metadata.get("package") == version.id
        ]
        converted_bytes = 0
        if KINDS[version.manifest.kind].converts_weights:
            converted_bytes = sum(pin.size for pin in version.weights)
        expected_bytes = max(warm_cache_sizes, default=converted_bytes) - compute_tree_size(cache.directory)
        free_bytes = get_free_bytes(cache.directory)
        if expected_bytes > free_bytes:
            self._reporter.warn(
                f"This cold startup may write {format_size(expected_bytes)} to {cache.directory}, "
                f"but the free disk space is only {format_size(free_bytes)}. Free some with `tt-model cache prune`"
            )

    def reuse_previous(self, version: PackageVersion, profile: Profile) -> None:
        """Move the previous version's cache for the same mesh to `version`, unless its cache is already warm."""
        cache = get_compile_cache(self._storage.layout, version, profile)
        cache.check_format()
        if cache.is_warm:
            return
        key = version.get_cache_key(profile)
        previous_cache = self._find_previous_cache(version, key)
        if not previous_cache:
            raise NotInstalledError(
                f"No previous version of {version.id} has a warm cache for this profile",
                "Run it without --reuse-cache.",
            )
        if self._usage.is_mounted(previous_cache, cache):
            raise ConflictError(
                "A running server uses the compile cache that --reuse-cache would move", "Stop it first."
            )
        self._persistent_data.migrate(required_caches=[previous_cache, cache])
        with self._storage.index.lock():
            remove_tree(cache.directory)
            cache.directory.parent.mkdir(exist_ok=True)
            previous_cache.directory.rename(cache.directory)
            cache.initialize_metadata(version, key, warm=True)
        self._reporter.info("Reusing the previous version's compile cache")

    def _find_previous_cache(self, version: PackageVersion, key: CacheKey) -> CompileCache | None:
        installed = self._storage.index.get(version.id)
        if not installed or not installed.previous:
            return None
        previous_version = replace(installed.previous, policy_enforced=version.policy_enforced)
        uses_upstream_cache = previous_version.upstream_cache and not previous_version.policy_enforced
        for profile in previous_version.manifest.profiles:
            previous_key = previous_version.get_cache_key(profile)
            if previous_key.arch != key.arch or previous_key.mesh != key.mesh:
                continue
            cache = get_compile_cache(self._storage.layout, previous_version, profile)
            cache.check_format()
            # A cache that tt-model-manager filled has no metadata until tt-model has started a server with it.
            if cache.is_warm or (uses_upstream_cache and cache.directory.is_dir() and not cache.metadata):
                return cache
        return None

    def _drop_unlisted_cache(self, version: PackageVersion, cache: CompileCache, stack_name: str | None) -> None:
        """Clear a published cache that the pinned revision does not list, or raise if another server uses it."""
        revision = shorten_digest(str(version.revision))
        problem = f"The published compile cache on this machine is not part of {version.id}@{revision}"
        if self._usage.clear_if_unused(cache):
            self._reporter.warn(f"{problem}, so it is dropped")
            return
        if stack_name and all(server.stack_name == stack_name for server in self._usage.list_live_users(cache)):
            # An error would leave the stack unable to replace or recover a replica.
            self._reporter.warn(f"{problem}, but replicas use it. `tt-model down` and `up` drop it")
            return
        raise ConflictError(
            f"{problem}, and a running server uses it",
            "Stop the server that `tt-model ps` lists for this package, and run the command again.",
        )

    def _drop_distrusted_cache(self, version: PackageVersion, cache: CompileCache) -> None:
        if not self._usage.clear_if_unused(cache):
            raise TrustPolicyError(
                f"The compile cache of {version.id} is from a signer that is no longer trusted, and a server uses it",
                f"Run `tt-model stop {version.id}`. The next start is then made without that cache.",
            )
        self._reporter.warn("The compile cache is dropped, because its signer is no longer trusted")

    def _decline_cache(self, cache: CompileCache) -> bool:
        """Clear `cache` and prevent another download, unless it is mounted. Return whether it was cleared."""
        is_cleared = self._usage.clear_if_unused(cache)
        if is_cleared:
            cache.update_metadata(declined=True)
        return is_cleared

    def _report_cache_outside_policy(self, version: PackageVersion, profile: Profile) -> None:
        if get_compile_cache(self._storage.layout, replace(version, policy_enforced=False), profile).is_warm:
            self._reporter.info("The compile cache that was written outside the trust policy is not used")

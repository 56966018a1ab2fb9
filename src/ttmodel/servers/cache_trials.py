"""Decides whether a startup that has failed from a published compile cache is retried from cold."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from ttmodel.engine.servers import ServerInstance
from ttmodel.errors import StartupError
from ttmodel.store.caches import CompileCache
lazy from ttmodel.compile_cache.manager import CompileCacheManager


class PublishedCacheError(StartupError):
    """A startup from a published compile cache has failed. The cache is dropped, so a cold startup may succeed."""


@dataclass
class CacheTrial:
    """The concurrent startups of this process from one unverified published cache."""

    startup_count: int = 0
    is_cache_dropped: bool | None = None
    """None until all of the startups have ended, and one has failed."""


class CacheTrialTracker:
    """Drops a published cache once for all the startups that have failed from it. It is thread-safe.

    A cache cannot be dropped while a container uses it, and the replicas of a model start concurrently.
    """

    def __init__(self, *, compile_caches: CompileCacheManager) -> None:
        self._compile_caches = compile_caches
        self._condition = threading.Condition()
        self._trials: dict[Path, CacheTrial] = {}

    @contextmanager
    def track_startup(self, cache: CompileCache) -> Iterator[CacheTrial | None]:
        """Count the block as a startup from `cache`. It yields None unless `cache` is published and unverified."""
        trial = None
        with self._condition:
            if cache.is_unverified:
                trial = self._trials.get(cache.directory)
                if trial is None or trial.is_cache_dropped is not None:
                    trial = CacheTrial()
                    self._trials[cache.directory] = trial
                trial.startup_count += 1
        try:
            yield trial
        finally:
            if trial:
                with self._condition:
                    trial.startup_count -= 1
                    self._condition.notify_all()

    def record_failure(self, cache: CompileCache, trial: CacheTrial | None, server: ServerInstance) -> bool:
        """Record that `server` has failed to start, and return whether a cold retry may succeed.

        Call it after the block of `track_startup`. It waits for the other startups of `trial`.
        """
        if trial is None:
            return self._compile_caches.record_failure(cache, server)
        with self._condition:
            self._condition.wait_for(lambda: trial.startup_count == 0)
            if trial.is_cache_dropped is None:
                # Another command may have dropped it already.
                trial.is_cache_dropped = not cache.is_warm or self._compile_caches.record_failure(cache, server)
            return trial.is_cache_dropped

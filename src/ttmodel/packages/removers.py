"""The steps of a removal, and of its dry run. Each step returns the bytes that it frees."""

import os
from pathlib import Path
from typing import Protocol, override

from ttmodel.engine import images
from ttmodel.errors import suppress_and_log
from ttmodel.packages.file_sizes import FreedSizeCounter, measure_freed_bytes
from ttmodel.store.caches import CACHE_METADATA_FILE, CompileCache, find_foreign_directories
from ttmodel.utils.filesystem import remove_tree
from ttmodel.utils.locking import is_locked
lazy from ttmodel.engine.client import ContainerEngine
lazy from ttmodel.events import Reporter
lazy from ttmodel.manifest.file import File
lazy from ttmodel.manifest.pins import PinnedWeights
lazy from ttmodel.manifest.version import PackageVersion
lazy from ttmodel.weights.cache import WeightsCache


class Remover(Protocol):
    """The steps that a `RemovalPlan` consists of."""

    def remove_image(self, version: PackageVersion) -> int | None:
        """Remove the image of `version` from the engine. Return None if the image has to stay."""

    def remove_path(self, path: Path) -> int:
        """Remove a file or a directory tree."""

    def remove_cache(self, directory: Path) -> int:
        """Remove a compile cache or a view. Raises `PermissionError` if it contains another user's files."""

    def remove_partial_download(self, pin: PinnedWeights, file: File) -> int:
        """Remove the partial downloads of a weights file, unless a process is writing them."""


class FileRemover(Remover):
    """Deletes files and images."""

    def __init__(self, *, engine: ContainerEngine, weights_cache: WeightsCache, reporter: Reporter) -> None:
        self._engine = engine
        self._weights_cache = weights_cache
        self._reporter = reporter

    @override
    def remove_image(self, version: PackageVersion) -> int | None:
        return images.remove_image(self._engine, version.tag, version.engine_ids)

    @override
    def remove_path(self, path: Path) -> int:
        freed_bytes = measure_freed_bytes(path)
        remove_tree(path)
        return freed_bytes

    @override
    def remove_cache(self, directory: Path) -> int:
        cache = CompileCache(directory)
        if cache.has_legacy_data():
            self._reporter.warn(
                f"Kept the compile cache {directory}, because {cache.legacy_data_root} contains persistent data"
            )
            return 0
        # The metadata is removed first, so that a partly removed cache does not count as warm.
        metadata_bytes = 0
        with suppress_and_log(PermissionError):
            metadata_bytes = self.remove_path(directory / CACHE_METADATA_FILE)
        return metadata_bytes + self.remove_path(directory)

    @override
    def remove_partial_download(self, pin: PinnedWeights, file: File) -> int:
        size_counter = FreedSizeCounter()
        freed_bytes = sum(map(size_counter.count_freed_bytes, self._weights_cache.list_partials(pin, file)))
        if not self._weights_cache.remove_partials(pin, [file]):
            return 0
        return freed_bytes


class DryRunRemover(Remover):
    """Deletes nothing, and returns what a `FileRemover` would free after the same calls."""

    def __init__(self, *, engine: ContainerEngine, weights_cache: WeightsCache) -> None:
        self._weights_cache = weights_cache
        self._image_estimator = images.ImageRemovalEstimator(engine)
        self._size_counter = FreedSizeCounter()

    @override
    def remove_image(self, version: PackageVersion) -> int | None:
        return self._image_estimator.remove(version.tag, version.engine_ids)

    @override
    def remove_path(self, path: Path) -> int:
        return self._size_counter.count_freed_bytes(path)

    @override
    def remove_cache(self, directory: Path) -> int:
        for foreign_directory in find_foreign_directories(directory):
            if not os.access(foreign_directory, os.W_OK) and any(foreign_directory.iterdir()):
                raise PermissionError
        # A real removal migrates the persistent data out of the cache first.
        return self.remove_path(directory) - measure_freed_bytes(CompileCache(directory).legacy_data_root)

    @override
    def remove_partial_download(self, pin: PinnedWeights, file: File) -> int:
        partial_paths = self._weights_cache.list_partials(pin, file)
        if not partial_paths or is_locked(self._weights_cache.get_lock_path(pin, file)):
            return 0
        return sum(map(self.remove_path, partial_paths))

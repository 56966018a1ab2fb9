"""Keeps the Triton and CUDA caches warm that earlier releases left in the server's home directory."""

import os
from pathlib import Path, PurePosixPath

from ttmodel.errors import suppress_and_log
from ttmodel.launch.compiler_caches import get_home_cache_directories
from ttmodel.store.caches import CompileCache
from ttmodel.utils.directories import open_subdirectory


def migrate_home_caches(cache: CompileCache, kind: str) -> None:
    """Hard-link the files into the directories that a server of `kind` now uses, once for each cache.

    The originals stay, because Triton's metadata names them by absolute path. A failure only costs a compilation.
    """
    for source, destination in get_home_cache_directories(kind).items():
        migrated_sources = cache.metadata.get("migrated_home_caches", [])
        if source not in migrated_sources and (cache.directory / source).is_dir():
            with suppress_and_log(OSError):
                _link_tree(cache.directory, PurePosixPath(source), PurePosixPath(destination))
                cache.update_metadata(migrated_home_caches=[*migrated_sources, source])


def _link_tree(root: Path, source: PurePosixPath, destination: PurePosixPath) -> None:
    """Hard-link the files of `source` into `destination`. Containers write both, so no symlink is followed."""
    if (root / source).resolve() != root.resolve() / source:
        return
    with open_subdirectory(root, source) as source_descriptor:
        for directory, _, file_names, descriptor in os.fwalk(dir_fd=source_descriptor):
            with open_subdirectory(root, destination / directory) as destination_descriptor:
                for name in file_names:
                    with suppress_and_log(FileExistsError, FileNotFoundError):
                        os.link(
                            name, name, src_dir_fd=descriptor, dst_dir_fd=destination_descriptor, follow_symlinks=False
                        )

"""Migrates what the pods of earlier releases stored: persistent directories, and compilers' caches in the home."""

from __future__ import annotations

import os
import shutil
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path

from filesystem import remove_path
from reporting import log_message


def migrate_persistent_directory(destination: Path, caches: Sequence[Path], shared_caches: Collection[Path]) -> None:
    """Fill `destination` from the first of `caches` that has data for it, unless it exists.

    The directory is renamed, so running pods keep writing to it, and a symlink serves `kubectl rollout undo`.
    In `shared_caches`, which another deployment uses, it is copied instead.
    """
    sources = [cache.resolve() / "persistent" / destination.name for cache in caches]
    sources = [source for source in dict.fromkeys(sources) if source.is_dir() and not source.is_symlink()]
    if destination.exists() or not sources:
        return
    source, *older_copies = sorted(sources, key=is_empty_directory)
    destination.parent.mkdir(parents=True, exist_ok=True)
    if source.parents[1] in shared_caches:
        incomplete_copy = destination.with_name("incomplete")
        remove_path(incomplete_copy)
        shutil.copytree(source, incomplete_copy, symlinks=True)
        incomplete_copy.rename(destination)
    else:
        source.rename(destination)
        source.symlink_to(os.path.relpath(destination.resolve(), source.parent))
    log_message(f"the persistent data of {source} is now in {destination}")
    for older_copy in older_copies:
        if not is_empty_directory(older_copy):
            log_message(f"warning: another copy is not used, and is kept in {older_copy}")


def migrate_home_cache(source: Path, destination: Path, marker: Path) -> None:
    """Hard-link the files of `source` into `destination`, unless `marker` records that this was done."""
    if source.is_dir() and not marker.exists():
        with suppress(OSError):  # A failure only costs a compilation.
            shutil.copytree(source, destination, symlinks=True, copy_function=os.link, dirs_exist_ok=True)
        marker.touch()


def is_empty_directory(directory: Path) -> bool:
    return not any(directory.iterdir())

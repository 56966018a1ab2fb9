"""Fills a cold compile cache from one that was published with the package."""

from __future__ import annotations

import os
import posixpath
import shutil
import tarfile
import zlib
from pathlib import Path, PurePosixPath
from typing import Any

from downloads import CHUNK_SIZE, RemoteFile, download_file
from filesystem import clear_directory, is_safe_relative_path, remove_path, try_acquire_lock, write_json
from hardware import find_incompatibility
from reporting import HelperError, log_message
from startup import StartupState

RETRY_DELAYS = (0, 1)
"""These are short, because the server can start without the cache."""


def install_published_cache(plan: dict[str, Any], volume: Path) -> None:
    """Install the first usable published cache. If another replica holds the writer lock, the server waits for it."""
    published = plan.get("published")
    if not published:
        return
    cache = volume / plan["cache"]
    state = StartupState(cache / "boot")
    download_directory = cache / "incoming"
    with state.writer_lock.open("a") as writer_lock:
        if not try_acquire_lock(writer_lock):
            return
        try:
            if any(path.exists() for path in (state.warm_marker, state.published_record, state.failure_marker)):
                return
            for candidate in published["caches"]:
                if try_install_candidate(candidate, published, cache, download_directory):
                    log_message("the server starts from a published compile cache")
                    return
            log_message("no published compile cache can be used, so the server starts cold")
        finally:
            remove_path(download_directory)


def try_install_candidate(
    candidate: dict[str, Any], published: dict[str, Any], cache: Path, download_directory: Path
) -> bool:
    reason = find_incompatibility(candidate["hardware"])
    if reason:
        log_message(f"skipping a published compile cache, because {reason}")
        return False
    output_directory = download_directory / "unpacked"
    try:
        remove_path(output_directory)
        for root in published["folders"]:
            (output_directory / root).mkdir(parents=True)
        for segment in candidate["parts"]:
            archive_path = download_directory / segment["digest"].replace(":", "-")
            download_file(RemoteFile(segment["size"], segment["digest"], [segment["url"]]), archive_path, RETRY_DELAYS)
            extract_archive(archive_path, output_directory, segment["unpacked_size"], published)
            archive_path.unlink()
        move_into_cache(output_directory, cache, published)
    except (HelperError, OSError, EOFError, OverflowError, ValueError, tarfile.TarError, zlib.error) as error:
        log_message(f"skipping a published compile cache: {error}")
        remove_path(download_directory)
        return False
    return True


def move_into_cache(source: Path, cache: Path, published: dict[str, Any]) -> None:
    """Move the files of `source` into `cache`. If this is interrupted, the attempt marker makes a server clear them."""
    state = StartupState(cache / "boot")
    state.attempt_marker.touch()
    write_json(state.published_record, {"folders": list(published["folders"].values()), "keep": published["mounts"]})
    for root in published["folders"]:
        clear_directory(cache / root)  # The directory itself remains, because a waiting replica has it mounted.
        for path in list((source / root).iterdir()):
            path.rename(cache / root / path.name)
    state.attempt_marker.unlink()


def extract_archive(archive_path: Path, output_directory: Path, max_size: int, published: dict[str, Any]) -> None:
    """Extract files, directories and symlinks. Nothing is written through a symlink or over an existing file."""
    total_size = 0
    with tarfile.open(archive_path, "r|*") as archive:
        for member in archive:
            root = member.name.partition("/")[0]
            is_inside = is_safe_relative_path(member.name) and root in published["folders"]
            parents = PurePosixPath(member.name).parents
            if not is_inside or any((output_directory / parent).is_symlink() for parent in parents):
                raise HelperError(f"its member {member.name!r} is outside the cache")
            path = output_directory / member.name
            path.parent.mkdir(parents=True, exist_ok=True)
            if member.isdir():
                path.mkdir(exist_ok=True)
            elif member.issym() and is_allowed_symlink(member, root, published):
                path.symlink_to(member.linkname)
            elif member.isreg():
                total_size += member.size
                if total_size > max_size:
                    raise HelperError("it is larger than the package says")
                extract_file(archive, member, path)
            else:
                raise HelperError(f"its member {member.name!r} is neither a file nor a link within the cache")


def extract_file(archive: tarfile.TarFile, member: tarfile.TarInfo, path: Path) -> None:
    mode = 0o777 if member.mode & 0o100 else 0o666
    with os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as output:
        shutil.copyfileobj(archive.extractfile(member), output, CHUNK_SIZE)
    os.utime(path, (member.mtime, member.mtime))  # Compilers use the mtime to decide what to rebuild.


def is_allowed_symlink(link: tarfile.TarInfo, root: str, published: dict[str, Any]) -> bool:
    """Return whether `link` points into `root` or, if it is absolute, into the container's `link_targets`."""
    target = PurePosixPath(posixpath.normpath(posixpath.join(posixpath.dirname(link.name), link.linkname)))
    allowed_roots = published["link_targets"] if target.is_absolute() else [root]
    return any(PurePosixPath(allowed_root) in (target, *target.parents) for allowed_root in allowed_roots)

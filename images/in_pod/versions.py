"""Records which versions each deployment uses on the volume, and removes the starting deployment's old versions.

A record lists the versions in the order in which a pod last started them. The first release wrote no records. It
stores no blobs, and a compile cache that it has used is never removed.
"""

from __future__ import annotations

import re
from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

from files import DIGEST_PATTERN, remove_blob
from filesystem import (
    acquire_lock,
    clear_directory,
    hash_to_filename,
    read_json,
    remove_path,
    try_acquire_lock,
    write_json,
)
from legacy_directories import migrate_home_cache, migrate_persistent_directory
from reporting import log_message
from startup import StartupState

RECORD_FORMAT = 1
EXTENDED_HASHES_FORMAT = 2
"""Only a record with a `git-sha256` digest has this format."""
KNOWN_FORMATS = (RECORD_FORMAT, EXTENDED_HASHES_FORMAT)
KEPT_VERSION_COUNT = 2
"""The version that is starting, and the previous one."""


class Version(NamedTuple):
    """A compile cache's path on the volume, and the digests of the blobs. The field names are stored keys."""

    cache: str
    files: list[str]


def register_version(plan: dict[str, Any], volume: Path, digests: Collection[str]) -> None:
    """Record the version of `plan`, and remove old ones.

    Call this before any download, so that there is free space and no other deployment removes the new files.
    """
    record_path = volume / "state/deployments" / f"{plan['deployment']}.json"
    record_path.parent.mkdir(exist_ok=True)
    current = Version(plan["cache"], sorted(digests))
    with acquire_lock(volume / "state/deployments.lock"):
        link_previous_cache(plan, volume)
        migrate_legacy_directories(plan, volume, record_path)
        record = read_json(record_path)
        if isinstance(record, dict) and record.get("format", RECORD_FORMAT) not in KNOWN_FORMATS:
            return  # A later release wrote it. While it exists, no pod of this release removes anything.
        versions = [version for version in read_record(record_path) or () if version != current]
        versions.append(current)
        write_record(record_path, versions)
        if len(versions) > KEPT_VERSION_COUNT:
            prune_record(record_path, versions, volume)


def prune_record(record_path: Path, versions: list[Version], volume: Path) -> None:
    """Remove the old `versions` from the volume and from the record at `record_path`."""
    kept_versions = versions[-KEPT_VERSION_COUNT:]
    required_versions = list(kept_versions)
    for path, other_versions in read_other_records(record_path).items():
        if other_versions is None:
            log_message(f"warning: no old version is freed, because {path.relative_to(volume)} cannot be read")
            return
        required_versions += other_versions
    try:
        running_versions = remove_versions(versions[:-KEPT_VERSION_COUNT], required_versions, volume)
    except OSError as error:
        log_message(f"warning: an old version could not be freed, and the next pod will try again: {error}")
    else:
        write_record(record_path, running_versions + kept_versions)


def link_previous_cache(plan: dict[str, Any], volume: Path) -> None:
    """Link the compile cache to its directory under a previous name, which older pods may still be using."""
    cache = volume / plan["cache"]
    if cache.is_symlink() and not cache.exists():
        cache.unlink()
    if cache.exists():
        return
    for name in plan["earlier_caches"]:
        previous_cache = volume / name
        if not previous_cache.is_dir():
            continue
        if plan["inherits_cache"]:
            cache.symlink_to(previous_cache.name)
            log_message(f"the compile cache stays in {name}")
            return
        if has_persistent_data(previous_cache):
            log_message(
                f"warning: {name}/persistent is not used, as another package may have written it. "
                "Copy what you trust to data/"
            )


def migrate_legacy_directories(plan: dict[str, Any], volume: Path, record_path: Path) -> None:
    """Migrate from the deployment's compile caches. The one that a pod started last has the current data."""
    names = [version.cache for version in reversed(read_record(record_path) or ())]
    names.append(plan["cache"])
    if not plan["inherits_cache"]:
        names = [name for name in names if name not in plan["earlier_caches"]]
    shared_caches = set()
    for versions in read_other_records(record_path).values():
        shared_caches.update((volume / version.cache).resolve() for version in versions or ())
    for directory in plan.get("data_directories", ()):
        migrate_persistent_directory(volume / directory, [volume / name for name in names], shared_caches)
    cache = volume / plan["cache"]
    for source, destination in plan.get("home_caches", {}).items():
        migrate_home_cache(cache / source, cache / destination, cache / f"migrated-{hash_to_filename(source)}")


def remove_versions(old_versions: list[Version], required_versions: list[Version], volume: Path) -> list[Version]:
    """Remove what only `old_versions` use. Return those that remain because a pod still uses their compile cache."""
    running_versions = [version for version in old_versions if is_cache_in_use(volume / version.cache)]
    unused_caches = {volume / version.cache for version in old_versions}
    unused_digests = {digest for version in old_versions for digest in version.files}
    for version in required_versions + running_versions:
        cache = volume / version.cache
        unused_caches -= {cache, cache.resolve()}
        unused_digests -= set(version.files)
    for cache in sorted(unused_caches):
        remove_cache(cache)
    for digest in unused_digests:
        remove_blob(volume, digest)
    if unused_digests:
        log_message(f"freed {len(unused_digests)} files of older versions")
    return running_versions


def is_cache_in_use(cache: Path) -> bool:
    lock_path = StartupState(cache / "boot").usage_lock
    if not lock_path.exists():
        return False
    with lock_path.open("a") as lock_file:
        return not try_acquire_lock(lock_file)


def remove_cache(cache: Path) -> None:
    if not cache.is_dir():
        return
    state = StartupState(cache / "boot")
    name = f"caches/{cache.resolve().name}"
    if cache.is_symlink() or state.legacy_lock.exists():
        log_message(f"{name} stays, because a deployment that keeps no record may use it")
        if cache.is_symlink():
            cache.unlink()
        return
    state.warm_marker.unlink(missing_ok=True)  # A partly removed cache must not count as warm.
    if has_persistent_data(cache):
        clear_directory(cache, keep=[cache / "persistent"])
        log_message(f"freed the compile cache of an older version. Its persistent data stays in {name}/persistent")
    else:
        remove_path(cache)
        log_message(f"freed the compile cache of an older version, {name}")


def has_persistent_data(cache: Path) -> bool:
    """Return whether `cache` has data that was not migrated. A migrated directory is replaced by a symlink."""
    paths = (path for path in (cache / "persistent").glob("*") if not path.is_symlink())
    return any(not path.is_dir() or any(path.iterdir()) for path in paths)


def read_other_records(record_path: Path) -> dict[Path, list[Version] | None]:
    return {path: read_record(path) for path in record_path.parent.glob("*.json") if path != record_path}


def read_record(path: Path) -> list[Version] | None:
    """Return the versions in `path`, or None if it is missing, corrupt or of a newer format."""
    try:
        record = read_json(path)
        versions = [Version(entry["cache"], list(entry["files"])) for entry in record["versions"]]
        is_valid = record["format"] in KNOWN_FORMATS and all(map(is_valid_version, versions))
    except (LookupError, TypeError):
        return None
    return versions if is_valid else None


def is_valid_version(version: Version) -> bool:
    if not re.fullmatch(r"caches/\w+", version.cache):
        return False
    return all(re.fullmatch(DIGEST_PATTERN, digest) for digest in version.files)


def write_record(path: Path, versions: list[Version]) -> None:
    is_extended = any(digest.startswith("git-sha256:") for version in versions for digest in version.files)
    record_format = EXTENDED_HASHES_FORMAT if is_extended else RECORD_FORMAT
    write_json(path, {"format": record_format, "versions": [version._asdict() for version in versions]})

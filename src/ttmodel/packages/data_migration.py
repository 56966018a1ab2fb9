"""Moves persistent directories out of the compile caches, where earlier releases stored them.

A directory is renamed, so a running container keeps writing to it. A symlink takes its old path, so a container or an
export of an earlier release still starts with the data. The migration can be interrupted and repeated.
"""

import errno
import os
import secrets
import shutil
import stat
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

from ttmodel.packages.removal_plan import get_cache_creator
from ttmodel.store.caches import CompileCache, get_compile_cache, list_compile_caches
from ttmodel.store.layout import hash_to_filename
from ttmodel.store.persistent_data import OLDER_COPIES, PersistentData, get_persistent_data, is_empty_directory
from ttmodel.utils.filesystem import remove_tree
from ttmodel.utils.os_errors import convert_os_error
lazy from ttmodel.engine.servers import ServerInstance
lazy from ttmodel.events import Reporter
lazy from ttmodel.manifest.version import PackageVersion
lazy from ttmodel.storage import LocalStorage

PENDING_SYMLINK_SUFFIX = ".link"
INCOMPLETE_COPY = "incomplete"


@dataclass(frozen=True)
class LegacyDirectory:
    """A persistent directory in a compile cache, as one package has used it."""

    package_id: str
    path: Path
    container_path: str
    version_index: int
    """0 if the current version uses it, and higher for older versions."""
    is_mounted: bool
    """Whether a running container of the package mounts it."""
    is_trusted: bool
    """False if a trust policy covers the package, and the directory was written outside that policy."""
    last_used: float

    def get_priority(self) -> tuple[bool, int, bool, bool, float]:
        """Return a sort key. The directory with the lowest key becomes the package's directory."""
        is_empty = is_empty_directory(self.path)
        return is_empty and not self.is_mounted, self.version_index, is_empty, not self.is_mounted, -self.last_used


class DataMigration:
    """One migration of the legacy directories of all packages. The caller holds the migration lock."""

    def __init__(self, storage: LocalStorage, reporter: Reporter, instances: Sequence[ServerInstance]) -> None:
        """`instances` are the containers that may mount a legacy directory."""
        self._layout = storage.layout
        self._reporter = reporter
        self._instances = instances
        self._installed_versions = {
            installed.current.id.lower(): installed.versions for installed in storage.index.list_installed()
        }
        self._recorded_versions = [version for _, version in storage.index.iter_records()]

    def run(self, caches: Sequence[CompileCache]) -> None:
        """Migrate the directories in `caches`. A failure for one directory is a warning."""
        directories = []
        for cache in caches:
            for pending_symlink in _list_pending_symlinks(cache):
                _finish_symlink(pending_symlink)
            for path in cache.list_legacy_directories():
                for package_id in self._find_owners(cache, path):
                    directories.append(self._describe_directory(cache, path, package_id))
        directories.sort(key=LegacyDirectory.get_priority)
        destinations = self._choose_destinations(directories)
        directories_by_path = defaultdict(list)
        for directory in directories:
            directories_by_path[directory.path].append(directory)
        # The order is that of priority, so that a repeated migration chooses the same destinations.
        for uses in directories_by_path.values():
            try:
                self._migrate_directory(uses, destinations)
            except OSError as error:
                warn_of_migration_failure(self._reporter, error)

    def _find_owners(self, cache: CompileCache, path: Path) -> list[str]:
        """Find the packages that have used `path`. A package that is only now being fetched is never one of them."""
        creator_id = get_cache_creator(cache)
        mounting_ids = [instance.package_id for instance in self._list_mounting_instances(path)]
        known_ids = {package_id.lower() for package_id in (*mounting_ids, *self._installed_versions, creator_id or "")}
        installed_versions = [version for versions in self._installed_versions.values() for version in versions]
        owner_ids = {
            version.id.lower(): version.id
            for version in (*self._recorded_versions, *installed_versions)
            if version.id.lower() in known_ids
            and path in cache.get_legacy_mounts(version).values()
            and cache in list_compile_caches(self._layout, version)
        }
        if not owner_ids and creator_id:
            return [creator_id]
        return list(owner_ids.values())

    def _describe_directory(self, cache: CompileCache, path: Path, package_id: str) -> LegacyDirectory:
        versions = list(self._installed_versions.get(package_id.lower(), ()))
        versions += [version for version in self._recorded_versions if version.id.lower() == package_id.lower()]
        user_indexes = [index for index, version in enumerate(versions) if self._uses_cache(version, cache)]
        container_paths = {
            hash_to_filename(container_path): container_path
            for version in versions
            for container_path in version.manifest.extensions.persistent
        }
        is_policy_enforced = bool(versions) and versions[0].policy_enforced
        is_mounted = any(
            instance.is_active and instance.package_id == package_id for instance in self._list_mounting_instances(path)
        )
        return LegacyDirectory(
            package_id=package_id,
            path=path,
            container_path=container_paths.get(path.name, "a persistent directory"),
            version_index=min(user_indexes, default=len(versions)),
            is_mounted=is_mounted,
            is_trusted=not is_policy_enforced or any(versions[index].policy_enforced for index in user_indexes),
            last_used=cache.metadata.get("last_used", 0),
        )

    def _uses_cache(self, version: PackageVersion, cache: CompileCache) -> bool:
        return any(cache == get_compile_cache(self._layout, version, profile) for profile in version.manifest.profiles)

    def _choose_destinations(self, directories: Sequence[LegacyDirectory]) -> dict[LegacyDirectory, Path]:
        """Give each of a package's persistent paths the first of `directories`, and keep the others as older copies."""
        destinations: dict[LegacyDirectory, Path] = {}
        for directory in directories:
            root = self._get_data(directory).root
            destination = root / directory.path.name
            is_available = destination not in destinations.values() and self._is_replaceable(destination)
            is_unused = is_empty_directory(directory.path) and not directory.is_mounted
            if not is_unused and not (is_available and directory.is_trusted):
                destination = root / OLDER_COPIES / f"{directory.path.name}-{secrets.token_hex(4)}"
            destinations[directory] = destination
        return destinations

    def _migrate_directory(self, uses: Sequence[LegacyDirectory], destinations: dict[LegacyDirectory, Path]) -> None:
        """Move a directory to one of the packages that have used it, and give each other package a copy."""
        owner, *other_owners = sorted(uses, key=lambda directory: not directory.is_mounted)
        source = owner.path
        has_data = not is_empty_directory(source)
        for directory in uses:
            self._get_data(directory).create_root()
            destinations[directory].parent.mkdir(exist_ok=True)
        if has_data:
            for directory in other_owners:
                _copy_directory(source, destinations[directory])
        destination = destinations[owner]
        pending_symlink = source.with_suffix(PENDING_SYMLINK_SUFFIX)
        pending_symlink.symlink_to(os.path.relpath(destination.resolve(), source.parent.resolve()))
        if has_data or owner.is_mounted:
            _move_directory(source, destination, is_mounted=owner.is_mounted)
        else:
            destination.mkdir(exist_ok=True)
            source.rmdir()
        _finish_symlink(pending_symlink)
        if has_data or owner.is_mounted:
            for directory in uses:
                self._report_destination(directory, destinations[directory])

    def _report_destination(self, directory: LegacyDirectory, destination: Path) -> None:
        subject = f"{directory.container_path} of {directory.package_id}"
        if destination.parent.name == OLDER_COPIES:
            self._reporter.warn(f"Another copy of {subject} is not used, and is kept in {destination}")
        else:
            self._reporter.info(f"Moved {subject} out of the compile cache, to {destination}")

    def _is_replaceable(self, destination: Path) -> bool:
        if not destination.exists():
            return True
        if not is_empty_directory(destination):
            return False
        return not any(instance.is_active for instance in self._list_mounting_instances(destination))

    def _list_mounting_instances(self, directory: Path) -> list[ServerInstance]:
        """List the containers that mount `directory`, directly or through a symlink."""
        real_path = os.path.realpath(directory)
        return [
            instance for instance in self._instances if real_path in map(os.path.realpath, instance.container.mounts)
        ]

    def _get_data(self, directory: LegacyDirectory) -> PersistentData:
        return get_persistent_data(self._layout, directory.package_id)


def needs_migration(cache: CompileCache) -> bool:
    """Return whether `cache` contains a legacy directory, or the symlink of an interrupted migration."""
    return bool(cache.list_legacy_directories() or _list_pending_symlinks(cache))


def warn_of_migration_failure(reporter: Reporter, error: OSError) -> None:
    """Report that `error` has left persistent data in a compile cache."""
    failure = convert_os_error(error)
    reporter.warn(f"Persistent data stays in a compile cache. {failure.cause}. {failure.fix}")


def _list_pending_symlinks(cache: CompileCache) -> list[Path]:
    return list(cache.legacy_data_root.glob(f"*{PENDING_SYMLINK_SUFFIX}"))


def _finish_symlink(pending_symlink: Path) -> None:
    """Give the symlink the path of the directory that was moved, or discard it if the directory was not moved."""
    legacy_path = pending_symlink.with_suffix("")
    if os.path.lexists(legacy_path):
        pending_symlink.unlink()
    else:
        pending_symlink.rename(legacy_path)


def _move_directory(source: Path, destination: Path, *, is_mounted: bool) -> None:
    """Rename `source`. Across filesystems it is copied instead, unless a running container is writing to it."""
    try:
        source.rename(destination)
    except OSError as error:
        if error.errno != errno.EXDEV or is_mounted:
            raise
        _copy_directory(source, destination)
        remove_tree(source)


def _copy_directory(source: Path, destination: Path) -> None:
    """Copy `source` so that `destination` is either complete or absent. Symlinks are copied as symlinks."""
    incomplete_copy = destination.with_name(INCOMPLETE_COPY)
    remove_tree(incomplete_copy)
    shutil.copytree(source, incomplete_copy, symlinks=True, ignore=_list_special_files)
    incomplete_copy.rename(destination)


def _list_special_files(directory: str, names: Collection[str]) -> list[str]:
    """List the sockets, pipes and devices among `names`, which have no content to copy."""
    copied_types = (stat.S_IFREG, stat.S_IFDIR, stat.S_IFLNK)
    return [name for name in names if stat.S_IFMT(Path(directory, name).lstat().st_mode) not in copied_types]

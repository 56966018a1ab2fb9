"""The installed packages.

`installed.json` keeps the format of tt-model-manager. `ENTRY_KEY` in each entry names two records under `_versions/`,
the current version and the previous one, so one rename installs, updates or rolls back a package.
"""

import json
import secrets
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from shlex import quote
from typing import Any

from ttmodel.errors import Error, IntegrityError, check_format, suppress_and_log
from ttmodel.manifest.version import PackageVersion
from ttmodel.store.layout import StoreLayout
from ttmodel.store.upstream import count_names, read_upstream_version
from ttmodel.store.version_files import VersionFiles, read_version_file
from ttmodel.store.version_records import FORMAT, encode_version_record
from ttmodel.utils.filesystem import overwrite_in_place, remove_tree, write_atomically
from ttmodel.utils.formatting import decode_text
from ttmodel.utils.locking import acquire_lock, remove_unless_locked
from ttmodel.utils.records import InvalidRecordError, read_json_object

ENTRY_KEY = "tt_model"
DROPPING_KEY = "tt_model_dropping"
"""The key of the records that `rm --previous` is freeing, so that the next one can continue after a kill."""


@dataclass(frozen=True)
class InstalledPackage:
    """The current version of a package, and the version that `rollback` restores."""

    current: PackageVersion
    previous: PackageVersion | None = None

    @property
    def versions(self) -> tuple[PackageVersion, ...]:
        return (self.current, self.previous) if self.previous else (self.current,)


class CorruptRecordError(IntegrityError):
    """The files of an entry are missing or cannot be read. A pull replaces the entry, and `rm` drops it."""


@dataclass(frozen=True)
class IndexSnapshot:
    """The whole index, read once."""

    installed: dict[str, InstalledPackage]
    unfinished: list[PackageVersion]
    errors: dict[str, CorruptRecordError]
    """By package, or by path if the package is unknown. While there is one, any file may be in use."""


@dataclass(frozen=True)
class PackageIndex:
    """Reads and changes `installed.json`. Package ids are compared without case."""

    layout: StoreLayout

    def lock(self) -> AbstractContextManager[None]:
        """Acquire the lock for writing the index or freeing space. Readers do not need it."""
        return acquire_lock(self.layout.root / "installed.json.lock")

    def list_ids(self) -> list[str]:
        """Return the ids of all installed packages, including those whose entry is corrupt."""
        return _list_package_keys(self._read_entries())

    def get(self, package: str) -> InstalledPackage | None:
        """Return the installed package, or None. Raises `CorruptRecordError` if its entry cannot be read."""
        entries = self._read_entries()
        key = _find_key(entries, package)
        if key is None or not _is_package(key, entries[key]):
            return None
        return self._decode_entry(key, entries[key], lambda: count_names(self.layout, entries))

    def get_if_valid(self, package: str) -> InstalledPackage | None:
        """Return the installed package, or None if it is not installed or its entry is corrupt."""
        with suppress_and_log(CorruptRecordError):
            return self.get(package)
        return None

    def list_installed(self) -> list[InstalledPackage]:
        """Return the packages whose entries can be read."""
        return list(self.read_snapshot().installed.values())

    def read_snapshot(self) -> IndexSnapshot:
        """Return all installed packages, unfinished pulls and corrupt entries."""
        return self._create_snapshot(self._read_entries())

    def list_ids_with_previous(self) -> list[str]:
        """Return the packages that have a previous version, even a corrupt one or one whose removal did not finish."""
        entries = self._read_entries()
        package_ids = []
        for key in self._create_snapshot(entries).installed:
            _, record_names = self._split_previous(entries[key])
            if record_names:
                package_ids.append(key)
        return sorted(package_ids)

    def preview_drop_previous(self, packages: Collection[str]) -> tuple[IndexSnapshot, list[PackageVersion | None]]:
        """Return the index as `drop_previous` will leave it, and the dropped versions. None is an unreadable one."""
        entries = self._read_entries()
        dropped_versions = []
        for key in sorted(entries.keys() & packages):
            previous_name = _get_references(entries[key]).get("previous")
            entries[key], record_names = self._split_previous(entries[key])
            for record_name in record_names:
                version = self._files.get(record_name)
                if version or record_name == previous_name:
                    dropped_versions.append(version)
        return self._create_snapshot(entries), dropped_versions

    def needs_repair(self, version: PackageVersion) -> bool:
        """Return whether a pull has to record the installed `version` again, although it has nothing to fetch."""
        previous_name = _get_references(self._read_entry(version.id)).get("previous")
        pull_path = self._files.get_pull_path(version.id)
        if pull_path.exists() and read_version_file(pull_path) in (None, version):
            return True
        return bool(previous_name) and not self._files.get(previous_name)

    def recover_partial_versions(self, packages: Collection[str]) -> list[PackageVersion]:
        """Reconstruct versions from the index and the copies of the manifests, without their records."""
        if not packages:
            return []
        versions = []
        with suppress_and_log(Error, OSError):
            entries = self._read_entries()
            for key in sorted(entries.keys() & packages):
                if isinstance(entries[key], dict):
                    with suppress_and_log(Error, OSError):
                        versions.append(read_upstream_version(self.layout, key, entries[key], Counter()))
        return versions

    def get_revision(self, package: str) -> str | None:
        """Return the revision that the index names, even if the package's record is corrupt."""
        entry = self._read_entry(package)
        revision = entry.get("revision") if isinstance(entry, dict) else None
        return revision if isinstance(revision, str) else None

    def install(self, version: PackageVersion, loaded_id: str) -> list[PackageVersion]:
        """Make `version` current, and return the versions that this removes from the index."""
        with self.lock():
            old = self.get_if_valid(version.id)
            previous = _select_previous(old, version) if old else self._recover_previous(version)
            return self._replace_entry(old, InstalledPackage(version, previous), loaded_id)

    def update_current(self, recorded: PackageVersion, version: PackageVersion, loaded_id: str) -> list[PackageVersion]:
        """Replace the current version `recorded` by its more complete `version`, unless another has replaced it."""
        with self.lock():
            old = self.get_if_valid(version.id)
            if old and (old.current.content, old.current.revision) != (recorded.content, recorded.revision):
                return self._save_orphans(self._files.remove_pull(version.id))
            previous = old.previous if old else None
            return self._replace_entry(old, InstalledPackage(version, previous), loaded_id)

    def swap_versions(self, installed: InstalledPackage, loaded_id: str) -> None:
        """Make the previous version current, and the current one previous."""
        assert installed.previous
        with self.lock():
            self._write_entry(InstalledPackage(installed.previous, installed.current), loaded_id)

    def drop(
        self, packages: Collection[str], versions: Sequence[PackageVersion], allow_full_disk: bool = False
    ) -> None:
        """Remove `packages` from the index, and keep the records of `versions` until their files are freed.

        The caller has the lock. On a full disk, this fails unless `allow_full_disk` is set.
        """
        saved_records = {encode_version_record(version) for _, version in self.iter_records()}
        ignored_errors = (OSError,) if allow_full_disk else ()
        with suppress_and_log(*ignored_errors):
            self._save_orphans(version for version in versions if encode_version_record(version) not in saved_records)
        dropped_ids = {package.lower() for package in packages}
        self._record_same_name_packages(dropped_ids)
        entries = self._read_entries()
        remaining_entries = {key: entry for key, entry in entries.items() if key.lower() not in dropped_ids}
        if remaining_entries != entries:
            self._write_entries(remaining_entries, allow_full_disk=allow_full_disk)
        for package in packages:
            remove_tree(self.layout.get_manifest_copy_path(package).parent)
            remove_tree(self._files.get_pull_path(package))

    def drop_previous(self, packages: Collection[str], finished: bool) -> None:
        """Remove the previous versions of `packages` from the index. The caller has the lock.

        Unless `finished` is set, the entries name the dropped records, which fails on a full disk.
        """
        entries = self._read_entries()
        for key in entries.keys() & packages:
            entries[key], record_names = self._split_previous(entries[key])
            if record_names and not finished:
                entries[key][DROPPING_KEY] = record_names
        self._write_entries(entries, allow_full_disk=finished)

    @contextmanager
    def acquire_lease(self, version: PackageVersion) -> Iterator[None]:
        """Keep `version` from being freed until the block or the process ends. A locked file names its record."""
        with ExitStack() as exit_stack:
            with self.lock():
                record_name = _get_references(self._read_entry(version.id)).get("current")
                if self._files.get(record_name) != version:
                    record_name = self._files.save(version)
                lease_path = self.layout.leases / f"{record_name}.{secrets.token_hex(6)}.lock"
                exit_stack.enter_context(acquire_lock(lease_path))
                exit_stack.callback(remove_tree, lease_path)
            yield

    def list_leased_versions(
        self, is_locked: Callable[[Path], bool] = lambda path: not remove_unless_locked(path)
    ) -> list[PackageVersion]:
        """Return the versions that running commands have leased.

        The default `is_locked` removes the leases of commands that have ended, and needs the index's lock.
        """
        lease_paths = filter(is_locked, self.layout.leases.glob("*.lock"))
        versions = (self._files.get(path.name.partition(".")[0]) for path in lease_paths)
        return [version for version in versions if version]

    def start_pull(self, version: PackageVersion) -> None:
        """Record an unfinished pull, so that `list` shows it and nothing frees the files that it has fetched."""
        with self.lock():
            self._save_orphans(old for old in self._files.remove_pull(version.id) if old != version)
            write_atomically(self._files.get_pull_path(version.id), encode_version_record(version))

    def save_without_activating(self, version: PackageVersion) -> None:
        """End a pull without installing `version`. Its record stays until it is installed or freed."""
        with self.lock():
            self._save_orphans([version, *self._files.remove_pull(version.id)])

    def list_unfinished_pulls(self) -> list[PackageVersion]:
        """Return the versions of the unfinished pulls whose records can be read."""
        return [version for _, version in self._files.iter_pulls() if version]

    def iter_records(self) -> Iterator[tuple[Path, PackageVersion]]:
        """Yield every recorded version, including those that left the index and are not freed yet."""
        return ((path, version) for path, version in self._files.iter_records() if version)

    def list_unreadable_records(self) -> list[Path]:
        """Return the paths of the corrupt version records."""
        return [path for path, version in self._files.iter_records() if not version and path.exists()]

    @property
    def _files(self) -> VersionFiles:
        return VersionFiles(self.layout)

    def _create_snapshot(self, entries: dict[str, Any]) -> IndexSnapshot:
        snapshot = IndexSnapshot(installed={}, unfinished=[], errors={})
        get_name_counts = cache(lambda: count_names(self.layout, entries))
        for key in _list_package_keys(entries):
            try:
                snapshot.installed[key] = self._decode_entry(key, entries[key], get_name_counts)
                self._check_previous(key, entries[key], snapshot.installed[key])
            except CorruptRecordError as error:
                snapshot.errors[key] = error
        for package in self._find_packages_without_entry(entries):
            reason = f"Its entry is missing from {self.layout.index}"
            snapshot.errors[package] = _create_corruption_error(package, reason)
        packages_by_pull_path = {self._files.get_pull_path(key): key for key in entries}
        for path, version in self._files.iter_pulls():
            if version:
                snapshot.unfinished.append(version)
            elif path.exists():
                cause = f"The record of an unfinished pull is corrupt: {path}"
                fix = f"Remove it with `rm {quote(str(path))}`, and run that pull again."
                snapshot.errors.setdefault(packages_by_pull_path.get(path, str(path)), CorruptRecordError(cause, fix))
        return snapshot

    def _split_previous(self, entry: dict[str, Any]) -> tuple[dict[str, Any], list[str]]:
        """Return `entry` without its previous version, and the names of the records that it then no longer needs."""
        references = _get_references(entry)
        new_entry = {key: value for key, value in entry.items() if key != DROPPING_KEY}
        record_names = []
        if isinstance(entry.get(DROPPING_KEY), list):
            record_names += entry[DROPPING_KEY]
        record_names.append(references.get("previous"))
        current = self._files.get(references.get("current"))
        if current and current.revision != entry.get("revision"):
            # tt-model-manager has installed another version, so the recorded one is the previous version.
            record_names.append(new_entry.pop(ENTRY_KEY)["current"])
        elif references:
            new_entry[ENTRY_KEY] = {**references, "previous": None}
        return new_entry, [str(name) for name in record_names if name]

    def _decode_entry(self, key: str, entry: Any, get_name_counts: Callable[[], Counter[str]]) -> InstalledPackage:
        references = _get_references(entry)
        check_format(references, FORMAT, f"The entry of {key} in {self.layout.index}")
        if not _is_complete_entry(entry):
            raise _create_corruption_error(key, f"Its entry in {self.layout.index} is incomplete")
        current = self._files.get(references.get("current"))
        if references and not current:
            path = self._files.get_path(references["current"])
            raise _create_corruption_error(key, f"Its record {path} cannot be read")
        if current and current.revision == entry.get("revision"):
            return InstalledPackage(current, self._files.get(references.get("previous")))
        try:
            return InstalledPackage(read_upstream_version(self.layout, key, entry, get_name_counts()), current)
        except Error as error:
            raise _create_corruption_error(key, error.cause) from None
        except OSError as error:
            raise _create_corruption_error(key, f"{error.strerror}: {error.filename}") from None

    def _check_previous(self, key: str, entry: Any, installed: InstalledPackage) -> None:
        record_name = _get_references(entry).get("previous")
        if record_name and not installed.previous:
            path = self._files.get_path(record_name)
            raise _create_corruption_error(key, f"The record of its previous version, {path}, cannot be read")

    def _find_packages_without_entry(self, entries: dict[str, Any]) -> set[str]:
        """Return the packages that have no entry but still have the copy of their manifest, which `rm` deletes."""
        get_copy_path = self.layout.get_manifest_copy_path
        known_paths = {str(get_copy_path(key).parent).lower() for key in entries}
        unknown_paths = {path for path in self.layout.root.glob("pulled/*") if str(path).lower() not in known_paths}
        if not unknown_paths:
            return set()
        return {version.id for _, version in self.iter_records() if get_copy_path(version.id).parent in unknown_paths}

    def _recover_previous(self, new_version: PackageVersion) -> PackageVersion | None:
        """Return the newest readable version of a corrupt entry whose content differs from `new_version`."""
        references = _get_references(self._read_entry(new_version.id))
        versions = [self._files.get(references.get(key)) for key in ("current", "previous")]
        return next((version for version in versions if version and version.content != new_version.content), None)

    def _record_same_name_packages(self, dropped_ids: Collection[str]) -> None:
        """Write records for the remaining packages that have the name of a dropped one.

        tt-model-manager let packages of one name share a compile cache, which the last of them must not inherit.
        """
        installed = self.read_snapshot().installed
        entries = self._read_entries()
        names = {package.current.manifest.name for key, package in installed.items() if key.lower() in dropped_ids}
        for key, package in installed.items():
            if key.lower() in dropped_ids or package.current.manifest.name not in names:
                continue
            if self._files.get(_get_references(entries[key]).get("current")) != package.current:
                self._write_entry(package, entries[key].get("image_loaded_id"))

    def _replace_entry(
        self, old: InstalledPackage | None, new: InstalledPackage, loaded_id: str
    ) -> list[PackageVersion]:
        self._write_entry(new, loaded_id)
        old_versions = list(old.versions) if old else []
        old_versions += self._files.remove_pull(new.current.id)
        return self._save_orphans(version for version in old_versions if version not in new.versions)

    def _save_orphans(self, versions: Iterable[PackageVersion]) -> list[PackageVersion]:
        """Save and return `versions`. A record stays until its image, blobs and caches have been freed."""
        orphans = list(versions)
        for version in orphans:
            self._files.save(version)
        return orphans

    def _write_entry(self, installed: InstalledPackage, loaded_id: str) -> None:
        version = installed.current
        manifest = version.manifest
        manifest_path = self.layout.get_manifest_copy_path(version.id)
        entries = self._read_entries()
        references = {
            "format": FORMAT,
            "current": self._files.save(version),
            "previous": self._files.save(installed.previous) if installed.previous else None,
        }
        old_entry = entries.pop(_find_key(entries, version.id) or "", None)
        if not isinstance(old_entry, dict):
            old_entry = {}
        entries[version.id] = {
            **old_entry,
            "repo_id": version.id,
            "container": True,
            "image": version.tag,
            "revision": version.revision,
            "manifest": str(manifest_path),
            "arch": manifest.arch,
            "image_digest": manifest.image.digest,
            "image_loaded_id": loaded_id,
            "profile": manifest.default_profile.name,
            "profiles": [profile.name for profile in manifest.profiles],
            ENTRY_KEY: references,
        }
        # The index comes first, because an entry that tt-model-manager wrote has no other copy of its manifest.
        self._write_entries(entries)
        write_atomically(manifest_path, decode_text(version.manifest_bytes).encode())

    def _write_entries(self, entries: dict[str, Any], *, allow_full_disk: bool = False) -> None:
        data = json.dumps(entries, indent=2).encode()
        if allow_full_disk:
            overwrite_in_place(self.layout.index, data)
        else:
            write_atomically(self.layout.index, data)

    def _read_entry(self, package: str) -> Any:
        entries = self._read_entries()
        return entries.get(_find_key(entries, package) or "")

    def _read_entries(self) -> dict[str, Any]:
        try:
            return read_json_object(self.layout.index)
        except FileNotFoundError:
            return {}
        except InvalidRecordError:
            raise IntegrityError(
                f"{self.layout.index} is corrupt: it is not a JSON object",
                "Fix it, or move it away and pull your packages again; their blobs, weights and caches are reused.",
            ) from None


def _list_package_keys(entries: dict[str, Any]) -> list[str]:
    return sorted(key for key, entry in entries.items() if _is_package(key, entry))


def _is_package(key: str, entry: Any) -> bool:
    """Return whether `entry` is a package, even a corrupt one. tt-model-manager also lists bundles without an image."""
    if not isinstance(entry, dict):
        return "/" in key
    return bool(entry.get("container")) or ENTRY_KEY in entry


def _is_complete_entry(entry: Any) -> bool:
    if not isinstance(entry, dict):
        return False
    return ENTRY_KEY not in entry or bool(entry.get("container") and _get_references(entry).get("current"))


def _get_references(entry: Any) -> dict[str, Any]:
    """Return the object under `ENTRY_KEY`, which names the records of `entry`. It is empty if missing or invalid."""
    references = entry.get(ENTRY_KEY) if isinstance(entry, dict) else None
    return references if isinstance(references, dict) else {}


def _create_corruption_error(package: str, reason: str) -> CorruptRecordError:
    return CorruptRecordError(
        f"The install of {package} is corrupt. {reason}",
        f"Run `tt-model pull {package}` to repair it, or `tt-model rm {package}`.",
    )


def _find_key(entries: dict[str, Any], package: str) -> str | None:
    return next((key for key in entries if key.lower() == package.lower()), None)


def _select_previous(old: InstalledPackage, new_version: PackageVersion) -> PackageVersion | None:
    """Return the previous version after an update. An update that serves the same files keeps the present one."""
    if old.current.content == new_version.content:
        return old.previous
    can_roll_back = old.previous is not None and old.previous.content != new_version.content
    if can_roll_back and old.current.content_by_files == new_version.content_by_files:
        return old.previous
    return old.current

"""Compile caches, one for each image, weights, architecture and mesh, and the startup durations that they give.

Containers write the subdirectories of a cache, never the cache's directory itself, which contains its metadata.
"""

import json
import os
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from ttmodel.errors import UnsupportedFormatError, check_format, suppress_and_log
from ttmodel.launch.workload import CACHE_MOUNT_POINTS, HOME, render_passwd
from ttmodel.manifest.cache_key import CacheKey
from ttmodel.manifest.hardware import VENDORS
from ttmodel.manifest.profiles import Profile
from ttmodel.manifest.published_cache import HardwareInfo
from ttmodel.manifest.version import PackageVersion
from ttmodel.store.layout import StoreLayout, hash_to_filename
from ttmodel.store.persistent_data import is_empty_directory
from ttmodel.utils.filesystem import remove_tree, write_atomically
from ttmodel.utils.records import InvalidRecordError, decode_record, read_json_object

FORMAT = 1
MAX_RECORDED_STARTUPS = 32
START_TIME_TOLERANCE_SECONDS = 0.2
"""The start times of two containers of one profile differ by more than this."""
CACHE_METADATA_FILE = "tt-model-cache.json"


@dataclass(frozen=True)
class _WarmupRecord:
    """The keys of a cache's metadata that record its successful startups."""

    profiles: tuple[str, ...] | None = None
    ready_boots: tuple[str, ...] = ()


@dataclass(frozen=True)
class _StartupOrigin:
    """The container whose startup was timed."""

    started: float
    settings: str | None = None


@dataclass(frozen=True)
class CompileCache:
    """The directory of one compile cache. Each property reads the metadata file again."""

    directory: Path

    @property
    def metadata(self) -> dict[str, Any]:
        """The content of the metadata file. It is empty if that file is missing, invalid or of a newer format."""
        return _read_optional_object(self.directory / CACHE_METADATA_FILE)

    @property
    def is_warm(self) -> bool:
        """Whether a server has become ready with this cache."""
        return bool(self.metadata.get("warm"))

    @property
    def profiles(self) -> list[str]:
        """The profiles that have become ready with this cache. Other profiles may still have much to compile."""
        return list(self._read_warmup().profiles or ())

    @property
    def hardware(self) -> HardwareInfo | None:
        """The hardware that filled this cache, or None for the cache of a release that did not record it."""
        with suppress_and_log(InvalidRecordError):
            return decode_record(self.metadata.get("hardware"), HardwareInfo)
        return None

    @property
    def is_unverified(self) -> bool:
        """Whether this is a published cache with which no server on this machine has become ready."""
        return self.is_warm and bool(self.metadata.get("published")) and not self._read_warmup().ready_boots

    @property
    def passwd_path(self) -> Path:
        return self.directory / "passwd"

    @property
    def legacy_data_root(self) -> Path:
        """The parent of the persistent directories that earlier releases stored in the cache."""
        return self.directory / "persistent"

    def check_format(self) -> None:
        """Raise `UnsupportedFormatError` if the metadata has a newer format. Such a cache must not be changed."""
        _check_file_format(self.directory / CACHE_METADATA_FILE)

    def is_warm_for(self, profile: str) -> bool:
        """Return whether the cache is warm for `profile`. A warm cache that lists no profile is warm for all."""
        if not self.is_warm:
            return False
        profiles = self.profiles
        return not profiles or profile in profiles

    def get_mounts(self, version: PackageVersion) -> dict[str, Path]:
        """Return the host directory for each container path."""
        mounts = {target: self.directory / name for name, target in CACHE_MOUNT_POINTS.items()}
        if not _has_home_directory(version):  # A mount would hide the files in the image's home.
            mounts[HOME] = self.directory / "home"
        if version.manifest.prebuilt:
            for path in version.manifest.prebuilt.writable:
                mounts[path] = self.directory / "scratch" / hash_to_filename(path)
        return mounts

    def get_legacy_mounts(self, version: PackageVersion) -> dict[str, Path]:
        """Map each persistent container path of `version` to the host directory that earlier releases used."""
        return {path: self.legacy_data_root / hash_to_filename(path) for path in version.manifest.extensions.persistent}

    def list_legacy_directories(self) -> list[Path]:
        """List the persistent directories that are not migrated yet. A migrated one is a symlink."""
        return sorted(path for path in self.legacy_data_root.glob("*") if path.is_dir(follow_symlinks=False))

    def has_legacy_data(self) -> bool:
        """Return whether a persistent directory that is not migrated yet has any entry."""
        return not all(map(is_empty_directory, self.list_legacy_directories()))

    def prepare(self, version: PackageVersion, key: CacheKey) -> None:
        """Create the metadata and the mounted directories, which the engine would otherwise create as root."""
        self.check_format()
        for directory in self.get_mounts(version).values():
            directory.mkdir(parents=True, exist_ok=True)
        if version.manifest.prebuilt:
            write_atomically(self.passwd_path, render_passwd(os.getuid(), os.getgid()).encode())
        if not self.metadata:
            self.initialize_metadata(version, key, warm=_uses_upstream_cache(version))

    def initialize_metadata(self, version: PackageVersion, key: CacheKey, warm: bool) -> None:
        """Record the package and the key of the cache, with no profile."""
        self.update_metadata(package=version.id, key=asdict(key), warm=warm, profiles=[])

    def update_metadata(self, **changes: object) -> None:
        """Set the keys in `changes`, and keep all others."""
        self.check_format()
        metadata = {"format": FORMAT, **self.metadata, **changes}
        write_atomically(self.directory / CACHE_METADATA_FILE, json.dumps(metadata, indent=1).encode())

    def mark_used(self, hardware: HardwareInfo) -> None:
        """Record the time of use, and `hardware` if the cache is still cold."""
        if self.is_warm:
            self.update_metadata(last_used=time.time())
        else:
            self.update_metadata(last_used=time.time(), hardware=asdict(hardware))

    def clear(self) -> None:
        """Remove the compiled files and mark the cache as cold. The server's home stays."""
        self.update_metadata(warm=False, profiles=[], published=None, signed_by=None, failed=False, ready_boots=[])
        for name in CACHE_MOUNT_POINTS:
            remove_tree(self.directory / name)

    def mark_warm(self, profile: str, startup_id: str) -> None:
        """Record that the startup `startup_id` of `profile` became ready, unless the cache has been removed."""
        recorded_ids = self._read_warmup().ready_boots
        if not self.metadata or startup_id in recorded_ids:
            return
        startup_ids = [*recorded_ids, startup_id][-MAX_RECORDED_STARTUPS:]
        self.update_metadata(warm=True, profiles=sorted({*self.profiles, profile}), ready_boots=startup_ids)

    def _read_warmup(self) -> _WarmupRecord:
        with suppress_and_log(InvalidRecordError):
            return decode_record(self.metadata, _WarmupRecord)
        return _WarmupRecord()


def get_compile_cache(layout: StoreLayout, version: PackageVersion, profile: Profile) -> CompileCache:
    """Return the cache that `profile` of `version` uses, whether or not it exists."""
    if _uses_upstream_cache(version):
        return CompileCache(layout.root / version.manifest.name)
    return CompileCache(layout.caches / version.get_cache_name(profile))


def list_compile_caches(layout: StoreLayout, version: PackageVersion) -> set[CompileCache]:
    """Return the caches of all profiles, with and without a trust policy, because a policy may be added or removed."""
    caches: set[CompileCache] = set()
    for policy_enforced in (False, True):
        variant = replace(version, policy_enforced=policy_enforced)
        caches.update(get_compile_cache(layout, variant, profile) for profile in version.manifest.profiles)
    return caches


def iter_all_compile_caches(layout: StoreLayout) -> Iterator[CompileCache]:
    """Yield every cache in the store, including those that were adopted from tt-model-manager."""
    directories = list(layout.caches.glob("*"))
    directories += [path.parent for path in layout.root.glob(f"*/{CACHE_METADATA_FILE}")]
    return (CompileCache(directory) for directory in sorted(directories) if directory.is_dir())


def find_foreign_directories(parent: Path) -> list[Path]:
    """Return the subdirectories that belong to another user.

    A container that ran as root leaves them behind, and they make the next startup fail after some minutes.
    """
    with suppress_and_log(OSError):
        subdirectories = (path for path in parent.iterdir() if path.is_dir(follow_symlinks=False))
        return [path for path in subdirectories if path.stat().st_uid != os.getuid()]
    return []


def get_startup_durations(layout: StoreLayout, package: str, profile: str) -> dict[str, float]:
    """Return the seconds that the last `cold` and the last `warm` startup took on this host."""
    record = _read_optional_object(_get_durations_path(layout, package, profile))
    return {kind: record[kind] for kind in ("cold", "warm") if isinstance(record.get(kind), (int, float))}


def record_startup_duration(
    layout: StoreLayout, package: str, profile: str, kind: str, seconds: float, settings: str | None = None
) -> None:
    """Record the `cold` or `warm` startup that has just ended. `settings` is the container's label of that name."""
    path = _get_durations_path(layout, package, profile)
    origin = _StartupOrigin(time.time() - seconds, settings)
    record = {**_read_optional_object(path), "format": FORMAT, kind: round(seconds, 1), f"{kind}_of": asdict(origin)}
    with suppress_and_log(UnsupportedFormatError):
        _check_file_format(path)
        write_atomically(path, json.dumps(record).encode())


def get_container_startup_durations(
    layout: StoreLayout, package: str, profile: str, started: float, settings: str | None
) -> dict[str, float]:
    """Return the startup durations of the container that started at `started`, and of others with equal `settings`."""
    record = _read_optional_object(_get_durations_path(layout, package, profile))
    durations = {}
    for kind, seconds in get_startup_durations(layout, package, profile).items():
        with suppress_and_log(InvalidRecordError):
            origin = decode_record(record.get(f"{kind}_of"), _StartupOrigin)
            is_same_container = abs(origin.started - started) < START_TIME_TOLERANCE_SECONDS
            if is_same_container or (settings and origin.settings == settings):
                durations[kind] = seconds
    return durations


def _uses_upstream_cache(version: PackageVersion) -> bool:
    return version.upstream_cache and not version.policy_enforced


def _has_home_directory(version: PackageVersion) -> bool:
    """Return whether the image has a home. If only the engine has it, assume one for images built on tt-metal."""
    if version.image:
        return f"HOME={HOME}" in version.image.env
    return VENDORS[version.manifest.arch] == "tenstorrent" and not version.manifest.replaces_entrypoint


def _get_durations_path(layout: StoreLayout, package: str, profile: str) -> Path:
    name = hash_to_filename(f"{package.lower()} {profile}")
    return layout.startup_durations / f"{name}.json"


def _check_file_format(path: Path) -> None:
    with suppress_and_log(OSError, InvalidRecordError):
        check_format(read_json_object(path), FORMAT, path)


def _read_optional_object(path: Path) -> dict[str, Any]:
    with suppress_and_log(OSError, InvalidRecordError, UnsupportedFormatError):
        document = read_json_object(path)
        check_format(document, FORMAT, path)
        return document
    return {}

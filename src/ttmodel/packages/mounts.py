"""The host directories that a version's container mounts."""

import posixpath
from dataclasses import replace
from pathlib import Path, PurePosixPath

from ttmodel.launch.launch import Mount
from ttmodel.launch.model_files import HF_HOME, get_gguf_files, get_weights_alias, uses_gguf_from_weights
from ttmodel.store.caches import CompileCache, find_foreign_directories, get_compile_cache, list_compile_caches
from ttmodel.store.home_caches import migrate_home_caches
from ttmodel.store.persistent_data import get_persistent_data
from ttmodel.transfer.checksums import has_size
from ttmodel.utils.directories import open_subdirectory
from ttmodel.utils.os_errors import annotate_error_path
from ttmodel.weights.view import WeightsView, add_alias, hide_files, plan_view, write_view
lazy from ttmodel.errors import Error
lazy from ttmodel.manifest.pins import PinnedWeights
lazy from ttmodel.manifest.profiles import Profile
lazy from ttmodel.manifest.version import PackageVersion
lazy from ttmodel.packages.persistent_data import PersistentDataManager
lazy from ttmodel.storage import LocalStorage


class MountManager:
    """Lists and creates the host side of a server's mounts: weights view, compile cache and persistent data."""

    def __init__(self, *, storage: LocalStorage, persistent_data: PersistentDataManager) -> None:
        self._storage = storage
        self._persistent_data = persistent_data

    def list_mounts(self, version: PackageVersion, profile: Profile) -> tuple[Mount, ...]:
        """Return the mounts of a server. This creates nothing, so it also works before the directories exist."""
        layout = self._storage.layout
        cache = get_compile_cache(layout, version, profile)
        mounts = [Mount(layout.get_view_directory(version), HF_HOME, is_managed=True)]
        for target, source in self._plan_view(version).mounts.items():
            mounts.append(Mount(source, target, read_only=True))
        for target, source in self._get_writable_mounts(cache, version).items():
            mounts.append(Mount(source, target, is_managed=True))
        for target, blob in version.side_files.items():
            mounts.append(Mount(layout.get_blob_path(blob), target, read_only=True))
        if version.manifest.prebuilt:
            mounts.append(Mount(cache.passwd_path, "/etc/passwd", read_only=True, is_managed=True))
        return tuple(mounts)

    def prepare(self, version: PackageVersion, profile: Profile) -> None:
        """Create the directories of one profile before its server starts. An unwritable directory is an error."""
        layout = self._storage.layout
        if uses_gguf_from_weights(version.manifest) and version.weights[0].files is not None:
            get_gguf_files(version.manifest, version.weights[0])  # It raises if the weights have no usable file.
        cache = get_compile_cache(layout, version, profile)
        self._persistent_data.migrate(required_caches=list_compile_caches(layout, version))
        writable_directories = self._get_writable_mounts(cache, version).values()
        for directory in (cache.directory, *writable_directories, layout.get_view_directory(version)):
            error = self._find_write_error(directory)
            if error:
                raise error
        self._prepare_writable_mounts(cache, version, profile)
        self._prepare_view(version)

    def prepare_all(self, version: PackageVersion) -> None:
        """Create the directories of every profile, so that the command from `serve --print` works after a pull.

        Unwritable directories are skipped.
        """
        layout = self._storage.layout
        self._persistent_data.migrate()
        for profile in version.manifest.profiles:
            cache = get_compile_cache(layout, version, profile)
            if not self._find_write_error(cache.directory):
                self._prepare_writable_mounts(cache, version, profile)
        if not self._find_write_error(layout.get_view_directory(version)):
            self._prepare_view(version)

    def _get_writable_mounts(self, cache: CompileCache, version: PackageVersion) -> dict[str, Path]:
        """Map the container paths of the compile cache and of the persistent directories to host directories.

        An export migrates nothing, so it may name a legacy directory. The migration leaves a symlink at that path.
        """
        data_mounts = get_persistent_data(self._storage.layout, version.id).get_mounts(version)
        for target, legacy_directory in cache.get_legacy_mounts(version).items():
            is_unmigrated = legacy_directory.is_dir(follow_symlinks=False) and not data_mounts[target].exists()
            if is_unmigrated and self._storage.index.get_if_valid(version.id):
                data_mounts[target] = legacy_directory
        return cache.get_mounts(version) | data_mounts

    def _find_write_error(self, directory: Path) -> Error | None:
        for path in (directory, *find_foreign_directories(directory)):
            error = self._storage.permissions.find_write_error(path)
            if error:
                return error
        return None

    def _prepare_view(self, version: PackageVersion) -> None:
        view = self._plan_view(version)
        view_directory = self._storage.layout.get_view_directory(version)
        with annotate_error_path(view_directory):
            write_view(view_directory, view)

    def _prepare_writable_mounts(self, cache: CompileCache, version: PackageVersion, profile: Profile) -> None:
        """Create the directories with the mount points and workdir inside them, which the engine creates as root."""
        cache.prepare(version, version.get_cache_key(profile))
        migrate_home_caches(cache, version.manifest.kind)
        if version.manifest.extensions.persistent:
            get_persistent_data(self._storage.layout, version.id).create_root()
        writable_mounts = self._get_writable_mounts(cache, version)
        workdir = version.image.workdir.replace("\0", "") if version.image else ""
        side_file_directories = map(posixpath.dirname, version.side_files)
        required_paths = [
            PurePosixPath(path) for path in (*writable_mounts, *side_file_directories, posixpath.normpath(workdir))
        ]
        for target, source in writable_mounts.items():
            source.mkdir(exist_ok=True)
            for path in required_paths:
                if PurePosixPath(target) in path.parents:
                    with annotate_error_path(source), open_subdirectory(source, path.relative_to(target)):
                        pass  # Opening the subdirectory creates it.

    def _plan_view(self, version: PackageVersion) -> WeightsView:
        branches = [reference.revision for reference in version.manifest.all_weights]
        declared_pins = version.weights
        inferred_pins = version.inferred_weights
        if version.policy_enforced:
            declared_pins = tuple(map(self._filter_verified_files, declared_pins))
            inferred_pins = tuple(map(self._filter_verified_files, inferred_pins))
        view = plan_view(self._storage.weights, declared_pins, branches, inferred_pins)
        for pin, visible_pin in zip(version.all_pins, (*declared_pins, *inferred_pins), strict=True):
            hidden_files = set(pin.files or ()) - set(visible_pin.files or ())
            hide_files(view, pin, (file.path for file in hidden_files))
        alias = get_weights_alias(version.manifest)
        if alias:
            add_alias(view, version.weights[0], alias)
        return view

    def _filter_verified_files(self, pin: PinnedWeights) -> PinnedWeights:
        """Return `pin` with only those files that are known to match their signed checksums."""
        verified_files = []
        for file in pin.files or ():
            path = self._storage.weights.get_snapshot_path(pin) / file.path
            if has_size(path, file.size) and self._storage.downloads.is_trusted(pin, file, path):
                verified_files.append(file)
        return replace(pin, files=tuple(verified_files))

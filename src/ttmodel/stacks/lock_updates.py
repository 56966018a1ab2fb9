"""Records the versions of a successful `up` in the lockfile and in the package index."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace

from ttmodel.errors import StorageError
from ttmodel.manifest.reference import parse_reference
from ttmodel.manifest.version import PackageVersion
from ttmodel.packages.installer import Installer
from ttmodel.packages.local_package import LocalPackage
from ttmodel.stacks.desired_state import DesiredModel
from ttmodel.stacks.spec.lockfile import LockEntry
from ttmodel.stacks.spec.reader import ModelSpec
from ttmodel.stacks.stack_file import StackFile
from ttmodel.stacks.versions import create_lock_entry
from ttmodel.storage import LocalStorage


class LockUpdater:
    """Writes the lockfile after a rollout."""

    def __init__(self, *, installer: Installer, storage: LocalStorage) -> None:
        self._installer = installer
        self._storage = storage

    def record_versions(
        self,
        stack_file: StackFile,
        models: Sequence[DesiredModel],
        fetched_packages: Mapping[str, LocalPackage],
        previous_entries: Mapping[str, LockEntry],
        *,
        update: bool,
    ) -> None:
        """Write the versions of `models` to the lockfile, if they differ from `previous_entries`.

        An updated package in `fetched_packages` also becomes the installed version, unless the user has pinned one.
        """
        versions = {model.name: model.version for model in models}
        for model in models:
            package = fetched_packages.get(model.name)
            if not package:
                continue
            versions[model.name] = package.version
            if self._should_activate(package.version, stack_file.stack.models[model.name], update=update):
                self._installer.activate(package)
        entries = _create_lock_entries(stack_file, versions)
        if entries != previous_entries:
            stack_file.write_lock(entries)

    def _should_activate(self, version: PackageVersion, model: ModelSpec, *, update: bool) -> bool:
        installed = self._storage.index.get_if_valid(version.id)
        if not installed or installed.current.pin:
            return False
        if installed.current.manifest_path:
            return bool(version.manifest_path)
        return update and not version.manifest_path and _uses_latest_version(model)


def check_lock_is_writable(
    stack_file: StackFile, models: Sequence[DesiredModel], previous_entries: Mapping[str, LockEntry]
) -> None:
    """Raise `StorageError` if the lockfile must change for `models`, but its directory is read-only."""
    entries = _create_lock_entries(stack_file, {model.name: model.version for model in models})
    if entries != previous_entries and not os.access(stack_file.path.parent, os.W_OK):
        raise StorageError(
            f"{stack_file.lock_path} has to change, but you cannot write to its directory",
            "Copy the directory to a location that you can write to, or ask its owner to run `tt-model up`.",
        )


def _create_lock_entries(stack_file: StackFile, versions: Mapping[str, PackageVersion]) -> dict[str, LockEntry]:
    entries = {}
    for model_name, version in versions.items():
        entry = create_lock_entry(version)
        if not entry:
            continue
        model = stack_file.stack.models[model_name]
        if not stack_file.is_path(model.package) and parse_reference(model.package).is_short_name:
            entry = replace(entry, id=version.id)
        entries[model.lock_key] = entry
    return entries


def _uses_latest_version(model: ModelSpec) -> bool:
    reference = parse_reference(model.package)
    return not (reference.revision or reference.quantisation or model.image or model.runtime)

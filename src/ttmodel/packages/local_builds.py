"""Builds a recipe or a starter that is named in place of a package. The starters ship as recipes."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from ttmodel.errors import RemoteUnavailableError
from ttmodel.manifest.model import MANIFEST_FILE, Manifest
from ttmodel.packages.candidates import PackageCandidate
from ttmodel.packages.targets import STARTER_IDS, Target
from ttmodel.utils.resources import get_resource_directory
lazy from ttmodel.builder.build_tracker import BuildTracker
lazy from ttmodel.builder.packager import Packager
lazy from ttmodel.builder.staging_records import read_recipe
lazy from ttmodel.packages.finder import PackageFinder
lazy from ttmodel.packages.lookup import PackageLookup
lazy from ttmodel.packages.runtime_options import RuntimeOptions
lazy from ttmodel.remotes.access import RemoteAccess
lazy from ttmodel.storage import LocalStorage
lazy from ttmodel.store.temporary import TemporaryFiles


class LocalBuilder:
    """Runs the packager for the `Resolver`. It is obtained through `get_packager`, which imports the build code."""

    def __init__(
        self,
        *,
        storage: LocalStorage,
        remotes: RemoteAccess,
        lookup: PackageLookup,
        finder: PackageFinder,
        temporary_files: TemporaryFiles,
        build_tracker: BuildTracker,
        get_packager: Callable[[], Packager],
    ) -> None:
        self._storage = storage
        self._remotes = remotes
        self._lookup = lookup
        self._finder = finder
        self._temporary_files = temporary_files
        self._build_tracker = build_tracker
        self._get_packager = get_packager

    def build_recipe(self, target: Target | None, runtime: RuntimeOptions) -> PackageCandidate | None:
        """Update the staged package of the recipe that `target` names. Returns None if it names no recipe."""
        recipe_path = self._lookup.get_recipe_path(target)
        if not recipe_path:
            return None
        manifest = read_recipe(recipe_path).manifest
        manifest.get_profile(runtime.profile)  # An unknown profile is reported before the build.
        runtime.reject_for_package(str(manifest.repo))
        directory = self._get_packager().update_staged(recipe_path)
        return self._finder.find_staged(directory.absolute() / MANIFEST_FILE)

    @contextmanager
    def build_starter(
        self, target: Target | None, runtime: RuntimeOptions, *, refresh: bool
    ) -> Iterator[PackageCandidate | None]:
        """Build the starter that `target` names, and keep it staged until the block ends.

        It yields None if `target` is not a starter, or if the starter is installed and `refresh` is not set.
        """
        self._build_tracker.remove_abandoned()
        starter_id = self._lookup.get_starter_id(target)
        if not starter_id or not self._needs_build(starter_id, refresh=refresh):
            yield None
            return
        name = STARTER_IDS[starter_id]
        runtime.reject_for_package(starter_id)
        read_starter_manifest(starter_id).get_profile(runtime.profile)  # An unknown profile is reported first.
        if self._remotes.is_offline:
            raise RemoteUnavailableError(
                f"Building {name} needs the network, and --local-only is set", "Run it without --local-only."
            )
        packager = self._get_packager()
        packager.check_engine()
        with self._temporary_files.open_starter_directory() as output_directory:
            if not self._needs_build(starter_id, refresh=refresh):  # Another command has built it during the wait.
                yield None
                return
            directory = packager.build_starter(_get_starter_directory(starter_id), output_directory)
            yield self._find_built_starter(starter_id, directory)

    def _needs_build(self, starter_id: str, *, refresh: bool) -> bool:
        return not self._storage.index.get_if_valid(starter_id) or refresh

    def _find_built_starter(self, starter_id: str, directory: Path) -> PackageCandidate:
        """A build that differs from the installed one only in its date is the installed version."""
        candidate = self._finder.find_staged(directory / MANIFEST_FILE)
        installed = self._storage.index.get_if_valid(starter_id)
        if installed and _remove_document(installed.current.manifest) == _remove_document(candidate.version.manifest):
            return PackageCandidate(
                replace(installed.current, manifest_path=candidate.version.manifest_path), installed.current
            )
        return candidate


def read_starter_manifest(starter_id: str) -> Manifest:
    """Return the manifest in the recipe of the starter `starter_id`, which describes it before its first build."""
    return read_recipe(_get_starter_directory(starter_id)).manifest


def _get_starter_directory(starter_id: str) -> Path:
    return get_resource_directory("packages") / STARTER_IDS[starter_id]


def _remove_document(manifest: Manifest) -> Manifest:
    """Only the JSON document has the date of the build."""
    return replace(manifest, document={})

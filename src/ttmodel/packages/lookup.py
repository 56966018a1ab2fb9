"""Maps a target to a package id or to the installed package. This reads only local files."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from shlex import quote

from ttmodel.errors import Error, NotInstalledError, UsageError, format_suggestions, suppress_and_log
from ttmodel.manifest.model import MANIFEST_FILE
from ttmodel.manifest.quantisation import is_same_quantisation
from ttmodel.manifest.reference import Reference
from ttmodel.packages.targets import (
    STARTER_IDS,
    NameTarget,
    RecipeTarget,
    StagedTarget,
    Target,
    require_package_target,
)
from ttmodel.utils.formatting import format_list
from ttmodel.utils.resources import DEFAULT_STARTER, STARTERS
lazy from ttmodel.builder.staging_records import StagingRecords, read_recipe
lazy from ttmodel.events import Reporter
lazy from ttmodel.manifest.version import PackageVersion
lazy from ttmodel.packages.candidates import read_staged_package
lazy from ttmodel.storage import LocalStorage
lazy from ttmodel.store.index import InstalledPackage

_MIN_COMMIT_PREFIX_LENGTH = 7


class PackageLookup:
    """Completes short names, and looks targets up in the index."""

    def __init__(self, *, storage: LocalStorage, reporter: Reporter, staging_records: StagingRecords) -> None:
        self._storage = storage
        self._reporter = reporter
        self._staging_records = staging_records

    def get_reference(self, target: Target | None, known_ids: Sequence[str] | None = None) -> Reference:
        """Return the reference of `target` with a full package id.

        A short name, or no target, means the only one of `known_ids` that matches; they default to the installed
        packages. A staged directory means the id in its manifest.
        """
        if known_ids is None:
            known_ids = self._storage.index.list_ids()
        target = require_package_target(target)
        if target is None:
            return _get_default_reference(known_ids)
        if isinstance(target, StagedTarget):
            reference = Reference(read_staged_package(target.manifest_path).version.id)
            return Reference(next(filter(reference.matches_id, known_ids), reference.name))
        return _expand_short_name(target.reference, known_ids)

    def get_installed(self, target: Target | None) -> InstalledPackage:
        """Return the package that `target` names. Raises `NotInstalledError` unless that version is installed."""
        reference = self.get_reference(target)
        installed = self._storage.index.get(reference.name)
        if not installed:
            raise self.create_not_installed_error(reference.name)
        check_revision(reference, installed.current)
        return installed

    def create_not_installed_error(self, package_id: str) -> NotInstalledError:
        """Return the error for a `package_id` that is not installed, with suggestions of similar ids."""
        hints = format_suggestions(package_id, self._storage.index.list_ids()) + format_directory_hint(package_id)
        return NotInstalledError(
            f"{package_id} is not installed", f"{hints}`tt-model list` shows the installed packages."
        )

    def get_starter_id(self, target: Target | None) -> str | None:
        """Return the id of the starter that `target` names, or None if it names something else."""
        if isinstance(require_package_target(target), StagedTarget):
            return None
        reference = self.get_reference(target)
        name = STARTER_IDS.get(reference.name)
        if name is None:
            return None
        if reference.revision not in (None, "main"):
            raise UsageError(f"{name} ships with tt-model, and has no revisions", f"Remove @{reference.revision}.")
        return reference.name

    def get_update_target(self, package_id: str) -> NameTarget:
        """Return the target that updates `package_id` from where it was installed.

        That is the short name for a package from a staged directory, because its full id would mean the Hub.
        """
        with suppress_and_log(Error, OSError):  # A server can be selected without a readable index.
            installed = self._storage.index.get_if_valid(package_id)
            if installed and installed.current.manifest_path and not installed.current.revision:
                return NameTarget.from_reference(Reference(package_id.rpartition("/")[2]))
        return NameTarget.from_reference(Reference(package_id))

    def get_recipe_path(self, target: Target | None) -> Path | None:
        """Return the recipe that `target` names. The name of an installed package or a starter means that package."""
        if isinstance(target, RecipeTarget):
            return target.recipe_path
        if isinstance(target, NameTarget) and target.recipe_path and not self._is_known_name(target.reference):
            return target.recipe_path
        return None

    def get_recipe_package(self, target: Target | None) -> Target | None:
        """Return the target of the package id in the recipe that `target` names, or else `target` itself."""
        recipe_path = self.get_recipe_path(target)
        if not recipe_path:
            return target
        return NameTarget.from_id(str(read_recipe(recipe_path).manifest.repo))

    def get_last_staged(self, target: Target | None) -> Target | None:
        """Return what the recipe that `target` names last staged, or else `target` itself. Nothing is built."""
        recipe_path = self.get_recipe_path(target)
        if not recipe_path:
            return target
        directory = self._staging_records.find_staged_directory(recipe_path)
        if not directory:
            cause = f"{target} is a recipe that has not been built, and --print builds nothing"
            raise NotInstalledError(cause, f"Build it first: tt-model package {quote(str(target))}")
        self._reporter.info(f"This command is for {directory} as it was last built, because --print builds nothing")
        return StagedTarget.from_path(directory / MANIFEST_FILE)

    def _is_known_name(self, reference: Reference) -> bool:
        try:
            return any(map(reference.matches_id, (*self._storage.index.list_ids(), *STARTER_IDS)))
        except Error, OSError:  # `stop` and `logs` must work without a readable index.
            return True


def check_revision(reference: Reference, current: PackageVersion) -> None:
    """Raise `NotInstalledError` if `reference` names another revision or quantisation than `current` has."""
    if reference.revision and not _matches_revision(reference, current):
        installed_reference = Reference(current.id, current.pin or current.revision)
        raise NotInstalledError(
            f"{reference} is not the installed version; {installed_reference} is",
            f"Pull it first, or name just {current.id}.",
        )
    plain = current.plain
    if reference.quantisation and not (plain and is_same_quantisation(reference.quantisation, plain.quantisation)):
        cause = f"The installed {current.id} is not the quantisation {reference.quantisation}"
        raise NotInstalledError(cause, f"Pull that first, or name just {current.id}.")


def format_directory_hint(package_id: str) -> str:
    """Return a sentence and a space if `package_id` is `build/NAME`, which is more likely a path than an ORG/NAME."""
    if package_id.startswith("build/"):
        return f"There is no staged directory ./{package_id} either. "
    return ""


def _matches_revision(reference: Reference, current: PackageVersion) -> bool:
    requested = reference.revision or ""
    if requested == (current.pin or reference.default_revision):
        return True
    return len(requested) >= _MIN_COMMIT_PREFIX_LENGTH and (current.revision or "").startswith(requested)


def _get_default_reference(known_ids: Sequence[str]) -> Reference:
    if not known_ids:
        raise UsageError(
            "No package is named, and none is installed",
            f"Name one as ORG/NAME, or try `tt-model serve {DEFAULT_STARTER}`.",
        )
    return Reference(_require_single_match(known_ids))


def _expand_short_name(reference: Reference, known_ids: Sequence[str]) -> Reference:
    """A full id gets the spelling that `known_ids` has."""
    matches = list(filter(reference.matches_id, known_ids))
    if matches:
        return replace(reference, name=_require_single_match(matches))
    for starter_id in STARTER_IDS:
        if reference.matches_id(starter_id):
            return replace(reference, name=starter_id)
    if reference.is_short_name:
        short_names = [package_id.rpartition("/")[2] for package_id in known_ids]
        hint = format_suggestions(reference.name, [*STARTERS, *short_names])
        raise NotInstalledError(
            f"No installed package is named {reference.name}", f"{hint}A package on the Hub is named ORG/NAME."
        )
    return reference


def _require_single_match(package_ids: Sequence[str]) -> str:
    if len(package_ids) > 1:
        raise UsageError(f"Several packages match: {format_list(package_ids)}", "Name one as ORG/NAME.")
    return package_ids[0]

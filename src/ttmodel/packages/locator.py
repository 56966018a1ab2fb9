"""Locates the version that a target means, whether it is a package or a plain model."""

from dataclasses import replace
from pathlib import Path

from ttmodel.errors import Error, suppress_and_log
from ttmodel.manifest.reference import Reference
from ttmodel.packages.candidates import PackageCandidate, PlainModelRepo, create_not_a_package_error
from ttmodel.packages.finder import PackageFinder, can_use_installed, choose_pin
from ttmodel.packages.runtime_options import DEFAULT_RUNTIME_OPTIONS, RuntimeOptions
from ttmodel.packages.targets import STARTER_IDS, NameTarget, StagedTarget, Target, require_package_target
lazy from ttmodel.manifest.version import PackageVersion
lazy from ttmodel.packages.lookup import PackageLookup
lazy from ttmodel.packages.plain_models import PlainModelResolver
lazy from ttmodel.packages.runtime_selection import RuntimeSelector
lazy from ttmodel.remotes.access import RemoteAccess
lazy from ttmodel.storage import LocalStorage
lazy from ttmodel.store.index import CorruptRecordError


class PackageLocator:
    """Reads the metadata of versions, so that they can be compared. Only the `Resolver` makes one usable."""

    def __init__(
        self,
        *,
        storage: LocalStorage,
        remotes: RemoteAccess,
        lookup: PackageLookup,
        finder: PackageFinder,
        plain_models: PlainModelResolver,
        runtime_selector: RuntimeSelector,
    ) -> None:
        self._storage = storage
        self._remotes = remotes
        self._lookup = lookup
        self._finder = finder
        self._plain_models = plain_models
        self._runtime_selector = runtime_selector

    def locate(
        self, target: Target | None, *, refresh: bool = False, runtime: RuntimeOptions = DEFAULT_RUNTIME_OPTIONS
    ) -> PackageCandidate:
        """Return the installed version if it matches `target` and `refresh` is not set, or else the latest one."""
        if not isinstance(require_package_target(target), StagedTarget):
            reference = self._lookup.get_reference(target)
            runtime = replace(runtime, quantisation=reference.quantisation)
            installed = self._storage.index.get_if_valid(reference.name)
            if installed and installed.current.plain:
                pin = choose_pin(reference, installed.current)
                return self._locate_installed_model(installed.current, pin, runtime, refresh=refresh)
        return self._apply_runtime_options(self._finder.find(target, refresh=refresh), runtime)

    def locate_remote(
        self, package_id: str, pin: str | None, runtime: RuntimeOptions, plain_version: PackageVersion | None = None
    ) -> PackageCandidate:
        """Return what the Hub or the registry has now. `plain_version` is the installed version of a plain model."""
        if plain_version or runtime.digest:  # A lock file has the digest of an image only for a plain model.
            repo = PlainModelRepo(self._remotes.hub.resolve(package_id, pin), pin)
            return self._plain_models.create_candidate(repo, runtime, plain_version)
        return self._apply_runtime_options(self._finder.find_remote(package_id, pin), runtime)

    def locate_update(self, current: PackageVersion) -> PackageCandidate:
        """Return the latest version of the installed `current`.

        A package whose repo no longer has a manifest raises an error, and does not become a plain model.
        """
        if current.plain:
            return self.locate(NameTarget.from_reference(Reference(current.id)), refresh=True)
        result = self._finder.find_remote(current.id, None, current)
        if isinstance(result, PlainModelRepo):
            raise create_not_a_package_error(result.commit.repo_id)
        return result

    def locate_staged(self, manifest_path: Path) -> PackageCandidate:
        """Return the version at `manifest_path`. It is the installed one if the manifests and weights are the same."""
        return self._finder.find_staged(manifest_path)

    def locate_replacement_record(self, target: Target | None) -> tuple[PackageCandidate, Error] | None:
        """Return the installed revision from its remote, and the error, if the record of `target` is corrupt.

        This is for `serve`, which never updates a package. The error is raised if the revision cannot be fetched.
        """
        if isinstance(require_package_target(target), StagedTarget):
            return None
        reference = self._lookup.get_reference(target)
        if reference.revision or reference.name in STARTER_IDS:
            return None
        try:
            self._storage.index.get(reference.name)
        except CorruptRecordError as corruption:
            with suppress_and_log(Error):
                revision = self._storage.index.get_revision(reference.name)
                if revision:
                    candidate = self.locate(NameTarget.from_id(str(replace(reference, revision=revision))))
                    return candidate.with_version(replace(candidate.version, pin=None)), corruption
            raise
        return None

    def _apply_runtime_options(
        self, result: PackageCandidate | PlainModelRepo, runtime: RuntimeOptions
    ) -> PackageCandidate:
        if isinstance(result, PlainModelRepo):
            return self._plain_models.create_candidate(result, runtime)
        runtime.reject_for_package(result.version.id)
        return result

    def _locate_installed_model(
        self, current: PackageVersion, pin: str | None, runtime: RuntimeOptions, *, refresh: bool
    ) -> PackageCandidate:
        """It stays a plain model even if its repo gains a manifest, so that an update never runs the repo's code."""
        selector = self._runtime_selector
        unchanged = PackageCandidate(replace(current, pin=pin), current)
        is_same_revision = can_use_installed(current, pin, refresh=refresh)
        must_reselect_image = refresh and (
            runtime.image or runtime.runtime or selector.needs_accelerator_image(runtime, current)
        )
        if is_same_revision and not must_reselect_image and selector.is_satisfied(runtime, current):
            return unchanged

        if is_same_revision:
            candidate = self._plain_models.reconfigure_installed(current, pin, runtime)
        else:
            repo = PlainModelRepo(self._remotes.hub.resolve(current.id, pin), pin)
            candidate = self._plain_models.create_candidate(repo, runtime, current)
        is_same_version = (
            candidate.version.revision == current.revision and candidate.version.content == current.content
        )
        if is_same_version and (is_same_revision or not current.from_archive):
            return replace(unchanged, image_sources=candidate.image_sources)
        return candidate

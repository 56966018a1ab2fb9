"""Finds a package in the index, a staged directory, the Hub or a registry. This reads only its metadata files."""

from dataclasses import replace
from pathlib import Path

from ttmodel.errors import NotInstalledError, RemoteFileNotFoundError, RemoteNotFoundError, format_suggestions
from ttmodel.manifest.reference import Reference
from ttmodel.packages.candidates import (
    PackageCandidate,
    PlainModelRepo,
    add_packed_weights,
    is_lone_manifest,
    read_package,
    read_staged_package,
)
from ttmodel.packages.lookup import PackageLookup, format_directory_hint
from ttmodel.packages.targets import STARTER_IDS, StagedTarget, Target, require_package_target
lazy from ttmodel.hub.client import Commit, NoSuchRepoError
lazy from ttmodel.manifest.version import PackageVersion
lazy from ttmodel.packages.sources import SourceFactory
lazy from ttmodel.remotes.access import RemoteAccess
lazy from ttmodel.remotes.attachments import read_signatures
lazy from ttmodel.remotes.hub import HubSource
lazy from ttmodel.storage import LocalStorage
lazy from ttmodel.transfer.protocols import Source


class PackageFinder:
    """Finds versions that have a manifest. A repo on the Hub without one is returned as a `PlainModelRepo`."""

    def __init__(
        self, *, storage: LocalStorage, remotes: RemoteAccess, lookup: PackageLookup, source_factory: SourceFactory
    ) -> None:
        self._storage = storage
        self._remotes = remotes
        self._lookup = lookup
        self._source_factory = source_factory

    def find(self, target: Target | None, *, refresh: bool = False) -> PackageCandidate | PlainModelRepo:
        """Return the installed version if it matches `target` and `refresh` is not set, or else the latest one."""
        target = require_package_target(target)
        if isinstance(target, StagedTarget):
            return self.find_staged(target.manifest_path)
        reference = self._lookup.get_reference(target)
        installed = self._storage.index.get_if_valid(reference.name)
        current = installed.current if installed else None
        pin = choose_pin(reference, current)
        if current and can_use_installed(current, pin, refresh=refresh):
            return PackageCandidate(replace(current, pin=pin), current)
        has_full_id = target is not None and not target.reference.is_short_name
        if current and current.manifest_path and not (current.revision or pin or has_full_id):
            # A package from a staged directory may never have been published, so only its full id means the Hub.
            return self._find_rebuilt(current, Path(current.manifest_path))
        if self._remotes.is_offline:
            self._storage.index.get(reference.name)  # This raises if the package's record is corrupt.
            name = target or reference.name
            raise NotInstalledError(
                f"{name} is not installed, and --local-only is set", f"Run `tt-model pull {name} --with-weights`."
            )
        return self.find_remote(reference.name, pin, current)

    def find_remote(
        self, package_id: str, pin: str | None, current: PackageVersion | None = None
    ) -> PackageCandidate | PlainModelRepo:
        """Return the version that the Hub or the registry has now. It is `current` if that has the same revision."""
        if Reference(package_id).is_registry:
            return self._find_in_registry(package_id, pin, current)
        return self._find_on_hub(package_id, pin, current)

    def find_staged(self, manifest_path: Path) -> PackageCandidate:
        """Return the version at `manifest_path`. It is the installed one if the manifests and weights are the same."""
        candidate = read_staged_package(manifest_path)
        staged = candidate.version
        installed = self._storage.index.get_if_valid(staged.id)
        if not installed or not _is_same_build(staged, installed.current):
            return candidate
        current = installed.current
        signatures = (*current.signatures, *filter(current.matches_signature, staged.signatures))
        signatures_by_key = {signature.key_id: signature for signature in signatures}
        version = replace(current, signatures=tuple(signatures_by_key.values()))
        if current.manifest_path and not is_lone_manifest(staged):
            version = replace(version, manifest_path=staged.manifest_path, manifest_bytes=staged.manifest_bytes)
        return PackageCandidate(version, current)

    def _find_rebuilt(self, current: PackageVersion, manifest_path: Path) -> PackageCandidate:
        if manifest_path.is_file():
            candidate = self.find_staged(manifest_path)
            if candidate.version.id == current.id:
                return candidate
        return PackageCandidate.from_installed(current)

    def _find_on_hub(
        self, package_id: str, pin: str | None, current: PackageVersion | None
    ) -> PackageCandidate | PlainModelRepo:
        starter = STARTER_IDS.get(package_id)
        if starter:
            raise NotInstalledError(
                f"{starter} has not been built on this machine yet", f"Run `tt-model pull {starter}`."
            )
        commit = self._resolve_commit(package_id, pin)
        source = HubSource(self._remotes.hub, commit)
        if current and current.revision == commit.commit and not current.from_archive:
            return _create_unchanged_candidate(source, current, pin)
        try:
            return read_package(source, commit.repo_id, commit.commit, pin)
        except RemoteFileNotFoundError:
            return PlainModelRepo(commit, pin)

    def _resolve_commit(self, package_id: str, pin: str | None) -> Commit:
        hub = self._remotes.hub
        try:
            return hub.resolve(package_id, pin)
        except NoSuchRepoError as error:
            known_ids = [*self._storage.index.list_ids(), *hub.list_package_ids(package_id.partition("/")[0])]
            other_ids = [known_id for known_id in known_ids if known_id.lower() != package_id.lower()]
            hints = format_suggestions(package_id, other_ids) + format_directory_hint(package_id)
            raise RemoteNotFoundError(error.cause, hints + error.fix) from None

    def _find_in_registry(self, package_id: str, pin: str | None, current: PackageVersion | None) -> PackageCandidate:
        source = self._source_factory.create_registry_source(Reference(package_id, pin))
        if current and current.revision == source.digest and not current.from_archive:
            return _create_unchanged_candidate(source, current, pin)
        candidate = read_package(source, package_id, source.digest, pin)
        return candidate.with_version(add_packed_weights(candidate.version, source.weights))


def choose_pin(reference: Reference, current: PackageVersion | None) -> str | None:
    """Return the revision of `reference`, or else the pin of `current`. The default revision removes a pin."""
    pin = reference.revision
    if not pin and current:
        pin = current.pin
    return None if pin == reference.default_revision else pin


def can_use_installed(current: PackageVersion, pin: str | None, *, refresh: bool) -> bool:
    """Return whether `current` is known to be the revision `pin` without a request to a remote."""
    if pin and pin == current.revision and not (refresh and current.from_archive):
        return True
    return pin == current.pin and not refresh


def _is_same_build(staged: PackageVersion, current: PackageVersion) -> bool:
    if current.manifest.document != staged.manifest.document:
        return False
    pin_pairs = zip(staged.weights, current.weights, strict=True)
    return all(staged_pin.commit in (None, current_pin.commit) for staged_pin, current_pin in pin_pairs)


def _create_unchanged_candidate(source: Source, current: PackageVersion, pin: str | None) -> PackageCandidate:
    """A previous release of tt-model may have installed `current` without its signatures."""
    version = replace(current, pin=pin, signatures=current.signatures or read_signatures(source))
    return PackageCandidate(version, current, origin=source)

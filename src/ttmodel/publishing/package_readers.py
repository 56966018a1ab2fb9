"""Reads the package that a push sends, from a staged directory or from the store."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from ttmodel.errors import read_if_valid
from ttmodel.manifest.mirror import PINS_FILE, MirrorPins, parse_pins
from ttmodel.manifest.model import Manifest, is_commit
from ttmodel.manifest.reference import Reference, parse_reference
from ttmodel.manifest.release import parse_release
from ttmodel.manifest.version import PackageVersion
from ttmodel.packages.candidates import PackageCandidate, read_staged_package
from ttmodel.packages.local_files import LocalFiles
from ttmodel.packages.local_package import InstallOptions
from ttmodel.publishing.package_files import list_staged_files
from ttmodel.publishing.signing import get_key_id
from ttmodel.remotes.attachments import is_attachment
from ttmodel.remotes.directory import create_directory_source
from ttmodel.remotes.release import read_release
from ttmodel.transfer.local import LocalSource
lazy from ttmodel.events import Reporter
lazy from ttmodel.packages.installer import Installer
lazy from ttmodel.packages.locator import PackageLocator
lazy from ttmodel.packages.lookup import PackageLookup
lazy from ttmodel.packages.metadata import MetadataResolver
lazy from ttmodel.packages.resolver import Resolver
lazy from ttmodel.packages.sources import SourceFactory
lazy from ttmodel.packages.targets import NameTarget
lazy from ttmodel.publishing.options import AttachmentOptions
lazy from ttmodel.storage import LocalStorage


@dataclass(frozen=True)
class PackageContent:
    """A version, and a source that lists every file of it that a push sends."""

    version: PackageVersion
    source: LocalSource
    needs_pins: bool
    """Whether the destination needs the pins file to identify the image or the weights."""


def has_pinned_weights(manifest: Manifest) -> bool:
    """Return whether `manifest` names a commit, and not a branch, for all of its weights."""
    return all(is_commit(weights.revision) for weights in manifest.all_weights)


class StagedPackageReader:
    """Reads a directory that `package` has staged."""

    def __init__(
        self,
        *,
        locator: PackageLocator,
        metadata_resolver: MetadataResolver,
        source_factory: SourceFactory,
        reporter: Reporter,
    ) -> None:
        self._locator = locator
        self._metadata_resolver = metadata_resolver
        self._source_factory = source_factory
        self._reporter = reporter

    def read(self, manifest_path: Path, repo: str | None, options: AttachmentOptions) -> PackageContent:
        """Return the package beside `manifest_path`, for a push to `repo`, or else to the manifest's repo."""
        candidate = read_staged_package(manifest_path)
        version = candidate.version
        directory_source = create_directory_source(manifest_path)
        release = read_release(directory_source, str(manifest_path.parent), self._reporter.emit, version.manifest_bytes)
        image = self._metadata_resolver.read_image(candidate, directory_source)
        version = replace(version, image=image, release=release)
        source = replace(directory_source, contents=list_staged_files(manifest_path, version))

        # On the Hub, the directory's OCI index still identifies the image.
        is_registry = Reference(repo or "").is_registry
        needs_pins = bool(is_registry or version.manifest.image.registry or candidate.mirror_pins)
        commits = self._read_attached_commits(version, repo or version.manifest.repo)
        if commits:
            weights = tuple(
                replace(pin, commit=commits.get(pin.cache_directory_name, pin.commit)) for pin in version.weights
            )
            version = replace(version, weights=weights)
            needs_pins = True
        if options.with_cache:
            version = self._apply_installed_commits(version, manifest_path)
        return PackageContent(version, source, needs_pins)

    def _read_attached_commits(self, version: PackageVersion, repo: str | None) -> Mapping[str, str]:
        """Return the weights commits that the attachments in `repo` are valid for, if the manifest names a branch."""
        if has_pinned_weights(version.manifest):
            return {}
        pins = read_if_valid(partial(self._read_attached_pins, version, repo))
        return pins.weights if pins else {}

    def _read_attached_pins(self, version: PackageVersion, repo: str | None) -> MirrorPins | None:
        source, _ = self._source_factory.resolve_reference(parse_reference(repo or ""))
        if not any(map(is_attachment, source.list_paths(""))):
            return None
        return parse_pins(source.read(PINS_FILE), version.manifest_bytes, PINS_FILE)

    def _apply_installed_commits(self, version: PackageVersion, manifest_path: Path) -> PackageVersion:
        """Return `version` with the weights commits of its installed copy, which the compile caches are keyed by."""
        installed_version = self._locator.locate_staged(manifest_path).installed_version
        if installed_version is None:
            return version
        weights = tuple(
            replace(pin, commit=installed_pin.commit)
            for pin, installed_pin in zip(version.weights, installed_version.weights, strict=True)
        )
        return replace(
            version,
            weights=weights,
            policy_enforced=installed_version.policy_enforced,
            upstream_cache=installed_version.upstream_cache,
        )


class InstalledPackageReader:
    """Reads an installed package. Its push is a mirror, which always contains the image."""

    def __init__(
        self,
        *,
        lookup: PackageLookup,
        resolver: Resolver,
        installer: Installer,
        storage: LocalStorage,
        reporter: Reporter,
    ) -> None:
        self._lookup = lookup
        self._resolver = resolver
        self._installer = installer
        self._storage = storage
        self._reporter = reporter

    def find_origin(self, target: NameTarget) -> str | None:
        """Return the repo, with any registry tag, that `target` was pulled from. A plain model has none."""
        version = self._lookup.get_installed(target).current
        if version.plain or not version.revision:
            return None
        tag = None
        if Reference(version.id).is_registry and version.pin and ":" not in version.pin:
            tag = version.pin
        return str(Reference(version.id, tag))

    def read(self, target: NameTarget, options: AttachmentOptions) -> PackageContent:
        """Return the installed version of `target`. A plain model's image is first copied into the store."""
        candidate = PackageCandidate.from_installed(self._lookup.get_installed(target).current)
        package = self._resolver.resolve_for_signing(candidate, get_key_id(options.signing_key))
        version = package.version
        if version.plain and not version.image:
            version = self._installer.install(package, InstallOptions(weights=False, report_warnings=False)).version
        release = None
        if version.release:
            # Results that were recorded after the pull change the manifest, which is then no longer that release.
            release = parse_release(version.release.text.encode(), version.manifest_bytes, version.id)
        version = replace(version, mirrored=True, release=release)
        source = LocalFiles(self._storage, version).create_source(with_weights=False)
        if not options.needs_weights_checksums:
            self._warn_of_unpinned_weights(version)
        return PackageContent(version, source, needs_pins=True)

    def _warn_of_unpinned_weights(self, version: PackageVersion) -> None:
        fix = f"To pin them, run `tt-model pull {version.id} --with-weights` and push again"
        for pin in version.weights:
            if not pin.commit:
                self._reporter.warn(f"The mirror will follow the newest commit of {pin.repo_id}. {fix}")

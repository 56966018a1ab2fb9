"""Writes archives, for `save` and `cache export`."""

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

from ttmodel.errors import IntegrityError
from ttmodel.events import Reporter, StepEvent
from ttmodel.host.disk import SpaceRequirement, check_space
from ttmodel.manifest.reference import Reference
from ttmodel.packages.candidates import PackageCandidate
from ttmodel.packages.local_files import LocalFiles
from ttmodel.packages.local_package import InstallOptions
from ttmodel.packages.runtime_options import DEFAULT_RUNTIME_OPTIONS, RuntimeOptions
from ttmodel.publishing.signing import ChecksumResolver, get_key_id, sign_version
from ttmodel.remotes.archive import (
    LARGER_DISK_FIX,
    ArchiveLocation,
    is_regular_file,
    open_archive_destination,
    prepare_destination,
)
from ttmodel.remotes.archive_contents import ArchivedCache, encode_archive_contents
from ttmodel.transfer.copy import copy_files
from ttmodel.utils.formatting import format_list, format_size
lazy from ttmodel.compile_cache.archives import CacheExporter
lazy from ttmodel.manifest.file import File
lazy from ttmodel.manifest.signature import Signature
lazy from ttmodel.manifest.version import PackageVersion
lazy from ttmodel.packages.candidates import ResolvedPackage
lazy from ttmodel.packages.installer import Installer
lazy from ttmodel.packages.lookup import PackageLookup
lazy from ttmodel.packages.resolver import Resolver
lazy from ttmodel.packages.targets import Target
lazy from ttmodel.storage import LocalStorage
lazy from ttmodel.store.cache_files import CacheFiles
lazy from ttmodel.transfer.protocols import Source
lazy from ttmodel.trust.keys import PrivateKey


@dataclass(frozen=True)
class SaveResult:
    """The contents of a written archive."""

    id: str
    revision: str | None
    bytes: int
    image: bool
    weights: bool
    caches: list[str]
    """The keys of the compile caches."""


class ArchiveWriter:
    """Writes a package, or only its compile caches, to one file or stream."""

    def __init__(
        self,
        *,
        resolver: Resolver,
        lookup: PackageLookup,
        installer: Installer,
        cache_exporter: CacheExporter,
        checksum_resolver: ChecksumResolver,
        storage: LocalStorage,
        reporter: Reporter,
    ) -> None:
        self._resolver = resolver
        self._lookup = lookup
        self._installer = installer
        self._cache_exporter = cache_exporter
        self._checksum_resolver = checksum_resolver
        self._storage = storage
        self._reporter = reporter

    def save_package(
        self,
        target: Target | None,
        destination: ArchiveLocation,
        *,
        with_weights: bool = False,
        with_cache: bool = False,
        runtime: RuntimeOptions = DEFAULT_RUNTIME_OPTIONS,
        signing_key: PrivateKey | None = None,
    ) -> SaveResult:
        """Write `target` to `destination`. A package that is not completely installed is installed first."""
        prepare_destination(destination)
        with ExitStack() as exit_stack:
            with self._resolver.prepare(target, runtime=runtime, signing_key_id=get_key_id(signing_key)) as package:
                exit_stack.enter_context(self._reporter.scope(package.version.id))
                caches = {}
                if with_cache:
                    caches = self._cache_exporter.select_warm_caches(package.version, None)
                version = self._ensure_installed(package, with_weights=with_weights)
            if with_weights:
                _check_weights_are_listed(version)
                version = self._exclude_missing_weights(version)
            has_weights = with_weights and bool(version.weights_files)
            source = LocalFiles(self._storage, version).create_source(with_weights=has_weights)
            files = dict.fromkeys(version.list_files(has_weights), source)
            signatures = self._collect_signatures(version, signing_key, caches)
            contents = encode_archive_contents(version, has_weights, list(caches), signatures)
            size = self._write_archive(destination, contents, files, caches, label=f"Save {version.id}")
        cache_keys = [cache.key.name for cache in caches]
        return SaveResult(version.id, version.revision, size, image=True, weights=has_weights, caches=cache_keys)

    def export_caches(
        self,
        target: Target | None,
        destination: ArchiveLocation,
        *,
        profile: str | None = None,
        signing_key: PrivateKey | None = None,
    ) -> SaveResult:
        """Write the warm compile caches of the installed `target`, or only that of `profile`, to `destination`."""
        prepare_destination(destination)
        candidate = PackageCandidate.from_installed(self._lookup.get_installed(target).current)
        version = self._resolver.resolve_for_signing(candidate, get_key_id(signing_key)).version
        with self._reporter.scope(version.id):
            caches = self._cache_exporter.select_warm_caches(version, profile)
            signatures = []
            if signing_key:
                signatures = self._collect_signatures(version, signing_key, caches)
            contents = encode_archive_contents(None, False, list(caches), signatures)
            label = f"Export the compile caches of {version.id}"
            size = self._write_archive(destination, contents, {}, caches, label=label)
        cache_keys = [cache.key.name for cache in caches]
        return SaveResult(version.id, version.revision, size, image=False, weights=False, caches=cache_keys)

    def _ensure_installed(self, package: ResolvedPackage, *, with_weights: bool) -> PackageVersion:
        if package.installed_version and self._is_complete(package.version, with_weights=with_weights):
            return package.version
        version = self._installer.install(package, InstallOptions(weights=with_weights)).version
        if not package.installed_version:
            self._reporter.info(f"Installed {Reference(version.id, version.pin)} on this machine too, to save it")
        return version

    def _is_complete(self, version: PackageVersion, *, with_weights: bool) -> bool:
        """Return whether all files are local, so that a save needs neither a network nor an engine."""
        if version.plain and not version.image:
            return False
        version.require_image()
        files = list(version.blobs)
        if with_weights:
            if any(pin.files is None for pin in version.all_pins):
                return False
            files.extend(version.weights_files)
        return not LocalFiles(self._storage, version).find_missing(files)

    def _exclude_missing_weights(self, version: PackageVersion) -> PackageVersion:
        """Return `version` without the inferred weights that could not be fetched, which do not stop a save."""
        local_pins = tuple(pin for pin in version.inferred_listings if not self._storage.weights.find_missing(pin))
        missing_repo_ids = [pin.repo_id for pin in version.inferred_weights if pin not in local_pins]
        if missing_repo_ids:
            self._reporter.warn(f"The archive will not hold the weights {format_list(missing_repo_ids)}")
        return replace(version, inferred_listings=local_pins)

    def _collect_signatures(
        self, version: PackageVersion, signing_key: PrivateKey | None, caches: Mapping[ArchivedCache, CacheFiles]
    ) -> list[Signature]:
        """Return the signatures that match `version`, with a new one by `signing_key` that also covers `caches`."""
        valid_signatures = filter(version.matches_signature, version.signatures)
        signatures_by_key = {signature.key_id: signature for signature in valid_signatures}
        if signing_key:
            cache_digests = [cache.compute_digest(files.compute_checksum()) for cache, files in caches.items()]
            hashed_version = self._checksum_resolver.add_weights_checksums(version)
            new_signature = sign_version(signing_key, hashed_version, version.id, cache_digests, version.signatures)
            signatures_by_key[signing_key.public.id] = new_signature
        return list(signatures_by_key.values())

    def _write_archive(
        self,
        destination: ArchiveLocation,
        contents: bytes,
        package_files: Mapping[File, Source],
        caches: Mapping[ArchivedCache, CacheFiles],
        *,
        label: str,
    ) -> int:
        """Write the archive whose table of contents is `contents`, and return its size."""
        files = dict(package_files)
        for cache, cache_files in caches.items():
            files[cache.file] = cache_files
        if isinstance(destination, Path) and is_regular_file(destination):
            required_bytes = sum(file.size for file in files)
            requirement = SpaceRequirement("the archive", destination.absolute().parent, required_bytes)
            check_space([requirement], LARGER_DISK_FIX)
        self._reporter.emit(StepEvent("save", "start", label))
        with open_archive_destination(destination, contents) as archive:
            size = copy_files(files, archive, self._reporter.emit)
        self._cache_exporter.warn_of_skipped_links(caches.values())
        self._reporter.emit(StepEvent("save", "done", label, format_size(size)))
        return size


def _check_weights_are_listed(version: PackageVersion) -> None:
    for pin in version.weights:
        if pin.files is None:
            raise IntegrityError(
                f"The checksums of the weights {pin.repo_id} are unknown, because the Hub has never listed them here",
                f"Run `tt-model pull {version.id} --with-weights` once when the Hub can be reached.",
            )

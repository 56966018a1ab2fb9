"""Pins the weights of a version to commits, and lists their files."""

from dataclasses import replace
from pathlib import PurePath

from ttmodel.errors import (
    Error,
    InvalidFileError,
    RemoteNotFoundError,
    RemoteUnavailableError,
    StorageError,
    TrustPolicyError,
    suppress_and_log,
)
from ttmodel.manifest.model import WeightsRef, is_commit
from ttmodel.utils.formatting import shorten_digest
lazy from ttmodel.hub.client import Commit
lazy from ttmodel.manifest.file import File
lazy from ttmodel.manifest.pins import PinnedWeights
lazy from ttmodel.manifest.version import PackageVersion
lazy from ttmodel.packages.timeouts import call_with_timeout
lazy from ttmodel.remotes.access import RemoteAccess
lazy from ttmodel.storage import LocalStorage
lazy from ttmodel.transfer.checksums import has_size
lazy from ttmodel.transfer.http import PlainEndpoint

_PACKAGE_FILE_PATTERNS = ("image/*", "code/*", "evidence/*", "signatures/*.sigstore.json", "compile-caches/*")
_TEXT_SUFFIXES = ("", ".jinja", ".json", ".md", ".py", ".txt")
_LISTING_TIMEOUT_SECONDS = 15
_MAX_LISTED_PATHS = 5


class WeightsResolver:
    """Lists weights from the Hub, or from the records and the weights cache if the Hub does not list them."""

    def __init__(self, *, storage: LocalStorage, remotes: RemoteAccess) -> None:
        self._storage = storage
        self._remotes = remotes

    def pin_weights(self, version: PackageVersion) -> tuple[PackageVersion, list[Error]]:
        """Return `version` with a commit and a listing for its declared weights, and the errors of unlisted ones."""
        pins = []
        errors = []
        for ref, pin in zip(version.manifest.all_weights, version.weights, strict=True):
            if version.upstream_cache and not pin.commit:
                # tt-model-manager's compile cache was filled from the commit that the branch had at that time.
                pin = replace(pin, commit=self._storage.weights.read_local_commit(pin, ref.revision))
            pin, error = self._add_listing(version, ref, pin)
            pins.append(pin)
            if error:
                errors.append(error)
        return replace(version, weights=tuple(pins)), errors

    def list_inferred_weights(
        self, version: PackageVersion, outage: Error | None = None
    ) -> tuple[PackageVersion, dict[PinnedWeights, Error]]:
        """Return `version` with listings of the weights that its `env` names, and the errors of unlisted ones.

        During an `outage`, no request is sent to the Hub.
        """
        listings = []
        errors: dict[PinnedWeights, Error] = {}
        for ref, pin in zip(version.manifest.inferred_weights, version.inferred_weights, strict=True):
            unreadable_path = self._storage.weights.find_unreadable_path(pin)
            if unreadable_path:
                errors[pin] = StorageError(f"You cannot read {unreadable_path}", "Ask its owner for access.")
                continue
            if version.policy_enforced and pin.files is None:
                errors[pin] = TrustPolicyError(
                    "The package's signature does not list them", "Ask its publisher to sign it again."
                )
                continue
            pin, error = self._add_listing(version, ref, pin, outage)
            if error:
                errors[pin] = error
            elif pin.files is not None:
                listings.append(pin)
        return replace(version, inferred_listings=tuple(listings)), errors

    def find_hub_outage(self, pin: PinnedWeights) -> Error | None:
        """Send one request about `pin`, and return the error if the Hub does not respond. A rejection is a response."""

        def request_revision(remotes: RemoteAccess) -> None:
            endpoint = remotes.hub.endpoint
            url = f"{endpoint}/api/{pin.repo_type}s/{pin.repo_id}/revision/{pin.commit}"
            with suppress_and_log(RemoteNotFoundError):
                remotes.http.request(PlainEndpoint(endpoint), url)

        try:
            self._remotes.hub.check_online(pin.repo_id)
            call_with_timeout(self._remotes, "The Hub", request_revision)
        except Error as outage:
            return outage
        return None

    def _add_listing(
        self, version: PackageVersion, ref: WeightsRef, pin: PinnedWeights, outage: Error | None = None
    ) -> tuple[PinnedWeights, Error | None]:
        """Return `pin` with its listing. Without one, an error is returned too, unless the cache seems complete."""
        if pin.files is not None:
            return pin if outage else self._correct_xet_listing(version, pin), None
        if outage:
            return self._fall_back_to_cache(version, ref, pin, outage)
        try:
            recorded_pin = self._find_installed_listing(version, ref)
            if recorded_pin:
                return self._correct_xet_listing(version, recorded_pin), None
            return self._fetch_listing(version, ref, pin), None
        except Error as error:
            return self._fall_back_to_cache(version, ref, pin, error)

    def _fetch_listing(self, version: PackageVersion, ref: WeightsRef, pin: PinnedWeights) -> PinnedWeights:
        hub = self._remotes.hub
        commit = pin.commit or hub.resolve(ref.repo_id, ref.revision, ref.repo_type).commit
        ref = exclude_package_files(version, ref)
        repo_files = hub.iter_files(Commit(ref.repo_id, commit, ref.repo_type))
        files = tuple(file for file in repo_files if ref.includes_path(file.path))
        if not files:
            raise InvalidFileError(
                f"No file of {ref.repo_id} at {shorten_digest(commit)} "
                "matches the package's allow_patterns and ignore_patterns",
                "Ask the package's author to fix them.",
            )
        return replace(pin, commit=commit, files=files)

    def _find_installed_listing(self, version: PackageVersion, ref: WeightsRef) -> PinnedWeights | None:
        """The listing of a commit never changes, so that of an installed version can be reused."""
        installed = self._storage.index.get_if_valid(version.id)
        if not installed or not is_commit(ref.revision):
            return None
        for record in installed.versions:
            pin = record.pins_by_ref.get(ref)
            if pin and pin.files is not None and not _has_unverified_listings(record):
                return pin
        return None

    def _correct_xet_listing(self, version: PackageVersion, pin: PinnedWeights) -> PinnedWeights:
        """Migrate the listing that a previous release recorded for a Xet V2 repo, if the Hub is available.

        It has the Git id of each large file's pointer, which no content matches. Only a listing that has nothing but
        `git-sha1` digests can be one, and only while the cache has no verified copy of some file.
        """
        files = pin.files or ()
        if version.policy_enforced or not all(file.strong_digest.startswith("git-sha1:") for file in files):
            return pin

        def is_verified(file: File) -> bool:
            path = self._storage.weights.get_snapshot_path(pin) / file.path
            return has_size(path, file.size) and self._storage.downloads.is_trusted(pin, file, path)

        def list_files(remotes: RemoteAccess) -> list[File]:
            return list(remotes.hub.iter_files(Commit(pin.repo_id, str(pin.commit), pin.repo_type)))

        with suppress_and_log(Error, OSError):
            if not all(map(is_verified, files)):
                hub_files = call_with_timeout(self._remotes, "The Hub", list_files, _LISTING_TIMEOUT_SECONDS)
                xet_files = {file.path: file for file in hub_files if file.has_xet_digest}
                return replace(pin, files=tuple(xet_files.get(file.path, file) for file in files))
        return pin

    def _fall_back_to_cache(
        self, version: PackageVersion, ref: WeightsRef, pin: PinnedWeights, hub_error: Error
    ) -> tuple[PinnedWeights, Error | None]:
        cached_pin, missing_paths = self._inspect_cache(version, ref, pin)
        if not missing_paths:
            return cached_pin, None
        evidence = []
        if isinstance(hub_error, RemoteUnavailableError):
            paths = ", ".join(missing_paths[:_MAX_LISTED_PATHS])
            evidence.append(f"The cache lacks these files of {pin.repo_id}: {paths}")
        return pin, type(hub_error)(hub_error.cause, hub_error.fix, evidence)

    def _inspect_cache(
        self, version: PackageVersion, ref: WeightsRef, pin: PinnedWeights
    ) -> tuple[PinnedWeights, list[str]]:
        """Return what the cache has of a repo that the Hub does not list, and the files that are clearly missing."""
        cache = self._storage.weights
        index = self._storage.index
        pin = replace(pin, commit=pin.commit or cache.read_local_commit(pin, ref.revision))
        records = [*index.list_unfinished_pulls(), *(record for _, record in index.iter_records())]
        for record in records:
            if _has_unverified_listings(record) and record.id != version.id:
                continue
            recorded_pin = record.pins_by_ref.get(ref)
            if recorded_pin and recorded_pin.commit == pin.commit and recorded_pin.files is not None:
                return recorded_pin, [file.path for file in cache.find_missing(recorded_pin)]
        # Loading a config or a tokenizer by name leaves a snapshot with only text files.
        has_only_text = all(PurePath(path).suffix in _TEXT_SUFFIXES for path in cache.list_snapshot_files(pin))
        missing_paths = cache.find_missing_without_listing(pin)
        if not missing_paths and has_only_text and ref.allow_patterns is None:
            missing_paths = ["the tensors"]
        return pin, missing_paths


def exclude_package_files(version: PackageVersion, ref: WeightsRef) -> WeightsRef:
    """Return `ref` with patterns that ignore the package's files, if the weights are in the package's repo."""
    if ref.repo_id.lower() not in (version.id.lower(), (version.manifest.repo or "").lower()):
        return ref
    return replace(ref, ignore_patterns=(*ref.ignore_patterns, *_PACKAGE_FILE_PATTERNS))


def _has_unverified_listings(version: PackageVersion) -> bool:
    """The listings in an archive or a registry do not come from the Hub."""
    return version.from_archive or bool(version.packed_weights)

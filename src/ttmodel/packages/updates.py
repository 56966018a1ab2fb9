"""`outdated` and `pull --all`: the installed packages that follow a remote, and their newer versions."""

from collections.abc import Callable
from dataclasses import dataclass, field

from ttmodel.errors import Error
from ttmodel.launch.changes import list_changes
from ttmodel.manifest.reference import Reference
from ttmodel.packages.local_files import LocalFiles
from ttmodel.utils.formatting import format_count
lazy from ttmodel.engine.client import ContainerEngine
lazy from ttmodel.events import Reporter
lazy from ttmodel.manifest.version import PackageVersion
lazy from ttmodel.packages.candidates import PackageCandidate
lazy from ttmodel.packages.locator import PackageLocator
lazy from ttmodel.packages.metadata import MetadataResolver
lazy from ttmodel.packages.pull_preview import PullPreviewer
lazy from ttmodel.packages.puller import PackagePuller
lazy from ttmodel.packages.resolver import Resolver
lazy from ttmodel.packages.results import PullPreview, PullResult
lazy from ttmodel.packages.weights_metadata import WeightsResolver
lazy from ttmodel.storage import LocalStorage


@dataclass(frozen=True)
class OutdatedPackage:
    """An installed package that has a newer version."""

    id: str
    revision: str | None
    latest: str | None
    tag: str | None
    notes: str | None
    """`tag` and `notes` are those of `latest`, if that is a release."""
    changes: list[str]
    bytes_to_fetch: int


@dataclass(frozen=True)
class BatchResult[Result]:
    """The outcome of an action on all installed packages."""

    results: list[Result] = field(default_factory=list)
    """One for each package that has a newer version."""
    up_to_date_ids: list[str] = field(default_factory=list)
    skip_reasons: dict[str, str] = field(default_factory=dict)
    """The reason for each package that follows no remote."""
    errors: dict[str, Error] = field(default_factory=dict)

    def raise_errors(self) -> None:
        """Raise one error that lists `errors`, if there are any."""
        if not self.errors:
            return
        fixes = dict.fromkeys(error.fix for error in self.errors.values())
        raise Error(
            f"{format_count(len(self.errors), 'package')} could not be updated",
            " ".join(fixes),
            [f"{package_id}: {error.cause}" for package_id, error in self.errors.items()],
        )


class UpdateScanner:
    """Looks up the newest version of each installed package."""

    def __init__(self, *, storage: LocalStorage, reporter: Reporter, locator: PackageLocator) -> None:
        self._storage = storage
        self._reporter = reporter
        self._locator = locator

    def scan[Result](self, on_update: Callable[[PackageVersion, PackageCandidate], Result]) -> BatchResult[Result]:
        """Call `on_update(current, newest)` for each outdated package. An error for one does not stop the others."""
        batch: BatchResult[Result] = BatchResult()
        for package_id in self._storage.index.list_ids():
            try:
                with self._reporter.scope(package_id), self._storage.translate_os_errors():
                    installed = self._storage.index.get(package_id)
                    if not installed:
                        continue  # Another command has just removed it.
                    skip_reason = _get_skip_reason(installed.current)
                    if skip_reason:
                        batch.skip_reasons[package_id] = skip_reason
                        continue
                    newest = self._locator.locate_update(installed.current)
                    if _is_up_to_date(installed.current, newest.version):
                        batch.up_to_date_ids.append(package_id)
                    else:
                        batch.results.append(on_update(installed.current, newest))
            except Error as error:
                batch.errors[package_id] = error
        return batch


class UpdateChecker:
    """Describes the available updates. It reads only metadata, and needs no engine."""

    def __init__(
        self,
        *,
        storage: LocalStorage,
        reporter: Reporter,
        scanner: UpdateScanner,
        resolver: Resolver,
        metadata_resolver: MetadataResolver,
        weights_resolver: WeightsResolver,
    ) -> None:
        self._storage = storage
        self._reporter = reporter
        self._scanner = scanner
        self._resolver = resolver
        self._metadata_resolver = metadata_resolver
        self._weights_resolver = weights_resolver

    def list_outdated(self) -> BatchResult[OutdatedPackage]:
        """Return the outdated packages, and warn of each package that cannot be checked."""
        batch = self._scanner.scan(self._describe_update)
        for package_id, error in batch.errors.items():
            with self._reporter.scope(package_id):
                self._reporter.warn(f"Cannot check {package_id}: {error.cause}. {error.fix}")
        return batch

    def _describe_update(self, current: PackageVersion, candidate: PackageCandidate) -> OutdatedPackage:
        candidate = self._metadata_resolver.add_details(candidate)
        if not candidate.version.plain:  # The image of a plain model is already resolved.
            candidate = self._metadata_resolver.resolve_image(candidate)
        try:
            self._resolver.resolve_candidate(candidate)
        except Error as error:
            self._reporter.warn(f"`pull` will reject this update: {error.cause}. {error.fix}")
        newest, listing_errors = self._weights_resolver.pin_weights(candidate.version)
        files = list(newest.blobs)
        if _has_local_weights(self._storage, current):
            newest, _ = self._weights_resolver.list_inferred_weights(newest)
            files += newest.weights_files
            for listing_error in listing_errors:
                self._reporter.warn(f"{listing_error.cause}, so the size of {current.id} leaves those weights out")
        release = newest.release
        return OutdatedPackage(
            id=current.id,
            revision=current.revision,
            latest=newest.revision,
            tag=release.tag if release else None,
            notes=release.notes if release and release.notes else None,
            changes=list_changes(*self._metadata_resolver.add_source_digests_for_comparison(current, newest)),
            bytes_to_fetch=LocalFiles(self._storage, newest).count_missing_bytes(files),
        )


class PackageUpdater:
    """Pulls every outdated package.

    A package whose weights are on this machine gets the new weights too, so that it can still be served offline.
    """

    def __init__(
        self,
        *,
        storage: LocalStorage,
        engine: ContainerEngine,
        scanner: UpdateScanner,
        resolver: Resolver,
        puller: PackagePuller,
        previewer: PullPreviewer,
    ) -> None:
        self._storage = storage
        self._engine = engine
        self._scanner = scanner
        self._resolver = resolver
        self._puller = puller
        self._previewer = previewer

    def pull_all(self, *, with_weights: bool, xet: bool) -> BatchResult[PullResult]:
        """Update all outdated packages. The result contains the error of each one that failed."""

        def pull_update(current: PackageVersion, candidate: PackageCandidate) -> PullResult:
            self._engine.connect()
            needs_weights = with_weights or _has_local_weights(self._storage, current)
            package = self._resolver.resolve_candidate(candidate)
            return self._puller.pull_resolved(package, with_weights=needs_weights, xet=xet)

        return self._scanner.scan(pull_update)

    def preview_all(self, *, with_weights: bool) -> BatchResult[PullPreview]:
        """Return what `pull_all` would do."""

        def preview_update(current: PackageVersion, candidate: PackageCandidate) -> PullPreview:
            needs_weights = with_weights or _has_local_weights(self._storage, current)
            package = self._resolver.resolve_candidate(candidate)
            preview = self._previewer.preview_resolved(package, with_weights=needs_weights)
            preview.raise_first_error()
            return preview

        return self._scanner.scan(preview_update)


def _get_skip_reason(current: PackageVersion) -> str | None:
    if current.pin:
        pin_suffix = str(Reference(current.id, current.pin)).removeprefix(current.id)
        return f"it is pinned to {pin_suffix}"
    if current.manifest_path or not current.revision:
        return "it is a local build"
    return None


def _is_up_to_date(current: PackageVersion, newest: PackageVersion) -> bool:
    # The weights of a plain model may be in another repo with its own commits, and its image depends on the host.
    if current.plain and (newest.view_name != current.view_name or newest.manifest.arch != current.manifest.arch):
        return False
    return newest.revision == current.revision


def _has_local_weights(storage: LocalStorage, version: PackageVersion) -> bool:
    return LocalFiles(storage, version).get_weights_state() == "present"

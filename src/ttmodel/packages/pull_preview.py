"""`pull --dry-run`: the plan of a pull, as a report."""

from collections.abc import Sequence

from ttmodel.launch.changes import list_changes
from ttmodel.launch.scheduling import find_incompatibility
from ttmodel.packages.local_files import LocalFiles
from ttmodel.packages.local_package import InstallOptions
from ttmodel.packages.puller import warn_of_omitted_weights
from ttmodel.packages.results import DownloadSummary, FilesystemSummary, PullPreview
from ttmodel.packages.runtime_options import DEFAULT_RUNTIME_OPTIONS, RuntimeOptions
lazy from ttmodel.events import Reporter
lazy from ttmodel.host.disk import FilesystemUsage
lazy from ttmodel.host.inspector import HostInspector
lazy from ttmodel.manifest.pins import PinnedWeights
lazy from ttmodel.packages.candidates import ResolvedPackage
lazy from ttmodel.packages.metadata import MetadataResolver
lazy from ttmodel.packages.planner import InstallPlan, InstallPlanner
lazy from ttmodel.packages.resolver import Resolver
lazy from ttmodel.packages.targets import Target
lazy from ttmodel.storage import LocalStorage


class PullPreviewer:
    """Reports what a pull would do. It builds nothing and changes nothing."""

    def __init__(
        self,
        *,
        storage: LocalStorage,
        host: HostInspector,
        reporter: Reporter,
        resolver: Resolver,
        metadata_resolver: MetadataResolver,
        planner: InstallPlanner,
    ) -> None:
        self._storage = storage
        self._host = host
        self._reporter = reporter
        self._resolver = resolver
        self._metadata_resolver = metadata_resolver
        self._planner = planner

    def preview(
        self, target: Target | None, *, with_weights: bool, runtime: RuntimeOptions = DEFAULT_RUNTIME_OPTIONS
    ) -> PullPreview:
        """Return what a pull of the newest version of `target` would do."""
        package = self._resolver.resolve(target, refresh=True, runtime=runtime)
        return self.preview_resolved(package, with_weights=with_weights)

    def preview_resolved(self, package: ResolvedPackage, *, with_weights: bool) -> PullPreview:
        """Return what a pull of `package` would do, and report the warnings that the pull would report."""
        plan = self._planner.plan(package, InstallOptions(weights=with_weights, exact_sizes=True))
        version = plan.package.version
        for warning in plan.warnings:
            self._reporter.warn(warning)
        changes = []
        installed = self._storage.index.get_if_valid(version.id)
        if installed:
            if not with_weights:
                warn_of_omitted_weights(self._storage, self._reporter, installed.current, version)
            changes = list_changes(
                *self._metadata_resolver.add_source_digests_for_comparison(installed.current, version)
            )
        parts = [self._summarize_image(plan)]
        if with_weights:
            parts += [self._summarize_weights(plan, pin) for pin in version.all_pins]
        return PullPreview(
            id=version.id,
            revision=version.revision,
            changes=changes,
            parts=parts,
            filesystems=[_summarize_filesystem(filesystem) for filesystem in plan.filesystems],
            hardware_warning=find_incompatibility(version.manifest, self._host.info),
            errors=plan.errors,
        )

    def _summarize_image(self, plan: InstallPlan) -> DownloadSummary:
        version = plan.package.version
        blobs = [file for file in plan.sources if not file.is_weights]
        missing_sizes = LocalFiles(self._storage, version).list_missing_sizes(blobs)
        return _create_summary(f"image {version.tag}", "ok", sum(blob.size for blob in version.blobs), missing_sizes)

    def _summarize_weights(self, plan: InstallPlan, pin: PinnedWeights) -> DownloadSummary:
        weights_cache = self._storage.weights
        name = f"weights {pin.repo_id}"
        missing_entries = weights_cache.find_missing(pin)
        sources = plan.inferred_sources.get(pin, plan.sources)
        planned_files = [file for file in map(pin.to_package_file, missing_entries) if file in sources]
        planned_sizes = LocalFiles(self._storage, plan.package.version).list_missing_sizes(planned_files)
        is_incomplete = missing_entries or (pin.files is None and weights_cache.find_missing_without_listing(pin))
        if is_incomplete and not planned_sizes:
            return _create_summary(name, "refused", pin.size, [entry.size for entry in missing_entries])
        return _create_summary(name, "ok", pin.size, planned_sizes)


def _create_summary(name: str, access: str, total_bytes: int, missing_sizes: Sequence[int]) -> DownloadSummary:
    missing_bytes = sum(missing_sizes)
    return DownloadSummary(
        name=name,
        access=access,
        bytes_here=total_bytes - missing_bytes,
        bytes_to_fetch=missing_bytes,
        files_to_fetch=sum(1 for size in missing_sizes if size),
    )


def _summarize_filesystem(filesystem: FilesystemUsage) -> FilesystemSummary:
    contents = [requirement.what for requirement in filesystem.needs]
    return FilesystemSummary(str(filesystem.mount), filesystem.needed, filesystem.free, contents)

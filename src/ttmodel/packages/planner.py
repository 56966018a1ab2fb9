"""Plans an install: what it would fetch, and what would stop it. All of it is known before the first large download."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ttmodel.errors import Error
from ttmodel.host.disk import FilesystemUsage, SpaceRequirement, check_space, group_by_filesystem
from ttmodel.manifest.file import File
from ttmodel.manifest.pins import PinnedWeights
from ttmodel.packages.candidates import ResolvedPackage
from ttmodel.packages.local_files import FREE_SPACE_HINT, LocalFiles
from ttmodel.packages.weights_planner import WeightsPlanner, format_inferred_weights_warning
from ttmodel.transfer.protocols import Source
lazy from ttmodel.host.inspector import HostInspector
lazy from ttmodel.manifest.version import PackageVersion
lazy from ttmodel.packages.image_planner import ImagePlanner
lazy from ttmodel.packages.local_package import InstallOptions
lazy from ttmodel.packages.resolver import Resolver
lazy from ttmodel.packages.weights_metadata import WeightsResolver
lazy from ttmodel.runtimes.memory import get_memory_warning
lazy from ttmodel.storage import LocalStorage


@dataclass(frozen=True)
class InstallPlan:
    """The downloads that an install needs, and the errors that would stop it."""

    package: ResolvedPackage
    image_id: str | None
    """None if the engine does not have the image yet."""
    sources: Mapping[File, Source]
    """The missing files, in the order in which they are fetched."""
    inferred_sources: Mapping[PinnedWeights, Mapping[File, Source]]
    """The missing files of each inferred repo that can be fetched. The version is installed even if that fails."""
    filesystems: tuple[FilesystemUsage, ...]
    errors: tuple[Error, ...]
    warnings: tuple[str, ...]

    def raise_first_error(self) -> None:
        """Raise the first of `errors`, if there is one."""
        if self.errors:
            raise self.errors[0]

    def with_version(self, version: PackageVersion) -> InstallPlan:
        """Return this plan for a more complete record of the same version."""
        return replace(self, package=self.package.with_version(version))


@dataclass(frozen=True)
class _InferredWeightsPlan:
    package: ResolvedPackage
    sources: dict[PinnedWeights, dict[File, Source]]
    requirements: list[SpaceRequirement]
    warnings: list[str]


class InstallPlanner:
    """Compares a package with this machine. It reads metadata from remotes, and changes nothing."""

    def __init__(
        self,
        *,
        storage: LocalStorage,
        host: HostInspector,
        resolver: Resolver,
        weights_resolver: WeightsResolver,
        image_planner: ImagePlanner,
        weights_planner: WeightsPlanner,
    ) -> None:
        self._storage = storage
        self._host = host
        self._resolver = resolver
        self._weights_resolver = weights_resolver
        self._image_planner = image_planner
        self._weights_planner = weights_planner

    def plan(
        self, package: ResolvedPackage, options: InstallOptions, corrupt_files: Collection[File] = ()
    ) -> InstallPlan:
        """Return the plan for installing `package`. The weights in `corrupt_files` count as missing.

        The trust policy is applied again, because the policy or the installed version may have changed during a wait.
        """
        package = self._resolver.resolve_candidate(package)
        image_plan = self._image_planner.plan(package, require_all_blobs=options.require_all_blobs)
        package = image_plan.package
        if package.version.policy_enforced:  # An image that had to be resolved again may have other layers.
            package = self._resolver.resolve_candidate(package)
        errors: list[Error] = [image_plan.engine_error] if image_plan.engine_error else []
        warnings = []
        if _needs_weights_listing(package, options):
            version, listing_errors = self._weights_resolver.pin_weights(package.version)
            package = package.with_version(version)
            if options.weights:
                errors += listing_errors
            else:
                warnings += [f"{error.cause}; the weights will be needed to serve" for error in listing_errors]

        blob_sources = self._image_planner.find_blob_sources(package, image_plan.required_blobs)
        weights_sources, weights_errors = self._find_declared_sources(package, options, corrupt_files)
        errors += weights_errors

        local_files = LocalFiles(self._storage, package.version)
        blob_bytes = local_files.count_missing_bytes(blob_sources)
        weights_bytes = local_files.count_missing_bytes(weights_sources)
        requirements = self._create_download_requirements(blob_bytes, weights_bytes)
        if not image_plan.image_id and not image_plan.engine_error:
            engine_requirement = self._image_planner.estimate_engine_space(
                [package], other_bytes=blob_bytes + weights_bytes, exact=options.exact_sizes
            )
            requirements.append(engine_requirement)
        errors += _list_space_errors(requirements)

        inferred_plan = self._plan_inferred_weights(package, options, corrupt_files, requirements)
        warnings += inferred_plan.warnings
        warnings += self._list_plain_model_warnings(inferred_plan.package, options)
        return InstallPlan(
            package=inferred_plan.package,
            image_id=image_plan.image_id,
            sources=blob_sources | weights_sources,
            inferred_sources=inferred_plan.sources,
            filesystems=tuple(_group_requirements([*requirements, *inferred_plan.requirements])),
            errors=tuple(errors),
            warnings=tuple(warnings),
        )

    def check_space_for_all(self, plans: Sequence[InstallPlan]) -> int:
        """Raise unless the disks have space for all `plans` together, and return the bytes to download.

        A file that several plans need counts once.
        """
        blob_sizes: dict[Path, int] = {}
        weights_sizes: dict[Path, int] = {}
        for plan in plans:
            local_files = LocalFiles(self._storage, plan.package.version)
            for file in plan.sources:
                sizes = weights_sizes if file.is_weights else blob_sizes
                sizes[local_files.get_blob_path(file)] = local_files.count_missing_bytes([file])
        blob_bytes = sum(blob_sizes.values())
        weights_bytes = sum(weights_sizes.values())
        total_bytes = blob_bytes + weights_bytes
        requirements = self._create_download_requirements(blob_bytes, weights_bytes)
        packages_to_load = [plan.package for plan in plans if not plan.image_id]
        if len(packages_to_load) > 1:  # The plan of a single package has already checked the space for its image.
            requirements.append(
                self._image_planner.estimate_engine_space(packages_to_load, other_bytes=total_bytes, exact=False)
            )
        check_space(requirements, FREE_SPACE_HINT)
        return total_bytes

    def _create_download_requirements(self, blob_bytes: int, weights_bytes: int) -> list[SpaceRequirement]:
        return [
            SpaceRequirement("image blobs", self._storage.layout.root, blob_bytes),
            SpaceRequirement("weights", self._storage.weights.root, weights_bytes),
        ]

    def _find_declared_sources(
        self, package: ResolvedPackage, options: InstallOptions, corrupt_files: Collection[File]
    ) -> tuple[dict[File, Source], list[Error]]:
        """Return the sources of the missing declared weights, and the error of each repo that cannot be fetched."""
        sources: dict[File, Source] = {}
        errors: list[Error] = []
        if options.weights:
            for pin in package.version.weights:
                try:
                    sources |= self._weights_planner.find_sources(package, pin, corrupt_files)
                except Error as error:
                    errors.append(error)
        return sources, errors

    def _plan_inferred_weights(
        self,
        package: ResolvedPackage,
        options: InstallOptions,
        corrupt_files: Collection[File],
        other_requirements: Sequence[SpaceRequirement],
    ) -> _InferredWeightsPlan:
        """List the inferred weights. A repo that cannot be fetched, or does not fit on the disk, is only a warning."""
        if not _needs_weights_listing(package, options):
            return _InferredWeightsPlan(package, {}, [], [])
        hub_outage = None
        if package.installed_version and not options.require_all_blobs:
            # Serving an installed package needs no network, so it must not wait for the Hub's retries.
            hub_outage = self._find_hub_outage(package.version)
        version, errors = self._weights_resolver.list_inferred_weights(package.version, hub_outage)
        package = package.with_version(version)
        sources_by_pin = {}
        requirements: list[SpaceRequirement] = []
        pins_to_fetch = version.inferred_listings if options.weights else ()
        for pin in pins_to_fetch:
            try:
                sources = self._weights_planner.find_sources(package, pin, corrupt_files, hub_outage)
                if not sources:
                    continue
                missing_bytes = LocalFiles(self._storage, version).count_missing_bytes(sources)
                requirement = SpaceRequirement(f"weights {pin.repo_id}", self._storage.weights.root, missing_bytes)
                check_space([*other_requirements, *requirements, requirement], FREE_SPACE_HINT)
            except Error as error:
                errors[pin] = error
            else:
                sources_by_pin[pin] = sources
                requirements.append(requirement)
        warnings = [format_inferred_weights_warning(version, pin, error) for pin, error in errors.items()]
        return _InferredWeightsPlan(package, sources_by_pin, requirements, warnings)

    def _find_hub_outage(self, version: PackageVersion) -> Error | None:
        """Probe the Hub once, if any inferred weights would have to come from it."""
        weights_cache = self._storage.weights
        for pin in version.inferred_weights:
            if pin.cache_directory_name in version.packed_weights or weights_cache.find_unreadable_path(pin):
                continue
            if pin.files is None or weights_cache.find_missing(pin):
                return self._weights_resolver.find_hub_outage(pin)
        return None

    def _list_plain_model_warnings(self, package: ResolvedPackage, options: InstallOptions) -> list[str]:
        """Return the warnings for a plain model, which no package author has tested on such a host."""
        version = package.version
        if not version.plain:
            return []
        warnings = []
        if version.plain.remote_code and options.require_all_blobs:
            warnings.append(
                f"{version.id} comes with code of its own. "
                "To let the server run it, serve with `-- --trust-remote-code`"
            )
        if not package.installed_version or options.require_all_blobs:
            manifest = version.manifest
            warning = get_memory_warning(manifest, manifest.default_profile, version.weights[0].size, self._host.info)
            if warning:
                warnings.append(warning)
        return warnings


def _needs_weights_listing(package: ResolvedPackage, options: InstallOptions) -> bool:
    """Return whether to list the weights. A new version records its listing even if the weights are not fetched."""
    return options.weights or not package.installed_version


def _group_requirements(requirements: Iterable[SpaceRequirement]) -> list[FilesystemUsage]:
    return group_by_filesystem(requirement for requirement in requirements if requirement.bytes)


def _list_space_errors(requirements: Iterable[SpaceRequirement]) -> list[Error]:
    return [
        filesystem.create_space_error(FREE_SPACE_HINT)
        for filesystem in _group_requirements(requirements)
        if filesystem.needed > filesystem.free
    ]

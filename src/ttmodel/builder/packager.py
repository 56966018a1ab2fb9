"""`package`: builds a recipe into a staged directory that can be served or published."""

from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from ttmodel.builder.addresses import strip_credentials
from ttmodel.builder.build_tracker import BuildTracker, TemporaryBuildNames
from ttmodel.builder.checks import iter_author_checks
from ttmodel.builder.code import compute_code_sha256
from ttmodel.builder.compose import BuildOutput, WeightsPins, compose_manifest
from ttmodel.builder.custom_image import get_inherited_command
from ttmodel.builder.image_assembly import ImageAssembler
from ttmodel.builder.image_checks import ImageChecker
from ttmodel.builder.job import BuildJob, create_build_job
from ttmodel.builder.job_inputs import InputCollector
from ttmodel.builder.layer_cache import LayerCache
from ttmodel.builder.previous_build import PreviousBuild
from ttmodel.builder.recipe.partial_manifest import LOCK_FILE
from ttmodel.builder.recipe.template import UNKNOWN_OWNER
from ttmodel.builder.staged_results import copy_previous_results
from ttmodel.builder.staging_records import DEFAULT_OUTPUT_DIRECTORY, StagingRecords, get_recipe_file, read_recipe
from ttmodel.cards.card import find_missing_catalog_fields, render_card
from ttmodel.engine import images
from ttmodel.engine.builder import ImageBuilder
from ttmodel.engine.client import ContainerEngine
from ttmodel.errors import suppress_and_log
from ttmodel.events import Reporter
from ttmodel.manifest.extensions_version import list_version_2_features
from ttmodel.manifest.model import CARD_FILE, MANIFEST_FILE, Manifest
from ttmodel.manifest.reader import load_stored_manifest, parse_manifest
from ttmodel.store.builds import record_build
from ttmodel.store.layout import StoreLayout
from ttmodel.utils.filesystem import check_output_directory
from ttmodel.utils.formatting import format_list
from ttmodel.utils.os_errors import convert_os_error, translate_os_errors


@dataclass(frozen=True)
class StagedPackage:
    """The result of `package`."""

    directory: Path
    manifest: Manifest


class PackageStager:
    """Runs the steps of one build in its open staging directory."""

    def __init__(
        self,
        *,
        reporter: Reporter,
        layout: StoreLayout,
        engine: ContainerEngine,
        input_collector: InputCollector,
        assembler: ImageAssembler,
        checker: ImageChecker,
    ) -> None:
        self._reporter = reporter
        self._layout = layout
        self._engine = engine
        self._input_collector = input_collector
        self._assembler = assembler
        self._checker = checker

    def stage(self, job: BuildJob, weights: WeightsPins, names: TemporaryBuildNames) -> None:
        """Write the package into `job.staging.new`, and reuse what the previous build made from the same inputs."""
        recipe = job.recipe
        staging = job.staging
        layer_cache = LayerCache(staging.layers, staging.target / "image")
        reused_build = job.read_previous_build()
        inputs = self._input_collector.collect(job)
        base_layers = reused_build.reuse_base_layers(inputs.sha256, job.layout_directory) if reused_build else None
        if not base_layers:
            reused_build = None
            base_layers = self._assembler.build_base_layers(job, inputs, names, layer_cache)
        command = get_inherited_command(recipe, base_layers.image.settings) if recipe.inherits_command else ()
        image, unpacked_size = self._assembler.add_code_layer(
            job, inputs.plan, base_layers, reused_build, names.final_tag
        )
        identical_build = None
        if reused_build and reused_build.image.config.digest == image.config.digest:
            identical_build = reused_build

        build_result = BuildOutput(
            image=image,
            unpacked_size=unpacked_size,
            side_files=inputs.side_files,
            command=command,
            weights=weights,
            sources={**inputs.base_images.provenance, **inputs.plan.sources},
            wheels=inputs.plan.wheels,
            inputs_sha256=inputs.sha256,
            code_sha256=compute_code_sha256(staging.output_directory / "code"),
            created_at=_get_build_time(identical_build),
        )
        manifest_bytes = compose_manifest(recipe, build_result)
        manifest = load_stored_manifest(manifest_bytes)
        if not identical_build or _get_check_inputs(identical_build.manifest) != _get_check_inputs(manifest):
            self._checker.run_checks(job, names, [*inputs.plan.checks, *iter_author_checks(recipe)], inputs.side_files)
        lock = self._get_lock(job, names, manifest, reused_build)
        _write_metadata(staging.output_directory, copy_previous_results(staging, manifest_bytes, self._reporter), lock)
        images.set_tag(self._engine, names.final_tag, manifest.image.tag)
        layer_cache.release()
        with suppress_and_log(OSError):  # A build needs no writable store.
            record_build(self._layout, manifest, image)
        self._warn_if_upstream_incompatible(manifest)

    def _get_lock(
        self, job: BuildJob, names: TemporaryBuildNames, manifest: Manifest, reused_build: PreviousBuild | None
    ) -> str:
        lock = job.lock
        if lock is None and reused_build:
            lock = reused_build.read_lock()
        if lock is None:
            lock = self._checker.freeze_requirements(job, names, manifest.runtime.get("command", ()))
        return lock

    def _warn_if_upstream_incompatible(self, manifest: Manifest) -> None:
        if manifest.vendor != "tenstorrent":
            return
        features = format_list(f"`{feature}`" for feature in list_version_2_features(manifest.document))
        if features:
            self._reporter.warn(f"Upstream's tt-model-manager cannot serve this package, because it uses {features}")


class Packager:
    """Builds recipes. The image of a build also stays in the engine."""

    def __init__(
        self,
        *,
        reporter: Reporter,
        engine: ContainerEngine,
        image_builder: ImageBuilder,
        build_tracker: BuildTracker,
        staging_records: StagingRecords,
        input_collector: InputCollector,
        stager: PackageStager,
    ) -> None:
        self._reporter = reporter
        self._engine = engine
        self._image_builder = image_builder
        self._build_tracker = build_tracker
        self._staging_records = staging_records
        self._input_collector = input_collector
        self._stager = stager

    def create_package(self, recipe_path: Path, output_directory: Path, *, rebuild: bool = False) -> StagedPackage:
        """Run `build` for an author: record `output_directory`, and warn of fields that the catalog requires."""
        directory = self.build(recipe_path, output_directory, rebuild=rebuild)
        self._staging_records.record_output_directory(recipe_path, output_directory)
        manifest = load_stored_manifest((directory / MANIFEST_FILE).read_bytes())
        missing_fields = find_missing_catalog_fields(manifest)
        if missing_fields:
            self._reporter.warn(f"The catalog lists a package only if it has {' and '.join(missing_fields)}.")
        return StagedPackage(directory, manifest)

    def update_staged(self, recipe_path: Path) -> Path:
        """Run `build` into the directory in which the recipe was last staged, or else into the default one."""
        staged_directory = self._staging_records.find_staged_directory(recipe_path)
        output_directory = staged_directory.parent if staged_directory else DEFAULT_OUTPUT_DIRECTORY
        directory = self.build(recipe_path, output_directory)
        self._staging_records.record_output_directory(recipe_path, output_directory)
        return directory

    def check_engine(self) -> None:
        """Raise an error if the engine is unavailable, so that a command does not wait for a build that must fail."""
        self._engine.connect()

    def build_starter(self, recipe_directory: Path, output_directory: Path) -> Path:
        """Run `build` for the starter in `recipe_directory`, after a message about how long that takes."""
        self._reporter.info(f"Building {recipe_directory.name}, which takes some minutes the first time")
        return self.build(recipe_directory, output_directory)

    def build(self, recipe_path: Path, output_directory: Path, *, rebuild: bool = False) -> Path:
        """Build the recipe into `output_directory`/NAME, and return that directory.

        Everything that can be checked without building is checked first, and a failure leaves the directory as it was.
        What is staged in it is reused as far as its inputs are unchanged, unless `rebuild` is set.
        """
        # A failed write names no file. Everything that a build writes outside the engine is in `output_directory`.
        with translate_os_errors(lambda error: convert_os_error(error, default_path=output_directory)):
            check_output_directory(output_directory)
            self._build_tracker.remove_abandoned()
            recipe_file = get_recipe_file(recipe_path)
            recipe = read_recipe(recipe_file)
            with self._reporter.scope(recipe.manifest.repo or recipe.manifest.name):
                job = create_build_job(recipe, recipe_file, output_directory, rebuild=rebuild)
                self._run_job(job)
            return job.staging.target

    def _run_job(self, job: BuildJob) -> None:
        manifest = job.recipe.manifest
        target = job.staging.target
        if (manifest.repo or "").startswith(f"{UNKNOWN_OWNER}/"):
            self._reporter.warn(
                f"Set the recipe's `repo`, which is still {manifest.repo}. "
                "It is a label of the image, so a later change makes results stale"
            )
        previous = job.read_previous_build()
        if not previous:
            self._image_builder.require_client()
        weights = self._input_collector.pin_weights(job, previous)
        with (
            job.staging.open(lambda: self._reporter.info(f"Waiting for another build of {target}")),
            self._build_tracker.track_build(manifest.name, target) as names,
        ):
            self._stager.stage(job, weights, names)


def _get_build_time(identical_build: PreviousBuild | None) -> datetime:
    """An unchanged image keeps its date, so that unchanged inputs give the same manifest."""
    if identical_build:
        with suppress_and_log(KeyError, TypeError, ValueError):
            return datetime.fromisoformat(identical_build.provenance["created_at"])
    return datetime.now(UTC)


def _get_check_inputs(manifest: Manifest) -> tuple[object, ...]:
    """Return what the result of the checks depends on, apart from the image."""
    return manifest.document["container"].get("verify"), manifest.runtime, manifest.extensions.side_files


def _write_metadata(directory: Path, manifest_bytes: bytes, lock: str) -> None:
    """The card is rendered from the validated manifest, so a manifest that cannot be read is never staged."""
    (directory / CARD_FILE).write_text(render_card(parse_manifest(manifest_bytes, "The built manifest")), "utf-8")
    (directory / LOCK_FILE).write_text(strip_credentials(lock), "utf-8")
    (directory / MANIFEST_FILE).write_bytes(manifest_bytes)

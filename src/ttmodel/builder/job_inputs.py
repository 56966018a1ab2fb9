"""Fetches the inputs of a build: its weights' commits, its sources, its side files and its base images."""

from dataclasses import dataclass, replace
from typing import Any

from ttmodel.builder import tenstorrent
from ttmodel.builder.base_images import BaseImageResolver, BaseImages
from ttmodel.builder.code import copy_code, select_code
from ttmodel.builder.compose import WeightsPins
from ttmodel.builder.context import BuildPlan, write_base_context
from ttmodel.builder.custom_image import write_custom_context
from ttmodel.builder.host_settings import get_torch_index
from ttmodel.builder.inputs import compute_inputs_sha256
from ttmodel.builder.job import BuildJob
from ttmodel.builder.previous_build import PreviousBuild
from ttmodel.builder.recipe.sources import Tree
from ttmodel.builder.side_files import add_side_file
from ttmodel.builder.trees import SourceTree, expand_user, open_tree
from ttmodel.builder.weights_pins import pin_recipe_weights
from ttmodel.events import Reporter, StepEvent
from ttmodel.manifest.file import File
from ttmodel.manifest.kinds import KINDS
from ttmodel.remotes.access import RemoteAccess
from ttmodel.settings import Settings
from ttmodel.utils.formatting import format_count, format_list

_MAX_LISTED_PATHS = 5


@dataclass(frozen=True)
class BuildInputs:
    """What a build has fetched and written into its context."""

    plan: BuildPlan
    side_files: tuple[File, ...]
    base_images: BaseImages
    sha256: str
    """The digest of everything that the layers under the code depend on."""


class InputCollector:
    """Fetches what a recipe names, and writes the build context."""

    def __init__(
        self, *, settings: Settings, reporter: Reporter, remotes: RemoteAccess, base_image_resolver: BaseImageResolver
    ) -> None:
        self._settings = settings
        self._reporter = reporter
        self._remotes = remotes
        self._base_image_resolver = base_image_resolver

    def pin_weights(self, job: BuildJob, previous: PreviousBuild | None) -> WeightsPins:
        """Return the commits of the recipe's weights. This writes nothing."""
        staged_manifest = previous.manifest if previous else None
        return pin_recipe_weights(job.recipe.manifest, staged_manifest, self._remotes, self._reporter)

    def collect(self, job: BuildJob) -> BuildInputs:
        """Write the build context, and the package's `code/` and side files. The job's staging is open."""
        plan = self._write_context(job)
        self._warn_of_sources(plan)
        side_files = self._add_side_files(job)
        base_images = self._resolve_base_images(job)
        return BuildInputs(plan, side_files, base_images, _compute_inputs_sha256(job, plan, base_images))

    def _write_context(self, job: BuildJob) -> BuildPlan:
        recipe = job.recipe
        staging = job.staging
        label = "Gathering the sources"

        def open_source_tree(tree: Tree, field: str) -> SourceTree:
            if not isinstance(tree, str):
                self._reporter.emit(StepEvent("sources", "start", label, f"fetching {field}"))
            return open_tree(tree, field, staging.checkouts, job.excluded_paths)

        with self._reporter.step("sources", label):
            if recipe.tt_metal:
                index_url = get_torch_index(self._settings.environ)
                plan = tenstorrent.write_tenstorrent_context(
                    recipe, job.lock, open_source_tree, staging.context, index_url
                )
            else:
                selected_code = select_code(job.recipe_directory, recipe.code, job.excluded_paths)
                code, sources = tenstorrent.gather_code(recipe, selected_code, open_source_tree)
                plan = replace(write_base_context(recipe, job.lock, code, staging.context), sources=sources)
            copy_code(plan.code, staging.output_directory / "code")
        return plan

    def _warn_of_sources(self, plan: BuildPlan) -> None:
        skipped_paths = plan.code.skipped_data_files
        if skipped_paths:
            names = format_list(skipped_paths[:_MAX_LISTED_PATHS])
            if len(skipped_paths) > _MAX_LISTED_PATHS:
                names += " and more"
            self._reporter.warn(f"Left out of the code: {names}. To ship one, list it in source.code.")
        dirty_sources = [name for name, origin in plan.sources.items() if _is_dirty(origin)]
        if dirty_sources:
            self._reporter.warn(f"Uncommitted changes in {format_list(dirty_sources)}; the manifest says so.")

    def _add_side_files(self, job: BuildJob) -> tuple[File, ...]:
        sources = job.recipe.side_files
        if not sources:
            return ()
        files = []
        with self._reporter.step("side-files", f"Fetching {format_count(len(sources), 'side file')}"):
            for index, source in enumerate(sources):
                field = f"extensions.side_files[{index}]"
                files.append(add_side_file(source, field, job.recipe_directory, job.staging, self._remotes))
        return tuple(files)

    def _resolve_base_images(self, job: BuildJob) -> BaseImages:
        """This also writes the context of the author's Dockerfile, which depends on its images."""
        if not job.dockerfile:
            return self._base_image_resolver.resolve_recipe_images(job.recipe)
        base_images = self._base_image_resolver.resolve_dockerfile_images(job.dockerfile)
        dockerfile_path = job.recipe_directory / expand_user(str(job.recipe.dockerfile))
        read_patterns = None if base_images.may_read_context else job.dockerfile.context_patterns
        write_custom_context(
            dockerfile_path, job.recipe_directory, read_patterns, job.excluded_paths, job.dockerfile_context
        )
        return base_images


def _compute_inputs_sha256(job: BuildJob, plan: BuildPlan, base_images: BaseImages) -> str:
    """The keys and values of `settings` are hashed, so a change to them invalidates every staged build."""
    dockerfile_text = job.dockerfile.text if job.dockerfile else None
    custom_image = [job.recipe.inherits_command, bool(plan.code.files)] if job.has_custom_image else False
    settings = {
        "dockerfiles": [plan.dockerfile.read_text("utf-8"), dockerfile_text],
        "images": base_images.ids,
        "env": plan.env,
        "search_paths": KINDS[job.recipe.manifest.kind].loads_gguf,
        "own_image": custom_image,
    }
    return compute_inputs_sha256(job.staging.context, settings)


def _is_dirty(origin: Any) -> bool:
    if isinstance(origin, list):
        return any(map(_is_dirty, origin))
    return bool(origin.get("dirty"))

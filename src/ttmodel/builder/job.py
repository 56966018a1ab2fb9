"""The inputs and the directories of one build, as far as they are known before anything is fetched."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ttmodel.builder.context import join_lines, read_lock
from ttmodel.builder.custom_image import read_dockerfile
from ttmodel.builder.dockerfile import Dockerfile
from ttmodel.builder.git import pin_requirement
from ttmodel.builder.previous_build import PreviousBuild, read_previous_build
from ttmodel.builder.recipe.reader import Recipe
from ttmodel.builder.requirements import check_pinned
from ttmodel.builder.staging import Staging


@dataclass(frozen=True)
class BuildJob:
    """One build of a recipe whose Git requirements are pinned to commits."""

    recipe: Recipe
    recipe_file: Path
    output_directory: Path
    staging: Staging
    dockerfile: Dockerfile | None
    lock: str | None
    """The text of the recipe's `runtime.lock`."""
    rebuild: bool

    @property
    def recipe_directory(self) -> Path:
        return self.recipe_file.parent

    @property
    def has_custom_image(self) -> bool:
        """Whether the author supplies the image, with a Dockerfile or as a base image that has the command."""
        return bool(self.dockerfile or self.recipe.inherits_command)

    @property
    def excluded_paths(self) -> tuple[Path, ...]:
        """These may be inside a source tree, but a change to them must not rebuild it."""
        return self.output_directory, self.staging.target, self.staging.work_directory, self.recipe_file

    @property
    def layout_directory(self) -> Path:
        """The OCI layout of the new image."""
        return self.staging.output_directory / "image"

    @property
    def dockerfile_context(self) -> Path:
        """The build context of the author's Dockerfile."""
        return self.staging.context / "own"

    def read_previous_build(self) -> PreviousBuild | None:
        """Return the build that is staged now, unless `rebuild` is set."""
        return None if self.rebuild else read_previous_build(self.staging.target)


def create_build_job(recipe: Recipe, recipe_file: Path, output_directory: Path, *, rebuild: bool) -> BuildJob:
    """Check the staged directory, and read and check the files that `recipe` names."""
    staging = Staging(output_directory / recipe.manifest.name)
    staging.check()
    lock = read_lock(recipe, recipe_file.parent)
    check_pinned(lock or "")
    dockerfile = read_dockerfile(recipe, recipe_file.parent)
    recipe = replace(
        recipe,
        packages=_pin_requirements(recipe.packages, "runtime.packages"),
        overrides=_pin_requirements(recipe.overrides, "runtime.overrides"),
    )
    if lock:
        lock = join_lines(_pin_requirements(lock.splitlines(), "runtime.lock"))
    return BuildJob(recipe, recipe_file, output_directory, staging, dockerfile, lock, rebuild)


def _pin_requirements(requirements: Sequence[str], field: str) -> tuple[str, ...]:
    return tuple(pin_requirement(requirement, field) for requirement in requirements)

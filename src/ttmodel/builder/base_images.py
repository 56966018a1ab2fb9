"""Resolves the images that a build starts from."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ttmodel.builder import tenstorrent
from ttmodel.builder.dockerfile import Dockerfile
from ttmodel.builder.recipe.reader import Recipe
from ttmodel.engine import images
from ttmodel.engine.builder import BaseImage, ImageBuilder
from ttmodel.engine.client import ContainerEngine
from ttmodel.errors import Error, suppress_and_log
from ttmodel.events import Reporter
from ttmodel.settings import Settings


@dataclass(frozen=True)
class BaseImages:
    """The resolved base images of one build."""

    references: Mapping[str, str]
    """The image for each argument of tt-model's Dockerfile, or the substitute for a name in the author's."""
    ids: tuple[str | None, ...]
    provenance: Mapping[str, Any] = frozendict()
    may_read_context: bool = False
    """Whether one of the images may have ONBUILD instructions."""


class BaseImageResolver:
    """Pulls base images, or finds their local substitutes."""

    def __init__(
        self, *, settings: Settings, reporter: Reporter, engine: ContainerEngine, image_builder: ImageBuilder
    ) -> None:
        self._settings = settings
        self._reporter = reporter
        self._engine = engine
        self._image_builder = image_builder

    def resolve_recipe_images(self, recipe: Recipe) -> BaseImages:
        """Return the images of a `recipe` without a Dockerfile. A variable may override each of Tenstorrent's."""
        requested = {"base_image": (str(recipe.base_image), "source.base_image")}
        if recipe.tt_metal:
            requested = {
                "builder_image": (tenstorrent.BUILDER_IMAGE.format(ubuntu=recipe.ubuntu), "TT_MODEL_BUILDER_IMAGE"),
                "base_image": (tenstorrent.RUNTIME_IMAGE.format(ubuntu=recipe.ubuntu), "TT_MODEL_RUNTIME_IMAGE"),
            }
        references = {}
        provenance = {}
        for key, (name, setting) in requested.items():
            override = self._settings.get(setting) if recipe.tt_metal else None
            with self._reporter.step(key, f"Finding the {key.replace('_', ' ')} {override or name}"):
                image = self._image_builder.resolve_base_image(override or name, setting)
            self._report_substitute(image)
            references[key.upper()] = image.used
            # Only the variable's name is recorded, because its value may name a registry in the author's network.
            substitute = setting if override else _get_substitute(image)
            provenance[key] = _describe_image(name, image, substitute)
        return BaseImages(references, tuple(entry["id"] for entry in provenance.values()), provenance)

    def resolve_dockerfile_images(self, dockerfile: Dockerfile) -> BaseImages:
        """Return the images of `dockerfile`. One that is not found is no error, because its stage may not be built."""
        images_by_name: dict[str, BaseImage | None] = dict.fromkeys(dockerfile.images.values())
        for name in images_by_name:
            with self._reporter.step("base_image", f"Finding the base image {name}"), suppress_and_log(Error):
                image = self._image_builder.resolve_base_image(name, "source.dockerfile")
                images_by_name[name] = image
                self._report_substitute(image)
        resolved_images = list(filter(None, images_by_name.values()))
        descriptions = [_describe_image(image.requested, image, _get_substitute(image)) for image in resolved_images]
        return BaseImages(
            references={image.requested: image.used for image in resolved_images if _get_substitute(image)},
            ids=tuple(image.id if image else None for image in images_by_name.values()),
            provenance={"dockerfile": {"images": descriptions}},
            may_read_context=any(map(self._can_have_onbuild, images_by_name.values())),
        )

    def _can_have_onbuild(self, image: BaseImage | None) -> bool:
        return not image or bool(images.get_image_config(self._engine, image.id).get("OnBuild"))

    def _report_substitute(self, image: BaseImage) -> None:
        if _get_substitute(image):
            self._reporter.info(
                f"{image.requested} cannot be pulled, so the build starts from its local substitute {image.used}"
            )


def _get_substitute(image: BaseImage) -> str | None:
    return image.used if image.used != image.requested else None


def _describe_image(name: str, image: BaseImage, substitute: str | None) -> dict[str, Any]:
    return {"name": name, "id": image.id, "digest": image.digest, "stand_in": substitute}

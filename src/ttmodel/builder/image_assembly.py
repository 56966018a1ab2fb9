"""Builds the layers of a package's image with the engine, and adds the layer of its code."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ttmodel.builder.build_tracker import TemporaryBuildNames
from ttmodel.builder.compose import get_image_digest
from ttmodel.builder.context import BuildPlan, build_image_labels, get_search_paths
from ttmodel.builder.custom_image import derive_image_settings, get_inherited_command, get_user_base_env
from ttmodel.builder.host_settings import get_proxy_variables, open_host_secrets
from ttmodel.builder.job import BuildJob
from ttmodel.builder.job_inputs import BuildInputs
from ttmodel.builder.layer_cache import LayerCache
from ttmodel.builder.previous_build import BaseLayers, PreviousBuild
from ttmodel.engine import images
from ttmodel.engine.builder import BuildRequest, ImageBuilder
from ttmodel.engine.client import ContainerEngine
from ttmodel.events import LogEvent, Reporter, StepEvent
from ttmodel.manifest.version import Image
from ttmodel.oci.export import write_layout
from ttmodel.oci.layers import create_directory_layer
from ttmodel.settings import Settings


class ImageAssembler:
    """Writes the OCI layout of a build, and loads the image into the engine."""

    def __init__(
        self, *, settings: Settings, reporter: Reporter, engine: ContainerEngine, image_builder: ImageBuilder
    ) -> None:
        self._settings = settings
        self._reporter = reporter
        self._engine = engine
        self._image_builder = image_builder

    def build_base_layers(
        self, job: BuildJob, inputs: BuildInputs, names: TemporaryBuildNames, layer_cache: LayerCache
    ) -> BaseLayers:
        """Build and export the layers under the code.

        An author's image with nothing to install is used as it is, so it does not even need a shell.
        """
        recipe = job.recipe
        plan = inputs.plan
        arguments = inputs.base_images.references
        tag = arguments.get("BASE_IMAGE", names.dockerfile_tag)
        if job.dockerfile:
            self._build_dockerfile(job, job.dockerfile.with_images(arguments), tag)
            arguments = {"BASE_IMAGE": tag}
        config = images.get_image_config(self._engine, tag) if job.has_custom_image else {}
        if recipe.inherits_command:
            get_inherited_command(recipe, config)  # A missing command or port is reported before the long steps.
        env = {**get_user_base_env(config), **plan.env}
        if not job.has_custom_image or recipe.apt or recipe.packages or recipe.steps or job.lock:
            tag = names.base_tag
            self._run_build(
                job, BuildRequest(plan.dockerfile, job.staging.context, tag, arguments, {}, job.staging.log)
            )
        elif plan.code.files:
            env["PYTHONPATH"] = _prepend_python_path(str(plan.code_root), config)

        with self._reporter.step("export", "Compressing the image"):
            image_id = str(images.find_image_id(self._engine, tag, ()))
            image = layer_cache.export(image_id, lambda: self._image_builder.save(tag), job.layout_directory)
        if job.has_custom_image:
            image = image.with_settings(derive_image_settings(recipe, config, job.dockerfile, bool(plan.code.files)))
        image = image.with_env(env | get_search_paths(recipe.manifest, image.settings.get("Env") or ()))
        return BaseLayers(image, sum(layer.unpacked_size for layer in image.layers))

    def add_code_layer(
        self, job: BuildJob, plan: BuildPlan, base_layers: BaseLayers, reused_build: PreviousBuild | None, tag: str
    ) -> tuple[Image, int]:
        """Finish the image, load it into the engine as `tag`, and return it with its unpacked size.

        The layer of the code is not made by the Dockerfile, because an engine only exports whole images. So a change
        to the code takes seconds, however large the other layers are.
        """
        manifest = job.recipe.manifest
        layout = job.layout_directory

        def get_local_tag(image: Image) -> str:
            return manifest.format_local_tag(get_image_digest(manifest, image))

        label = "Adding the code to the staged image" if reused_build else "Adding the code"
        with self._reporter.step("code", label):
            code_root = plan.code_root if plan.code.files or not job.has_custom_image else None
            code_layer = create_directory_layer(
                job.staging.output_directory / "code", code_root, plan.code_owner, layout
            )
            layered_image = base_layers.image.with_layer(
                code_layer, f"COPY code {plan.code_root}", {}, build_image_labels(manifest)
            )
            image = write_layout(layered_image, layout, get_local_tag)
            image_id = images.find_image_id(self._engine, get_local_tag(image), image.ids)
            if image_id:
                images.set_tag(self._engine, image_id, tag)
            else:
                known_layer_count = len(base_layers.image.layers) if self._is_in_engine(reused_build) else None
                images.load_image(self._engine, image, lambda blob: layout / blob.layout_path, tag, known_layer_count)
        return image, base_layers.unpacked_size + code_layer.unpacked_size

    def _is_in_engine(self, build: PreviousBuild | None) -> bool:
        return bool(build and images.find_image_id(self._engine, build.manifest.image.tag, build.image.ids))

    def _build_dockerfile(self, job: BuildJob, text: str, tag: str) -> None:
        path = job.staging.context / "own.Dockerfile"
        path.write_text(text, "utf-8")
        proxy_arguments = dict.fromkeys(
            get_proxy_variables(self._settings.environ)
        )  # They are passed by name, without values.
        request = BuildRequest(
            path, job.dockerfile_context, tag, proxy_arguments, {}, job.staging.log, "source.dockerfile"
        )
        self._run_build(job, request)

    def _run_build(self, job: BuildJob, request: BuildRequest) -> None:
        label = f"Building {job.recipe.dockerfile}" if request.field else "Building the image"
        with self._reporter.step("build", label), open_host_secrets(self._settings.environ) as secrets:
            self._image_builder.build(
                replace(request, secrets=secrets, use_cache=not job.rebuild),
                on_field=lambda field: self._reporter.emit(StepEvent("build", "start", label, field)),
                on_line=lambda line: self._reporter.emit(LogEvent(line)),
            )


def _prepend_python_path(directory: str, config: Mapping[str, Any]) -> str:
    """Return the PYTHONPATH of an image's `config` with `directory` first."""
    inherited_path = ""
    for assignment in config.get("Env") or ():
        name, _, value = assignment.partition("=")
        if name == "PYTHONPATH":
            inherited_path = value
    return f"{directory}:{inherited_path}" if inherited_path else directory

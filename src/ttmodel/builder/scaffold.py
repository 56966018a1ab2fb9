"""`init`: writes a first recipe for a weights repo, an image or a Dockerfile."""

import json
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from ttmodel.builder.recipe import template
from ttmodel.builder.recipe.model_info import ModelInfo, parse_model_info
from ttmodel.builder.recipe.reader import RECIPE_FILE
from ttmodel.builder.recipe.template import CUSTOM_SERVER_KIND, DOCKERFILE, SCHEMA_FILE, UNKNOWN_OWNER, TemplateOptions
from ttmodel.engine import images
from ttmodel.engine.client import ContainerEngine
from ttmodel.errors import ConflictError, Error, UsageError, suppress_and_log
from ttmodel.events import Reporter
from ttmodel.manifest.image_name import parse_image_name
from ttmodel.manifest.kinds import KINDS
from ttmodel.manifest.model import CARD_FILE
from ttmodel.manifest.reference import REGISTRY_SCHEME, is_url, parse_reference
from ttmodel.remotes.access import RemoteAccess
from ttmodel.utils.filesystem import write_atomically
from ttmodel.utils.formatting import format_list
from ttmodel.validation import schema

_MAX_PORT = 65535


@dataclass(frozen=True)
class InitResult:
    """The recipe that `init` has written, and the weights that it pins."""

    file: str
    weights: str | None
    revision: str | None


class RecipeScaffolder:
    """Writes a commented recipe and its JSON schema."""

    def __init__(self, *, reporter: Reporter, remotes: RemoteAccess, engine: ContainerEngine) -> None:
        self._reporter = reporter
        self._remotes = remotes
        self._engine = engine

    def create_recipe(
        self,
        weights: str | None,
        hardware: str,
        output_path: Path,
        *,
        kind: str | None = None,
        image: str | None = None,
    ) -> InitResult:
        """Write a recipe to `output_path` if that has a YAML suffix, or else into the directory `output_path`."""
        path = output_path if output_path.suffix in (".yaml", ".yml") else output_path / RECIPE_FILE
        if image:
            image = image.removeprefix(REGISTRY_SCHEME)
        if weights and is_url(weights):
            weights = str(parse_reference(weights))
        _validate_options(weights, hardware, kind, image)
        if os.path.lexists(path):
            raise ConflictError(f"{path} already exists", "Set --out to another path, or move that file away.")

        model = self._read_model(weights) if weights else None
        dockerfile = path.with_name(DOCKERFILE)
        recipe_kind = kind or template.choose_kind(model, hardware)
        port = self._find_port(image, dockerfile) if KINDS[recipe_kind].is_custom else None
        title = parse_image_name(image).repository.rpartition("/")[2] if image else path.resolve().parent.name
        parameters = TemplateOptions(
            self._get_owner(),
            hardware,
            recipe_kind,
            model,
            title=title,
            image=image,
            has_dockerfile=dockerfile.is_file(),
            port=port,
        )
        schema_text = json.dumps(schema.build_standalone_schema("recipe"), indent=2)
        write_atomically(path.with_name(SCHEMA_FILE), f"{schema_text}\n".encode())
        write_atomically(path, template.render_recipe(parameters).encode())

        if model and not model.supports_vllm:
            self._report_unsupported_weights(model, recipe_kind, is_kind_explicit=bool(kind))
        if parameters.from_dockerfile and not parameters.has_dockerfile:
            self._reporter.info(f"The recipe builds from {dockerfile}, which you still have to write")
        if not model:
            return InitResult(str(path), None, None)
        return InitResult(str(path), model.repo_id, model.commit)

    def _read_model(self, weights: str) -> ModelInfo:
        reference = parse_reference(weights)
        hub = self._remotes.hub
        commit = hub.resolve(reference.name, reference.revision)
        paths = commit.paths or {file.path for file in hub.iter_files(commit)}
        card = b""
        if CARD_FILE in paths:
            try:
                card = hub.read(commit, CARD_FILE)
            except Error as error:
                self._reporter.warn(f"The recipe has no task or license. {error.cause}")
        return parse_model_info(commit.repo_id, commit.commit, paths, card, commit.task)

    def _find_port(self, image: str | None, dockerfile: Path) -> int | None:
        """Only an image that the engine already has is read, because `init` must work without an engine."""
        if not image:
            return _read_dockerfile_port(dockerfile)
        with suppress_and_log(Error):
            return _get_single_port(images.get_image_config(self._engine, image).get("ExposedPorts") or ())
        return None

    def _get_owner(self) -> str:
        with suppress_and_log(Error):
            hub = self._remotes.hub
            if hub.token:
                user_name = hub.get_user_name()
                if schema.matches_definition("repo", f"{user_name}/name"):
                    return user_name
        return UNKNOWN_OWNER

    def _report_unsupported_weights(self, model: ModelInfo, kind: str, *, is_kind_explicit: bool) -> None:
        if KINDS[kind].is_vllm:
            self._reporter.warn(f"vLLM cannot read the weights of {model.repo_id} as they are")
        elif KINDS[kind].is_custom and not is_kind_explicit:
            message = f"vLLM cannot read these weights ({format_list(model.formats)}), so the kind is {kind}"
            if model.is_gguf:
                message += ". For llama.cpp, set --hardware to cpu or gpu"
            self._reporter.info(message)


def _validate_options(weights: str | None, hardware: str, kind: str | None, image: str | None) -> None:
    if weights is not None and not schema.matches_definition("repo", weights.partition("@")[0]):
        raise UsageError(f"`{weights}` is not a repo on the Hub", "Name the weights as ORG/NAME or ORG/NAME@REVISION.")
    template.check_hardware(hardware)
    if kind is not None:
        template.check_kind(kind, hardware, image is not None)
    is_custom_server = KINDS[kind].is_custom if kind else bool(image)
    if weights is None and not is_custom_server:
        fix = f"Name them as ORG/NAME. For a server that needs none, use --kind {CUSTOM_SERVER_KIND}."
        raise UsageError("The recipe needs WEIGHTS, a model on the Hub", fix)
    image_schema = schema.build_standalone_schema("recipe")["properties"]["source"]["properties"]["base_image"]
    if image is not None and not re.match(image_schema["pattern"], image):
        fix = "Write it as `docker run` takes it, such as ghcr.io/acme/server:1.0, with the repository in lower case."
        raise UsageError(f"--from-image: `{image}` is not the name of an image", fix)


def _read_dockerfile_port(path: Path) -> int | None:
    if not path.is_file():
        return None
    last_stage = re.split(r"(?im)^[ \t]*FROM\s", path.read_text("utf-8", "replace"))[-1]
    expose_arguments = re.findall(r"(?im)^[ \t]*EXPOSE[ \t]+(.*)", last_stage)
    return _get_single_port(" ".join(expose_arguments).split())


def _get_single_port(exposed_ports: Iterable[str]) -> int | None:
    """Return the TCP port in `exposed_ports` if there is exactly one."""
    matches = [re.fullmatch(r"([0-9]{1,5})(/tcp)?", exposed_port) for exposed_port in exposed_ports]
    ports = {int(match[1]) for match in matches if match}
    if len(ports) != 1:
        return None
    port = ports.pop()
    return port if 0 < port <= _MAX_PORT else None

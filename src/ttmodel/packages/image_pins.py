"""Pins the image that a plain model runs in: the engine's image of that name, or else the registry's."""

import platform
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from ttmodel.engine import images
from ttmodel.engine.client import ContainerEngine, EngineApiError, EngineConnectionError
from ttmodel.errors import NotInstalledError, RemoteNotFoundError, RemoteUnavailableError, suppress_and_log
from ttmodel.manifest.file import File
from ttmodel.manifest.image_name import ImageName, parse_image_name
from ttmodel.manifest.reference import REGISTRY_SCHEME, Reference
from ttmodel.manifest.version import Image
from ttmodel.runtimes.template import ImageSettings
from ttmodel.transfer.protocols import Source
lazy from ttmodel.events import Reporter
lazy from ttmodel.oci.layout import INDEX_FILE, find_image, read_document
lazy from ttmodel.packages.sources import SourceFactory
lazy from ttmodel.transfer.transfer import Transfer

_IMAGE_ID_PATTERN = re.compile("(sha256:)?[0-9a-f]{12,64}")


@dataclass(frozen=True)
class PinnedImage:
    """An image with a digest, in the forms that a manifest and a version need."""

    manifest_entry: Mapping[str, Any]
    """The manifest's `container.image`."""
    engine_ids: tuple[str, ...]
    settings: ImageSettings = field(default_factory=ImageSettings)
    extension: Mapping[str, Any] | None = None
    """The manifest's `extensions.image`."""
    image: Image | None = None
    """It is None if only the engine has the image."""
    sources: Mapping[File, Source] = frozendict()


class ImagePinner:
    """Resolves the name or id of an image to a digest."""

    def __init__(self, *, reporter: Reporter, engine: ContainerEngine, source_factory: SourceFactory) -> None:
        self._reporter = reporter
        self._engine = engine
        self._source_factory = source_factory

    def pin(self, reference: str, digest: str | None = None) -> PinnedImage:
        """Return the image that `reference` names. With `digest`, it is that image, whatever the tag names now."""
        if _IMAGE_ID_PATTERN.fullmatch(reference):
            details = _inspect_if_available(self._engine, reference)
            if not details:
                raise NotInstalledError(
                    f"The engine has no image with the id {reference}", "`docker images` lists its images."
                )
            return _pin_engine_image(details, None, None)

        name = parse_image_name(reference)
        engine_names = [reference.removeprefix(REGISTRY_SCHEME)]
        if digest:
            reference = f"{name.familiar_name}@{digest}"
            engine_names = [digest, reference]
        for engine_name in engine_names:
            details = _inspect_if_available(self._engine, engine_name)
            if details:
                return _pin_engine_image(details, name, digest)
        try:
            return self._pin_registry_image(name, digest or name.digest)
        except (RemoteNotFoundError, RemoteUnavailableError) as error:
            cause = f"The engine does not have the image {reference}, and its registry does not give it"
            raise type(error)(cause, error.fix, [error.cause]) from error

    def _pin_registry_image(self, name: ImageName, digest: str | None) -> PinnedImage:
        reference = Reference(REGISTRY_SCHEME + name.repository, digest or name.tag)
        source = self._source_factory.create_registry_source(reference)
        documents: dict[File, bytes] = {}

        def read_blob(blob: File) -> bytes:
            if blob not in documents:
                documents[blob] = Transfer(blob, source, self._reporter.emit).read()
            return documents[blob]

        image, _ = find_image(source.read(INDEX_FILE), read_blob, platform.machine(), None)
        size = sum(blob.size for blob in image.blobs)
        return PinnedImage(
            manifest_entry=_create_registry_entry(name, digest or image.manifest.digest),
            engine_ids=image.ids,
            settings=_parse_image_settings(read_document(image.config, read_blob).get("config") or {}),
            extension={"config_digest": image.config.digest, "manifest_digest": image.manifest.digest, "size": size},
            image=image,
            sources=dict.fromkeys(image.blobs, source),
        )


def find_engine_image_id(engine: ContainerEngine, reference: str) -> str | None:
    """Return the id of the image `reference` in `engine`, or None if it has none or is unavailable."""
    details = _inspect_if_available(engine, reference.removeprefix(REGISTRY_SCHEME))
    return str(details["Id"]) if details else None


def _inspect_if_available(engine: ContainerEngine, reference: str) -> dict[str, Any] | None:
    with suppress_and_log(EngineConnectionError, EngineApiError):
        return images.inspect_image(engine, reference)
    return None


def _pin_engine_image(details: Mapping[str, Any], name: ImageName | None, digest: str | None) -> PinnedImage:
    """An image that was pulled keeps its registry and its digest in it, so that other machines can pull it too."""
    image_id = "sha256:" + details["Id"].removeprefix("sha256:")
    manifest_entry = {"registry": "hf", "tag": "local", "digest": digest or image_id}
    for repo_digest in details.get("RepoDigests") or ():
        repository, _, registry_digest = repo_digest.partition("@")
        if name and repository in (name.repository, name.familiar_name) and digest in (None, registry_digest):
            manifest_entry = _create_registry_entry(name, registry_digest)
    engine_ids = tuple(dict.fromkeys((image_id, manifest_entry["digest"])))
    return PinnedImage(manifest_entry, engine_ids, _parse_image_settings(details.get("Config") or {}))


def _create_registry_entry(name: ImageName, digest: str) -> dict[str, str]:
    registry, _, repository = name.repository.rpartition("/")
    return {"registry": registry, "repository": repository, "tag": f"{repository}:{name.tag}", "digest": digest}


def _parse_image_settings(config: Mapping[str, Any]) -> ImageSettings:
    entrypoint = config.get("Entrypoint") or ()
    if isinstance(entrypoint, str):
        entrypoint = (entrypoint,)
    env = {}
    for assignment in config.get("Env") or ():
        name, _, value = str(assignment).partition("=")
        env[name] = value
    return ImageSettings(entrypoint=tuple(map(str, entrypoint)), env=env, workdir=str(config.get("WorkingDir") or ""))

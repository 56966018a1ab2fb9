"""Finds, loads, tags, measures and removes images in the engine."""

import json
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import closing, contextmanager
from functools import cached_property
from pathlib import Path
from typing import IO, Any, cast

from ttmodel.engine import containers, layers
from ttmodel.engine.client import ContainerEngine, EngineApiError, EngineNotFoundError, classify_engine_error
from ttmodel.errors import suppress_and_log
from ttmodel.manifest.file import File
from ttmodel.manifest.version import Image
from ttmodel.oci.archive import create_load_archive


def inspect_image(engine: ContainerEngine, reference: str) -> dict[str, Any] | None:
    """Return the engine's description of an image, or None if it has none."""
    with suppress_and_log(EngineNotFoundError), engine.translate_errors("look up an image"):
        return dict(engine.api.inspect_image(reference))
    return None


def get_image_config(engine: ContainerEngine, reference: str) -> dict[str, Any]:
    """Return the image's `Env`, `Cmd` and other settings. They are empty if the engine lacks the image."""
    return dict((inspect_image(engine, reference) or {}).get("Config") or {})


def find_image_id(engine: ContainerEngine, tag: str, ids: Collection[str]) -> str | None:
    """Return the id of the image that has this tag, provided that it is one of `ids` or that `ids` is empty.

    Tagging is the last step of a load, so the tag also proves that the load finished.
    """
    details = inspect_image(engine, tag)
    if not details:
        return None
    digests = {details["Id"], *(digest.partition("@")[2] for digest in details.get("RepoDigests") or ())}
    if ids and digests.isdisjoint(ids):
        return None
    return str(details["Id"])


def count_known_layers(engine: ContainerEngine, image: Image) -> int:
    """Return how many bottom layers the engine has. It cannot reuse a layer that has a different parent."""
    return layers.count_shared_layers(engine, image.diff_ids)


def load_image(
    engine: ContainerEngine,
    image: Image,
    locate: Callable[[File], Path],
    tag: str,
    known_layer_count: int | None = None,
) -> str:
    """Send the layers that the engine lacks, verify the resulting image, tag it, and return its id.

    `known_layer_count` is the number of bottom layers that the engine has. Without it, every image is inspected.
    """
    image_id = None
    if not known_layer_count:
        known_layer_count = count_known_layers(engine, image)
    if known_layer_count:
        with suppress_and_log(EngineApiError):
            image_id = _send_archive(engine, image, create_load_archive(image, locate, known_layer_count))
    # The containerd store may have an omitted layer only with a different compression. In that case it can
    # run the image, but it cannot list or export it.
    if not image_id or (engine.info.containerd_store and image_id not in layers.list_image_ids(engine)):
        try:
            image_id = _send_archive(engine, image, create_load_archive(image, locate))
        except EngineApiError:
            # The containerd store keeps an image that it could not unpack.
            untagged_id = _find_untagged_id(engine, image.ids)
            if untagged_id:
                with suppress_and_log(EngineApiError), engine.translate_errors():
                    engine.api.remove_image(untagged_id)
            raise
    set_tag(engine, image_id, tag)
    return image_id


@contextmanager
def export_image(engine: ContainerEngine, image_id: str) -> Iterator[IO[bytes]]:
    """Yield the image as a tar stream."""
    with (
        engine.translate_errors("export the image"),
        closing(engine.api.get(engine.get_url(f"images/{image_id}/get"), stream=True)) as response,
    ):
        if not response.ok:
            raise classify_engine_error(
                "export the image", _find_error_message(response.text) or response.text.strip(), response.status_code
            )
        yield cast(IO[bytes], response.raw)


def set_tag(engine: ContainerEngine, image_id: str, tag: str) -> None:
    """Point `tag` at the image, even if another image has it."""
    repository, _, version = tag.rpartition(":")
    with engine.translate_errors("tag the image"):
        engine.api.tag(image_id, repository, version, force=True)


def remove_image(engine: ContainerEngine, tag: str, ids: Collection[str] = ()) -> int | None:
    """Remove the tag, or the untagged image that an interrupted load left behind.

    Return an estimate of the freed bytes, or None if a container of any user, running or not, uses the image.
    """
    located = _locate_image(engine, tag, ids)
    if not located:
        return 0
    reference, details = located
    # The engine itself would remove a tag from an image in use, provided that the image has another.
    if containers.is_image_in_use(engine, details["Id"]):
        return None
    try:
        return layers.remove_reference(engine, reference, details)
    except EngineNotFoundError:
        return 0
    except EngineApiError:
        return None


class ImageRemovalEstimator:
    """Estimates what each of a series of calls to `remove_image` would return, and removes nothing."""

    def __init__(self, engine: ContainerEngine) -> None:
        self._engine = engine
        self._removed_references: set[str] = set()
        self._removed_tag_counts: Counter[str] = Counter()

    def remove(self, tag: str, ids: Collection[str] = ()) -> int | None:
        """Return the bytes that the removal would free after the previous ones, or None if the image is in use."""
        located = _locate_image(self._engine, tag, ids)
        if not located:
            return 0
        reference, details = located
        image_id = details["Id"]
        if reference in self._removed_references:
            return 0
        if containers.is_image_in_use(self._engine, image_id):
            return None
        self._removed_references.add(reference)
        self._removed_tag_counts[image_id] += 1
        if self._removed_tag_counts[image_id] < len(details.get("RepoTags") or ()):
            return 0
        self._remaining_ids.discard(image_id)
        return layers.estimate_unique_size(self._engine, details, self._remaining_ids)

    @cached_property
    def _remaining_ids(self) -> set[str]:
        return set(layers.list_image_ids(self._engine))


def measure_images(
    engine: ContainerEngine, references: Sequence[tuple[str, tuple[str, ...]]], full_count: int
) -> list[int]:
    """Estimate, for each tag with its ids, the bytes of the layers that no previous image in `references` has.

    After the first `full_count`, the layers of images outside `references` are excluded too, as no removal frees them.
    """
    engine_ids = set(layers.list_image_ids(engine))
    details_by_reference = {}
    for tag, ids in set(references):
        located = _locate_image(engine, tag, ids)
        if located:
            details_by_reference[tag, ids] = located[1]
    unrelated_ids = engine_ids - {details["Id"] for details in details_by_reference.values()}
    counted_ids: set[str] = set()
    sizes = []
    for index, reference in enumerate(references):
        if index == full_count:
            counted_ids |= unrelated_ids
        details = details_by_reference.get(reference)
        if details and details["Id"] not in counted_ids:
            sizes.append(layers.estimate_unique_size(engine, details, counted_ids))
            counted_ids.add(details["Id"])
        else:
            sizes.append(0)
    return sizes


def untag_image(engine: ContainerEngine, tag: str) -> None:
    """Remove a temporary tag, and the image too unless it has another tag."""
    with suppress_and_log(EngineNotFoundError), engine.translate_errors("remove an image"):
        engine.api.remove_image(tag)


def _locate_image(engine: ContainerEngine, tag: str, ids: Collection[str]) -> tuple[str, dict[str, Any]] | None:
    """Return the reference by which the image can be removed, and its description."""
    reference = tag if find_image_id(engine, tag, ids) else _find_untagged_id(engine, ids)
    if not reference:
        return None
    details = inspect_image(engine, reference)
    return (reference, details) if details else None


def _find_untagged_id(engine: ContainerEngine, ids: Collection[str]) -> str | None:
    for image_id in ids:
        details = inspect_image(engine, image_id)
        if details and not details.get("RepoTags"):
            return image_id
    return None


def _send_archive(engine: ContainerEngine, image: Image, archive: Iterator[bytes]) -> str:
    with engine.translate_errors("load the image"):
        # The engine sends nothing while it unpacks a large image, so this request has no timeout.
        headers = {"Content-Type": "application/x-tar"}
        response = engine.api.post(engine.get_url("images/load"), data=archive, params={"quiet": "1"}, headers=headers)
    failure = _find_error_message(response.text)
    if not failure and not response.ok:
        failure = response.text.strip()
    if failure:
        raise classify_engine_error("load the image", failure)
    for candidate in image.ids:
        loaded = inspect_image(engine, candidate)
        if loaded and tuple(loaded["RootFS"].get("Layers") or ()) == image.diff_ids:
            return str(loaded["Id"])
    raise classify_engine_error("load the image", "it reported success, but has no image with the package's digest")


def _find_error_message(body: str) -> str | None:
    """Return the error in a response, which may have status 200. The containerd store puts it in a progress line."""
    for line in body.splitlines():
        with suppress_and_log(ValueError, AttributeError):
            message = json.loads(line)
            error = message.get("error") or message.get("message")
            if error:
                return str(error)
            if message.get("stream", "").startswith("Error unpacking image"):
                return str(message["stream"]).strip()
    return None

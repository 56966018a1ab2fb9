"""Finds the layers that the engine's images share, and estimates the bytes that only one image uses.

The estimate comes from the image's history, because Docker 20.10 and Podman report a shared size only in `/system/df`,
which also measures every container and volume.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate
from typing import Any

from ttmodel.engine.client import ContainerEngine, EngineApiError, EngineNotFoundError
from ttmodel.errors import suppress_and_log
from ttmodel.manifest.file import compute_digest

type HistoryStep = Mapping[str, Any]
_METADATA_COMMAND = re.compile(
    r"#\(nop\)(?!\s*(ADD|COPY) )"
    r"|^(ARG|CMD|ENTRYPOINT|ENV|EXPOSE|HEALTHCHECK|LABEL|MAINTAINER|ONBUILD|SHELL|STOPSIGNAL|USER|VOLUME) "
)
"""The command of a build step that creates no layer."""


def list_image_ids(engine: ContainerEngine) -> list[str]:
    """Return the ids of all images in the engine."""
    with engine.translate_errors("list its images"):
        return [summary["Id"] for summary in engine.api.images()]


def count_shared_layers(engine: ContainerEngine, layers: Sequence[str], image_ids: Iterable[str] | None = None) -> int:
    """Return how many bottom `layers` one of `image_ids` has too. The default is every image in the engine."""
    if image_ids is None:
        image_ids = list_image_ids(engine)
    return max((_count_common_prefix(layers, _fetch_layers(engine, image_id)) for image_id in image_ids), default=0)


def estimate_unique_size(engine: ContainerEngine, image: Mapping[str, Any], other_ids: Iterable[str]) -> int:
    """Estimate the size of the inspected `image` without the layers that it shares with the images `other_ids`."""
    shared_count = count_shared_layers(engine, _get_layers(image), other_ids)
    if not shared_count:
        return int(image["Size"])
    layer_count = len(_get_layers(image))
    return sum_top_layer_sizes(_fetch_history(engine, image["Id"]), layer_count, layer_count - shared_count)


def remove_reference(engine: ContainerEngine, reference: str, image: Mapping[str, Any]) -> int:
    """Remove a reference to the inspected `image`, and return an estimate of the freed bytes."""
    layers = _get_layers(image)
    history = _fetch_history(engine, reference)
    with engine.translate_errors("remove an image"):
        response: Any = engine.api.remove_image(reference)
    deleted_ids = {entry["Deleted"] for entry in response or () if entry.get("Deleted")}
    if not deleted_ids:
        return 0
    if engine.info.name == "docker" and not engine.info.containerd_store:
        # This store names the deleted layers, so no other image has to be inspected.
        deleted_count = len(deleted_ids.intersection(_compute_chain_ids(layers)))
    else:
        deleted_count = len(layers) - count_shared_layers(engine, layers)
    if deleted_count == len(layers):
        return int(image["Size"])
    return sum_top_layer_sizes(history, len(layers), deleted_count)


def sum_top_layer_sizes(history: Sequence[HistoryStep], layer_count: int, top_count: int) -> int:
    """Return the size of the top `top_count` of an image's `layer_count` layers. `history` starts at the top.

    A step of size 0 created either no layer or one without file contents, and only its command tells which.
    If the commands do not account for `layer_count` layers, the result is a lower bound.
    """
    sizes = [step["Size"] for step in history if step["Size"] or not _METADATA_COMMAND.search(step["CreatedBy"] or "")]
    if len(sizes) != layer_count:
        sizes = [size for size in sizes if size]
        empty_count = layer_count - len(sizes)
        top_count = max(0, top_count - empty_count)
    return sum(sizes[:top_count])


def _fetch_history(engine: ContainerEngine, reference: str) -> list[HistoryStep]:
    """Return the history, or an empty list if the engine fails, as Podman does for a history without dates."""
    with suppress_and_log(EngineApiError), engine.translate_errors():
        return list(engine.api.history(reference) or ())
    return []


def _fetch_layers(engine: ContainerEngine, image_id: str) -> Sequence[str]:
    if image_id not in engine.layers_by_image:
        with suppress_and_log(EngineNotFoundError), engine.translate_errors("look up an image"):
            engine.layers_by_image[image_id] = _get_layers(engine.api.inspect_image(image_id))
    return engine.layers_by_image.get(image_id, ())


def _get_layers(image: Mapping[str, Any]) -> Sequence[str]:
    return image["RootFS"].get("Layers") or ()


def _compute_chain_ids(layers: Sequence[str]) -> list[str]:
    """Return the ids by which an engine identifies each layer together with all its parents."""
    return list(accumulate(layers, lambda parent_id, layer: compute_digest(f"{parent_id} {layer}".encode())))


def _count_common_prefix(layers: Sequence[str], other_layers: Sequence[str]) -> int:
    count = 0
    for layer, other_layer in zip(layers, other_layers, strict=False):
        if layer != other_layer:
            break
        count += 1
    return count

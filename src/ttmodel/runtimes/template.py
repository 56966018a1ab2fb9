"""What a runtime contributes to a plain model's manifest."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class ImageSettings:
    """The entrypoint, environment and working directory from an image's config."""

    entrypoint: tuple[str, ...] = ()
    env: Mapping[str, str] = frozendict()
    workdir: str = ""


@dataclass(frozen=True)
class Template:
    """The parts of a manifest that do not depend on the weights' files or the image's digest."""

    arch: str
    container: Mapping[str, Any]
    """The manifest's `container` without `image` and `built`."""
    extensions: Mapping[str, Any] = frozendict()
    """Its `extensions` without `image` and `plain`. `version` may be left out if it is 1."""

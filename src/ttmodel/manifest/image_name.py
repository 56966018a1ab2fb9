"""An image as Docker's commands name it: `[HOST/]REPO[:TAG][@DIGEST]`."""

import re
from dataclasses import dataclass

from ttmodel.errors import UsageError
from ttmodel.manifest.reference import REGISTRY_SCHEME, parse_reference

DOCKER_HUB = "docker.io"


@dataclass(frozen=True)
class ImageName:
    """A fully qualified image name."""

    repository: str
    """`HOST/PATH`."""
    tag: str
    digest: str | None

    @property
    def familiar_name(self) -> str:
        """The repository as Docker prints it."""
        return self.repository.removeprefix(f"{DOCKER_HUB}/library/").removeprefix(f"{DOCKER_HUB}/")


def parse_image_name(text: str) -> ImageName:
    """Parse `text` with Docker's defaults for the registry, the namespace and the tag. Raises `UsageError`."""
    name, _, digest = text.removeprefix(REGISTRY_SCHEME).partition("@")
    first_component, slash, _ = name.partition("/")
    if not (slash and re.search(r"[.:]|^localhost$", first_component)):
        name = f"{DOCKER_HUB}/{name}"
    if name.startswith(f"{DOCKER_HUB}/") and name.count("/") == 1:
        name = name.replace("/", "/library/")
    try:
        tagged = parse_reference(REGISTRY_SCHEME + name)
        pinned = parse_reference(f"{tagged.name}@{digest}") if digest else None
    except UsageError:
        fix = "Write it as `docker run` takes it, such as vllm/vllm-openai:TAG, with the repository in lower case."
        raise UsageError(f"`{text}` is not the name of an image", fix) from None
    return ImageName(tagged.repository, tagged.revision or "latest", pinned.revision if pinned else None)

"""The card's section on what an image was built from. It never shows a local path or a private commit."""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from ttmodel.cards.markdown import format_code, render_table
from ttmodel.manifest.model import Manifest, WeightsRef
from ttmodel.utils.formatting import shorten_digest
from ttmodel.validation.json_parser import get_nested_text, get_nested_value

# A git remote in the form of https, ssh or scp. The groups do not capture its credentials.
_REMOTE_PATTERN = re.compile(
    r"(?:(?:https?|ssh|git)://(?:[^/]*@)?|[\w.-]+@)([\w-]+(?:\.[\w-]+)+)[:/]([\w./-]+?)(?:\.git)?/?"
)
_GIT_HOSTS = ("github.com", "gitlab.com", "codeberg.org", "huggingface.co")
_IMAGE_HOSTS = ("docker.io", "ghcr.io", "quay.io", "nvcr.io")


def format_hub_link(weights: WeightsRef) -> str:
    """Return a Markdown link to the Hub page of `weights`."""
    prefix = "" if weights.repo_type == "model" else f"{weights.repo_type}s/"
    return f"[`{weights.repo_id}`](https://huggingface.co/{prefix}{weights.repo_id})"


def render_provenance(manifest: Manifest) -> Iterable[str]:
    """Yield the blocks of the provenance section."""
    built = manifest.document["container"].get("built", {})
    rows = []
    for ref in manifest.all_weights:
        revision = f" at {format_code(ref.revision)}" if ref.revision else ", not pinned"
        rows.append(("Weights", format_hub_link(ref) + revision))
    rows += _iter_build_inputs(built, manifest.runtime)
    code_digest = get_nested_text(built, "code_sha256")
    if code_digest:
        rows.append(("`code/` digest", f"{format_code(code_digest[:16])} (sha256, first 16 hex digits)"))
        yield "The `code/` that was staged with this package is byte-identical to the model code in the image."
    rows.append(("Image", format_code(manifest.image.digest or "")))
    if manifest.extensions.plain:
        rows.append(("Prebuilt image", format_code(_filter_public_image(manifest.extensions.plain.image or ""))))
    else:
        created_at = get_nested_text(built, "created_at") or manifest.document["producer"]["created_at"]
        rows.append(("Built", format_code(created_at)))
    yield render_table(("Component", "Built from"), [(component, source) for component, source in rows if source])


def _iter_build_inputs(built: Mapping[str, Any], runtime: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """Yield each component with a description of its source, which is empty if the manifest does not record it."""
    yield "Base image", _describe_image(built.get("base_image"))
    dockerfile_images = get_nested_value(built, "dockerfile", "images")
    if isinstance(dockerfile_images, list):
        for image in dockerfile_images:
            yield "Base image", _describe_image(image)
    yield "Builder image", _describe_image(built.get("builder_image"))
    yield "tt-metal", _describe_source(built.get("tt_metal"))
    yield "vLLM", _describe_source(built.get("vllm")) or _describe_source(runtime.get("vllm"))
    yield "vllm-tt-plugin", _describe_source(built.get("plugin")) or _describe_source(runtime.get("plugin"))
    if isinstance(built.get("extra_code"), list):
        for source in built["extra_code"]:
            yield "Additional code", _describe_source(source)


def _describe_image(image: Any) -> str:
    name = format_code(get_nested_text(image, "name"))
    digest = get_nested_text(image, "digest")
    if name and get_nested_text(image, "stand_in"):
        return f"a local substitute for {name}"
    return f"{name} at {format_code(shorten_digest(digest))}" if name and digest else name


def _filter_public_image(reference: str) -> str:
    """Return `reference` if it is in a public registry. A local or private name is of no use to a reader."""
    return reference if reference.partition("/")[0] in _IMAGE_HOSTS else ""


def _describe_source(source: Any) -> str:
    wheel = get_nested_text(source, "wheel")
    if wheel:
        name = re.split(r"[/\\]", get_nested_text(source, "wheel_name") or wheel)[-1]
        return f"{format_code(name)}, a wheel that the author supplied"
    version = get_nested_text(source, "version")
    if version:
        return f"release {format_code(version)}"
    if not (isinstance(source, dict) and source.keys() & {"sha", "path", "mode"}):
        return ""
    dirty = ", with uncommitted changes" if source.get("dirty") is True else ""
    return (_format_public_commit(source) or "a checkout whose commit is not known to be public") + dirty


def _format_public_commit(source: dict[str, Any]) -> str:
    """Return the commit of `source` as Markdown, or an empty string unless it is known to be public.

    tt-model-manager records `pushed` only for tt-metal. Other sources count as public if they name a remote.
    """
    sha = get_nested_text(source, "sha")
    remote = _REMOTE_PATTERN.fullmatch(get_nested_text(source, "repo") or get_nested_text(source, "remote"))
    is_pushed = source.get("pushed")
    if not isinstance(is_pushed, bool):
        is_pushed = source.get("mode") != "local"
    if not (remote and is_pushed and re.fullmatch("[0-9a-f]{7,64}", sha)):
        return ""
    host, path = remote.groups()
    if host not in _GIT_HOSTS:
        return f"`{sha}`"
    return f"[`{path}@{shorten_digest(sha)}`](https://{host}/{path}/commit/{sha})"

"""The paths of the weights inside a server's container."""

import re

from ttmodel.errors import Error, suppress_and_log
from ttmodel.manifest.gguf import GgufFiles, select_gguf_files
from ttmodel.manifest.kinds import KINDS
from ttmodel.manifest.model import Manifest, WeightsRef
from ttmodel.manifest.pins import PinnedWeights

HF_HOME = "/hf"
_ESCAPED_GLOB_PATTERN = re.compile(r"\[([*?\[])\]")


def get_snapshot_directory(pin: PinnedWeights) -> str:
    """Return the container path of `pin`. The commit is unknown only in a launch that is printed or compared."""
    return f"{HF_HOME}/hub/{pin.cache_directory_name}/snapshots/{pin.commit or 'COMMIT'}"


def get_weights_alias(manifest: Manifest) -> str | None:
    """Return the id by which the server looks up its weights, or None if a repository of `manifest` has that id."""
    if not manifest.prebuilt:
        return None
    alias = manifest.prebuilt.catalogue_id
    repo_ids = [ref.repo_id for ref in (*manifest.all_weights, *manifest.inferred_weights)]
    return None if alias in repo_ids else alias


def uses_gguf_from_weights(manifest: Manifest) -> bool:
    """Return whether the server loads a GGUF model from the weights, rather than from its image."""
    return KINDS[manifest.kind].loads_gguf and not manifest.runtime.get("model")


def get_gguf_files(manifest: Manifest, pin: PinnedWeights) -> GgufFiles:
    """Return the GGUF files in `pin` that the server loads.

    Raises `Error` if `pin` has no file list, unless `allow_patterns` contains only literal file names.
    """
    assert manifest.weights
    paths = _get_literal_paths(manifest.weights) if pin.files is None else [file.path for file in pin.files]
    if paths is None:
        raise Error(
            f"The files of {pin.repo_id} have not been listed, so its GGUF is not known",
            "Run `tt-model pull --with-weights` for this package while the Hub can be reached.",
        )
    return select_gguf_files(pin.repo_id, filter(manifest.weights.includes_path, paths))


def find_gguf_files(manifest: Manifest, pin: PinnedWeights) -> GgufFiles | None:
    """Return the GGUF files in `pin` that the server loads, or None if it loads none or they cannot be determined."""
    if uses_gguf_from_weights(manifest):
        with suppress_and_log(Error):
            return get_gguf_files(manifest, pin)
    return None


def _get_literal_paths(weights: WeightsRef) -> list[str] | None:
    """Return the paths in `allow_patterns`, or None if a pattern can match more than one file."""
    patterns = weights.allow_patterns
    if patterns is None or any(re.search(r"[*?\[]|/$", _ESCAPED_GLOB_PATTERN.sub("", pattern)) for pattern in patterns):
        return None
    return [_ESCAPED_GLOB_PATTERN.sub(r"\1", pattern) for pattern in patterns]

"""Pins a recipe's weights to commits, and checks its patterns against the files of those commits."""

from collections.abc import Collection
from dataclasses import replace

from ttmodel.builder.compose import WeightsPins
from ttmodel.errors import InvalidFileError, format_suggestions
from ttmodel.events import Reporter
from ttmodel.launch.model_files import uses_gguf_from_weights
from ttmodel.manifest.gguf import select_gguf_files
from ttmodel.manifest.model import Manifest, WeightsRef, is_commit
from ttmodel.remotes.access import RemoteAccess


def pin_recipe_weights(
    manifest: Manifest, staged_manifest: Manifest | None, remotes: RemoteAccess, reporter: Reporter
) -> WeightsPins:
    """Return the commits and the total size of the weights in a recipe's `manifest`.

    No request is sent if `staged_manifest` has the same commits with the same patterns.
    """
    if staged_manifest and _has_same_pinned_weights(manifest, staged_manifest):
        staged_size = staged_manifest.document["container"].get("built", {}).get("weights_size")
        return WeightsPins({ref.repo_id: str(ref.revision) for ref in manifest.all_weights}, staged_size)
    commits = {}
    total_size = 0
    for ref in manifest.all_weights:
        commit = remotes.hub.resolve(ref.repo_id, ref.revision)
        commits[ref.repo_id] = commit.commit
        sizes = {file.path: file.size for file in remotes.hub.iter_files(commit)}
        is_main_weights = ref is manifest.weights
        _check_patterns(ref, "weights" if is_main_weights else "auxiliary_weights", sizes, reporter)
        included_paths = list(filter(ref.includes_path, sizes))
        total_size += sum(sizes[path] for path in included_paths)
        if is_main_weights and uses_gguf_from_weights(manifest):
            select_gguf_files(commit.repo_id, included_paths)  # This raises unless they are exactly one model.
    return WeightsPins(commits, total_size)


def _has_same_pinned_weights(manifest: Manifest, staged_manifest: Manifest) -> bool:
    return (
        manifest.all_weights == staged_manifest.all_weights
        and uses_gguf_from_weights(manifest) == uses_gguf_from_weights(staged_manifest)
        and all(is_commit(ref.revision) for ref in manifest.all_weights)
    )


def _check_patterns(ref: WeightsRef, field: str, paths: Collection[str], reporter: Reporter) -> None:
    for pattern in dict.fromkeys(ref.allow_patterns or ()):
        single_pattern_ref = replace(ref, allow_patterns=(pattern,), ignore_patterns=())
        if any(map(single_pattern_ref.includes_path, paths)):
            continue
        cause = f"{field}.allow_patterns: `{pattern}` matches no file in {ref.repo_id}"
        if any(wildcard in pattern for wildcard in "*?["):
            reporter.warn(cause)
        elif any(path.startswith(f"{pattern}/") for path in paths):
            raise InvalidFileError(cause, f"It is a directory, so write `{pattern}/*`.")
        else:
            raise InvalidFileError(cause, f"{format_suggestions(pattern, paths)}Correct it, or remove it.")

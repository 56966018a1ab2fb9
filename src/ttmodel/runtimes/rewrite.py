"""Rewrites the references to weights in a manifest's settings."""

import re
from collections.abc import Callable, Collection, Mapping
from typing import Any

from ttmodel.manifest.model import COMMIT_PATTERN, is_commit
from ttmodel.runtimes.model import PlainModel


def map_strings(value: Any, transform: Callable[[str], str]) -> Any:
    """Return a copy of the JSON `value` with `transform` applied to every string except the keys."""
    if isinstance(value, Mapping):
        return {key: map_strings(item, transform) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [map_strings(item, transform) for item in value]
    return transform(value) if isinstance(value, str) else value


def replace_weights_references(value: Any, repo_id: str, revisions: Collection[str | None], model: PlainModel) -> Any:
    """Return `value` with the id, the cache directory and the `revisions` of `repo_id` replaced by those of `model`.

    An id is not replaced inside a longer id, or inside a path, which may refer to files of the image.
    """
    known_revisions = [revision for revision in revisions if revision]
    any_revision = "|".join([COMMIT_PATTERN, "main", *map(re.escape, known_revisions)])
    commits = "|".join(filter(is_commit, known_revisions)) or "(?!)"
    start = r"(?:(?<![\w./-])|(?<=hf://)|(?<=hf\.co/)|(?<=huggingface\.co/))"
    end = r"(?![\w-]|\.\w)"
    directory = re.escape(_get_cache_directory_name(repo_id))
    pattern = re.compile(
        rf"(?P<directory>{directory}{end}(?P<snapshot>/snapshots/(?:{any_revision}){end})?)"
        rf"|(?P<id>{start}{re.escape(repo_id)}{end}(?P<pin>@(?:{any_revision}){end})?)"
        rf"|(?<![0-9a-f])(?:{commits})(?![0-9a-f])",
        re.IGNORECASE,
    )

    def get_replacement(match: re.Match[str]) -> str:
        if match["snapshot"]:
            return f"{_get_cache_directory_name(model.repo_id)}/snapshots/{model.commit}"
        if match["directory"]:
            return _get_cache_directory_name(model.repo_id)
        if match["pin"]:
            return f"{model.repo_id}@{model.commit}"
        if match["id"]:
            return model.repo_id
        return model.commit

    return map_strings(value, lambda text: pattern.sub(get_replacement, text))


def _get_cache_directory_name(repo_id: str) -> str:
    return "models--" + repo_id.replace("/", "--")

"""Finds the GGUF files that llama.cpp loads among the files of a repository."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath

from ttmodel.errors import UnsupportedModelError
from ttmodel.utils.formatting import format_list

_PART_PATTERN = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf$)")
_MAX_DISPLAYED_MODELS = 12
_DRAFT_KEYWORD = r"(?<![A-Za-z])(?:mtp|dflash|eagle3|dspark)[-_.]"
_DRAFT_PATTERNS = (re.compile(_DRAFT_KEYWORD, re.IGNORECASE), re.compile(_DRAFT_KEYWORD))


@dataclass(frozen=True)
class GgufFiles:
    """The paths of the GGUF files that llama.cpp loads."""

    model: str
    """The only file, or the first part. llama.cpp finds the other parts by their names."""
    projector: str | None = None


def is_draft_head(path: str) -> bool:
    """Return whether llama.cpp treats `path` as a draft head, which only speeds up another model."""
    return bool(_DRAFT_PATTERNS[-1].search(PurePosixPath(path).name))


def exclude_draft_heads(paths: Sequence[str]) -> list[str]:
    """Return the GGUF `paths` that are not named like a draft head, unless that leaves none.

    A whole model may have a keyword in its name, usually in capitals, as in `Model-MTP-Q4_K_M.gguf`.
    """
    for pattern in _DRAFT_PATTERNS:
        model_paths = [path for path in paths if not pattern.search(PurePosixPath(path).name)]
        if model_paths:
            return model_paths
    return list(paths)


def select_gguf_files(repo_id: str, paths: Iterable[str]) -> GgufFiles:
    """Return the model and the projector among `paths`. Raises `Error` unless there is exactly one complete model."""
    files = sorted(path for path in paths if path.lower().endswith(".gguf"))
    projectors = [path for path in files if "mmproj" in PurePosixPath(path).name.lower()]
    model_paths = exclude_draft_heads([path for path in files if path not in projectors])
    models = list(dict.fromkeys(_get_part_path(path, 1) for path in model_paths))
    if not models:
        raise UnsupportedModelError(
            f"llama.cpp needs a GGUF model, but the package takes none from {repo_id}",
            "Check `weights` and its file patterns, or set `runtime.model` to a GGUF in the image.",
        )
    if len(models) > 1:
        names = format_list(models[:_MAX_DISPLAYED_MODELS])
        if len(models) > _MAX_DISPLAYED_MODELS:
            names += " and more"
        raise UnsupportedModelError(
            f"llama.cpp loads one GGUF model, but the package takes {len(models)} from {repo_id}: {names}",
            "Choose one with `weights.allow_patterns`.",
        )
    _check_parts(repo_id, models[0], files)
    # A repository may hold its projector in several precisions. Every backend can load F16.
    projector = min(projectors, key=lambda path: not re.search("(?i)(?<!b)f16", path), default=None)
    return GgufFiles(models[0], projector)


def _check_parts(repo_id: str, first_part: str, paths: Sequence[str]) -> None:
    match = _PART_PATTERN.search(first_part)
    part_count = int(match[2]) if match else 1
    for number in range(1, part_count + 1):
        part = _get_part_path(first_part, number)
        if part not in paths:
            raise UnsupportedModelError(
                f"The GGUF model of {repo_id} has {part_count} parts, but the package does not take {part}",
                "Make `weights.allow_patterns` match every part, and check that the repository has them all.",
            )


def _get_part_path(path: str, number: int) -> str:
    return _PART_PATTERN.sub(rf"-{number:05}-of-\2", path)

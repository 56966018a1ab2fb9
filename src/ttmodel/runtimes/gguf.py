"""Chooses one quantisation among a repository's GGUF files."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from ttmodel.errors import UnsupportedModelError, format_suggestions
from ttmodel.manifest.gguf import exclude_draft_heads, is_draft_head
from ttmodel.manifest.quantisation import UNNAMED_QUANTISATION, parse_quantisation
from ttmodel.utils.formatting import format_list

DEFAULTS = ("Q4_K_M", "Q4_K", "Q8_0")
"""The quantisations that llama.cpp chooses, in the order of preference."""
MIN_DEFAULT_BITS = 4
PROJECTORS = ("F16", "BF16", "Q8_0", "F32")
"""The precisions of a vision model's projector, in the order of preference."""
_PART_PATTERN = re.compile(r"(.*)-([0-9]{5})-of-([0-9]{5})\.gguf", re.IGNORECASE | re.DOTALL)


@dataclass(frozen=True)
class GgufModel:
    """One model, in one file or in several parts."""

    stem: str
    paths: tuple[str, ...]
    part_count: int
    """The number of parts that the file names specify, or 0 for a file that is not split."""

    @property
    def quantisation(self) -> str:
        return parse_quantisation(self.stem)

    @property
    def file_name(self) -> str:
        return f"{self.stem}.gguf"

    @property
    def missing_parts(self) -> list[int]:
        present = {int(part[2]) for part in map(_PART_PATTERN.fullmatch, self.paths) if part}
        return [number for number in range(1, self.part_count + 1) if number not in present]


def is_projector(path: str) -> bool:
    """Return whether `path` is the GGUF projector of a vision model."""
    return path.lower().endswith(".gguf") and "mmproj" in _get_lowercase_name(path)


def list_gguf_models(paths: Iterable[str]) -> list[GgufModel]:
    """List the models among `paths`, without draft heads."""
    return _group_parts(exclude_draft_heads(list(filter(_is_model, paths))))


def _group_parts(paths: Iterable[str]) -> list[GgufModel]:
    """Return the models that `paths` form. A model that exists both whole and in parts is listed once."""
    groups: dict[tuple[str, int], list[str]] = {}
    for path in sorted(paths):
        match = _PART_PATTERN.fullmatch(path)
        stem = match[1] if match else path[: -len(".gguf")]
        part_count = int(match[3]) if match else 0
        groups.setdefault((stem, part_count), []).append(path)
    candidates = [GgufModel(stem, tuple(members), part_count) for (stem, part_count), members in groups.items()]
    models_by_stem: dict[str, GgufModel] = {}
    for candidate in sorted(candidates, key=lambda model: (bool(model.missing_parts), model.part_count)):
        models_by_stem.setdefault(candidate.stem, candidate)
    return [models_by_stem[stem] for stem in sorted(models_by_stem)]


def choose_gguf(repo_id: str, sizes: Mapping[str, int], requested: str | None) -> tuple[str, tuple[str, ...]]:
    """Return the name that chooses the same model again, and the paths of its parts and of its projector.

    `sizes` has the size of each file of the repository, and `requested` is a quantisation or a file's name.
    """
    paths = list(sizes)
    models = list_gguf_models(paths)
    by_size = sorted(models, key=lambda model: (bool(model.missing_parts), sum(sizes[path] for path in model.paths)))
    defaults = _find_defaults(by_size)
    matches = defaults
    if requested:
        matches = _find_by_name(models, requested) or _find_by_file_name(paths, requested)
    if not matches:
        names = sorted({_get_selector(model, models) for model in models})
        problem = f"no quantisation `{requested}`" if requested else "several models, and none is a default"
        spelling_hint = format_suggestions(requested, names) if requested else ""
        example = _get_selector((defaults or by_size)[0], models)
        raise UnsupportedModelError(
            f"{repo_id} has {problem}. It has: {format_list(names)}",
            f"{spelling_hint}Name one of them, as in `{repo_id}:{example}`.",
        )
    chosen = matches[0]
    if len(matches) > 1:
        file_names = sorted(model.file_name for model in matches)
        raise UnsupportedModelError(
            f"{repo_id} has several files for `{requested or chosen.quantisation}`: {format_list(file_names)}",
            f"Name one of them, as in `{repo_id}:{chosen.file_name}`.",
        )
    missing = chosen.missing_parts
    if missing:
        raise UnsupportedModelError(
            f"{repo_id} lacks {len(missing)} of the {chosen.part_count} parts of {chosen.file_name}, "
            f"such as {chosen.stem}-{missing[0]:05}-of-{chosen.part_count:05}.gguf",
            "Choose another quantisation, or ask the owner of the repository to upload the missing parts.",
        )
    return _get_selector(chosen, models), (*chosen.paths, *_choose_projector(paths))


def _find_defaults(by_size: Sequence[GgufModel]) -> list[GgufModel]:
    """Return the models of llama.cpp's default quantisation, or else of the smallest one with `MIN_DEFAULT_BITS`."""
    if len(by_size) == 1:
        return list(by_size)
    precise_enough = (model.quantisation for model in by_size if _get_bit_count(model) >= MIN_DEFAULT_BITS)
    for quantisation in (*DEFAULTS, *precise_enough):
        models = _find_by_name(by_size, quantisation)
        if models:
            return models
    return []


def _get_bit_count(model: GgufModel) -> int:
    """Return the bits for each weight that the model's name states, or 0."""
    number = re.search("[0-9]+", model.quantisation)
    return int(number[0]) if number else 0


def _find_by_file_name(paths: Sequence[str], file_name: str) -> list[GgufModel]:
    """Return the models with exactly `file_name`, including one whose name only resembles that of a draft head."""
    models = _group_parts(path for path in paths if _is_model(path) and not is_draft_head(path))
    return [model for model in models if model.file_name == file_name]


def _get_lowercase_name(path: str) -> str:
    return path.rpartition("/")[2].lower()


def _is_model(path: str) -> bool:
    """Return whether `path` is a GGUF model, as opposed to a projector, an importance matrix or an `mtp-` head."""
    name = _get_lowercase_name(path)
    is_matrix = "imatrix" in name and (name.startswith("imatrix") or parse_quantisation(name) == UNNAMED_QUANTISATION)
    return name.endswith(".gguf") and not (is_projector(path) or is_matrix or name.startswith("mtp-"))


def _find_by_name(models: Sequence[GgufModel], requested: str) -> list[GgufModel]:
    """Return the best matches for `requested`. Unsloth's prefix `UD-` is optional, unless a file matches without it."""
    exact_matches = [model for model in models if model.file_name == requested]
    if exact_matches:
        return exact_matches
    name = requested.upper()
    matches = [
        model for model in models if name in (model.quantisation, model.file_name.upper(), model.paths[0].upper())
    ]
    if matches:
        return matches
    return [
        model
        for model in models
        if model.quantisation == f"UD-{name}" or _get_lowercase_name(model.file_name) == name.lower()
    ]


def _get_selector(model: GgufModel, models: Sequence[GgufModel]) -> str:
    """Return the name that selects `model` among `models`: its quantisation if that is unique, or its file name."""
    is_shared = sum(other.quantisation == model.quantisation for other in models) > 1
    is_unnamed = model.quantisation == UNNAMED_QUANTISATION and len(models) > 1
    return model.file_name if is_shared or is_unnamed or model not in models else model.quantisation


def _choose_projector(paths: Sequence[str]) -> list[str]:
    rank = {name: number for number, name in enumerate(PROJECTORS)}
    projectors = sorted(filter(is_projector, paths))
    return sorted(projectors, key=lambda path: rank.get(parse_quantisation(path), len(rank)))[:1]

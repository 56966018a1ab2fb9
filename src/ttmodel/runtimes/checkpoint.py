"""Finds the files of a model in the layout of transformers: one copy of the weights, and the supporting files."""

import re

from ttmodel.errors import UnsupportedModelError
from ttmodel.runtimes.repo import INVALID_REPO_FIX, Repo
from ttmodel.utils.formatting import format_list

CONFIG = "config.json"
MISTRAL_CONFIG = "params.json"
ADAPTER_CONFIG = "adapter_config.json"
MISTRAL_WEIGHTS = "consolidated"
"""The file stem in Mistral's layout, which its repositories often have in addition to that of transformers."""
_STEMS = {"safetensors": ("model", MISTRAL_WEIGHTS), "bin": ("pytorch_model",)}
_NOT_WEIGHTS_PATTERN = re.compile(r"adapter|.*lora_weights|optimizer|scheduler|training_args|rng_state", re.IGNORECASE)
_SUPPORTING_FILE_PATTERN = re.compile(
    r".*(config|token|vocab|merges|template|processor|tekken|normalizer|modules).*\.(json|txt)"
    r"|.*\.(jinja2?|tiktoken|model(\.v[0-9]\w*)?|spm|bpe|codes|vocab|tokenizer)",
    re.IGNORECASE,
)
_CODE_DATA_PATTERN = re.compile(r".*\.(json|txt|ya?ml)")
_IGNORED_FILE_PATTERN = re.compile(rf"adapter_.*|train.*|.*_results\.json|.*\.index\.json|{re.escape(MISTRAL_CONFIG)}")


def find_weights(repo: Repo, suffix: str, directory: str = "") -> list[str]:
    """Return the paths of the weights with `suffix` in `directory`, and of their index. Subdirectories are copies."""
    names = repo.list_file_names(directory)
    for stem in _STEMS[suffix]:
        index_name = f"{stem}.{suffix}.index.json"
        if index_name in names and _has_format(repo, suffix, directory):
            return [directory + index_name, *_read_indexed_shards(repo, directory, index_name)]
        if f"{stem}.{suffix}" in names:
            return [f"{directory}{stem}.{suffix}"]
        shards = [name for name in names if re.fullmatch(rf"{stem}-[0-9]+-of-[0-9]+\.{suffix}", name)]
        if shards:
            _check_complete(repo, shards)
            return [directory + name for name in shards]
    # vLLM loads every safetensors file, whatever its name. A `.bin` file with another name may be anything.
    if suffix != "safetensors" or ADAPTER_CONFIG in names:
        return []
    return [
        directory + name for name in names if name.endswith(".safetensors") and not _NOT_WEIGHTS_PATTERN.match(name)
    ]


def find_configs(repo: Repo, weights: list[str]) -> list[str]:
    """Return the paths of the files that define the architecture of `weights`."""
    names = [CONFIG]
    if any(path.startswith(MISTRAL_WEIGHTS) for path in weights):
        names.append(MISTRAL_CONFIG)
    return [name for name in names if name in repo.files]


def has_remote_code(repo: Repo) -> bool:
    """Return whether a configuration in `repo` has an `auto_map`, which refers to the repository's Python code."""
    names = (name for name in repo.list_file_names() if re.fullmatch(r"(tokenizer_|\w*processor_)?config\.json", name))
    return any(repo.read_settings(name).get("auto_map") for name in names)


def find_supporting_files(repo: Repo, remote_code: bool) -> list[str]:
    """Return the tokenizer, processor and chat template files and, if `remote_code`, the code and its data files."""
    names = [name for name in repo.list_file_names() if not _IGNORED_FILE_PATTERN.fullmatch(name)]
    paths = [
        name
        for name in names
        if _SUPPORTING_FILE_PATTERN.fullmatch(name) or (remote_code and _CODE_DATA_PATTERN.fullmatch(name))
    ]
    paths += [path for path in repo.files if path.startswith("additional_chat_templates/")]
    paths += [path for path in repo.files if remote_code and path.endswith(".py")]
    for directory in _list_module_directories(repo):
        paths += [
            directory + name for name in repo.list_file_names(directory) if _SUPPORTING_FILE_PATTERN.fullmatch(name)
        ]
        paths += find_weights(repo, "safetensors", directory) or find_weights(repo, "bin", directory)
    return paths


def _has_format(repo: Repo, suffix: str, directory: str) -> bool:
    """Return whether `directory` has files with `suffix`. A format conversion often leaves a stale index."""
    return any(path.startswith(directory) and path.endswith(f".{suffix}") for path in repo.files)


def _read_indexed_shards(repo: Repo, directory: str, index: str) -> list[str]:
    weight_map = repo.read_settings(directory + index).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise UnsupportedModelError(
            f"{directory}{index} of {repo.id} has no `weight_map`, so it names no weights", INVALID_REPO_FIX
        )
    shards = sorted({directory + str(name).removeprefix("./") for name in weight_map.values()})
    missing = [path for path in shards if path not in repo.files]
    if missing:
        more = f" and {len(missing) - 3} more" if len(missing) > 3 else ""
        raise UnsupportedModelError(
            f"{directory}{index} names weights that are missing from {repo.id}: {format_list(missing[:3])}{more}",
            INVALID_REPO_FIX,
        )
    return shards


def _check_complete(repo: Repo, shards: list[str]) -> None:
    totals = {name.rpartition("-of-")[2].partition(".")[0] for name in shards}
    if len(totals) > 1:
        raise UnsupportedModelError(
            f"{repo.id} has several sets of weights, and no index that chooses one", INVALID_REPO_FIX
        )
    total = int(totals.pop())
    if len(shards) < total:
        raise UnsupportedModelError(
            f"{repo.id} has only {len(shards)} of the {total} files of its weights", INVALID_REPO_FIX
        )


def _list_module_directories(repo: Repo) -> list[str]:
    """Return the directories in `modules.json`, where sentence-transformers keeps its pooling and dense layers."""
    modules = repo.read_json("modules.json") if "modules.json" in repo.files else []
    if not isinstance(modules, list):
        return []
    return [f"{module['path']}/" for module in modules if isinstance(module, dict) and module.get("path")]

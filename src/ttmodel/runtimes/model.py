"""Describes a plain model: which of its repository's files are fetched, and what they need to run."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ttmodel.errors import Error, UnsupportedModelError, suppress_and_log
from ttmodel.manifest.file import File
from ttmodel.runtimes import checkpoint
from ttmodel.runtimes.gguf import choose_gguf, list_gguf_models
from ttmodel.runtimes.repo import Repo
from ttmodel.validation.schema import matches_definition

WRITE_RECIPE = "To serve it with a server of your own, start a recipe with `tt-model init`."


@dataclass(frozen=True)
class PlainModel:
    """A model repository without a manifest, at one commit."""

    id: str
    """The id that it is installed under."""
    repo_id: str
    """The repository that has the weights."""
    commit: str
    files: tuple[File, ...]
    """Only the files to fetch."""
    quantisation: str | None
    """Set only for GGUF. Requesting it again selects the same model."""
    remote_code: bool
    config: Mapping[str, Any]
    """The repository's `config.json`, which is empty if there is none."""

    @property
    def is_gguf(self) -> bool:
        return self.quantisation is not None

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files)


def describe_model(
    id: str,
    repo_id: str,
    commit: str,
    files: Sequence[File],
    read: Callable[[str], bytes],
    quantisation: str | None,
) -> PlainModel:
    """Select the files that serving the repository needs. Raises `Error` if it has no model that can be served.

    `files` lists the whole repository, and `read` fetches one of its JSON files.
    """
    repo = Repo(repo_id, {file.path: file for file in files}, read)
    has_gguf = bool(list_gguf_models(repo.files))
    if quantisation and not has_gguf:
        raise UnsupportedModelError(
            f"{repo_id} has no GGUF model, so it has no quantisation `{quantisation}`",
            f"Remove `:{quantisation}`, or name a repository with GGUF files. Their names often end in -GGUF.",
        )

    def make_model(paths: Iterable[str], name: str | None, remote_code: bool, config: Mapping[str, Any]) -> PlainModel:
        selected_files = tuple(repo.files[path] for path in sorted(set(paths)))
        return PlainModel(id, repo_id, commit, selected_files, name, remote_code, config)

    weights = [] if quantisation else checkpoint.find_weights(repo, "safetensors")
    if has_gguf and not (weights and checkpoint.find_configs(repo, weights)):
        name, paths = choose_gguf(repo_id, {file.path: file.size for file in files}, quantisation)
        if checkpoint.ADAPTER_CONFIG in repo.files and any(
            keyword in paths[0].lower() for keyword in ("lora", "adapter")
        ):
            raise _make_adapter_error(repo)
        return make_model(paths, name, False, _read_optional_settings(repo, checkpoint.CONFIG))
    if not weights:
        weights = checkpoint.find_weights(repo, "bin")
    configs = checkpoint.find_configs(repo, weights)
    if not weights or not configs:
        raise _make_unloadable_error(repo, has_weights=bool(weights))
    remote_code = checkpoint.has_remote_code(repo)
    paths = (*weights, *configs, *checkpoint.find_supporting_files(repo, remote_code))
    return make_model(paths, None, remote_code, repo.read_settings(checkpoint.CONFIG))


def _read_optional_settings(repo: Repo, path: str) -> Mapping[str, Any]:
    """Return the JSON object at `path`, or an empty one if it is missing or invalid. No server reads the file."""
    if path in repo.files:
        data = repo.read(path)
        with suppress_and_log(Error):
            return Repo(repo.id, repo.files, lambda _: data).read_settings(path)
    return {}


def _make_adapter_error(repo: Repo) -> Error:
    base = _read_optional_settings(repo, checkpoint.ADAPTER_CONFIG).get("base_model_name_or_path")
    if not isinstance(base, str) or not matches_definition("repo", base):
        base = "its base model"
    return UnsupportedModelError(
        f"{repo.id} is an adapter for {base}, and not a whole model",
        f"Serve {base}, or a repository in which the adapter is merged into it.",
    )


def _make_unloadable_error(repo: Repo, *, has_weights: bool) -> Error:
    if any(name.startswith(("adapter_", "pytorch_lora_")) for name in repo.list_file_names()):
        return _make_adapter_error(repo)
    if "model_index.json" in repo.files:
        return UnsupportedModelError(
            f"{repo.id} is a diffusers pipeline with no config.json, so vLLM cannot load it", WRITE_RECIPE
        )
    if has_weights:
        return UnsupportedModelError(
            f"{repo.id} has no config.json beside its weights, so vLLM cannot load it", WRITE_RECIPE
        )
    return UnsupportedModelError(
        f"{repo.id} has no weights to serve: no safetensors or pytorch_model.bin at its top level, and no GGUF model",
        f"Check the name and the revision. {WRITE_RECIPE}",
    )

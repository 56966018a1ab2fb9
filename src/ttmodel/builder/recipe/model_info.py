"""The metadata of a weights repo: its task, the formats of its files, and its license."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any

from ttmodel.errors import Error, suppress_and_log
from ttmodel.validation.yaml_parser import parse_yaml

WEIGHTS_FORMATS = frozenset(
    {"bin", "ckpt", "engine", "gguf", "h5", "joblib", "keras", "mlmodel", "msgpack", "nemo", "npz", "onnx", "ort"}
    | {"pb", "pdparams", "pkl", "pt", "pte", "pth", "safetensors", "tflite"}
)
"""The extensions of weights files."""
_FRONT_MATTER = re.compile(rb"(?:\xef\xbb\xbf)?\s*---[ \t]*\r?\n(.*?)^---", re.DOTALL | re.MULTILINE)
_VLLM_WEIGHTS = re.compile(r"[^/]+\.safetensors|pytorch_model[^/]*\.bin")
_DIFFUSERS_INDEX = "model_index.json"
_NAME_PATTERN = "[a-z0-9][a-z0-9.+-]{0,99}"


@dataclass(frozen=True)
class ModelInfo:
    """The metadata of a weights repo at one commit.

    The repo's id and commit are valid Hub names, which contain no characters that are special in YAML.
    """

    repo_id: str
    commit: str
    formats: tuple[str, ...] = ()
    supports_vllm: bool = True
    """It is false only if the repo has weights, and vLLM can read none of them."""
    task: str | None = None
    license: Mapping[str, str] | None = None
    """The recipe's `card.license`."""

    @property
    def is_gguf(self) -> bool:
        return "gguf" in self.formats and "safetensors" not in self.formats


def parse_model_info(repo_id: str, commit: str, paths: Collection[str], card: bytes, task: object = None) -> ModelInfo:
    """Return the metadata of a repo with the files `paths`. `card` is untrusted: an invalid field counts as absent."""
    formats = WEIGHTS_FORMATS & {PurePosixPath(path).suffix[1:].lower() for path in paths}
    has_vllm_weights = any(map(_VLLM_WEIGHTS.fullmatch, paths)) and _DIFFUSERS_INDEX not in paths
    fields = _parse_front_matter(card)
    return ModelInfo(
        repo_id,
        commit,
        formats=tuple(sorted(formats)),
        supports_vllm=has_vllm_weights or not formats,
        task=_normalize_name(fields.get("pipeline_tag")) or _normalize_name(task),
        license=_parse_license(fields),
    )


def _parse_front_matter(card: bytes) -> Mapping[str, Any]:
    match = _FRONT_MATTER.match(card)
    if match:
        with suppress_and_log(Error):
            fields = parse_yaml(match[1], "README.md", "").value
            if isinstance(fields, dict):
                return fields
    return {}


def _parse_license(fields: Mapping[str, Any]) -> dict[str, str] | None:
    declared_license = fields.get("license")
    if isinstance(declared_license, list) and len(declared_license) == 1:
        declared_license = declared_license[0]
    identifier = _normalize_name(declared_license)
    if identifier != "other":
        return {"id": identifier} if identifier else None
    name = _normalize_name(fields.get("license_name"))
    if not name:
        return None
    # A relative link would point into the package's repo, which lacks that file.
    link = re.fullmatch(r"https?://[!-~]+", str(fields.get("license_link")))
    if link:
        return {"id": identifier, "name": name, "link": link[0]}
    return {"id": identifier, "name": name}


def _normalize_name(value: object) -> str | None:
    name = "-".join(value.lower().split()) if isinstance(value, str) else ""
    return name if re.fullmatch(_NAME_PATTERN, name) else None

"""The architecture and the sizes that a `config.json` states."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from ttmodel.errors import UnsupportedModelError
from ttmodel.runtimes.model import PlainModel
from ttmodel.validation.schema import format_value

QUANTISATION = "quantization_config.quant_method"
TEXT = "text_config."
MAX_DEPTH = 4
_NAME_KEYS = ("architectures", "model_type", "hidden_act", "tie_word_embeddings", "quant_method", "quant_algo")
_SIZE_KEY_PATTERN = re.compile(
    r"(num|n|d)_\w+|(\w+_)?(sizes?|dims?|rank|heads|layers|experts|channels|width|depth|bits)|max_position_embeddings"
)
_EXCLUDED_KEY_PATTERN = re.compile(
    r"_.*|num_(beam|return|logits|assistant)\w*|\w*(ngram|batch|chunk|\bep|\btp)_size|max_window_layers|n_ctx"
)
_MISMATCH_FIX = "Choose a package that was built for this model's base, or use --image in place of --runtime."


def extract_shape(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return the architecture and sizes in `config`. Nested keys are joined with dots: `text_config.hidden_size`."""
    return dict(sorted(_iter_shape_entries(config, ""), key=lambda entry: entry[0]))


def check_shape(shape: Mapping[str, Any], model: PlainModel, package: str) -> None:
    """Raise `Error` unless `model` matches `shape`, which describes the weights that `package` was built for."""
    model_shape = extract_shape(model.config)
    if not shape or not model_shape:
        undescribed = model.repo_id if shape else f"the weights of {package}"
        raise UnsupportedModelError(
            f"{model.id} cannot be compared with the model of {package}: no config.json describes {undescribed}",
            "Use --image in place of --runtime.",
        )
    # The most informative difference comes first: names before sizes, and explicit values before implied ones.
    common_keys = shape.keys() & model_shape.keys()
    differences = []
    for key in sorted({*shape, *model_shape}, key=lambda key: (key not in _NAME_KEYS, key not in common_keys, key)):
        expected = _get_effective_value(shape, key)
        actual = _get_effective_value(model_shape, key)
        if expected is not None and actual is not None and expected != actual:
            differences.append(
                f"`{key}` is {format_value(actual)}, but the package was built for {format_value(expected)}"
            )
    if differences:
        raise UnsupportedModelError(
            f"{model.id} does not fit {package}: {differences[0]}", _MISMATCH_FIX, differences[1:20]
        )


def get_text_dimension(shape: Mapping[str, Any], *keys: str) -> int | None:
    """Return the value of the first of `keys` that the language model in `shape` defines, or None."""
    values = (_get_effective_value(shape, prefix + key) for prefix in (TEXT, "llm_config.", "") for key in keys)
    return next((value for value in values if _is_count(value)), None)


def _iter_shape_entries(config: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for key, value in config.items():
        items = value if isinstance(value, list) else [value]
        if isinstance(value, Mapping):
            if re.fullmatch(r"(?!generation)\w+_(config|cfg)", key, re.ASCII) and prefix.count(".") < MAX_DEPTH:
                yield from _iter_shape_entries(value, f"{prefix}{key}.")
        elif key in _NAME_KEYS:
            if items and all(isinstance(item, str | bool) for item in items):
                yield prefix + key, value
        elif _is_size_key(key) and items and all(type(item) is int for item in items):
            yield prefix + key, value


def _is_size_key(key: str) -> bool:
    return bool(_SIZE_KEY_PATTERN.fullmatch(key)) and not _EXCLUDED_KEY_PATTERN.fullmatch(key)


def _get_effective_value(shape: Mapping[str, Any], key: str) -> Any:
    """Return the value of `key`, or the value that its absence implies, or None if that is unknown."""
    if key in shape:
        return shape[key]
    name = key.rpartition(".")[2]
    prefix = key.removesuffix(name)
    if key == QUANTISATION:
        return shape.get(TEXT + key, "none")
    # Newer releases of transformers move the sizes of a vision model's language model into `text_config`.
    if prefix == TEXT and name not in _NAME_KEYS and not any(other_key.startswith(TEXT) for other_key in shape):
        return _get_effective_value(shape, name)
    hidden_size = shape.get(f"{prefix}hidden_size")
    head_count = shape.get(f"{prefix}num_attention_heads")
    if name == "head_dim" and hidden_size and head_count and _is_count(hidden_size) and _is_count(head_count):
        return hidden_size // head_count
    return head_count if name == "num_key_value_heads" else None


def _is_count(value: object) -> bool:
    return type(value) is int and value > 0

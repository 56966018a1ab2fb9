"""Converts a SmolLM2 model from safetensors to a GGUF in Q8_0: `convert.py FOLDER FILE`."""

import fcntl
import json
import os
import sys
from pathlib import Path
from typing import Any

import gguf
import numpy as np

ARCHITECTURE = gguf.MODEL_ARCH.LLAMA
Q8_0 = gguf.GGMLQuantizationType.Q8_0


def convert(folder: Path, target: Path) -> None:
    """The target appears whole or not at all. Of several servers that share it, one converts and the others wait."""
    with target.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if target.exists():
            return
        print(f"Converting the weights to {target}. Later starts reuse that file.", flush=True)
        draft = target.with_suffix(".draft")
        try:
            write(folder, draft)
            with draft.open("rb") as file:
                os.fsync(file.fileno())
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)


def write(folder: Path, file: Path) -> None:
    config = json.loads((folder / "config.json").read_bytes())
    writer = gguf.GGUFWriter(file, gguf.MODEL_ARCH_NAMES[ARCHITECTURE])
    add_sizes(writer, config)
    add_tokenizer(writer, folder)
    add_tensors(writer, folder, config)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def add_sizes(writer: gguf.GGUFWriter, config: dict[str, Any]) -> None:
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q8_0)
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    writer.add_vocab_size(config["vocab_size"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    # Transformers 5 saves this one level down.
    writer.add_rope_freq_base((config.get("rope_parameters") or config)["rope_theta"])


def add_tokenizer(writer: gguf.GGUFWriter, folder: Path) -> None:
    tokenizer = json.loads((folder / "tokenizer.json").read_bytes())
    tokens = {number: (text, gguf.TokenType.NORMAL) for text, number in tokenizer["model"]["vocab"].items()}
    for added in tokenizer["added_tokens"]:
        kind = gguf.TokenType.CONTROL if added["special"] else gguf.TokenType.USER_DEFINED
        tokens[added["id"]] = (added["content"], kind)
    texts, kinds = zip(*(tokens[number] for number in range(len(tokens))), strict=True)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(texts)
    writer.add_token_types(kinds)
    # The chat template writes the first token itself.
    writer.add_add_bos_token(False)
    special = gguf.SpecialVocab(folder, load_merges=True)
    special.add_special_token.pop("bos", None)
    special.add_to_gguf(writer, quiet=True)


def add_tensors(writer: gguf.GGUFWriter, folder: Path, config: dict[str, Any]) -> None:
    names = gguf.get_tensor_name_map(ARCHITECTURE, config["num_hidden_layers"])
    head_size = config["hidden_size"] // config["num_attention_heads"]
    files = sorted(folder.glob("*.safetensors"))
    if not files:
        sys.exit(f"error: There is no safetensors file in {folder}")
    for file in files:
        for name, tensor in gguf.SafetensorsLocal(file).tensors.items():
            raw = np.asarray(tensor.mmap_bytes()).reshape(*tensor.shape[:-1], -1)
            values = gguf.dequantize(raw, gguf.GGMLQuantizationType[tensor.dtype])
            if name.endswith(("q_proj.weight", "k_proj.weight")):
                values = interleave_halves(values, head_size)
            their_name = names.get_name(name, try_suffixes=(".weight",))
            if their_name is None:
                sys.exit(f"error: {file} has the tensor {name}, which is not part of a SmolLM2 model")
            if values.ndim == 1:
                writer.add_tensor(their_name, values)
            else:
                writer.add_tensor(their_name, gguf.quantize(values, Q8_0), raw_dtype=Q8_0)


def interleave_halves(projection: np.ndarray, head_size: int) -> np.ndarray:
    """Transformers rotates each row of a head with the one half a head later, and llama.cpp with the next one."""
    rows = np.arange(len(projection)).reshape(-1, 2, head_size // 2)
    return projection[rows.transpose(0, 2, 1).ravel()]


if __name__ == "__main__":
    convert(Path(sys.argv[1]), Path(sys.argv[2]))

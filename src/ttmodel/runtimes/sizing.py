"""Sizes a plain model for a host: the devices that it can use, and its KV cache on a CPU."""

import math
from collections import Counter
from typing import Any

from ttmodel.launch.host_info import HostInfo
from ttmodel.manifest.hardware import BOARDS, VENDORS
from ttmodel.runtimes.model import PlainModel
from ttmodel.runtimes.shape import extract_shape, get_text_dimension

GIB = 1 << 30
AUTO_CONTEXT = -1
"""Makes vLLM use the longest context that fits. Old releases reject it."""
MAX_CPU_CONTEXT = 32768
MIN_CPU_CONTEXT = 2048
DEFAULT_CACHE_GIB = 4
WEIGHTS_SHARE = 0.85
"""The fraction of the devices' memory that the weights may use. The rest is for the KV cache."""
_HEAD_COUNT_KEYS = ("num_attention_heads", "n_head", "num_heads")

# For each Tenstorrent card: (name, hardware, mesh, number of chips).
_P150 = ("p150", "p150", "P150", 1)
_N150 = ("n150", "n150", "N150", 1)
MESHES_OF_CARD = {
    "p100": [("p100", "p100", "P100", 1)],
    "p150": [_P150, *((f"p150x{n}", f"p150x{n}", f"P150x{n}", n) for n in (2, 4, 8))],
    "p300": [_P150, ("p300", "p300", "P300", 2), ("p300x2", "p300x2", "P300x2", 4), ("p300x4", "p300x4", "P150x8", 8)],
    "n150": [_N150, ("n150x4", "n150x4", "N150x4", 4)],
    "n300": [("n300", "n300", "N300", 2), ("n300x2", "n300x2", "N150x4", 4), ("t3k", "n300x4", "T3K", 8)],
    "galaxy-wormhole": [_N150, ("t3k", "n150x8", "T3K", 8), ("galaxy", "n150x32", "TG", 32)],
    "galaxy-blackhole": [_P150, ("p150x8", "p150x8", "P150x8", 8), ("galaxy", "p150x32", "BH-Galaxy", 32)],
}


def make_device_profiles(model: PlainModel, host_info: HostInfo, arch: str) -> dict[str, Any]:
    """Return `serve_profiles`, and as `default_profile` the smallest that fits the weights, or else the largest."""
    if VENDORS[arch] == "tenstorrent":
        profiles = _make_mesh_profiles(host_info, arch)
    else:
        profiles = _make_parallel_profiles(model, host_info, arch)

    def has_enough_memory(chips: int) -> bool:
        memory = host_info.get_memory_bytes(arch, chips)
        return memory is None or model.size <= memory * WEIGHTS_SHARE

    default_chips = next(filter(has_enough_memory, profiles), max(profiles))
    return {"serve_profiles": list(profiles.values()), "default_profile": profiles[default_chips]["name"]}


def compute_cpu_cache_size(model: PlainModel, ram: int | None) -> tuple[int, int | None]:
    """Return the size of vLLM's KV cache in GiB, and a context length that fits it, or None for the model's default."""
    max_gib = max(1, (ram - model.size) // 3 // GIB) if ram else DEFAULT_CACHE_GIB
    shape = extract_shape(model.config)
    layer_count = get_text_dimension(shape, "num_hidden_layers", "n_layer", "num_layers")
    head_count = get_text_dimension(shape, *_HEAD_COUNT_KEYS)
    hidden_size = get_text_dimension(shape, "hidden_size", "n_embd", "d_model")
    max_context = get_text_dimension(shape, "max_position_embeddings", "n_positions")
    if not (layer_count and head_count and hidden_size and max_context):
        return min(max_gib, DEFAULT_CACHE_GIB), AUTO_CONTEXT
    kv_head_count = get_text_dimension(shape, "num_key_value_heads") or head_count
    head_size = get_text_dimension(shape, "head_dim") or hidden_size // head_count
    element_bytes = 4 if "float32" in (model.config.get("dtype"), model.config.get("torch_dtype")) else 2

    def compute_gib(token_count: int) -> int:
        # Each layer stores a key and a value for each token. vLLM rounds up to blocks, and reserves one block.
        byte_count = 2 * layer_count * kv_head_count * head_size * element_bytes * (token_count + 256)
        return max(1, (byte_count + GIB - 1) // GIB)

    context = min(max_context, MAX_CPU_CONTEXT)
    while compute_gib(context) > max_gib and context > MIN_CPU_CONTEXT:
        context = max(context // 2, MIN_CPU_CONTEXT)
    # vLLM's limit may be below the configured one, as it is for embedding models, or above it if RoPE is scaled.
    rope = model.config.get("rope_scaling") or model.config.get("rope_parameters")
    is_scaled = isinstance(rope, dict) and "factor" in rope
    if context < max_context or is_scaled:
        return compute_gib(context), context
    return compute_gib(context), None


def _make_mesh_profiles(host_info: HostInfo, arch: str) -> dict[int, dict[str, Any]]:
    default_card = "p150" if arch == "blackhole" else "n150"
    card_counts: Counter[str] = Counter()
    for node in host_info.get_nodes(arch):
        card = next((name for name in MESHES_OF_CARD if node.card.startswith(name)), default_card)
        card_counts[card] += 1
    most_common_card, _ = card_counts.most_common(1)[0]
    meshes = MESHES_OF_CARD[most_common_card]
    return {
        chips: {"name": name, "hardware": hardware, "mesh_device": mesh}
        for name, hardware, mesh, chips in meshes
        if chips <= host_info.count_chips(arch)
    }


def _make_parallel_profiles(model: PlainModel, host_info: HostInfo, arch: str) -> dict[int, dict[str, Any]]:
    """Return the profiles by chip count, for powers of two and for all the chips.

    llama.cpp distributes whole layers over the GPUs. vLLM splits each layer, so the head counts must be divisible.
    """
    board = next(name for name, (board_arch, _) in BOARDS.items() if board_arch == arch)
    shape = extract_shape(model.config)
    total_chips = host_info.count_chips(arch)
    head_count = get_text_dimension(shape, *_HEAD_COUNT_KEYS)
    kv_head_count = get_text_dimension(shape, "num_key_value_heads") or head_count

    def can_split_heads(chips: int) -> bool:
        if not head_count or not kv_head_count:
            return chips.bit_count() == 1
        return head_count % chips == 0 and math.gcd(kv_head_count, chips) in (kv_head_count, chips)

    profiles: dict[int, dict[str, Any]] = {1: {"name": board, "hardware": board}}
    for chips in range(2, total_chips + 1):
        if chips.bit_count() != 1 and chips != total_chips:
            continue
        profile = {"name": f"{board}x{chips}", "hardware": f"{board}x{chips}"}
        if model.is_gguf:
            profiles[chips] = profile
        elif can_split_heads(chips):
            profiles[chips] = profile | {"args": ["--tensor-parallel-size", str(chips)]}
    return profiles

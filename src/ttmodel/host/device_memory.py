"""The memory of accelerators by their names, because only an opened device would report it."""

import re

GIB = 1 << 30

# The pattern of a name, and the GiB of one chip. The first match counts. A name that is sold with several sizes has
# the largest, so that no model that fits is rejected.
CHIP_MEMORY_GIB = {
    "p100[a-z]?": 28,
    "p150[a-z]?|p300[a-z]?|galaxy-blackhole": 32,
    "n150[a-z]?|n300[a-z]?|galaxy-wormhole": 12,
    "gaudi2[a-z]?": 96,
    "gaudi3[a-z]?": 128,
}
GPU_MEMORY_GIB = {
    "B300|GB300": 288,
    "B200|GB200": 192,
    "GH200": 144,
    "H200": 141,
    "H20|RTX PRO 6000": 96,
    "H100 NVL": 94,
    "H100|H800|A100|A800": 80,
    "L40S?|L20|A40|RTX A6000|RTX 6000 Ada|RTX 8000": 48,
    "V100S?|RTX 5090|RTX 5000 Ada": 32,
    "L4|A10G?|A30|P40|RTX [34]090|RTX A5000|TITAN RTX": 24,
    "RTX A4500|RTX 4000 (SFF )?Ada": 20,
    "T4G?|A2|A16|RTX A4000|RTX [45]080|RTX [45]0[67]0 Ti": 16,
    "RTX [45]070|RTX 30[68]0": 12,
    "RTX 2080": 11,
    "RTX [45]060|RTX 3070": 8,
}


def get_chip_memory(arch: str, card: str) -> int | None:
    """Return the bytes of one chip, or None for an unknown `card`."""
    if arch != "cuda":
        return next((gib * GIB for name, gib in CHIP_MEMORY_GIB.items() if re.fullmatch(name, card or arch)), None)
    # The size in a Grace Hopper's name is that of its processor's memory.
    size_match = re.search(r"\b([0-9]{1,3}) ?GB\b", card)
    if size_match and "GH200" not in card:
        return int(size_match[1]) * GIB
    if "Laptop" in card:
        return None
    return next((gib * GIB for name, gib in GPU_MEMORY_GIB.items() if re.search(rf"\b({name})\b", card)), None)

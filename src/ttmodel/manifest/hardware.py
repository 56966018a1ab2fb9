"""Hardware labels (`p150x4`, `gaudi2x4`, `gpu`, `cpu`) and Tenstorrent mesh names."""

import re
from dataclasses import dataclass

VENDORS = {
    **dict.fromkeys(("blackhole", "wormhole_b0", "grayskull"), "tenstorrent"),
    **dict.fromkeys(("gaudi", "gaudi2", "gaudi3"), "gaudi"),
    "cuda": "nvidia",
    "cpu": "cpu",
}

# board: (architecture, number of chips)
BOARDS = {
    "p100": ("blackhole", 1),
    "p150": ("blackhole", 1),
    "p300": ("blackhole", 2),
    "n150": ("wormhole_b0", 1),
    "n300": ("wormhole_b0", 2),
    "e150": ("grayskull", 1),
    "gaudi2": ("gaudi2", 1),
    "gaudi3": ("gaudi3", 1),
    "gpu": ("cuda", 1),
}
MESHES = {
    **dict.fromkeys(("N150", "P100", "P150"), (1, 1)),
    **dict.fromkeys(("P150x2", "N300", "P300"), (1, 2)),
    **dict.fromkeys(("N150x4", "P150x4", "P300x2"), (1, 4)),
    "QB2": (2, 2),
    **dict.fromkeys(("T3K", "P150x8"), (1, 8)),
    **dict.fromkeys(("TG", "BH-Galaxy"), (4, 8)),
}


@dataclass(frozen=True)
class Hardware:
    """The properties that decide whether a profile fits a host. The name of the board is not one of them."""

    arch: str
    chips: int


def parse_hardware(label: str) -> Hardware | None:
    """Return the hardware that `label` describes, such as `p150x4`, or None if the label is unknown."""
    if label.lower() == "cpu":
        return Hardware("cpu", 0)
    match = re.fullmatch(rf"({'|'.join(BOARDS)})[a-wyz]?(?:x([1-9][0-9]{{0,3}}))?", label.lower())
    if not match:
        return None
    arch, chips = BOARDS[match[1]]
    return Hardware(arch, chips * int(match[2] or 1))


def parse_mesh_shape(mesh_device: str) -> tuple[int, int] | None:
    """Return the rows and columns of a mesh name or of a literal `(ROWS, COLUMNS)`, or None if it is neither."""
    match = re.fullmatch(r"\(\s*([1-9][0-9]{0,3})\s*,\s*([1-9][0-9]{0,3})\s*\)", mesh_device.strip())
    if match:
        return int(match[1]), int(match[2])
    return MESHES.get(mesh_device)

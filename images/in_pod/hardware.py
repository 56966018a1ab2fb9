"""Compares the hardware of a published compile cache with this node's. Every container sees all of its devices."""

from __future__ import annotations

import os
import re
from contextlib import suppress
from pathlib import Path


def find_incompatibility(hardware: dict[str, list[str]]) -> str | None:
    """Return the reason why code that was compiled on `hardware` may not run on this node, or None."""
    root = Path(os.environ.get("TT_MODEL_HOST_ROOT") or "/")
    missing_features = sorted(set(hardware["features"]) - read_cpu_features(root))
    if missing_features:
        return f"it was made on a processor with {', '.join(missing_features[:5])}, which this one lacks"
    for label, required, available in (
        ("device", hardware["devices"], read_device_models(root)),
        ("firmware", hardware["firmware"], read_tenstorrent_attribute(root, "tt_fw_bundle_ver")),
    ):
        if not available.issuperset(required):
            available_text = ", ".join(sorted(available - {""})) or "none"
            return f"it was made with the {label} {', '.join(required)}, and this node shows {available_text}"
    return None


def read_cpu_features(root: Path) -> set[str]:
    match = re.search(r"^(?:flags|Features)\s*:(.*)", read_text(root / "proc/cpuinfo"), re.MULTILINE)
    return set(match[1].split()) if match else set()


def read_device_models(root: Path) -> set[str]:
    models = read_tenstorrent_attribute(root, "tt_card_type")
    for path in root.glob("sys/class/accel/*/device/device_type"):
        models.add(read_text(path).lower())
    for path in root.glob("proc/driver/nvidia/gpus/*/information"):
        models.update(re.findall(r"Model:\s*(.+)", read_text(path)))
    return models


def read_tenstorrent_attribute(root: Path, name: str) -> set[str]:
    return {read_text(device / name) for device in root.glob("sys/class/tenstorrent/*")}


def read_text(path: Path) -> str:
    with suppress(OSError):
        return path.read_text(errors="replace").strip()
    return ""

"""Reads the names that the host's Container Device Interface (CDI) specs give to NVIDIA GPUs."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

lazy import yaml

from ttmodel.errors import suppress_and_log
from ttmodel.launch.host_info import DeviceNode
from ttmodel.launch.vendors import CDI_KIND

SPEC_DIRECTORIES = ("etc/cdi", "run/cdi", "var/run/cdi")
"""A name in a later directory overrides the same name in an earlier one."""
GPU_NODE = re.compile(r"/nvidia([0-9]+)$")
MIG_NAME = re.compile(r"MIG-|(mig)?[0-9]+:[0-9]+$")


def read_cdi_devices(root: Path) -> dict[str, set[int]]:
    """Return the device minors of each CDI device name. An invalid spec is skipped, as the engines skip it."""
    devices = {}
    for directory in SPEC_DIRECTORIES:
        for path in sorted((root / directory).glob("*")):
            if path.suffix in (".json", ".yaml") and path.is_file():
                with suppress_and_log(OSError, ValueError, LookupError, TypeError, AttributeError, yaml.YAMLError):
                    devices.update(_read_spec(path))
    return devices


def find_cdi_names(node: DeviceNode, devices: Mapping[str, set[int]]) -> tuple[str, ...]:
    """Return the names that select exactly this GPU, with the most specific one first.

    The device nodes decide, because a name may be stale. A device without nodes is matched by its UUID or index.
    """
    names = []
    for name, minors in devices.items():
        matches_by_name = not minors and name in (node.selector, str(node.id))
        if matches_by_name or (minors == {node.number} and not MIG_NAME.match(name)):
            names.append(name)
    return tuple(sorted(names, key=lambda name: (name != node.selector, name == "all")))


def _read_spec(path: Path) -> dict[str, set[int]]:
    text = path.read_text()
    spec = json.loads(text) if path.suffix == ".json" else yaml.load(text, yaml.BaseLoader)
    if spec["kind"] != CDI_KIND:
        return {}
    return {str(device["name"]): _get_minors(spec) | _get_minors(device) for device in spec["devices"]}


def _get_minors(section: Mapping[str, Any]) -> set[int]:
    """Return the minors of the GPU nodes in the `containerEdits` of a spec or of one of its devices."""
    edits = section.get("containerEdits") or {}
    paths = (node.get("hostPath") or node["path"] for node in edits.get("deviceNodes") or ())
    return {int(match[1]) for match in map(GPU_NODE.search, paths) if match}

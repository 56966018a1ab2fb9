"""The key that identifies a compile cache."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ttmodel.manifest.pins import PinnedWeights
from ttmodel.manifest.profiles import Profile


@dataclass(frozen=True)
class CacheKey:
    """Everything that compiled kernels and converted tensors depend on."""

    image: str
    weights: tuple[str, ...]
    arch: str
    mesh: str

    @property
    def name(self) -> str:
        return compute_fingerprint([self.image, self.weights, self.arch, self.mesh])

    @classmethod
    def from_json(cls, entry: Mapping[str, Any]) -> CacheKey:
        return cls(entry["image"], tuple(entry["weights"]), entry["arch"], entry["mesh"])


def create_cache_key(image: str, weights: Sequence[PinnedWeights], arch: str, profile: Profile) -> CacheKey:
    """Return the key of the compile cache for `profile`.

    Meshes with the same shape get different keys, because P150x4 and P300x2 are wired differently.
    """
    if profile.mesh_device:
        mesh = profile.mesh_device
    elif profile.chips:
        mesh = "{}x{}".format(*profile.mesh)
    else:
        mesh = "cpu"
    return CacheKey(image, tuple(f"{pin.repo_id}@{pin.commit}" for pin in weights), arch, mesh)


def compute_fingerprint(value: object) -> str:
    """Return 24 hex digits of the SHA-256 of `value` as JSON. Stored names contain them, so they must not change."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:24]

"""The compile caches that are attached to a package. The field names in this module are hashed into signatures."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any

from ttmodel.errors import check_format
from ttmodel.manifest.cache_key import CacheKey
from ttmodel.manifest.file import File, compute_digest
from ttmodel.utils.formatting import format_list
from ttmodel.validation import schema
from ttmodel.validation.json_parser import parse_json

FORMAT = 1
CACHES_PREFIX = "compile-caches/"
CACHES_FILE = f"{CACHES_PREFIX}index.json"
FIX = "Ask the package's author to push it again."


@dataclass(frozen=True)
class HardwareInfo:
    """The hardware properties that compiled code depends on, in addition to its `CacheKey`."""

    features: tuple[str, ...]
    """The processor's instruction sets."""
    devices: tuple[str, ...]
    firmware: tuple[str, ...]

    def find_incompatibility(self, host: HardwareInfo) -> str | None:
        """Return the reason why code that was compiled on this hardware may not run on `host`, or None."""
        missing_features = sorted(set(self.features) - set(host.features))
        if missing_features:
            return f"it was made on a processor with {format_list(missing_features[:5])}, which this one lacks"
        comparisons = (("device", self.devices, host.devices), ("firmware", self.firmware, host.firmware))
        for category, required, available in comparisons:
            if not set(required) <= set(available):
                actual = format_list(available) or "an unknown one"
                return f"it was made with the {category} {format_list(required)}, and this host has {actual}"
        return None

    @classmethod
    def from_json(cls, entry: Mapping[str, Any]) -> HardwareInfo:
        return cls(tuple(entry["features"]), tuple(entry["devices"]), tuple(entry["firmware"]))


@dataclass(frozen=True)
class CacheSegment:
    """A tar file whose members are named as in a cache's directory."""

    digest: str
    size: int
    unpacked_size: int

    def to_file(self, suffix: str) -> File:
        return File(f"{CACHES_PREFIX}{self.digest.partition(':')[2]}{suffix}", self.digest, self.size)


@dataclass(frozen=True)
class PublishedCache:
    """One entry of `CACHES_FILE`."""

    key: CacheKey
    profiles: tuple[str, ...]
    hardware: HardwareInfo
    compiled: CacheSegment
    tensors: CacheSegment | None
    """The converted tensors, if it was pushed with the weights."""

    @property
    def segments(self) -> dict[File, CacheSegment]:
        """The segments in unpacking order. Tensors are not compressed, because they compress poorly."""
        segments = {self.compiled.to_file(".tar.gz"): self.compiled}
        if self.tensors:
            segments[self.tensors.to_file(".tar")] = self.tensors
        return segments

    @property
    def digest(self) -> str:
        """The digest by which a signature lists this cache."""
        return compute_digest(json.dumps(asdict(self), sort_keys=True).encode())

    @property
    def without_tensors(self) -> PublishedCache:
        """This cache without its tensors. A mirror may omit them, so a signature also lists this form."""
        return replace(self, tensors=None)


def serialize_caches(caches: Iterable[PublishedCache]) -> bytes:
    """Return the contents of `CACHES_FILE` for `caches`."""
    document = {"format": FORMAT, "caches": [asdict(cache) for cache in caches]}
    return f"{json.dumps(document, indent=1)}\n".encode()


def parse_caches(data: bytes, source: str) -> list[PublishedCache]:
    """Parse `CACHES_FILE`. Raises an `Error` that names `source` if it is invalid."""
    document = parse_json(data, source, FIX)
    check_format(document, FORMAT, source)
    schema.validate_document(document, "caches", source, FIX)
    return [
        PublishedCache(
            key=CacheKey.from_json(entry["key"]),
            profiles=tuple(entry["profiles"]),
            hardware=HardwareInfo.from_json(entry["hardware"]),
            compiled=_parse_segment(entry["compiled"]),
            tensors=_parse_segment(entry["tensors"]) if entry["tensors"] else None,
        )
        for entry in document["caches"]
    ]


def _parse_segment(entry: Mapping[str, Any]) -> CacheSegment:
    return CacheSegment(entry["digest"], int(entry["size"]), int(entry["unpacked_size"]))

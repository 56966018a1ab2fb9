"""Reads a package that tt-model-manager installed, so that it serves with no download and no recompile."""

from collections import Counter
from pathlib import Path
from typing import Any

from ttmodel.errors import suppress_and_log
from ttmodel.manifest.model import is_commit
from ttmodel.manifest.pins import PinnedWeights
from ttmodel.manifest.reader import parse_manifest
from ttmodel.manifest.version import PackageVersion
from ttmodel.store.layout import StoreLayout
from ttmodel.utils.records import InvalidRecordError, read_json_object


def count_names(layout: StoreLayout, entries: dict[str, Any]) -> Counter[str]:
    """Return how many of the installed packages have each manifest name."""
    return Counter(str(_read_manifest_name(layout, key, entry)) for key, entry in entries.items())


def read_upstream_version(
    layout: StoreLayout, package: str, entry: dict[str, Any], name_counts: Counter[str]
) -> PackageVersion:
    """Return the version that an `entry` of `installed.json` and the copy of its manifest describe."""
    path = _get_manifest_path(layout, package, entry)
    manifest_bytes = path.read_bytes()
    manifest = parse_manifest(manifest_bytes, str(path))
    # That tool names a cache after the package, so if two packages share a name, either may have filled the cache.
    has_unique_name = name_counts[manifest.name] == 1
    is_same_image = entry.get("image_digest") == manifest.image.digest
    loaded_id = entry.get("image_loaded_id") if is_same_image else None
    return PackageVersion(
        id=package,
        revision=entry.get("revision"),
        pin=None,
        manifest_path=None,
        manifest_bytes=manifest_bytes,
        tag=entry.get("image") or manifest.image.tag,
        image=None,
        engine_ids=tuple(filter(None, (manifest.image.digest, loaded_id))),
        weights=tuple(
            PinnedWeights(ref.repo_id, ref.repo_type, ref.revision if is_commit(ref.revision) else None)
            for ref in manifest.all_weights
        ),
        upstream_cache=is_same_image and has_unique_name and (layout.root / manifest.name / "cache").is_dir(),
    )


def _get_manifest_path(layout: StoreLayout, package: str, entry: dict[str, Any]) -> Path:
    """Return the recorded path, or the standard one if that is stale, as it is after a home is moved."""
    recorded_path = entry.get("manifest")
    if isinstance(recorded_path, str) and Path(recorded_path).is_file():
        return Path(recorded_path)
    return layout.get_manifest_copy_path(package)


def _read_manifest_name(layout: StoreLayout, package: str, entry: Any) -> object:
    if isinstance(entry, dict):
        with suppress_and_log(OSError, InvalidRecordError):
            return read_json_object(_get_manifest_path(layout, package, entry)).get("name")
    return None

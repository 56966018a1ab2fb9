"""Records which packages were built on this machine, because a trust policy exempts them."""

from pathlib import Path

from ttmodel.manifest.cache_key import compute_fingerprint
from ttmodel.manifest.measurements import with_measurements
from ttmodel.manifest.model import Manifest
from ttmodel.manifest.version import Image
from ttmodel.store.layout import StoreLayout


def record_build(layout: StoreLayout, manifest: Manifest, image: Image) -> None:
    """Record that `manifest` and `image` were built on this machine."""
    marker_path = _get_marker_path(layout, manifest, image)
    marker_path.parent.mkdir(parents=True, exist_ok=True)
    marker_path.touch()


def was_built_locally(layout: StoreLayout, manifest: Manifest, image: Image) -> bool:
    """Return whether `record_build` was called for `manifest` and `image`."""
    return _get_marker_path(layout, manifest, image).exists()


def _get_marker_path(layout: StoreLayout, manifest: Manifest, image: Image) -> Path:
    """The name excludes the measurements, because attaching results does not make another build."""
    return layout.builds / ".made" / compute_fingerprint([with_measurements(manifest, ()), image.ids])

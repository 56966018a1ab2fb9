"""What a pod runs, mounts and downloads, and the plan that describes it to the helper in images/in_pod/."""

import base64
import json
import zlib
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from urllib.parse import quote

from ttmodel.errors import ExportError
from ttmodel.launch.compiler_caches import get_home_cache_directories
from ttmodel.launch.workload import CACHE_MOUNT_POINTS, WEIGHTS_ROOT, Workload
from ttmodel.manifest.file import File
from ttmodel.manifest.model import WeightsRef
from ttmodel.manifest.pins import PinnedWeights
from ttmodel.manifest.published_cache import PublishedCache

FORMAT = 2
MAX_LISTING_LENGTH = 100_000
"""Longer file lists are compressed, or omitted so that the pod fetches them."""
MAX_PLAN_LENGTH = 200_000
"""`kubectl apply` copies a ConfigMap into an annotation, which is limited to 256 KiB. The helper needs the rest."""


@dataclass(frozen=True)
class PodContents:
    """The image and files of a pod. Locations are relative to its volume, and a URL without a host is on the Hub."""

    image: str
    weights: tuple[tuple[WeightsRef, PinnedWeights], ...]
    cache: str
    cache_directories: Mapping[str, str]
    """Maps each path in the container to its location on the volume."""
    blob_url_prefixes: tuple[str, ...] = ()
    """The URLs to try for a side file, in order. The file's checksum is appended to each."""
    fetch_env: Mapping[str, str] = frozendict()
    """Only the user's variables. The manifest's variables must not affect a download that sends a token."""
    fetch_secrets: tuple[str, ...] = ()
    optional_weights: tuple[tuple[WeightsRef, PinnedWeights], ...] = ()
    """A pod that cannot fetch these still starts."""
    package_blobs: str = ""
    """For a package in a registry, the URL to which the digest of a file of its weights or caches is appended."""
    packed_weights: tuple[str, ...] = ()
    """The `cache_directory_name`s of the weights that are fetched from `package_blobs`."""
    policy_enforced: bool = False
    """Whether a trust policy covers the package."""
    previous_caches: tuple[str, ...] = ()
    """The locations that `cache` may have had in a previous export of this version."""
    published_caches: tuple[PublishedCache, ...] = ()
    """In order of preference."""
    link_targets: tuple[str, ...] = ()
    """The container directories that a symlink in a published cache may point into."""
    data_directories: tuple[str, ...] = ()
    """The locations in `cache_directories` that are the package's persistent directories."""

    @property
    def startup_state_path(self) -> str:
        return f"{self.cache}/boot"

    @property
    def weights_bytes(self) -> int | None:
        pins = [pin for _, pin in (*self.weights, *self.optional_weights)]
        return None if any(pin.files is None for pin in pins) else sum(pin.size for pin in pins)

    @property
    def has_registry_files(self) -> bool:
        """Whether the helper downloads from a registry."""
        return bool(self.blob_url_prefixes or self.packed_weights or self.published_caches)


def get_blob_location(file: File) -> str:
    """Return the location of `file` on the pod's volume."""
    return f"hub/blobs/{file.digest.replace(':', '-')}"


def make_plan(workload: Workload, contents: PodContents, deployment: str) -> str:
    """Return the helper's `plan.json`. Raises `Error` if it does not fit into a ConfigMap.

    `deployment` names the record of this deployment's versions on the volume.
    """
    weights = [_encode_repo(contents, ref, pin) for ref, pin in contents.weights]
    weights += [_encode_repo(contents, ref, pin) | {"optional": True} for ref, pin in contents.optional_weights]
    if len(json.dumps(weights, indent=1)) > MAX_LISTING_LENGTH:
        for repo in weights:
            repo["files"] = None if "listing" in repo else _compress_listing(repo["files"])
    side_files = [
        {
            "place": f"side-files/{file.hex}",
            "size": file.size,
            "digest": file.digest,
            "urls": [prefix + file.hex for prefix in contents.blob_url_prefixes],
        }
        for file in workload.manifest.extensions.side_files
    ]
    plan = {
        "format": FORMAT,
        "deployment": deployment,
        "mounted_at": WEIGHTS_ROOT,
        "cache": contents.cache,
        "earlier_caches": contents.previous_caches,
        "inherits_cache": not contents.policy_enforced,
        "folders": [*contents.cache_directories.values(), contents.startup_state_path],
        "data_directories": contents.data_directories,
        "home_caches": get_home_cache_directories(workload.manifest.kind),
        "weights": weights,
        "side_files": side_files,
        "published": _encode_published_caches(workload, contents) if contents.published_caches else None,
    }
    text = json.dumps(plan, indent=1) + "\n"
    if len(json.dumps(text)) > MAX_PLAN_LENGTH:
        file_count = sum(len(pin.files or ()) for _, pin in (*contents.weights, *contents.optional_weights))
        raise ExportError(
            f"The checksums of the {file_count:,} weights files of {workload.package} do not fit into a ConfigMap",
            "Publish the package with `allow_patterns` that leave out the files that it does not need.",
        )
    return text


def _encode_repo(contents: PodContents, ref: WeightsRef, pin: PinnedWeights) -> dict[str, object]:
    """Return the plan's entry for `pin`. Only with a `listing` may the pod fetch the file list from the Hub."""
    repo: dict[str, object] = {
        "folder": pin.cache_directory_name,
        "commit": pin.commit,
        "refs": pin.get_ref_names(ref.revision),
        "files": None if pin.files is None else [(file.path, file.size, file.strong_digest) for file in pin.files],
    }
    is_packed = pin.cache_directory_name in contents.packed_weights
    if is_packed:
        repo["blobs"] = contents.package_blobs
    else:
        prefix = "" if pin.repo_type == "model" else f"/{pin.repo_type}s"
        repo["url"] = f"{prefix}/{quote(pin.repo_id)}/resolve/{pin.commit}/"
    if not (is_packed or contents.policy_enforced or pin.has_xet_digests):
        listing = f"/api/{pin.repo_type}s/{quote(pin.repo_id)}/tree/{pin.commit}?recursive=true"
        return repo | {"listing": listing, "allow": ref.allow_patterns, "ignore": ref.ignore_patterns}
    if pin.files is None or not all(file.strong_digest.startswith("sha256:") for file in pin.files):
        raise ExportError(
            f"The pods must check each file of {pin.repo_id} by its sha256, which is not known here",
            "Pull the package again, then export it.",
        )
    return repo


def _compress_listing(files: object) -> str:
    return base64.b64encode(zlib.compress(json.dumps(files, separators=(",", ":")).encode(), 9)).decode()


def _encode_published_caches(workload: Workload, contents: PodContents) -> dict[str, object]:
    caches = [
        {
            "hardware": asdict(cache.hardware),
            "parts": [asdict(part) | {"url": contents.package_blobs + part.digest} for part in cache.segments.values()],
        }
        for cache in contents.published_caches
    ]
    mounts = [*contents.cache_directories, *(file.path for file in workload.manifest.extensions.side_files)]
    return {"folders": CACHE_MOUNT_POINTS, "mounts": mounts, "link_targets": contents.link_targets, "caches": caches}

"""A container's view of the weights: a private, writable HF home of links into read-only mounts.

The container can write that home, so no symlink in it is followed.
"""

import errno
import os
import secrets
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath

from ttmodel.errors import Error, StorageError, suppress_and_log
from ttmodel.launch.workload import WEIGHTS_ROOT
from ttmodel.manifest.pins import PinnedWeights
from ttmodel.utils.directories import is_subdirectory, open_subdirectory
from ttmodel.weights.cache import WeightsCache

MOUNT_ROOT = PurePosixPath(WEIGHTS_ROOT)


@dataclass(frozen=True)
class WeightsView:
    """The mounts of a container, and the symlinks and refs in its Hugging Face home."""

    mounts: dict[str, Path]
    """The host directory for each path in the container. All are read-only."""
    links: dict[PurePosixPath, str]
    refs: dict[PurePosixPath, str]
    hidden: list[PurePosixPath] = field(default_factory=list)
    """Symlinks that a previous view may have had, and that must be removed."""


def plan_view(
    cache: WeightsCache,
    pinned: Sequence[PinnedWeights],
    branches: Sequence[str | None],
    optional: Sequence[PinnedWeights] = (),
) -> WeightsView:
    """Return the view of the `pinned` weights. `branches` has the manifest's revision for each of them.

    The `optional` weights are included as far as the cache has them.
    """
    view = WeightsView({}, {}, {})
    for weights, branch in zip(pinned, branches, strict=True):
        _add_repo(view, cache, weights, branch)
    for weights in optional:
        with suppress_and_log(Error, OSError):
            if cache.get_snapshot_path(weights).is_dir():
                _add_repo(view, cache, weights, None)
    return view


def _add_repo(view: WeightsView, cache: WeightsCache, weights: PinnedWeights, branch: str | None) -> None:
    repo_name = weights.cache_directory_name
    repo = PurePosixPath("hub", repo_name)
    repo_mount = MOUNT_ROOT / repo_name
    # A repo's blobs may be links into a store that all repos share, or a directory moved to another disk.
    roots = {
        repo_mount: (cache.root / repo_name).resolve(),
        MOUNT_ROOT / f"{repo_name}.blobs": (cache.root / repo_name / "blobs").resolve(),
        MOUNT_ROOT / "blobs": (cache.root / "blobs").resolve(),
    }
    view.mounts[str(repo_mount)] = roots[repo_mount]
    paths = cache.list_snapshot_files(weights) if weights.files is None else [file.path for file in weights.files]
    snapshot = cache.get_snapshot_path(weights)
    for path in paths:
        real_path = (snapshot / path).resolve()
        if not real_path.exists():
            continue
        target = next((target for target, root in roots.items() if real_path.is_relative_to(root)), None)
        if not target:
            raise StorageError(
                f"{snapshot / path} is a link to {real_path}, outside the repo's place in the cache",
                "A container cannot read it. Remove the link, and tt-model will fetch the file.",
            )
        view.mounts[str(target)] = roots[target]
        view.links[repo / "snapshots" / str(weights.commit) / path] = str(target / real_path.relative_to(roots[target]))
    for name in weights.get_ref_names(branch):
        view.refs[repo / "refs" / name] = str(weights.commit)


def add_alias(view: WeightsView, weights: PinnedWeights, repo_id: str) -> None:
    """Show the weights under a second id too."""
    alias_name = replace(weights, repo_id=repo_id).cache_directory_name
    view.links[PurePosixPath("hub", alias_name)] = weights.cache_directory_name


def hide_files(view: WeightsView, weights: PinnedWeights, paths: Iterable[str]) -> None:
    """Make `write_view` remove the symlinks of `paths` from the snapshot of `weights`."""
    view.hidden.extend(
        PurePosixPath("hub", weights.cache_directory_name, "snapshots", str(weights.commit), path) for path in paths
    )


def write_view(home: Path, view: WeightsView) -> None:
    """Write the symlinks and refs of `view`, and keep anything else that the container has fetched into `home`."""
    home.mkdir(parents=True, exist_ok=True, mode=0o700)
    for path in view.hidden:
        with (
            open_subdirectory(home, path.parent) as parent_descriptor,
            suppress_and_log(FileNotFoundError, IsADirectoryError),
        ):
            os.unlink(path.name, dir_fd=parent_descriptor)
    for path, target in view.links.items():
        with open_subdirectory(home, path.parent) as parent_descriptor:
            with suppress_and_log(OSError):
                if os.readlink(path.name, dir_fd=parent_descriptor) == target:
                    continue
            with _replace_entry(parent_descriptor, path.name) as temp_name:
                _create_symlink(target, temp_name, parent_descriptor, home)
    for path, commit in view.refs.items():
        with (
            open_subdirectory(home, path.parent) as parent_descriptor,
            _replace_entry(parent_descriptor, path.name) as temp_name,
        ):
            descriptor = os.open(temp_name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o644, dir_fd=parent_descriptor)
            with os.fdopen(descriptor, "w") as file:
                file.write(commit)


def _create_symlink(target: str, name: str, parent_descriptor: int, home: Path) -> None:
    try:
        os.symlink(target, name, dir_fd=parent_descriptor)
    except OSError as error:
        if error.errno not in (errno.EPERM, errno.ENOSYS, errno.EOPNOTSUPP):
            raise
        raise StorageError(
            f"{home} is on a file system without links, and a container finds its weights through links there",
            "Set XDG_CACHE_HOME to a directory on another disk. HF_HUB_CACHE can keep the weights where they are.",
        ) from error


@contextmanager
def _replace_entry(parent_descriptor: int, name: str) -> Iterator[str]:
    """Yield a temporary name, and afterwards rename it to `name`, whatever is there."""
    temp_name = f".{secrets.token_hex(6)}.tmp"
    yield temp_name
    if is_subdirectory(parent_descriptor, name):
        # rmtree rejects a symlink as its root, and follows none below it.
        shutil.rmtree(f"/proc/self/fd/{parent_descriptor}/{name}")
    os.replace(temp_name, name, src_dir_fd=parent_descriptor, dst_dir_fd=parent_descriptor)

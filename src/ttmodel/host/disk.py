"""Compares the space that is needed with the free space on each filesystem."""

import os
import shutil
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from ttmodel.errors import DiskSpaceError, Error
from ttmodel.utils.formatting import format_size


@dataclass(frozen=True)
class SpaceRequirement:
    """The `bytes` that will be written under `path`. Messages name them by `what`."""

    what: str
    path: Path
    bytes: int


@dataclass(frozen=True)
class FilesystemUsage:
    """The free bytes of one filesystem, and the requirements on it."""

    mount: Path
    free: int
    needs: tuple[SpaceRequirement, ...]

    @property
    def needed(self) -> int:
        return sum(requirement.bytes for requirement in self.needs)

    def create_space_error(self, fix: str) -> Error:
        """Return the error that lists the requirements."""
        return DiskSpaceError(
            f"Not enough disk space on {self.mount}: {format_size(self.needed)} needed, {format_size(self.free)} free",
            fix,
            [
                f"{requirement.what}: {format_size(requirement.bytes)} in {requirement.path}"
                for requirement in self.needs
            ],
        )


def find_nearest_existing(path: Path) -> Path:
    """Return `path` or its nearest ancestor that exists."""
    return next(ancestor for ancestor in (path, *path.parents) if ancestor.exists())


def get_free_bytes(path: Path) -> int:
    """Return the free space on the filesystem on which `path` is or would be."""
    return shutil.disk_usage(find_nearest_existing(path)).free


def group_by_filesystem(requirements: Iterable[SpaceRequirement]) -> list[FilesystemUsage]:
    """Group `requirements` by the filesystem of their paths."""
    requirements_by_device: dict[int, list[SpaceRequirement]] = {}
    for requirement in requirements:
        requirements_by_device.setdefault(find_nearest_existing(requirement.path).stat().st_dev, []).append(requirement)
    return [
        FilesystemUsage(_find_mount_point(group[0].path), get_free_bytes(group[0].path), tuple(group))
        for group in requirements_by_device.values()
    ]


def check_space(requirements: Iterable[SpaceRequirement], fix: str) -> None:
    """Raise `DiskSpaceError` with `fix` if the `requirements` on a filesystem exceed its free space."""
    for usage in group_by_filesystem(requirement for requirement in requirements if requirement.bytes):
        if usage.needed > usage.free:
            raise usage.create_space_error(fix)


def _find_mount_point(path: Path) -> Path:
    real_path = find_nearest_existing(path).resolve()
    return next(ancestor for ancestor in (real_path, *real_path.parents) if os.path.ismount(ancestor))

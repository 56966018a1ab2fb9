"""The input and the output of an install."""

from dataclasses import dataclass

from ttmodel.manifest.version import PackageVersion


@dataclass(frozen=True, kw_only=True)
class InstallOptions:
    """What an install has to fetch, and how."""

    weights: bool
    xet: bool = False
    require_all_blobs: bool = True
    """Also fetch blobs that the store has lost although the engine still has the image. `serve` does not."""
    exact_sizes: bool = False
    """Look up the unpacked size of each layer even if there is plenty of free space."""
    report_warnings: bool = True
    """Report the weights that cannot be listed or fetched, if that does not stop the install."""


@dataclass(frozen=True)
class LocalPackage:
    """A version whose files are on this machine and whose image is in the engine. It need not be the current one."""

    version: PackageVersion
    image_id: str

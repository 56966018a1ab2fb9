"""The results of `pull`, `rollback` and `list`. Their field names are the keys of the commands' JSON."""

from dataclasses import asdict, dataclass, field
from typing import Any

from ttmodel.errors import Error


@dataclass(frozen=True)
class PullResult:
    """The version that a pull, a load or a rollback has made current."""

    id: str
    revision: str | None
    """The package's commit on the Hub or its digest in a registry. None for a local build."""
    pin: str | None
    image: str
    """The image's tag in the engine."""
    weights: str | None
    """`present`, `partial` or `absent`. None for a package without weights."""
    changes: list[str]
    """The differences from the version that was current before."""
    profiles: tuple[str, ...]
    release_tag: str | None
    is_new: bool
    """Whether the package was not installed before."""
    is_unchanged: bool
    """Whether the same revision was already installed."""

    def to_json(self) -> dict[str, Any]:
        """Return the object that `--json` prints."""
        return {
            "id": self.id,
            "revision": self.revision,
            "pin": self.pin,
            "image": self.image,
            "weights": self.weights,
            "changes": self.changes,
        }


@dataclass(frozen=True)
class DownloadSummary:
    """The image, or one weights repo, in a `PullPreview`."""

    name: str
    access: str
    """`ok` or `refused`."""
    bytes_here: int
    bytes_to_fetch: int
    files_to_fetch: int


@dataclass(frozen=True)
class FilesystemSummary:
    """The space that a pull needs on one filesystem."""

    path: str
    bytes_needed: int
    bytes_free: int
    holds: list[str]
    """What the pull writes to this filesystem."""


@dataclass(frozen=True)
class PullPreview:
    """What a pull would do, and what would stop it."""

    id: str
    revision: str | None
    changes: list[str]
    parts: list[DownloadSummary]
    filesystems: list[FilesystemSummary]
    hardware_warning: str | None
    errors: tuple[Error, ...] = field(repr=False)
    """The errors that would stop the pull. It would raise the first."""

    @property
    def problems(self) -> list[str]:
        """The cause of each of `errors`."""
        return [error.cause for error in self.errors]

    def raise_first_error(self) -> None:
        """Raise the error that the pull would raise, if there is one."""
        if self.errors:
            raise self.errors[0]

    def to_json(self) -> dict[str, Any]:
        """Return the object that `--json` prints."""
        return {
            "id": self.id,
            "revision": self.revision,
            "changes": self.changes,
            "parts": [asdict(part) for part in self.parts],
            "filesystems": [asdict(filesystem) for filesystem in self.filesystems],
            "hardware_warning": self.hardware_warning,
            "problems": self.problems,
        }


@dataclass(frozen=True)
class PackageSummary:
    """An installed package, or one whose first pull is unfinished."""

    id: str
    state: str
    """`installed`, `partial` (its first pull is unfinished) or `damaged`."""
    revision: str | None = None
    pin: str | None = None
    arch: str | None = None
    profiles: tuple[str, ...] = ()
    image_bytes: int | None = None
    weights_bytes: int | None = None
    weights: str | None = None
    """`present`, `partial` or `absent`. None for a package without weights."""
    previous_revision: str | None = None
    unfinished_pull: dict[str, int] | None = None
    """The bytes that are `done`, and their `total`."""

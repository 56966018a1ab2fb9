"""The options of a push."""

from dataclasses import dataclass
from datetime import UTC, datetime

from ttmodel.errors import ConflictError, UsageError
from ttmodel.manifest.release import Release, check_notes, check_tag, make_release
from ttmodel.manifest.version import PackageVersion
from ttmodel.trust.keys import PrivateKey
from ttmodel.utils.formatting import shorten_digest


@dataclass(frozen=True)
class ReleaseOptions:
    """The values of `--tag`, `-m` and `--force`."""

    tag: str | None = None
    notes: str | None = None
    force: bool = False

    def check(self) -> None:
        """Raise `UsageError` if `tag` or `notes` is invalid."""
        if self.tag is not None:
            check_tag(self.tag)
            check_notes(self.notes or "")
        elif self.notes is not None:
            raise UsageError("-m gives the notes of a release, and --tag is missing", "Add a tag, such as --tag 1.1.0.")

    def select_release(self, version: PackageVersion, published_release: Release | None) -> Release | None:
        """Return the release to push with `version`.

        `published_release` is the destination's release of the same manifest. Reusing it makes a push idempotent.
        """
        if not self.tag:
            return version.release or published_release
        notes = None if self.notes is None else self.notes.strip()
        for release in (published_release, version.release):
            if release and release.tag == self.tag and notes in (None, release.notes):
                return release
        if notes is None:
            notes = version.release.notes if version.release else ""
        date = datetime.now(UTC).isoformat(timespec="milliseconds")
        return make_release(self.tag, date, notes, version.manifest_bytes)

    def check_can_move_tag(self, repo: str, revision: str) -> None:
        """Raise `ConflictError` unless `force` allows moving the tag, which now points at `revision` of `repo`."""
        if not self.force:
            raise ConflictError(
                f"The tag {self.tag} of {repo} already names other files or notes, at {shorten_digest(revision)}",
                "Nothing was pushed. Choose another tag, or add --force to move this one.",
            )


@dataclass(frozen=True)
class AttachmentOptions:
    """The values of `--sign`, `--with-cache` and `--with-weights`."""

    signing_key: PrivateKey | None = None
    with_cache: bool = False
    with_weights: bool = False

    @property
    def is_requested(self) -> bool:
        """Whether the push attaches anything."""
        return bool(self.signing_key or self.with_cache or self.with_weights)

    @property
    def needs_weights_checksums(self) -> bool:
        """Whether the sha256 of every weights file must be known."""
        return bool(self.signing_key or self.with_weights)


@dataclass(frozen=True)
class PushOptions:
    """The destination of a push, and what it publishes beside the package."""

    repo: str | None = None
    private: bool | None = None
    """None keeps the visibility of an existing repo."""
    publish: bool = False
    release: ReleaseOptions = ReleaseOptions()
    attachments: AttachmentOptions = AttachmentOptions()

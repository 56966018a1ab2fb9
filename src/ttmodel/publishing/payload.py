"""The values and steps that a push to the Hub and a push to a registry share."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from ttmodel.errors import ConflictError, RemoteFileNotFoundError, RemoteNotFoundError, suppress_and_log
from ttmodel.events import Reporter, StepEvent
from ttmodel.manifest.file import File
from ttmodel.manifest.mirror import PINS_FILE, MirrorPins, parse_pins
from ttmodel.manifest.model import MANIFEST_FILE
from ttmodel.manifest.version import PackageVersion
from ttmodel.packages.candidates import read_package
from ttmodel.packages.metadata import ImageDigestMismatchError, MetadataResolver
from ttmodel.publishing.attachments import Attachments
from ttmodel.publishing.options import ReleaseOptions
from ttmodel.transfer.copy import copy_files
from ttmodel.transfer.local import LocalSource
from ttmodel.transfer.protocols import Destination, Source
from ttmodel.utils.formatting import format_size


@dataclass(frozen=True)
class PushResult:
    """The outcome of a push."""

    target: str
    """The name to use with `pull`."""
    revision: str
    bytes_sent: int
    private: bool | None
    """None for a registry, which has its own visibility settings."""
    listed: bool
    tag: str | None


@dataclass(frozen=True)
class UploadResult:
    """The revision that one upload has created, and the number of bytes that it has sent."""

    revision: str
    bytes_sent: int


@dataclass(frozen=True)
class PushPayload:
    """Everything that a push sends."""

    version: PackageVersion
    source: LocalSource
    card: str
    release_options: ReleaseOptions
    attachments: Attachments
    is_installed: bool

    @property
    def is_attaching(self) -> bool:
        """Whether the user requested any attachment."""
        return self.attachments.options.is_requested

    def is_attach_only(self, package_id: str, remote: Source, metadata_resolver: MetadataResolver) -> bool:
        """Return whether `remote` already has this installed version, so that only the attachments are pushed.

        An installed package lacks its author's card and code, which `remote` must keep.
        """
        if not (self.is_installed and self.is_attaching):
            return False
        with suppress_and_log(RemoteNotFoundError, ImageDigestMismatchError):
            if remote.read(MANIFEST_FILE) != self.version.manifest_bytes:
                return False
            candidate = replace(read_package(remote, package_id), origin=remote)
            for remote_pin, local_pin in zip(candidate.version.weights, self.version.weights, strict=True):
                if remote_pin.commit not in (None, local_pin.commit):
                    return False
            remote_image = metadata_resolver.resolve_image(candidate).version.require_image()
            return remote_image.ids == self.version.require_image().ids
        return False

    def create_pins_update(self, remote: Source) -> dict[File, Source]:
        """Return the pins file if `remote` needs a new one, because attachments are valid for one weights commit."""
        manifest_bytes = self.version.manifest_bytes
        remote_pins = None
        with suppress_and_log(RemoteFileNotFoundError):
            remote_pins = parse_pins(remote.read(PINS_FILE), manifest_bytes, PINS_FILE)
        pins = MirrorPins.from_version(self.version, remote_pins.image_in_package if remote_pins else False)
        if not (self.is_attaching and pins.weights) or pins == remote_pins:
            return {}
        content = pins.to_json(manifest_bytes)
        return {File.from_bytes(PINS_FILE, content): LocalSource({PINS_FILE: content})}

    def check_can_replace(self, package_id: str) -> None:
        """Raise `ConflictError` if a push of attachments would replace a newer version at the package's origin."""
        is_origin = self.is_installed and self.version.revision and self.version.id.lower() == package_id.lower()
        if is_origin and self.is_attaching and not self.release_options.force:
            raise ConflictError(
                f"{package_id} now contains another version than the installed one, so there is nothing to attach to",
                "Nothing was pushed. Pull it first, name the installed release with --tag, "
                "or add --force to publish the installed version again.",
            )


def upload_files(
    files: Mapping[File, Source],
    destination: Destination[tuple[str, int]],
    reporter: Reporter,
    *,
    label: str,
    step_key: str = "push",
) -> UploadResult:
    """Copy `files` to `destination`, as one reported step."""
    reporter.emit(StepEvent(step_key, "start", label))
    revision, bytes_sent = copy_files(files, destination, reporter.emit)
    reporter.emit(StepEvent(step_key, "done", label, format_size(bytes_sent)))
    return UploadResult(revision, bytes_sent)

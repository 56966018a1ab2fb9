"""The metadata that a mirror adds to a manifest. It is in a separate file, so that the manifest never changes."""

import json
from dataclasses import asdict, dataclass, fields

from ttmodel.errors import check_format
from ttmodel.manifest.file import compute_digest
from ttmodel.manifest.model import Manifest, is_commit, is_sha256_commit
from ttmodel.manifest.version import PackageVersion
from ttmodel.validation import schema
from ttmodel.validation.json_parser import parse_json

PINS_FILE = "tt-model-pins.json"
FORMAT = 1
EXTENDED_HASHES_FORMAT = 2
"""The weights are in a SHA-256 repo. Earlier releases read the pins first, and so ask for an upgrade."""
FIX = "Ask the author of the package or mirror to push it again."


@dataclass(frozen=True)
class MirrorPins:
    """The digests and commits that a push resolved. The field names are keys of `PINS_FILE`."""

    config_digest: str
    manifest_digest: str
    """The image's two digests. The manifest may name only the digest of an index that was not copied."""
    image_in_package: bool
    """Whether the image is pulled from the package, even if the manifest names a registry."""
    weights: dict[str, str]
    """The commit of each repository for which the manifest names only a branch or a tag."""
    format: int = FORMAT

    @classmethod
    def from_version(cls, version: PackageVersion, image_in_package: bool) -> MirrorPins:
        weights = {}
        for ref, pin in zip(version.manifest.all_weights, version.weights, strict=True):
            if pin.commit and not is_commit(ref.revision):
                weights[pin.cache_directory_name] = pin.commit
        # The listings are ignored: a push may lack them, and every push of a version must write the same pins.
        is_extended = any(is_sha256_commit(pin.commit) for pin in version.all_pins)
        document_format = EXTENDED_HASHES_FORMAT if is_extended else FORMAT
        return cls(*version.require_image().ids, image_in_package, weights, document_format)

    def is_needed_for(self, manifest: Manifest) -> bool:
        """Return whether the pins contain information that `manifest` does not."""
        is_image_relocated = self.image_in_package and manifest.image.registry
        has_different_digest = manifest.extensions.manifest_digest != self.manifest_digest
        return bool(self.weights or is_image_relocated or has_different_digest or self.format != FORMAT)

    def to_json(self, manifest_bytes: bytes) -> bytes:
        document = {"format": self.format, "subject": compute_digest(manifest_bytes), **asdict(self)}
        return f"{json.dumps(document, indent=2)}\n".encode()


def parse_pins(data: bytes, manifest_bytes: bytes, source: str) -> MirrorPins | None:
    """Parse `PINS_FILE`. Returns None if it is for another manifest, as after a push by a tool that ignores it."""
    document = parse_json(data, source, FIX)
    if isinstance(document, dict) and document.get("subject") != compute_digest(manifest_bytes):
        return None
    check_format(document, EXTENDED_HASHES_FORMAT, source)
    schema.validate_document(document, "pins", source, FIX)
    return MirrorPins(*(document[field.name] for field in fields(MirrorPins)))

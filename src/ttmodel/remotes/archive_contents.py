"""The first member of an archive, which lists what follows. A reader trusts none of it."""

import json
import platform
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from itertools import islice
from typing import Any

from ttmodel.errors import Error, IntegrityError, UnsupportedFormatError, UsageError, suppress_and_log
from ttmodel.manifest.cache_key import CacheKey
from ttmodel.manifest.file import File, compute_digest, is_safe_relative_path
from ttmodel.manifest.model import MANIFEST_FILE, WeightsRef, is_commit, is_sha256_commit
from ttmodel.manifest.pins import PinnedWeights
from ttmodel.manifest.reader import parse_manifest
from ttmodel.manifest.reference import Reference, parse_reference
from ttmodel.manifest.release import parse_release
from ttmodel.manifest.signature import MAX_SIGNATURES, Signature, parse_signature
from ttmodel.manifest.version import PackageVersion, decode_manifest_fields, encode_manifest_fields
from ttmodel.oci.layout import create_index, find_image, parse_descriptor
from ttmodel.validation import schema

FORMAT = 1
MAX_CONTENTS_BYTES = 16_000_000
"""It is enough for about 80,000 files, and no list of that size takes 1 GB of memory to parse."""
FORMAT_WITH_INFERRED = 2
"""Only an archive that contains inferred weights has this format, so that earlier releases read all others."""
EXTENDED_HASHES_FORMAT = 3
"""The package or its weights are in a SHA-256 or Xet V2 repo."""
FIX = "Nothing was installed. Copy the archive again, or create it again."


@dataclass(frozen=True)
class ArchivedCache:
    """A compile cache in an archive's list of contents. The field names are keys of that list."""

    package: str
    key: CacheKey
    profiles: tuple[str, ...]
    bytes: int

    @property
    def file(self) -> File:
        return File(f"caches/{self.key.name}", "", self.bytes)

    def compute_digest(self, checksum: str) -> str:
        """Return the digest that a signature lists for this cache. `checksum` is that of its files."""
        return compute_digest(json.dumps([asdict(self.key), self.profiles, checksum]).encode())


def get_member_name(file: File) -> str:
    """Return the name of `file` in the tar stream."""
    return file.path if file.is_weights or not file.digest else f"image/{file.layout_path}"


def list_member_files(files: Iterable[File]) -> list[File]:
    """Return the files that get a member. The manifest is in the list of contents, and equal blobs share one."""
    files_by_member: dict[str, File] = {}
    for file in files:
        if file.path != MANIFEST_FILE:
            files_by_member.setdefault(get_member_name(file), file)
    return list(files_by_member.values())


def create_corrupt_archive_error(label: str, reason: str) -> Error:
    """Return the error for the corrupt archive that messages name by `label`."""
    return IntegrityError(f"{label} is corrupt: {reason}", FIX)


def check_contents_size(size: int, label: str) -> None:
    """Raise `Error` if a list of contents of `size` bytes exceeds `MAX_CONTENTS_BYTES`."""
    if size > MAX_CONTENTS_BYTES:
        raise Error(
            f"The list of contents of {label} is larger than the limit of 16 MB",
            "The package has too many weights files. Narrow them with `allow_patterns` in its recipe.",
        )


def encode_archive_contents(
    version: PackageVersion | None,
    with_weights: bool,
    caches: Sequence[ArchivedCache],
    signatures: Sequence[Signature] = (),
) -> bytes:
    """Return the list of contents, with the lowest format that can express it."""
    package = _describe_package(version, with_weights=with_weights) if version else None
    document: dict[str, Any] = {"format": FORMAT, "package": package, "caches": caches}
    if signatures:
        document["signatures"] = {signature.path: signature.text for signature in signatures}
    if version and with_weights and version.inferred_listings:
        inferred = [pin.to_json() for pin in version.inferred_listings]
        document |= {"format": FORMAT_WITH_INFERRED, "inferred_weights": inferred}
    if version and version.has_extended_hashes:
        document["format"] = EXTENDED_HASHES_FORMAT
    return json.dumps(document, indent=1, default=asdict).encode()


def _describe_package(version: PackageVersion, *, with_weights: bool) -> dict[str, Any]:
    image = version.require_image()
    package: dict[str, Any] = {
        "id": version.id,
        "revision": version.revision,
        "pin": version.pin,
        **encode_manifest_fields(version.manifest_bytes, "manifest"),
        "image": [image.manifest.to_descriptor(), image.config.to_descriptor()],
        "weights": [{"commit": pin.commit, "files": pin.to_json()["files"]} for pin in version.weights],
        "with_weights": with_weights,
    }
    if version.release:
        package["release"] = version.release.text
    if version.packed_weights:
        package["packed_weights"] = version.packed_weights
    return package


class ArchiveContents:
    """The parsed and validated list of contents of the archive that messages name by `label`."""

    def __init__(self, data: bytes, label: str) -> None:
        self._label = label
        try:
            document = json.loads(data)
            json.dumps(document, ensure_ascii=False).encode()  # An escaped lone surrogate fails here.
        except ValueError, RecursionError:
            raise create_corrupt_archive_error(self._label, "its list of contents is not JSON") from None
        if isinstance(document, dict) and document.get("format", FORMAT) not in range(1, EXTENDED_HASHES_FORMAT + 1):
            cause = f"{label} has format {document['format']}; this tt-model reads up to {EXTENDED_HASHES_FORMAT}"
            raise UnsupportedFormatError(cause, "Upgrade tt-model.")
        schema.validate_document(document, "archive", f"The list of contents of {label}", FIX)
        self._package = document["package"]
        self._inferred_entries = {
            (entry["repo_id"], entry["commit"]): entry for entry in document.get("inferred_weights", ())
        }
        self.with_weights = bool(self._package and self._package["with_weights"])
        self.image_documents = [parse_descriptor(entry) for entry in self._package["image"]] if self._package else []
        self.caches = [_parse_cache(entry) for entry in document["caches"]]
        signatures = islice(document.get("signatures", {}).items(), MAX_SIGNATURES)
        self.signatures = tuple(filter(None, (parse_signature(path, text.encode()) for path, text in signatures)))

    def create_version(self, read: Callable[[File], bytes]) -> PackageVersion | None:
        """Return the archive's version, or None if it contains only caches. `read` returns a document of the image.

        Everything is derived as in a pull, so an archive cannot claim more than a package could.
        """
        package = self._package
        if not package:
            return None
        data = decode_manifest_fields(package, "manifest")
        manifest = parse_manifest(data, f"The manifest in {self._label}")
        index = create_index(self.image_documents[0])
        image, _ = find_image(index, read, platform.machine(), None)
        if manifest.extensions.config_digest not in (None, image.config.digest):
            raise create_corrupt_archive_error(self._label, "its image is not the one that its manifest names")
        if len(package["weights"]) != len(manifest.all_weights):
            raise create_corrupt_archive_error(self._label, "its weights are not those that its manifest names")
        reference = self._parse_reference()
        release = package.get("release")
        return PackageVersion(
            id=reference.name,
            revision=package["revision"],
            pin=package["pin"],
            manifest_path=None,
            manifest_bytes=data,
            tag=manifest.choose_local_tag(image.ids),
            image=image,
            engine_ids=image.ids,
            weights=tuple(map(self._parse_weights, manifest.all_weights, package["weights"], strict=False)),
            from_archive=True,
            packed_weights=tuple(package.get("packed_weights", ())) if reference.is_registry else (),
            signatures=self.signatures,
            release=parse_release(release.encode(), data, f"The release in {self._label}") if release else None,
            inferred_listings=self._parse_inferred_weights(manifest.inferred_weights),
        )

    def _parse_reference(self) -> Reference:
        reference = Reference(self._package["id"], self._package["pin"])
        with suppress_and_log(UsageError):
            if not reference.is_short_name and parse_reference(str(reference)) == reference:
                return reference
        raise create_corrupt_archive_error(self._label, f"{str(reference)!r} is not a package's name")

    def _parse_inferred_weights(self, refs: Iterable[WeightsRef]) -> tuple[PinnedWeights, ...]:
        pins = []
        for ref in refs:
            entry = self._inferred_entries.get((ref.repo_id, ref.revision))
            if entry:
                pins.append(self._parse_weights(ref, entry))
        return tuple(pins)

    def _parse_weights(self, ref: WeightsRef, entry: Mapping[str, Any]) -> PinnedWeights:
        commit = entry["commit"]
        if commit is None and is_sha256_commit(ref.revision):  # Earlier releases took such a revision for a branch.
            commit = ref.revision
        file_entries = entry["files"] or ()
        lacks_commit = not commit and (entry["files"] is not None or self.with_weights)
        has_wrong_commit = is_commit(ref.revision) and commit != ref.revision
        lacks_files = self.with_weights and not file_entries
        if lacks_commit or has_wrong_commit or lacks_files:
            raise create_corrupt_archive_error(
                self._label, f"its weights {ref.repo_id} are not those that its manifest names"
            )
        for file_entry in file_entries:
            if not is_safe_relative_path(file_entry["path"]):
                raise create_corrupt_archive_error(self._label, f"{file_entry['path']!r} leads outside its directory")
        files = tuple(map(File.from_json, file_entries))
        return PinnedWeights(ref.repo_id, ref.repo_type, commit, files or None)


def _parse_cache(entry: Mapping[str, Any]) -> ArchivedCache:
    return ArchivedCache(
        entry["package"],
        CacheKey.from_json(entry["key"]),
        tuple(entry["profiles"]),
        int(entry["bytes"]),
    )

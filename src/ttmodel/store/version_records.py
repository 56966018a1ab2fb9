"""Encodes a version as the JSON record that the store keeps. A record's name is its hash, so its bytes are fixed."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

from ttmodel.manifest.cache_key import compute_fingerprint
from ttmodel.manifest.file import BYTES_TYPE, File
from ttmodel.manifest.pins import PinnedWeights
from ttmodel.manifest.release import Release
from ttmodel.manifest.signature import Signature
from ttmodel.manifest.version import (
    Image,
    PackageVersion,
    SourceDigests,
    decode_manifest_fields,
    encode_manifest_fields,
)
from ttmodel.utils.records import InvalidRecordError, decode_record

FORMAT = 1
EXTENDED_HASHES_FORMAT = 2
CHECKSUM_KEY = "checksum"


@dataclass(frozen=True)
class _BlobRecord:
    digest: str
    size: int
    media_type: str = BYTES_TYPE

    def to_file(self) -> File:
        return File.from_digest(self.digest, self.size, self.media_type)


@dataclass(frozen=True)
class _ImageRecord:
    manifest: _BlobRecord
    config: _BlobRecord
    layers: tuple[_BlobRecord, ...]
    diff_ids: tuple[str, ...]
    env: tuple[str, ...]
    labels: dict[str, Any]
    workdir: str = ""

    def to_image(self) -> Image:
        return Image(
            manifest=self.manifest.to_file(),
            config=self.config.to_file(),
            layers=tuple(layer.to_file() for layer in self.layers),
            diff_ids=self.diff_ids,
            env=self.env,
            labels=self.labels,
            workdir=self.workdir,
        )


@dataclass(frozen=True)
class _VersionRecord:
    id: str
    revision: str | None
    pin: str | None
    folder: str | None
    tag: str
    image: _ImageRecord | None
    engine_ids: tuple[str, ...]
    weights: tuple[PinnedWeights, ...]
    upstream_cache: bool = False
    from_archive: bool = False
    mirrored: bool = False
    inferred_weights: tuple[PinnedWeights, ...] = ()
    packed_weights: tuple[str, ...] = ()
    signatures: Mapping[str, str] = frozendict()
    lender: dict[str, Any] | None = None
    """The record of `PackageVersion.runtime_package`."""
    covered: bool = False
    release: Release | None = None
    ingredients: SourceDigests | None = None


def encode_version_record(version: PackageVersion) -> bytes:
    """Return the record of `version`. An optional key is omitted while its value is empty."""
    record: dict[str, Any] = {
        "format": EXTENDED_HASHES_FORMAT if version.has_extended_hashes else FORMAT,
        "id": version.id,
        "revision": version.revision,
        "pin": version.pin,
        "folder": version.manifest_path,
        "tag": version.tag,
        "upstream_cache": version.upstream_cache,
        "from_archive": version.from_archive,
        "mirrored": version.mirrored,
        "image": _encode_image(version.image) if version.image else None,
        **encode_manifest_fields(version.manifest_bytes, "manifest_text"),
        "engine_ids": version.engine_ids,
        "weights": [pin.to_json() for pin in version.weights],
    }
    if version.inferred_listings:
        record["inferred_weights"] = [pin.to_json() for pin in version.inferred_listings]
    if version.packed_weights:
        record["packed_weights"] = version.packed_weights
    if version.signatures:
        record["signatures"] = {signature.key_id: signature.text for signature in version.signatures}
    if version.runtime_package:
        record["lender"] = json.loads(encode_version_record(version.runtime_package))
    if version.policy_enforced:
        record["covered"] = True
    if version.release:
        record["release"] = asdict(version.release)
    if version.source_digests:
        record["ingredients"] = asdict(version.source_digests)
    record[CHECKSUM_KEY] = compute_fingerprint(record)
    return json.dumps(record, indent=1).encode()


def matches_checksum(document: Mapping[str, Any]) -> bool:
    """Return whether a record matches its checksum. The records of the first release have none, and pass."""
    content = {key: value for key, value in document.items() if key != CHECKSUM_KEY}
    return CHECKSUM_KEY not in document or document[CHECKSUM_KEY] == compute_fingerprint(content)


def decode_version_record(document: Mapping[str, Any]) -> PackageVersion:
    """Return the version in a parsed record. Raises `InvalidRecordError` if the record or its manifest is invalid."""
    record = decode_record(document, _VersionRecord)
    runtime_package = decode_version_record(record.lender) if record.lender else None
    try:
        version = PackageVersion(
            id=record.id,
            revision=record.revision,
            pin=record.pin,
            manifest_path=record.folder,
            manifest_bytes=decode_manifest_fields(document, "manifest_text"),
            tag=record.tag,
            image=record.image.to_image() if record.image else None,
            engine_ids=record.engine_ids,
            weights=record.weights,
            upstream_cache=record.upstream_cache,
            from_archive=record.from_archive,
            mirrored=record.mirrored,
            inferred_listings=record.inferred_weights,
            packed_weights=record.packed_weights,
            signatures=tuple(Signature(key_id, text) for key_id, text in record.signatures.items()),
            policy_enforced=record.covered,
            runtime_package=runtime_package,
            release=record.release,
            source_digests=record.ingredients,
        )
        weights_refs = version.manifest.all_weights
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        # A stored manifest is opened without its schema, so that a stricter release still accepts it.
        raise InvalidRecordError(f"the manifest of {record.id} cannot be parsed") from error
    if len(version.weights) != len(weights_refs):
        raise InvalidRecordError(f"the weights of {record.id} are not those of its manifest")
    return version


def _encode_image(image: Image) -> dict[str, Any]:
    blobs = {
        "manifest": _encode_blob(image.manifest),
        "config": _encode_blob(image.config),
        "layers": [_encode_blob(layer) for layer in image.layers],
    }
    return asdict(image) | blobs


def _encode_blob(file: File) -> dict[str, Any]:
    return asdict(_BlobRecord(file.digest, file.size, file.media_type))

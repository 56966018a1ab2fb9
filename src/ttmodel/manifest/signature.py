"""A signature as a Sigstore bundle, and the statement that it signs. `trust/` has the cryptography."""

import base64
import json
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from ttmodel.errors import Error, suppress_and_log
from ttmodel.manifest.file import File, is_safe_relative_path
from ttmodel.manifest.pins import PinnedWeights
from ttmodel.manifest.reference import Reference
from ttmodel.utils.formatting import decode_text
from ttmodel.validation import schema

FORMAT = 1
EXTENDED_HASHES_FORMAT = 2
SIGNATURES_PREFIX = "signatures/"
SIGNATURE_PATH_PATTERN = re.compile(rf"{SIGNATURES_PREFIX}([0-9a-f]{{64}})\.sigstore\.json")
MAX_BYTES = 8_000_000
MAX_SIGNATURES = 32

BUNDLE_TYPE = "application/vnd.dev.sigstore.bundle.v0.3+json"
PAYLOAD_TYPE = "application/vnd.in-toto+json"
STATEMENT_TYPE = "https://in-toto.io/Statement/v1"
PREDICATE_TYPE = "urn:tt-model:signature"


@dataclass(frozen=True)
class Statement:
    """The predicate of the in-toto statement that a signature covers."""

    id: str
    time: str
    """In UTC and of fixed width, so times can be compared as strings."""
    manifest: str
    image: tuple[str, ...]
    """The digests of the image's config and of its manifest."""
    weights: tuple[PinnedWeights, ...]
    inferred_weights: tuple[PinnedWeights, ...]
    caches: tuple[str, ...]
    """The digests of the compile caches that the signer made."""

    def matches_id(self, package: str) -> bool:
        """Return whether the statement is for `package`.

        A registry may be a mirror, so only the last component of a registry id must match.
        """
        if Reference(package).is_registry:
            return Reference(package.rpartition("/")[2]).matches_id(self.id)
        return self.id.lower() == package.lower()

    def to_payload(self, files: Iterable[File]) -> bytes:
        """Return the in-toto statement. Its subjects, `files`, are for other tools: we read only the predicate."""
        is_extended = any(pin.has_extended_hashes for pin in (*self.weights, *self.inferred_weights))
        predicate = {
            "format": EXTENDED_HASHES_FORMAT if is_extended else FORMAT,
            "id": self.id,
            "time": self.time,
            "manifest": self.manifest,
            "image": {"config_digest": self.image[0], "manifest_digest": self.image[1]},
            "weights": [pin.to_json() for pin in self.weights],
            "inferred_weights": [pin.to_json() for pin in self.inferred_weights],
            "caches": self.caches,
        }
        subjects = [{"name": file.path, "digest": {"sha256": file.strong_digest.partition(":")[2]}} for file in files]
        document = {"_type": STATEMENT_TYPE, "subject": subjects, "predicateType": PREDICATE_TYPE}
        return json.dumps(document | {"predicate": predicate}, separators=(",", ":")).encode()


@dataclass(frozen=True)
class Signature:
    """A Sigstore bundle. Its contents are untrusted until it is verified with a key."""

    key_id: str
    text: str = field(repr=False)
    """The bundle as it was published. Every copy preserves it."""

    @property
    def path(self) -> str:
        return f"{SIGNATURES_PREFIX}{self.key_id}.sigstore.json"

    @cached_property
    def envelope(self) -> tuple[bytes, bytes]:
        """The payload, and the ECDSA signature."""
        envelope = json.loads(self.text)["dsseEnvelope"]
        return base64.b64decode(envelope["payload"]), base64.b64decode(envelope["signatures"][0]["sig"])

    @cached_property
    def statement(self) -> Statement:
        predicate = json.loads(self.envelope[0])["predicate"]
        return Statement(
            id=predicate["id"],
            time=predicate["time"],
            manifest=predicate["manifest"],
            image=(predicate["image"]["config_digest"], predicate["image"]["manifest_digest"]),
            weights=tuple(map(PinnedWeights.from_json, predicate["weights"])),
            inferred_weights=tuple(map(PinnedWeights.from_json, predicate["inferred_weights"])),
            caches=tuple(predicate["caches"]),
        )


def encode_signed_message(payload: bytes) -> bytes:
    """Return the bytes that the signature of a DSSE envelope with `payload` covers."""
    return b"DSSEv1 %d %b %d %b" % (len(PAYLOAD_TYPE), PAYLOAD_TYPE.encode(), len(payload), payload)


def make_signature(key_id: str, payload: bytes, signature: bytes) -> Signature:
    """Return the bundle of `payload` and its ECDSA `signature`. Raises `Error` if it exceeds `MAX_BYTES`."""

    def encode_base64(data: bytes) -> str:
        return base64.b64encode(data).decode()

    bundle: dict[str, Any] = {
        "mediaType": BUNDLE_TYPE,
        "verificationMaterial": {"publicKey": {"hint": encode_base64(bytes.fromhex(key_id))}, "tlogEntries": []},
        "dsseEnvelope": {
            "payload": encode_base64(payload),
            "payloadType": PAYLOAD_TYPE,
            "signatures": [{"sig": encode_base64(signature)}],
        },
    }
    text = json.dumps(bundle, indent=1) + "\n"
    if len(text) > MAX_BYTES:
        raise Error(
            "The signature would be larger than the limit of 8 MB",
            "The package has too many weights files. Narrow them with `allow_patterns` in its recipe.",
        )
    return Signature(key_id, text)


def parse_signature(path: str, data: bytes) -> Signature | None:
    """Parse the signature file at `path` in a package. Returns None if it is corrupt or of an unknown format."""
    match = SIGNATURE_PATH_PATTERN.fullmatch(path)
    if not match or len(data) > MAX_BYTES:
        return None
    with suppress_and_log(Error, ValueError, LookupError, TypeError, RecursionError):
        signature = Signature(match[1], decode_text(data))
        document = json.loads(signature.envelope[0])
        json.dumps([signature.text, document], ensure_ascii=False).encode()  # Rejects a lone surrogate.
        schema.validate_document(document, "signature", path, "Sign the package again.")
        pins = (*signature.statement.weights, *signature.statement.inferred_weights)
        if all(is_safe_relative_path(file.path) for pin in pins for file in pin.files or ()):
            return signature
    return None

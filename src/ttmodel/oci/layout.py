"""Finds the one runnable image in an OCI layout, whichever tool exported it."""

import json
from collections.abc import Callable, Iterator
from typing import Any

from ttmodel.errors import IncompatibleHostError, IntegrityError, InvalidFileError
from ttmodel.manifest.file import File, compute_digest
from ttmodel.manifest.version import Image
from ttmodel.utils.formatting import format_list, shorten_digest
from ttmodel.validation.json_parser import MAX_BYTES, MAX_FILE_SIZE, parse_json
from ttmodel.validation.schema import matches_definition

FIX = "The package's image/ directory is corrupt or incomplete. Ask its author to push it again."
INDEX_FILE = "image/index.json"
MAX_DOCUMENTS = 16
ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64"}


ReadBlob = Callable[[File], bytes]


def create_index(manifest: File) -> bytes:
    """Return an index that lists only `manifest`."""
    return json.dumps({"manifests": [manifest.to_descriptor()]}).encode()


def find_image(index: bytes, read: ReadBlob, machine: str, preferred_digest: str | None) -> tuple[Image, set[str]]:
    """Return the image for `machine`, and every digest that identifies it: its ids and those of its indexes.

    If there are several images, the one that `preferred_digest` identifies is chosen.
    """
    architecture = ARCHITECTURES.get(machine, machine)
    candidates: list[tuple[Image, set[str]]] = []
    other_platforms: set[str] = set()
    for descriptor, document, indexes in _iter_manifests(index, read):
        image, platform = _parse_image(descriptor, document, read)
        if platform == f"linux/{architecture}":
            candidates.append((image, {*image.ids, *indexes}))
        else:
            other_platforms.add(platform)
    if not candidates and other_platforms:
        raise IncompatibleHostError(
            f"The package's image is for {format_list(sorted(other_platforms))}; this machine is linux/{architecture}",
            "Use a package that was built for this machine's processor.",
        )
    if not candidates:
        raise InvalidFileError("The package's image/index.json lists no image for this machine", FIX)
    for image, digests in candidates:
        if preferred_digest in digests:
            return image, digests
    return candidates[0]


def read_image(manifest: File, read: ReadBlob) -> Image:
    """Return the image that the descriptor `manifest` names."""
    return _parse_image(manifest, read_document(manifest, read), read)[0]


def _iter_manifests(index: bytes, read: ReadBlob) -> Iterator[tuple[File, Any, tuple[str, ...]]]:
    pending: list[tuple[Any, tuple[str, ...]]] = [(parse_json(index, "image/index.json", FIX), ())]
    remaining_count = MAX_DOCUMENTS
    while pending:
        document, indexes = pending.pop()
        for entry in get_typed_member(document, "manifests", list):
            descriptor = parse_descriptor(entry)
            if entry.get("platform") == {"architecture": "unknown", "os": "unknown"}:
                continue  # This is an attestation.
            remaining_count -= 1
            if remaining_count < 0:
                raise InvalidFileError(f"The package's image/ lists more than {MAX_DOCUMENTS} images", FIX)
            child = read_document(descriptor, read)
            if isinstance(child, dict) and "manifests" in child:
                pending.append((child, (*indexes, descriptor.digest)))
            else:
                yield descriptor, child, indexes


def _parse_image(manifest: File, document: Any, read: ReadBlob) -> tuple[Image, str]:
    config = parse_descriptor(get_typed_member(document, "config", dict))
    layers = tuple(map(parse_descriptor, get_typed_member(document, "layers", list)))
    if any("urls" in layer for layer in document["layers"]):
        raise InvalidFileError("A layer of the package's image points at a URL instead of a blob", FIX)
    config_document = read_document(config, read)
    diff_ids = tuple(map(str, get_typed_member(get_typed_member(config_document, "rootfs", dict), "diff_ids", list)))
    if len(diff_ids) != len(layers):
        raise InvalidFileError(f"The image has {len(layers)} layers, but its config describes {len(diff_ids)}", FIX)
    container_config = get_typed_member(config_document, "config", dict, default={})
    image = Image(
        manifest=manifest,
        config=config,
        layers=layers,
        diff_ids=diff_ids,
        env=tuple(map(str, get_typed_member(container_config, "Env", list, default=[]))),
        labels=get_typed_member(container_config, "Labels", dict, default={}),
        workdir=get_typed_member(container_config, "WorkingDir", str, default=""),
        rewritten=next(iter(config_document)) == "created",
    )
    return image, f"{config_document.get('os')}/{config_document.get('architecture')}"


def read_document(descriptor: File, read: ReadBlob) -> Any:
    """Verify and parse the JSON blob that `descriptor` names."""
    return parse_json(
        read_verified_blob(descriptor, read), f"The image's blob {shorten_digest(descriptor.digest)}", FIX
    )


def read_verified_blob(descriptor: File, read: ReadBlob, limit: int = MAX_BYTES) -> bytes:
    """Return the blob that `descriptor` names, after checking its size against `limit`, and its digest."""
    source = f"The image's blob {shorten_digest(descriptor.digest)}"
    if descriptor.size > limit:
        raise InvalidFileError(
            f"{source} is larger than {limit // MAX_BYTES} MB, which is the limit for such a document", FIX
        )
    data = read(descriptor)
    if (compute_digest(data), len(data)) != (descriptor.digest, descriptor.size):
        raise IntegrityError(f"{source} does not match its checksum", FIX)
    return data


def parse_descriptor(entry: Any) -> File:
    """Return the `File` for an untrusted OCI descriptor."""
    digest = get_typed_member(entry, "digest", str)
    size = get_typed_member(entry, "size", int)
    if not 0 <= size <= MAX_FILE_SIZE:
        raise InvalidFileError(f"The package's image gives a blob the size {size}", FIX)
    if not matches_definition("digest", digest):
        raise InvalidFileError(
            f"The package's image names a blob by `{digest[:80]}`, which is not a sha256 digest", FIX
        )
    return File.from_digest(digest, size, get_typed_member(entry, "mediaType", str))


def get_typed_member(document: Any, key: str, expected_type: type, default: Any = None) -> Any:
    """Return `document[key]`, or `default` if that is missing or null. Raises unless it is an `expected_type`."""
    value = document.get(key) if isinstance(document, dict) else None
    if value is None:
        value = default
    if not isinstance(value, expected_type):
        raise InvalidFileError(f"The description of the package's image has no valid `{key}`", FIX)
    return value

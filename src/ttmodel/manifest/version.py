"""One version of a package: its manifest, its image, its weights, and where it came from."""

import base64
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from ttmodel.errors import Error
from ttmodel.manifest.cache_key import CacheKey, compute_fingerprint, create_cache_key
from ttmodel.manifest.file import File
from ttmodel.manifest.measurements import with_measurements
from ttmodel.manifest.model import MANIFEST_FILE, Manifest, PlainModelInfo, WeightsRef, is_sha256_commit
from ttmodel.manifest.pins import PinnedWeights
from ttmodel.manifest.profiles import Profile
from ttmodel.manifest.reader import load_stored_manifest
from ttmodel.manifest.release import Release
from ttmodel.manifest.signature import Signature
from ttmodel.utils.formatting import decode_text


@dataclass(frozen=True)
class Image:
    """The blobs and the configuration of an OCI image. The field names are keys of stored records."""

    manifest: File
    config: File
    layers: tuple[File, ...]
    diff_ids: tuple[str, ...]
    """The digest of each uncompressed layer, which is how engines identify it."""
    env: tuple[str, ...]
    labels: Mapping[str, str]
    workdir: str = ""
    rewritten: bool = field(default=False, compare=False)
    """Whether the config is laid out as skopeo writes it, and not as an engine does."""

    @property
    def blobs(self) -> tuple[File, ...]:
        """The distinct blobs. The manifest and config come first, so an archive's reader can plan for the layers."""
        return tuple(dict.fromkeys((self.manifest, self.config, *self.layers)))

    @property
    def ids(self) -> tuple[str, str]:
        """The config digest, used by Podman and Docker's classic store, and the manifest digest, used by containerd."""
        return (self.config.digest, self.manifest.digest)


@dataclass(frozen=True)
class SourceDigests:
    """A summary of `code/` and `requirements.lock`. A field is None if the package omits it, as a mirror does."""

    code: Mapping[str, tuple[str, ...]] | None
    """The short checksums of each file. Two files are equal if they have one in common."""
    dependencies: Mapping[str, str] | None


@dataclass(frozen=True)
class PackageVersion:
    """One version of a package, with the digests and commits that have been resolved for it."""

    id: str
    revision: str | None
    """The package's commit on the Hub, or its digest in a registry. None for a package from a directory."""
    pin: str | None
    """The `@REV` or `:TAG` that the user requested."""
    manifest_path: str | None
    """The path of the manifest, for a package from a directory."""
    manifest_bytes: bytes = field(repr=False)
    """The manifest exactly as it was published. No copy changes it."""
    tag: str
    image: Image | None
    """None if the image has not been looked up, or if only the engine has it."""
    engine_ids: tuple[str, ...]
    """The ids that an engine may use for the image. It is empty if only the tag is known."""
    weights: tuple[PinnedWeights, ...]
    """One for each of `manifest.all_weights`, in the same order."""
    upstream_cache: bool = False
    """Whether it still uses the compile cache that tt-model-manager filled."""
    from_archive: bool = False
    """Whether it was loaded from an archive. `revision` is then unverified until the next pull."""
    mirrored: bool = False
    """Whether it came from a mirror, which contains the image even if the manifest names a registry."""
    inferred_listings: tuple[PinnedWeights, ...] = ()
    """Those of `inferred_weights` whose files are known."""
    packed_weights: tuple[str, ...] = ()
    """The `cache_directory_name`s of the weights that are fetched from the package's registry, and not from the Hub."""
    signatures: tuple[Signature, ...] = field(default=(), repr=False)
    policy_enforced: bool = False
    """Whether a trust policy has verified it. Its listings are then the signed ones."""
    runtime_package: PackageVersion | None = field(default=None, repr=False)
    """The package whose image a fine-tune uses. It is stored so that a policy can check it without a network."""
    release: Release | None = field(default=None, compare=False)
    source_digests: SourceDigests | None = field(default=None, compare=False, repr=False)
    """Used only to describe an update. None until it has been fetched."""

    @cached_property
    def manifest(self) -> Manifest:
        return load_stored_manifest(self.manifest_bytes)

    @property
    def plain(self) -> PlainModelInfo | None:
        """The options of a plain model, or None for a package. A plain model that was pushed elsewhere is a package."""
        plain = self.manifest.extensions.plain
        if not plain or self.mirrored or self.manifest_path:
            return None
        return plain if plain.model.lower() == self.id.lower() else None

    @cached_property
    def manifest_file(self) -> File:
        return File.from_bytes(MANIFEST_FILE, self.manifest_bytes)

    @property
    def blobs(self) -> tuple[File, ...]:
        """The image, the side files and the evidence."""
        image_blobs = self.image.blobs if self.image else ()
        return (*image_blobs, *self.manifest.shipped_files)

    @cached_property
    def inferred_weights(self) -> tuple[PinnedWeights, ...]:
        """One pin for each of `manifest.inferred_weights`. They do not affect `content`, `view_name` or cache keys."""
        listings = {(pin.repo_id, pin.commit): pin for pin in self.inferred_listings}
        return tuple(
            listings.get((ref.repo_id, ref.revision)) or PinnedWeights(ref.repo_id, ref.repo_type, ref.revision)
            for ref in self.manifest.inferred_weights
        )

    @property
    def all_pins(self) -> tuple[PinnedWeights, ...]:
        """The declared weights, and then the inferred ones."""
        return (*self.weights, *self.inferred_weights)

    @property
    def has_extended_hashes(self) -> bool:
        """Whether the revision or the weights have hashes that format 1 of records and archives cannot store."""
        return is_sha256_commit(self.revision) or any(pin.has_extended_hashes for pin in self.all_pins)

    @property
    def pins_by_ref(self) -> dict[WeightsRef, PinnedWeights]:
        return dict(zip((*self.manifest.all_weights, *self.manifest.inferred_weights), self.all_pins, strict=True))

    @cached_property
    def weights_files(self) -> dict[File, tuple[PinnedWeights, File]]:
        """Maps each weights file, under its path in the package, to its repository and its entry in that repository."""
        return {pin.to_package_file(file): (pin, file) for pin in self.all_pins for file in pin.files or ()}

    def list_files(self, with_weights: bool) -> list[File]:
        """Return the files that installing this version needs."""
        files = [self.manifest_file, *self.blobs]
        if with_weights:
            files.extend(self.weights_files)
        return files

    def get_file_label(self, file: File) -> str:
        """Return the name of `file` in messages about the whole version. A weights file is prefixed with its repo."""
        if not file.is_weights:
            return file.label
        pin, _ = self.weights_files[file]
        return f"{pin.repo_id}/{file.label}"

    @property
    def image_digest(self) -> str:
        extensions = self.manifest.extensions
        # An image from the engine is known by this digest before its files are read, and must keep its compile cache.
        if extensions.plain and not extensions.plain.runtime and not extensions.config_digest:
            return str(self.manifest.image.digest)
        if self.image:
            return self.image.config.digest
        return self.manifest.extensions.config_digest or self.manifest.image.digest or self.tag

    @property
    def image_registry(self) -> str | None:
        """The repository that the image is pulled from, or None if it is pulled from the package."""
        return None if self.mirrored else self.manifest.image.registry

    @property
    def side_files(self) -> dict[str, File]:
        """Each side file under its path in the container."""
        return {file.path: File.from_digest(file.digest, file.size) for file in self.manifest.extensions.side_files}

    def require_image(self) -> Image:
        """Return `image`, for a command that needs its blobs. Raises `Error` if only the engine has the image."""
        if not self.image:
            raise Error(
                f"Only the engine has the image of {self.id}, because it was installed without the image's files",
                f"Run `tt-model rm {self.id} --keep-cache`, and pull it again.",
            )
        return self.image

    @cached_property
    def content(self) -> str:
        """A fingerprint that is equal for versions that serve identically, whatever their cards, results or builds."""
        return compute_fingerprint([self._served_document, self.tag, [pin.commit for pin in self.weights]])

    @cached_property
    def content_by_files(self) -> str:
        """Like `content`, but it is also equal if a commit of the weights has changed nothing but their card."""
        if not all(pin.commit and pin.files for pin in self.weights):
            return self.content
        document = json.dumps(self._served_document, sort_keys=True)
        files = []
        for pin in self.weights:
            document = document.replace(str(pin.commit), "")
            files.append(sorted((file.path, file.digest) for file in pin.files or () if file.path != "README.md"))
        return compute_fingerprint([document, self.tag, files])

    @property
    def _served_document(self) -> dict[str, Any]:
        document = with_measurements(self.manifest, ())
        container = {**document["container"], "card": None, "built": self.manifest.repo}
        return {**document, "producer": None, "container": container}

    @property
    def view_name(self) -> str:
        """The name of the container's Hugging Face cache directory in the store."""
        return compute_fingerprint([self.id.lower(), [(pin.cache_directory_name, pin.commit) for pin in self.weights]])

    def get_cache_key(self, profile: Profile) -> CacheKey:
        """Return the key of the compile cache for `profile`."""
        return create_cache_key(self.image_digest, self.weights, self.manifest.arch, profile)

    def get_cache_name(self, profile: Profile) -> str:
        """Return the directory name of the compile cache for `profile`."""
        return self.get_directory_name(self.get_cache_key(profile).name)

    def get_directory_name(self, shared_name: str) -> str:
        """Return the name of a directory that the server writes to.

        It is `shared_name` unless `policy_enforced` is set: such a package shares no writable directory with another.
        """
        return compute_fingerprint([shared_name, self.id.lower()]) if self.policy_enforced else shared_name

    def matches_signature(self, signature: Signature) -> bool:
        """Return whether the statement of `signature` describes this version. Unresolved fields match anything."""
        statement = signature.statement
        if statement.manifest != self.manifest_file.digest or len(statement.weights) != len(self.weights):
            return False
        for pin, signed_pin in zip(self.weights, statement.weights, strict=True):
            if pin.cache_directory_name != signed_pin.cache_directory_name:
                return False
            if pin.commit not in (None, signed_pin.commit):
                return False
        return not self.image or self.image.ids == statement.image


def encode_manifest_fields(data: bytes, key: str) -> dict[str, str]:
    """Return the JSON fields that store the manifest `data` as text under `key`.

    `manifest_base64` is added if the bytes are not plain UTF-8, as with a byte order mark.
    """
    text = decode_text(data)
    entries = {key: text}
    if text.encode() != data:
        entries["manifest_base64"] = base64.b64encode(data).decode()
    return entries


def decode_manifest_fields(document: Mapping[str, Any], key: str) -> bytes:
    """Return the manifest bytes that `encode_manifest_fields` stored in `document`."""
    encoded = document.get("manifest_base64")
    return base64.b64decode(encoded) if encoded else str(document[key]).encode()

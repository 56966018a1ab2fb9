"""An image or a whole package in an OCI registry, as a source and as a destination."""

import re
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import cached_property

from ttmodel.errors import Error, RemoteFileNotFoundError, RemoteNotFoundError, read_if_valid, suppress_and_log
from ttmodel.manifest.file import File, compute_digest
from ttmodel.manifest.mirror import PINS_FILE
from ttmodel.manifest.model import CARD_FILE, EVIDENCE_DIRECTORY, MANIFEST_FILE
from ttmodel.manifest.pins import PinnedWeights
from ttmodel.manifest.release import RELEASE_FILE
from ttmodel.manifest.version import Image
from ttmodel.oci import artifact
from ttmodel.oci.layout import INDEX_FILE, create_index, parse_descriptor, read_verified_blob
from ttmodel.oci.modelpack import ARTIFACT_TYPE as MODELPACK_TYPE
from ttmodel.oci.modelpack import ModelPack, read_packed_weights
from ttmodel.remotes.attachments import is_attachment
from ttmodel.remotes.repository import TAG_PATTERN, Repository, WriteRejectedError
from ttmodel.remotes.uploads import Uploader
from ttmodel.transfer.protocols import Destination, Source, Stream
from ttmodel.transfer.transfer import Transfer
from ttmodel.validation.json_parser import MAX_BYTES

CONTENT_FILES = (MANIFEST_FILE, CARD_FILE, PINS_FILE, RELEASE_FILE, "requirements.lock", "code")
CONTENT_DIRECTORIES = ("image/", f"{EVIDENCE_DIRECTORY}/")


class RegistrySource(Source):
    """The image or the package that `reference`, a digest or a tag, names in `repository`."""

    def __init__(self, repository: Repository, reference: str) -> None:
        self._repository = repository
        self._reference = reference

    @property
    def digest(self) -> str:
        return self._root_descriptor.digest

    @cached_property
    def is_package(self) -> bool:
        """Whether the reference names a package whose files can be listed. A push can replace a corrupt one."""
        return bool(read_if_valid(lambda: self.files))

    @property
    def content_files(self) -> list[File]:
        """The files that make up the version, which excludes its image and its attachments."""
        return [replace(file, path=path) for path, file in self.files.items() if _is_content(path)]

    def matches_package(self, image: Image, files: Iterable[File]) -> bool:
        """Return whether this package has `image`, and exactly the other `files` apart from its attachments."""
        return self._has_content(file for file in files if file not in image.blobs) and self.has_image(image)

    def has_image(self, image: Image) -> bool:
        """Return whether the index lists the manifest of `image`."""
        return any(entry.get("digest") == image.manifest.digest for entry in self._entries)

    def is_same_version(self, other: RegistrySource) -> bool:
        """Return whether `other` differs from this in nothing but its attachments."""
        if self.digest == other.digest:
            return True
        if not (self.is_package and other.is_package):
            return False
        return self._entries[0] == other._entries[0] and self._has_content(other.content_files)

    def set_tag(self, tag: str) -> None:
        """Point `tag` at this manifest."""
        _set_tag(self._repository, tag, self._root_content, self._root_descriptor.media_type)

    def set_weights_tags(self, tag: str) -> None:
        """Tag each ModelPack for ModelPack's clients, which cannot read an index. A package's tag is not moved."""
        entries = (entry for entry in self._entries if entry.get("artifactType") == MODELPACK_TYPE)
        for number, entry in enumerate(entries, 1):
            weights_tag = f"{tag}-weights" if number == 1 else f"{tag}-weights-{number}"
            if not re.fullmatch(TAG_PATTERN, weights_tag):
                continue
            existing = find_source(self._repository, weights_tag)
            if not (existing and (existing.digest == entry["digest"] or existing.is_package)):
                RegistrySource(self._repository, entry["digest"]).set_tag(weights_tag)

    def read(self, path: str, limit: int = MAX_BYTES) -> bytes:
        if path == INDEX_FILE:
            return create_index(self._root_descriptor)
        if path in self.files:
            return read_verified_blob(self.files[path], self._read_blob, limit)
        name = self._repository.format_reference(self._reference)
        if path != MANIFEST_FILE:
            raise RemoteFileNotFoundError(f"{name} has no {path}", "Ask its author to push it again.")
        raise Error(
            f"{name} is not a package: it has no {MANIFEST_FILE}",
            "To serve a plain image, name it as `source.base_image` in a recipe. `tt-model init` writes one.",
        )

    def list_paths(self, prefix: str) -> list[str]:
        return sorted(path for path in self.files if path.startswith(prefix))

    def open(self, file: File, start: int, end: int) -> AbstractContextManager[Stream]:
        if file == self._root_descriptor:
            return nullcontext(Stream(iter([self._root_content]), ignores_range=True))
        kind = "manifests" if file.media_type in artifact.MANIFEST_TYPES else "blobs"
        return self._repository.http.stream(
            self._repository, f"{self._repository.api_url}/{kind}/{file.strong_digest}", start, end
        )

    @property
    def _root_descriptor(self) -> File:
        return self._root_manifest[0]

    @property
    def _root_content(self) -> bytes:
        return self._root_manifest[1]

    @cached_property
    def _root_manifest(self) -> tuple[File, bytes]:
        repository = self._repository
        url = f"{repository.api_url}/manifests/{self._reference}"
        response, body = repository.http.fetch(repository, url, repository.format_reference(self._reference))
        digest = self._reference if ":" in self._reference else compute_digest(body)
        return File.from_digest(digest, len(body), response.headers.get("Content-Type", artifact.MANIFEST_TYPE)), body

    @cached_property
    def files(self) -> dict[str, File]:
        """The files of the package beside its image. It is empty if the reference names no package."""
        return {artifact.get_title(layer): parse_descriptor(layer) for layer in self._layers}

    @cached_property
    def unknown_descriptors(self) -> artifact.UnknownDescriptors:
        """The layers and index entries of kinds that this release does not write. The first entry is the image."""
        known_paths = {path for path in self.files if _is_content(path) or is_attachment(path)}
        known_types = (artifact.PACKAGE_TYPE, MODELPACK_TYPE) if self.readable_weights else (artifact.PACKAGE_TYPE,)
        return artifact.UnknownDescriptors(
            tuple(layer for layer in self._layers if artifact.get_title(layer) not in known_paths),
            tuple(entry for entry in self._entries[1:] if entry.get("artifactType") not in known_types),
        )

    @cached_property
    def readable_weights(self) -> list[PinnedWeights]:
        """Like `weights`, but empty if a ModelPack cannot be parsed."""
        return read_if_valid(lambda: self.weights) or []

    @cached_property
    def _layers(self) -> list[artifact.Descriptor]:
        return artifact.read_layers(self._root_descriptor, self._read_blob)

    @cached_property
    def _entries(self) -> list[artifact.Descriptor]:
        entries = artifact.read_entries(self._root_descriptor, self._read_blob)
        return [entry for entry in entries if isinstance(entry, dict) and "digest" in entry]

    @cached_property
    def weights(self) -> list[PinnedWeights]:
        """The weights that the package contains."""
        return read_packed_weights(self._root_descriptor, self._read_blob)

    def _has_content(self, files: Iterable[File]) -> bool:
        expected_digests = {file.path: file.digest for file in files}
        actual_digests = {file.path: file.digest for file in self.content_files}
        if PINS_FILE not in expected_digests.keys() & actual_digests:  # The first attachment pins the weights.
            expected_digests.pop(PINS_FILE, None)
            actual_digests.pop(PINS_FILE, None)
        return expected_digests == actual_digests

    def _read_blob(self, file: File) -> bytes:
        return Transfer(file, self, self._repository.http.report).read()


def find_source(repository: Repository, reference: str) -> RegistrySource | None:
    """Return what `reference` names, or None. Some registries deny access to a repository that does not exist yet."""
    source = RegistrySource(repository, reference)
    with suppress_and_log(RemoteNotFoundError):
        if source.digest:  # This fetches the manifest.
            return source
    return None


def _is_content(path: str) -> bool:
    return path in CONTENT_FILES or path.startswith(CONTENT_DIRECTORIES)


def _set_tag(repository: Repository, tag: str, manifest: bytes, media_type: str) -> None:
    """Write `manifest` under `tag`. It is no error if an immutable tag rejects the manifest that it has."""
    try:
        repository.put_manifest(manifest, media_type, tag)
    except WriteRejectedError:
        existing = find_source(repository, tag)
        if not existing or existing.digest != compute_digest(manifest):
            raise


class RegistryDestination(Destination[tuple[str, int]]):
    """Writes the root manifest last, under `tag` or only by digest. The result is its digest and the bytes sent.

    The `weights` become ModelPacks, and the other files that are not part of the image become the package's artifact.
    Without any, the root manifest is the image's.
    """

    def __init__(
        self,
        repository: Repository,
        tag: str | None,
        image: Image,
        weights: Sequence[PinnedWeights] = (),
        unknown_descriptors: artifact.UnknownDescriptors | None = None,
    ) -> None:
        self._model_packs = list(map(ModelPack, weights))
        self._repository = repository
        self._tag = tag
        self._image = image
        self._unknown_descriptors = unknown_descriptors or artifact.UnknownDescriptors()
        self._documents: dict[File, bytes] = {}
        self._uploader = Uploader(repository)
        self._sent_bytes = 0

    def find_missing(self, files: Sequence[File]) -> list[File]:
        """Return the missing blobs, and always the image's manifest and config, from which the commit is made."""
        self._artifact_files = [file for file in files if file not in self._image.blobs and not file.is_weights]
        documents = (self._image.manifest, self._image.config)
        blobs = {file.strong_digest: file for file in files if file.size and file not in documents}.values()
        missing = [file for file in blobs if not self._repository.has_blob(file)]
        for file in missing:
            self._uploader.warn_if_too_large(file)
        return [*documents, *missing]

    def write(self, transfer: Transfer) -> None:
        if transfer.file in (self._image.manifest, self._image.config):
            self._documents[transfer.file] = transfer.read()
        else:
            self._uploader.upload(transfer.file, transfer.iter_blocks)
            self._sent_bytes += transfer.file.size

    def commit(self) -> tuple[str, int]:
        image = self._image
        config = self._documents[image.config]
        self._put_small_blob(config)
        root_manifest = self._documents[image.manifest]
        root_type = image.manifest.media_type
        if self._artifact_files:
            self._put_small_blob(artifact.EMPTY_CONFIG)
            self._repository.put_manifest(root_manifest, root_type)
            artifact_manifest = artifact.create_artifact_manifest(
                self._artifact_files, self._unknown_descriptors.layers
            )
            self._repository.put_manifest(artifact_manifest, artifact.MANIFEST_TYPE)
            for pack in self._model_packs:
                self._put_small_blob(pack.config)
                self._repository.put_manifest(pack.manifest, artifact.MANIFEST_TYPE)
            entries = [*(pack.entry for pack in self._model_packs), *self._unknown_descriptors.entries]
            root_manifest = artifact.create_package_index(image, config, artifact_manifest, entries)
            root_type = artifact.INDEX_TYPE
        if self._tag:
            _set_tag(self._repository, self._tag, root_manifest, root_type)
        else:
            self._repository.put_manifest(root_manifest, root_type)
        return compute_digest(root_manifest), self._sent_bytes

    def _put_small_blob(self, data: bytes) -> None:
        file = File.from_digest(compute_digest(data), len(data))
        if not self._repository.has_blob(file):
            self._uploader.upload(file, lambda: iter([data]))
            self._sent_bytes += file.size

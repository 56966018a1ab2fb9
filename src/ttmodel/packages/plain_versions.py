"""Reads the files of a plain model, and creates its version from a generated manifest."""

from dataclasses import replace

from ttmodel.errors import InvalidFileError
from ttmodel.manifest.reader import parse_manifest
from ttmodel.manifest.reference import Reference
from ttmodel.packages.candidates import PackageCandidate, PlainModelRepo, create_version
lazy from ttmodel.events import Reporter
lazy from ttmodel.hub.client import Commit
lazy from ttmodel.manifest.pins import PinnedWeights
lazy from ttmodel.manifest.version import PackageVersion
lazy from ttmodel.packages.image_pins import PinnedImage
lazy from ttmodel.remotes.access import RemoteAccess
lazy from ttmodel.remotes.hub import HubSource
lazy from ttmodel.runtimes.model import PlainModel, describe_model
lazy from ttmodel.storage import LocalStorage
lazy from ttmodel.transfer.transfer import Transfer

_MAX_DOCUMENT_BYTES = 64_000_000


class PlainModelReader:
    """Describes a plain model from the file listing and the configuration files of its weights."""

    def __init__(self, *, reporter: Reporter, storage: LocalStorage, remotes: RemoteAccess) -> None:
        self._reporter = reporter
        self._storage = storage
        self._remotes = remotes

    def read(
        self, model_id: str, commit: Commit, quantisation: str | None, cached_weights: PinnedWeights | None = None
    ) -> PlainModel:
        """Return the model whose weights are at `commit`. If `cached_weights` are those, the Hub is not needed."""
        if cached_weights and (cached_weights.repo_id, cached_weights.commit) != (commit.repo_id, commit.commit):
            cached_weights = None
        if cached_weights and cached_weights.files:
            files = {file.path: file for file in cached_weights.files}
        else:
            files = {file.path: file for file in self._remotes.hub.iter_files(commit)}

        def read_file(path: str) -> bytes:
            if files[path].size > _MAX_DOCUMENT_BYTES:
                raise InvalidFileError(
                    f"The {path} of {commit.repo_id} is larger than the limit of 64 MB",
                    "Use another repo of the model.",
                )
            if cached_weights:
                return (self._storage.weights.get_snapshot_path(cached_weights) / path).read_bytes()
            return Transfer(files[path], HubSource(self._remotes.hub, commit), self._reporter.emit).read()

        return describe_model(model_id, commit.repo_id, commit.commit, list(files.values()), read_file, quantisation)


def create_plain_candidate(
    manifest_bytes: bytes,
    repo: PlainModelRepo,
    model: PlainModel,
    image: PinnedImage,
    runtime_package: PackageVersion | None = None,
) -> PackageCandidate:
    """Return the version of `model` at the commit of `repo`, which the generated `manifest_bytes` describe."""
    manifest = parse_manifest(manifest_bytes, f"The manifest made for {model.id}")
    version = create_version(manifest_bytes, manifest, Reference(model.id, repo.commit.commit))
    tag = version.tag
    if image.engine_ids:
        tag = manifest.format_local_tag(manifest.image.digest or image.engine_ids[0])
    version = replace(
        version,
        pin=repo.pin,
        weights=(replace(version.weights[0], files=model.files), *version.weights[1:]),
        image=image.image,
        engine_ids=image.engine_ids,
        tag=tag,
        runtime_package=runtime_package,
    )
    return PackageCandidate(version, image_sources=image.sources)

"""Runs a fine-tune in the image and with the profiles of a package, which `--runtime` names."""

import json
from typing import Any

from ttmodel.errors import InvalidFileError, RemoteFileNotFoundError, suppress_and_log
from ttmodel.manifest.model import PlainModelInfo
from ttmodel.manifest.reference import Reference
from ttmodel.packages.candidates import NotAPackageError, PackageCandidate, PlainModelRepo, create_not_a_package_error
from ttmodel.utils.formatting import decode_text
lazy from ttmodel.hub.client import Commit
lazy from ttmodel.manifest.version import PackageVersion
lazy from ttmodel.packages.finder import PackageFinder
lazy from ttmodel.packages.image_pins import PinnedImage
lazy from ttmodel.packages.metadata import MetadataResolver
lazy from ttmodel.packages.plain_versions import create_plain_candidate
lazy from ttmodel.packages.policy import TrustPolicy
lazy from ttmodel.packages.sources import SourceFactory
lazy from ttmodel.packages.targets import Target
lazy from ttmodel.packages.weights_metadata import WeightsResolver
lazy from ttmodel.remotes.access import RemoteAccess
lazy from ttmodel.runtimes.base_runtime import make_base_runtime_template
lazy from ttmodel.runtimes.model import PlainModel
lazy from ttmodel.runtimes.plain import make_manifest
lazy from ttmodel.runtimes.shape import check_shape, extract_shape
lazy from ttmodel.storage import LocalStorage


class BaseRuntimeResolver:
    """Generates the manifest of a plain model from that of its base runtime, which must pass the trust policy."""

    def __init__(
        self,
        *,
        storage: LocalStorage,
        remotes: RemoteAccess,
        finder: PackageFinder,
        policy: TrustPolicy,
        metadata: MetadataResolver,
        weights_resolver: WeightsResolver,
        source_factory: SourceFactory,
    ) -> None:
        self._storage = storage
        self._remotes = remotes
        self._finder = finder
        self._policy = policy
        self._metadata = metadata
        self._weights_resolver = weights_resolver
        self._source_factory = source_factory

    def create_candidate(self, repo: PlainModelRepo, model: PlainModel, runtime_target: Target) -> PackageCandidate:
        """Return the version of `model` in the package `runtime_target`, whose weights must have the same shape."""
        runtime_candidate = self._resolve_runtime(runtime_target)
        runtime = runtime_candidate.version
        weights_commit = runtime.weights[0].commit if runtime.weights else None
        template = make_base_runtime_template(runtime.manifest, weights_commit, model)
        shape = extract_shape(self._read_model_config(runtime))
        check_shape(shape, model, runtime.id)

        image = self._pin_image(runtime_candidate)
        auxiliary_weights = [
            entry
            for entry in runtime.manifest.document.get("auxiliary_weights") or ()
            if model.repo_id not in entry.values()
        ]
        plain = PlainModelInfo(model.id, runtime=str(Reference(runtime.id, runtime.revision)), shape=shape)
        manifest_bytes = make_manifest(model, template, image.manifest_entry, plain, image.extension, auxiliary_weights)
        runtime_package = runtime if runtime.signatures or runtime.manifest_path else None
        return create_plain_candidate(manifest_bytes, repo, model, image, runtime_package)

    def _resolve_runtime(self, target: Target) -> PackageCandidate:
        candidate = self._finder.find(target)
        if isinstance(candidate, PlainModelRepo):
            error = create_not_a_package_error(candidate.commit.repo_id)
            raise NotAPackageError(f"--runtime needs a package, and {error.cause}", "Name a package, or use --image.")
        if not candidate.installed_version:
            candidate = self._metadata.resolve_image(candidate)
        candidate = self._policy.enforce(candidate)
        version, _ = self._weights_resolver.pin_weights(candidate.version)
        return candidate.with_version(version)

    def _pin_image(self, candidate: PackageCandidate) -> PinnedImage:
        runtime = candidate.version
        manifest_entry = dict(runtime.manifest.document["container"]["image"])
        if runtime.mirrored:
            manifest_entry["registry"] = "hf"
        extension = None
        if runtime.image:
            extension = {"config_digest": runtime.image.config.digest, "manifest_digest": runtime.image.manifest.digest}
        sources = dict(candidate.image_sources)
        if not candidate.installed_version:
            sources |= dict.fromkeys(runtime.side_files.values(), self._source_factory.create_package_source(runtime))
        return PinnedImage(
            manifest_entry, runtime.engine_ids, extension=extension, image=runtime.image, sources=sources
        )

    def _read_model_config(self, runtime: PackageVersion) -> dict[str, Any]:
        """The copy in the weights cache is preferred, because the weights of `runtime` may be gated."""
        weights = runtime.weights[0]
        cached_path = self._storage.weights.get_snapshot_path(weights) / "config.json"
        commit = weights.commit or self._remotes.hub.resolve(weights.repo_id, None).commit
        if cached_path.is_file():
            data = cached_path.read_bytes()
        else:
            try:
                data = self._remotes.hub.read(Commit(weights.repo_id, commit), "config.json")
            except RemoteFileNotFoundError:
                return {}
        with suppress_and_log(ValueError, TypeError, RecursionError):
            return dict(json.loads(decode_text(data)))
        raise InvalidFileError(
            f"The config.json of {weights.repo_id}, which {runtime.id} serves, is not valid", "Use --image instead."
        )

"""Runs a plain model in an image: the requested one, a default one, or one from Tenstorrent's catalogue."""

import platform
from collections.abc import Sequence

from ttmodel.errors import Error, IncompatibleHostError, RemoteNotFoundError, RemoteUnavailableError, suppress_and_log
from ttmodel.manifest.hardware import VENDORS
from ttmodel.manifest.model import PlainModelInfo
from ttmodel.packages.plain_versions import PlainModelReader, create_plain_candidate
from ttmodel.packages.runtime_options import CPU_PROFILE, RuntimeOptions
from ttmodel.packages.runtime_selection import RuntimeSelector, create_missing_node_error
lazy from ttmodel.config import read_config
lazy from ttmodel.host.inspector import HostInspector
lazy from ttmodel.launch.host_info import HostInfo
lazy from ttmodel.launch.scheduling import describe_accelerators
lazy from ttmodel.manifest.pins import PinnedWeights
lazy from ttmodel.packages.candidates import PackageCandidate, PlainModelRepo
lazy from ttmodel.packages.catalogue import CatalogueLoader
lazy from ttmodel.packages.image_pins import ImagePinner
lazy from ttmodel.remotes.access import RemoteAccess
lazy from ttmodel.runtimes.catalogue import CatalogueEntry, choose_entry
lazy from ttmodel.runtimes.default_images import get_default_image, make_default_template
lazy from ttmodel.runtimes.model import PlainModel
lazy from ttmodel.runtimes.plain import make_manifest
lazy from ttmodel.settings import Settings

_MAX_SUGGESTED_PACKAGES = 10


class NoRuntimeError(IncompatibleHostError):
    """No known image serves the model on this host."""


class ImageRuntimeResolver:
    """Chooses the image of a plain model for the host, and generates the manifest that runs the model in it."""

    def __init__(
        self,
        *,
        settings: Settings,
        remotes: RemoteAccess,
        host: HostInspector,
        model_reader: PlainModelReader,
        image_pinner: ImagePinner,
        catalogue_loader: CatalogueLoader,
        runtime_selector: RuntimeSelector,
    ) -> None:
        self._settings = settings
        self._remotes = remotes
        self._host = host
        self._model_reader = model_reader
        self._image_pinner = image_pinner
        self._catalogue_loader = catalogue_loader
        self._runtime_selector = runtime_selector

    def create_candidate(
        self, repo: PlainModelRepo, options: RuntimeOptions, cached_weights: PinnedWeights | None
    ) -> PackageCandidate:
        """Return the version of `repo` in the image of `options`, or else in the default image for the host."""
        model = self._read_model(repo, options, cached_weights)
        host_info = self._host.info
        is_explicit_cpu_image = bool(options.image) and self._runtime_selector.is_default_image(options.image)
        if is_explicit_cpu_image or options.profile == CPU_PROFILE:
            host_info = HostInfo(host_info.root, ram=host_info.ram)
        reference = options.image
        if not reference:
            reference = get_default_image(model, host_info, platform.machine(), read_config(self._settings).images)
        if not reference:
            return self._create_catalogue_candidate(repo, model, options, host_info)

        image = self._image_pinner.pin(reference, options.digest)
        is_cuda_image = options.image and "CUDA_VERSION" in image.settings.env
        if is_cuda_image and not host_info.nodes and "cuda" in host_info.archs_without_node:
            raise create_missing_node_error(host_info, "cuda")  # Otherwise the image would be set up for the CPU.
        template = make_default_template(model, host_info, image.settings, is_custom_image=bool(options.image))
        plain = PlainModelInfo(model.id, image=reference, explicit_image=is_explicit_cpu_image or None)
        manifest_bytes = make_manifest(model, template, image.manifest_entry, plain, image.extension)
        return create_plain_candidate(manifest_bytes, repo, model, image)

    def _read_model(
        self, repo: PlainModelRepo, options: RuntimeOptions, cached_weights: PinnedWeights | None
    ) -> PlainModel:
        model_id = repo.commit.repo_id
        try:
            return self._model_reader.read(model_id, repo.commit, options.quantisation, cached_weights)
        except Error:
            if not (options.image or options.quantisation):
                # The catalogue may raise a more specific error, for example for a media model.
                with suppress_and_log(RemoteUnavailableError, RemoteNotFoundError):
                    self._find_catalogue_entry(model_id)
            raise

    def _create_catalogue_candidate(
        self, repo: PlainModelRepo, model: PlainModel, options: RuntimeOptions, host_info: HostInfo
    ) -> PackageCandidate:
        model_id = repo.commit.repo_id
        entry = self._find_catalogue_entry(model_id)
        if not entry:
            cause = f"No known image serves {model_id} on {describe_accelerators(host_info)}"
            raise self._create_no_runtime_error(model_id, cause)
        if entry.weights_repo.lower() != model_id.lower() or (entry.revision and not repo.pin):
            weights_commit = self._remotes.hub.resolve(entry.weights_repo, entry.revision)
            model = self._model_reader.read(model_id, weights_commit, None)
        image = self._image_pinner.pin(entry.image, options.digest)
        template = entry.make_template(image.settings)
        plain = PlainModelInfo(model.id, image=entry.image)
        manifest_bytes = make_manifest(model, template, image.manifest_entry, plain, image.extension)
        return create_plain_candidate(manifest_bytes, repo, model, image)

    def _find_catalogue_entry(self, model_id: str) -> CatalogueEntry | None:
        host_info = self._host.info
        if all(VENDORS.get(node.arch) != "tenstorrent" for node in host_info.nodes):
            return None
        catalogue = self._catalogue_loader.load()
        try:
            return choose_entry(catalogue, model_id, host_info)
        except Error as error:
            raise self._create_no_runtime_error(model_id, error.cause, error.evidence) from None

    def _create_no_runtime_error(self, model_id: str, cause: str, evidence: Sequence[str] = ()) -> NoRuntimeError:
        """A third party's package runs its author's code, so it is only suggested."""
        package_ids: list[str] = []
        with suppress_and_log(Error):
            results = self._remotes.hub.search_packages([f"base_model:{model_id}"], limit=_MAX_SUGGESTED_PACKAGES)
            package_ids = [result["id"] for result in results]
        alternatives = (
            "an image with --image, borrow a package's with --runtime, or make a package with `tt-model init`."
        )
        if not package_ids:
            return NoRuntimeError(cause, f"Name {alternatives}", evidence)
        fix = f"Check one with `tt-model info` and serve it if you trust its author. Otherwise name {alternatives}"
        suggestions = [f"  {package_id}" for package_id in package_ids]
        return NoRuntimeError(
            cause, fix, [*evidence, "These packages on the Hub say that they serve it:", *suggestions]
        )

"""Creates the version of a plain model: a repo on the Hub with weights and no manifest."""

from dataclasses import replace

from ttmodel.manifest.quantisation import is_same_quantisation
from ttmodel.packages.candidates import PackageCandidate, PlainModelRepo
from ttmodel.packages.image_runtime import ImageRuntimeResolver, NoRuntimeError
from ttmodel.packages.plain_versions import PlainModelReader, create_plain_candidate
lazy from ttmodel.events import Reporter
lazy from ttmodel.hub.client import Commit
lazy from ttmodel.manifest.pins import PinnedWeights
lazy from ttmodel.manifest.version import PackageVersion
lazy from ttmodel.packages.base_runtime import BaseRuntimeResolver
lazy from ttmodel.packages.image_pins import PinnedImage
lazy from ttmodel.packages.runtime_options import RuntimeOptions
lazy from ttmodel.packages.runtime_selection import RuntimeSelector
lazy from ttmodel.remotes.access import RemoteAccess
lazy from ttmodel.runtimes.plain import update_manifest_weights
lazy from ttmodel.runtimes.shape import check_shape
lazy from ttmodel.storage import LocalStorage


class PlainModelResolver:
    """Decides whether a plain model keeps its runtime, uses a base runtime or gets an image."""

    def __init__(
        self,
        *,
        reporter: Reporter,
        storage: LocalStorage,
        remotes: RemoteAccess,
        model_reader: PlainModelReader,
        image_runtimes: ImageRuntimeResolver,
        base_runtimes: BaseRuntimeResolver,
        runtime_selector: RuntimeSelector,
    ) -> None:
        self._reporter = reporter
        self._storage = storage
        self._remotes = remotes
        self._model_reader = model_reader
        self._image_runtimes = image_runtimes
        self._base_runtimes = base_runtimes
        self._runtime_selector = runtime_selector

    def create_candidate(
        self,
        repo: PlainModelRepo,
        options: RuntimeOptions,
        current: PackageVersion | None = None,
        cached_weights: PinnedWeights | None = None,
    ) -> PackageCandidate:
        """Return the version of `repo`. The installed `current` passes on what `options` do not set.

        That is its runtime and its quantisation. With `cached_weights`, the model is read from the weights cache.
        """
        if current and current.plain and not options.quantisation:
            options = replace(options, quantisation=current.plain.quantisation)
        if current and _can_reuse_runtime(current, options):
            reselected = self._reselect_default_image(repo, options, current, cached_weights)
            return reselected or self._update_weights(repo, options, current, cached_weights)
        if options.runtime:
            model = self._model_reader.read(repo.commit.repo_id, repo.commit, options.quantisation, cached_weights)
            return self._base_runtimes.create_candidate(repo, model, options.runtime)
        return self._image_runtimes.create_candidate(repo, options, cached_weights)

    def reconfigure_installed(
        self, current: PackageVersion, pin: str | None, options: RuntimeOptions
    ) -> PackageCandidate:
        """Return the revision of `current` with other `options`. The Hub is not needed if its files are cached."""
        weights = current.weights[0]
        installed_quantisation = current.plain.quantisation if current.plain else None
        has_same_files = not options.quantisation or is_same_quantisation(
            options.quantisation, installed_quantisation or None
        )
        repo = PlainModelRepo(Commit(current.id, str(current.revision)), pin)
        if not (has_same_files and weights.files) or self._storage.weights.find_missing(weights):
            return self.create_candidate(repo, options, current)
        candidate = self.create_candidate(repo, options, current, weights)
        return candidate.with_version(replace(candidate.version, from_archive=current.from_archive))

    def _reselect_default_image(
        self,
        repo: PlainModelRepo,
        options: RuntimeOptions,
        current: PackageVersion,
        cached_weights: PinnedWeights | None,
    ) -> PackageCandidate | None:
        """Return the version in another default image, if the profile or the host no longer matches `current`."""
        unpinned_options = replace(options, digest=None)
        if self._runtime_selector.needs_cpu_image(options, current):
            return self._image_runtimes.create_candidate(repo, unpinned_options, cached_weights)
        if self._runtime_selector.needs_accelerator_image(options, current):
            try:
                return self._image_runtimes.create_candidate(repo, unpinned_options, cached_weights)
            except NoRuntimeError as error:
                self._reporter.warn(f"{error.cause}, so it keeps the image for the CPU")
        return None

    def _update_weights(
        self,
        repo: PlainModelRepo,
        options: RuntimeOptions,
        current: PackageVersion,
        cached_weights: PinnedWeights | None,
    ) -> PackageCandidate:
        """Return the version of `repo` in the image of `current`."""
        weights_commit = self._get_weights_commit(repo, current)
        model = self._model_reader.read(repo.commit.repo_id, weights_commit, options.quantisation, cached_weights)
        if current.plain and current.plain.runtime:
            check_shape(current.plain.shape, model, current.plain.runtime)
        image = PinnedImage({}, current.engine_ids, image=current.image)
        manifest_bytes = update_manifest_weights(current.manifest, model)
        candidate = create_plain_candidate(manifest_bytes, repo, model, image, current.runtime_package)
        # A plain model has signatures if it was loaded from a signed archive.
        signatures = tuple(filter(candidate.version.matches_signature, current.signatures))
        return candidate.with_version(replace(candidate.version, signatures=signatures))

    def _get_weights_commit(self, repo: PlainModelRepo, current: PackageVersion) -> Commit:
        """A catalogue may name another repo for the weights, or pin them to a commit."""
        weights = current.weights[0]
        if weights.repo_id.lower() != repo.commit.repo_id.lower():
            return self._remotes.hub.resolve(weights.repo_id, None)
        if repo.pin or weights.commit == current.revision:
            return repo.commit
        return replace(repo.commit, commit=str(weights.commit), paths=None)


def _can_reuse_runtime(current: PackageVersion, options: RuntimeOptions) -> bool:
    """Return whether the runtime of `current` satisfies `options`.

    GGUF files, which have a quantisation, need another runtime than other weights.
    """
    if not current.plain or options.image or options.runtime:
        return False
    has_same_format = bool(options.quantisation) == bool(current.plain.quantisation)
    return has_same_format and options.digest in (None, current.manifest.image.digest)

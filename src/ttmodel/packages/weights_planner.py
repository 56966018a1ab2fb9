"""Plans the weights' part of an install: the files to fetch, and whether their source gives access to them."""

from collections.abc import Collection, Sequence

from ttmodel.errors import Error, NotInstalledError, StorageError, TrustPolicyError
from ttmodel.packages.local_files import LocalFiles
from ttmodel.transfer.checksums import has_size
from ttmodel.transfer.local import LocalSource
from ttmodel.utils.formatting import format_count, format_list, shorten_digest
lazy from ttmodel.hub.client import Commit
lazy from ttmodel.manifest.file import File
lazy from ttmodel.manifest.pins import PinnedWeights
lazy from ttmodel.manifest.version import PackageVersion
lazy from ttmodel.packages.candidates import ResolvedPackage
lazy from ttmodel.packages.sources import SourceFactory
lazy from ttmodel.remotes.access import RemoteAccess
lazy from ttmodel.remotes.hub import HubSource
lazy from ttmodel.storage import LocalStorage
lazy from ttmodel.transfer.protocols import Source

MAX_LISTED_FILES = 3


class WeightsPlanner:
    """Finds the source of each weights file that the Hugging Face cache lacks."""

    def __init__(self, *, storage: LocalStorage, remotes: RemoteAccess, source_factory: SourceFactory) -> None:
        self._storage = storage
        self._remotes = remotes
        self._source_factory = source_factory

    def find_sources(
        self,
        package: ResolvedPackage,
        pin: PinnedWeights,
        corrupt_files: Collection[File],
        hub_outage: Error | None = None,
    ) -> dict[File, Source]:
        """Return the source of each missing or corrupt file of `pin`, the largest first, or raise why there is none.

        If the Hub is needed, `hub_outage` is raised instead of sending a request.
        """
        weights_cache = self._storage.weights
        version = package.version
        corrupt_entries = [entry for entry in pin.files or () if pin.to_package_file(entry) in corrupt_files]
        missing_entries = list(dict.fromkeys([*weights_cache.find_missing(pin), *corrupt_entries]))
        if not missing_entries:
            return {}
        missing_entries.sort(key=lambda entry: -entry.size)
        missing_files = [pin.to_package_file(entry) for entry in missing_entries]
        summary = _format_missing_files(pin, missing_entries, has_corrupt_files=bool(corrupt_entries))
        self._check_writable(pin, summary)
        is_packed = pin.cache_directory_name in version.packed_weights
        if is_packed and not version.policy_enforced:
            LocalFiles(self._storage, version).check_replaceable(missing_files, "the registry")
        entries_to_download = [
            entry
            for entry in missing_entries
            if entry in corrupt_entries or not has_size(weights_cache.get_blob_path(pin, entry), entry.size)
        ]
        if not entries_to_download:  # Only symlinks are missing.
            return dict.fromkeys(missing_files, LocalSource({}))
        if self._remotes.is_offline:
            raise NotInstalledError(
                f"{summary}, and --local-only is set", "Run the command without --local-only to fetch them."
            )
        if is_packed:
            return dict.fromkeys(missing_files, package.origin or self._source_factory.create_package_source(version))
        if hub_outage:
            raise hub_outage
        return dict.fromkeys(missing_files, self._create_hub_source(version, pin, entries_to_download, summary))

    def _check_writable(self, pin: PinnedWeights, summary: str) -> None:
        blob_directory = self._storage.weights.root / pin.cache_directory_name / "blobs"
        error = self._storage.permissions.find_write_error(blob_directory)
        if error:
            raise StorageError(f"{summary}, and you cannot write to the weights cache", error.fix, [error.cause])

    def _create_hub_source(
        self, version: PackageVersion, pin: PinnedWeights, entries: Sequence[File], summary: str
    ) -> Source:
        hub = self._remotes.hub
        commit = Commit(pin.repo_id, str(pin.commit), pin.repo_type)
        try:
            hub.check_access(commit, entries[0].path)
        except Error as error:
            error.evidence = (summary,)
            raise
        if version.policy_enforced:
            _check_signed_digests(pin, entries, list(hub.iter_files(commit)))
        return HubSource(hub, commit)


def format_inferred_weights_warning(version: PackageVersion, pin: PinnedWeights, error: Error) -> str:
    """Return the warning for inferred weights that cannot be fetched, which does not stop an install."""
    return (
        f"The package's `env` names the weights {pin.repo_id}, which cannot be fetched: {error.cause}. {error.fix} "
        f"If the server needs them, then run `tt-model pull {version.id} --with-weights`"
    )


def _format_missing_files(pin: PinnedWeights, entries: Sequence[File], *, has_corrupt_files: bool) -> str:
    file_count = format_count(len(entries), "intact file" if has_corrupt_files else "file")
    examples = format_list(entry.path for entry in entries[:MAX_LISTED_FILES])
    return f"The weights {pin.repo_id} lack {file_count} ({examples})"


def _check_signed_digests(pin: PinnedWeights, signed_files: Sequence[File], hub_files: Sequence[File]) -> None:
    """Raise if the Hub lists another digest. The download would fail too, but only after fetching the other files."""
    hub_digests = {file.path: file.digest for file in hub_files}
    for file in signed_files:
        hub_digest = hub_digests.get(file.path, "")
        is_comparable = not hub_digest or hub_digest.startswith("sha256:") or file.sha256
        if is_comparable and hub_digest not in (file.digest, file.strong_digest):
            commit = shorten_digest(str(pin.commit))
            raise TrustPolicyError(
                f"The Hub's {file.path} of {pin.repo_id} at {commit} is not the file that was signed",
                "Check HF_ENDPOINT, because a mirror may have changed it. Otherwise ask the package's publisher.",
            )

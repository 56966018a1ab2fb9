"""Creates the sources from which the files of a version are read."""

from pathlib import Path

from ttmodel.errors import RemoteNotFoundError
from ttmodel.manifest.model import is_commit
from ttmodel.packages.candidates import get_image_origin
lazy from ttmodel.hub.client import Commit
lazy from ttmodel.manifest.file import File
lazy from ttmodel.manifest.pins import PinnedWeights
lazy from ttmodel.manifest.reference import Reference
lazy from ttmodel.manifest.version import PackageVersion
lazy from ttmodel.remotes.access import RemoteAccess
lazy from ttmodel.remotes.directory import create_directory_source
lazy from ttmodel.remotes.hub import HubSource
lazy from ttmodel.remotes.registry import RegistrySource
lazy from ttmodel.remotes.repository import Repository
lazy from ttmodel.storage import LocalStorage
lazy from ttmodel.transfer.checksums import has_size, matches_file
lazy from ttmodel.transfer.local import LocalSource
lazy from ttmodel.transfer.protocols import Source


class SourceFactory:
    """Creates a source for a staged directory, a repo on the Hub, a registry or the weights cache."""

    def __init__(self, *, storage: LocalStorage, remotes: RemoteAccess) -> None:
        self._storage = storage
        self._remotes = remotes

    def copy_with_remotes(self, remotes: RemoteAccess) -> SourceFactory:
        """Return a factory whose sources use `remotes`, such as an access without retries."""
        return SourceFactory(storage=self._storage, remotes=remotes)

    def create_package_source(self, version: PackageVersion) -> Source:
        """Return the source of the image and the side files of `version`."""
        if version.manifest_path:
            return create_directory_source(Path(version.manifest_path))
        origin = get_image_origin(version)
        if origin.is_registry:
            return self.create_registry_source(origin)
        if version.plain and version.plain.runtime and not origin.revision:
            raise RemoteNotFoundError(
                f"{version.id} borrows its image from a staged directory of {origin.name}, "
                "and the stored copy is incomplete",
                f"Run `tt-model pull {version.id} --runtime DIRECTORY`.",
            )
        hub = self._remotes.hub
        if origin.revision and is_commit(origin.revision):
            return HubSource(hub, Commit(origin.name, origin.revision))
        return HubSource(hub, hub.resolve(origin.name, None))

    def create_registry_source(self, reference: Reference) -> RegistrySource:
        """Return the source for the tag or digest of `reference`, or else for `latest`."""
        repository = Repository(self._remotes.http, reference.repository)
        return RegistrySource(repository, reference.revision or reference.default_revision)

    def resolve_reference(self, reference: Reference) -> tuple[Source, str]:
        """Return the source that `reference` names now, and its commit or digest."""
        if reference.is_registry:
            source = self.create_registry_source(reference)
            return source, source.digest
        hub = self._remotes.hub
        commit = hub.resolve(reference.name, reference.revision)
        return HubSource(hub, commit), commit.commit

    def create_weights_source(self, version: PackageVersion, pin: PinnedWeights, file: File) -> Source:
        """Return the weights cache if it has a valid copy of `file`, or else the source that a pull would use."""
        path = self._storage.weights.get_snapshot_path(pin) / file.path
        if has_size(path, file.size) and (
            self._storage.downloads.is_trusted(pin, file, path) or matches_file(path, file)
        ):
            return LocalSource({pin.to_package_file(file).path: path}, f"Run `tt-model verify --repair {version.id}`.")
        if pin.cache_directory_name in version.packed_weights:
            return self.create_package_source(version)
        return HubSource(self._remotes.hub, Commit(pin.repo_id, str(pin.commit), pin.repo_type))

"""Loads Tenstorrent's catalogue of prebuilt images."""

from pathlib import Path

from ttmodel.errors import Error, InvalidFileError, RemoteUnavailableError, StorageError, suppress_and_log
from ttmodel.store.layout import hash_to_filename
from ttmodel.utils.filesystem import write_atomically
lazy from ttmodel.events import Reporter
lazy from ttmodel.remotes.access import RemoteAccess
lazy from ttmodel.runtimes.catalogue import Catalogue, parse_catalogue
lazy from ttmodel.settings import Settings
lazy from ttmodel.storage import LocalStorage
lazy from ttmodel.transfer.http import PlainEndpoint

RELEASE = "v0.25.0"
"""Models are removed from the catalogue between releases, so one release is pinned."""
DEFAULT_URL = f"https://raw.githubusercontent.com/tenstorrent/tt-inference-server/{RELEASE}/release_model_spec.json"
_MAX_CATALOGUE_BYTES = 16_000_000
_FIX = "Set TT_MODEL_SPECS to a copy of release_model_spec.json, as a file or a URL, or name an image with --image."


class CatalogueLoader:
    """Reads the catalogue from a file or a URL, and keeps a copy of a downloaded one in the store."""

    def __init__(self, *, settings: Settings, reporter: Reporter, storage: LocalStorage, remotes: RemoteAccess) -> None:
        self._settings = settings
        self._reporter = reporter
        self._storage = storage
        self._remotes = remotes

    def load(self) -> Catalogue:
        """Return the catalogue that TT_MODEL_SPECS names, or else that of the pinned release."""
        location = self._settings.get("TT_MODEL_SPECS") or DEFAULT_URL
        if location.startswith(("http://", "https://")):
            return self._download(location)
        try:
            with Path(location.removeprefix("file://")).expanduser().open("rb") as file:
                return _parse_limited(file.read(_MAX_CATALOGUE_BYTES + 1), location)
        except OSError as error:
            raise StorageError(f"The catalogue {location} cannot be read: {error.strerror}", _FIX) from None

    def _download(self, url: str) -> Catalogue:
        """A release never changes. Another URL is requested each time, and its copy is used only in an outage."""
        cache_path = self._storage.layout.catalogues / f"{hash_to_filename(url)}.json"
        cached = None
        with suppress_and_log(Error, OSError):
            cached = _parse_limited(cache_path.read_bytes(), url)
        if cached and url == DEFAULT_URL:
            return cached
        try:
            _, data = self._remotes.http.fetch(PlainEndpoint(url), url, "Tenstorrent's catalogue", _MAX_CATALOGUE_BYTES)
        except Error as error:
            if not (cached and isinstance(error, RemoteUnavailableError)):
                raise type(error)("Tenstorrent's catalogue cannot be downloaded", _FIX, [error.cause]) from error
            self._reporter.warn(f"{error.cause}; using the copy from last time")
            return cached
        catalogue = _parse_limited(data, url)
        with suppress_and_log(OSError):
            write_atomically(cache_path, data)
        return catalogue


def _parse_limited(data: bytes, source: str) -> Catalogue:
    if len(data) > _MAX_CATALOGUE_BYTES:
        raise InvalidFileError(f"The catalogue {source} is larger than the limit of 16 MB", _FIX)
    return parse_catalogue(data, source)

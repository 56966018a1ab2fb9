"""The user's files on this machine: tt-model's store, and the weights in the Hugging Face cache."""

from contextlib import AbstractContextManager
from functools import cached_property

from ttmodel.settings import Settings
from ttmodel.store.layout import StoreLayout
from ttmodel.utils.os_errors import translate_os_errors
lazy from ttmodel.hub.settings import get_hub_settings
lazy from ttmodel.store.download_records import DownloadRecords
lazy from ttmodel.store.index import PackageIndex
lazy from ttmodel.store.permissions import PermissionChecker
lazy from ttmodel.weights.cache import WeightsCache


class LocalStorage:
    """Locates the store and the weights cache on first use. Only the weights cache needs huggingface_hub."""

    def __init__(self, *, settings: Settings) -> None:
        self._settings = settings

    @cached_property
    def layout(self) -> StoreLayout:
        """The paths inside the store."""
        return StoreLayout(self._settings.store_root)

    @property
    def index(self) -> PackageIndex:
        """The installed packages and their versions."""
        return PackageIndex(self.layout)

    @cached_property
    def weights(self) -> WeightsCache:
        """The Hugging Face cache."""
        return WeightsCache(get_hub_settings().cache)

    @cached_property
    def downloads(self) -> DownloadRecords:
        """The record of the weights files that tt-model has downloaded or hashed."""
        return DownloadRecords(self.layout, self.weights.root)

    @property
    def permissions(self) -> PermissionChecker:
        """The checks of whether the store and the weights cache are writable."""
        return PermissionChecker(self.layout.root, self.weights.root)

    def translate_os_errors(self) -> AbstractContextManager[None]:
        """Convert an `OSError` in the block to an `Error` with a fix."""
        return translate_os_errors(lambda error: self.permissions.convert_os_error(error))

"""Records of the versions that `restart` has started, and that are installed once their server has been ready."""

from dataclasses import dataclass
from pathlib import Path

from ttmodel.errors import Error, suppress_and_log
from ttmodel.store.layout import StoreLayout, hash_to_filename
lazy from ttmodel.utils.records import read_record, write_record

FORMAT = 1


@dataclass(frozen=True)
class PendingUpdate:
    """A version to install once the server that replaces the container `replaced_id` has been ready."""

    replaced_id: str
    package_id: str
    instance_name: str | None
    version_record: str
    """The file name of the version's record."""
    installed_version: str | None
    """Identifies the version that was installed when the restart began."""


class PendingUpdateStore:
    """One file for each pending update, in this machine's directory of the store."""

    def __init__(self, layout: StoreLayout) -> None:
        self._directory = layout.machine_directory / "pending-updates"

    def read(self, replaced_id: str) -> PendingUpdate | None:
        """Return the update of the server that replaces the container `replaced_id`, if it has one."""
        return _read_update(self._get_path(replaced_id))

    def list_updates(self) -> list[PendingUpdate]:
        """Return every readable update."""
        return list(filter(None, map(_read_update, sorted(self._directory.glob("*.json")))))

    def write(self, update: PendingUpdate) -> None:
        """Record `update`, in place of any other for the same container."""
        write_record(self._get_path(update.replaced_id), update, format_version=FORMAT)

    def remove(self, replaced_id: str) -> None:
        """Remove the update for the container `replaced_id`, if there is one."""
        with suppress_and_log(OSError):
            self._get_path(replaced_id).unlink(missing_ok=True)

    def _get_path(self, replaced_id: str) -> Path:
        return self._directory / f"{hash_to_filename(replaced_id)}.json"


def _read_update(path: Path) -> PendingUpdate | None:
    with suppress_and_log(Error, OSError):
        return read_record(path, PendingUpdate, max_format=FORMAT)
    return None

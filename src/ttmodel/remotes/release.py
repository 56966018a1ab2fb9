"""Reads the release file that lies beside a manifest."""

from ttmodel.errors import Error, RemoteFileNotFoundError
from ttmodel.events import EventHandler, MessageEvent
from ttmodel.manifest.model import MANIFEST_FILE
from ttmodel.manifest.release import RELEASE_FILE, Release, parse_release
from ttmodel.transfer.protocols import Source


def read_release(
    source: Source, name: str, report: EventHandler, manifest_bytes: bytes | None = None
) -> Release | None:
    """Return the release of a package, or None. A file that is invalid or too new only gives a warning."""
    try:
        data = source.read(RELEASE_FILE)
        if not manifest_bytes:
            manifest_bytes = source.read(MANIFEST_FILE)
    except RemoteFileNotFoundError:
        return None
    try:
        return parse_release(data, manifest_bytes, f"The {RELEASE_FILE} of {name}")
    except Error as error:
        report(MessageEvent(f"{error.cause}, so its notes are left out. {error.fix}", warning=True))
        return None

"""The files that contain version records: those under `_versions/`, and one for each unfinished pull."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from ttmodel.errors import check_format, suppress_and_log
from ttmodel.manifest.version import PackageVersion
from ttmodel.store.layout import StoreLayout, hash_to_filename
from ttmodel.store.version_records import (
    EXTENDED_HASHES_FORMAT,
    decode_version_record,
    encode_version_record,
    matches_checksum,
)
from ttmodel.utils.filesystem import write_atomically
from ttmodel.utils.records import InvalidRecordError, read_json_object


@dataclass(frozen=True)
class VersionFiles:
    """Stores each version under a name that is the hash of its record. A writer must have the index's lock."""

    layout: StoreLayout

    def get_path(self, record_name: object) -> Path:
        """Return the path of the record `record_name`."""
        return self.layout.versions / f"{record_name}.json"

    def get(self, record_name: object) -> PackageVersion | None:
        """Return the version in a record, or None. `record_name` is a value from the index, which may be corrupt."""
        if isinstance(record_name, str) and record_name.isalnum():
            return read_version_file(self.get_path(record_name))
        return None

    def save(self, version: PackageVersion) -> str:
        """Write the record of `version` unless a valid one exists, and return its name."""
        data = encode_version_record(version)
        record_name = hashlib.sha256(data).hexdigest()[:32]
        if self.get(record_name) != version:
            write_atomically(self.get_path(record_name), data)
        return record_name

    def iter_records(self) -> Iterator[tuple[Path, PackageVersion | None]]:
        """Yield the path of each record with its version, or with None if it cannot be read."""
        for path in sorted(self.layout.versions.glob("*.json")):
            yield path, read_version_file(path)

    def iter_pulls(self) -> Iterator[tuple[Path, PackageVersion | None]]:
        """Yield the path of each unfinished pull's record with its version, or with None if it cannot be read."""
        for path in sorted(self.layout.unfinished.glob("*.json")):
            yield path, read_version_file(path)

    def get_pull_path(self, package: str) -> Path:
        """Return the path of the record of an unfinished pull of `package`."""
        return self.layout.unfinished / f"{hash_to_filename(package.lower())}.json"

    def remove_pull(self, package: str) -> list[PackageVersion]:
        """Remove the record of an unfinished pull, and return its version if it had a valid one."""
        path = self.get_pull_path(package)
        version = read_version_file(path)
        path.unlink(missing_ok=True)
        return [version] if version else []


def read_version_file(path: Path) -> PackageVersion | None:
    """Return the version in `path`, or None if the file is missing or corrupt. A newer format raises."""
    with suppress_and_log(FileNotFoundError, InvalidRecordError):
        document = read_json_object(path)
        check_format(document, EXTENDED_HASHES_FORMAT, path)
        if matches_checksum(document):
            return decode_version_record(document)
    return None

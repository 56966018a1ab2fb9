"""The host directories behind `extensions.persistent`. They belong to a package, not to one of its versions."""

import re
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from ttmodel.errors import suppress_and_log
from ttmodel.manifest.version import PackageVersion
from ttmodel.store.layout import StoreLayout, hash_to_filename
from ttmodel.utils.filesystem import remove_tree
from ttmodel.utils.records import InvalidRecordError, read_record, write_record

FORMAT = 1
METADATA_FILE = "tt-model-data.json"
OLDER_COPIES = "older"


@dataclass(frozen=True)
class _MetadataRecord:
    package: str


@dataclass(frozen=True)
class PersistentData:
    """All the persistent data of one package. Containers mount the subdirectories of `root`, never `root` itself."""

    package: str
    root: Path

    @classmethod
    def from_package(cls, parent: Path, package: str) -> PersistentData:
        """Return the data of `package`. The hash of the id makes its name unique, and the prefix recognizable."""
        package_key = package.lower()
        prefix = re.sub(r"[^a-z0-9_-]", "_", PurePosixPath(package_key).name)[:64]
        return cls(package, parent / f"{prefix}-{hash_to_filename(package_key)}")

    def get_mounts(self, version: PackageVersion) -> dict[str, Path]:
        """Map each persistent container path of `version` to its host directory."""
        return {path: self.root / hash_to_filename(path) for path in version.manifest.extensions.persistent}

    def create_root(self) -> None:
        """Create `root` with the metadata file that names its package."""
        metadata_path = self.root / METADATA_FILE
        if not metadata_path.exists():
            write_record(metadata_path, _MetadataRecord(self.package), format_version=FORMAT)

    def list_directories(self) -> list[Path]:
        """Return the subdirectories of `root`."""
        return sorted(path for path in self.root.glob("*") if path.is_dir())

    def has_data(self) -> bool:
        """Return whether a subdirectory has any entry."""
        return not all(map(is_empty_directory, self.list_directories()))

    def delete(self) -> None:
        """Delete `root`. The metadata file is deleted last, so that an interrupted `rm` finds the package again."""
        for directory in self.list_directories():
            remove_tree(directory)
        remove_tree(self.root)


def get_persistent_data(layout: StoreLayout, package: str) -> PersistentData:
    """Return the data of `package`, whether or not it exists."""
    return PersistentData.from_package(layout.persistent_data, package)


def list_persistent_data(layout: StoreLayout) -> list[PersistentData]:
    """List the data of all packages, including those that are not installed."""
    package_data = []
    for metadata_path in sorted(layout.persistent_data.glob(f"*/{METADATA_FILE}")):
        with suppress_and_log(OSError, InvalidRecordError):
            record = read_record(metadata_path, _MetadataRecord, max_format=None)
            package_data.append(PersistentData(record.package, metadata_path.parent))
    return package_data


def is_empty_directory(directory: Path) -> bool:
    """Return whether `directory` has no entries. An unreadable directory counts as not empty."""
    with suppress_and_log(PermissionError):
        return not any(directory.iterdir())
    return False

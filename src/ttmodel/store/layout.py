"""The layout of the store. The directories of tt-model start with `_`, so they cannot clash with a package's name."""

import hashlib
import os
from dataclasses import dataclass, replace
from pathlib import Path

from ttmodel.manifest.file import File
from ttmodel.manifest.model import MANIFEST_FILE
from ttmodel.manifest.version import PackageVersion


@dataclass(frozen=True)
class StoreLayout:
    """The paths under `root`, which tt-model shares with tt-model-manager."""

    root: Path

    @property
    def index(self) -> Path:
        return self.root / "installed.json"

    @property
    def blobs(self) -> Path:
        return self.root / "_blobs"

    @property
    def versions(self) -> Path:
        return self.root / "_versions"

    @property
    def unfinished(self) -> Path:
        return self.root / "_unfinished"

    @property
    def leases(self) -> Path:
        return self.root / "_held"

    @property
    def caches(self) -> Path:
        return self.root / "_caches"

    @property
    def persistent_data(self) -> Path:
        return self.root / "_data"

    @property
    def views(self) -> Path:
        return self.root / "_views"

    @property
    def downloads(self) -> Path:
        return self.root / "_downloads"

    @property
    def builds(self) -> Path:
        return self.root / "_builds"

    @property
    def incoming(self) -> Path:
        return self.root / "_incoming"

    @property
    def scratch(self) -> Path:
        return self.root / "_scratch"

    @property
    def catalogues(self) -> Path:
        return self.root / "_catalogues"

    @property
    def startup_durations(self) -> Path:
        return self.root / "_boots"

    @property
    def machine_directory(self) -> Path:
        """The directory of this machine's servers and stacks. Several machines may share a home."""
        id_path = Path("/etc/machine-id")
        machine_id = id_path.read_text(errors="replace").strip() if os.access(id_path, os.R_OK) else ""
        return self.root / "_machines" / hash_to_filename(machine_id or os.uname().nodename)[:12]

    def get_blob_path(self, blob: File) -> Path:
        """Return the path of an image blob, a side file or evidence."""
        return self.blobs / blob.hex

    def get_view_directory(self, version: PackageVersion) -> Path:
        """Return the private Hugging Face home of the containers of `version`."""
        return self.views / version.get_directory_name(version.view_name)

    def list_view_directories(self, version: PackageVersion) -> list[Path]:
        """Return the views of `version` without and with a trust policy, because a policy may be added or removed."""
        return [self.get_view_directory(replace(version, policy_enforced=enforced)) for enforced in (False, True)]

    def get_lock_path(self, subject: str) -> Path:
        """Return the lock file of `subject`. All releases that share a store must use the same text for a subject."""
        return self.root / "_locks" / f"{hash_to_filename(subject)}.lock"

    def get_manifest_copy_path(self, package: str) -> Path:
        """Return the path of the copy of the current manifest that other tools read."""
        return self.root / "pulled" / package.replace("/", "__") / MANIFEST_FILE


def hash_to_filename(subject: str) -> str:
    """Return a file name of fixed length for any text."""
    return hashlib.sha256(os.fsencode(subject)).hexdigest()[:32]

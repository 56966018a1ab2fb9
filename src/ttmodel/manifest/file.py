"""A file of a package, identified by its checksum."""

import hashlib
from dataclasses import dataclass, field
from typing import Any

from ttmodel.utils.formatting import shorten_digest

BYTES_TYPE = "application/octet-stream"
WEIGHTS_PREFIX = "weights/"
DIGEST_PATTERN = "git-sha1:[0-9a-f]{40}|(?:sha256|git-sha256|xet):[0-9a-f]{64}"


@dataclass(frozen=True)
class File:
    """The path, checksum and size of a file."""

    path: str
    """Relative to the root of the package or weights repository that lists the file."""
    digest: str
    """`sha256:HEX`, or another checksum if the Hub lists no sha256.

    A small file that the Hub keeps in Git has `git-sha1:HEX` or `git-sha256:HEX`, and a large file in a Xet V2 repo
    has `xet:HEX`.

    It is empty for a compile cache, which is packed while it is read. The size is then only an estimate.
    """
    size: int
    media_type: str = BYTES_TYPE
    sha256: str = field(default="", compare=False)
    """The `sha256:HEX` of a file whose `digest` is of another algorithm, if a signature or a registry provided it."""

    @classmethod
    def from_bytes(cls, path: str, data: bytes, media_type: str = BYTES_TYPE) -> File:
        return cls(path, compute_digest(data), len(data), media_type)

    @classmethod
    def from_digest(cls, digest: str, size: int, media_type: str = BYTES_TYPE) -> File:
        """Return a blob in the package's `image/` directory, which is named after `digest`."""
        return cls(f"image/blobs/{digest.replace(':', '/')}", digest, size, media_type)

    @property
    def layout_path(self) -> str:
        """The file's path in an OCI image layout."""
        return f"blobs/{self.digest.replace(':', '/')}"

    @property
    def hex(self) -> str:
        return self.digest.partition(":")[2]

    @property
    def strong_digest(self) -> str:
        return self.sha256 or self.digest

    @property
    def has_xet_digest(self) -> bool:
        return self.digest.startswith("xet:")

    @property
    def is_weights(self) -> bool:
        """Whether the path has the form `weights/REPO/COMMIT/PATH`, under which a package lists its weights."""
        return self.path.startswith(WEIGHTS_PREFIX)

    @property
    def path_in_repo(self) -> str:
        return self.path.split("/", 3)[3] if self.is_weights else self.path

    @property
    def label(self) -> str:
        """The file's name in messages."""
        return f"blob {shorten_digest(self.digest)}" if self.path.endswith(self.layout_path) else self.path_in_repo

    def to_json(self) -> dict[str, Any]:
        """Return the file's entry for a manifest, a record or an archive."""
        entry = {"path": self.path, "digest": self.digest, "size": self.size}
        if self.sha256:
            entry["sha256"] = self.sha256
        return entry

    @classmethod
    def from_json(cls, entry: dict[str, Any]) -> File:
        return cls(entry["path"], entry["digest"], int(entry["size"]), sha256=str(entry.get("sha256", "")))

    def to_descriptor(self) -> dict[str, Any]:
        """Return the file's OCI descriptor."""
        return {"mediaType": self.media_type, "digest": self.digest, "size": self.size}


def compute_digest(data: bytes) -> str:
    """Return the digest of `data` as `sha256:HEX`."""
    return "sha256:" + hashlib.sha256(data).hexdigest()


def is_safe_relative_path(path: str) -> bool:
    """Return whether `path`, from an untrusted listing, stays inside the directory that it is relative to."""
    return "\0" not in path and all(part not in ("", ".", "..") for part in path.split("/"))

"""Weights as a pull resolved them: a commit, and the size and checksum of each file."""

from dataclasses import dataclass, replace
from typing import Any

from ttmodel.manifest.file import WEIGHTS_PREFIX, File
from ttmodel.manifest.model import is_sha256_commit


@dataclass(frozen=True)
class PinnedWeights:
    """A weights repository at one commit."""

    repo_id: str
    repo_type: str
    commit: str | None
    """None until the Hub has resolved the branch or tag."""
    files: tuple[File, ...] | None = None
    """None until the Hub has listed the files."""

    @property
    def cache_directory_name(self) -> str:
        """The repo's directory in a Hugging Face cache."""
        return f"{self.repo_type}s--{self.repo_id.replace('/', '--')}"

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files or ())

    @property
    def has_xet_digests(self) -> bool:
        return any(file.has_xet_digest for file in self.files or ())

    @property
    def has_extended_hashes(self) -> bool:
        """Whether the commit is SHA-256 or a file has a Xet hash. Documents then need a later format."""
        return is_sha256_commit(self.commit) or self.has_xet_digests

    def get_ref_names(self, revision: str | None) -> list[str]:
        """Return the refs that name the commit in a server's cache. `revision` is the manifest's revision.

        An image's older huggingface_hub treats a commit of 64 digits as a branch, so that needs a ref too.
        """
        if not self.commit:
            return []
        names = {"main", revision or "main"} - {self.commit}
        if is_sha256_commit(self.commit):
            names.add(self.commit)
        return sorted(names)

    def to_package_file(self, file: File) -> File:
        """Return `file` with the path that it has in a package which includes its weights."""
        return replace(file, path=f"{WEIGHTS_PREFIX}{self.cache_directory_name}/{self.commit}/{file.path}")

    def to_json(self) -> dict[str, Any]:
        files = None if self.files is None else [file.to_json() for file in self.files]
        return {"repo_id": self.repo_id, "repo_type": self.repo_type, "commit": self.commit, "files": files}

    @classmethod
    def from_json(cls, entry: dict[str, Any]) -> PinnedWeights:
        files = None if entry["files"] is None else tuple(map(File.from_json, entry["files"]))
        return cls(entry["repo_id"], entry["repo_type"], entry["commit"], files)

"""The loopback Hub's model repositories: blobs on disk, commits, branches and tags."""

import hashlib
import io
import secrets
import time
from dataclasses import dataclass
from pathlib import Path

from support.xet_storage import XetStorage

LFS_SUFFIXES = (".bin", ".gguf", ".pt", ".pth", ".safetensors")
LFS_SIZE = 1_000_000


@dataclass(frozen=True)
class Blob:
    """A file's content. `oid` is git's object id, which for a large (`lfs`) file is that of its pointer.

    Only a large file in a Xet V2 repository has a `xet_hash`.
    """

    file: Path
    size: int
    sha256: str
    oid: str
    lfs: bool
    xet_hash: str | None = None

    @property
    def etag(self):
        """Also the blob's name in a Hugging Face cache."""
        return self.xet_hash or (self.sha256 if self.lfs else self.oid)


def make_lfs_pointer(sha256, size):
    return f"version https://git-lfs.github.com/spec/v1\noid sha256:{sha256}\nsize {size}\n".encode()


def collect_files(directory):
    """Return the files under `directory`, in the form that `Repo.commit` takes."""
    return {file.relative_to(directory).as_posix(): file for file in sorted(directory.rglob("*")) if file.is_file()}


class Repo:
    """A model repository. `private`, `gated`, `labels` (the card's tags) and `allowed` may be changed.

    `allowed` contains the tokens that may read a private repository or a gated one's files.
    `hash_algorithm` is git's object format, "sha1" or "sha256". A `storage_version` of 2 makes it a Xet V2 repository.
    """

    def __init__(
        self,
        repo_id,
        blobs,
        *,
        private=False,
        gated=False,
        labels=(),
        allowed=(),
        hash_algorithm="sha1",
        storage_version=1,
    ):
        self.id = repo_id
        self.private = private
        self.gated = gated
        self.labels = list(labels)
        self.allowed = set(allowed)
        self.hash_algorithm = hash_algorithm
        self.storage_version = storage_version
        self.xet_storage = XetStorage(blobs / f"xet-{secrets.token_hex(8)}")
        self.commits = {}
        self.branches = {}
        self.tags = {}
        self.tag_objects = {}
        self.parents = {}
        self.dates = {}
        self._blobs = blobs

    def commit(self, files, *, branch="main", replace=False):
        """Commit {path: bytes, str, Path, or None to delete} and return the commit's hash.

        Other files stay, unless `replace`. A new branch starts from `main`.
        """
        parent = self.branches.get(branch) or self.branches.get("main")
        tree = dict(self.commits[parent]) if parent and not replace else {}
        for path, content in files.items():
            if content is None:
                del tree[path]
            else:
                tree[path] = self._store_blob(path, content)
        sha = self._generate_object_id()
        self.commits[sha] = dict(sorted(tree.items()))
        self.branches[branch] = sha
        self.parents[sha], self.dates[sha] = parent, time.strftime("%Y-%m-%dT%H:%M:%S.000Z", time.gmtime())
        return sha

    def tag(self, name, revision="main", *, annotated=False):
        """As in Git, an annotated tag is an object with a hash of its own."""
        self.tags[name] = self.resolve(revision)
        self.tag_objects[name] = self._generate_object_id() if annotated else self.tags[name]

    def resolve(self, revision):
        """Return the commit that a branch, a tag or a (possibly short) hash names, else None."""
        named = self.branches.get(revision.removeprefix("refs/heads/"))
        named = named or self.tags.get(revision.removeprefix("refs/tags/"))
        hashed = (sha for sha in self.commits if len(revision) >= 7 and sha.startswith(revision))
        return named or next(hashed, None)

    def list_files(self, revision="main"):
        """Return {path: Blob} at `revision`."""
        return self.commits[self.resolve(revision)]

    def _generate_object_id(self):
        return secrets.token_hex(hashlib.new(self.hash_algorithm).digest_size)

    def _store_blob(self, path, content):
        if isinstance(content, str):
            content = content.encode()
        digest = hashlib.sha256()
        temporary_path = self._blobs / secrets.token_hex(8)
        source = io.BytesIO(content) if isinstance(content, bytes) else content.open("rb")
        with source, temporary_path.open("wb") as copy:
            while chunk := source.read(1 << 20):
                digest.update(chunk)
                copy.write(chunk)
        sha256, size = digest.hexdigest(), temporary_path.stat().st_size
        file = temporary_path.replace(self._blobs / sha256)
        lfs = size >= LFS_SIZE or path.endswith(LFS_SUFFIXES)
        in_git = make_lfs_pointer(sha256, size) if lfs else file.read_bytes()
        oid = hashlib.new(self.hash_algorithm, b"blob %d\0" % len(in_git) + in_git).hexdigest()
        xet_hash = self.xet_storage.add_file(file) if lfs and self.storage_version == 2 else None
        return Blob(file, size, sha256, oid, lfs, xet_hash)

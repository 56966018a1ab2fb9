"""An append-only log of the digests that pushes have written to the tags of a repository.

A registry has no compare-and-swap, so a delayed PUT can overwrite a tag that another push has just written. That
push's record has a separate tag, `tt-model-push.TAGHASH.SEQUENCE.DIGEST`, which nothing overwrites. All records
name one constant manifest, so they keep no package from the registry's garbage collection. Pulls read no records.
"""

import re
from dataclasses import dataclass

from ttmodel.errors import read_if_valid
from ttmodel.manifest.file import File, compute_digest
from ttmodel.oci import artifact
from ttmodel.remotes.repository import Repository

RECORD_PREFIX = "tt-model-push."
RECORD_TYPE = "application/vnd.tt-model.push-record.v1+json"
"""Its `v1` is the version of this format."""


@dataclass(frozen=True, order=True)
class PushRecord:
    """One write of a tag, in the order of `sequence_number`."""

    sequence_number: int
    digest: str


class TagJournal:
    """The records of a repository, as of the last `refresh`."""

    def __init__(self, repository: Repository) -> None:
        self._repository = repository
        self._tag_names: list[str] = []

    def refresh(self) -> None:
        """List the tags. A repository that does not exist yet has none."""
        self._tag_names = read_if_valid(self._repository.list_tags) or []

    def get_records(self, tag: str) -> list[PushRecord]:
        """Return the records of `tag`, oldest first."""
        pattern = re.compile(rf"{re.escape(_get_prefix(tag))}([0-9]{{1,12}})\.([0-9a-f]{{64}})")
        matches = filter(None, map(pattern.fullmatch, self._tag_names))
        return sorted(PushRecord(int(match[1]), f"sha256:{match[2]}") for match in matches)

    def append_record(self, tag: str, digest: str) -> None:
        """Record that `tag` names the package `digest`, whose push has uploaded the blob `EMPTY_CONFIG`."""
        sequence_number = 1 + max((record.sequence_number for record in self.get_records(tag)), default=0)
        descriptor = File.from_bytes("", artifact.EMPTY_CONFIG, RECORD_TYPE).to_descriptor()
        manifest = artifact.encode_oci_document(
            artifact.MANIFEST_TYPE, artifactType=RECORD_TYPE, config=descriptor, layers=[descriptor]
        )
        record_tag = f"{_get_prefix(tag)}{sequence_number}.{digest.removeprefix('sha256:')}"
        self._repository.put_manifest(manifest, artifact.MANIFEST_TYPE, record_tag)


def _get_prefix(tag: str) -> str:
    """Return the prefix of the records of `tag`, which is hashed because a tag has at most 128 characters."""
    tag_hash = compute_digest(tag.encode()).removeprefix("sha256:")[:16]
    return f"{RECORD_PREFIX}{tag_hash}."

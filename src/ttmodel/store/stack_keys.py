"""The digest of a stack's key from TT_MODEL_API_KEY. Unlike the stack's state, it outlasts `down`."""

from dataclasses import dataclass
from pathlib import Path

from ttmodel.errors import IntegrityError
from ttmodel.store.layout import StoreLayout
from ttmodel.store.stacks import KeyDigest
from ttmodel.utils.records import InvalidRecordError, read_record, write_record

FORMAT = 1


@dataclass(frozen=True)
class StackKeyRecord:
    """The file that contains the key digest of one stack."""

    path: Path

    @classmethod
    def from_stack_name(cls, layout: StoreLayout, stack_name: str) -> StackKeyRecord:
        return cls(layout.machine_directory / "stack-keys" / f"{stack_name}.json")

    def read(self) -> KeyDigest | None:
        """Return the digest, or None if the stack has none. A corrupt record raises, so that the key stays required."""
        try:
            return read_record(self.path, KeyDigest, max_format=FORMAT)
        except FileNotFoundError:
            return None
        except InvalidRecordError:
            raise IntegrityError(
                f"The record of the API key of the stack {self.path.stem} is corrupt: {self.path}",
                "Set TT_MODEL_API_KEY, and run `tt-model up` again.",
            ) from None

    def write(self, digest: KeyDigest) -> None:
        """Store `digest` in a directory that only the user can read."""
        self.path.parent.mkdir(0o700, parents=True, exist_ok=True)
        write_record(self.path, digest, format_version=FORMAT)

    def delete(self) -> None:
        """Delete the record if it exists."""
        self.path.unlink(missing_ok=True)

"""A model repository's listing, and the JSON files in it."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from ttmodel.errors import InvalidFileError
from ttmodel.manifest.file import File
from ttmodel.utils.formatting import format_size

MAX_JSON_BYTES = 64_000_000
INVALID_REPO_FIX = "Choose another revision with ORG/NAME@REVISION, or ask the owner of the repository to fix it."


@dataclass(frozen=True)
class Repo:
    """The files of a repository by path, and a function that downloads one."""

    id: str
    files: Mapping[str, File]
    read: Callable[[str], bytes]

    def list_file_names(self, directory: str = "") -> list[str]:
        """Return the names of the files directly in `directory`, which is empty or ends with a slash."""
        names = (path.removeprefix(directory) for path in self.files if path.startswith(directory))
        return sorted(name for name in names if "/" not in name)

    def read_json(self, path: str) -> Any:
        """Parse the file at `path`. Like transformers, this accepts `Infinity` and duplicate keys, which do occur."""
        if self.files[path].size > MAX_JSON_BYTES:
            raise InvalidFileError(
                f"{path} of {self.id} is larger than {format_size(MAX_JSON_BYTES)}", INVALID_REPO_FIX
            )
        data = self.read(path)
        try:
            return json.loads(data)
        except (ValueError, RecursionError) as error:
            raise InvalidFileError(f"{path} of {self.id} is not valid JSON: {error}", INVALID_REPO_FIX) from None

    def read_settings(self, path: str) -> dict[str, Any]:
        """Return the JSON object at `path`, or an empty one if the repository has no such file."""
        document = self.read_json(path) if path in self.files else {}
        if not isinstance(document, dict):
            raise InvalidFileError(f"{path} of {self.id} is not a JSON object", INVALID_REPO_FIX)
        return document

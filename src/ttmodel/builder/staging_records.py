"""Reads a recipe from its file, and records where each recipe last staged its package."""

import json
import os
from functools import lru_cache
from pathlib import Path

from ttmodel.errors import Error, InvalidFileError, suppress_and_log
from ttmodel.manifest.model import MANIFEST_FILE
from ttmodel.store.layout import StoreLayout, hash_to_filename
from ttmodel.utils.filesystem import read_limited, write_atomically
lazy from ttmodel.builder.recipe.reader import RECIPE_FILE, Recipe, parse_recipe

DEFAULT_OUTPUT_DIRECTORY = Path("build")


class StagingRecords:
    """The output directory of each recipe's last build."""

    def __init__(self, *, layout: StoreLayout) -> None:
        self._records_directory = layout.builds / ".staged"

    def find_staged_directory(self, recipe_path: Path) -> Path | None:
        """Return the directory in which the recipe last staged its package, if the package is still in it.

        Without a record in this store, the default output directory is tried. An invalid recipe raises an error.
        """
        recipe_file = get_recipe_file(recipe_path)
        if not recipe_file.is_file():
            return None
        manifest = read_recipe(recipe_file).manifest
        output_directories = [DEFAULT_OUTPUT_DIRECTORY, recipe_file.parent / DEFAULT_OUTPUT_DIRECTORY]
        with suppress_and_log(OSError):
            output_directories.insert(0, Path(os.fsdecode(self._get_record_path(recipe_file).read_bytes())))
        for output_directory in output_directories:
            directory = output_directory / manifest.name
            with suppress_and_log(OSError, ValueError, LookupError, TypeError):
                document = json.loads((directory / MANIFEST_FILE).read_bytes())
                if document["container"]["built"]["repo"] == manifest.repo:
                    return directory.absolute()
        return None

    def record_output_directory(self, recipe_path: Path, output_directory: Path) -> None:
        """Record that the recipe was built into `output_directory`. The store need not be writable."""
        with suppress_and_log(OSError, Error):
            write_atomically(self._get_record_path(get_recipe_file(recipe_path)), bytes(output_directory.resolve()))

    def _get_record_path(self, recipe_file: Path) -> Path:
        return self._records_directory / hash_to_filename(str(recipe_file.resolve()))


def get_recipe_file(recipe_path: Path) -> Path:
    """Return `recipe_path`, or the recipe in it if it is a directory."""
    return recipe_path / RECIPE_FILE if recipe_path.is_dir() else recipe_path


def read_recipe(recipe_path: Path) -> Recipe:
    """Read the recipe at `recipe_path`, which may be its directory."""
    recipe_file = get_recipe_file(recipe_path)
    if not recipe_file.exists():
        fix = f"Use the path of a {RECIPE_FILE} or of its directory, or create one with `tt-model init ORG/NAME`."
        raise InvalidFileError(f"There is no recipe at {recipe_file}", fix)
    return _parse_recipe_cached(read_limited(recipe_file), str(recipe_file))


@lru_cache(maxsize=1)
def _parse_recipe_cached(data: bytes, source: str) -> Recipe:
    """One command reads its recipe several times."""
    return parse_recipe(data, source)

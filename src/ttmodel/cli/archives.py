"""The arguments and the output that the commands which write and read archives share."""

import shlex
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import IO

from ttmodel.cli import output
from ttmodel.errors import UsageError
from ttmodel.utils.formatting import format_count, format_list, format_size
lazy from ttmodel.compile_cache.archives import CacheImportResult
lazy from ttmodel.publishing.archive_writer import SaveResult

STDOUT_NAMES = ("-", "/dev/stdout")


def parse_destination(file: str, *, as_json: bool) -> Path | IO[bytes]:
    """Return the path or the stream that `--output` names."""
    if file not in STDOUT_NAMES:
        return Path(file)
    if as_json or sys.stdout.isatty():
        destination = "stdout together with --json" if as_json else "a terminal"
        raise UsageError(
            f"The archive cannot be written to {destination}", "Use -o FILE, or pipe it into another command."
        )
    return sys.stdout.buffer


def parse_source(file: str) -> Path | IO[bytes]:
    """Return the path that `file` names, or stdin for `-`."""
    if file != "-":
        return Path(file)
    if sys.stdin.isatty():
        raise UsageError("An archive cannot be read from a terminal", "Name its file, or pipe it into this command.")
    return sys.stdin.buffer


def print_save_result(result: SaveResult, file: str, *, load_command: str, as_json: bool) -> None:
    """Print what `file` contains, and the command that reads it. Nothing is printed after an archive on stdout."""
    if as_json:
        output.print_json(result)
        return
    if file in STDOUT_NAMES:
        return
    contents = []
    if result.image:
        contents.append("image")
    if result.weights:
        contents.append("weights")
    if result.caches:
        contents.append(format_count(len(result.caches), "compile cache"))
    flag = " --with-cache" if result.image and result.caches else ""
    output.print_lines(
        f"Wrote {file}, {format_size(result.bytes)}: {format_list(contents)} of {result.id}",
        f"On the other machine: tt-model {load_command} {shlex.quote(Path(file).name)}{flag}",
    )


def print_cache_imports(results: Iterable[CacheImportResult]) -> None:
    """Print one line for every cache of an archive."""
    for result in results:
        description = f"compile cache of {result.package} for the mesh {result.mesh}"
        if result.profiles:
            description += f"; it is warm for {format_list(result.profiles)}"
        if result.imported:
            output.print_lines(f"Imported the {description}")
        else:
            output.print_lines(f"Kept this machine's own {description}")

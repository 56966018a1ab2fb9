"""The options of an `up`, and the hints that must repeat them."""

import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from ttmodel.errors import Error


@dataclass(frozen=True)
class UpOptions:
    """The command-line options of one `up`."""

    path: Path | None = None
    """The value of -f."""
    update: bool = False
    dry_run: bool = False
    foreground: bool = False
    require_key: bool = False

    def format_command(self) -> str:
        """Return the command line that runs `up` with these options."""
        arguments = ["tt-model", "up"]
        if self.path:
            arguments += ["-f", str(self.path.absolute())]
        flags = {
            "--update": self.update,
            "--dry-run": self.dry_run,
            "--foreground": self.foreground,
            "--require-key": self.require_key,
        }
        arguments += [flag for flag, is_set in flags.items() if is_set]
        return shlex.join(arguments)


@contextmanager
def add_options_to_hints(options: UpOptions) -> Iterator[None]:
    """Add `options` to each `tt-model up` in the fix of an error. The layer that raises it does not know them."""
    try:
        yield
    except Error as error:
        update_command = replace(options, update=True).format_command()
        error.fix = error.fix.replace("`tt-model up --update`", f"`{update_command}`")
        error.fix = error.fix.replace("`tt-model up`", f"`{options.format_command()}`")
        raise

"""The problems in a hand-written file, with their positions."""

from collections.abc import Iterable
from dataclasses import dataclass
from operator import attrgetter

from ttmodel.errors import InvalidFileError
from ttmodel.validation.schema import MAX_DISPLAYED_PROBLEMS


@dataclass(frozen=True)
class Diagnostic:
    """One problem in a file, with its 1-based line and column."""

    line: int
    column: int
    field: str | None
    """None for a YAML syntax error."""
    message: str

    def format(self, source: str) -> str:
        """Return the diagnostic in the format that editors and CI systems recognize. `source` names the file."""
        return ": ".join(filter(None, (f"{source}:{self.line}:{self.column}", self.field, self.message)))


class DiagnosticsError(InvalidFileError):
    """A file is invalid. The error has all its diagnostics, sorted by position."""

    def __init__(self, source: str, diagnostics: Iterable[Diagnostic], fix: str) -> None:
        self.diagnostics = tuple(sorted(dict.fromkeys(diagnostics), key=attrgetter("line", "column")))
        lines = [diagnostic.format(source) for diagnostic in self.diagnostics]
        if len(lines) == 1:
            super().__init__(lines[0], fix)
            return
        evidence = lines[:MAX_DISPLAYED_PROBLEMS]
        if len(lines) > MAX_DISPLAYED_PROBLEMS:
            evidence.append("Run `tt-model validate` to see all of them.")
        super().__init__(f"{source} has {len(lines)} problems", fix, evidence)

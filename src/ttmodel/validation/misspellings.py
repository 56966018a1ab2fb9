"""Detects that a missing key and an unknown key are one spelling mistake."""

import difflib
from collections.abc import Sequence

from ttmodel.validation.schema import FieldPath, Problem, ProblemCode

MISSING_FIELD_CODES = (ProblemCode.MISSING, ProblemCode.REQUIRED_BY_KIND)
_MIN_SIMILARITY = 0.75


def is_misspelled(problem: Problem, unknown_paths: Sequence[FieldPath]) -> bool:
    """Return whether `problem` reports a missing key that one of `unknown_paths` misspells, such as `hardwar`."""
    if problem.code not in MISSING_FIELD_CODES:
        return False
    parents = [problem.path[:-1]]
    if problem.path[0] == "serve_profiles":  # A profile inherits its keys from `serve`.
        parents.append(("serve",))
    unknown_keys = [str(path[-1]).lower() for path in unknown_paths if path[:-1] in parents]
    return bool(difflib.get_close_matches(str(problem.path[-1]), unknown_keys, cutoff=_MIN_SIMILARITY))

"""`validate`: checks recipes and stack files, without their sources, the network or an engine."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ttmodel.builder.recipe import reader as recipe_reader
from ttmodel.errors import InvalidFileError
from ttmodel.stacks.spec import reader as stack_reader
from ttmodel.stacks.stack_file import MINIMAL_STACK_HINT
from ttmodel.utils.filesystem import read_limited
from ttmodel.utils.formatting import format_count
from ttmodel.validation.diagnostics import Diagnostic, DiagnosticsError
from ttmodel.validation.yaml_parser import parse_yaml


@dataclass(frozen=True)
class ValidationResult:
    """The problems and warnings of one recipe."""

    file: str
    valid: bool
    problems: tuple[Diagnostic, ...] = ()
    warnings: tuple[Diagnostic, ...] = ()

    def get_fix(self) -> str:
        """Return the advice for an invalid or missing file."""
        if os.path.lexists(self.file):
            return recipe_reader.FIX
        return "Name a recipe or a stack file, or create a recipe with `tt-model init ORG/NAME`."


class StackValidationResult(ValidationResult):
    """The problems of one stack file."""

    def get_fix(self) -> str:
        """Return the advice for an invalid or missing stack file."""
        if os.path.lexists(self.file):
            return stack_reader.FIX
        return f"Name another stack file, or create this one. {MINIMAL_STACK_HINT}"


def validate_path(path: Path) -> list[ValidationResult]:
    """Validate the file at `path`. For a directory, validate its recipe and its stack file, whichever exist."""
    if not path.is_dir():
        return [_validate_file(path)]
    recipe_path = path / recipe_reader.RECIPE_FILE
    existing_paths = list(filter(os.path.lexists, (recipe_path, path / stack_reader.STACK_FILE)))
    return [_validate_file(file_path) for file_path in existing_paths or [recipe_path]]


def check_results(results: Sequence[ValidationResult]) -> None:
    """Raise `InvalidFileError`, with the number of problems, if any of `results` is invalid."""
    invalid_results = [result for result in results if not result.valid]
    if not invalid_results:
        return
    if len(invalid_results) == 1:
        location = invalid_results[0].file
    else:
        has_stack_file = any(isinstance(result, StackValidationResult) for result in results)
        location = f"{len(invalid_results)} of {len(results)} {'files' if has_stack_file else 'recipes'}"
    problem_count = sum(len(result.problems) for result in invalid_results)
    raise InvalidFileError(f"{format_count(problem_count, 'problem')} in {location}", invalid_results[0].get_fix())


def _validate_file(path: Path) -> ValidationResult:
    """An unreadable file is reported as a problem, so that the other files are still validated."""
    has_stack_name = path.name.startswith("tt-stack") and path.suffix in (".yaml", ".yml")
    try:
        data = read_limited(path)
    except OSError as error:
        result_type = StackValidationResult if has_stack_name else ValidationResult
        problem = Diagnostic(1, 1, None, f"cannot be read: {error.strerror}")
        return result_type(str(path), valid=False, problems=(problem,))
    if has_stack_name or (path.name != recipe_reader.RECIPE_FILE and _has_models_key(data)):
        return _validate_stack(data, path)
    return _validate_recipe(data, path)


def _validate_recipe(data: bytes, path: Path) -> ValidationResult:
    try:
        recipe = recipe_reader.parse_recipe(data, str(path))
    except DiagnosticsError as error:
        return ValidationResult(str(path), valid=False, problems=error.diagnostics)
    return ValidationResult(str(path), valid=True, warnings=recipe.warnings)


def _validate_stack(data: bytes, path: Path) -> ValidationResult:
    try:
        stack_reader.parse_stack(data, str(path), path.absolute().parent.name)
    except DiagnosticsError as error:
        return StackValidationResult(str(path), valid=False, problems=error.diagnostics)
    return StackValidationResult(str(path), valid=True)


def _has_models_key(data: bytes) -> bool:
    try:
        document = parse_yaml(data, "", "").value
    except DiagnosticsError:
        return re.search(rb"^models *:", data, re.MULTILINE) is not None
    return isinstance(document, dict) and "models" in document

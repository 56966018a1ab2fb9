from dataclasses import replace
from pathlib import Path
from typing import Annotated

from ttmodel.cli import output
from ttmodel.cli.options import Json, create_argument
lazy from ttmodel.file_validation import ValidationResult, check_results, validate_path


def run_validate(
    files: Annotated[
        list[Path] | None,
        create_argument(
            "FILE",
            "Recipes, stack files, or directories that contain them. Default: the current directory.",
            readable=False,
        ),
    ] = None,
    as_json: Json = False,
) -> None:
    """Report every problem in a recipe or a stack file. This needs no sources, network or engine."""
    results = []
    for path in files or [Path()]:
        results += validate_path(path)
    if as_json:
        output.print_json(results)
    else:
        for result in results:
            _print_result(result)
    check_results(results)


def _print_result(result: ValidationResult) -> None:
    for warning in result.warnings:
        output.print_lines(replace(warning, message=f"warning: {warning.message}").format(result.file))
    for problem in result.problems:
        output.print_lines(problem.format(result.file))
    if not result.problems:
        output.print_lines(f"{result.file} is valid")

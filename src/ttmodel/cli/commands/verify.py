"""`tt-model verify`."""

from typing import Annotated

from ttmodel.cli import output
from ttmodel.cli.options import Json, VerifiedTarget, create_option
from ttmodel.cli.session import open_client
from ttmodel.cli.summaries import format_signers
from ttmodel.utils.formatting import format_count, format_size


def run_verify(
    target: VerifiedTarget = None,
    repair: Annotated[bool, create_option("--repair", "Download corrupt or missing files again.")] = False,
    as_json: Json = False,
) -> None:
    """Verify the checksums of a package's files, its signatures, and its image in the engine."""
    with open_client() as client:
        result = client.services.target_verifier.verify(client.parse_target(target), repair=repair)
    if as_json:
        output.print_json(result.to_json())
    result.raise_errors()
    if not as_json:
        output.print_lines(
            *(f"Repaired: {problem}" for problem in result.problems),
            *format_signers(result.signatures),
            f"{result.package} is intact: {format_count(result.files, 'file')}, {format_size(result.bytes)}",
        )

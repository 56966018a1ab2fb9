from typing import Annotated

from ttmodel.cli import output
from ttmodel.cli.options import Json, StackPath, create_argument, create_option
from ttmodel.cli.session import open_client


def run_down(
    name: Annotated[str | None, create_argument("NAME", "The name of a stack. Default: the stack of the file.")] = None,
    file: StackPath = None,
    forget_key: Annotated[
        bool, create_option("--forget-key", "Also remove the API key that `up` took from TT_MODEL_API_KEY.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Stop a stack's gateway and its servers."""
    with open_client() as client:
        results = client.down(name, file=file, forget_key=forget_key)
    if as_json:
        output.print_json(results)
    elif results.was_up:
        output.print_lines(f"The stack {results.stack_name} is down")
    else:
        output.print_lines(f"The stack {results.stack_name} is not up")

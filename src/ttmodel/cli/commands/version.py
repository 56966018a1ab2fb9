from ttmodel import __version__
from ttmodel.cli import output
from ttmodel.cli.options import Json


def run_version(as_json: Json = False) -> None:
    """Print the version."""
    if as_json:
        output.print_json({"version": __version__})
    else:
        output.print_lines(f"tt-model {__version__}")

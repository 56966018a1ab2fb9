import shlex
from pathlib import Path
from typing import Annotated

from ttmodel.cli import output
from ttmodel.cli.options import Json, create_argument, create_option
from ttmodel.cli.session import open_client
from ttmodel.utils.formatting import shorten_digest


def run_init(
    weights: Annotated[
        str | None,
        create_argument("WEIGHTS", "A model on the Hub: ORG/NAME or ORG/NAME@REV. An http-server needs none."),
    ] = None,
    hardware: Annotated[
        str, create_option("--hardware LABEL", "The hardware, such as p150x4, n300, gaudi2x4, gpu or cpu.")
    ] = "p150",
    kind: Annotated[
        str | None,
        create_option("--kind KIND", "The kind of server, such as http-server. Default: one that fits the weights."),
    ] = None,
    image: Annotated[str | None, create_option("--from-image REF", "Start the build from this image.")] = None,
    output_path: Annotated[
        Path, create_option("--out PATH", "A .yaml file or its directory. Default: the current directory.")
    ] = Path(),
    as_json: Json = False,
) -> None:
    """Write a commented recipe for a model, with its weights pinned to their current commit."""
    with open_client() as client:
        result = client.services.recipe_scaffolder.create_recipe(weights, hardware, output_path, kind=kind, image=image)
    if as_json:
        output.print_json(result)
        return
    path = shlex.quote(result.file)
    subject = "a server without weights"
    if result.revision:
        subject = f"{result.weights} at {shorten_digest(result.revision)}"
    output.print_lines(
        f"Wrote {path} for {subject}, on {hardware}",
        f"Edit it, and check it: tt-model validate {path}",
        f"Then build it:         tt-model package {path}",
    )

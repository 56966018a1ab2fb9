import shlex
from pathlib import Path
from typing import Annotated

from ttmodel.cli import output
from ttmodel.cli.options import Json, create_argument, create_option
from ttmodel.cli.session import open_client
from ttmodel.utils.formatting import format_size


def run_package(
    recipe: Annotated[Path, create_argument("FILE", "A tt-model.yaml, or the directory that contains it.")] = Path(
        "tt-model.yaml"
    ),
    output_directory: Annotated[Path, create_option("--out DIR", "The directory to stage the package in.")] = Path(
        "build"
    ),
    rebuild: Annotated[
        bool, create_option("--rebuild", "Build every step again, even if no input has changed.")
    ] = False,
    container: Annotated[bool, create_option("--container", "Has no effect. Every package uses a container.")] = False,
    as_json: Json = False,
) -> None:
    """Build a recipe's image, pin its weights, and stage the package in DIR/NAME.

    The staged image is kept if its inputs have not changed.
    """
    with open_client() as client:
        package = client.services.packager.create_package(recipe, output_directory, rebuild=rebuild)
    directory = package.directory
    manifest = package.manifest
    if as_json:
        output.print_json({"id": manifest.repo, "folder": str(directory.absolute()), "image": manifest.image.tag})
        return
    download_size = format_size(manifest.document["extensions"]["image"]["size"])
    path = str(directory) if directory.is_absolute() else f"./{directory}"  # `build/NAME` looks like ORG/NAME.
    output.print_lines(
        f"Staged {manifest.repo} in {path} ({download_size})", f"Serve it: tt-model serve {shlex.quote(path)}"
    )

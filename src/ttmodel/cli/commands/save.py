"""`tt-model save`."""

from typing import Annotated

from ttmodel.cli.archives import parse_destination, print_save_result
from ttmodel.cli.keys import read_signing_key
from ttmodel.cli.options import Image, Json, Output, Runtime, Sign, Target, create_option
from ttmodel.cli.session import open_client


def run_save(
    file: Output,
    target: Target = None,
    with_weights: Annotated[bool, create_option("--with-weights", "Include the weights.")] = False,
    with_cache: Annotated[bool, create_option("--with-cache", "Include the warm compile caches.")] = False,
    sign: Sign = None,
    image: Image = None,
    runtime: Runtime = None,
    as_json: Json = False,
) -> None:
    """Write a package to one file, for a machine with no network. Missing files are pulled first."""
    destination = parse_destination(file, as_json=as_json)
    signing_key = read_signing_key(sign)
    with open_client() as client:
        result = client.services.archive_writer.save_package(
            client.parse_target(target),
            destination,
            with_weights=with_weights,
            with_cache=with_cache,
            runtime=client.parse_runtime_options(image, runtime),
            signing_key=signing_key,
        )
    print_save_result(result, file, load_command="load", as_json=as_json)

"""`tt-model load`."""

from typing import Annotated

from ttmodel.cli import output
from ttmodel.cli.archives import parse_source, print_cache_imports
from ttmodel.cli.options import Input, Json, create_option
from ttmodel.cli.session import open_client
from ttmodel.cli.summaries import print_pull_result


def run_load(
    file: Input,
    with_cache: Annotated[
        bool,
        create_option("--with-cache", "Also import its compile caches. They contain code that the server will run."),
    ] = False,
    as_json: Json = False,
) -> None:
    """Install a package from a file that `save` wrote. A corrupt file installs nothing."""
    source = parse_source(file)
    with open_client() as client:
        result = client.services.archive_loader.load_package(source, with_cache=with_cache)
    if as_json:
        output.print_json(result.package.to_json() | {"caches": result.caches})
    else:
        print_cache_imports(result.caches)
        print_pull_result("Loaded", result.package)

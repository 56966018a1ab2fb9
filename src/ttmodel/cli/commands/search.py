"""`tt-model search`."""

from typing import Annotated

from ttmodel.cli import output
from ttmodel.cli.options import Json, create_argument, create_option
from ttmodel.cli.session import open_client
lazy from ttmodel.publishing.catalog import SearchResult


def run_search(
    query: Annotated[str, create_argument("QUERY", "Words to look for in package ids.")] = "",
    limit: Annotated[int, create_option("--limit N", "List at most N packages.", min=1)] = 50,
    catalog: Annotated[bool, create_option("--catalog", "List only packages that are in the catalog.")] = False,
    arch: Annotated[str | None, create_option("--arch ARCH", "Filter by architecture or hardware label.")] = None,
    as_json: Json = False,
) -> None:
    """Search the Hub for packages. The most recently changed ones are listed first."""
    with open_client() as client:
        results = client.services.catalog.search(query, limit=limit, listed_only=catalog, arch=arch)
    output.print_list(results, as_json, ("PACKAGE", "UPDATED", "ACCESS"), _format_row, "No package matches.")


def _format_row(result: SearchResult) -> tuple[object, ...]:
    date = result.last_modified[:10] if result.last_modified else None
    access = "private" if result.private else "public"
    return result.id, date, access

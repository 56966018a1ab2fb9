"""`tt-model unpublish`."""

from ttmodel.cli import output
from ttmodel.cli.options import HubRepo
from ttmodel.cli.session import open_client


def run_unpublish(repo: HubRepo) -> None:
    """Remove a package from the catalog. Its repository stays public."""
    with open_client() as client:
        result = client.services.catalog.set_listing(client.parse_target(repo), listed=False)
    if result.is_changed:
        output.print_lines(f"{result.repo_id} is no longer in the catalog, but can be pulled")
    else:
        output.print_lines(f"{result.repo_id} is not in the catalog")

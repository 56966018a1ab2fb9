"""`tt-model publish`."""

from ttmodel.cli import output
from ttmodel.cli.options import HubRepo
from ttmodel.cli.session import open_client


def run_publish(repo: HubRepo) -> None:
    """Make a pushed package public, and list it in the catalog."""
    with open_client() as client:
        result = client.services.catalog.set_listing(client.parse_target(repo), listed=True)
    if result.is_changed:
        output.print_lines(f"{result.repo_id} is now in the catalog")
    else:
        output.print_lines(f"{result.repo_id} is already in the catalog")

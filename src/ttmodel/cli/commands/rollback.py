"""`tt-model rollback`."""

from ttmodel.cli import output
from ttmodel.cli.options import InstalledTarget, Json
from ttmodel.cli.session import open_client
from ttmodel.cli.summaries import print_pull_result


def run_rollback(target: InstalledTarget = None, as_json: Json = False) -> None:
    """Restore the previous version of a package and its compile cache.

    This needs no network. A second rollback undoes the first.
    """
    with open_client() as client:
        client.services.update_activator.activate_ready_updates()
        result = client.services.package_restorer.rollback(client.parse_target(target))
    if as_json:
        output.print_json(result.to_json())
    else:
        print_pull_result("Rolled back", result)

"""`tt-model outdated`."""

from ttmodel.cli import output
from ttmodel.cli.options import Json
from ttmodel.cli.session import open_client
from ttmodel.cli.summaries import format_changes, print_batch_summary
from ttmodel.utils.formatting import format_size, shorten_digest
lazy from ttmodel.packages.updates import OutdatedPackage


def run_outdated(as_json: Json = False) -> None:
    """List the installed packages that have a newer version.

    Pinned packages and local builds are left out. `pull --all` updates the others.
    """
    with open_client() as client:
        batch = client.services.update_checker.list_outdated()
    if as_json:
        output.print_json(batch.results)
        return
    for package in batch.results:
        _print_update(package)
    print_batch_summary(batch)
    if batch.results:
        output.print_lines("To update: tt-model pull --all")


def _print_update(package: OutdatedPackage) -> None:
    current = shorten_digest(package.revision or "")
    latest = shorten_digest(package.latest or "")
    if package.tag:
        latest += f" (release {package.tag})"
    output.print_lines(f"{package.id}: {current} -> {latest}, {format_size(package.bytes_to_fetch)} to fetch")
    for line in (package.notes or "").splitlines():
        output.print_lines(f"  > {line}")
    output.print_lines(*format_changes(package.changes or ["Nothing that affects the server has changed."]), "")

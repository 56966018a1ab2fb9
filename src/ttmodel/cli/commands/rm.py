"""`tt-model rm`."""

import sys
from collections.abc import Sequence
from typing import Annotated

import typer

from ttmodel.cli import output
from ttmodel.cli.options import IncludeWeights, InstalledTarget, Json, create_option
from ttmodel.cli.session import open_client
from ttmodel.cli.summaries import count_bytes_by_kind, format_freed_space
from ttmodel.errors import UsageError
from ttmodel.utils.formatting import format_list, format_size
lazy from ttmodel.packages.persistent_data import DataRemoval
lazy from ttmodel.packages.uninstaller import UninstallResult


def run_rm(
    target: InstalledTarget = None,
    previous: Annotated[
        bool, create_option("--previous", "Remove only the version that `rollback` would restore.")
    ] = False,
    keep_cache: Annotated[
        bool, create_option("--keep-cache", "Keep the compile caches and persistent data for a later install.")
    ] = False,
    include_weights: IncludeWeights = False,
    all_packages: Annotated[
        bool, create_option("--all", "Remove every package, or with --previous every previous version.")
    ] = False,
    yes: Annotated[bool, create_option("--yes -y", "Do not ask for confirmation of --all.")] = False,
    as_json: Json = False,
) -> None:
    """Remove a package with its images, compile caches and persistent data. What is still in use is kept."""
    if all_packages and target:
        raise UsageError("A package name and --all cannot be used together", "Remove one of them.")
    with open_client() as client:
        selector = client.services.removal_selector
        if all_packages:
            package_ids = selector.select_all(previous_only=previous)
            if package_ids and not yes:
                _confirm_removal(package_ids, previous_only=previous, keep_cache=keep_cache)
        else:
            package_ids = [selector.select_one(client.parse_target(target), previous_only=previous)]
        uninstaller = client.services.uninstaller
        remove = uninstaller.remove_previous_versions if previous else uninstaller.remove_packages
        result = remove(package_ids, keep_cache=keep_cache, include_weights=include_weights)
    if as_json:
        freed_bytes = count_bytes_by_kind(result.freed_space)
        output.print_json(
            {"removed": package_ids, "freed_bytes": freed_bytes, "persistent_data": result.persistent_data}
        )
    elif package_ids:
        _print_result(package_ids, result, previous_only=previous)
    elif previous:
        output.print_lines("No package has a previous version.")
    else:
        output.print_lines("No packages are installed.")


def _confirm_removal(package_ids: Sequence[str], *, previous_only: bool, keep_cache: bool) -> None:
    subject = format_list(package_ids)
    if previous_only:
        subject = f"the previous version of {subject}"
    elif not keep_cache:
        subject += ", including any persistent data"
    if not sys.stdin.isatty():
        raise UsageError(f"--all would remove {subject}", "Add --yes to confirm.")
    typer.confirm(f"Remove {subject}?", abort=True, err=True)


def _print_result(package_ids: Sequence[str], result: UninstallResult, *, previous_only: bool) -> None:
    prefix = "Removed the previous version of" if previous_only else "Removed"
    for package_id in package_ids:
        output.print_lines(f"{prefix} {package_id}")
    output.print_lines(format_freed_space(result.freed_space), *map(_format_data_removal, result.persistent_data))


def _format_data_removal(removal: DataRemoval) -> str:
    subject = f"the persistent data of {removal.package} ({format_size(removal.bytes)})"
    if removal.deleted:
        return f"Deleted {subject}"
    return f"Kept {subject} in {removal.path}. `tt-model rm {removal.package}` deletes it"

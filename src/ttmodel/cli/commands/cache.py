"""`tt-model cache`."""

import time
from dataclasses import asdict
from typing import Annotated

from ttmodel.cli import output
from ttmodel.cli.archives import parse_destination, parse_source, print_cache_imports, print_save_result
from ttmodel.cli.help import App
from ttmodel.cli.keys import read_signing_key
from ttmodel.cli.options import IncludeWeights, Input, InstalledTarget, Json, Output, Profile, Sign, create_option
from ttmodel.cli.session import open_client
from ttmodel.cli.summaries import FREED_KINDS, count_bytes_by_kind, format_freed_space
from ttmodel.utils.formatting import format_size
lazy from ttmodel.packages.inventory import CacheSummary

command_group = App(help="List, export and import compile caches, and free disk space.")


@command_group.command("list")
def run_list(as_json: Json = False) -> None:
    """List the compile caches that a server has used."""
    with open_client() as client:
        caches = client.services.package_inventory.list_caches()
    heading = ("KEY", "PACKAGE", "MESH", "SIZE", "LAST USE", "STATE")
    output.print_list(caches, as_json, heading, _format_row, "There are no compile caches yet.")


def _format_row(cache: CacheSummary) -> tuple[object, ...]:
    last_use = None
    if cache.last_used:
        last_use = time.strftime("%Y-%m-%d %H:%M", time.localtime(cache.last_used))
    state = "warm" if cache.warm else "cold"
    if not cache.in_use:
        state += ", unused"
    return cache.key, cache.package, cache.mesh, format_size(cache.bytes), last_use, state


@command_group.command("prune")
def run_prune(
    include_weights: IncludeWeights = False,
    dry_run: Annotated[bool, create_option("--dry-run", "Show what would be removed, and change nothing.")] = False,
    as_json: Json = False,
) -> None:
    """Remove the images, blobs and compile caches that no package or server uses."""
    with open_client() as client:
        if dry_run:
            freed_space = client.services.store_pruner.estimate(include_weights=include_weights)
        else:
            freed_space = client.services.store_pruner.prune(include_weights=include_weights)
    items = sorted(freed_space, key=lambda item: (FREED_KINDS.index(item.kind), item.package or "", item.name))
    if as_json:
        json_items = [{**asdict(item), "bytes": freed_space[item]} for item in items]
        output.print_json({"freed_bytes": count_bytes_by_kind(freed_space), "items": json_items})
    elif dry_run:
        rows = [(item.kind, format_size(freed_space[item]), item.package, item.name) for item in items]
        if rows:
            output.print_table([("KIND", "SIZE", "PACKAGE", "NAME"), *rows])
        output.print_text(format_freed_space(freed_space, "Would free"))
    else:
        output.print_lines(format_freed_space(freed_space))


@command_group.command("export")
def run_export(
    file: Output, target: InstalledTarget = None, profile: Profile = None, sign: Sign = None, as_json: Json = False
) -> None:
    """Write a package's warm compile caches to a file, so that another machine does not have to compile."""
    destination = parse_destination(file, as_json=as_json)
    signing_key = read_signing_key(sign)
    with open_client() as client:
        result = client.services.archive_writer.export_caches(
            client.parse_target(target), destination, profile=profile, signing_key=signing_key
        )
    print_save_result(result, file, load_command="cache import", as_json=as_json)


@command_group.command("import")
def run_import(
    file: Input,
    force: Annotated[bool, create_option("--force", "Replace a cache even if it is already warm.")] = False,
    as_json: Json = False,
) -> None:
    """Import compile caches that `cache export` wrote. They contain code that the server will run."""
    source = parse_source(file)
    with open_client() as client:
        caches = client.services.archive_loader.import_caches(source, force=force)
    if as_json:
        output.print_json(caches)
    else:
        print_cache_imports(caches)
